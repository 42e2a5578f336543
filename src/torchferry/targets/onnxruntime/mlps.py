"""Runs the layers of an MLP as 1x1 convolutions, on an image that has one pixel for each token.

    Gemm(Gelu(Gemm(x, A, a)), B, b)    becomes    matrix(Conv(Gelu(Conv(image(x), A', a)), B', b))

On x86, ONNX Runtime convolves in a blocked layout, and is then 10 to 25% quicker than in a Gemm. The two Transposes
become its changes of layout, and the wide tensors between the layers need none. For a single layer those changes would
cost what is gained. Other runtimes and providers would lose by this, so a plain ONNX file does not get it.
"""

from __future__ import annotations

import functools
from typing import Any

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value
from torchferry.graph.operators import OWN_DOMAIN, given_inputs
from torchferry.optimize.convolutions import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, is_fixed
from torchferry.optimize.linear_layers import is_standard
from torchferry.optimize.patterns import copy_with, nodes_of
from torchferry.optimize.tuning.token_convolutions import pointwise

#: The channels in a block of the layout, with AVX-512. Any that are left over would be computed as a whole block.
_BLOCK = 16
#: On a few tokens, a layer with fewer weights than this gains less than the further nodes cost.
_FEWEST_WEIGHTS = 2**14
#: A gated MLP has the most nodes in front of its last layer: two layers, a Sigmoid and two Muls.
_MOST_HIDDEN_NODES = 5


def convolve_mlps(model: ir.Model) -> None:
    for last in nodes_of(model, "Gemm"):
        hidden = _is_layer(last) and _hidden_nodes(last)
        if not hidden:
            continue
        op = Builder(last)
        graph = last.graph
        pixels = op.Transpose(_on_images(op, last), perm=TO_CHANNELS_LAST)
        editing.replace(last, [op.Reshape(pixels, [-1, last.inputs[1].shape[1]])])
        graph.remove(hidden, safe=True)


def _is_layer(node: Any) -> bool:
    """Whether it is a Gemm as `tuning/matrices.py` writes them. The head of a classifier has transposed weights."""
    if not is_standard(node, "Gemm") or node.attributes or len(given_inputs(node)) != 3:
        return False
    _, weight, bias = node.inputs
    if not is_fixed(weight) or not is_fixed(bias) or weight.dtype != ir.DataType.FLOAT:
        return False
    rows, columns = weight.shape
    fills_blocks = rows % _BLOCK == 0 and columns % _BLOCK == 0
    return bias.shape == [columns] and fills_blocks and rows * columns >= _FEWEST_WEIGHTS


def _hidden_nodes(last: Any) -> list[Any] | None:
    """The first layers and the activations in front of a layer, if they read one matrix and serve nothing else."""
    nodes = [last.inputs[0].producer()]
    for node in nodes:
        if len(nodes) > _MOST_HIDDEN_NODES or not (_is_layer(node) or _keeps_layout(node)):
            return None
        if node.op_type != "Gemm":
            nodes += [x.producer() for x in dict.fromkeys(node.inputs) if x.producer() not in nodes]
    layers = [node for node in nodes if node.op_type == "Gemm"]
    if len({(layer.inputs[0], layer.inputs[1].shape[1]) for layer in layers}) != 1:
        return None
    for node in nodes:
        [y] = node.outputs
        if node.graph is not last.graph or y.is_graph_output() or not set(y.consumers()) <= {last, *nodes}:
            return None
    return nodes


def _keeps_layout(activation: Any) -> bool:
    """The runtime computes these on its blocks. The approximate Gelu is not among them."""
    if activation is not None and (activation.domain, activation.op_type) == (OWN_DOMAIN, "Gelu"):
        return bool(activation.attributes.get_string("approximate", "none") == "none")
    return is_standard(activation, "Relu", "HardSwish", "Sigmoid", "Mul")


def _on_images(op: Builder, last: Any) -> Any:
    """Writes the layers and the activations again, all in front of the last layer."""

    @functools.cache
    def image_of(value: Any) -> Any:
        node = value.producer()
        if node.op_type == "Gemm":
            x, weight, bias = node.inputs
            return pointwise(op, image_of(x) if node is last else _as_image(op, x, weight.shape[0]), weight, bias)
        inputs = [image_of(x) for x in node.inputs]
        [image] = copy_with(node, inputs, [inputs[0].shape])
        last.prepend(image.producer())
        return image

    return image_of(last.outputs[0])


def _as_image(op: Builder, x: Value, channels: int) -> Value:
    """A convolution takes an empty batch, but no empty image. So no tokens at all become no image of one pixel."""
    height = op.Max(op.Shape(x, end=1), 1)
    return op.Transpose(op.Reshape(x, op.shape(-1, height, 1, channels)), perm=TO_CHANNELS_FIRST)
