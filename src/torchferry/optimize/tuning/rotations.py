"""Rotates the neighbouring pairs of a rotary embedding by one product.

    stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)    becomes    x @ R,    where R has one 1 or -1 in each column

Slices with a step and a Concat of pairs copy one number at a time, which takes several times as long. In a product, a
NaN spreads over its row. So this is done only for queries and keys, whose rows go into a dot product anyway.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value, constant_value, shape_of
from torchferry.graph.operators import OWN_DOMAIN
from torchferry.optimize.patterns import are_same_sizes, made_by, nodes_of

#: The product's cost for each element grows with the width, and the copies' cost does not.
_WIDEST = 128


def rotate_pairs_by_product(model: ir.Model) -> None:
    for reshape in nodes_of(model, "Reshape"):
        [y] = reshape.outputs
        x = before_rotated_pairs(y)
        if x is None or x.dtype != ir.DataType.FLOAT or x.shape[-1] > _WIDEST or not _only_makes_scores(y):
            continue
        rotation = np.kron(np.eye(x.shape[-1] // 2), [[0, 1], [-1, 0]]).astype(np.float32)
        editing.replace(reshape, [Builder(reshape).MatMul(x, rotation)])


def before_rotated_pairs(y: Value) -> Any:
    """Returns `x` if `y` is `[-x[1], x[0], -x[3], x[2], ...]` along a last axis of fixed size."""
    shape = shape_of(y)
    reshape = made_by(y, "Reshape")
    concat = reshape and made_by(reshape.inputs[0], "Concat")
    if not concat or not shape or not isinstance(shape[-1], int) or len(concat.inputs) != 2:
        return None
    pair_axes = (-1, len(shape))
    unsqueezes = [made_by(part, "Unsqueeze") for part in concat.inputs]
    if concat.attributes.get_int("axis") not in pair_axes or None in unsqueezes:
        return None
    if not all(_numbers(node.inputs[1:]) in ([-1], [len(shape)]) for node in unsqueezes):
        return None
    negation = made_by(unsqueezes[0].inputs[0], "Neg")
    x = negation and _before_every_second(negation.inputs[0], start=1)
    if x is None or x is not _before_every_second(unsqueezes[1].inputs[0], start=0):
        return None
    return x if are_same_sizes(x.shape, reshape.outputs[0].shape) else None


def _before_every_second(part: Value, start: int) -> Any:
    """Returns `x` if the part is `x[..., start::2]`."""
    node = made_by(part, "Slice")
    numbers = node and _numbers(node.inputs[1:])
    if not numbers or len(numbers) != 4:
        return None
    x = node.inputs[0]
    shape = shape_of(x)
    if not shape or not isinstance(shape[-1], int) or numbers[2] not in (-1, len(shape) - 1):
        return None
    return x if numbers[0] == start and numbers[1] >= shape[-1] and numbers[3] == 2 else None


def _numbers(values: Any) -> list[int] | None:
    arrays = [constant_value(value) for value in values]
    numbers = [array.item() for array in arrays if array is not None and array.size == 1]
    return numbers if len(numbers) == len(arrays) else None


def _only_makes_scores(value: Value) -> bool:
    """Whether each row of the value ends up whole in a row of queries or keys, and nowhere else."""
    if value.is_graph_output():
        return False
    for reader, index in value.uses():
        if reader.op_type == "Attention" and reader.domain == OWN_DOMAIN and index < 2:
            continue
        if reader.op_type not in ("Add", "Mul", "Concat") or not _only_makes_scores(reader.outputs[0]):
            return False
    return True
