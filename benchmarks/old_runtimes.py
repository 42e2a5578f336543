"""Checks our opset 9 and 11 files and frozen graphs against PyTorch, in runtimes that we do not verify with.

    python benchmarks/old_runtimes.py --onnxruntime PYTHON --opencv PYTHON --tensorflow PYTHON [MODEL...]

Each runtime is named by the Python that has it, such as one with onnxruntime 1.6 on Python 3.8, or with TensorFlow 1.
Any may be left out. Each file is written with fixed and with dynamic axes. Exits with 1 unless all are right.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cases
import judging
import numpy as np
import torch

import torchferry

#: The programs must run in old Pythons. They take the file, its inputs, where to save its outputs, and their names.
_PREAMBLE = """
import sys
import numpy as np
path, feed_path, outputs_path, *output_names = sys.argv[1:]
feed = dict(np.load(feed_path))
"""
PROGRAMS = {
    "onnxruntime": """
import onnxruntime
np.savez(outputs_path, *onnxruntime.InferenceSession(path).run(None, feed))
""",
    "opencv": """
import cv2
net = cv2.dnn.readNetFromONNX(path)
for name, array in feed.items():
    net.setInput(array, name)
np.savez(outputs_path, net.forward())
""",
    "tensorflow": """
import tensorflow as tf
tf.import_graph_def(tf.GraphDef.FromString(open(path, "rb").read()), name="")
fetches = [name + ":0" for name in output_names]
np.savez(outputs_path, *tf.Session().run(fetches, {name + ":0": array for name, array in feed.items()}))
""",
}


@dataclass
class FileKind:
    name: str
    opset: int | None
    #: The runtimes that read it.
    runtimes: tuple[str, ...]


FILE_KINDS = [
    FileKind("opset9.onnx", 9, ("onnxruntime", "opencv")),
    FileKind("opset11.onnx", 11, ("onnxruntime", "opencv")),
    FileKind("frozen.pb", None, ("tensorflow",)),
]


def judge_file(python: str, runtime: str, result: torchferry.Result, case: cases.Case) -> str:
    """Returns "right", or what is wrong."""
    path = Path(result.files[0])
    feed_path = path.with_name("feed.npz")
    outputs_path = path.with_name("outputs.npz")
    output_names = [port["name"] for port in result.outputs]
    command = [python, "-c", _PREAMBLE + PROGRAMS[runtime], path, feed_path, outputs_path, *output_names]
    for sample in case.samples:
        np.savez(feed_path, **{name: tensor.numpy() for name, tensor in sample.items()})
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            message = " ".join(process.stderr.split())
            return f"FAILS: {message[-300:]}"
        with torch.no_grad():
            expected = judging.arrays_in(case.model(**sample))
        with np.load(outputs_path) as outputs:
            difference = judging.find_difference(list(outputs.values()), expected)
        if difference:
            return f"WRONG: {difference}"
    return "right"


def judge_model(name: str, pythons: dict[str, str | None]) -> Iterator[str]:
    """Prints and yields a verdict for each kind of file, kind of axes, and runtime."""
    dynamic_case = cases.load(name)
    variants = {"fixed": dynamic_case.with_fixed_axes(), "dynamic": dynamic_case}
    for kind, (axes, case) in itertools.product(FILE_KINDS, variants.items()):
        runtimes = [runtime for runtime in kind.runtimes if pythons[runtime]]
        if not runtimes:
            continue
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, kind.name)
            result = torchferry.convert(case.model, case.example, path, opset=kind.opset, dynamic=case.dynamic)
            for runtime in runtimes:
                verdict = judge_file(pythons[runtime], runtime, result, case)
                print(f"{Path(name).stem}, {kind.name}, {axes} axes, {runtime}: {verdict}", flush=True)
                yield verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["torchvision:resnet18"], help="as for cases.load")
    for runtime in PROGRAMS:
        parser.add_argument(f"--{runtime}", metavar="PYTHON")
    options = parser.parse_args()
    pythons = {runtime: getattr(options, runtime) for runtime in PROGRAMS}
    verdicts = set()
    for name in options.names:
        verdicts.update(judge_model(name, pythons))
    return 0 if verdicts == {"right"} else 1


if __name__ == "__main__":
    sys.exit(main())
