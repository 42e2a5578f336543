"""Rules for pools whose window a target cannot describe: dilated, rounded up, oddly padded, or not two-dimensional.

The padding becomes a Pad. If the target's own pool will not do for the rest, each tap of the window becomes a strided
Slice, and the slices are combined element by element. A MaxPool with kernel 3 and stride 2 on one axis is

    Max(x[0:-2:2], x[1:-1:2], x[2::2])

Maxima and sums are separable, so the axes are pooled one after another. The bounds of the slices do not depend on the
size of the input, which may therefore be dynamic.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import DataType

from torchferry.graph.builder import Value
from torchferry.lower.arithmetic import is_float
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.convolution import Window
from torchferry.lower.registry import decomposes, lowers
from torchferry.lower.slicing import END


@lowers("AveragePool", before=19)
@lowers("LpPool", before=18)
@lowers("MaxPool", before=10)
def drop_unit_dilations(op: LoweringBuilder, x: Value, *, dilations: Sequence[int] | None = None, **attrs: Any) -> Any:
    """These opsets lack the attribute, which has no effect if it is all ones."""
    if not dilations or set(dilations) != {1}:
        return None
    return op.call(op.op_type, x, outputs=op.output_count, **attrs)


@lowers("LpPool", before=18)
@lowers("MaxPool", "AveragePool", before=10)
def ceil_mode_as_padding(op: LoweringBuilder, x: Value, *, ceil_mode: int = 0, **attrs: Any) -> Any:
    """Rounding the number of windows up is the same as padding the end by one less than the stride."""
    if not ceil_mode or "dilations" in attrs:
        return None
    kernel = attrs["kernel_shape"]
    rank = len(kernel)
    pads = list(attrs.get("pads", [0] * 2 * rank))
    counts_padding = attrs.pop("count_include_pad", 0) and any(pads)
    if counts_padding or attrs.get("auto_pad", "NOTSET") != "NOTSET":
        op.refuse("its ceil_mode comes with padding that counts or is automatic")
    for axis, stride in enumerate(attrs.get("strides", [1] * rank)):
        # A last window that would start in the padding is dropped, so the padding stays shorter than the kernel.
        pads[rank + axis] = min(pads[rank + axis] + stride - 1, kernel[axis] - 1)
    attrs["pads"] = pads
    return op.call(op.op_type, x, outputs=op.output_count, **attrs)


@decomposes("MaxPool")
def max_pool(op: LoweringBuilder, x: Value, *, ceil_mode: int = 0, storage_order: int = 0, **attrs: Any) -> Any:
    window = Window.from_attributes(attrs)
    lowest: Any = -np.inf if x.dtype is None or is_float(x) else x.dtype.min
    if op.output_count > 1:
        if storage_order:
            op.refuse("it gives no indices in column-major order (storage_order=1)")
        return _max_pool_with_indices(op, x, window, ceil_mode, lowest)
    producer = x.producer()
    if producer is not None and producer.op_type == "Relu":  # Zero is low enough then, and is faster to pad with.
        lowest = 0
    return _pool_unpadded(op, _pad(op, x, window, ceil_mode, lowest), window, "MaxPool")


def _max_pool_with_indices(op: LoweringBuilder, x: Value, window: Window, ceil_mode: int, lowest: float) -> list[Value]:
    """Pools x together with a tensor of its flat indices, in which the padding has the index -1."""
    values = _pad(op, x, window, ceil_mode, lowest)
    sizes = op.sizes(x)
    indices = op.Reshape(op.arange(op.product(sizes)), op.shape(*sizes))
    indices = _pad(op, indices, window, ceil_mode, -1)
    # Of equal elements, the first in row-major order must win. So the last axis is pooled first.
    for axis in reversed(window.axes):
        value_taps = _taps(op, values, window, axis)
        index_taps = _taps(op, indices, window, axis)
        values = value_taps[0]
        indices = index_taps[0]
        for tap_values, tap_indices in zip(value_taps[1:], index_taps[1:]):
            wins = op.Or(op.Greater(tap_values, values), op.Less(indices, 0))
            values = op.Where(wins, tap_values, values)
            indices = op.Where(wins, tap_indices, indices)
    return [values, indices]


@decomposes("AveragePool")
def average_pool(
    op: LoweringBuilder, x: Value, *, ceil_mode: int = 0, count_include_pad: int = 0, **attrs: Any
) -> Value:
    """Averages over the zero-padded input, and divides by the share of each window that is meant to count."""
    window = Window.from_attributes(attrs)
    means = _pool_unpadded(op, _pad(op, x, window, ceil_mode, 0.0), window, "AveragePool")
    overhang = _ceil_mode_padding(window, ceil_mode)
    if not overhang.any() and (count_include_pad or not window.is_padded):
        return means
    # This image is 1 where an element counts. What ceil_mode adds never does.
    counted = op.cast(op.Expand(np.float32(1), op.shape(1, 1, *op.sizes(x)[2:])), x.dtype)
    counted = _pad(op, counted, window, ceil_mode=0, value=float(count_include_pad))
    counted = op.Pad(counted, [*window.zeros, *overhang], None, window.axes)
    return op.Div(means, _pool_unpadded(op, counted, window, "AveragePool"))


@decomposes("LpPool")
def lp_pool(op: LoweringBuilder, x: Value, *, ceil_mode: int = 0, p: int = 2, **attrs: Any) -> Value:
    window = Window.from_attributes(attrs)
    powers = _pad(op, op.Pow(op.Abs(x), p), window, ceil_mode, 0.0)
    sums = op.Mul(_pool_unpadded(op, powers, window, "AveragePool"), window.kernel.prod())
    return op.Pow(sums, 1 / p)


@decomposes("MaxUnpool")
def max_unpool(op: LoweringBuilder, x: Value, indices: Value, shape: Value | None = None, **attrs: Any) -> Value:
    """Scatters x into a flat vector of zeros."""
    window = Window.from_attributes(attrs)
    sizes = op.sizes(x)
    strided_sizes = op.Mul(op.shape(*sizes[2:]), window.strides)
    if shape is None:
        border = window.span - window.strides - window.before - window.after
        shape = op.shape(*sizes[:2], op.Add(strided_sizes, border))
    length = op.ReduceProd(op.cast(shape, DataType.INT64), [0])
    zeros = op.cast(op.Expand(np.float32(0), length), x.dtype)
    return op.Reshape(op.ScatterElements(zeros, op.Reshape(indices, [-1]), op.Reshape(x, [-1])), shape)


def _ceil_mode_padding(window: Window, ceil_mode: int) -> np.ndarray:
    """Returns the further padding at the end of each axis that stands for `ceil_mode`. No window starts in it."""
    if not ceil_mode:
        return window.zeros
    return np.clip(window.span - 1 - window.after, 0, window.strides - 1)


def _pad(op: LoweringBuilder, x: Value, window: Window, ceil_mode: int, value: float) -> Value:
    """Applies the padding of the window, and that which stands for `ceil_mode`."""
    after = window.after + _ceil_mode_padding(window, ceil_mode)
    pads = [*window.before, *after]
    if not any(pads):
        return x
    return op.Pad(x, pads, None if value == 0 else value, window.axes)


def _pool_unpadded(op: LoweringBuilder, x: Value, window: Window, op_type: str) -> Value:
    """Writes a MaxPool or an AveragePool that ignores the window's padding. Every engine has the plain 2-D ones."""
    if op.rank(x) == 4 and window.dilations.max() == 1:
        return op.native(op_type, x, kernel_shape=window.kernel.tolist(), strides=window.strides.tolist())
    combine = op.Max if op_type == "MaxPool" else op.Add
    for axis in window.axes:
        x = functools.reduce(combine, _taps(op, x, window, axis))
    if op_type == "MaxPool":
        return x
    return op.Div(x, float(window.kernel.prod()))


def _taps(op: LoweringBuilder, x: Value, window: Window, axis: int) -> list[Value]:
    """Returns a slice of x for each position in the window along one axis, with an element for each window."""
    spatial_axis = axis - 2
    span = int(window.span[spatial_axis])
    stride = int(window.strides[spatial_axis])
    dilation = int(window.dilations[spatial_axis])
    taps = []
    for offset in range(0, span, dilation):
        rest_of_window = span - 1 - offset
        end = -rest_of_window if rest_of_window else END
        taps.append(op.Slice(x, [offset], [end], [axis], [stride]))
    return taps
