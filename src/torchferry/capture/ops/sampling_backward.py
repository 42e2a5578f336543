"""The gradient of `grid_sample`, as a distance field on a grid of features needs it for its normals.

A sample is a weighted sum of the pixels at the corners around its position, and each weight is a product with one
factor for each axis. In one dimension, at the position `p` between the pixels `i` and `i + 1`:

    y = (i + 1 - p) * x[i] + (p - i) * x[i + 1]         dy/dp = x[i + 1] - x[i]

So the input's gradient adds the weights up at the corners, and the grid's has -1 or 1 in place of one of the factors.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchferry.capture.ops.registry import decomposition
from torchferry.capture.ops.resizing import source_positions, unnormalize

# The numbers that aten's grid samplers take for their modes.
_BILINEAR = 0
_PADDINGS = {0: "zeros", 1: "border"}


class _Side(NamedTuple):
    """For each sampled point, the pixel on one side of it along one axis. Each tensor is [batch, 1, points]."""

    indices: Tensor
    weights: Tensor
    #: The derivative of `weights` by the grid's coordinate.
    slopes: Tensor


def _sides(coordinates: Tensor, size: Any, padding: str, align_corners: bool) -> list[_Side]:
    positions = source_positions(coordinates, size, padding, align_corners)
    slope = torch.full_like(positions, (size - 1 if align_corners else size) / 2)
    if padding == "border":  # PyTorch takes the border itself as outside.
        unclamped = unnormalize(coordinates, size, align_corners)
        slope = slope * ((unclamped > 0) & (unclamped < size - 1))
    below = positions.floor()
    sides = []
    for pixels, weights, sign in ((below, below + 1 - positions, -1), (below + 1, positions - below, 1)):
        is_inside = (pixels >= 0) & (pixels < size)
        sides.append(_Side(pixels.long().clamp(0, size - 1), is_inside * weights, is_inside * slope * sign))
    return sides


@decomposition("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(
    grad: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool, _wanted: Any
) -> Any:
    """Returns the gradients for the input and for the grid."""
    if mode != _BILINEAR or padding not in _PADDINGS:
        return NotImplemented
    sizes = x.shape[2:]
    sides_by_axis = []
    for axis, size in enumerate(sizes):
        coordinates = grid[..., -1 - axis].flatten(1)[:, None]  # The grid has them in the order (x, y, z).
        sides_by_axis.append(_sides(coordinates, size, _PADDINGS[padding], align_corners))

    pixels = x.flatten(2)
    grad = grad.flatten(2)
    by_pixel = torch.zeros_like(pixels)
    terms_by_axis: list[list[Tensor]] = [[] for _ in sizes]
    for corner in itertools.product(*sides_by_axis):
        indices = corner[0].indices
        for side, size in zip(corner[1:], sizes[1:]):
            indices = indices * size + side.indices
        indices = indices.expand(-1, x.shape[1], -1)
        weights = [side.weights for side in corner]
        by_pixel = by_pixel.scatter_add(2, indices, grad * functools.reduce(torch.mul, weights))
        by_weight = (pixels.gather(2, indices) * grad).sum(1, keepdim=True)
        for axis, side in enumerate(corner):
            factors = [*weights[:axis], side.slopes, *weights[axis + 1 :]]
            terms_by_axis[axis].append(functools.reduce(torch.mul, factors, by_weight))
    by_coordinate = [functools.reduce(torch.add, terms) for terms in reversed(terms_by_axis)]
    return by_pixel.view(x.shape), torch.stack(by_coordinate, -1).view(grid.shape)
