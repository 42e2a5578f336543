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
- A query that its mask lets see no key gives zeros, as in PyTorch.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, NodeCache, Value, constant_value
from torchferry.graph.operators import OWN_DOMAIN
from torchferry.optimize.patterns import made_by, nodes_of, number

DOMAIN = "com.microsoft"

#: Transposes between (batch, length, heads, width) and (batch, heads, length, width).
_SWAP_HEADS_AND_LENGTH = [0, 2, 1, 3]
# The axes of a tensor that is split into heads.
_BATCH, _HEADS, _LENGTH, _WIDTH = range(4)


def fuse(model: ir.Model) -> None:
    """Rewrites a canonical graph in place. Rotary embeddings go first, so that attention finds their flat results."""
    _fuse_each(model, "Add", _fuse_rotary_embedding)
    _fuse_each(model, "Attention", _fuse_attention)


def drop_round_trips(model: ir.Model) -> None:
    """Where a flat tensor is split into heads and merged again, its readers get that tensor itself."""
    for reshape in nodes_of(model, "Reshape"):
        heads = _before_swap(reshape.inputs[0])
        if heads is None or not _has_fixed_heads(heads):
            continue
        flat = _flat_source(heads)
        if flat is not None and flat.shape == reshape.outputs[0].shape:
            editing.replace(reshape, [flat])
    editing.clean_up(model)


def _fuse_each(model: ir.Model, op_type: str, fusion: Callable[..., Value | None]) -> None:
    """Tries a fusion on each node of this type. It gets the node's inputs, and returns the new result or None."""
    cache: NodeCache = {}  # lets the layers share what they have in common, such as a mask
    for node in nodes_of(model, op_type):
        y = node.outputs[0]
        if y.dtype != ir.DataType.FLOAT or not _has_fixed_heads(y):
            continue
        result = fusion(Builder(node, cache), *node.inputs)
        if result is not None:
            editing.replace(node, [result])


def _insert_fused(op: Builder, op_type: str, inputs: Sequence[Value | None], like: Value, **attrs: Any) -> Value:
    """Inserts one of ONNX Runtime's operators. ONNX cannot infer its type and shape, so `like` gives them."""
    node = op.like_anchor(op_type, inputs, attrs)
    op.anchor.prepend(node)
    node.domain = DOMAIN
    node.outputs[0].type = like.type
    node.outputs[0].shape = like.shape
    return node.outputs[0]


# The two layouts


def _sizes(x: Value) -> list[Any]:
    """Returns each size as an int or a symbolic dimension. The list is empty if the rank is unknown."""
    return list(x.shape or ())


def _has_fixed_heads(x: Value) -> bool:
    sizes = _sizes(x)
    return len(sizes) == 4 and isinstance(sizes[_HEADS], int) and isinstance(sizes[_WIDTH], int)


def _flat_sizes(x: Value) -> list[Any]:
    batch, heads, length, width = _sizes(x)
    return [batch, length, heads * width]


def _before_swap(x: Value) -> Value | None:
    """If `x` comes from a Transpose that swaps heads and length, returns that node's input."""
    transpose = made_by(x, "Transpose")
    if transpose is None or list(transpose.attributes.get_ints("perm")) != _SWAP_HEADS_AND_LENGTH:
        return None
    return transpose.inputs[0]


def _flat_source(x: Value) -> Value | None:
    """Returns the flat tensor that was split into these heads, if there is one."""
    reshape = made_by(_before_swap(x), "Reshape")
    if reshape is None:
        return None
    source = reshape.inputs[0]
    if source.shape is None or _sizes(source) != _flat_sizes(x):
        return None
    return source


def _merge_heads(op: Builder, x: Value) -> Value:
    """Returns `x` as a flat tensor. That takes new nodes only if it was not split from one."""
    source = _flat_source(x)
    if source is not None:
        return source
    sizes = _flat_sizes(x)
    flat = op.Reshape(op.Transpose(x, perm=_SWAP_HEADS_AND_LENGTH), [0, 0, sizes[-1]])
    flat.shape = ir.Shape(sizes)
    return flat


def _split_heads(op: Builder, flat: Value, like: Value) -> Value:
    _, heads, _, width = _sizes(like)
    x = op.Transpose(op.Reshape(flat, [0, 0, heads, width]), perm=_SWAP_HEADS_AND_LENGTH)
    x.shape = like.shape
    return x


# Attention


def _fuse_attention(op: Builder, q: Value, k: Value, v: Value, mask: Value | None = None) -> Value | None:
    if op.anchor.domain != OWN_DOMAIN or not _fits_attention_kernel(q, k, v):
        return None
    bias = None
    if mask is not None:
        # The zeros for hidden rows, below, are for all heads at once.
        if mask.shape is None or _broadcast_sizes(mask)[_HEADS] != 1:
            return None
        bias = _attention_bias(op, mask, q, k)

    # The kernel also takes keys and values that are split into heads, but only both of them.
    are_flat = _flat_source(k) is not None and _flat_source(v) is not None
    flat_q = _merge_heads(op, q)
    inputs: list[Value | None] = [flat_q]
    if are_flat:
        inputs += [_merge_heads(op, k), _merge_heads(op, v)]
    else:
        inputs += [k, v]
    if bias is not None:
        inputs += [None, None, bias]  # the projections' bias and the padding mask come first

    scale = op.anchor.attributes.get_float("scale")
    y = _insert_fused(op, "MultiHeadAttention", inputs, like=flat_q, num_heads=_sizes(q)[_HEADS], scale=scale)
    if bias is not None:
        largest_in_row = op.Squeeze(op.ReduceMax(bias, [3]), [_HEADS])
        sees_nothing = op.Equal(largest_in_row, -math.inf)
        fill = math.nan if op.anchor.attributes.get_int("hidden_rows_are_nan") else 0.0
        y = op.Where(sees_nothing, fill, y)
        y.shape = flat_q.shape
    return _split_heads(op, y, like=q)


def _fits_attention_kernel(q: Value, k: Value, v: Value) -> bool:
    """Whether keys and values have one shape, from which that of the queries differs only in the length."""
    query_sizes = _sizes(q)
    key_sizes = _sizes(k)
    if len(query_sizes) != 4 or len(key_sizes) != 4 or key_sizes != _sizes(v):
        return False
    return all(query_sizes[axis] == key_sizes[axis] for axis in (_BATCH, _HEADS, _WIDTH))


def _broadcast_sizes(x: Value) -> list[Any]:
    """Returns the last four sizes, with ones in front where there are fewer."""
    assert x.shape is not None
    return [1, 1, 1, 1, *x.shape][-4:]


def _attention_bias(op: Builder, mask: Value, q: Value, k: Value) -> Value:
    """Returns the mask as floats to add to the scores. The kernel needs four axes, and both lengths in full."""
    has_both_lengths = _broadcast_sizes(mask)[2:] == [_sizes(q)[_LENGTH], _sizes(k)[_LENGTH]]
    if mask.dtype == ir.DataType.BOOL:
        mask = op.Where(mask, 0.0, -math.inf)
    if len(_sizes(mask)) == 4 and has_both_lengths:
        return mask
    # The lengths are read off the flat tensors, so that nothing keeps the split ones alive.
    query_length = op.size(_merge_heads(op, q), 1)
    key_length = op.size(_merge_heads(op, k), 1)
    return op.Expand(mask, op.shape(1, 1, query_length, key_length))


# Rotary embeddings


def _fuse_rotary_embedding(op: Builder, left: Value, right: Value) -> Value | None:
    """Matches `x * cos + rotate_half(x) * sin`, with the two terms in either order."""
    products = [made_by(left, "Mul"), made_by(right, "Mul")]
    if None in products:
        return None
    for cosine_term, sine_term in itertools.permutations(products):
        x, cosines = cosine_term.inputs
        rotated, sines = sine_term.inputs
        if x.shape != op.anchor.outputs[0].shape or not _is_rotate_half(rotated, x):
            continue
        cosine_table = _half_table(op, cosines, x)
        sine_table = _half_table(op, sines, x)
        if cosine_table is None or sine_table is None:
            continue

        # The kernel takes either layout. The tables have a row for each position of `x`, so the first position is 0.
        flat = _flat_source(x)
        operand = x if flat is None else flat
        y = _insert_fused(op, "RotaryEmbedding", [operand, op.shape(0), cosine_table, sine_table], like=operand)
        if flat is None:
            return y
        return _split_heads(op, y, like=x)
    return None


def _is_rotate_half(rotated: Value, x: Value) -> bool:
    """Whether `rotated` is `cat(-second half of x, first half of x)` along the width."""
    concat = made_by(rotated, "Concat")
    if concat is None or len(concat.inputs) != 2:
        return False
    negation = made_by(concat.inputs[0], "Neg")
    if negation is None or concat.attributes.get_int("axis") % 4 != _WIDTH:
        return False
    return _which_half(negation.inputs[0], x) == 1 and _which_half(concat.inputs[1], x) == 0


def _which_half(part: Value, x: Value) -> int | None:
    """Returns 0 or 1 if `part` is the first or the second half of `x` along the width."""
    split = made_by(part, "Split")
    if split is None or split.inputs[0] is not x or split.attributes.get_int("axis") != _WIDTH:
        return None
    lengths = constant_value(split.inputs[1])
    half = _sizes(x)[_WIDTH] / 2
    if lengths is None or not np.array_equal(lengths, [half, half]):
        return None
    return part.index()


def _half_table(op: Builder, table: Value, x: Value) -> Value | None:
    """Returns a table of cosines or sines as (length, width / 2), which is how the kernel takes it.

    Returns None unless the table is the same for all rows of the batch and all heads, and its two halves are equal.
    """
    _, _, length, width = _sizes(x)
    if table.shape is None or [1, 1, *table.shape][-4:] != [1, 1, length, width]:
        return None
    if not _has_equal_halves(table, width):
        return None
    return op.Slice(op.Reshape(table, [-1, width]), [0], [width // 2], [1])


def _has_equal_halves(table: Value, width: int) -> bool:
    """Whether the table comes from `cat(angles, angles)` on its last axis, by steps that treat all elements alike."""
    source = table
    while step := made_by(source, "Unsqueeze", "Cos", "Sin", "Mul"):
        if step.op_type == "Mul" and number(step.inputs[1]) is None:
            return False
        source = step.inputs[0]
    concat = made_by(source, "Concat")
    if concat is None or len(concat.inputs) != 2 or concat.inputs[0] is not concat.inputs[1]:
        return False
    sizes = _sizes(source)
    return sizes[-1:] == [width] and concat.attributes.get_int("axis") in (-1, len(sizes) - 1)
