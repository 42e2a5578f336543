"""Makes one layer of several, and then gives every blob a single reader.

    x * Sigmoid(x)                          Swish
    Convolution, * scale, + shift, ReLU     Convolution with other weights, and an activation
    InnerProduct, HardSigmoid               InnerProduct with other weights, and a clip to [0, 1]
    * scale, + shift, for each channel      BatchNorm
    Padding with zeros, Convolution         Convolution with more padding

A layer is merged into the one before it only if it is that one's only reader. Reading its size counts too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from torchferry.graph import editing, operators
from torchferry.targets.ncnn.layer_types import BINARY_OPERATIONS, CONVOLUTIONS
from torchferry.targets.ncnn.network import as_weight, blobs_of, new_layer, set_parameters, weights_of

_OPERATION_NAMES = {code: name for name, code in BINARY_OPERATIONS.items()}
#: The layer that multiplies its input by each of these functions of it.
_GATED = {"Sigmoid": "Swish", "HardSigmoid": "HardSwish"}
#: The `activation_type` for each layer, and the parameters that go with it. A ReLU with a slope has the next number.
_ACTIVATIONS = {
    "ReLU": (1, []),
    "Clip": (3, ["min", "max"]),
    "Sigmoid": (4, []),
    "Mish": (5, []),
    "HardSwish": (6, ["alpha", "beta"]),
}
_LEAKY_RELU = (2, ["slope"])
_PADDING_SIDES = {"top": "pad_before_h", "bottom": "pad_after_h", "left": "pad_before_w", "right": "pad_after_w"}


def finish(graph: ir.Graph, output_names: Sequence[str]) -> ir.Model:
    """Returns the model that the writer takes."""
    model = ir.Model(graph, ir_version=10)
    for fuse in (_fuse_gate, _fold_affine, _fuse_hard_sigmoid, _fuse_activation, _fuse_scale_and_shift, _fuse_padding):
        common.RemoveUnusedNodesPass()(model)
        for layer in list(graph):
            fuse(layer)
    common.RemoveUnusedNodesPass()(model)
    _insert_splits(graph)
    for output, name in zip(graph.outputs, output_names):
        output.name = name
    editing.clean_up(model)
    return model


def _exclusive_producer(layer: ir.Node, index: int = 0) -> ir.Node | None:
    """Returns the layer that makes this input, if nothing else reads its result."""
    x = layer.inputs[index]
    if x is None or len(x.uses()) > 1 or x.is_graph_output():
        return None
    return x.producer()


def _operation(layer: ir.Node) -> str | None:
    if layer.op_type != "BinaryOp":
        return None
    return _OPERATION_NAMES[operators.attribute_values(layer)["operation"]]


def _replace(layer: ir.Node, result: ir.Value) -> None:
    assert layer.graph is not None
    result.type = layer.outputs[0].type
    result.shape = layer.outputs[0].shape
    layer.outputs[0].replace_all_uses_with(result, replace_graph_outputs=True)
    layer.graph.remove(layer, safe=True)


def _replace_by_new(layer: ir.Node, layer_type: str, x: Any, weights: Sequence[Any], **parameters: Any) -> None:
    fused = new_layer(layer_type, layer.name, [x], weights, parameters)
    layer.prepend(fused)
    _replace(layer, fused.outputs[0])


def _fuse_gate(layer: ir.Node) -> None:
    if _operation(layer) != "Mul" or len(layer.inputs) != 2:
        return
    for index in (0, 1):
        gate = _exclusive_producer(layer, index)
        x = layer.inputs[1 - index]
        if gate is not None and gate.op_type in _GATED and gate.inputs[0] is x:
            _replace_by_new(layer, _GATED[gate.op_type], x, [], **operators.attribute_values(gate))
            return


def _channel_constant(layer: ir.Node, axis: int) -> np.ndarray | None:
    """Returns the finite constant of a BinaryOp as a vector, if it varies along this axis of the input at most."""
    parameters = operators.attribute_values(layer)
    if "scalar" in parameters:
        constant = np.array([parameters["scalar"]], np.float32)
    else:
        first, second = blobs_of(layer)
        producer = second.producer()
        if producer is None or producer.op_type != "MemoryData" or first.shape is None:
            return None
        [constant] = weights_of(producer)
        if constant.size != constant.shape[axis] or constant.size != first.shape[axis]:
            return None
    return constant.reshape(-1) if np.isfinite(constant).all() else None


def _has_plain_weights(layer: ir.Node) -> bool:
    """Whether it has a weight and a bias, and no activation yet."""
    return layer.op_type in (*CONVOLUTIONS, "Gemm") and bool(weights_of(layer)) and not _has_activation(layer)


def _has_activation(layer: ir.Node) -> bool:
    return "activation_type" in layer.attributes


def _fold_affine(layer: ir.Node) -> None:
    operation = _operation(layer)
    producer = _exclusive_producer(layer) if operation in ("Add", "Sub", "Mul", "Div") else None
    if producer is None or not _has_plain_weights(producer):
        return
    constant = _channel_constant(layer, axis=1 if producer.op_type == "Gemm" else 0)
    if constant is None or (operation == "Div" and not constant.all()):
        return
    weight, bias = weights_of(producer)
    apply = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}[str(operation)]
    if operation in ("Mul", "Div"):
        weight = apply(weight, constant.reshape(-1, *[1] * (weight.ndim - 1)))
    _set_weights(producer, weight, apply(bias, constant))
    _replace(layer, producer.outputs[0])


def _set_weights(layer: ir.Node, *weights: np.ndarray) -> None:
    for index, weight in enumerate(weights, len(blobs_of(layer))):
        layer.replace_input_with(index, as_weight(weight))


def _fuse_hard_sigmoid(layer: ir.Node) -> None:
    producer = _exclusive_producer(layer) if layer.op_type == "HardSigmoid" else None
    if producer is None or producer.op_type not in CONVOLUTIONS or not _has_plain_weights(producer):
        return
    parameters = operators.attribute_values(layer)
    weight, bias = weights_of(producer)
    _set_weights(producer, weight * parameters["alpha"], bias * parameters["alpha"] + parameters["beta"])
    clip, _ = _ACTIVATIONS["Clip"]
    set_parameters(producer, activation_type=clip, activation_params=[0.0, 1.0])
    _replace(layer, producer.outputs[0])


def _fuse_activation(layer: ir.Node) -> None:
    producer = _exclusive_producer(layer) if layer.op_type in _ACTIVATIONS else None
    if producer is None or producer.op_type not in CONVOLUTIONS or _has_activation(producer):
        return
    parameters = operators.attribute_values(layer)
    number, names = _LEAKY_RELU if "slope" in parameters else _ACTIVATIONS[layer.op_type]
    set_parameters(producer, activation_type=number, activation_params=[parameters[name] for name in names] or None)
    _replace(layer, producer.outputs[0])


def _fuse_scale_and_shift(layer: ir.Node) -> None:
    producer = _exclusive_producer(layer) if _operation(layer) == "Add" else None
    if producer is None or _operation(producer) != "Mul" or len(layer.inputs) != 2 or len(producer.inputs) != 2:
        return
    scale = _channel_constant(producer, axis=0)
    shift = _channel_constant(layer, axis=0)
    if scale is None or shift is None:
        return
    mean = np.zeros_like(scale)
    variance = np.ones_like(scale)
    _replace_by_new(layer, "BatchNorm", producer.inputs[0], [scale, mean, variance, shift], channels=len(scale))


def _fuse_padding(layer: ir.Node) -> None:
    producer = _exclusive_producer(layer) if layer.op_type in ("Convolution", "ConvolutionDepthWise") else None
    if producer is None or producer.op_type != "Padding":
        return
    padding = operators.attribute_values(producer)
    if padding["type"] or padding["value"]:
        return
    own = operators.attribute_values(layer)
    set_parameters(layer, **{name: own[name] + padding[side] for side, name in _PADDING_SIDES.items()})
    layer.replace_input_with(0, producer.inputs[0])


def _insert_splits(graph: ir.Graph) -> None:
    """ncnn frees a blob, or writes over it, once its reader has run. Each output needs a blob of its own too."""
    for blob in [*graph.inputs, *(y for layer in graph for y in layer.outputs)]:
        uses = list(blob.uses())
        output_indices = [index for index, output in enumerate(graph.outputs) if output is blob]
        count = len(uses) + len(output_indices)
        producer = blob.producer()
        if count < 2 and not (producer is None and output_indices):
            continue
        split = new_layer("Split", f"{blob.name if producer is None else producer.name}/Split", [blob], [], {}, count)
        if producer is not None:
            producer.append(split)
        elif len(graph):
            graph.insert_before(graph[0], split)
        else:
            graph.append(split)
        for copy in split.outputs:
            copy.type = blob.type
            copy.shape = blob.shape
        for (reader, index), copy in zip(uses, split.outputs):
            reader.replace_input_with(index, copy)
        for index, copy in zip(output_indices, split.outputs[len(uses) :]):
            graph.outputs[index] = copy
