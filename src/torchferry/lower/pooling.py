"""Pooling windows that a target cannot describe."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchferry.graph.builder import Value
from torchferry.lower.arithmetic import is_float
from torchferry.lower.convolution import Window
from torchferry.lower.reductions import END
from torchferry.lower.rules import LoweringBuilder, T, decomposes, lowers


@lowers("AveragePool", before=19)
@lowers("LpPool", before=18)
@lowers("MaxPool", before=10)
def undilated(op: LoweringBuilder, x: Value, *, dilations: Sequence[int] | None = None, **attrs: Any) -> Any:
    return op.call(op.op_type, x, outputs=op.count, **attrs) if dilations and set(dilations) == {1} else None


@lowers("LpPool", before=18)
@lowers("MaxPool", "AveragePool", before=10)
def rounding_up(op: LoweringBuilder, x: Value, *, ceil_mode: int = 0, **attrs: Any) -> Any:
    """Rounding the number of windows up is the same as padding the end by one less than the stride."""
    if not ceil_mode or "dilations" in attrs:
        return None
    kernel = attrs["kernel_shape"]
    rank, pads = len(kernel), list(attrs.get("pads", [0] * 2 * len(kernel)))
    if attrs.get("auto_pad", "NOTSET") != "NOTSET" or (attrs.get("count_include_pad") and any(pads)):
        op.refuse("its ceil_mode comes with padding that counts or is automatic")
    for axis, stride in enumerate(attrs.get("strides", [1] * rank)):
        extra = stride - 1
        if pads[axis + rank] + extra >= kernel[axis]:
            # A last window that starts in the padding is dropped, so the padding is never as long as the kernel.
            extra = kernel[axis] - 1 - pads[axis + rank]
        pads[axis + rank] += extra
    attrs.pop("count_include_pad", None)
    return op.call(op.op_type, x, outputs=op.count, **attrs | {"pads": pads})


def _overhang(window: Window, ceil_mode: int) -> np.ndarray:
    """The padding at the end that stands for rounding up. No window starts in it."""
    return np.clip(window.span - 1 - window.after, 0, window.strides - 1) * ceil_mode


def _taps(op: LoweringBuilder, x: Value, window: Window, axis: int) -> list[Value]:
    """For each place in the window along one axis, the elements that it meets."""
    span, stride, dilation = (int(each[axis - 2]) for each in (window.span, window.strides, window.dilations))
    return [op.Slice(x, [first], [first + 1 - span or END], [axis], [stride]) for first in range(0, span, dilation)]


def _combined(op: LoweringBuilder, x: Value, window: Window, op_type: str) -> Value:
    """A pool with no padding."""
    if op.rank(x) == 4 and window.dilations.max() == 1:
        return op.native(op_type, x, kernel_shape=window.kernel.tolist(), strides=window.strides.tolist())
    for axis in window.axes:
        x = functools.reduce(op.Max if op_type == "MaxPool" else op.Add, _taps(op, x, window, axis))
    return x if op_type == "MaxPool" else op.Div(x, float(window.kernel.prod()))


def _padded(op: LoweringBuilder, x: Value, window: Window, ceil_mode: int, filler: float) -> Value:
    pads = [*window.before, *window.after + _overhang(window, ceil_mode)]
    return op.Pad(x, pads, filler or None, window.axes) if any(pads) else x


@decomposes("MaxPool")
def max_pool(op: LoweringBuilder, x: Value, *, ceil_mode: int = 0, storage_order: int = 0, **attrs: Any) -> Any:
    window = Window.of(attrs)
    lowest: Any = -np.inf if is_float(x) or x.dtype is None else x.dtype.min
    if op.count == 1:
        is_rectified = (producer := x.producer()) is not None and producer.op_type == "Relu"  # zeros are padded faster
        return _combined(op, _padded(op, x, window, ceil_mode, 0 if is_rectified else lowest), window, "MaxPool")
    best = _padded(op, x, window, ceil_mode, lowest)
    if storage_order:
        return None
    places = op.Reshape(op.arange(op.product(op.sizes(x))), op.shape(*op.sizes(x)))
    places = _padded(op, places, window, ceil_mode, -1)
    for axis in reversed(window.axes):  # of equal elements the first wins, and the last axis runs fastest
        (best, places), *others = zip(_taps(op, best, window, axis), _taps(op, places, window, axis))
        for values, theirs in others:
            wins = op.Or(op.Greater(values, best), op.Less(places, 0))
            best, places = op.Where(wins, values, best), op.Where(wins, theirs, places)
    return best, places


@decomposes("AveragePool")
def average_pool(
    op: LoweringBuilder, x: Value, *, ceil_mode: int = 0, count_include_pad: int = 0, **attrs: Any
) -> Value:
    window = Window.of(attrs)
    means = _combined(op, _padded(op, x, window, ceil_mode, 0.0), window, "AveragePool")
    if not _overhang(window, ceil_mode).any() and (count_include_pad or not window.is_padded):
        return means
    counted = op.cast(op.Expand(np.float32(1), op.shape(1, 1, *op.sizes(x)[2:])), x.dtype)
    counted = _padded(op, counted, window, 0, float(count_include_pad))
    counted = op.Pad(counted, [*0 * window.span, *_overhang(window, ceil_mode)], None, window.axes)
    return op.Div(means, _combined(op, counted, window, "AveragePool"))


@decomposes("LpPool")
def lp_pool(op: LoweringBuilder, x: Value, *, ceil_mode: int = 0, p: int = 2, **attrs: Any) -> Value:
    window = Window.of(attrs)
    means = _combined(op, _padded(op, op.Pow(op.Abs(x), p), window, ceil_mode, 0.0), window, "AveragePool")
    return op.Pow(op.Mul(means, window.kernel.prod()), 1 / p)


@decomposes("MaxUnpool")
def max_unpool(op: LoweringBuilder, x: Value, places: Value, shape: Value | None = None, **attrs: Any) -> Value:
    window = Window.of(attrs)
    grown = op.Mul(op.shape(*op.sizes(x)[2:]), window.strides)
    shape = shape or op.shape(
        *op.sizes(x)[:2], op.Add(grown, window.span - window.strides - window.before - window.after)
    )
    zeros = op.cast(op.Expand(np.float32(0), op.ReduceProd(op.cast(shape, T.INT64), [0])), x.dtype)
    return op.Reshape(op.ScatterElements(zeros, op.Reshape(places, [-1]), op.Reshape(x, [-1])), shape)
