"""Padding, in the modes and by the amounts that a target lacks."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchferry.graph.builder import Value, constant, constant_value, elements
from torchferry.lower.arithmetic import is_float
from torchferry.lower.indexing import never_negative
from torchferry.lower.rules import LoweringBuilder, decomposes, lowers

#: For each axis, the amounts before and after: numbers, or vectors of one.
Sides = list[tuple[Any, Any]]


def sides_of(op: LoweringBuilder, x: Value, pads: Value, axes: Value | None) -> Sides:
    amounts, rank = elements(op, pads) or op.refuse("the length of its pads is not known"), op.rank(x)
    along = [axis % rank for axis in op.fixed(axes, "axes")] if axes else list(range(rank))
    given = dict(zip(along, zip(amounts, amounts[len(along) :])))
    return [given.get(axis, (0, 0)) for axis in range(rank)]


def widths_of(sides: Sides) -> list[Any]:
    return [pair[side] for side in (0, 1) for pair in sides]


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
    if axes is None and mode != "wrap" and op.target.opset >= 11:
        return None
    widths = widths_of(sides_of(op, x, pads, axes))
    if mode != "wrap" and op.target.opset >= 11:
        return op.Pad(x, op.shape(*widths), value, mode=mode)
    filler = np.zeros(()) if value is None else constant_value(value)
    if mode != "wrap" and filler is not None and is_float(x) and not any(isinstance(each, Value) for each in widths):
        return op.native("Pad", x, pads=widths, mode=mode, value=float(filler.item()) if mode == "constant" else None)
    return pad_as_gathers(op, x, pads, value, axes, mode=mode)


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
    for axis, (before, after) in enumerate(sides_of(op, x, pads, axes)):
        if (before, after) != (0, 0):
            x = _pad_by_gather(op, x, axis, op.shape(before), op.shape(after), mode, value)
    return x


def pad_then_crop(
    op: LoweringBuilder, x: Value, pads: Value, value: Value | None = None, axes: Value | None = None, **attrs: Any
) -> Value:
    """For engines that take no negative amount."""
    sides = [[op.shape(amount) for amount in pair] for pair in sides_of(op, x, pads, axes)]
    grown = [(a if never_negative(a) else op.Max(a, 0), b if never_negative(b) else op.Max(b, 0)) for a, b in sides]
    x = op.Pad(x, op.shape(*widths_of(grown)), value, **attrs)
    for axis, ((before, after), kept) in enumerate(zip(sides, grown)):
        if (before, after) != kept:
            x = op.Slice(x, op.Sub(kept[0], before), op.Add(op.size(x, axis), op.Sub(after, kept[1])), [axis])
    return x


def _pad_by_gather(
    op: LoweringBuilder, x: Value, axis: int, before: Value, after: Value, mode: str, value: Value | None
) -> Value:
    if mode == "wrap":  # what a negative amount cuts off does not come round again
        x = op.Slice(x, op.Max(op.Neg(before), 0), op.Add(op.size(x, axis), op.Min(after, 0)), [axis])
        before, after = op.Max(before, 0), op.Max(after, 0)
    size = op.size(x, axis)
    last, place = op.Sub(size, 1), op.Sub(op.arange(op.Add(op.Add(size, before), after)), before)
    if mode == "constant":
        one_row = op.shape(*(1 if each == axis else op.size(x, each) for each in range(op.rank(x))))
        filler = op.Expand(value or constant(np.zeros((), x.dtype.numpy() if x.dtype else None)), one_row)
        return op.take(op.Concat(x, filler, axis=axis), op.Where(op.Less(place, 0), size, op.Min(place, size)), axis)
    if mode == "reflect":
        return op.take(x, op.Sub(last, op.Abs(op.Sub(last, op.Mod(place, op.Max(op.Mul(last, 2), 1))))), axis)
    return op.take(x, op.Mod(place, size) if mode == "wrap" else op.Min(op.Max(place, 0), last), axis)
