"""Runs our opset 9 and 11 files and frozen graphs in other runtimes, against PyTorch (1e-4 of the scale).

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
from torch.utils._pytree import tree_leaves

import torchferry

_START = "import sys, numpy as np; path, feed = sys.argv[1], dict(np.load(sys.argv[2]))\n"
PROGRAMS = {
    "onnxruntime": _START
    + "import onnxruntime; np.savez(sys.argv[3], *onnxruntime.InferenceSession(path).run(None, feed))",
    "opencv": _START
    + "import cv2; net = cv2.dnn.readNetFromONNX(path); [net.setInput(array, name) for name, array in feed.items()]\n"
    + "np.savez(sys.argv[3], net.forward())",
    "tensorflow": _START
    + "import tensorflow as tf; tf.import_graph_def(tf.GraphDef.FromString(open(path, 'rb').read()), name='')\n"
    + "got = tf.Session().run([n + ':0' for n in sys.argv[4:]], {n + ':0': x for n, x in feed.items()})\n"
    + "np.savez(sys.argv[3], *got)",
}
FILES = {"opset9.onnx": {"opset": 9}, "opset11.onnx": {"opset": 11}, "frozen.pb": {}}


def outcome(python: str, runtime: str, result: torchferry.Result, case: cases.Case, samples: list[dict]) -> str:
    path, names = Path(result.files[0]), [port["name"] for port in result.outputs]
    for sample in samples:
        np.savez(feed := path.with_name("feed.npz"), **{name: tensor.numpy() for name, tensor in sample.items()})
        done = subprocess.run(
            [python, "-c", PROGRAMS[runtime], path, feed, path.with_name("got.npz"), *names],
            capture_output=True,
            text=True,
        )
        if done.returncode:
            return f"FAILS: {' '.join(done.stderr.split())[-300:]}"
        with torch.no_grad():
            truths = [tensor.numpy() for tensor in tree_leaves(case.model(**sample))]
        for got, expected in zip(np.load(path.with_name("got.npz")).values(), truths, strict=True):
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
        for file, axes in itertools.product(FILES, ("fixed", "dynamic")):
            runtimes = [
                each for each in PROGRAMS if vars(options)[each] and (each == "tensorflow") == file.endswith(".pb")
            ]
            if not runtimes:
                continue
            dynamic, samples = (
                (case.dynamic, [case.samples[0], case.samples[-1]]) if axes == "dynamic" else (None, case.samples[:1])
            )
            with tempfile.TemporaryDirectory() as folder:
                result = torchferry.convert(case.model, samples[0], Path(folder, file), dynamic=dynamic, **FILES[file])
                for runtime in runtimes:
                    outcomes.append(outcome(vars(options)[runtime], runtime, result, case, samples))
                    print(f"{Path(name).stem}, {file}, {axes} axes, {runtime}: {outcomes[-1]}", flush=True)
    sys.exit(set(outcomes) != {"right"})


if __name__ == "__main__":
    main()
