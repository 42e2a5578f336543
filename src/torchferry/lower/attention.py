"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from torchferry.graph.builder import Value, constant_value
from torchferry.lower.rules import LoweringBuilder, lowers


@lowers("Attention", since=23)
def native_attention(
    op: LoweringBuilder, q: Value, k: Value, v: Value, mask: Value | None = None, *, scale: float
) -> Value | None:
    """Runtimes differ on rows that a mask hides wholly, and the operator does not broadcast."""
    shapes = [list(x.shape or []) for x in (q, k, v)]
    if mask is not None or any(len(shape) != 4 or shape[:2] != shapes[0][:2] for shape in shapes):
        return None
    return op.native("Attention", q, k, v, scale=scale)


@lowers("Attention")
def attention(op: LoweringBuilder, q: Value, k: Value, v: Value, mask: Value | None = None, *, scale: float) -> Value:
    assert k.shape is not None
    rank = len(k.shape)
    moved: Any = k.producer()
    k, order = (
        (moved.inputs[0], moved.attributes.get_ints("perm"))
        if moved and moved.op_type == "Transpose"
        else (k, range(rank))
    )
    scores = op.MatMul(q, op.Transpose(k, perm=[*order[:-2], order[-1], order[-2]]))
    scores = scores if scale == 1 else op.Mul(scores, scale)
    if mask is None:
        return op.MatMul(op.Softmax(scores, axis=-1), v)
    if mask.dtype == ir.DataType.BOOL:
        mask = op.cast(op.Where(mask, 0.0, -math.inf), q.dtype)
    # A row that may see nothing is zero in PyTorch, where a plain softmax gives NaN.
    if (fixed := constant_value(mask)) is not None and (fixed > -math.inf).any(-1).all():
        return op.MatMul(op.Softmax(op.Add(scores, mask), axis=-1), v)
    blind = op.Equal(op.ReduceMax(mask, [-1]), -math.inf)
    return op.Where(blind, 0.0, op.MatMul(op.Softmax(op.Add(scores, mask), axis=-1), v))
