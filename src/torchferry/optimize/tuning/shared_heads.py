"""Lets attention broadcast the keys and values that several heads share, where the model repeats them.

    queries   (batch, groups * repeats, length, width)    become    (batch, groups, repeats, length, width)
    keys      repeat(batch, groups, length, width)        become    (batch, groups, 1, length, width)

In a step of a decoder, the repetition would copy the whole cache several times for each token.
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, NodeCache, Value, constant_value, may_be_empty, shape_of
from torchferry.graph.operators import OWN_DOMAIN
from torchferry.optimize.patterns import copy_with, made_by, nodes_of

_HEADS = 1


def broadcast_shared_heads(model: ir.Model) -> None:
    """Attention without a mask is left alone, as from opset 23 it is ONNX's own operator, which takes four axes."""
    cache: NodeCache = {}
    for node in nodes_of(model, "Attention"):
        if node.domain != OWN_DOMAIN or len(node.inputs) != 4 or node.inputs[3] is None:
            continue
        q, k, v, mask = node.inputs
        [y] = node.outputs
        keys = before_repeat(k)
        values = before_repeat(v)
        if keys is k or values is v:
            continue
        if not _has_fixed_heads(q) or not _has_fixed_heads(y) or not _is_same_for_all_heads(mask):
            continue
        if not keys.is_graph_input() and not made_by(keys, "Concat"):
            continue  # Without a cache there is little to save, and the runtime then needs more Transposes.
        if may_be_empty(q.shape[0]):
            continue  # The Reshapes could not infer the length.
        batch, heads, length, width = y.shape
        groups = keys.shape[_HEADS]
        if {x.shape[_HEADS] for x in (q, k, v)} != {heads} or values.shape[_HEADS] != groups:
            continue
        op = Builder(node, cache)
        inputs = [op.Reshape(q, [0, groups, heads // groups, -1, q.shape[-1]])]
        inputs += [op.Unsqueeze(x, [_HEADS + 1]) for x in (keys, values)]
        inputs.append(op.Unsqueeze(mask, [_HEADS]) if len(mask.shape) == 4 else mask)
        [grouped] = copy_with(node, inputs, [ir.Shape([batch, groups, heads // groups, length, width])])
        editing.replace(node, [op.Reshape(grouped, [0, heads, -1, width])])


def before_repeat(x: Value) -> Any:
    """Looks through `Reshape(Expand(Unsqueeze(source)))`, if that repeats each head of `source` in its place."""
    reshape = made_by(x, "Reshape")
    expand = reshape and made_by(reshape.inputs[0], "Expand")
    unsqueeze = expand and made_by(expand.inputs[0], "Unsqueeze")
    if not unsqueeze or not _has_fixed_heads(x):
        return x
    source = unsqueeze.inputs[0]
    new_axes = constant_value(unsqueeze.inputs[1])
    if not _has_fixed_heads(source) or new_axes is None or new_axes.tolist() != [_HEADS + 1]:
        return x
    batch, heads, length, width = reshape.outputs[0].shape
    groups = source.shape[_HEADS]
    if list(expand.outputs[0].shape or ()) != [batch, groups, heads / groups, length, width]:
        return x
    if list(expand.inputs[0].shape or ()) != [batch, groups, 1, length, width]:
        return x
    return source


def _has_fixed_heads(x: Value) -> bool:
    sizes = shape_of(x) or ()
    return len(sizes) == 4 and isinstance(sizes[_HEADS], int) and isinstance(sizes[-1], int)


def _is_same_for_all_heads(mask: Value) -> bool:
    sizes = shape_of(mask)
    return sizes is not None and [1, 1, 1, *sizes][-3] == 1
