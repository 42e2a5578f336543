"""Prints docs/operators.md from the registered rules and each target's supported ops."""

import collections
import functools
import textwrap

import onnx

from torchferry.capture import ops
from torchferry.lower.registry import DECOMPOSITIONS, LOWERINGS
from torchferry.lower.target import OpsetTarget
from torchferry.targets.caffe2 import supported_ops as caffe2
from torchferry.targets.tensorflow import supported_ops as tensorflow
from torchferry.targets.tensorrt import supported_ops as tensorrt
from torchferry.targets.tflite import supported_ops as tflite

PYTORCH_INTRO = """# Operators

This page is written by `python tests/operator_table.py > docs/operators.md`, and a test keeps it so.

## From PyTorch

These ATen operators have a translation of ours. Others go through onnxscript's `torch_lib`, or are decomposed by
PyTorch into those that do.
"""
TARGETS_INTRO = """
## To each target

What becomes of each operator of the recorded graph. *own*: the target has it. *built*: it is put together from other
operators. *no*: it is refused. Some attributes and types are refused even so, with the reason.
"""


def page():
    return "\n".join([PYTORCH_INTRO, *_aten_operator_list(), TARGETS_INTRO, *_target_table()])


def _aten_operator_list():
    """One bullet for each file of `capture/ops`, with the operators that it translates."""
    families = collections.defaultdict(set)
    for table in (ops.RULES, ops.DECOMPOSITIONS, ops.COMPLEX_RULES):
        for name, rule in table.items():
            families[_family_of(rule)].add(name)

    bullets = []
    for family, names in sorted(families.items()):
        listed = ", ".join(f"`{name}`" for name in sorted(names))
        bullets.append(textwrap.fill(f"- **{family}**: {listed}", 120, subsequent_indent="  "))
    return bullets


def _family_of(rule):
    """The name of the file that defines the rule, as words."""
    function = rule.func if isinstance(rule, functools.partial) else rule
    return function.__module__.rpartition(".")[2].replace("_", " ")


def _target_table():
    """The lines of a Markdown table, with a row for each operator and a column for each target."""
    targets = {
        "opset 18": OpsetTarget(18),
        "opset 11": OpsetTarget(11),
        "opset 9": OpsetTarget(9),
        "TensorFlow": tensorflow.TENSORFLOW,
        "TFLite": tflite.LITE,
        "Caffe2": caffe2.CPU,
        "TensorRT 7": tensorrt.target_for_version("7"),
        "TensorRT 8.6": tensorrt.target_for_version("8.6"),
    }
    lines = [f"| | {' | '.join(targets)} |", "|---" * (len(targets) + 1) + "|"]
    op_types = {*DECOMPOSITIONS, *LOWERINGS, *tensorflow.TENSORFLOW.kernels, *caffe2.CPU.kernels}
    for op_type in sorted(op_types):
        if onnx.defs.has(op_type) or op_type in DECOMPOSITIONS:
            cells = [_support(op_type, target) for target in targets.values()]
            lines.append(f"| {op_type} | {' | '.join(cells)} |")
    return lines


def _support(op_type, target):
    if target.has(op_type):
        return "own"
    rules = [*DECOMPOSITIONS.get(op_type, []), *LOWERINGS.get(op_type, [])]
    if any(target.opset in opsets for opsets, _ in rules):
        return "built"
    return "no"


if __name__ == "__main__":
    print(page())
