"""Rules for scaled dot-product attention, which is one operator of our own in the canonical graph."""

from __future__ import annotations

import math

from onnx_ir import DataType

from torchferry.graph.builder import Value, constant_value, may_be_empty
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.registry import lowers


@lowers("Attention", since=23)
def native_attention(
    op: LoweringBuilder, query: Value, key: Value, value: Value, mask: Value | None = None, *, scale: float, **_: int
) -> Value | None:
    """Uses ONNX's Attention where there is no mask, and the batch and head sizes are equal.

    Runtimes disagree on rows that a mask hides entirely, and the operator does not broadcast.
    """
    if mask is not None:
        return None
    shapes = [list(x.shape or []) for x in (query, key, value)]
    batch_and_heads = shapes[0][:2]
    if any(len(shape) != 4 or shape[:2] != batch_and_heads for shape in shapes):
        return None
    if may_be_empty(batch_and_heads[0]):
        return None  # ONNX Runtime's kernel rejects an empty batch.
    return op.native("Attention", query, key, value, scale=scale)


@lowers("Attention")
def attention(
    op: LoweringBuilder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    *,
    scale: float,
    hidden_rows_are_nan: int = 0,
) -> Value:
    """For a row that the mask hides entirely, PyTorch gives zeros. Its fused layers give NaN, like a plain softmax."""
    scores = op.MatMul(query, _swap_last_axes(op, key))
    if scale != 1:
        scores = op.Mul(scores, scale)
    if mask is None:
        return op.MatMul(op.Softmax(scores, axis=-1), value)
    if mask.dtype == DataType.BOOL:
        mask = op.cast(op.Where(mask, 0.0, -math.inf), query.dtype)
    is_hidden = None if hidden_rows_are_nan else _hidden_rows(op, mask)
    result = op.MatMul(op.Softmax(op.Add(scores, mask), axis=-1), value)
    if is_hidden is None:
        return result
    return op.Where(is_hidden, 0.0, result)


def _hidden_rows(op: LoweringBuilder, mask: Value) -> Value | None:
    """Marks the rows of an additive mask that are all -inf. Returns None for a constant mask that has no such row."""
    known_mask = constant_value(mask)
    if known_mask is not None and (known_mask > -math.inf).any(-1).all():
        return None
    return op.Equal(op.ReduceMax(mask, [-1]), -math.inf)


def _swap_last_axes(op: LoweringBuilder, x: Value) -> Value:
    """Transposes the last two axes. If x comes from a Transpose, as keys usually do, the two are merged."""
    order = list(range(op.rank(x)))
    source: Value | None = x
    producer = x.producer()
    if producer is not None and producer.op_type == "Transpose":
        source = producer.inputs[0]
        order = list(producer.attributes.get_ints("perm") or reversed(order))
    return op.Transpose(source, perm=[*order[:-2], order[-1], order[-2]])
