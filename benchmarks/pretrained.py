"""DETR on a photograph and Whisper on speech, with their trained weights, converted on one input and run on another."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from scipy import signal
from scipy.io import wavfile

import torchferry


def compare(name, model, example, other, dynamic):
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        words = ["convert", f"hf:{name}", "-o", path := Path(folder) / "model.onnx"]
        for key, tensor in example.items():
            np.save(file := Path(folder) / f"{key}.npy", tensor.numpy())
            words += ["--input", f"{key}={file}"]
        subprocess.run([sys.executable, "-m", "torchferry", *words, *(f"--dynamic={x}" for x in dynamic)], check=True)
        with torchferry.load(path) as loaded:
            got, expected = loaded(**other)["logits"], model(**other).logits.numpy()
    np.testing.assert_allclose(got, expected, atol=1e-4 * np.abs(expected).max())
    return torch.from_numpy(got)


def detr(photograph, name="facebook/detr-resnet-50"):
    model, image = transformers.AutoModelForObjectDetection.from_pretrained(name), Image.open(photograph).convert("RGB")
    prepare = transformers.AutoImageProcessor.from_pretrained(name)
    example, other = (
        {"pixel_values": prepare(image, size={"height": h, "width": w}, return_tensors="pt").pixel_values}
        for h, w in ((256, 320), (480, 421))
    )
    scores, labels = (
        compare(name, model, example, other, ["pixel_values=batch,_,height,width"]).softmax(-1)[0, :, :-1].max(-1)
    )
    print("DETR matches, and finds:", [model.config.id2label[int(label)] for label in labels[scores > 0.9]])


def whisper(speech, name="openai/whisper-tiny"):
    model, (rate, sound) = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name), wavfile.read(speech)
    prepare, sound = transformers.AutoProcessor.from_pretrained(name), signal.resample_poly(sound / 2**15, 16000, rate)
    half, whole = (
        prepare(x, sampling_rate=16000, return_tensors="pt").input_features for x in (sound[: len(sound) // 2], sound)
    )
    ids = model.generate(whole, language="en", return_dict_in_generate=True).sequences
    example, other = ({"input_features": x, "decoder_input_ids": y} for x, y in ((half, ids[:, :5]), (whole, ids)))
    logits = compare(name, model, example, other, ["input_features=batch", "decoder_input_ids=batch,length"])
    print("Whisper matches, and hears:", prepare.decode(logits[0, 3:-1].argmax(-1), skip_special_tokens=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph")
    parser.add_argument("speech", help="a mono WAV file of 16 bits")
    options = parser.parse_args()
    detr(options.photograph)
    whisper(options.speech)
