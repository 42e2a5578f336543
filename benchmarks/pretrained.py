"""Checks DETR on a photograph and Whisper on speech against PyTorch, with their trained weights.

    python benchmarks/pretrained.py PHOTOGRAPH SPEECH.wav

Each model is downloaded from Hugging Face, converted through the command line on one input, and run on an input of
another size.
"""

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

DETR = "facebook/detr-resnet-50"
WHISPER = "openai/whisper-tiny"
WHISPER_SAMPLE_RATE = 16000
#: Whisper's sequences begin with tokens for the start, the language, the task and "no timestamps".
WHISPER_PROMPT_LENGTH = 4

Inputs = dict[str, torch.Tensor]


def convert(name: str, example: Inputs, dynamic: list[str], folder: Path) -> Path:
    path = folder / "model.onnx"
    command = [sys.executable, "-m", "torchferry", "convert", f"hf:{name}", "-o", path]
    for key, tensor in example.items():
        array_path = folder / f"{key}.npy"
        np.save(array_path, tensor.numpy())
        command += ["--input", f"{key}={array_path}"]
    command += [f"--dynamic={axes}" for axes in dynamic]
    subprocess.run(command, check=True)
    return path


def checked_logits(
    name: str, model: torch.nn.Module, example: Inputs, other: Inputs, dynamic: list[str]
) -> torch.Tensor:
    """Converts on the example, and returns the file's logits for the other inputs. Raises unless they are PyTorch's."""
    with tempfile.TemporaryDirectory() as folder:
        path = convert(name, example, dynamic, Path(folder))
        with torchferry.load(path) as loaded:
            logits = loaded(**other)["logits"]
    with torch.no_grad():
        expected = model(**other).logits.numpy()
    np.testing.assert_allclose(logits, expected, atol=1e-4 * np.abs(expected).max())
    return torch.from_numpy(logits)


def check_detr(photograph: str) -> None:
    model = transformers.AutoModelForObjectDetection.from_pretrained(DETR)
    processor = transformers.AutoImageProcessor.from_pretrained(DETR)
    image = Image.open(photograph).convert("RGB")

    def resized(height: int, width: int) -> Inputs:
        prepared = processor(image, size={"height": height, "width": width}, return_tensors="pt")
        return {"pixel_values": prepared.pixel_values}

    dynamic = ["pixel_values=batch,_,height,width"]
    logits = checked_logits(DETR, model, resized(256, 320), resized(480, 421), dynamic)
    probabilities = logits.softmax(-1)[0, :, :-1]  # The last class is "no object".
    scores, labels = probabilities.max(-1)
    print("DETR matches, and finds:", [model.config.id2label[int(label)] for label in labels[scores > 0.9]])


def check_whisper(speech: str) -> None:
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    rate, samples = wavfile.read(speech)
    sound = signal.resample_poly(samples / 2**15, WHISPER_SAMPLE_RATE, rate)

    def features(waveform: np.ndarray) -> torch.Tensor:
        return processor(waveform, sampling_rate=WHISPER_SAMPLE_RATE, return_tensors="pt").input_features

    first_half = features(sound[: len(sound) // 2])
    whole = features(sound)
    tokens = model.generate(whole, language="en", return_dict_in_generate=True).sequences
    example = {"input_features": first_half, "decoder_input_ids": tokens[:, : WHISPER_PROMPT_LENGTH + 1]}
    other = {"input_features": whole, "decoder_input_ids": tokens}
    dynamic = ["input_features=batch", "decoder_input_ids=batch,length"]
    logits = checked_logits(WHISPER, model, example, other, dynamic)
    # Each position predicts the token after it.
    heard = logits[0, WHISPER_PROMPT_LENGTH - 1 : -1].argmax(-1)
    print("Whisper matches, and hears:", processor.decode(heard, skip_special_tokens=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photograph")
    parser.add_argument("speech", help="a mono WAV file of 16 bits")
    options = parser.parse_args()
    check_detr(options.photograph)
    check_whisper(options.speech)


if __name__ == "__main__":
    main()
