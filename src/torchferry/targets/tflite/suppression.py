"""Keeps boxes without area from LiteRT's non-maximum suppression.

Its kernel puts each box that it has selected back among the candidates, and relies on the box then suppressing itself.
A box without area overlaps nothing, not even itself, so it is selected again and again until the result is full. Such
boxes are common, since clipping to the image makes them. Each is replaced by a box that also overlaps no other one:

    box 3:  [5, 2, 5, 9]    becomes    [3, 1e30, 4, 2e30]
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from onnx_ir import DataType

from torchferry.graph.builder import Value, constant
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.target import Restriction

#: Beyond any real coordinate, while the sum of two such areas is still a finite float32.
_FAR = 1e30


def _with_areas(op: LoweringBuilder, boxes: Value, *others: Value | None, **attrs: Any) -> Value:
    """`boxes` is [1, n, 4]. An area that is infinite or NaN gives no overlap either."""
    sides = op.Sub(op.Slice(boxes, [2], [4], [2]), op.Slice(boxes, [0], [2], [2]))
    area = op.Abs(op.Mul(op.Slice(sides, [0], [1], [2]), op.Slice(sides, [1], [2], [2])))
    has_area = op.And(op.Greater(area, 0.0), op.Less(area, math.inf))
    numbers = op.along_axis(op.arange(op.size(boxes, 1), DataType.FLOAT), 1, 3)
    first_box = constant(np.array([0, _FAR, 1, 2 * _FAR], np.float32))
    far_boxes = op.Add(op.Mul(numbers, [1.0, 0.0, 1.0, 0.0]), first_box)
    return op.native("NonMaxSuppression", op.Where(has_area, boxes, far_boxes), *others, **attrs)


#: Every node violates this, so it comes after the restrictions that refuse some of them.
BOXES_NEED_AREA = Restriction(
    ["NonMaxSuppression"], "it repeats a box without area", lambda node: True, _with_areas, is_certain=False
)
