"""Einsum, and products with vectors, as matrix products."""

from __future__ import annotations

from torchferry.graph.builder import Value
from torchferry.graph.operators import einsum_subscripts
from torchferry.lower.rules import LoweringBuilder, decomposes

Operand = tuple[Value, str]


@decomposes("Einsum", before=12)
def einsum(op: LoweringBuilder, *inputs: Value, equation: str) -> Value:
    specs, result = einsum_subscripts(equation, [op.rank(x) for x in inputs])
    first, *rest = (_without_repeats(op, x, spec) for x, spec in zip(inputs, specs))
    for index, other in enumerate(rest):
        first = _contract(op, first, other, result + "".join(spec for _, spec in rest[index + 1 :]))
    return _arranged(op, _summed(op, first, result), result)


def _without_repeats(op: LoweringBuilder, x: Value, spec: str) -> Operand:
    """A repeated letter means the diagonal."""
    for first, letter in enumerate(spec):
        if (second := spec.rfind(letter)) != first:
            place = op.arange(op.size(x, first))
            rows, columns = (op.along(place, axis, len(spec)) for axis in (first, second))
            diagonal = op.ReduceSum(op.Where(op.Equal(rows, columns), x, 0), [second], keepdims=0)
            return _without_repeats(op, diagonal, spec[:second] + spec[second + 1 :])
    return x, spec


def _summed(op: LoweringBuilder, operand: Operand, kept: str) -> Operand:
    x, spec = operand
    axes = [axis for axis, letter in enumerate(spec) if letter not in kept]
    return op.ReduceSum(x, axes, keepdims=0) if axes else x, "".join(letter for letter in spec if letter in kept)


def _arranged(op: LoweringBuilder, operand: Operand, order: str) -> Value:
    x, spec = operand
    return x if spec == order else op.Transpose(x, perm=[spec.index(letter) for letter in order])


def _contract(op: LoweringBuilder, a: Operand, b: Operand, needed: str) -> Operand:
    a, b = _summed(op, a, needed + b[1]), _summed(op, b, needed + a[1])
    batch, inner = ("".join(c for c in a[1] if c in b[1] and (c in needed) == kept) for kept in (True, False))
    rows, columns = ("".join(c for c in own[1] if c not in other[1]) for own, other in ((a, b), (b, a)))

    def sizes(operand: Operand, letters: str) -> list[Value]:
        return [op.size(operand[0], operand[1].index(letter)) for letter in letters]

    def matrices(operand: Operand, first: str, second: str) -> Value:
        x = _arranged(op, operand, batch + first + second)
        merged = [op.product(sizes(operand, group)) for group in (first, second)]
        return x if len(first) == len(second) == 1 else op.Reshape(x, op.shape(*[0] * len(batch), *merged))

    product = op.MatMul(matrices(a, rows, inner), matrices(b, inner, columns))
    if not len(rows) == len(columns) == 1:
        product = op.Reshape(product, op.shape(*[0] * len(batch), *sizes(a, rows), *sizes(b, columns)))
    return product, batch + rows + columns


@decomposes("MatMul")
def vectors_as_matrices(op: LoweringBuilder, a: Value, b: Value) -> Value | None:
    if op.rank(b) == 1:
        return op.Squeeze(op.MatMul(a, op.Unsqueeze(b, [1])), [-1])
    return op.Squeeze(op.MatMul(op.Unsqueeze(a, [0]), b), [-2]) if op.rank(a) == 1 else None
