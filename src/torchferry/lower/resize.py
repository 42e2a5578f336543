"""Resize: one plain node where the target has the mode, and otherwise a few gathers along each axis."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchferry.graph.builder import Value, constant, constant_value, elements
from torchferry.lower.rules import LoweringBuilder, T, decomposes, lowers
from torchferry.lower.target import PendingNode

_NOTHING = np.zeros(0, np.float32)


@dataclass
class _Axis:
    """Each is a vector of one element. `exact` is the new size before it was rounded down."""

    index: int
    old: Value
    new: Value
    scale: Value
    exact: Value
    region: tuple[Value, Value] | None


@lowers("Resize", before=19)
def resize(
    op: LoweringBuilder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    **attrs: Any,
) -> Value | None:
    opset, transform = op.target.opset, attrs.get("coordinate_transformation_mode", "half_pixel")
    roi, scales, sizes = map(optional_input, (roi, scales, sizes))
    is_modern = (
        attrs.get("antialias") or "axes" in attrs or attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    )
    has_transform = transform != "half_pixel_symmetric" and (transform != "tf_half_pixel_for_nn" or opset < 13)
    if has_transform and (opset == 18 or (opset >= 11 and not is_modern)):
        filler = _NOTHING if opset < 13 else None
        return op.native("Resize", x, roi or filler, scales or filler, sizes, **attrs)
    return resize_by_axes(op, x, roi, scales, sizes, **attrs)


def optional_input(x: Value | None) -> Value | None:
    """An empty vector stands for an input that is left out."""
    return None if x is None or x.shape == (0,) else x


@decomposes("Resize")
def resize_by_axes(
    op: LoweringBuilder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    **attrs: Any,
) -> Value:
    transform = attrs.get("coordinate_transformation_mode", "half_pixel")
    axes = _axes(
        op,
        x,
        optional_input(roi) if transform == "tf_crop_and_resize" else None,
        optional_input(scales),
        optional_input(sizes),
        attrs,
    )
    if (plain := _plain_node(op, x, axes, transform, attrs)) is not None:
        return plain
    dtype = x.dtype
    if attrs.get("mode", "nearest") != "nearest":
        x = op.cast(x, T.FLOAT)
    outside = []
    for axis in axes:
        position = _positions(op, axis, transform)
        layout = [-1] + [1] * (op.rank(x) - 1 - axis.index)
        x = _resampled(op, x, axis, position, layout, attrs)
        if axis.region:
            last = op.cast(op.Sub(axis.old, 1), T.FLOAT)
            outside.append(op.Reshape(op.Or(op.Less(position, 0.0), op.Greater(position, last)), layout))
    if outside:
        x = op.Where(functools.reduce(op.Or, outside), attrs.get("extrapolation_value", 0.0), x)
    return op.cast(x, dtype)


def _axes(
    op: LoweringBuilder, x: Value, roi: Value | None, scales: Value | None, sizes: Value | None, attrs: dict[str, Any]
) -> list[_Axis]:
    """The axes that change."""
    indices = [axis % op.rank(x) for axis in attrs.get("axes", range(op.rank(x)))]
    olds = [op.size(x, index) for index in indices]
    lengths = [op.cast(old, T.FLOAT) for old in olds]
    wanted = sizes or scales
    assert wanted is not None
    parts = [op.take(wanted, [place]) for place in range(len(indices))]
    for place, part in enumerate(elements(op, wanted) or []):
        parts[place] = (
            part if isinstance(part, Value) else constant(np.array([part], np.int64 if sizes else np.float32))
        )
    factors = [op.Div(op.cast(new, T.FLOAT), length) for new, length in zip(parts, lengths)] if sizes else parts
    news = (
        parts
        if sizes
        else [op.cast(op.Floor(op.Mul(length, factor)), T.INT64) for length, factor in zip(lengths, factors)]
    )
    if sizes and (policy := attrs.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
        factors = [functools.reduce(op.Min if policy == "not_larger" else op.Max, factors)] * len(indices)
        news = [op.cast(op.Floor(op.Add(op.Mul(length, factors[0]), 0.5)), T.INT64) for length in lengths]
    result = []
    for place, (index, old, new, factor) in enumerate(zip(indices, olds, news, factors)):
        region = (
            (op.take(op.cast(roi, T.FLOAT), [place]), op.take(op.cast(roi, T.FLOAT), [place + len(indices)]))
            if roi
            else None
        )
        stays = (constant_value(factor) is not None and op.fixed(factor, "") == [1]) or (
            sizes is not None and _keeps_size(op, x, index)
        )
        if region or not stays:
            result.append(_Axis(index, old, new, factor, op.Mul(lengths[place], factor), region))
    return result


def _keeps_size(op: LoweringBuilder, x: Value, axis: int) -> bool:
    """The recorder names sizes, and so tells that the batch stays though it is dynamic."""
    result = op.anchor.outputs[0].shape if op.anchor.op_type == "Resize" else None
    return (
        x.shape is not None and result is not None and result[axis] == x.shape[axis] and not result.is_unknown_dim(axis)
    )


def _plain_node(
    op: LoweringBuilder, x: Value, axes: list[_Axis], transform: str, attrs: dict[str, Any]
) -> Value | None:
    """What opsets 9 and 10 have: enlarging, with each new pixel placed from its corner."""
    if any(constant_value(axis.scale) is None or axis.region for axis in axes) or attrs.get("antialias"):
        return None
    scales = dict.fromkeys(range(op.rank(x)), 1.0) | {axis.index: op.fixed(axis.scale, "")[0] for axis in axes}
    mode, rounding = attrs.get("mode", "nearest"), attrs.get("nearest_mode", "round_prefer_floor")
    repeats = all(scale == int(scale) for scale in scales.values())
    centred = transform in ("half_pixel", "pytorch_half_pixel") and rounding.startswith("round")
    is_nearest = mode == "nearest" and repeats and (centred or (transform, rounding) == ("asymmetric", "floor"))
    is_linear = mode == "linear" and transform == "asymmetric" and min(scales.values()) >= 1
    if not is_nearest and not is_linear:
        return None
    factors = np.array(list(scales.values()), np.float32)
    if op.target.opset >= 11:
        plain = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        is_restricted = op.target.restriction(PendingNode("Resize", [x, None, constant(factors)], plain, 1))
        return None if is_restricted else op.Resize(x, None, factors, **plain)
    return op.native("Upsample" if op.target.opset == 9 else "Resize", x, factors, mode=mode)


def _positions(op: LoweringBuilder, axis: _Axis, transform: str) -> Value:
    """Where each new pixel lies among the old ones."""
    place, old, new = op.arange(axis.new, T.FLOAT), op.cast(axis.old, T.FLOAT), op.cast(axis.new, T.FLOAT)
    last, gaps = op.Sub(old, 1.0), op.Max(op.Sub(new, 1.0), 1.0)
    centred = op.Sub(op.Div(op.Add(place, 0.5), axis.scale), 0.5)
    match transform:
        case "asymmetric":
            return op.Div(place, axis.scale)
        case "align_corners":
            return op.Div(op.Mul(place, last), gaps)
        case "pytorch_half_pixel":
            return op.Where(op.Greater(new, 1.0), centred, 0.0)
        case "tf_half_pixel_for_nn":
            return op.Div(op.Add(place, 0.5), axis.scale)
        case "half_pixel_symmetric":
            return op.Add(centred, op.Mul(op.Div(old, 2.0), op.Sub(1.0, op.Div(new, axis.exact))))
        case "tf_crop_and_resize" if axis.region:
            start, end = axis.region
            along = op.Add(op.Mul(start, last), op.Div(op.Mul(op.Mul(place, op.Sub(end, start)), last), gaps))
            return op.Where(op.Greater(new, 1.0), along, op.Mul(op.Mul(op.Add(start, end), 0.5), last))
    return centred


def cubic(op: LoweringBuilder, distance: Value, a: float) -> Value:
    """The weight of a pixel at this distance, which is not negative."""
    near = op.Add(op.Mul(op.Mul(op.Sub(op.Mul(distance, a + 2), a + 3), distance), distance), 1.0)
    far = op.Sub(op.Mul(op.Add(op.Mul(op.Sub(op.Mul(distance, a), 5 * a), distance), 8 * a), distance), 4 * a)
    return op.Where(op.Greater(distance, 1.0), op.Where(op.Less(distance, 2.0), far, 0.0), near)


def _resampled(
    op: LoweringBuilder, x: Value, axis: _Axis, position: Value, layout: list[int], attrs: dict[str, Any]
) -> Value:
    mode, last = attrs.get("mode", "nearest"), op.cast(op.Sub(axis.old, 1), T.FLOAT)

    def read(place: Value) -> Value:
        return op.take(x, op.cast(op.Min(op.Max(place, 0.0), last), T.INT64), axis.index)

    if mode == "nearest":
        rounding = attrs.get("nearest_mode", "round_prefer_floor")
        shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0.0)
        return read(op.call("Ceil" if rounding in ("ceil", "round_prefer_floor") else "Floor", op.Add(position, shift)))
    # Antialiasing widens the filter by the factor of shrinking.
    narrowing = min(op.fixed(axis.scale, "scale")[0], 1.0) if attrs.get("antialias") else 1.0
    reach, below = math.ceil((1 if mode == "linear" else 2) / narrowing), op.Floor(position)
    places, weights = [op.Add(below, float(step)) for step in range(1 - reach, reach + 1)], []
    for place in places:
        distance = op.Mul(op.Abs(op.Sub(position, place)), narrowing)
        weight = (
            op.Max(op.Sub(1.0, distance), 0.0)
            if mode == "linear"
            else cubic(op, distance, attrs.get("cubic_coeff_a", -0.75))
        )
        weights.append(
            op.Where(op.Or(op.Less(place, 0.0), op.Greater(place, last)), 0.0, weight)
            if attrs.get("exclude_outside")
            else weight
        )
    if narrowing < 1 or attrs.get("exclude_outside"):
        total = functools.reduce(op.Add, weights)
        weights = [op.Div(weight, total) for weight in weights]
    return functools.reduce(
        op.Add, (op.Mul(read(place), op.Reshape(weight, layout)) for place, weight in zip(places, weights))
    )
