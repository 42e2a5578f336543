"""Raises the scores of attention that lie so far below the highest that their weights would be denormal.

`tuning/denormals.py` spares the product behind a softmax such numbers, but the softmax itself still takes five times as
long for making them. Here they never arise:

    Softmax(scores)    becomes    Softmax(Max(scores, ReduceMax(scores) - 60))

A weight changes by at most `exp(-60)`, which is 1e-26, beside weights that add up to 1. That is far below float32's
rounding. It is not exact in real arithmetic, so a plain ONNX file does not get it.
"""

from __future__ import annotations

import onnx_ir as ir

from torchferry.graph.builder import Builder
from torchferry.optimize.tuning.denormals import softmaxes_with_denormals

#: Such a weight stays a normal number when it is multiplied by a value of 1e-11.
_FURTHEST = 60.0


def raise_far_scores(model: ir.Model) -> None:
    for softmax in softmaxes_with_denormals(model):
        op = Builder(softmax)
        [scores] = softmax.inputs
        highest = op.ReduceMax(scores, [softmax.attributes.get_int("axis", -1)])
        raised = op.Max(scores, op.Sub(highest, _FURTHEST))
        raised.shape = scores.shape
        softmax.replace_input_with(0, raised)
