"""Replaces a rotary embedding by ONNX Runtime's RotaryEmbedding."""

from __future__ import annotations

import itertools

import numpy as np

from torchferry.graph.builder import Value, constant_value
from torchferry.optimize.patterns import made_by, number
from torchferry.optimize.tuning.rotations import before_rotated_pairs
from torchferry.targets.onnxruntime.heads import LENGTH, WIDTH, FusionBuilder, before_swap, sizes_of

#: What may lie between the angles and a table. Each treats all elements alike.
_STEPS = ("Unsqueeze", "Cos", "Sin", "Mul")


def fuse(op: FusionBuilder, left: Value, right: Value) -> Value | None:
    """Matches `x * cos + rotate_half(x) * sin`, with the two terms in either order, or the same on pairs."""
    products = [made_by(left, "Mul"), made_by(right, "Mul")]
    if None in products:
        return None
    for cosine_term, sine_term in itertools.permutations(products):
        x, cosines = cosine_term.inputs
        rotated, sines = sine_term.inputs
        if x.shape != op.anchor.outputs[0].shape or cosines.shape != sines.shape:
            continue
        tables = (cosines, sines)
        if _is_rotate_half(rotated, x) and all(_fits_kernel(table, x) for table in tables):
            return _rotated(op, x, [_first_half(op, table) for table in tables], _rows(op, x, cosines))
        if before_rotated_pairs(rotated) is x and all(_is_stored_in_pairs(table, x) for table in tables):
            halves = [op.Slice(table, [0], [sizes_of(x)[WIDTH]], [1], [2]) for table in tables]
            return _rotated(op, x, halves, op.shape(0), interleaved=1)
    return None


def _rotated(op: FusionBuilder, x: Value, tables: list[Value], rows: Value, **attrs: int) -> Value:
    """The kernel takes either layout of `x`."""
    operand = x if before_swap(x) is None else op.merge_heads(x)
    [y] = op.fused("RotaryEmbedding", [operand, rows, *tables], like=[operand], **attrs)
    if operand is x:
        return y
    return op.split_heads(y, like=x)


def _rows(op: FusionBuilder, x: Value, table: Value) -> Value:
    """The kernel looks each token's position up in tables. The model has done so, and left a row for each token."""
    if [1, 1, *sizes_of(table)][-4] == 1:
        return op.shape(0)  # The whole batch reads the tables from this row on.
    count = op.Gather(op.Shape(_first_half(op, table)), 0)
    return op.Reshape(op.Range(0, count, 1), op.shape(-1, op.length(x)))


def _first_half(op: FusionBuilder, table: Value) -> Value:
    """Computes a table that `_has_equal_halves` from its angles alone, as a matrix with a row for each token."""
    step = made_by(table, "Concat", *_STEPS)
    if step.op_type == "Concat":
        return op.Reshape(step.inputs[0], [-1, sizes_of(table)[-1] // 2])
    half = _first_half(op, step.inputs[0])
    if step.op_type == "Unsqueeze":
        return half
    return op.call(step.op_type, half, *map(number, step.inputs[1:]))


def _is_stored_in_pairs(table: Value, x: Value) -> bool:
    """Whether a table is a constant with a row for each position, in which both numbers of each pair are equal."""
    array = constant_value(table)
    if array is None or list(array.shape) != sizes_of(x)[LENGTH:]:
        return False
    return np.array_equal(array[:, ::2], array[:, 1::2])


def _is_rotate_half(rotated: Value, x: Value) -> bool:
    """Whether `rotated` is `cat(-second half of x, first half of x)` along the width."""
    concat = made_by(rotated, "Concat")
    if concat is None or len(concat.inputs) != 2:
        return False
    negation = made_by(concat.inputs[0], "Neg")
    if negation is None or concat.attributes.get_int("axis") % 4 != WIDTH:
        return False
    return _which_half(negation.inputs[0], x) == 1 and _which_half(concat.inputs[1], x) == 0


def _which_half(part: Value, x: Value) -> int | None:
    """Returns 0 or 1 if `part` is the first or the second half of `x` along the width."""
    split = made_by(part, "Split")
    if split is None or split.inputs[0] is not x or split.attributes.get_int("axis") != WIDTH:
        return None
    lengths = constant_value(split.inputs[1])
    half = sizes_of(x)[WIDTH] / 2
    if lengths is None or not np.array_equal(lengths, [half, half]):
        return None
    return part.index()


def _fits_kernel(table: Value, x: Value) -> bool:
    """Whether a table of cosines or sines is the same for all heads, and its two halves are equal."""
    batch, _, length, width = sizes_of(x)
    if [1, 1, *sizes_of(table)][-4:] not in ([1, 1, length, width], [batch, 1, length, width]):
        return False
    return _has_equal_halves(table, width)


def _has_equal_halves(table: Value, width: int) -> bool:
    """Whether the table comes from `cat(angles, angles)` on its last axis, by steps that treat all elements alike."""
    source = table
    while step := made_by(source, *_STEPS):
        if step.op_type == "Mul" and number(step.inputs[1]) is None:
            return False
        source = step.inputs[0]
    concat = made_by(source, "Concat")
    if concat is None or len(concat.inputs) != 2 or concat.inputs[0] is not concat.inputs[1]:
        return False
    sizes = sizes_of(source)
    return sizes[-1:] == [width] and concat.attributes.get_int("axis") in (-1, len(sizes) - 1)
