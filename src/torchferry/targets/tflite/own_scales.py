"""Turns the QDQ nodes of a model that was quantized in PyTorch into TFLite's int8 operators, with the same scales.

TFLite has no QDQ form. An operator reads and gives int8 tensors, each of which carries its scale:

    Quantize -> Dequantize -> Conv2D(float weights) -> Quantize -> Dequantize
    Quantize -> Conv2D(int8 weights) -> Dequantize

Before lowering, `keep_roundings` leaves only the pairs of QDQ nodes that round an activation. Weights become floats,
so that the layout pass can rearrange them as usual. After translation, `compute_in_int8` finds their levels again.

A layer becomes int8 only if its levels give back its weights exactly. Any other stays in float32 between the same
roundings, which computes the same. `store_weights_in_int8` still keeps the file small for such a layer.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value, constant, constant_value
from torchferry.graph.operators import attribute_values
from torchferry.lower.builder import LoweringBuilder
from torchferry.quantize.int8 import QuantizationParameters, parameters_of, set_parameters
from torchferry.quantize.quantizer import new_node, put_before
from torchferry.targets.tflite.supported_ops import LITE

T = ir.DataType

#: A graph with any of these comes from a quantized model.
QUANTIZED_OPS = ("QuantizeLinear", "DequantizeLinear", "MatMulInteger")

#: The axis of the output channels in the weight of each layer that has an int8 kernel.
_CHANNEL_AXES = {"Conv2D": 0, "DepthwiseConv2D": 3, "FullyConnected": 0}
#: These only move or select elements, so they can do that to the levels.
_SELECTING_OPS = {"ExpandDims", "MaxPool2D", "Pad", "Relu", "Reshape", "Squeeze", "Transpose"}
#: Lowering may put one of these between a layer and the rounding of its result.
_MOVING_OPS = {"Reshape", "Squeeze", "Transpose"}
#: The kernels take only these ratios between the scale of a sum and that of the result.
_LARGEST_RATIO = 2.0**8
_SMALLEST_RATIO = 2.0**-30
_SMALLEST_RATIO_IN_ADD = 2.0**-10
#: Half of what int32 holds, which leaves room for the products that are added to it.
_LARGEST_BIAS = 2**30
#: With fewer elements, the node that dequantizes a weight costs about as much as it saves.
_SMALLEST_INT8_WEIGHT = 128


def keep_roundings(model: ir.Model) -> list[np.ndarray]:
    """Writes as arithmetic all QDQ nodes but the pairs, which become int8. Returns the scales of the weights."""
    nodes: list[Any] = [
        node for node in model.graph.all_nodes() if node.op_type in ("QuantizeLinear", "DequantizeLinear")
    ]
    weights = [
        node
        for node in nodes
        if node.op_type == "DequantizeLinear" and all(x.const_value is not None for x in node.inputs)
    ]
    weight_scales = [node.inputs[1].const_value.numpy().reshape(-1) for node in weights]
    for node in reversed(nodes):  # A pair is looked at before its first node is replaced.
        if _ends_pair(node):
            editing.replace(node, [_int8_pair(node)])
        else:
            editing.replace(
                node, LoweringBuilder(node, LITE).emit(node.op_type, node.inputs, attribute_values(node), 1)
            )
    editing.clean_up(model)
    return [*weight_scales, np.ones(1, np.float32)]  # The weight of an integer product is its levels.


def _ends_pair(node: Any) -> bool:
    """Whether the node dequantizes what a QuantizeLinear has just made, with the same scale for the whole tensor."""
    first = node.inputs[0].producer()
    if node.op_type != "DequantizeLinear" or first is None or first.op_type != "QuantizeLinear":
        return False
    pairs = [(constant_value(a), constant_value(b)) for a, b in zip(first.inputs[1:], node.inputs[1:])]
    return all(a is not None and b is not None and a.ndim == b.ndim == 0 and a == b for a, b in pairs)


def _int8_pair(dequantize: Any) -> Value:
    levels, scale, zero_point = dequantize.inputs
    shift = 128 if levels.dtype == T.UINT8 else 0
    signed = constant(np.array(zero_point.const_value.numpy().item() - shift, np.int8))
    op = Builder(dequantize)
    return op.DequantizeLinear(op.QuantizeLinear(levels.producer().inputs[0], scale, signed), scale, signed)


def compute_in_int8(model: ir.Model, weight_scales: Sequence[np.ndarray]) -> None:
    """Rewrites the main graph of a translated model. The subgraphs of an If or a Loop stay in float32."""
    for node in list(model.graph):
        if node.op_type == "Quantize":
            _round_right_after_layer(node)
    nodes: list[Any] = list(model.graph)
    for node in nodes:
        if node.graph is None or not node.inputs or _levels_of(node.inputs[0]) is None:
            continue
        if node.op_type in _SELECTING_OPS:
            _select_levels(node)
        elif node.op_type == "Shape":
            node.replace_input_with(0, _levels_of(node.inputs[0]))
        elif node.op_type == "Quantize":
            _drop_second_rounding(node)
        elif node.op_type == "Add":
            _add_levels(node)
        elif node.op_type in _CHANNEL_AXES:
            _multiply_levels(node, weight_scales)
    editing.clean_up(model)


def store_weights_in_int8(model: ir.Model, weight_scales: Sequence[np.ndarray]) -> None:
    """Lets each layer that computes in float32 read its weights through a Dequantize node, if they are levels."""
    found: dict[Value, Value | None] = {}
    nodes: list[Any] = list(model.graph.all_nodes())
    for node in nodes:
        if node.op_type not in _CHANNEL_AXES:
            continue
        weight = node.inputs[1]
        floats = constant_value(weight)
        if floats is None or floats.dtype != np.float32 or floats.size < _SMALLEST_INT8_WEIGHT:
            continue
        if weight not in found:
            found[weight] = _weight_levels(floats, _CHANNEL_AXES[node.op_type], weight_scales)
        levels = found[weight]
        if levels is not None:
            node.replace_input_with(1, put_before(node, "Dequantize", [levels], T.FLOAT))
    editing.clean_up(model)


def _round_right_after_layer(rounding: Any) -> None:
    """If a layer's result is only moved before it is rounded, rounds it before the move as well."""
    move = None
    source = rounding.inputs[0].producer()
    while source is not None and source.op_type in _MOVING_OPS and len(source.outputs[0].uses()) == 1:
        move = source
        source = move.inputs[0].producer()
    if move is None or source is None or source.op_type not in _CHANNEL_AXES:
        return
    levels = put_before(move, "Quantize", [move.inputs[0]], T.INT8)
    set_parameters(levels, parameters_of(rounding.outputs[0]))
    move.replace_input_with(0, put_before(move, "Dequantize", [levels], T.FLOAT))


def _levels_of(x: Value | None) -> Any:
    """The int8 tensor that `x` was dequantized from, or None."""
    producer = None if x is None else x.producer()
    if producer is None or producer.op_type != "Dequantize":
        return None
    return producer.inputs[0]


def _rounding_after(node: Any) -> Any:
    """The Quantize node that alone reads the node's result, or None."""
    readers = node.outputs[0].consumers()
    if len(readers) != 1 or readers[0].op_type != "Quantize" or readers[0].graph is not node.graph:
        return None
    return readers[0]


def _take_over_rounding(node: Any, rounding: Any) -> None:
    """Makes the node itself give the levels that the Quantize node after it gave."""
    y = node.outputs[0]
    y.type = ir.TensorType(T.INT8)
    set_parameters(y, parameters_of(rounding.outputs[0]))
    editing.replace(rounding, [y])


def _select_levels(node: Any) -> None:
    levels = _levels_of(node.inputs[0])
    y = node.outputs[0]
    dequantize = new_node(node, "Dequantize", [y], T.FLOAT)
    for reader, index in list(y.uses()):
        if reader is not dequantize:
            reader.replace_input_with(index, dequantize.outputs[0])
    node.append(dequantize)
    node.replace_input_with(0, levels)
    y.type = ir.TensorType(T.INT8)
    set_parameters(y, parameters_of(levels))


def _drop_second_rounding(node: Any) -> None:
    levels = _levels_of(node.inputs[0])
    if parameters_of(levels) == parameters_of(node.outputs[0]):
        editing.replace(node, [levels])


def _add_levels(node: Any) -> None:
    operands = [_levels_of(x) for x in node.inputs]
    rounding = _rounding_after(node)
    if rounding is None or operands[1] is None:
        return
    ratios = [parameters_of(x).scale / parameters_of(rounding.outputs[0]).scale for x in operands]
    if min(ratios) < _SMALLEST_RATIO_IN_ADD or max(ratios) >= _LARGEST_RATIO:
        return
    for index, levels in enumerate(operands):
        node.replace_input_with(index, levels)
    _take_over_rounding(node, rounding)


def _multiply_levels(node: Any, weight_scales: Sequence[np.ndarray]) -> None:
    rounding = _rounding_after(node)
    weights = constant_value(node.inputs[1])
    given_bias = node.inputs[2] if len(node.inputs) > 2 else None
    biases = np.zeros(1) if given_bias is None else constant_value(given_bias)
    if rounding is None or weights is None or biases is None:
        return
    weight = _weight_levels(weights, _CHANNEL_AXES[node.op_type], weight_scales)
    if weight is None or _may_overflow(weight):
        return
    x = _levels_of(node.inputs[0])
    sum_scales = parameters_of(weight).scale * parameters_of(x).scale
    ratios = sum_scales / parameters_of(rounding.outputs[0]).scale
    bias_levels = np.rint(biases.astype(np.float64) / sum_scales)
    if ratios.min() < _SMALLEST_RATIO or ratios.max() >= _LARGEST_RATIO or np.abs(bias_levels).max() > _LARGEST_BIAS:
        return

    bias = constant(bias_levels.astype(np.int32))
    set_parameters(bias, QuantizationParameters(sum_scales, np.zeros_like(sum_scales, np.int32)))
    node.resize_inputs(3)
    for index, levels in enumerate([x, weight, bias]):
        node.replace_input_with(index, levels)
    _take_over_rounding(node, rounding)


def _weight_levels(weights: np.ndarray, axis: int, candidates: Sequence[np.ndarray]) -> Value | None:
    """The int8 weight, with the first of the model's scales of which the floats are exact multiples."""
    channels = weights.shape[axis]
    rows = np.moveaxis(weights, axis, 0).reshape(channels, -1)
    for candidate in candidates:
        if len(candidate) not in (1, channels):
            continue
        scales = np.broadcast_to(candidate, channels)
        # The first row rules out most candidates, at little cost.
        if not _are_levels(rows[:1], scales[:1]) or not _are_levels(rows, scales):
            continue
        other_axes = tuple(other for other in range(weights.ndim) if other != axis)
        weight = constant(np.rint(weights / np.expand_dims(scales, other_axes)).astype(np.int8))
        set_parameters(weight, QuantizationParameters(scales, np.zeros(channels, np.int8), axis))
        return weight
    return None


def _are_levels(rows: np.ndarray, scales: np.ndarray) -> bool:
    levels = np.rint(rows / scales[:, None])
    fits = levels.min() >= -128 and levels.max() <= 127
    return bool(fits) and np.array_equal(levels * scales[:, None], rows)


def _may_overflow(weight: Any) -> bool:
    """Some ARM kernels add two products in 16 bits, which overflows if both are -128 * -128. So a row may have one."""
    rows = np.moveaxis(weight.const_value.numpy(), parameters_of(weight).axis, 0)
    return bool((rows == -128).reshape(len(rows), -1).sum(1).max() > 1)
