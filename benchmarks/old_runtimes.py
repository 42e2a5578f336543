"""Runs our opset 9 and 11 files in other runtimes, and compares them with PyTorch (1e-4 of the scale).

Each runtime is named by the Python that has it, such as one with onnxruntime 1.6 on Python 3.8.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import cases
import numpy as np
import torch

import torchferry

_START = "import sys, numpy as np; path, feed = sys.argv[1], dict(np.load(sys.argv[2]))\n"
PROGRAMS = {
    "onnxruntime": _START
    + "import onnxruntime; np.save(sys.argv[3], onnxruntime.InferenceSession(path).run(None, feed)[0])",
    "opencv": _START
    + "import cv2; net = cv2.dnn.readNetFromONNX(path); [net.setInput(array, name) for name, array in feed.items()]\n"
    + "np.save(sys.argv[3], net.forward())",
}


def outcome(python: str, runtime: str, path: Path, case: cases.Case, samples: list[dict]) -> str:
    for sample in samples:
        np.savez(feed := path.with_name("feed.npz"), **{name: tensor.numpy() for name, tensor in sample.items()})
        done = subprocess.run(
            [python, "-c", PROGRAMS[runtime], path, feed, path.with_name("got.npy")], capture_output=True, text=True
        )
        if done.returncode:
            return f"FAILS: {' '.join(done.stderr.split())[-300:]}"
        with torch.no_grad():
            got, expected = np.load(path.with_name("got.npy")), case.model(**sample).numpy()
        if got.shape != expected.shape or not np.abs(got - expected).max() <= 1e-4 * max(1, np.abs(expected).max()):
            return "WRONG"
    return "right"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["torchvision:resnet18"], help="as for cases.load")
    for runtime in PROGRAMS:
        parser.add_argument(f"--{runtime}", metavar="PYTHON")
    options, outcomes = parser.parse_args(), []
    for name in options.names:
        case = cases.load(name)
        for opset, axes in itertools.product((9, 11), ("fixed", "dynamic")):
            dynamic, samples = (
                (case.dynamic, [case.samples[0], case.samples[-1]]) if axes == "dynamic" else (None, case.samples[:1])
            )
            with tempfile.TemporaryDirectory() as folder:
                torchferry.convert(
                    case.model, samples[0], path := Path(folder, "model.onnx"), opset=opset, dynamic=dynamic
                )
                for runtime in filter(vars(options).get, PROGRAMS):
                    outcomes.append(outcome(vars(options)[runtime], runtime, path, case, samples))
                    print(f"{Path(name).stem}, opset {opset}, {axes} axes, {runtime}: {outcomes[-1]}", flush=True)
    sys.exit(set(outcomes) != {"right"})


if __name__ == "__main__":
    main()
