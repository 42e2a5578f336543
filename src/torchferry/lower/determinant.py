"""Det, by Gaussian elimination with partial pivoting.

Each step swaps the row with the largest first element to the top, and uses it to remove the first row and column:

    det [[1, 2],  =  -det [[4, 2],  =  -4 * det [[2 - 1/4 * 2]]  =  -6
         [4, 2]]           [1, 2]]

The removed row and column move to the end, so the matrices keep their shape and a Loop can carry them. That row is
then zero, and is never a pivot again.
"""

from __future__ import annotations

from torchferry.graph.builder import Value, constant_value
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.registry import decomposes

#: A step costs about 20 nodes, so larger matrices get a Loop.
_MAX_UNROLLED_ROWS = 8


@decomposes("Det", before=11)
def det(op: LoweringBuilder, x: Value) -> Value:
    *leading, rows, _ = op.sizes(x)
    batch = op.product(leading)
    matrices = op.Reshape(x, op.shape(batch, rows, rows), allowzero=1)
    product = op.Expand(op.cast(op.shape(1), x.dtype), op.shape(batch, 1, 1))
    positions = op.arange(rows)
    rotation = op.Where(op.Equal(op.Add(positions, 1), rows), 0, op.Add(positions, 1))
    row_numbers = op.along_axis(positions, 1, 3)

    def step(op: LoweringBuilder, _: Value | None, product: Value, matrices: Value) -> list[Value]:
        factor, reduced = _eliminate(op, matrices, row_numbers)
        return [op.Mul(product, factor), op.take(op.take(reduced, rotation, 1), rotation, 2)]

    known_rows = constant_value(rows)
    if known_rows is not None and known_rows.item() <= _MAX_UNROLLED_ROWS:
        for _ in range(known_rows.item()):
            product, matrices = step(op, None, product, matrices)
    elif op.target.has("Loop"):
        product, _ = op.loop(rows, [product, matrices], step)
    else:
        op.refuse(f"its matrices must have a fixed size of at most {_MAX_UNROLLED_ROWS} rows")
    return op.Reshape(product, op.shape(*leading), allowzero=1)


def _eliminate(op: LoweringBuilder, matrices: Value, row_numbers: Value) -> tuple[Value, Value]:
    """One step on [batch, rows, rows]. Returns its factor of the determinant, and the matrices with row 0 cleared."""
    pivot_index = op.ArgMax(op.Abs(op.Slice(matrices, [0], [1], [2])), axis=1)
    is_pivot_row = op.Equal(row_numbers, pivot_index)
    pivot_row = op.ReduceSum(op.Where(is_pivot_row, matrices, 0.0), [1])
    swapped = op.Where(is_pivot_row, op.Slice(matrices, [0], [1], [1]), matrices)

    pivot = op.Slice(pivot_row, [0], [1], [2])
    # A pivot of zero makes the product zero, as long as what is left stays finite.
    divisor = op.Where(op.Greater(op.Abs(pivot), 0.0), pivot, 1.0)
    multiples = op.Div(op.Slice(swapped, [0], [1], [2]), divisor)
    reduced = op.Sub(swapped, op.Mul(multiples, pivot_row))
    signed_pivot = op.Where(op.Equal(pivot_index, 0), pivot, op.Neg(pivot))
    return signed_pivot, op.Where(op.Equal(row_numbers, 0), 0.0, reduced)
