"""Writes the `x.mean((2, 3))` that ends a convolutional network as a global pooling.

ONNX Runtime pools in its blocked layout. For a ReduceMean it first copies the whole feature map out of that layout.
"""

from __future__ import annotations

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value, constant_value
from torchferry.graph.operators import given_inputs
from torchferry.optimize import convolutions
from torchferry.optimize.patterns import made_by, nodes_of
from torchferry.optimize.tuning.size_expressions import SizeExpressions

#: What stands between a convolution and its pooling: an activation, which may be `x * Sigmoid(x)`, or a residual.
_ELEMENTWISE = ("Add", "Clip", "Gelu", "HardSwish", "Mul", "Relu")
#: An activation and a residual are two such steps.
_MOST_STEPS = 2
#: The pooling adds its pixels one after another, which drifts on a large, flat frame (see `flat_frames.py`).
_MOST_PIXELS = 1024
#: A file gets larger images than its example, so the pixels are counted for dynamic axes of at least this size.
_LARGE_IMAGE = 1024


def pool_means(model: ir.Model) -> None:
    sizes = SizeExpressions(model.graph)
    for mean in nodes_of(model, "ReduceMean"):
        x = mean.inputs[0]
        if x.dtype != ir.DataType.FLOAT or not convolutions.channels_of(x) or len(x.shape) != 4:
            continue
        if not convolutions.only_reader(x):
            continue
        pixels = sizes.pixels_in_example(x, shortest_axis=_LARGE_IMAGE)
        if pixels is None or pixels > _MOST_PIXELS:
            continue
        axes = constant_value(given_inputs(mean)[-1])
        if axes is None or sorted(axes.reshape(-1) % 4) != [2, 3] or not _follows_conv(x, _MOST_STEPS):
            continue
        op = Builder(mean)
        pooled = op.GlobalAveragePool(x)
        if not mean.attributes.get_int("keepdims", 1):
            pooled = op.Flatten(pooled)
        editing.replace(mean, [pooled])


def _follows_conv(x: Value, steps: int) -> bool:
    if made_by(x, "Conv"):
        return True
    node = made_by(x, *_ELEMENTWISE)
    return bool(node) and steps > 0 and any(_follows_conv(operand, steps - 1) for operand in node.inputs)
