"""Computes a bicubic Resize one axis at a time. ONNX Runtime's own kernel takes some 300 ns for each element.

Vision transformers resize their position tables this way, and some their images. Along one axis, each position of the
result is a weighted sum of four neighbours:

    rows = Gather(x, neighbours, axis=2)    (batch, channels, new height, 4, width)
    y = MatMul(weights, rows)               with weights of (new height, 1, 4)

The same follows for the width, after a Transpose. A NaN reaches the same elements as before. Where the sizes are fixed,
the builder folds the neighbours and the weights into constants.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value, constant_value, elements, shape_of
from torchferry.graph.operators import attribute_values
from torchferry.optimize.patterns import are_same_sizes, nodes_of

#: The neighbours of a position, counted from the one at or in front of it.
_TAPS = np.array([-1, 0, 1, 2])
_SWAP_HEIGHT_AND_WIDTH = [0, 1, 3, 2]


def separate_cubic_resizes(model: ir.Model) -> None:
    for resize in nodes_of(model, "Resize"):
        if resize.domain or not _is_plain_bicubic(resize):
            continue
        op = Builder(resize)
        x = resize.inputs[0]
        axes = _sizes_and_steps(op, resize)
        if axes is None:
            continue
        y = x
        for axis, (new_size, step) in enumerate(axes, start=2):
            old_size = op.size(x, axis)
            positions = _positions(op, resize, new_size, step)
            y = _resize_height(op, y, old_size, positions, resize)
            y = op.Transpose(y, perm=_SWAP_HEIGHT_AND_WIDTH)
        editing.replace(resize, [y])


def _is_plain_bicubic(resize: Any) -> bool:
    """The runtime only copies an image that keeps its size, so that is left to it."""
    x = resize.inputs[0]
    [y] = resize.outputs
    attrs = attribute_values(resize)
    if attrs.pop("mode", None) != "cubic" or x.dtype != ir.DataType.FLOAT:
        return False
    if attrs.pop("coordinate_transformation_mode", "half_pixel") not in ("half_pixel", "align_corners"):
        return False
    if any(value for name, value in attrs.items() if name != "cubic_coeff_a"):
        return False
    if len(shape_of(x) or ()) != 4 or y.shape is None or are_same_sizes(x.shape, y.shape):
        return False
    return are_same_sizes(x.shape[:2], y.shape[:2])


def _aligns_corners(resize: ir.Node) -> bool:
    return resize.attributes.get_string("coordinate_transformation_mode") == "align_corners"


def _sizes_and_steps(op: Builder, resize: Any) -> list[tuple[Value, Value]] | None:
    """For the height and the width: the new size, and how far apart its positions are in the input."""
    x, _, scales, *sizes = resize.inputs
    old_sizes = [op.cast(op.size(x, axis), ir.DataType.FLOAT) for axis in (2, 3)]
    if not sizes:
        factors = constant_value(scales)
        if factors is None or _aligns_corners(resize):
            return None
        new_sizes = [op.cast(op.Mul(old, factor), ir.DataType.INT64) for old, factor in zip(old_sizes, factors[2:])]
        return [(new, op.Div(1.0, factor)) for new, factor in zip(new_sizes, factors[2:])]
    entries = elements(op, sizes[0])
    if entries is None:
        return None
    axes = []
    for old, entry in zip(old_sizes, entries[2:]):
        new_size = op.shape(entry)
        new = op.cast(new_size, ir.DataType.FLOAT)
        if _aligns_corners(resize):
            axes.append((new_size, op.Div(op.Sub(old, 1.0), op.Max(op.Sub(new, 1.0), 1.0))))
        else:
            axes.append((new_size, op.Div(old, new)))
    return axes


def _positions(op: Builder, resize: ir.Node, new_size: Value, step: Value) -> Value:
    """A column with the coordinate in the input of each new position."""
    indices = op.Range(0, op.Squeeze(new_size, [0]), 1)
    indices = op.Unsqueeze(op.cast(indices, ir.DataType.FLOAT), [1])
    if _aligns_corners(resize):
        return op.Mul(indices, step)
    return op.Sub(op.Mul(op.Add(indices, 0.5), step), 0.5)


def _resize_height(op: Builder, x: Value, height: Value, positions: Value, resize: ir.Node) -> Value:
    """Beyond the border, the neighbours repeat the outermost row."""
    previous = op.Floor(positions)
    neighbours = op.Add(op.cast(previous, ir.DataType.INT64), _TAPS)
    neighbours = op.Min(op.Max(neighbours, 0), op.Sub(height, 1))
    distances = op.Abs(op.Sub(op.Sub(positions, previous), _TAPS.astype(np.float32)))
    weights = _keys_kernel(op, distances, resize.attributes.get_float("cubic_coeff_a", -0.75))
    return op.Squeeze(op.MatMul(op.Unsqueeze(weights, [1]), op.Gather(x, neighbours, axis=2)), [3])


def _keys_kernel(op: Builder, distances: Value, a: float) -> Value:
    """Keys' cubic is one polynomial for the two inner neighbours, and another for the two outer ones."""
    inner = [a + 2, -a - 3, 0, 1]
    outer = [a, -5 * a, 8 * a, -4 * a]
    result, *coefficients = np.array([outer, inner, inner, outer], np.float32).T.copy()
    for coefficient in coefficients:
        result = op.Add(op.Mul(distances, result), coefficient)
    return result
