"""Rules for Resize: one simple node where the target has the mode, and otherwise a few Gathers along each axis.

Interpolation is separable, so the axes are resized one after another. For each output pixel, the coordinate
transformation gives a position among the input pixels, and the mode says which neighbors of that position to weigh.
To double [a, b] with the mode "linear" and the transformation "half_pixel":

    position          -0.25    0.25    0.75    1.25
    left neighbor      a       a       a       b       weight 0.25, 0.75, 0.25, 0.75
    right neighbor     a       b       b       b       weight 0.75, 0.25, 0.75, 0.25

Each row of neighbors is one Gather, whose indices are clamped to the axis. Positions and weights are computed in the
graph, so sizes may be dynamic; where they are fixed, they fold to constants.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx_ir import DataType

from torchferry.graph.builder import Value, constant, constant_value, elements
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.registry import decomposes, lowers
from torchferry.lower.target import PendingNode

#: Opsets 11 and 12 require `roi` and `scales`, and take an empty vector for one that is not used.
_EMPTY_VECTOR = np.zeros(0, np.float32)


@dataclass(frozen=True)
class _Options:
    """The attributes of a Resize, with ONNX's defaults."""

    mode: str
    transformation: str
    nearest_mode: str
    aspect_ratio_policy: str
    antialias: bool
    exclude_outside: bool
    cubic_coefficient: float
    extrapolation_value: float
    axes: list[int] | None

    @classmethod
    def from_attributes(cls, attrs: dict[str, Any]) -> _Options:
        return cls(
            mode=attrs.get("mode", "nearest"),
            transformation=attrs.get("coordinate_transformation_mode", "half_pixel"),
            nearest_mode=attrs.get("nearest_mode", "round_prefer_floor"),
            aspect_ratio_policy=attrs.get("keep_aspect_ratio_policy", "stretch"),
            antialias=bool(attrs.get("antialias")),
            exclude_outside=bool(attrs.get("exclude_outside")),
            cubic_coefficient=attrs.get("cubic_coeff_a", -0.75),
            extrapolation_value=attrs.get("extrapolation_value", 0.0),
            axes=attrs.get("axes"),
        )

    def exist_at(self, opset: int) -> bool:
        """Whether the Resize of an opset before 19 has all of these options."""
        if opset < 11 or self.transformation == "half_pixel_symmetric":
            return False
        if self.transformation == "tf_half_pixel_for_nn" and opset >= 13:
            return False
        needs_opset_18 = self.antialias or self.axes is not None or self.aspect_ratio_policy != "stretch"
        return opset == 18 or not needs_opset_18


@dataclass
class _ResizedAxis:
    """How one axis changes. Each value is a vector of one element."""

    index: int
    old_size: Value
    new_size: Value
    scale: Value
    #: The old size times the scale, as a float.
    unrounded_size: Value
    #: The start and end of the region of interest as fractions of the axis, for "tf_crop_and_resize" only.
    region: tuple[Value, Value] | None


def optional_input(x: Value | None) -> Value | None:
    """Returns None for an empty vector, which in a Resize stands for an input that is left out."""
    if x is None or x.shape == (0,):
        return None
    return x


@lowers("Resize", before=19)
def resize(
    op: LoweringBuilder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    **attrs: Any,
) -> Value:
    if not _Options.from_attributes(attrs).exist_at(op.target.opset):
        return resize_by_axes(op, x, roi, scales, sizes, **attrs)
    unused = _EMPTY_VECTOR if op.target.opset < 13 else None
    inputs = [optional_input(roi) or unused, optional_input(scales) or unused, optional_input(sizes)]
    return op.native("Resize", x, *inputs, **attrs)


@decomposes("Resize")
def resize_by_axes(
    op: LoweringBuilder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    **attrs: Any,
) -> Value:
    options = _Options.from_attributes(attrs)
    if options.transformation != "tf_crop_and_resize":
        roi = None
    axes = _resized_axes(op, x, optional_input(roi), optional_input(scales), optional_input(sizes), options)
    upsampled = _as_simple_upsampling(op, x, axes, options)
    if upsampled is not None:
        return upsampled

    dtype = x.dtype
    if options.mode != "nearest":
        x = op.cast(x, DataType.FLOAT)
    outside_masks = []
    for axis in axes:
        positions = _source_positions(op, axis, options.transformation)
        broadcast_shape = [-1] + [1] * (op.rank(x) - 1 - axis.index)
        last = op.cast(op.Sub(axis.old_size, 1), DataType.FLOAT)
        if options.mode == "nearest":
            x = _gather_clamped(op, x, axis.index, _round_to_pixel(op, positions, options.nearest_mode), last)
        else:
            x = _interpolate(op, x, axis, positions, last, broadcast_shape, options)
        if axis.region is not None:
            outside_masks.append(op.Reshape(_is_outside(op, positions, last), broadcast_shape))
    if outside_masks:
        x = op.Where(functools.reduce(op.Or, outside_masks), options.extrapolation_value, x)
    return op.cast(x, dtype)


# Which axes change, and by how much


def _resized_axes(
    op: LoweringBuilder, x: Value, roi: Value | None, scales: Value | None, sizes: Value | None, options: _Options
) -> list[_ResizedAxis]:
    """Works out the new size and the scale of each axis, and leaves out the axes that are known not to change."""
    rank = op.rank(x)
    indices = list(range(rank)) if options.axes is None else [axis % rank for axis in options.axes]
    old_sizes = [op.size(x, index) for index in indices]
    lengths = [op.cast(size, DataType.FLOAT) for size in old_sizes]
    if sizes is not None:
        new_sizes, factors = _scales_from_sizes(op, lengths, sizes, options.aspect_ratio_policy)
    else:
        assert scales is not None
        factors = _split_vector(op, scales, len(indices), np.float32)
        new_sizes = [_floor_to_int(op, op.Mul(length, factor)) for length, factor in zip(lengths, factors)]

    axes = []
    for position, index in enumerate(indices):
        factor = factors[position]
        region = None
        if roi is not None:  # It lists all the starts, and then all the ends.
            bounds = op.cast(roi, DataType.FLOAT)
            region = (op.take(bounds, [position]), op.take(bounds, [position + len(indices)]))
        elif _constant_scale(factor) == 1 or (sizes is not None and _keeps_size(op, x, index)):
            continue
        unrounded_size = op.Mul(lengths[position], factor)
        axes.append(_ResizedAxis(index, old_sizes[position], new_sizes[position], factor, unrounded_size, region))
    return axes


def _scales_from_sizes(
    op: LoweringBuilder, lengths: list[Value], sizes: Value, aspect_ratio_policy: str
) -> tuple[list[Value], list[Value]]:
    """Returns the new size and the scale of each axis, given their old sizes as floats and the `sizes` input."""
    new_sizes = _split_vector(op, sizes, len(lengths), np.int64)
    factors = [op.Div(op.cast(size, DataType.FLOAT), length) for size, length in zip(new_sizes, lengths)]
    if aspect_ratio_policy == "stretch":
        return new_sizes, factors
    choose = op.Min if aspect_ratio_policy == "not_larger" else op.Max
    common_factor = functools.reduce(choose, factors)
    new_sizes = [_floor_to_int(op, op.Add(op.Mul(length, common_factor), 0.5)) for length in lengths]
    return new_sizes, [common_factor] * len(lengths)


def _split_vector(op: LoweringBuilder, vector: Value, length: int, dtype: type[np.generic]) -> list[Value]:
    """Splits a vector into vectors of one element. Those whose value is known become constants."""
    parts = [op.take(vector, [position]) for position in range(length)]
    for position, element in enumerate(elements(op, vector) or []):
        parts[position] = element if isinstance(element, Value) else constant(np.array([element], dtype))
    return parts


def _floor_to_int(op: LoweringBuilder, x: Value) -> Value:
    return op.cast(op.Floor(x), DataType.INT64)


def _constant_scale(scale: Value) -> float | None:
    known = constant_value(scale)
    return None if known is None else float(known.item())


def _keeps_size(op: LoweringBuilder, x: Value, axis: int) -> bool:
    """Whether the anchor's result has the same size as x. Capture names dynamic sizes, so this covers the batch too."""
    result_shape = op.anchor.outputs[0].shape
    if op.anchor.op_type != "Resize" or x.shape is None or result_shape is None:
        return False
    return result_shape[axis] == x.shape[axis] and not result_shape.is_unknown_dim(axis)


# Resizing with one node


def _as_simple_upsampling(op: LoweringBuilder, x: Value, axes: list[_ResizedAxis], options: _Options) -> Value | None:
    """Writes the one form that even opset 9 has, if it is equivalent: constant scales, and asymmetric coordinates."""
    scales = [1.0] * op.rank(x)
    for axis in axes:
        scale = _constant_scale(axis.scale)
        if scale is None or axis.region is not None:
            return None
        scales[axis.index] = scale
    if not _equals_simple_upsampling(scales, options):
        return None

    factors = np.array(scales, np.float32)
    if op.target.opset < 11:
        return op.native("Upsample" if op.target.opset == 9 else "Resize", x, factors, mode=options.mode)
    attrs = {"mode": options.mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if op.target.violated_restriction(PendingNode("Resize", [x, None, constant(factors)], attrs, 1)) is not None:
        return None
    return op.Resize(x, None, factors, **attrs)


def _equals_simple_upsampling(scales: list[float], options: _Options) -> bool:
    if options.antialias:
        return False
    is_asymmetric = options.transformation == "asymmetric"
    if options.mode == "linear":
        return is_asymmetric and min(scales) >= 1
    if options.mode != "nearest" or any(scale != int(scale) for scale in scales):
        return False
    # At whole scales, both of these just repeat each pixel.
    if is_asymmetric:
        return options.nearest_mode == "floor"
    return options.transformation in ("half_pixel", "pytorch_half_pixel") and options.nearest_mode.startswith("round")


# Resizing one axis with Gathers


def _source_positions(op: LoweringBuilder, axis: _ResizedAxis, transformation: str) -> Value:
    """Returns where each output pixel lies among the input pixels, by the formulas of the ONNX specification."""
    pixels = op.arange(axis.new_size, DataType.FLOAT)
    old_size = op.cast(axis.old_size, DataType.FLOAT)
    new_size = op.cast(axis.new_size, DataType.FLOAT)
    old_last = op.Sub(old_size, 1.0)
    new_gaps = op.Max(op.Sub(new_size, 1.0), 1.0)
    half_pixel = op.Sub(op.Div(op.Add(pixels, 0.5), axis.scale), 0.5)
    match transformation:
        case "asymmetric":
            return op.Div(pixels, axis.scale)
        case "align_corners":
            return op.Div(op.Mul(pixels, old_last), new_gaps)
        case "pytorch_half_pixel":
            return op.Where(op.Greater(new_size, 1.0), half_pixel, 0.0)
        case "tf_half_pixel_for_nn":
            return op.Div(op.Add(pixels, 0.5), axis.scale)
        case "half_pixel_symmetric":
            center = op.Div(old_size, 2.0)
            lost_to_rounding = op.Sub(1.0, op.Div(new_size, axis.unrounded_size))
            return op.Add(half_pixel, op.Mul(center, lost_to_rounding))
        case "tf_crop_and_resize" if axis.region is not None:
            start, end = axis.region
            first = op.Mul(start, old_last)
            spread = op.Add(first, op.Div(op.Mul(op.Mul(pixels, op.Sub(end, start)), old_last), new_gaps))
            has_several = op.Greater(new_size, 1.0)
            middle = op.Mul(op.Mul(op.Add(start, end), 0.5), old_last)
            return op.Where(has_several, spread, middle)
    return half_pixel


def _round_to_pixel(op: LoweringBuilder, positions: Value, nearest_mode: str) -> Value:
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(nearest_mode, 0.0)
    rounding = op.Ceil if nearest_mode in ("ceil", "round_prefer_floor") else op.Floor
    return rounding(op.Add(positions, shift))


def _gather_clamped(op: LoweringBuilder, x: Value, axis: int, pixels: Value, last: Value) -> Value:
    """Reads the pixels whose indices are given as floats. One that lies outside [0, last] reads the edge."""
    return op.take(x, op.cast(op.Min(op.Max(pixels, 0.0), last), DataType.INT64), axis)


def _is_outside(op: LoweringBuilder, positions: Value, last: Value) -> Value:
    return op.Or(op.Less(positions, 0.0), op.Greater(positions, last))


def _interpolate(
    op: LoweringBuilder,
    x: Value,
    axis: _ResizedAxis,
    positions: Value,
    last: Value,
    broadcast_shape: list[int],
    options: _Options,
) -> Value:
    """Sums the neighbors of each position, weighted by the linear or the cubic filter."""
    # Antialiasing widens the filter by the factor by which the axis shrinks.
    filter_scale = 1.0
    if options.antialias:
        filter_scale = min(op.require_constant(axis.scale, "scale")[0], 1.0)
    filter_radius = 1 if options.mode == "linear" else 2
    radius = math.ceil(filter_radius / filter_scale)
    floor = op.Floor(positions)
    neighbors = [op.Add(floor, float(offset)) for offset in range(1 - radius, radius + 1)]

    weights = []
    for pixels in neighbors:
        distance = op.Mul(op.Abs(op.Sub(positions, pixels)), filter_scale)
        if options.mode == "linear":
            weight = op.Max(op.Sub(1.0, distance), 0.0)
        else:
            weight = cubic_weight(op, distance, options.cubic_coefficient)
        if options.exclude_outside:
            weight = op.Where(_is_outside(op, pixels, last), 0.0, weight)
        weights.append(weight)
    if filter_scale < 1 or options.exclude_outside:  # Only then do the weights not add up to 1.
        total = functools.reduce(op.Add, weights)
        weights = [op.Div(weight, total) for weight in weights]

    terms = (
        op.Mul(_gather_clamped(op, x, axis.index, pixels, last), op.Reshape(weight, broadcast_shape))
        for pixels, weight in zip(neighbors, weights)
    )
    return functools.reduce(op.Add, terms)


def cubic_weight(op: LoweringBuilder, distance: Value, a: float) -> Value:
    """Evaluates Keys' cubic convolution kernel with the coefficient `a`, at a distance that is not negative."""
    near = op.Add(op.Mul(op.Mul(op.Sub(op.Mul(distance, a + 2), a + 3), distance), distance), 1.0)
    far = op.Sub(op.Mul(op.Add(op.Mul(op.Sub(op.Mul(distance, a), 5 * a), distance), 8 * a), distance), 4 * a)
    return op.Where(op.Greater(distance, 1.0), op.Where(op.Less(distance, 2.0), far, 0.0), near)
