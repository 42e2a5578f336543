"""Writes Einsum, and products with vectors, as matrix products.

The operands of an Einsum are contracted two at a time, from left to right. Each letter of such a pair has one role:

    batch      in both operands, and needed later        "bhqd,bhkd->bhqk":  batch = bh
    inner      in both, and not needed later                                 inner = d
    rows       only in the left one                                          rows = q
    columns    only in the right one                                         columns = k

The operands are transposed and reshaped to [*batch, rows, inner] and [*batch, inner, columns], and multiplied. Before
that, a letter that repeats within an operand is reduced to its diagonal, and one that nothing else needs is summed out.

Every intermediate tensor travels with its subscripts, which have one letter for each of its axes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torchferry.graph.builder import Value
from torchferry.graph.operators import einsum_subscripts
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.registry import decomposes


class _Operand(NamedTuple):
    """A tensor, with the equation's letter for each of its axes."""

    tensor: Value
    subscripts: str


@decomposes("Einsum", before=12)
def einsum(op: LoweringBuilder, *inputs: Value, equation: str) -> Value:
    input_subscripts, output_subscripts = einsum_subscripts(equation, [op.rank(x) for x in inputs])
    result, *others = [_take_diagonals(op, x, subscripts) for x, subscripts in zip(inputs, input_subscripts)]
    for index, operand in enumerate(others):
        needed_later = output_subscripts + "".join(later.subscripts for later in others[index + 1 :])
        result = _contract(op, result, operand, needed_later)
    result = _sum_out(op, result, keep=output_subscripts)
    return _permute(op, result, output_subscripts)


def _take_diagonals(op: LoweringBuilder, x: Value, subscripts: str) -> _Operand:
    """Removes repeated letters, as in "ii", by zeroing what is off the diagonal and summing over the repeat."""
    rank = len(subscripts)
    for first, letter in enumerate(subscripts):
        last = subscripts.rfind(letter)
        if last == first:
            continue
        indices = op.arange(op.size(x, first))
        on_diagonal = op.Equal(op.along_axis(indices, first, rank), op.along_axis(indices, last, rank))
        diagonal = op.ReduceSum(op.Where(on_diagonal, x, 0), [last], keepdims=0)
        return _take_diagonals(op, diagonal, subscripts[:last] + subscripts[last + 1 :])
    return _Operand(x, subscripts)


def _sum_out(op: LoweringBuilder, operand: _Operand, keep: str) -> _Operand:
    """Sums over the axes whose letters are not in `keep`."""
    axes = [axis for axis, letter in enumerate(operand.subscripts) if letter not in keep]
    if not axes:
        return operand
    return _Operand(op.ReduceSum(operand.tensor, axes, keepdims=0), _letters_in(operand.subscripts, keep))


def _permute(op: LoweringBuilder, operand: _Operand, order: str) -> Value:
    if operand.subscripts == order:
        return operand.tensor
    return op.Transpose(operand.tensor, perm=[operand.subscripts.index(letter) for letter in order])


def _contract(op: LoweringBuilder, left: _Operand, right: _Operand, needed_later: str) -> _Operand:
    """Multiplies two operands with one MatMul, summing over every letter that is not needed later."""
    left = _sum_out(op, left, keep=needed_later + right.subscripts)
    right = _sum_out(op, right, keep=needed_later + left.subscripts)
    shared = _letters_in(left.subscripts, right.subscripts)
    batch = _letters_in(shared, needed_later)
    inner = _letters_not_in(shared, needed_later)
    rows = _letters_not_in(left.subscripts, shared)
    columns = _letters_not_in(right.subscripts, shared)

    left_matrices = _as_matrices(op, left, batch, rows, inner)
    right_matrices = _as_matrices(op, right, batch, inner, columns)
    product = op.MatMul(left_matrices, right_matrices)
    if len(rows) != 1 or len(columns) != 1:
        product = _reshape_after_batch(op, product, batch, _sizes(op, left, rows) + _sizes(op, right, columns))
    return _Operand(product, batch + rows + columns)


def _as_matrices(op: LoweringBuilder, operand: _Operand, batch: str, rows: str, columns: str) -> Value:
    """Brings an operand to [*batch, rows, columns], where the letters of `rows`, and of `columns`, become one axis."""
    x = _permute(op, operand, batch + rows + columns)
    height = op.product(_sizes(op, operand, rows))
    width = op.product(_sizes(op, operand, columns))
    if len(rows) == 1 and len(columns) == 1:
        return x
    return _reshape_after_batch(op, x, batch, [height, width])


def _reshape_after_batch(op: LoweringBuilder, x: Value, batch: str, sizes: Sequence[Value]) -> Value:
    unchanged = [0] * len(batch)  # A zero tells Reshape to keep the size of that axis.
    return op.Reshape(x, op.shape(*unchanged, *sizes))


def _sizes(op: LoweringBuilder, operand: _Operand, letters: str) -> list[Value]:
    return [op.size(operand.tensor, operand.subscripts.index(letter)) for letter in letters]


def _letters_in(letters: str, others: str) -> str:
    return "".join(letter for letter in letters if letter in others)


def _letters_not_in(letters: str, others: str) -> str:
    return "".join(letter for letter in letters if letter not in others)


@decomposes("MatMul")
def vectors_as_matrices(op: LoweringBuilder, a: Value, b: Value) -> Value | None:
    """For engines whose MatMul takes no vector: one on the right becomes a column, and one on the left a row."""
    if op.rank(b) == 1:
        return op.Squeeze(op.MatMul(a, op.Unsqueeze(b, [1])), [-1])
    if op.rank(a) == 1:
        return op.Squeeze(op.MatMul(op.Unsqueeze(a, [0]), b), [-2])
    return None
