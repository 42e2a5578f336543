"""Rules for Pad, in the modes and by the amounts that a target lacks.

Any padding of one axis is a Gather with suitable indices. To pad [a, b, c] by two in front:

    edge        0 0 0 1 2    a a a b c
    reflect     2 1 0 1 2    c b a b c
    wrap        1 2 0 1 2    b c a b c
    constant    3 3 0 1 2    v v a b c    from [a, b, c, v], with the constant appended

The indices are computed in the graph, so the sizes and the amounts may be dynamic. A negative amount crops.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchferry.graph.builder import Value, constant_value, elements
from torchferry.lower.arithmetic import is_float
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.indexing import is_never_negative
from torchferry.lower.registry import decomposes, lowers
from torchferry.lower.shape_ops import zeros_of_type


class AxisPadding(NamedTuple):
    """The padding of one axis. Each amount is a number, or a vector of one element."""

    before: Any
    after: Any


NO_PADDING = AxisPadding(0, 0)


def axis_paddings(op: LoweringBuilder, x: Value, pads: Value, axes: Value | None) -> list[AxisPadding]:
    """Reads the `pads` and `axes` of a Pad as the padding of every axis of x."""
    amounts = elements(op, pads)
    if not amounts:
        op.refuse("the length of its pads is not known")
    rank = op.rank(x)
    padded_axes = range(rank) if axes is None else op.require_constant(axes, "axes")
    paddings = [NO_PADDING] * rank
    for axis, before, after in zip(padded_axes, amounts, amounts[len(padded_axes) :]):
        paddings[axis % rank] = AxisPadding(before, after)
    return paddings


def _as_pads(paddings: Sequence[AxisPadding]) -> list[Any]:
    """Lists the amounts in ONNX's order: all the starts, and then all the ends."""
    return [padding.before for padding in paddings] + [padding.after for padding in paddings]


@lowers("Pad", before=19)
def pad(
    op: LoweringBuilder,
    x: Value,
    pads: Value,
    value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value | None:
    """The mode "wrap" came with opset 19, and `axes` with 18. Before 11, Pad takes only floats, and attributes."""
    has_mode = mode != "wrap"
    if has_mode and axes is None and op.target.opset >= 11:
        return None
    amounts = _as_pads(axis_paddings(op, x, pads, axes))
    if has_mode and op.target.opset >= 11:
        return op.Pad(x, op.shape(*amounts), value, mode=mode)

    known_value = np.zeros(()) if value is None else constant_value(value)
    has_dynamic_amount = any(isinstance(amount, Value) for amount in amounts)
    if not has_mode or known_value is None or has_dynamic_amount or not is_float(x):
        return pad_as_gathers(op, x, pads, value, axes, mode=mode)
    if mode == "constant":
        return op.native("Pad", x, pads=amounts, mode=mode, value=float(known_value.item()))
    return op.native("Pad", x, pads=amounts, mode=mode)


@decomposes("Pad")
def pad_as_gathers(
    op: LoweringBuilder,
    x: Value,
    pads: Value,
    value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    for axis, padding in enumerate(axis_paddings(op, x, pads, axes)):
        if padding != NO_PADDING:
            x = _pad_axis_by_gather(op, x, axis, op.shape(padding.before), op.shape(padding.after), mode, value)
    return x


def _pad_axis_by_gather(
    op: LoweringBuilder, x: Value, axis: int, before: Value, after: Value, mode: str, value: Value | None
) -> Value:
    if mode == "wrap":  # What a negative amount cuts off must not come round again, so it is cropped first.
        start = op.Max(op.Neg(before), 0)
        end = op.Add(op.size(x, axis), op.Min(after, 0))
        x = op.Slice(x, start, end, [axis])
        before = op.Max(before, 0)
        after = op.Max(after, 0)
    size = op.size(x, axis)
    last = op.Sub(size, 1)
    padded_size = op.Add(op.Add(size, before), after)
    positions = op.Sub(op.arange(padded_size), before)  # They run from -before to size + after - 1.

    if mode == "constant":
        x = _append_constant(op, x, axis, value)
        indices = op.Where(op.Less(positions, 0), size, op.Min(positions, size))
    elif mode == "reflect":
        period = op.Max(op.Mul(last, 2), 1)
        indices = op.Sub(last, op.Abs(op.Sub(last, op.Mod(positions, period))))
    elif mode == "wrap":
        indices = op.Mod(positions, size)
    else:
        indices = op.Min(op.Max(positions, 0), last)
    return op.take(x, indices, axis)


def _append_constant(op: LoweringBuilder, x: Value, axis: int, value: Value | None) -> Value:
    """Lengthens an axis by one slice that is filled with the value, or else with zeros."""
    slice_sizes = [1 if other == axis else op.size(x, other) for other in range(op.rank(x))]
    slice_shape = op.shape(*slice_sizes)
    if value is None:
        value = zeros_of_type(x, shape=[])
    return op.Concat(x, op.Expand(value, slice_shape), axis=axis)


def pad_then_crop(
    op: LoweringBuilder, x: Value, pads: Value, value: Value | None = None, axes: Value | None = None, **attrs: Any
) -> Value:
    """For engines that take no negative amount: pads by the positive amounts, and slices the negative ones off."""

    def at_least_zero(amount: Value) -> Value:
        return amount if is_never_negative(amount) else op.Max(amount, 0)

    wanted = [AxisPadding(op.shape(before), op.shape(after)) for before, after in axis_paddings(op, x, pads, axes)]
    applied = [AxisPadding(at_least_zero(before), at_least_zero(after)) for before, after in wanted]
    x = op.Pad(x, op.shape(*_as_pads(applied)), value, **attrs)
    for axis in range(len(wanted)):
        if wanted[axis] != applied[axis]:
            start = op.Sub(applied[axis].before, wanted[axis].before)
            end = op.Add(op.size(x, axis), op.Sub(wanted[axis].after, applied[axis].after))
            x = op.Slice(x, start, end, [axis])
    return x
