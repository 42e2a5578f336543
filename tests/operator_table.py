"""Prints docs/operators.md from the rules."""

import collections
import textwrap

import onnx

from torchferry.capture import ops
from torchferry.lower.rules import DECOMPOSITIONS, LOWERINGS
from torchferry.lower.target import OpsetTarget
from torchferry.targets.caffe2 import supported_ops as caffe2
from torchferry.targets.tensorflow import supported_ops as tensorflow
from torchferry.targets.tensorrt import supported_ops as tensorrt

HEAD = """# Operators

This page is written by `python tests/operator_table.py > docs/operators.md`, and a test keeps it so.

## From PyTorch

These ATen operators have a translation of ours. Others go through onnxscript's `torch_lib`, or are decomposed by
PyTorch into those that do.
"""
MIDDLE = """
## To each target

What becomes of each operator of the recorded graph. *own*: the target has it. *built*: it is put together from other
operators. *no*: it is refused. Some attributes and types are refused even so, with the reason.
"""


def page():
    families = collections.defaultdict(set)
    for table in (ops.RULES, ops.DECOMPOSITIONS, ops.COMPLEX_RULES):
        for name, rule in table.items():
            families[getattr(rule, "func", rule).__module__.rpartition(".")[2].replace("_", " ")].add(name)
    lines = [HEAD]
    for family, names in sorted(families.items()):
        listed = ", ".join(f"`{name}`" for name in sorted(names))
        lines.append(textwrap.fill(f"- **{family}**: {listed}", 120, subsequent_indent="  "))
    targets = {f"opset {opset}": OpsetTarget(opset) for opset in (18, 11, 9)}
    targets |= {"TensorFlow": tensorflow.TENSORFLOW, "TFLite": tensorflow.LITE, "Caffe2": caffe2.CPU}
    targets |= {f"TensorRT {version}": tensorrt.engine(version) for version in ("7", "8.6")}
    lines += [MIDDLE, f"| | {' | '.join(targets)} |", "|---" * (len(targets) + 1) + "|"]
    for name in sorted(
        DECOMPOSITIONS.keys() | LOWERINGS.keys() | {*tensorflow.TENSORFLOW.kernels, *caffe2.CPU.kernels}
    ):
        if onnx.defs.has(name) or name in DECOMPOSITIONS:
            cells = [_cell(name, target) for target in targets.values()]
            lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def _cell(name, target):
    rules = [*DECOMPOSITIONS.get(name, []), *LOWERINGS.get(name, [])]
    return "own" if target.has(name) else "built" if any(target.opset in opsets for opsets, _ in rules) else "no"


if __name__ == "__main__":
    print(page())
