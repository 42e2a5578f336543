"""Raises the scores of attention that lie so far below the highest that their weights would be denormal.

`tuning/denormals.py` spares the product behind a softmax such numbers, but the softmax itself still takes five times as
long for making them. Here they never arise:

    Softmax(scores)    becomes    Softmax(Max(scores, ReduceMax(scores) - 60))

In float32, `highest - 60` is `highest` again from 2 ** 30 on, and all weights would be equal. So the distance also
holds the spacing of the numbers around the highest score. That is computed for each row, whereas to subtract the
highest from all scores would take a further pass over them. A row that is all -inf stays so.

A weight changes by at most `exp(-60)`, which is 1e-26, beside weights that add up to 1. That is far below float32's
rounding. It is not exact in real arithmetic, so a plain ONNX file does not get it.
"""

from __future__ import annotations

import onnx_ir as ir

from torchferry.graph.builder import Builder
from torchferry.optimize.tuning.denormals import softmaxes_with_denormals

#: Such a weight stays a normal number when it is multiplied by a value of 1e-11.
_FURTHEST = 60.0
#: This share of a float32 is at least twice the step to the next one.
_SPACING = 2.0**-22


def raise_far_scores(model: ir.Model) -> None:
    for softmax in softmaxes_with_denormals(model):
        op = Builder(softmax)
        [scores] = softmax.inputs
        highest = op.ReduceMax(scores, [softmax.attributes.get_int("axis", -1)])
        distance = op.Add(op.Mul(op.Abs(highest), _SPACING), _FURTHEST)
        raised = op.Max(scores, op.Sub(highest, distance))
        raised.shape = scores.shape
        softmax.replace_input_with(0, raised)
