"""Rules that bring the nodes of an existing file, whatever its opset, to their canonical (opset 18) signatures.

All other rules then have only one form of each operator to deal with. From opset 11, for example,

    Squeeze(x, axes=[0])    becomes    Squeeze(x, [0])

A node without a rule here already has its canonical signature.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchferry.graph.builder import Value, constant, constant_value
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.reductions import REDUCTIONS_BESIDES_SUM, SOFTMAXES
from torchferry.lower.registry import Rule, upgrades


def _attributes_to_inputs(*names: str) -> Rule:
    """Makes a rule for an operator whose attributes of these names later became inputs, in this order."""

    def rule(op: LoweringBuilder, x: Value, **attrs: Any) -> Any:
        inputs = [attrs.pop(name, None) for name in names]
        return op.call(op.op_type, x, *inputs, outputs=op.output_count, **attrs)

    return rule


upgrades("Squeeze", "Unsqueeze", "ReduceSum", before=13)(_attributes_to_inputs("axes"))
upgrades(*REDUCTIONS_BESIDES_SUM, before=18)(_attributes_to_inputs("axes"))
upgrades("Slice", before=10)(_attributes_to_inputs("starts", "ends", "axes"))
upgrades("Clip", before=11)(_attributes_to_inputs("min", "max"))
upgrades("Pad", before=11)(_attributes_to_inputs("pads", "value"))
upgrades("Dropout", before=12)(_attributes_to_inputs("ratio"))


@upgrades("TopK", before=10)
def top_k(op: LoweringBuilder, x: Value, *, k: int, axis: int = -1) -> Sequence[Value]:
    return op.TopK(x, [k], axis=axis, outputs=2)


@upgrades("Scatter")
def scatter(op: LoweringBuilder, *inputs: Value, axis: int = 0) -> Value:
    return op.ScatterElements(*inputs, axis=axis)


@upgrades("CastLike")
def cast_like(op: LoweringBuilder, x: Value, like: Value, **_: Any) -> Value | None:
    if like.dtype is None:
        return None
    return op.cast(x, like.dtype)


@upgrades("Range")
def range_of_scalars(op: LoweringBuilder, *bounds: Value) -> Value:
    """Makes each bound a scalar. Runtimes accept a vector of one element too, but only while its shape is unknown."""
    scalars = []
    for bound in bounds:
        is_scalar = bound.shape is not None and len(bound.shape) == 0
        scalars.append(bound if is_scalar else op.Reshape(bound, []))
    return op.Range(*scalars)


@upgrades("Constant")
def constant_node(op: LoweringBuilder, **attrs: Any) -> Value | None:
    """Turns the node into a constant value, unless it is sparse or holds strings."""
    [(name, value)] = attrs.items()
    if name == "sparse_value" or "string" in name:
        return None
    if name == "value":
        holds_strings = value.dtype.kind in "OSU"
        return None if holds_strings else constant(value)
    dtype = np.float32 if "float" in name else np.int64
    return constant(np.array(value, dtype))


@upgrades("Split", before=18)
def split(
    op: LoweringBuilder, x: Value, sizes: Value | None = None, *, axis: int = 0, split: Sequence[int] | None = None
) -> Any:
    """The lengths are an attribute before opset 13. Without lengths, opset 18 wants `num_outputs`."""
    lengths = sizes or split
    num_outputs = None if lengths else op.output_count
    return op.Split(x, lengths, axis=axis, num_outputs=num_outputs, outputs=op.output_count)


@upgrades(*SOFTMAXES, before=13)
def flattening_softmax(op: LoweringBuilder, x: Value, *, axis: int = 1) -> Value:
    """Before opset 13, a softmax runs over all the axes from `axis` on, as if they were one."""
    if op.target.opset < 13:
        return op.native(op.op_type, x, axis=axis)
    if axis == -1 or (x.shape is not None and axis == len(x.shape) - 1):
        return op.call(op.op_type, x, axis=-1)
    rows = op.call(op.op_type, op.Flatten(x, axis=axis), axis=-1)
    return op.Reshape(rows, op.Shape(x), allowzero=1)


@upgrades("Upsample")
@upgrades("Resize", before=11)
def asymmetric_resize(
    op: LoweringBuilder, x: Value, factors: Value | None = None, *, mode: str = "nearest", scales: Any = None
) -> Value:
    """Before opset 11, coordinates are always asymmetric. Before opset 9, the factors are the attribute `scales`."""
    if factors is None:
        factors = constant(np.array(scales, np.float32))
    mode = mode.removeprefix("bi")
    if op.target.opset == 10:
        return op.native("Resize", x, factors, mode=mode)
    if op.target.opset == 9 and op.op_type == "Upsample":
        return op.native("Upsample", x, factors, mode=mode)

    attrs = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    known_factors = constant_value(factors)
    may_shrink = op.op_type == "Resize" and (known_factors is None or (known_factors < 1).any())
    if mode == "nearest" and may_shrink:
        # The specification is silent on rounding. ONNX Runtime rounds up on the axes that shrink, so those go first.
        x = op.Resize(x, None, op.Min(factors, 1.0), nearest_mode="ceil", **attrs)
        factors = op.Max(factors, 1.0)
    return op.Resize(x, None, factors, nearest_mode="floor", **attrs)


@upgrades("RoiAlign", before=16)
def unshifted_roi_align(op: LoweringBuilder, *inputs: Value, **attrs: Any) -> Value:
    """Before opset 16, boxes are not shifted by half a pixel."""
    return op.RoiAlign(*inputs, coordinate_transformation_mode="output_half_pixel", **attrs)


@upgrades("BatchNormalization", before=9)
def spatial_batch_norm(op: LoweringBuilder, *inputs: Value, spatial: int = 1, **attrs: Any) -> Value:
    if not spatial:
        op.refuse("it has statistics for each position")
    return op.BatchNormalization(*inputs, **attrs)


@upgrades("GridSample", since=20)
def grid_sample(op: LoweringBuilder, x: Value, grid: Value, *, mode: str = "linear", **attrs: Any) -> Value:
    """Opset 20 says "linear" and "cubic" for "bilinear" and "bicubic"."""
    if mode != "nearest":
        mode = f"bi{mode}"
    return op.GridSample(x, grid, mode=mode, **attrs)


@upgrades("DFT", since=20)
def dft(op: LoweringBuilder, x: Value, length: Value | None = None, axis: Value | None = None, **attrs: Any) -> Value:
    """From opset 20, the axis is an input, and defaults to -2."""
    signal_axis = -2 if axis is None else op.require_constant(axis, "axis")
    return op.DFT(x, length, axis=signal_axis % op.rank(x), **attrs)


@upgrades("GroupNormalization", since=21)
def group_norm(
    op: LoweringBuilder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, **_: Any
) -> Value:
    return op.GroupNorm(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


@upgrades("GroupNormalization", before=21)
def group_norm_scaled_per_group(
    op: LoweringBuilder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Value:
    """Before opset 21, scale and bias have an entry for each group, and not for each channel."""
    groups_by_channels = op.shape(num_groups, op.Div(op.size(x, 1), num_groups))

    def per_channel(per_group: Value) -> Value:
        return op.Reshape(op.Expand(op.Unsqueeze(per_group, [1]), groups_by_channels), [-1])

    return op.GroupNorm(x, per_channel(scale), per_channel(bias), num_groups=num_groups, epsilon=epsilon)


@upgrades("Attention")
def standard_attention(op: LoweringBuilder, *inputs: Value | None, **attrs: Any) -> Any:
    """Keeps ONNX's Attention away from the rules for ours, which has the same name but far fewer options."""
    return op.native("Attention", *inputs, outputs=op.output_count, **attrs)
