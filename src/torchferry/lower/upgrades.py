"""Brings the nodes of an existing file, whatever its opset, to their canonical signatures."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchferry.graph.builder import Value, constant, constant_value
from torchferry.lower.reductions import REDUCTIONS, SOFTMAXES
from torchferry.lower.rules import LoweringBuilder, Rule, upgrades


def _as_inputs(*names: str) -> Rule:
    """For attributes that have since become inputs, in this order."""

    def rule(op: LoweringBuilder, x: Value, **attrs: Any) -> Any:
        moved = [attrs.pop(name, None) for name in names]
        return op.call(op.op_type, x, *moved, outputs=op.count, **attrs)

    return rule


upgrades("Squeeze", "Unsqueeze", "ReduceSum", before=13)(_as_inputs("axes"))
upgrades(*(name for name in REDUCTIONS if name != "ReduceSum"), before=18)(_as_inputs("axes"))
upgrades("Slice", before=10)(_as_inputs("starts", "ends", "axes"))
upgrades("Clip", before=11)(_as_inputs("min", "max"))
upgrades("Pad", before=11)(_as_inputs("pads", "value"))
upgrades("Dropout", before=12)(_as_inputs("ratio"))
upgrades("TopK", before=10)(lambda op, x, *, k, axis=-1: op.TopK(x, [k], axis=axis, outputs=2))
upgrades("Scatter")(lambda op, *inputs, axis=0: op.ScatterElements(*inputs, axis=axis))
upgrades("CastLike")(lambda op, x, like, **_: like.dtype and op.cast(x, like.dtype))


@upgrades("Range")
def range_(op: LoweringBuilder, *bounds: Value) -> Value:
    """Runtimes let a vector of one pass for a scalar, until its shape is known."""
    return op.Range(
        *(each if each.shape is not None and len(each.shape) == 0 else op.Reshape(each, []) for each in bounds)
    )


@upgrades("Constant")
def constant_node(op: LoweringBuilder, **attrs: Any) -> Value | None:
    [(name, value)] = attrs.items()
    if name == "sparse_value" or "string" in name or (name == "value" and value.dtype.kind in "OSU"):
        return None
    return constant(value if name == "value" else np.array(value, np.float32 if "float" in name else np.int64))


@upgrades("Split", before=18)
def split(
    op: LoweringBuilder, x: Value, sizes: Value | None = None, *, axis: int = 0, split: Sequence[int] | None = None
) -> Any:
    lengths = sizes or split
    return op.Split(x, lengths, axis=axis, num_outputs=None if lengths else op.count, outputs=op.count)


@upgrades(*SOFTMAXES, before=13)
def flat_softmax(op: LoweringBuilder, x: Value, *, axis: int = 1) -> Value:
    """It used to work on all the axes from this one on."""
    if op.target.opset < 13:
        return op.native(op.op_type, x, axis=axis)
    if axis == -1 or (x.shape is not None and axis == len(x.shape) - 1):
        return op.call(op.op_type, x, axis=-1)
    return op.Reshape(op.call(op.op_type, op.Flatten(x, axis=axis), axis=-1), op.Shape(x))


@upgrades("Upsample")
@upgrades("Resize", before=11)
def old_resize(
    op: LoweringBuilder, x: Value, factors: Value | None = None, *, mode: str = "nearest", scales: Any = None
) -> Value:
    given = factors or constant(np.array(scales, np.float32))
    if op.target.opset == 10 or (op.target.opset == 9 and op.op_type == "Upsample"):
        return op.native("Resize" if op.target.opset == 10 else "Upsample", x, given, mode=mode.removeprefix("bi"))
    attrs = {"mode": mode.removeprefix("bi"), "coordinate_transformation_mode": "asymmetric"}
    if mode == "nearest" and op.op_type == "Resize" and ((fixed := constant_value(given)) is None or (fixed < 1).any()):
        # The specification is silent; ONNX Runtime rounds up on the axes that shrink.
        x, given = op.Resize(x, None, op.Min(given, 1.0), nearest_mode="ceil", **attrs), op.Max(given, 1.0)
    return op.Resize(x, None, given, nearest_mode="floor", **attrs)


@upgrades("RoiAlign", before=16)
def old_roi_align(op: LoweringBuilder, *inputs: Value, **attrs: Any) -> Value:
    return op.RoiAlign(*inputs, coordinate_transformation_mode="output_half_pixel", **attrs)


@upgrades("BatchNormalization", before=9)
def spatial_batch_norm(op: LoweringBuilder, *inputs: Value, spatial: int = 1, **attrs: Any) -> Value:
    return op.BatchNormalization(*inputs, **attrs) if spatial else op.refuse("it has statistics for each position")


@upgrades("GridSample", since=20)
def grid_sample(op: LoweringBuilder, x: Value, grid: Value, *, mode: str = "linear", **attrs: Any) -> Value:
    return op.GridSample(x, grid, mode=mode if mode == "nearest" else f"bi{mode}", **attrs)


@upgrades("DFT", since=20)
def dft(op: LoweringBuilder, x: Value, length: Value | None = None, axis: Value | None = None, **attrs: Any) -> Value:
    return op.DFT(x, length, axis=(-2 if axis is None else op.fixed(axis, "axis")) % op.rank(x), **attrs)


@upgrades("GroupNormalization", since=21)
def group_norm(
    op: LoweringBuilder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, **_: Any
) -> Value:
    return op.GroupNorm(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


@upgrades("GroupNormalization", before=21)
def old_group_norm(op: LoweringBuilder, x: Value, *per_group: Value, num_groups: int, epsilon: float = 1e-5) -> Value:
    """Scale and bias used to be given for each group, and not for each channel."""
    copies = op.shape(num_groups, op.Div(op.size(x, 1), num_groups))
    scale, bias = (op.Reshape(op.Expand(op.Unsqueeze(each, [1]), copies), [-1]) for each in per_group)
    return op.GroupNorm(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


@upgrades("Attention")
def standard_attention(op: LoweringBuilder, *inputs: Value | None, **attrs: Any) -> Any:
    """It shares its name with an operator of ours, but takes much more."""
    return op.native("Attention", *inputs, outputs=op.count, **attrs)
