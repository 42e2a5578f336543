"""Gives zeros for a query that sees no key by a Mul, in the place of a Where.

A boolean mask is otherwise added to the scores as -inf. A row that it hides entirely is then NaN, and a Where in each
layer puts PyTorch's zeros there. ONNX Runtime's Where goes over its result three times. With a huge finite number
for -inf, a hidden key still has a weight of exactly 0, and such a row is finite:

    seen = Cast(mask)
    y = Attention(q, k, v, (seen - 1) * 1.7e38) * ReduceMax(seen, last axis)
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, NodeCache, Value, shape_of
from torchferry.graph.operators import OWN_DOMAIN, given_inputs
from torchferry.optimize.convolutions import is_fixed
from torchferry.optimize.patterns import copy_with, nodes_of

#: Half of the largest float32, so that its sum with a negative score does not overflow to -inf.
_HUGE = np.finfo(np.float32).max / 2


def zero_hidden_rows_by_product(model: ir.Model) -> None:
    cache: NodeCache = {}  # lets the layers share what is computed from their mask
    for node in nodes_of(model, "Attention"):
        if node.domain != OWN_DOMAIN or len(given_inputs(node)) != 4 or node.attributes.get_int("hidden_rows_are_nan"):
            continue
        *operands, mask = node.inputs
        [y] = node.outputs
        if y.dtype != ir.DataType.FLOAT or not is_computed_condition(mask):
            continue
        op = Builder(node, cache)
        bias, sees_any = finite_bias(op, mask)
        # With this attribute, lowering does nothing more about hidden rows.
        [result] = copy_with(node, [*operands, bias], [y.shape], hidden_rows_are_nan=1)
        editing.replace(node, [op.Mul(result, sees_any)])


def is_computed_condition(mask: Value) -> bool:
    """Whether a mask is boolean and has an axis. Of a constant one, lowering knows whether it hides a row."""
    return mask.dtype == ir.DataType.BOOL and not is_fixed(mask) and bool(shape_of(mask))


def finite_bias(op: Builder, mask: Value) -> tuple[Value, Value]:
    """The floats to add to the scores, and for each row 1 if it sees a key, or else 0."""
    seen = op.Cast(mask, to=ir.DataType.FLOAT)
    sees_any = op.Relu(op.ReduceMax(seen, [-1]))  # The maximum of no keys is -inf.
    return op.Mul(op.Sub(seen, 1.0), _HUGE), sees_any
