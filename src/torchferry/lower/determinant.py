"""Det, by Gaussian elimination with partial pivoting. The steps are unrolled, so the matrices need a fixed size.

Each step swaps the row with the largest first element to the top, and uses it to remove the first row and column:

    det [[1, 2],  =  -det [[4, 2],  =  -4 * det [[2 - 1/4 * 2]]  =  -6
         [4, 2]]           [1, 2]]
"""

from __future__ import annotations

from torchferry.graph.builder import Value
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.registry import decomposes

#: Each row costs about 20 nodes.
_MAX_ROWS = 128


@decomposes("Det", before=11)
def det(op: LoweringBuilder, x: Value) -> Value:
    [rows] = op.require_constant(op.size(x, -1), "number of rows")
    if not 0 < rows <= _MAX_ROWS:
        op.refuse(f"its matrices must have 1 to {_MAX_ROWS} rows")
    matrices = op.Reshape(x, [-1, rows, rows])
    factors = []
    for remaining in range(rows, 1, -1):
        signed_pivot, matrices = _eliminate(op, matrices, remaining)
        factors.append(signed_pivot)
    product = op.product([*factors, matrices])
    return op.Reshape(product, op.shape(*op.sizes(x)[:-2]))


def _eliminate(op: LoweringBuilder, matrices: Value, rows: int) -> tuple[Value, Value]:
    """One step on [batch, rows, rows]. Returns its factor of the determinant, and the matrices that are left."""
    pivot_index = op.ArgMax(op.Abs(op.Slice(matrices, [0], [1], [2])), axis=1)
    is_pivot_row = op.Equal(op.arange_along_axis(op.shape(rows), 1, 3), pivot_index)
    pivot_row = op.ReduceSum(op.Where(is_pivot_row, matrices, 0.0), [1])
    swapped = op.Where(is_pivot_row, op.Slice(matrices, [0], [1], [1]), matrices)
    other_rows = op.Slice(swapped, [1], [rows], [1])

    pivot = op.Slice(pivot_row, [0], [1], [2])
    # A pivot of zero makes the product zero, as long as what is left stays finite.
    divisor = op.Where(op.Greater(op.Abs(pivot), 0.0), pivot, 1.0)
    multiples = op.Div(op.Slice(other_rows, [0], [1], [2]), divisor)
    reduced = op.Sub(other_rows, op.Mul(multiples, pivot_row))
    signed_pivot = op.Where(op.Equal(pivot_index, 0), pivot, op.Neg(pivot))
    return signed_pivot, op.Slice(reduced, [1], [rows], [2])
