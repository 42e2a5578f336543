"""The formulas for sizes that several operators share: broadcasting, reducing, reshaping, slicing and windows.

They work on ints and size expressions alike, and never branch on the value that an expression has in one trace. Where
a formula holds only under a condition, it reports that through `require`. For example, broadcasting [n, 1] with
[m, 3] gives [max(n, m), 3], and requires `n == m or n == 1 or m == 1`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torchferry.capture.ir.values import Dims, Value
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym, is_data_dependent

#: Reports a shape constraint.
Require = Callable[[Sym], None]

#: The end of a slice that goes to the end of its axis, whatever the size of that is.
END = 2**63 - 1
#: A slice bound of at least this magnitude lies outside any axis, as `END` and `-END` do.
_BEYOND_ANY_AXIS = 2**62


def broadcast(require: Require, *shapes: Sequence[Sym]) -> Dims:
    """The shape that all the given ones broadcast to."""
    reversed_result: list[Sym] = []
    for sizes in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        result = 1
        for size in sizes:
            result = broadcast_size(require, result, size)
        reversed_result.append(result)
    return tuple(reversed(reversed_result))


def broadcast_size(require: Require, a: Sym, b: Sym) -> Sym:
    if a == 1:
        return b
    if b == 1 or a == b:
        return a
    require(sym.any_of(sym.eq(a, b), sym.eq(a, 1), sym.eq(b, 1)))
    if not isinstance(a, Expr):
        return a
    if not isinstance(b, Expr):
        return b
    if is_data_dependent(a) or is_data_dependent(b):  # such a size may be 0, which wins against 1
        return sym.where(sym.eq(a, 1), b, a)
    return sym.maximum(a, b)


def require_broadcasts_to(require: Require, dims: Dims, target_dims: Sequence[Sym]) -> None:
    for size, target in zip(dims[::-1], target_dims[::-1]):
        require(sym.any_of(sym.eq(size, target), sym.eq(size, 1)))


def unify(require: Require, *sizes: Sym) -> Sym:
    """Requires the sizes to be equal, and returns the simplest."""
    simplest = min(sizes, key=_complexity)
    for size in sizes:
        require(sym.eq(size, simplest))
    return simplest


def _complexity(size: Sym) -> tuple[bool, bool, bool]:
    """Orders sizes: an int, an axis, a formula of axes, and last what depends on data."""
    is_axis = isinstance(size, Expr) and size.op == "axis"
    return isinstance(size, Expr), is_data_dependent(size), not is_axis


def constant_axes(axes: Value | None, rank: int) -> list[int] | None:
    """An `axes` input as nonnegative ints. It is None if the input is absent or not constant."""
    if axes is None or axes.const_value is None:
        return None
    return [axis % rank for axis in axes.const_value.reshape(-1).tolist()]


def reduced_dims(dims: Dims, axes: Sequence[int], keepdims: int) -> list[Sym]:
    """The sizes that a reduction over these nonnegative axes leaves."""
    if keepdims:
        return [1 if axis in axes else size for axis, size in enumerate(dims)]
    return [size for axis, size in enumerate(dims) if axis not in axes]


def resolve_reshape(require: Require, dims: Dims, shape: Sequence[Sym]) -> list[Sym]:
    """The sizes that result from reshaping `dims` to `shape`, in which one size may be -1."""
    given_sizes = [size for size in shape if size != -1]
    element_count = sym.product(dims)
    given_count = sym.product(given_sizes)
    if -1 not in shape:
        require(sym.eq(element_count, given_count))
        return list(shape)
    require(sym.gt(given_count, 0))
    # The sizes that both shapes have are cancelled first, which keeps them out of the division.
    dividend_factors = list(dims)
    divisor_factors = []
    for size in given_sizes:
        if size in dividend_factors:
            dividend_factors.remove(size)
        else:
            divisor_factors.append(size)
    element_count = sym.product(dividend_factors)
    given_count = sym.product(divisor_factors)
    if given_count == 0:
        inferred = 0
    else:
        require(sym.eq(sym.mod(element_count, given_count), 0))
        inferred = sym.floordiv(element_count, given_count)
    return [inferred if size == -1 else size for size in shape]


def clamp_slice_bound(index: Sym, size: Sym) -> Sym:
    """A slice's bound as a position from 0 to `size`. A negative bound counts from the end."""
    if index == 0:
        return 0
    if not isinstance(index, Expr) and abs(index) >= _BEYOND_ANY_AXIS:
        return size if index > 0 else 0
    return sym.where(sym.lt(index, 0), sym.maximum(sym.add(index, size), 0), sym.minimum(index, size))


def is_nonnegative(size: Sym) -> bool:
    """Whether it is at least 0 for every input."""
    lower_bound, _ = sym.bounds(size)
    return lower_bound >= 0


def slice_length(size: Sym, start: Sym, end: Sym, step: Sym) -> Sym:
    """The length of `[start:end:step]` on an axis of `size`, for a positive step."""
    # A start beyond the axis needs no clamping, since the span is then negative and the length 0 either way.
    first = start if is_nonnegative(start) else clamp_slice_bound(start, size)
    span = sym.sub(clamp_slice_bound(end, size), first)
    length = sym.ceildiv(span, step)
    return length if first == 0 else sym.maximum(length, 0)


def range_length(span: Sym, step: Sym) -> Sym:
    """The length of `range(start, start + span, step)`, where the numbers may be floats too."""
    if type(step) is int and step <= 0:
        return sym.maximum(sym.ceil(sym.div(sym.neg(span), -step)), 0)
    return sym.maximum(sym.ceil(sym.div(span, step)), 0)


def window_counts(require: Require, dims: Dims, kernel: Sequence[Sym], attrs: dict[str, Any]) -> list[Sym] | None:
    """How many windows of a convolution or a pooling fit along each spatial axis. It is None with `auto_pad`."""
    if attrs.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    rank = len(dims)
    pads = attrs.get("pads", [0] * 2 * rank)
    strides = attrs.get("strides", [1] * rank)
    dilations = attrs.get("dilations", [1] * rank)
    counts = []
    for axis, (size, stride, dilation) in enumerate(zip(dims, strides, dilations)):
        # The last position at which a window can start: size + pads - (kernel - 1) * dilation - 1.
        last_start = sym.total(size, pads[axis], pads[axis + rank], sym.mul(sym.sub(1, kernel[axis]), dilation), -1)
        if attrs.get("ceil_mode"):
            count = sym.add(sym.ceildiv(last_start, stride), 1)
            if pads[axis] + stride > kernel[axis]:  # the last window could start in the padding, and is then dropped
                count = sym.minimum(count, sym.ceildiv(sym.add(size, pads[axis]), stride))
        else:
            count = sym.add(sym.floordiv(last_start, stride), 1)
        require(sym.all_of(sym.gt(count, 0), sym.gt(size, 0)))
        counts.append(count)
    return counts
