"""What the passes on convolutions ask about a layer, and how they write it again with other weights."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import Builder, Value, constant, shape_of
from torchferry.graph.operators import attribute_values, given_inputs

#: The permutations between `[batch, channels, height, width]` and `[batch, height, width, channels]`.
TO_CHANNELS_LAST = [0, 2, 3, 1]
TO_CHANNELS_FIRST = [0, 3, 1, 2]


def is_plain_conv(node: Any) -> bool:
    """Whether it is a Conv whose weights are float32 constants. No other node reads them, so they may be changed."""
    if node is None or node.op_type != "Conv" or node.domain:
        return False
    _, weight, *biases = given_inputs(node)
    return is_own_weight(weight) and all(is_fixed(bias) for bias in biases)


def is_own_weight(value: Any) -> bool:
    return is_fixed(value) and value.dtype == ir.DataType.FLOAT and len(value.uses()) == 1


def is_fixed(value: Value | None) -> bool:
    """An initializer that is also an input of the graph is only a default."""
    return value is not None and value.const_value is not None and not value.is_graph_input()


def is_pointwise(conv: Any) -> bool:
    """Whether each pixel of the result is one matrix times the same pixel of the input."""
    attrs = attribute_values(conv)
    steps = [*conv.inputs[1].shape[2:], *attrs.get("strides", []), attrs.get("group", 1)]
    return all(step == 1 for step in steps) and not any(attrs.get("pads", []))


def only_reader(value: Value) -> Any:
    """The node that reads a value, if nothing else needs it or its shape, and both are in one graph."""
    if len(value.uses()) != 1 or value.is_graph_output():
        return None
    [reader] = value.consumers()
    return reader if reader.graph is value.graph else None


def channels_of(value: Value) -> int | None:
    """The size of axis 1 of a tensor that has spatial axes, if it is fixed."""
    shape = shape_of(value)
    if shape is None or len(shape) < 3 or not isinstance(shape[1], int):
        return None
    return shape[1]


def with_channels(value: Value, like: Value, channels: int | None) -> Value:
    """Gives a new value the shape of `like`, but for axis 1. ONNX's inference loses the names of dynamic sizes."""
    value.type = like.type
    if like.shape is not None:
        value.shape = ir.Shape([like.shape[0], channels, *like.shape[2:]])
    return value


def is_one_pixel(value: Value) -> bool:
    shape = shape_of(value)
    return shape is not None and len(shape) > 2 and all(size == 1 for size in shape[2:])


def weights_of(layer: Any) -> np.ndarray:
    return layer.inputs[1].const_value.numpy()


def in_place_of(old: Any, array: np.ndarray) -> Value:
    """A constant that has the name of the weight that it replaces."""
    new = constant(array)
    new.name = old.name
    return new


def conv_like(conv: Any, x: Value, weights: np.ndarray, with_bias: bool = True) -> Value:
    """Writes a Conv with the attributes of this one in front of it."""
    biases = conv.inputs[2:] if with_bias else []
    return Builder(conv).Conv(x, in_place_of(conv.inputs[1], weights), *biases, **attribute_values(conv))
