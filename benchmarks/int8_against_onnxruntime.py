"""Compares the trained ResNet-50 in int8 with what ONNX Runtime's own `quantize_static` makes of the same float file.

    python benchmarks/int8_against_onnxruntime.py [--rounds N] [--threads N]

ONNX Runtime's quantizer gets its own pre-processing, a scale for each channel, and the same 48 calibration images. It
writes each of its usual forms, and the quickest is the rival. Our `max_error` is the least error that any of them has
on the calibration images. All errors are then measured on crops of other photographs, against the float file.

The files are timed in one process, in turns. The rival is loaded twice, and the ratio of those two is the noise floor.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
from int8_resnet import CALIBRATION_PHOTOS, EVALUATION_PHOTOS, write_crops
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quant_pre_process, quantize_static

import torchferry
from torchferry.graph import files
from torchferry.sources.inputs.images import ImagePreprocessing

MODEL = "timm:resnet50.a1_in1k"
#: The format and the type of the activations. The first is the default. Weights are signed in all.
FORMS = {
    "QDQ, signed": (QuantFormat.QDQ, QuantType.QInt8),
    "QDQ, unsigned": (QuantFormat.QDQ, QuantType.QUInt8),
    "QOperator, unsigned": (QuantFormat.QOperator, QuantType.QUInt8),
}


class Feeds(CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


def read_feeds(folder: Path, float_file: Path) -> list[dict[str, np.ndarray]]:
    interface = files.interface(files.read(float_file), float_file)
    preprocessing = ImagePreprocessing.of(interface.image)
    return [{interface.inputs[0]["name"]: preprocessing.read(path)} for path in sorted(folder.iterdir())]


def open_session(path: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(path, options)


def logits(session, feeds) -> np.ndarray:
    return np.concatenate([session.run(None, feed)[0] for feed in feeds])


def error(got: np.ndarray, expected: np.ndarray) -> float:
    return float(np.sqrt(np.mean((got - expected) ** 2)) / expected.std())


def latencies(sessions, feed, rounds: int) -> dict[str, float]:
    """Each timed run follows one that brings the file's weights back into the cache."""
    times = {name: [] for name in sessions}
    generator = random.Random(0)
    for _ in range(rounds):
        for name in generator.sample(list(sessions), len(sessions)):
            sessions[name].run(None, feed)
            start = time.perf_counter()
            sessions[name].run(None, feed)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def compare(folder: Path, rounds: int, threads: int) -> None:
    paths = {"float": folder / "float.onnx"}
    torchferry.convert(MODEL, None, paths["float"])
    calibration = write_crops(CALIBRATION_PHOTOS, 48, folder / "calibration")
    calibration_feeds = read_feeds(calibration, paths["float"])
    evaluation_feeds = read_feeds(write_crops(EVALUATION_PHOTOS, 96, folder / "evaluation"), paths["float"])

    quant_pre_process(paths["float"], folder / "prepared.onnx")
    for index, (name, (form, activations)) in enumerate(FORMS.items()):
        paths[name] = folder / f"{index}.onnx"
        options = {"quant_format": form, "activation_type": activations, "per_channel": True}
        quantize_static(folder / "prepared.onnx", paths[name], Feeds(calibration_feeds), **options)
    sessions = {name: open_session(path, threads) for name, path in paths.items()}

    expected = logits(sessions["float"], calibration_feeds)
    max_error = min(error(logits(sessions[name], calibration_feeds), expected) for name in FORMS)
    paths["torchferry"] = folder / "ours.onnx"
    options = {"precision": "int8", "calibration": calibration, "max_error": max_error}
    print(*torchferry.convert(paths["float"], None, paths["torchferry"], **options).notes, sep="\n")
    sessions["torchferry"] = open_session(paths["torchferry"], threads)

    results = {name: logits(session, evaluation_feeds) for name, session in sessions.items()}
    again = {f"{name} again": open_session(paths[name], threads) for name in FORMS}
    seconds = latencies(sessions | again, evaluation_feeds[0], rounds)
    errors = {name: error(got, results["float"]) for name, got in results.items()}
    for name, got in results.items():
        same_class = np.mean(got.argmax(1) == results["float"].argmax(1))
        megabytes = paths[name].stat().st_size / 1e6
        figures = f"{seconds[name] * 1000:6.1f} ms {megabytes:6.1f} MB  error {errors[name]:.3f}"
        print(f"{name:20} {figures}  the same class on {same_class:.1%}")
    rival = min(FORMS, key=seconds.__getitem__)
    print(f"latency / the quickest of theirs ({rival}): {seconds['torchferry'] / seconds[rival]:.3f}")
    print(f"error / the least of theirs: {errors['torchferry'] / min(errors[name] for name in FORMS):.3f}")
    print(f"noise floor, the rival against itself: {seconds[f'{rival} again'] / seconds[rival]:.3f}")


def main(rounds: int = 40, threads: int = 1) -> None:
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder), rounds, threads)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--threads", type=int, default=1)
    main(**vars(parser.parse_args()))
