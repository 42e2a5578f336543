"""ONNX for ONNX Runtime alone, with its own fused attention and rotary embedding."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.core.diagnostics import Diagnostics
from torchferry.graph import editing
from torchferry.graph.builder import Builder, Made, Value, constant_value
from torchferry.graph.operators import OWN_DOMAIN
from torchferry.optimize.patterns import made_by, nodes_of, number
from torchferry.targets.onnx.backend import OnnxBackend

_DOMAIN = "com.microsoft"
_SWAP = [0, 2, 1, 3]  # between (batch, length, heads, width) and (batch, heads, length, width)


class OnnxRuntimeBackend(OnnxBackend):
    def lower(self, model: ir.Model, imported: bool, diagnostics: Diagnostics) -> None:
        fusions: dict[str, Callable[..., Value | None]] = {"Add": _rotary, "Attention": _attention}
        for op_type, fuse in () if imported else fusions.items():
            made = Made()
            for node in nodes_of(model, op_type):
                y = node.outputs[0]
                fits = y.dtype == ir.DataType.FLOAT and y.shape is not None and len(y.shape) == 4
                fits = fits and all(isinstance(size, int) for size in y.shape[1::2])
                if fits and (result := fuse(Builder(node, made), *node.inputs)):
                    editing.replace(node, [result])
        _drop_round_trips(model)
        model.opset_imports[_DOMAIN] = 1
        super().lower(model, imported, diagnostics)
        if _DOMAIN in model.opset_imports:
            diagnostics.note(f"It holds operators of {_DOMAIN}, which only ONNX Runtime has.")
        elif imported:
            diagnostics.note("Only a PyTorch model gets ONNX Runtime's own operators, so this file has standard ones.")


def _fused(op: Builder, op_type: str, inputs: list[Any], like: Value, **attrs: Any) -> Value:
    op.anchor.prepend(node := op.like_anchor(op_type, inputs, attrs))
    node.domain, node.outputs[0].type, node.outputs[0].shape = _DOMAIN, like.type, like.shape
    return node.outputs[0]


def _before_heads(x: Any) -> Any:
    """The tensor of (batch, length, heads * width) that was split into these heads, if there is one."""
    moved = made_by(x, "Transpose")
    split: Any = moved and list(moved.attributes.get_ints("perm")) == _SWAP and made_by(moved.inputs[0], "Reshape")
    shape = split and split.inputs[0].shape
    return split.inputs[0] if shape and list(shape) == [x.shape[0], x.shape[2], x.shape[1] * x.shape[3]] else None


def _merged(op: Builder, x: Any) -> Any:
    batch, heads, length, width = x.shape
    if (flat := _before_heads(x)) is None:
        flat = op.Reshape(op.Transpose(x, perm=_SWAP), [0, 0, heads * width])
        flat.shape = ir.Shape([batch, length, heads * width])
    return flat


def _parted(op: Builder, flat: Value, like: Any) -> Any:
    x = op.Transpose(op.Reshape(flat, [0, 0, like.shape[1], like.shape[3]]), perm=_SWAP)
    x.shape = like.shape
    return x


def _drop_round_trips(model: ir.Model) -> None:
    for node in nodes_of(model, "Reshape"):
        moved = made_by(node.inputs[0], "Transpose")
        heads = moved and list(moved.attributes.get_ints("perm")) == _SWAP and moved.inputs[0]
        fits = heads and heads.shape and all(isinstance(size, int) for size in heads.shape[1::2])
        if fits and (flat := _before_heads(heads)) and flat.shape == node.outputs[0].shape:
            editing.replace(node, [flat])
    editing.clean_up(model)


def _attention(op: Builder, q: Any, k: Any, v: Any, mask: Any = None) -> Value | None:
    shapes = [list(x.shape or ()) for x in (q, k, v)]
    if op.anchor.domain != OWN_DOMAIN or shapes[1] != shapes[2] or any(len(each) != 4 for each in shapes):
        return None
    mask_shape = [1, 1, 1, 1, *(mask.shape if mask else ())][-4:]
    if shapes[0][:2] + shapes[0][3:] != shapes[1][:2] + shapes[1][3:] or mask_shape[1] != 1:
        return None
    bias = None
    if mask is not None:
        mask = op.Where(mask, 0.0, -math.inf) if mask.dtype == ir.DataType.BOOL else mask
        is_whole = len(mask.shape) == 4 and mask_shape[2:] == [shapes[0][2], shapes[1][2]]
        bias = mask if is_whole else op.Expand(mask, op.shape(1, 1, *(op.size(_merged(op, x), 1) for x in (q, k))))
    are_flat = _before_heads(k) is not None and _before_heads(v) is not None
    inputs: list[Any] = [_merged(op, q), *(_merged(op, x) if are_flat else x for x in (k, v)), None, None, bias]
    scale = op.anchor.attributes.get_float("scale")
    y = _fused(op, "MultiHeadAttention", inputs[: 6 if bias else 3], inputs[0], num_heads=shapes[0][1], scale=scale)
    if bias is not None:  # a row that may see nothing is zero in PyTorch
        y = op.Where(op.Equal(op.Squeeze(op.ReduceMax(bias, [3]), [1]), -math.inf), 0.0, y)
        y.shape = inputs[0].shape
    return _parted(op, y, q)


def _rotary(op: Builder, a: Value, b: Value) -> Value | None:
    """`x * cos + cat(-second half, first half) * sin`, where both halves turn by the same angles."""
    products = [made_by(each, "Mul") for each in (a, b)]
    for plain, turned in itertools.permutations(products) if all(products) else ():
        (x, cosine), (swapped, sine) = plain.inputs, turned.inputs
        joined = made_by(swapped, "Concat")
        negated = joined and len(joined.inputs) == 2 and made_by(joined.inputs[0], "Neg")
        if not negated or x.shape != op.anchor.outputs[0].shape or joined.attributes.get_int("axis") % 4 != 3:
            continue
        if _half(negated.inputs[0], x) == 1 and _half(joined.inputs[1], x) == 0:
            tables = [_table(op, each, x) for each in (cosine, sine)]
            if all(tables):
                flat, start = _before_heads(x), op.shape(0)
                y = _fused(op, "RotaryEmbedding", [flat or x, start, *tables], flat or x)
                return _parted(op, y, x) if flat else y
    return None


def _half(part: Any, x: Any) -> int | None:
    split = made_by(part, "Split")
    if not split or split.inputs[0] is not x or split.attributes.get_int("axis") != 3:
        return None
    return int(part.index()) if np.array_equal(constant_value(split.inputs[1]), [x.shape[3] / 2] * 2) else None  # type: ignore[arg-type]


def _table(op: Builder, waves: Any, x: Any) -> Value | None:
    """As (length, half the width)."""
    if waves.shape is None or [1, 1, *waves.shape][-4:] != [1, 1, *x.shape[2:]]:
        return None
    source = waves
    while node := made_by(source, "Unsqueeze", "Cos", "Sin", "Mul"):
        if node.op_type == "Mul" and number(node.inputs[1]) is None:
            return None
        source = node.inputs[0]
    twice = made_by(source, "Concat")
    if not twice or len(twice.inputs) != 2 or twice.inputs[0] is not twice.inputs[1] or source.shape[-1] != x.shape[3]:
        return None
    is_last = twice.attributes.get_int("axis") in (-1, len(source.shape) - 1)
    return op.Slice(op.Reshape(waves, [-1, x.shape[3]]), [0], [x.shape[3] // 2], [1]) if is_last else None
