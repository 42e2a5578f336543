"""Rewrites ONNX convolutions that are about to become int8. In float, each rewrite computes what the graph did before.

**Equalizing** makes the error smaller. An activation has one scale, so where one channel reaches 50 and another 2, the
second is left with 10 of the 256 levels. A Relu commutes with a positive factor. So the convolution before it can make
that channel 4 times as large, if those after it divide their weights by 4. The factor is the square root of the ratio
of the ranges, which shares the loss between the activation and those weights.

**Space to depth** makes the first layer quicker. ONNX Runtime's quick kernels read four channels at a time, and an
image has three. A 7x7 convolution of stride 2 on 3 channels is a 4x4 one of stride 1 on the 12 channels of 2x2 blocks.
"""

from __future__ import annotations

from collections.abc import Collection, MutableMapping

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import Builder, Value, constant, constant_value
from torchferry.quantize.quantizer import input_of, layer_key
from torchferry.quantize.tensor_statistics import TensorStatistics

#: A channel that calibration hardly saw may be larger on other inputs, so it grows by no more than this.
_LARGEST_FACTOR = 4
_KERNEL_CHANNELS = 4
_BLOCK = 2


def along_input_channels(node: ir.Node, vector: np.ndarray) -> np.ndarray:
    """Arranges one number for each input channel of a convolution so that they broadcast against its weight."""
    weights = _weights(node)
    groups = node.attributes.get_int("group", 1)
    rows = vector.reshape(groups, -1).repeat(len(weights) // groups, axis=0)
    return np.expand_dims(rows, tuple(range(2, weights.ndim)))


def replace_constant(node: ir.Node, index: int, array: np.ndarray) -> None:
    """Gives this node alone other values for one of its weights, under the same name."""
    new = constant(array.astype(np.float32))
    new.name = input_of(node, index).name
    node.replace_input_with(index, new)


def equalize(graph: ir.Graph, chosen: Collection[str], ranges: MutableMapping[str, TensorStatistics]) -> None:
    """Rescales the channels in each `Conv -> Relu -> perhaps MaxPool -> Conv` whose convolutions are all chosen."""

    def is_chosen_convolution(node: ir.Node) -> bool:
        return node.op_type == "Conv" and node.graph is graph and layer_key(node) in chosen

    for node in filter(is_chosen_convolution, graph):
        activated = _sole_result(node.outputs[0], "Relu")
        if activated is None:
            continue
        last = _sole_result(activated, "MaxPool") or activated
        if last.is_graph_output() or not all(map(is_chosen_convolution, last.consumers())):
            continue
        names = {str(activated.name), str(last.name)}
        if any(name not in ranges or ranges[name].channel_highs is None for name in names):
            continue
        highs = ranges[str(activated.name)].channel_highs
        if highs is None or not highs.any():
            continue
        factors = np.sqrt(highs.max() / np.maximum(highs, highs.max() / _LARGEST_FACTOR**2))

        for index, parameter in enumerate(node.inputs[1:], 1):
            array = constant_value(parameter)
            if array is not None:
                replace_constant(node, index, array * np.expand_dims(factors, tuple(range(1, array.ndim))))
        for reader in last.consumers():
            replace_constant(reader, 1, _weights(reader) / along_input_channels(reader, factors))
        ranges.update({name: ranges[name].scaled(factors) for name in names})


def _sole_result(value: Value, op_type: str) -> Value | None:
    """Returns the one result of the node that alone reads the value, if it is of this type."""
    readers = value.consumers()
    if value.is_graph_output() or len(readers) != 1 or readers[0].op_type != op_type:
        return None
    if readers[0].graph is not value.graph or len(readers[0].outputs) != 1:
        return None
    return readers[0].outputs[0]


def move_stride_into_depth(node: ir.Node, ranges: MutableMapping[str, TensorStatistics]) -> None:
    """Rewrites a 2-D convolution of stride 2 on few channels, if its input has fixed and even sides."""
    x = input_of(node, 0)
    weights = _weights(node)
    statistics = ranges.get(str(x.name))
    if statistics is None or x.shape is None or not _is_plain_with_stride_of_block(node):
        return
    batch, _, *sides = x.shape
    fixed_sides = [side for side in sides if isinstance(side, int) and side % _BLOCK == 0]
    if weights.shape[1] >= _KERNEL_CHANNELS or len(fixed_sides) != 2 or min(weights.shape[2:]) < _BLOCK:
        return

    # Zeros before and after the kernel align it with the blocks.
    size = np.array(fixed_sides)
    kernel = np.array(weights.shape[2:])
    before, after = np.reshape(node.attributes.get_ints("pads", [0, 0, 0, 0]), (2, 2))
    zeros_before = before % _BLOCK
    zeros_after = (kernel + zeros_before) % _BLOCK
    new_kernel = (zeros_before + kernel + zeros_after) // _BLOCK
    new_before = (before + zeros_before) // _BLOCK
    result_size = (before + size + after - kernel) // _BLOCK + 1
    new_after = result_size - 1 + new_kernel - size // _BLOCK - new_before
    if (new_after < 0).any():
        return

    padded = np.pad(weights, [(0, 0), (0, 0), *zip(zeros_before, zeros_after)])
    blocks = padded.reshape(*weights.shape[:2], new_kernel[0], _BLOCK, new_kernel[1], _BLOCK)
    # SpaceToDepth orders its channels by the row in the block, then the column, then the channel.
    replace_constant(node, 1, blocks.transpose(0, 3, 5, 1, 2, 4).reshape(len(weights), -1, *new_kernel))
    attributes = {"kernel_shape": new_kernel, "pads": [*new_before, *new_after], "strides": [1, 1]}
    for name, numbers in attributes.items():
        node.attributes[name] = ir.AttrInt64s(name, [int(number) for number in numbers])

    rearranging = Builder(node).like_anchor("SpaceToDepth", [x], {"blocksize": _BLOCK})
    [deep] = rearranging.outputs
    deep.name = f"{layer_key(node)}_input_in_blocks"
    deep.type = x.type
    deep.shape = ir.Shape([batch, weights.shape[1] * _BLOCK**2, *(size // _BLOCK).tolist()])
    node.prepend(rearranging)
    node.replace_input_with(0, deep)
    means = None if statistics.channel_means is None else np.tile(statistics.channel_means, _BLOCK**2)
    ranges[deep.name] = TensorStatistics(statistics.low, statistics.high, channel_means=means)


def _is_plain_with_stride_of_block(node: ir.Node) -> bool:
    attributes = node.attributes
    return (
        list(attributes.get_ints("strides", [])) == [_BLOCK, _BLOCK]
        and set(attributes.get_ints("dilations", [1])) == {1}
        and attributes.get_int("group", 1) == 1
        and attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
    )


def _weights(node: ir.Node) -> np.ndarray:
    weights = constant_value(node.inputs[1])
    assert weights is not None
    return weights
