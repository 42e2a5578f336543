"""Runs the two layers of an MLP as 1x1 convolutions, on an image that has one pixel for each token.

    Gemm(Gelu(Gemm(x, A, a)), B, b)    becomes    matrix(Conv(Gelu(Conv(image(x), A', a)), B', b))

On x86, ONNX Runtime convolves in a blocked layout, and is then 10 to 25% quicker than in a Gemm. The two Transposes
become its changes of layout, and the wide tensor between the layers needs none. For a single layer those changes would
cost what is gained. Other runtimes and providers would lose by this, so a plain ONNX file does not get it.
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value
from torchferry.graph.operators import given_inputs
from torchferry.optimize.convolutions import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, is_fixed, only_reader
from torchferry.optimize.linear_layers import is_standard
from torchferry.optimize.patterns import copy_with, nodes_of
from torchferry.optimize.tuning.token_convolutions import keeps_blocks, pointwise

#: The channels in a block of the layout, with AVX-512. Any that are left over would be computed as a whole block.
_BLOCK = 16
#: On a few tokens, a layer with fewer weights than this gains less than the further nodes cost.
_FEWEST_WEIGHTS = 2**14


def convolve_mlps(model: ir.Model) -> None:
    for first in nodes_of(model, "Gemm"):
        if first.graph is None or not _is_layer(first):
            continue
        activation = only_reader(first.outputs[0])
        if not keeps_blocks(activation):
            continue
        second = only_reader(activation.outputs[0])
        if not _is_layer(second):
            continue
        op = Builder(first)
        hidden = pointwise(op, _as_image(op, first), *first.inputs[1:])
        [hidden] = copy_with(activation, [hidden], [hidden.shape])
        op = Builder(second)
        pixels = op.Transpose(pointwise(op, hidden, *second.inputs[1:]), perm=TO_CHANNELS_LAST)
        editing.replace(second, [op.Reshape(pixels, [-1, second.inputs[1].shape[1]])])
        first.graph.remove([activation, first], safe=True)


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


def _as_image(op: Builder, layer: Any) -> Value:
    """A convolution takes an empty batch, but no empty image. So no tokens at all become no image of one pixel."""
    x, weight, _ = layer.inputs
    height = op.Max(op.Shape(x, end=1), 1)
    return op.Transpose(op.Reshape(x, op.shape(-1, height, 1, weight.shape[0])), perm=TO_CHANNELS_FIRST)
