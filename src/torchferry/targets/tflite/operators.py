"""Where TFLite's operators differ from TensorFlow's, and what it fuses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Value, constant, constant_value
from torchferry.targets.tensorflow import operators
from torchferry.targets.tensorflow.layout import dims
from torchferry.targets.translation import Rules, T, Writer

rules = Rules(operators.rules)
rules.rename(HardSwish="HardSwish", PRelu="Prelu")
rules("Gelu")(lambda tf, x, approximate="none": tf.Gelu(x, approximate=int(approximate == "tanh")))
rules("Softmax")(lambda tf, x: tf.Softmax(x, beta=1.0))
rules("Atan")(
    lambda tf, x: tf.Atan2(
        x,
        tf.Fill(
            tf.Shape(x, dtype=T.INT32, shape=[len(dims(x))]), np.ones((), np.float32), dtype=T.FLOAT, shape=x.shape
        ),
    )
)

_ACTIVATIONS = {"Relu": 1, "Relu6": 3}
_FUSING = ("Add", "Sub", "Mul", "Conv2D", "DepthwiseConv2D", "FullyConnected")


def _window(padding: str, strides: Sequence[int], dilations: Sequence[int] = ()) -> dict[str, int]:
    options = {"padding": int(padding == "VALID")}
    for name, numbers in ("stride_{}", strides), ("dilation_{}_factor", dilations):
        options |= {name.format(axis): number for axis, number in zip("whd", numbers[::-1])}
    return options


@rules("MaxPool", "AveragePool")
def pool(tf: Writer, x: Value, *, kernel: Sequence[int], strides: Sequence[int], padding: str, **_: Any) -> Value:
    return tf.call(f"{tf.op_type}2D", x, filter_height=kernel[0], filter_width=kernel[1], **_window(padding, strides))


@rules("Conv")
def conv(
    tf: Writer, x: Value, w: Value, bias: Value | None = None, *, depthwise: int, kernel: Sequence[int], **window: Any
) -> Value:
    filters = dims(w)[-1 if depthwise or len(kernel) == 3 else 0]
    bias = bias or constant(np.zeros(filters, np.float32))
    if depthwise:
        return tf.DepthwiseConv2D(x, w, bias, depth_multiplier=filters // depthwise, **_window(**window))
    return tf.call(f"Conv{len(kernel)}D", x, w, bias, **_window(**window))


@rules("ConvTranspose")
def conv_transpose(
    tf: Writer, x: Value, w: Value, bias: Value | None, shape: Value, *, strides: Sequence[int], padding: str, **_: Any
) -> Value:
    inputs = [tf.cast(shape, T.INT32), w, x, *filter(None, [bias])]
    return tf.TransposeConv(*inputs, dtype=x.dtype, **_window(padding, strides))


@rules("MatMul")
def matmul(tf: Writer, a: Value, b: Value, **flags: int) -> Value:
    if (weights := constant_value(b)) is not None and weights.ndim == 2 and not flags:
        return tf.FullyConnected(a, weights.T, None, keep_num_dims=int(len(dims(a)) > 2))
    return tf.BatchMatMulV2(a, b, **flags)


@rules("NonMaxSuppression")
def suppression(tf: Writer, *inputs: Value | None, **_: Any) -> Value:
    """TFLite also drops a box whose overlap equals the threshold."""
    boxes, scores, most, overlap, *lowest = [*inputs, None, None][: max(len(inputs), 4)]
    if (fixed := constant_value(overlap)) is not None:
        overlap = constant(np.nextafter(fixed, np.float32(2)))
    return operators.suppression(tf, boxes, scores, most, overlap, *lowest)


def fuse(model: ir.Model) -> None:
    """A linear layer takes in its bias, and layers take in the activation that alone reads them."""
    for node in list(model.graph.all_nodes()):
        x = node.inputs[0] if node.inputs else None
        layer = x.producer() if x else None
        if x is None or layer is None or len(x.uses()) > 1 or layer.graph is not node.graph:
            continue
        if x.dtype != T.FLOAT or layer.op_type not in _FUSING or "fused_activation_function" in layer.attributes:
            continue
        if node.op_type in _ACTIVATIONS:
            layer.attributes.add(ir.AttrInt64("fused_activation_function", _ACTIVATIONS[node.op_type]))
            editing.replace(node, [x])
        elif (node.op_type, layer.op_type) == ("Add", "FullyConnected") and not any(layer.inputs[2:]):
            bias = constant_value(node.inputs[1])
            if bias is not None and list(bias.shape) == dims(x)[-1:]:
                layer.resize_inputs(3)
                layer.replace_input_with(2, node.inputs[1])
                editing.replace(node, [x])
