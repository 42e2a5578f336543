"""Resizing (`F.interpolate`) and grid sampling, with exactly PyTorch's choice of source pixels.

ONNX's Resize has the same formulas as PyTorch, but not the same rounding, and a rounding error here is no small error:
it picks another pixel, or gives the output another size. In nearest mode, output pixel i reads input pixel
`floor(i * old / new)`. From 2 pixels to 82, that is exactly 1 for i = 41, but PyTorch multiplies by a float32 step,
gets 0.99999994, and reads pixel 0.

So a Resize is written only where it agrees with PyTorch at every size:

    nearest, by whole factors    Resize
    nearest, otherwise           a Gather for each axis, at indices that are computed as PyTorch computes them
    linear and cubic             Resize, with scales adjusted so that the runtime arrives at PyTorch's output size
    cubic, by a factor near 1    a Gather of four pixels for each axis, as a Resize that keeps the size is a mere copy
    antialiased                  a product with a matrix of filter weights for each axis

Throughout, `old` and `new` are the sizes of one axis before and after, and `factor` is the model's `scale_factor` for
it, or None. Given a factor, PyTorch steps through the input by `1 / factor` and not by `old / new`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchferry.capture.ir.builder import DOUBLE, FLOAT, INT64, GraphBuilder
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.registry import decomposition, translates
from torchferry.capture.ops.views import swapped_axes
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym

_FLOAT32_ROUNDING = 2.0**-24  # The largest relative error of rounding to float32.
_EXACT_DENOMINATOR = 64  # A factor such as 2.5 or 3/64 has so few bits that its product with a size is exact.
_SMALL_IMAGE = 128  # PyTorch has another kernel for a result whose height and width add up to no more than this.

# ONNX's names for the numbers that aten's grid samplers take.
_GRID_MODES = ("bilinear", "nearest", "bicubic")
_GRID_PADDINGS = ("zeros", "border", "reflection")


class _Axis(NamedTuple):
    """One spatial axis of a resize."""

    #: The axis's position in the tensor.
    dim: int
    old: Sym
    new: Sym
    #: None if the model gave no `scale_factor`.
    factor: Sym

    def step(self) -> Sym:
        """Returns the distance between two output pixels, in input pixels."""
        if self.factor is None:
            return sym.div(self.old, self.new)
        return sym.div(1, self.factor)


def _resized_axes(op: GraphBuilder, x: Value, size: Sequence[Sym] | None, scale_args: Sequence[Any]) -> list[_Axis]:
    """Reads the arguments of either overload: one has a list of factors or None, the other a factor for each axis."""
    old_sizes = x.dims[2:]
    if scale_args and isinstance(scale_args[0], list | tuple):
        factors = list(scale_args[0])
    else:
        factors = list(scale_args) + [None] * (len(old_sizes) - len(scale_args))
    if not size:
        size = [sym.floor(sym.mul(old, factor)) for old, factor in zip(old_sizes, factors)]
    op.require(sym.all_of(*(sym.gt(length, 0) for length in (*size, *old_sizes))))
    return list(map(_Axis, range(2, x.rank), old_sizes, size, factors))


def _whole_ratios(axes: Sequence[_Axis]) -> list[int] | None:
    """Returns by how much each axis grows, if each grows by a fixed whole number that is also its factor."""
    ratios = [sym.floordiv(axis.new, axis.old) for axis in axes]
    for axis, ratio in zip(axes, ratios):
        if type(ratio) is not int or sym.mul(ratio, axis.old) != axis.new:
            return None
    if any(axis.factor not in (None, ratio) for axis, ratio in zip(axes, ratios)):
        return None
    return ratios


def nearest(exact: bool, op: GraphBuilder, x: Value, size: Sequence[Sym] | None, *scale_args: Any) -> Value:
    """`exact` is the mode "nearest-exact", which measures from the center of an output pixel and not from its edge."""
    axes = _resized_axes(op, x, size, scale_args)
    ratios = _whole_ratios(axes)
    if ratios is not None:
        if set(ratios) == {1}:
            return x
        scales = op.literal([1, 1, *ratios], FLOAT)
        return op.Resize(
            x, None, scales, mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        )
    # Where a position is a whole number, rounding picks the pixel. So these are PyTorch's own steps, in float32.
    offset = 0.5 if exact else 0.0
    for axis in axes:
        if axis.old == axis.new and axis.factor in (None, 1):
            continue
        step = axis.step()
        if axis.factor is not None and not exact and x.rank == 4:
            # PyTorch's vectorized kernel ignores the factor if the size stays the same or doubles.
            is_small = sym.le(sym.add(axes[0].new, axes[1].new), _SMALL_IMAGE)
            is_vectorized = sym.any_of(is_small, sym.all_of(op.is_channels_last, sym.gt(x.dims[1], 3)))
            stays = sym.all_of(is_vectorized, sym.eq(axis.new, axis.old))
            doubles = sym.all_of(is_vectorized, sym.eq(axis.new, sym.mul(axis.old, 2)))
            step = sym.where(stays, 1.0, sym.where(doubles, 0.5, step))
        indices = op.cast(op.Mul(op.Add(op.arange(axis.new, FLOAT), offset), step), INT64)
        x = op.Gather(x, op.Min(indices, sym.sub(axis.old, 1)), axis=axis.dim)
    return x


def interpolated(
    mode: str, op: GraphBuilder, x: Value, size: Sequence[Sym] | None, align_corners: bool, *scale_args: Any
) -> Value:
    """Resizes in the "linear" or "cubic" mode. Resize is given scales only where PyTorch steps by the factors."""
    axes = _resized_axes(op, x, size, scale_args)
    new_sizes = tuple(axis.new for axis in axes)
    output_dims = [*x.dims[:2], *new_sizes]
    attrs = {"mode": mode, "coordinate_transformation_mode": "align_corners" if align_corners else "half_pixel"}
    if align_corners or any(axis.factor is None for axis in axes):
        if new_sizes == x.dims[2:]:
            return x
        return op.Resize(x, None, None, output_dims, **attrs)
    if mode == "cubic" and _may_resample_at_same_size(axes):
        return _cubic_by_gathering(op, x, axes)
    scales = [_safe_scale(mode, axis) for axis in axes]
    resized = op.Resize(x, None, op.literal([1, 1, *scales], FLOAT), **attrs)
    if resized.dims[2:] == new_sizes:
        return resized
    return op.with_dims(resized, output_dims)


def _may_resample_at_same_size(axes: Sequence[_Axis]) -> bool:
    """Whether the result can have the input's size, and yet other pixels. A factor of 1.05 does that to 14 pixels."""
    resamples = False
    for axis in axes:
        if sym.eq(axis.new, axis.old) is False:
            return False
        if isinstance(axis.factor, Expr):
            resamples = True
        elif not 1 <= axis.factor < 2:
            return False
        elif 1 < axis.factor < 1.5:  # A larger factor keeps only a size of 1, where all positions read the same pixel.
            resamples = True
    return resamples


def _cubic_by_gathering(op: GraphBuilder, x: Value, axes: Sequence[_Axis]) -> Value:
    """Weighs the four pixels around each position, one axis at a time. Beyond the edge, the last pixel repeats."""
    is_integer = not x.dtype.is_floating_point()
    x = op.cast(x, DOUBLE if x.dtype == DOUBLE else FLOAT)
    for axis in axes:
        centers = op.Mul(op.Add(op.arange(axis.new, x.dtype), 0.5), axis.step())
        positions = op.Sub(centers, 0.5)
        pixels = op.Add(op.Floor(positions), [[-1], [0], [1], [2]])
        weights = _keys_kernel(op, op.Abs(op.Sub(pixels, positions)), a=-0.75)
        indices = op.Min(op.cast(op.Relu(pixels), INT64), sym.sub(axis.old, 1))
        trailing_ones = [1] * (x.rank - 1 - axis.dim)
        terms = op.Mul(op.Gather(x, indices, axis=axis.dim), op.reshape(weights, [4, axis.new, *trailing_ones]))
        x = op.ReduceSum(terms, [axis.dim], keepdims=0)
    if is_integer:
        return op.Clip(op.Round(x), 0, 255)
    return x


def _keys_kernel(op: GraphBuilder, distance: Value, a: float) -> Value:
    """The weight of a pixel in cubic interpolation. It is zero from a distance of 2 on."""
    near = op.Add(op.Mul(op.Sub(op.Mul(distance, a + 2), a + 3), op.Mul(distance, distance)), 1)
    far = op.Mul(op.Mul(op.Sub(1, distance), -a), op.Pow(op.Relu(op.Sub(2, distance)), 2))
    return op.Where(op.Less(distance, 1), near, far)


def _safe_scale(mode: str, axis: _Axis) -> Sym:
    """Returns the factor, moved by a rounding error if a runtime's float32 `floor(old * scale)` would not be `new`."""
    factor = axis.factor
    is_exact = not isinstance(factor, Expr) and Fraction(factor).denominator <= _EXACT_DENOMINATOR
    if is_exact and (factor >= 2 or factor <= 1):  # A factor in between may leave a small size as it is; see below.
        return factor
    # ONNX Runtime would drop a product with 1 + _FLOAT32_ROUNDING, because that number is 1 in float32.
    lowest = sym.div(axis.new, sym.mul(axis.old, 1 - _FLOAT32_ROUNDING))
    highest = sym.mul(sym.div(sym.add(axis.new, 1), axis.old), 1 - 4 * _FLOAT32_ROUNDING)
    scale = sym.minimum(sym.maximum(factor, lowest), highest)
    if isinstance(factor, Expr):  # Usual factors, such as 0.25, are exact, and moving them would only add an error.
        numerator = sym.mul(factor, _EXACT_DENOMINATOR)
        scale = sym.where(sym.eq(sym.floor(numerator), numerator), factor, scale)
    if mode == "linear":  # PyTorch copies an axis whose size stays the same, whatever its factor.
        return sym.where(sym.eq(axis.new, axis.old), 1.0, scale)
    return scale


def _filter_weights(mode: str, op: GraphBuilder, x: Value, axis: _Axis, align_corners: bool) -> Value:
    """Returns the [old, new] matrix whose columns weigh the input pixels for each output pixel, and sum to 1."""
    step = axis.step()
    if align_corners:
        has_two_corners = sym.gt(axis.new, 1)
        corner_step = sym.div(sym.sub(axis.old, 1), sym.maximum(sym.sub(axis.new, 1), 1))
        step = sym.where(has_two_corners, corner_step, 0.0)
    step = sym.where(sym.eq(axis.old, axis.new), 1.0, step)
    output_centers = op.Mul(op.Add(op.arange(axis.new, x.dtype), 0.5), step)
    input_centers = op.Unsqueeze(op.Add(op.arange(axis.old, x.dtype), 0.5), [1])
    # When the image shrinks, the filter widens by the step. That is what removes the aliasing.
    distance = op.Abs(op.Div(op.Sub(input_centers, output_centers), sym.maximum(step, 1.0)))
    weights = op.Relu(op.Sub(1, distance))
    if mode == "cubic":
        weights = _keys_kernel(op, distance, a=-0.5)
    return op.Div(weights, op.ReduceSum(weights, [0]))


@functools.cache
def _torch_repeats_the_first_row() -> bool:
    """Whether the installed torch has that fault, which 2.14 has and 2.16 does not."""
    image = torch.arange(12, dtype=torch.float32, device="cpu").view(1, 1, 4, 3)
    column = torch.nn.functional.interpolate(image, size=(2, 1), mode="bilinear", antialias=True)
    top, bottom = column.flatten().tolist()
    return top == bottom


def _repeat_first_row_of_a_single_column(op: GraphBuilder, weights: Value, height: _Axis, width: _Axis) -> Value:
    """Where a contiguous image gets a new height and a width of 1, PyTorch gives every row the first row's weights."""
    repeats = sym.all_of(sym.eq(width.new, 1), sym.ne(height.new, height.old))
    if repeats is False or not _torch_repeats_the_first_row():
        return weights
    rows = op.Mul(op.arange(height.new), sym.where(repeats, 0, 1))
    return op.Gather(weights, rows, axis=1)


def antialiased(
    mode: str, op: GraphBuilder, x: Value, size: Sequence[Sym] | None, align_corners: bool, *scale_args: Any
) -> Value:
    """Filters each axis with a matrix product, because the antialiasing windows of ONNX's Resize are not PyTorch's."""
    height, width = _resized_axes(op, x, size, scale_args)
    is_integer = not x.dtype.is_floating_point()
    if is_integer:
        x = op.cast(x, FLOAT)
    for axis in (width, height):
        weights = _filter_weights(mode, op, x, axis, align_corners)
        if axis is height and not op.is_channels_last:
            weights = _repeat_first_row_of_a_single_column(op, weights, height, width)
        swap = swapped_axes(x.rank, axis.dim, -1)
        x = op.Transpose(op.MatMul(op.Transpose(x, perm=swap), weights), perm=swap)
    if is_integer:  # The only integer type that PyTorch takes here is uint8.
        return op.Clip(op.Round(x), 0, 255)
    return x


for _rank in (1, 2, 3):
    translates(f"upsample_nearest{_rank}d")(functools.partial(nearest, False))
    translates(f"_upsample_nearest_exact{_rank}d")(functools.partial(nearest, True))
translates("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")(
    functools.partial(interpolated, "linear")
)
translates("upsample_bicubic2d")(functools.partial(interpolated, "cubic"))
translates("_upsample_bilinear2d_aa")(functools.partial(antialiased, "linear"))
translates("_upsample_bicubic2d_aa")(functools.partial(antialiased, "cubic"))


@translates("grid_sampler", "grid_sampler_2d")
def grid_sample(op: GraphBuilder, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value | None:
    if x.rank != 4:
        return None
    return op.GridSample(
        x, grid, mode=_GRID_MODES[mode], padding_mode=_GRID_PADDINGS[padding], align_corners=align_corners
    )


def unnormalize(coordinates: Tensor, size: Any, align_corners: bool) -> Tensor:
    """Turns a grid's coordinates along one axis, which span the input from -1 to 1, into positions in pixels."""
    if align_corners:
        return (coordinates + 1) / 2 * (size - 1)
    return ((coordinates + 1) * size - 1) / 2


def source_positions(coordinates: Tensor, size: Any, padding: str, align_corners: bool) -> Tensor:
    """Returns the positions in pixels at which to read along one axis, with the padding mode applied."""
    positions = unnormalize(coordinates, size, align_corners)
    if padding == "reflection":
        low = 0.0 if align_corners else -0.5
        span = torch.sym_max(size - 1, 1) if align_corners else size
        positions = span - (((positions - low).abs() % (2 * span)) - span).abs() + low
    # At -2 and at size + 1, both neighbours are outside the input. PyTorch treats NaN as beyond the far end.
    positions = positions.masked_fill(positions.isnan(), math.inf)
    if padding == "zeros":
        return positions.clamp(-2, size + 1)
    return positions.clamp(0, size - 1)


class _Neighbor(NamedTuple):
    """For each sampled point, a pixel beside it along one axis. A pixel outside the input has no weight."""

    indices: Tensor
    weights: Tensor


def _neighbors(positions: Tensor, size: Any, mode: str) -> list[_Neighbor]:
    """Returns the nearest pixel, or the two between which to interpolate."""

    def neighbor(pixels: Tensor, weights: Tensor | int) -> _Neighbor:
        indices = pixels.long().clamp(0, size - 1)
        is_inside = (pixels >= 0) & (pixels < size)
        return _Neighbor(indices, is_inside * weights)

    if mode != "bilinear":
        return [neighbor(positions.round(), 1)]
    below = positions.floor()
    above = below + 1
    below_weights = above - positions
    above_weights = positions - below
    return [neighbor(below, below_weights), neighbor(above, above_weights)]


@decomposition("grid_sampler", "grid_sampler_3d", checked=True)
def sample_volume(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Any:
    """Opset 18's GridSample takes images only. For a volume, this gathers the eight corners, or the nearest one."""
    if x.dim() != 5:
        return NotImplemented
    neighbors_by_axis = []
    for axis, size in enumerate(x.shape[2:]):
        coordinates = grid[..., 2 - axis].flatten(1)[:, None]  # The grid has them in the order (x, y, z).
        positions = source_positions(coordinates, size, _GRID_PADDINGS[padding], align_corners)
        neighbors_by_axis.append(_neighbors(positions, size, _GRID_MODES[mode]))
    voxels = x.flatten(2)
    corners = []
    for depth, row, column in itertools.product(*neighbors_by_axis):
        indices = (depth.indices * x.shape[3] + row.indices) * x.shape[4] + column.indices
        values = voxels.gather(2, indices.expand(-1, x.shape[1], -1))
        corners.append(values * (depth.weights * row.weights * column.weights))
    return functools.reduce(torch.add, corners).view(*x.shape[:2], *grid.shape[1:4])
