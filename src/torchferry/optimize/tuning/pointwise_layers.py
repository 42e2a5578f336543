"""Turns the linear layers of a convolutional block into 1x1 convolutions.

ConvNeXt and its kin put the channels last, so that `nn.Linear` can mix them, and then put them first again:

    Transpose(MatMul(Gelu(MatMul(x, A) + a), B) + b)    is    Conv(Gelu(Conv(Transpose(x), A', a)), B', b)

A convolution adds its bias, a layer scale and the residual as it writes its result, where a MatMul needs a pass over
memory for each. The Transpose only moves up, and never to a larger tensor, so this costs nothing on a CPU for which
ONNX Runtime has no blocked layout. Where it has one, the Transpose becomes part of the change of layout.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value, constant_value, shape_of
from torchferry.graph.operators import attribute_values
from torchferry.optimize import convolutions
from torchferry.optimize.affine import fold_affine
from torchferry.optimize.convolutions import TO_CHANNELS_FIRST, TO_CHANNELS_LAST
from torchferry.optimize.patterns import made_by, nodes_of

#: The activations that ONNX Runtime computes without leaving its blocked layout.
_ACTIVATIONS = ("Gelu", "HardSigmoid", "HardSwish", "Relu", "Sigmoid", "Tanh")


def make_layers_pointwise(model: ir.Model) -> None:
    # A MatMul takes a frame without pixels, and a Conv does not. These frames are known to have some.
    frames = {_frame(conv.outputs[0]) for conv in nodes_of(model, "Conv")} - {None}
    has_changed = False
    for transpose in nodes_of(model, "Transpose"):
        if attribute_values(transpose).get("perm") != TO_CHANNELS_FIRST or _frame(transpose.outputs[0]) not in frames:
            continue
        chain = _chain_into(transpose)
        if not chain:
            continue
        x = _with_channels_first(chain[0], chain[0].inputs[0])
        for node in chain:
            x = _for_channels_first(node, x)
        editing.replace(transpose, [x])
        has_changed = True
    if has_changed:
        editing.clean_up(model)
        fold_affine(model)


def _frame(features: Value) -> Hashable | None:
    """The graph of a feature map, and its height and width. None if nothing tells those from other sizes."""
    shape = shape_of(features)
    if shape is None or None in shape[2:]:
        return None
    return features.graph, *shape[2:]


def _chain_into(transpose: Any) -> list[Any]:
    """The longest run of steps on single pixels that starts at a MatMul, and ends at the Transpose."""
    steps = []
    value = transpose.inputs[0]
    while convolutions.only_reader(value) and _is_step(value.producer()):
        steps.append(value.producer())
        value = _data_input(steps[-1])
    steps.reverse()
    products = [step for step in steps if step.op_type == "MatMul"]
    for product in products:
        if product.inputs[1].shape[0] <= products[-1].inputs[1].shape[1]:
            return steps[steps.index(product) :]
    return []


def _is_step(node: Any) -> bool:
    if node is None or node.op_type not in ("MatMul", "Add", "Mul", *_ACTIVATIONS):
        return False
    shape = shape_of(_data_input(node))
    if shape is None or len(shape) != 4:
        return False
    if node.op_type == "MatMul":
        return convolutions.is_own_weight(node.inputs[1]) and len(node.inputs[1].shape) == 2
    if node.op_type in ("Add", "Mul"):
        return _is_by_channel(_constant_input(node), shape[-1])
    return True


def _is_by_channel(operand: Any, channels: Any) -> bool:
    if not convolutions.is_fixed(operand) or len(operand.shape) > 4:
        return False
    return operand.const_value.size in (1, channels) and all(size == 1 for size in operand.shape[:-1])


def _data_input(node: Any) -> Any:
    return min(node.inputs, key=convolutions.is_fixed)


def _constant_input(node: Any) -> Any:
    return max(node.inputs, key=convolutions.is_fixed)


def _with_channels_first(anchor: ir.Node, x: Value) -> Value:
    earlier = made_by(x, "Transpose")
    if earlier and attribute_values(earlier).get("perm") == TO_CHANNELS_LAST:
        return earlier.inputs[0]
    return Builder(anchor).Transpose(x, perm=TO_CHANNELS_FIRST)


def _for_channels_first(node: Any, x: Value) -> Value:
    """Writes the step again, on an input that has its channels first."""
    op = Builder(node)
    if node.op_type == "MatMul":
        kernel = convolutions.weights_of(node).T[:, :, None, None]
        result = op.Conv(x, convolutions.in_place_of(node.inputs[1], kernel), kernel_shape=[1, 1])
    elif node.op_type in ("Add", "Mul"):
        operand = _constant_input(node)
        column: Any = constant_value(operand)
        result = op.call(node.op_type, x, convolutions.in_place_of(operand, column.reshape(-1, 1, 1)))
    else:
        activation = op.like_anchor(node.op_type, [x], attribute_values(node))
        activation.domain = node.domain  # Gelu is an operator of our own.
        node.prepend(activation)
        [result] = activation.outputs
    result.type = x.type
    shape = node.outputs[0].shape
    if shape is not None:
        result.shape = ir.Shape([shape[axis] for axis in TO_CHANNELS_FIRST])
    return result
