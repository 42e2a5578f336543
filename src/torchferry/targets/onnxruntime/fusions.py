"""Replaces attention and rotary embeddings by ONNX Runtime's MultiHeadAttention and RotaryEmbedding.

In standard operators, each of these takes many nodes, with a pass over memory for each. The fused kernels are
faster, but expect another layout. A PyTorch model splits its projections into heads, and attends to those:

    flat    (batch, length, heads * width)
    heads   (batch, heads, length, width)       Transpose(Reshape(flat))

The kernels take and give flat tensors. So a fusion looks behind each operand for the flat tensor that it was split
from, and splits its own result into heads again for the nodes that read it. Where the model goes on to merge those
heads, `drop_round_trips` removes both steps:

    before:  q, k, v -> split heads -> Attention -> merge heads -> y
    fused:   q, k, v -> MultiHeadAttention -> split heads -> merge heads -> y
    after:   q, k, v -> MultiHeadAttention -> y

This module keeps these things true:

- A fused value has the shape and, up to rounding, the elements of the one that it replaces. So each fusion stands
  alone, and whatever is not recognized stays in standard operators.
- Only float32 tensors with a fixed number and width of heads are fused. The batch and the length may be dynamic.
- Masks are passed on as they are, so padding and sliding windows need no code of their own.
- A query that its mask lets see no key gives zeros, as in PyTorch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import onnx_ir as ir

from torchferry.graph import editing, tied_weights
from torchferry.graph.builder import NodeCache, Value, constant_value
from torchferry.optimize.patterns import nodes_of
from torchferry.targets.onnxruntime import attention, heads, rotary
from torchferry.targets.onnxruntime.heads import FusionBuilder


def fuse(model: ir.Model, in_float32: bool = False) -> None:
    """Rewrites a canonical graph in place. Rotary embeddings go first, so that attention finds their flat results.

    `in_float32` promises that the graph will not be quantized, so that it may hold the largest floats.
    """
    _fuse_each(model, "Add", rotary.fuse)
    _fuse_each(model, "Attention", functools.partial(attention.fuse, in_float32=in_float32))
    _fuse_each(model, "MatMul", attention.fuse_written_out)


def drop_round_trips(model: ir.Model) -> None:
    """Where a flat tensor is split into heads and merged again, its readers get that tensor itself."""
    for reshape in nodes_of(model, "Reshape"):
        split = heads.before_swap(reshape.inputs[0])
        if split is None or not heads.has_fixed_heads(split):
            continue
        flat = heads.flat_source(split)
        if flat is None:
            continue
        sizes = constant_value(reshape.inputs[1])
        if flat.shape == reshape.outputs[0].shape:
            editing.replace(reshape, [flat])
        elif sizes is not None and sizes.all():  # It copies no size of its input, as on the way to a matrix.
            reshape.replace_input_with(0, flat)
    editing.clean_up(model)


def with_tied_products(model: ir.Model) -> ir.Model:
    """Returns the graph with products that read a tied weight transposed. The given graph stays as it is.

    A Transpose node would be as fast to run, but folding it costs time and memory whenever the file is loaded.
    """
    if not tied_weights.transposed_operands(model.graph, "MatMul", 1):
        return model
    model = model.clone()
    for product, weight in tied_weights.transposed_operands(model.graph, "MatMul", 1):
        if weight.dtype == ir.DataType.FLOAT:
            inputs = [product.inputs[0], weight]
            editing.replace(product, FusionBuilder(product).fused("FusedMatMul", inputs, product.outputs, transB=1))
    editing.clean_up(model)
    return model


def _fuse_each(model: ir.Model, op_type: str, fusion: Callable[..., Value | None]) -> None:
    """Tries a fusion on each node of this type. It gets the node's inputs, and returns the new result or None."""
    cache: NodeCache = {}  # lets the layers share what they have in common, such as a mask
    for node in nodes_of(model, op_type):
        y = node.outputs[0]
        if y.dtype != ir.DataType.FLOAT or not heads.has_fixed_heads(y):
            continue
        result = fusion(FusionBuilder(node, cache), *node.inputs)
        if result is not None:
            editing.replace(node, [result])
