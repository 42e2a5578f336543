"""Measures the precisions that need no calibration on two trained text models, with default options.

    python benchmarks/quantized_text_models.py [minilm] [distilgpt2] [--keep DIR]

- all-MiniLM-L6-v2 in int8-dynamic, against Xenova's int8 file: size, latency, and cosine to PyTorch.
- distilgpt2 in int4 with --generate, against our float folder: size, perplexity, and the time for each token.

The text is that of Python's own help topics, which no conversion sees. All files run in ONNX Runtime on one thread,
in alternating rounds. Xenova's file is timed twice, which shows the noise. The models are downloaded from the hub.
"""

import argparse
import os
import re
import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import huggingface_hub
import numpy as np
import onnxruntime
import torch
import transformers

import torchferry

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PEER = ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
DECODER = "distilbert/distilgpt2"
SENTENCES = 200
#: Latency is measured at this many tokens, and perplexity on so many windows of that length.
LENGTH = 128
WINDOWS = 24
ROUNDS = 100


def prose() -> list[str]:
    """Returns the distinct sentences of the help topics, without their code and tables."""
    paragraphs = [each for topic in topics.values() for each in topic.split("\n\n") if each[:1].isalpha()]
    sentences = [each for paragraph in paragraphs for each in re.split(r"(?<=\.) +", " ".join(paragraph.split()))]
    return list(dict.fromkeys(each for each in sentences if each.endswith(".") and len(each.split()) >= 6))


def session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def first_output(file: onnxruntime.InferenceSession, feed: dict[str, np.ndarray]) -> np.ndarray:
    return file.run([file.get_outputs()[0].name], {each.name: feed[each.name] for each in file.get_inputs()})[0]


def latencies(files: dict[str, onnxruntime.InferenceSession], feed: dict[str, np.ndarray]) -> dict[str, float]:
    """Returns each file's median milliseconds. Every round runs them all, in a new order."""
    times = {name: [] for name in files}
    random = np.random.default_rng(0)
    for _ in range(ROUNDS):
        for name in random.permutation(list(files)):
            start = time.perf_counter()
            first_output(files[name], feed)
            times[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(each) for name, each in times.items()}


def convert(model: str, path: Path, **options) -> Path:
    """A file that --keep has left from an earlier run is used as it is."""
    if not path.exists():
        result = torchferry.convert(f"hf:{model}", None, path, **options)
        print(f"{path.name}: converted in {result.seconds:.0f} s", *result.notes, *result.warnings, sep="\n  ")
    return path


def cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float(a @ b / np.linalg.norm(a) / np.linalg.norm(b))


def minilm(folder: Path) -> None:
    options = {"dynamic": "auto", "precision": "int8-dynamic"}
    paths = {
        "Xenova": Path(huggingface_hub.hf_hub_download(*PEER)),
        # Theirs has no other output. By default, ours computes the pooler and the sentence's embedding too.
        "ours": convert(ENCODER, folder / "minilm.onnx", keep_outputs=["last_hidden_state"], **options),
        "ours, all outputs": convert(ENCODER, folder / "minilm_all.onnx", **options),
    }
    paths["Xenova again"] = paths["Xenova"]
    files = {name: session(path) for name, path in paths.items()}
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    model = transformers.AutoModel.from_pretrained(ENCODER).eval()

    sentences = prose()
    cosines = {name: [] for name in files}
    for sentence in sentences[:: len(sentences) // SENTENCES][:SENTENCES]:
        with torch.no_grad():
            expected = model(**tokenizer(sentence, return_tensors="pt")).last_hidden_state[0].mean(0).numpy()
        for name, file in files.items():
            [found] = first_output(file, dict(tokenizer(sentence, return_tensors="np")))
            cosines[name].append(cosine(found.mean(0), expected))

    feed = dict(tokenizer(" ".join(sentences[:50]), truncation=True, max_length=LENGTH, return_tensors="np"))
    times = latencies(files, feed)
    for name, path in paths.items():
        size = path.stat().st_size
        print(
            f"{name:18} {size / 1e6:.2f} MB ({size / paths['Xenova'].stat().st_size:.3f}), "
            f"{times[name]:.1f} ms ({times[name] / times['Xenova']:.2f}), "
            f"cosine {np.mean(cosines[name]):.4f}, at least {min(cosines[name]):.4f}"
        )


def step_feed(file: onnxruntime.InferenceSession, tokens: np.ndarray, past: int) -> dict[str, np.ndarray]:
    length = past + len(tokens)
    feed = {
        "input_ids": tokens[None],
        "attention_mask": np.ones((1, length), np.int64),
        "position_ids": np.arange(past, length)[None],
    }
    for each in file.get_inputs():
        if each.name not in feed:
            feed[each.name] = np.zeros((1, each.shape[1], past, each.shape[3]), np.float32)
    return feed


def perplexity(file: onnxruntime.InferenceSession, windows: np.ndarray) -> float:
    losses = []
    for tokens in windows:
        [logits] = first_output(file, step_feed(file, tokens, past=0))
        losses.append(torch.nn.functional.cross_entropy(torch.from_numpy(logits[:-1]), torch.from_numpy(tokens[1:])))
    return float(torch.stack(losses).mean().exp())


def distilgpt2(folder: Path) -> None:
    folders = {
        "float": convert(DECODER, folder / "gpt2", generate=True),
        "int4": convert(DECODER, folder / "gpt2_int4", generate=True, precision="int4"),
    }
    paths = {name: each / "onnx/model.onnx" for name, each in folders.items()}
    files = {name: session(path) for name, path in paths.items()}
    tokens = np.array(transformers.AutoTokenizer.from_pretrained(DECODER).encode(" ".join(prose()), verbose=False))
    starts = np.linspace(0, len(tokens) - LENGTH, WINDOWS, dtype=int)
    windows = tokens[starts[:, None] + np.arange(LENGTH)]
    perplexities = {name: perplexity(file, windows) for name, file in files.items()}
    times = latencies(files, step_feed(files["float"], tokens[:1], past=32))
    for name, path in paths.items():
        size = path.stat().st_size
        print(
            f"{name:6} {size / 1e6:.1f} MB ({size / paths['float'].stat().st_size:.3f}), "
            f"perplexity {perplexities[name]:.2f} ({perplexities[name] / perplexities['float']:.3f}), "
            f"{times[name]:.1f} ms for each token ({times[name] / times['float']:.2f})"
        )


def main() -> None:
    benchmarks = {"minilm": minilm, "distilgpt2": distilgpt2}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(benchmarks), help=" or ".join(benchmarks))
    parser.add_argument("--keep", type=Path, help="a folder for the converted files, which a later run reuses")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.models:
            benchmarks[name](arguments.keep or Path(folder))


if __name__ == "__main__":
    main()
