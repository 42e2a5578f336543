"""Resizing and grid sampling, with PyTorch's own choice of pixels."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.ir.builder import FLOAT, INT64, GraphBuilder
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.registry import decomposition, translates
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym

_ROUNDING = 2.0**-24  # of a float32


def _targets(
    op: GraphBuilder, x: Value, size: Sequence[Sym] | None, factors: Sequence[Any]
) -> tuple[list[Sym], list[Any]]:
    """The factors come as one list, or one by one after a size."""
    listed = (
        list(factors[0]) if factors and isinstance(factors[0], list | tuple) else [*factors, None, None][: x.rank - 2]
    )
    sizes = list(size) if size else [sym.floor(sym.mul(length, factor)) for length, factor in zip(x.dims[2:], listed)]
    op.require(sym.all_of(*(sym.gt(length, 0) for length in (*sizes, *x.dims[2:]))))
    return sizes, listed


def nearest(exact: bool, op: GraphBuilder, x: Value, size: Sequence[Sym] | None, *given: Any) -> Value:
    sizes, factors = _targets(op, x, size, given)
    ratios = [sym.floordiv(new, old) for new, old in zip(sizes, x.dims[2:])]
    whole = all(type(ratio) is int and sym.mul(ratio, old) == new for ratio, old, new in zip(ratios, x.dims[2:], sizes))
    if whole and all(factor in (None, ratio) for factor, ratio in zip(factors, ratios)):
        if set(ratios) == {1}:
            return x
        attrs = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return op.Resize(x, None, op.literal([1, 1, *ratios], FLOAT), **attrs)
    # Where a position is a whole number, rounding picks the pixel; so these are PyTorch's very steps, in float32.
    for axis, (new, factor) in enumerate(zip(sizes, factors), 2):
        old = x.dims[axis]
        if old == new and factor in (None, 1):
            continue
        step = sym.div(old, new) if factor is None else sym.div(1, factor)
        if factor is not None and not exact and x.rank == 4:
            step = sym.where(sym.eq(new, old), 1.0, sym.where(sym.eq(new, sym.mul(old, 2)), 0.5, step))
        places = op.cast(op.Mul(op.Add(op.arange(new, FLOAT), 0.5 * exact), step), INT64)
        x = op.Gather(x, op.Min(places, sym.sub(old, 1)), axis=axis)
    return x


def smooth(
    mode: str, op: GraphBuilder, x: Value, size: Sequence[Sym] | None, align_corners: bool, *given: Any
) -> Value:
    sizes, factors = _targets(op, x, size, given)
    attrs = {"mode": mode, "coordinate_transformation_mode": "align_corners" if align_corners else "half_pixel"}
    if align_corners or None in factors:
        return x if tuple(sizes) == x.dims[2:] else op.Resize(x, None, None, [*x.dims[:2], *sizes], **attrs)
    scales = [_scale(mode, *each) for each in zip(x.dims[2:], sizes, factors)]
    resized = op.Resize(x, None, op.literal([1, 1, *scales], FLOAT), **attrs)
    return resized if resized.dims[2:] == tuple(sizes) else op.with_dims(resized, [*x.dims[:2], *sizes])


def _scale(mode: str, old: Sym, new: Sym, factor: Any) -> Sym:
    """The factor, moved by a rounding error where a runtime's float32 product would give another size."""
    if not isinstance(factor, Expr) and Fraction(factor).denominator <= 64 and (factor >= 2 or factor <= 1):
        return factor
    lowest, highest = (
        sym.mul(sym.div(new, old), 1 + _ROUNDING),
        sym.mul(sym.div(sym.add(new, 1), old), 1 - 4 * _ROUNDING),
    )
    scale = sym.minimum(sym.maximum(factor, lowest), highest)
    return sym.where(sym.eq(new, old), 1.0, scale) if mode == "linear" else scale  # PyTorch copies such an axis


def antialiased(
    mode: str, op: GraphBuilder, x: Value, size: Sequence[Sym] | None, align_corners: bool, *given: Any
) -> Value:
    """A matrix of filter weights for each axis, as the windows of ONNX's Resize are not PyTorch's."""
    sizes, factors = _targets(op, x, size, given)
    op.require(sym.any_of(sym.gt(sizes[1], 1), sym.eq(sizes[0], 1)))  # PyTorch repeats the first row of a lone column
    dtype, x = x.dtype, x if x.dtype.is_floating_point() else op.cast(x, FLOAT)
    for axis, (old, new, factor) in reversed(list(enumerate(zip(x.dims[2:], sizes, factors), 2))):
        step = sym.div(old, new) if factor is None else sym.div(1, factor)
        if align_corners:
            step = sym.where(sym.gt(new, 1), sym.div(sym.sub(old, 1), sym.maximum(sym.sub(new, 1), 1)), 0.0)
        step = sym.where(sym.eq(old, new), 1.0, step)
        centres = op.Mul(op.Add(op.arange(new, x.dtype), 0.5), step)
        offsets = op.Sub(op.Unsqueeze(op.Add(op.arange(old, x.dtype), 0.5), [1]), centres)
        distance = op.Abs(op.Div(offsets, sym.maximum(step, 1.0)))
        weights = op.Relu(op.Sub(1, distance))
        if mode == "cubic":
            near = op.Add(op.Mul(op.Sub(op.Mul(distance, 1.5), 2.5), op.Mul(distance, distance)), 1)
            far = op.Mul(op.Mul(op.Sub(1, distance), 0.5), op.Pow(op.Relu(op.Sub(2, distance)), 2))
            weights = op.Where(op.Less(distance, 1), near, far)
        weights, order = op.Div(weights, op.ReduceSum(weights, [0])), [0, 1, 3, 2] if axis == 2 else [0, 1, 2, 3]
        x = op.Transpose(op.MatMul(op.Transpose(x, perm=order), weights), perm=order)
    return x if x.dtype == dtype else op.Clip(op.Round(x), 0, 255)


translates("_upsample_bilinear2d_aa")(functools.partial(antialiased, "linear"))
translates("_upsample_bicubic2d_aa")(functools.partial(antialiased, "cubic"))
translates(*(f"upsample_nearest{rank}d" for rank in (1, 2, 3)))(functools.partial(nearest, False))
translates(*(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)))(functools.partial(nearest, True))
translates("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")(functools.partial(smooth, "linear"))
translates("upsample_bicubic2d")(functools.partial(smooth, "cubic"))


@translates("grid_sampler", "grid_sampler_2d")
def grid_sample(op: GraphBuilder, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value | None:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return (
        op.GridSample(x, grid, mode=modes[mode], padding_mode=paddings[padding], align_corners=align_corners)
        if x.rank == 4
        else None
    )


def _source_places(grid: Tensor, size: Any, padding: int, align_corners: bool) -> Tensor:
    places = (grid + 1) / 2 * (size - 1) if align_corners else ((grid + 1) * size - 1) / 2
    if padding == 2:
        low, span = (0.0, torch.sym_max(size - 1, 1)) if align_corners else (-0.5, size)
        places = span - (((places - low).abs() % (2 * span)) - span).abs() + low
    places = places.masked_fill(places.isnan(), -2)
    return places.clamp(0, size - 1) if padding else places.clamp(-2, size + 1)


@decomposition("grid_sampler", "grid_sampler_3d", checked=True)
def sample_volume(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Any:
    """Opset 18 samples images only. This gathers the eight corners, or the nearest one."""
    if x.dim() != 5:
        return NotImplemented
    sides = []
    for axis, size in enumerate(x.shape[2:]):
        place = _source_places(grid[..., 2 - axis].flatten(1)[:, None], size, padding, align_corners)
        low = place.round() if mode else place.floor()
        ends = [(low, 1)] if mode else [(low, low + 1 - place), (low + 1, place - low)]
        sides.append([(at.long().clamp(0, size - 1), ((at >= 0) & (at < size)) * share) for at, share in ends])
    flat, corners = x.flatten(2), []
    for (depth, a), (row, b), (column, c) in itertools.product(*sides):
        index = (depth * x.shape[3] + row) * x.shape[4] + column
        corners.append(flat.gather(2, index.expand(-1, x.shape[1], -1)) * (a * b * c))
    return functools.reduce(torch.add, corners).view(*x.shape[:2], *grid.shape[1:4])
