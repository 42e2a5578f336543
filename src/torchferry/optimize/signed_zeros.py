"""Keeps the sign of a zero through a Where or a Neg, if the graph goes on to read that sign.

ONNX Runtime's Where turns -0.0 in its first choice into 0.0. That shows only in `atan2`, `angle`, `copysign` and
`signbit`, which capture writes with the test `x + 1 / x < 0`:

    atan2(0, where(true, -0.0, 1))    pi in PyTorch, and 0 in ONNX Runtime

A Where that feeds such a test also chooses between the reciprocals, since an infinity keeps its sign.
A Neg becomes a product with -1, since TFLite computes it as `0 - x`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value, constant_value
from torchferry.optimize import dataflow
from torchferry.optimize.patterns import made_by, nodes_of

#: The sign of a zero that one of these gives can depend on the sign of a zero that it gets.
_KEEP_SIGN = dataflow.MOVES | {"Add", "Div", "Mul", "Neg", "Sub"}


def keep_signed_zeros(model: ir.Model) -> None:
    tested = list(_tested_values(model))
    if not tested:
        return
    for value in list(dataflow.upstream(tested, _carriers, dataflow.ControlFlow(model))):
        node = made_by(value, "Where", "Neg")
        if node is None:
            continue
        if node.op_type == "Neg":
            editing.replace(node, [Builder(node).Mul(node.inputs[0], -1.0)])
        elif _may_hold_negative_zero(node.inputs[1]):
            editing.replace(node, [_where(Builder(node), *node.inputs)])


def _tested_values(model: ir.Model) -> Iterator[Value]:
    for less in nodes_of(model, "Less"):
        add = made_by(less.inputs[0], "Add")
        reciprocal = add and made_by(add.inputs[1], "Reciprocal")
        if reciprocal and reciprocal.inputs[0] is add.inputs[0]:
            yield add.inputs[0]


def _carriers(node: ir.Node) -> Sequence[Value | None]:
    return node.inputs if node.op_type in _KEEP_SIGN else []


def _may_hold_negative_zero(x: Value) -> bool:
    array = constant_value(x)
    return array is None or bool(np.signbit(array[array == 0]).any())


def _where(op: Builder, condition: Value, if_true: Value, if_false: Value) -> Value:
    chosen = op.Where(condition, if_true, if_false)
    signed_zeros = op.Reciprocal(op.Where(condition, op.Reciprocal(if_true), op.Reciprocal(if_false)))
    return op.Where(op.Greater(op.Abs(chosen), 0.0), chosen, signed_zeros)
