"""Replaces attention by ONNX Runtime's MultiHeadAttention, together with the cache and the repeated heads around it.

A step of a decoder appends its keys to the cache, and repeats each head of them for the queries that share it:

    present = Concat(past, keys)                   an output of the graph, and the same for the values
    y = Attention(queries, repeat(present), ...)

The kernel appends by itself, and gives `present` as a further output. It has no shared heads, but it lets the queries
have any length. So the heads of a group are stacked along the length, and no key is repeated:

    queries of (batch, groups * repeats, length, width)    are    (batch, groups, repeats * length, width)

GroupQueryAttention is not used. It rejects a batch that adds several tokens to a cache, which the model takes, and its
kernel for the CPU is slower.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value, may_be_empty
from torchferry.graph.operators import OWN_DOMAIN
from torchferry.optimize.patterns import is_private, made_by, number
from torchferry.optimize.tuning import hidden_rows
from torchferry.optimize.tuning.shared_heads import before_repeat
from torchferry.targets.onnxruntime.heads import (
    BATCH,
    HEADS,
    LENGTH,
    WIDTH,
    FusionBuilder,
    flat_source,
    has_fixed_heads,
    sizes_of,
)


class _Attention(NamedTuple):
    """Computes `softmax(scale * queries @ keys.T + mask) @ values`. Keys and values may have fewer heads."""

    queries: Value
    keys: Value
    values: Value
    #: Either floats to add, or whether a key is seen.
    mask: Value | None
    scale: float
    #: The result for a query that sees no key.
    hidden_row: float


class _Appended(NamedTuple):
    """Keys or values that are `Concat(past, new)`, and an output of the graph."""

    past: Value
    new: Value


def fuse(
    op: FusionBuilder, q: Value, k: Value, v: Value, mask: Value | None = None, *, in_float32: bool
) -> Value | None:
    """Replaces a node of our own Attention."""
    if op.anchor.domain != OWN_DOMAIN:
        return None
    scale = op.anchor.attributes.get_float("scale")
    assert scale is not None
    hidden_row = math.nan if op.anchor.attributes.get_int("hidden_rows_are_nan") else 0.0
    attention = _Attention(q, before_repeat(k), before_repeat(v), mask, scale, hidden_row)
    is_finite = in_float32 and hidden_row == 0 and mask is not None and hidden_rows.is_computed_condition(mask)
    return _fused(op, attention, is_finite)


def fuse_written_out(op: FusionBuilder, weights: Value, v: Value) -> Value | None:
    """Replaces the second product of `softmax(q @ k.T * scale + mask) @ v`, where `v` comes from a cache."""
    softmax = made_by(weights, "Softmax")
    values = before_repeat(v)
    if softmax is None or softmax.attributes.get_int("axis", -1) not in (-1, 3) or not _is_cached(op, values):
        return None
    scores = softmax.inputs[0]
    mask = None
    if masking := made_by(scores, "Add"):
        scores, mask = masking.inputs
    scale = 1.0
    if scaling := made_by(scores, "Mul", "Div"):
        factor = number(scaling.inputs[1])
        if not factor:
            return None
        scale = factor if scaling.op_type == "Mul" else 1 / factor
        scores = scaling.inputs[0]
    product = made_by(scores, "MatMul")
    if product is None or not is_private(weights):
        return None
    q, transposed_keys = product.inputs
    transpose = made_by(transposed_keys, "Transpose")
    if transpose is None or list(transpose.attributes.get_ints("perm")) != [BATCH, HEADS, WIDTH, LENGTH]:
        return None
    return _fused(op, _Attention(q, before_repeat(transpose.inputs[0]), values, mask, scale, math.nan))


def _fused(op: FusionBuilder, attention: _Attention, has_finite_bias: bool = False) -> Value | None:
    """With `has_finite_bias`, the mask is applied as in `tuning/hidden_rows.py`."""
    q, k, v, mask, scale, hidden_row = attention
    if not _fits_kernel(op, attention):
        return None
    groups = sizes_of(k)[HEADS]
    appended_keys = _appended(op, k)
    appended_values = _appended(op, v)
    past = []
    present = []
    if appended_keys and appended_values and appended_keys.new.shape == appended_values.new.shape:
        operands = [op.merge_heads(appended_keys.new), op.merge_heads(appended_values.new)]
        past = [appended_keys.past, appended_values.past]
        present = [k, v]
        key_length = op.Add(op.length(appended_keys.past), op.length(appended_keys.new))
    else:
        # The kernel also takes keys and values that are split into heads, but only both of them.
        are_flat = flat_source(k) is not None and flat_source(v) is not None
        operands = [op.merge_heads(k), op.merge_heads(v)] if are_flat else [k, v]
        key_length = op.length(k)

    bias = None
    stacked_bias = None
    if mask is not None:
        bias = _bias(op, mask, q, k, key_length, has_finite_bias)
        stacked_bias = _stack_bias(op, bias, _broadcast_sizes(mask)[HEADS], q, groups)
    stacked = _stack_queries(op, q, groups)
    # The two inputs that are left out are the projections' bias and the padding mask.
    inputs = [stacked, *operands, None, None, stacked_bias, *past]
    y, *results = op.fused("MultiHeadAttention", inputs, like=[stacked, *present], num_heads=groups, scale=scale)
    for old, new in zip(present, results):
        _take_over_output(old, new)
    y = _unstack_result(op, y, q, groups)
    if mask is None:
        return op.split_heads(y, like=q)

    is_for_each_head = _broadcast_sizes(mask)[HEADS] != 1
    if is_for_each_head:
        y = op.split_heads(y, like=q)
    if has_finite_bias:
        _, sees_any = hidden_rows.finite_bias(op, mask)
        filled = op.Mul(y, _for_rows(op, sees_any, is_for_each_head))
    else:
        sees_nothing = op.Equal(op.ReduceMax(bias, [3]), -math.inf)
        filled = op.Where(sees_nothing if is_for_each_head else op.Squeeze(sees_nothing, [HEADS]), hidden_row, y)
    filled.shape = y.shape
    return filled if is_for_each_head else op.split_heads(filled, like=q)


def _for_rows(op: Builder, column: Value, is_for_each_head: bool) -> Value:
    """A value for each row of the mask, in the layout of the result. On fewer than four axes it fits either."""
    if is_for_each_head or len(sizes_of(column)) < 4:
        return column
    return op.Squeeze(column, [HEADS])


def _fits_kernel(op: FusionBuilder, attention: _Attention) -> bool:
    """Whether keys and values have one shape, which is that of the queries but for the length and shared heads."""
    q, k, v, mask, *_ = attention
    if not has_fixed_heads(q) or not has_fixed_heads(k) or sizes_of(k) != sizes_of(v) or not attention.scale:
        return False  # To the kernel, a scale of 0 means the default.
    query_sizes = sizes_of(q)
    key_sizes = sizes_of(k)
    if query_sizes != sizes_of(op.anchor.outputs[0]) or query_sizes[HEADS] % key_sizes[HEADS]:
        return False
    if any(query_sizes[axis] != key_sizes[axis] for axis in (BATCH, WIDTH)):
        return False
    if query_sizes[HEADS] != key_sizes[HEADS] and may_be_empty(query_sizes[BATCH]):
        return False  # The Reshapes that stack the queries could not infer the length.
    if mask is None:
        return True
    if mask.shape is None:
        return False
    # A mask for each head costs a further pass over the result, which is short only in a step of a decoder.
    mask_heads = _broadcast_sizes(mask)[HEADS]
    return mask_heads == 1 or (mask_heads == query_sizes[HEADS] and _is_cached(op, v))


# The cache


def _appended(op: FusionBuilder, x: Value) -> _Appended | None:
    concat = made_by(x, "Concat")
    if concat is None or len(concat.inputs) != 2 or concat.attributes.get_int("axis") not in (LENGTH, LENGTH - 4):
        return None
    if not x.is_graph_output() or concat.graph is not op.anchor.graph:
        return None
    if not all(has_fixed_heads(part) for part in concat.inputs):
        return None
    return _Appended(*concat.inputs)


def _is_cached(op: FusionBuilder, x: Value) -> bool:
    """Whether keys or values come from a cache, which this step may append to."""
    return x.is_graph_input() or _appended(op, x) is not None


def _take_over_output(old: Value, new: Value) -> None:
    """Makes the kernel's `present` the output. The old Concat stays only for as long as some node reads its elements.

    The mask is often computed from the length of the Concat, and so has to get that from the two parts instead.
    """
    concat = old.producer()
    assert concat is not None and concat.graph is not None
    outputs = concat.graph.outputs
    if old not in outputs:  # The keys are the values too.
        return
    outputs[outputs.index(old)] = new
    new.name = old.name
    old.name = None
    for reader in old.consumers():
        axes = [reader.attributes.get_int(name) for name in ("start", "end")] if reader.op_type == "Shape" else []
        if axes == [LENGTH, LENGTH + 1]:
            op = FusionBuilder(reader)
            editing.replace(reader, [op.Add(*(op.length(part) for part in concat.inputs if part))])


# Shared heads


def _stack_queries(op: FusionBuilder, q: Value, groups: int) -> Value:
    """Returns flat queries of (batch, repeats * length, groups * width)."""
    flat = op.merge_heads(q)
    _, heads, _, width = sizes_of(q)
    if groups == heads:
        return flat
    grouped = op.Reshape(flat, [0, 0, groups, heads // groups, width])
    return op.Reshape(op.Transpose(grouped, perm=[0, 3, 1, 2, 4]), [0, -1, groups * width])


def _unstack_result(op: FusionBuilder, y: Value, q: Value, groups: int) -> Value:
    """The inverse of `_stack_queries`."""
    batch, heads, length, width = sizes_of(q)
    if groups == heads:
        return y
    stacked = op.Reshape(y, [0, heads // groups, -1, groups, width])
    flat = op.Reshape(op.Transpose(stacked, perm=[0, 2, 3, 1, 4]), [0, 0, heads * width])
    flat.shape = ir.Shape([batch, length, heads * width])
    return flat


def _stack_bias(op: Builder, bias: Value, bias_heads: int, q: Value, groups: int) -> Value:
    """Returns a row of the bias for each of the stacked queries."""
    heads = sizes_of(q)[HEADS]
    if groups == heads:
        return bias
    if bias_heads == 1:
        return op.Tile(bias, [1, 1, heads // groups, 1])
    return op.Reshape(bias, [0, groups, -1, 0])


# The mask


def _broadcast_sizes(x: Value) -> list[Any]:
    """Returns the last four sizes, with ones in front where there are fewer."""
    return [1, 1, 1, 1, *sizes_of(x)][-4:]


def _bias(op: FusionBuilder, mask: Value, q: Value, k: Value, key_length: Value, is_finite: bool) -> Value:
    """Returns the mask as floats to add to the scores. The kernel needs four axes, and both lengths in full."""
    is_complete = sizes_of(mask)[LENGTH:] == [sizes_of(q)[LENGTH], sizes_of(k)[LENGTH]]
    if is_finite:
        mask, _ = hidden_rows.finite_bias(op, mask)
    elif mask.dtype == ir.DataType.BOOL:
        mask = op.Where(mask, 0.0, -math.inf)
    if is_complete:
        return mask
    return op.Expand(mask, op.shape(1, 1, op.length(q), key_length))
