"""The translation rules in which TFLite differs from TensorFlow, and the fusion of biases and activations.

Attributes have the names and values of the options in TFLite's schema, in snake case.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Value, constant, constant_value, may_be_empty, shape_of
from torchferry.lower import OpsetTarget
from torchferry.quantize.int8 import QuantizationParameters, set_parameters
from torchferry.targets.tensorflow import index_operators, operators
from torchferry.targets.tensorflow.layout import dims
from torchferry.targets.tflite.supported_ops import XNNPACK_RANK
from torchferry.targets.translation import EngineBuilder, Rules, T, int32

rules = Rules(operators.rules)
rules.rename(HardSwish="HardSwish", PRelu="Prelu")

# Values of the schema's enums Padding and ActivationFunctionType.
_PADDINGS = {"SAME": 0, "VALID": 1}
_ACTIVATIONS = {"Relu": 1, "Relu6": 3}

#: The operators that an activation is fused into, and the option that holds it.
_FUSING_LAYERS = ("Add", "Sub", "Mul", "Conv2D", "DepthwiseConv2D", "FullyConnected")
_FUSED_ACTIVATION = "fused_activation_function"


@rules("Gelu")
def gelu(tf: EngineBuilder, x: Value, *, approximate: str = "none") -> Value:
    return tf.Gelu(x, approximate=int(approximate == "tanh"))


@rules("Softmax")
def softmax(tf: EngineBuilder, x: Value) -> Value:
    return tf.Softmax(x, beta=1.0)


@rules("QuantizeLinear")
def quantize(tf: EngineBuilder, x: Value, scale: Any, zero_point: Any, **_: Any) -> Value:
    levels = tf.Quantize(x, dtype=T.INT8)
    set_parameters(levels, QuantizationParameters(scale.const_value.numpy(), zero_point.const_value.numpy()))
    return levels


@rules("DequantizeLinear")
def dequantize(tf: EngineBuilder, levels: Value, *_: Value, **__: Any) -> Value:
    return tf.Dequantize(levels, dtype=T.FLOAT)


@rules("Atan")
def atan(tf: EngineBuilder, x: Value) -> Value:
    """TFLite has only Atan2, which does not broadcast."""
    ones = tf.Fill(index_operators.sizes_of(tf, x), np.ones((), np.float32), dtype=T.FLOAT, shape=x.shape)
    return tf.Atan2(x, ones)


def _window_options(padding: str, strides: Sequence[int], dilations: Sequence[int] = ()) -> dict[str, Any]:
    """The schema has an option for each spatial axis. From the last, they are width, height and depth."""
    options = {"padding": _PADDINGS[padding]}
    for axis, stride in zip("whd", reversed(strides)):
        options[f"stride_{axis}"] = stride
    for axis, dilation in zip("whd", reversed(dilations)):
        options[f"dilation_{axis}_factor"] = dilation
    return options


@rules("MaxPool", "AveragePool")
def pool(
    tf: EngineBuilder, x: Value, *, kernel: Sequence[int], strides: Sequence[int], padding: str, **_: Any
) -> Value:
    options = _window_options(padding, strides)
    return tf.call(f"{tf.op_type}2D", x, filter_height=kernel[0], filter_width=kernel[1], **options)


@rules("Conv")
def conv(
    tf: EngineBuilder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    depthwise: int,
    kernel: Sequence[int],
    **window: Any,
) -> Value:
    has_filters_last = depthwise or len(kernel) == 3
    filters = dims(w)[-1] if has_filters_last else dims(w)[0]
    if bias is None:
        bias = constant(np.zeros(filters, np.float32))
    options = _window_options(**window)
    if depthwise:
        return tf.DepthwiseConv2D(x, w, bias, depth_multiplier=filters // depthwise, **options)
    return tf.call(f"Conv{len(kernel)}D", x, w, bias, **options)


@rules("ConvTranspose")
def conv_transpose(
    tf: EngineBuilder,
    x: Value,
    w: Value,
    bias: Value | None,
    output_shape: Value,
    *,
    strides: Sequence[int],
    padding: str,
    **_: Any,
) -> Value:
    inputs = [tf.cast(output_shape, T.INT32), w, x]
    if bias is not None:
        inputs.append(bias)
    return tf.TransposeConv(*inputs, dtype=x.dtype, **_window_options(padding, strides))


@rules("MatMul")
def matmul(tf: EngineBuilder, a: Value, b: Value, **transposed: int) -> Value:
    weights = constant_value(b)
    if weights is not None and weights.ndim == 2 and not transposed:
        return tf.FullyConnected(a, weights.T, None, keep_num_dims=int(len(dims(a)) > 2))
    return tf.BatchMatMulV2(a, b, **transposed)


@rules("NonMaxSuppression")
def non_max_suppression(
    tf: EngineBuilder,
    boxes: Value,
    scores: Value,
    max_boxes: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    **_: Any,
) -> Value:
    """TFLite also drops a box whose overlap equals the threshold, so a constant threshold is raised by one ULP."""
    threshold = constant_value(iou_threshold)
    if threshold is not None:
        iou_threshold = constant(np.nextafter(threshold, np.float32(2)))
    return index_operators.non_max_suppression(tf, boxes, scores, max_boxes, iou_threshold, score_threshold)


#: Their result is planned with the rest of the memory. A Cast also gives the types that a concatenation does not take.
_NEVER_ALLOCATE_RESULT = {"Cast", "Conv2D", "DepthwiseConv2D", "FullyConnected"}


def copy_empty_outputs(model: ir.Model, lowered: ir.Model, target: OpsetTarget) -> None:
    """In the translation of `lowered`, copies each output that has a size of 0, or one that the graph computes.

    An operator whose result's shape depends on values, such as If or StridedSlice, allocates that result itself. If it
    is then empty, LiteRT's Python API refuses to read it. The result of a concatenation is never of that kind.
    """
    input_axes = {size for x in lowered.graph.inputs for size in shape_of(x) or () if isinstance(size, str)}
    for index, (y, original) in enumerate(zip(model.graph.outputs, lowered.graph.outputs)):
        node = y.producer()
        sizes = shape_of(original) or []
        has_elements = all(size in input_axes or (isinstance(size, int) and size > 0) for size in sizes)
        if node is None or has_elements or node.op_type in _NEVER_ALLOCATE_RESULT or len(sizes) > XNNPACK_RANK:
            continue
        copy = EngineBuilder(node, target).ConcatV2(y, int32(0))
        model.graph.append(copy.producer())
        model.graph.outputs[index] = copy
        copy.name = y.name
        y.name = f"{y.name}_uncopied"


def keep_branches_dynamic(model: ir.Model) -> None:
    """Gives each If whose branches may return different shapes a further result, in which they always do.

    LiteRT manages the memory of an If in one way while the shapes have agreed, and in another from the first run on in
    which they do not. That change corrupts memory, so the second way is chosen from the start.
    """
    for node in list(model.graph.all_nodes()):
        if node.op_type != "If":
            continue
        branches = [attribute.as_graph() for attribute in node.attributes.values()]
        if all(map(_have_one_shape, *(branch.outputs for branch in branches))):
            continue
        for length, branch in enumerate(branches, start=1):
            marker = ir.Node("", "Identity", [constant(np.zeros(length, np.int32))], name=node.name)
            marker.outputs[0].dtype = T.INT32
            marker.outputs[0].shape = ir.Shape([length])
            branch.append(marker)
            branch.outputs.append(marker.outputs[0])
        node.resize_outputs(len(node.outputs) + 1)
        node.outputs[-1].name = f"{node.name}_marker"
        node.outputs[-1].dtype = T.INT32
        node.outputs[-1].shape = ir.Shape([None])


def keep_loops_dynamic(model: ir.Model, target: OpsetTarget) -> None:
    """Gives each While with a value that may start empty a further one, whose length goes from 1 to 2.

    LiteRT lets sizes change only if they do in the first iteration, and takes a change from 0 rows to 1 for none.
    """
    for node in list(model.graph.all_nodes()):
        if node.op_type != "While":
            continue
        lengths = [size for x in node.inputs if x is not None for size in dims(x)[:1]]
        if not any(size == 0 or may_be_empty(size) for size in lengths):
            continue
        body = node.attributes["body"].as_graph()
        marker = Value(name=f"{node.name}_marker", type=ir.TensorType(T.INT32), shape=ir.Shape([None]))
        body.inputs.append(marker)
        body.outputs.append(EngineBuilder(body[0], target).GatherV2(marker, int32([0, 0]), int32(0)))
        node.resize_inputs(len(node.inputs) + 1)
        node.replace_input_with(len(node.inputs) - 1, constant(int32([0])))
        node.resize_outputs(len(node.outputs) + 1)
        node.outputs[-1].name = f"{node.name}_last_marker"
        node.outputs[-1].type = marker.type
        node.outputs[-1].shape = marker.shape


def _have_one_shape(a: Value, b: Value) -> bool:
    shape = shape_of(a)
    return shape is not None and None not in shape and shape == shape_of(b)


def fuse(model: ir.Model) -> None:
    """In a translated model, fuses each bias into its linear layer, and each Relu or Relu6 into the layer before it."""
    for node in list(model.graph.all_nodes()):
        layer = _fusing_layer_before(node)
        if layer is None:
            continue
        if node.op_type in _ACTIVATIONS:
            layer.attributes.add(ir.AttrInt64(_FUSED_ACTIVATION, _ACTIVATIONS[node.op_type]))
            editing.replace(node, layer.outputs)
        elif _adds_bias_to_linear_layer(node, layer):
            layer.resize_inputs(3)
            layer.replace_input_with(2, node.inputs[1])
            editing.replace(node, layer.outputs)


def _fusing_layer_before(node: ir.Node) -> ir.Node | None:
    """Returns the producer of the node's first input, if only this node reads it and it can still fuse something."""
    x = node.inputs[0] if node.inputs else None
    if x is None or x.dtype != T.FLOAT or len(x.uses()) > 1:
        return None
    layer = x.producer()
    if layer is None or layer.graph is not node.graph:
        return None
    if layer.op_type not in _FUSING_LAYERS or _FUSED_ACTIVATION in layer.attributes:
        return None
    return layer


def _adds_bias_to_linear_layer(node: ir.Node, layer: ir.Node) -> bool:
    if node.op_type != "Add" or layer.op_type != "FullyConnected":
        return False
    has_bias_already = any(layer.inputs[2:])
    bias = constant_value(node.inputs[1])
    return not has_bias_already and bias is not None and list(bias.shape) == dims(layer.outputs[0])[-1:]
