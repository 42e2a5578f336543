"""Makes Sigmoid and Tanh exact where they saturate, if a logarithm, a divisor or a root magnifies their error.

Runtimes approximate both to within about 1e-7, which is enough for an activation. But the sigmoid of -20 is 2e-9, and
comes out as 0:

    log(sigmoid(-20))    -20 in PyTorch, and -inf in ONNX Runtime

So this pass walks up from each operator that magnifies small numbers, through those that can leave a number small, and
writes each Sigmoid or Tanh that it meets with Exp. An activation that feeds only layers, outputs or the variance of a
normalization stays as it is.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value, constant_value
from torchferry.optimize import dataflow
from torchferry.optimize.patterns import made_by, nodes_of, number

#: The result of each of these can be as small as an input, or as small as the distance of an input from 1.
_KEEP_SMALL = dataflow.MOVES | frozenset(
    """Abs Add AveragePool Clip CumSum Div GlobalAveragePool GlobalMaxPool Max MaxPool Min Mul Neg Pow ReduceL1 ReduceL2
    ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Resize Sub""".split()  # noqa: SIM905
)


def make_tails_exact(model: ir.Model) -> None:
    if not nodes_of(model, *_EXACT_FORMS):
        return
    magnified = dataflow.upstream(_magnified_values(model), _carriers, dataflow.ControlFlow(model))
    for value in list(magnified):
        node = made_by(value, *_EXACT_FORMS)
        if node:
            editing.replace(node, [_EXACT_FORMS[node.op_type](Builder(node), node.inputs[0])])


def _magnified_values(model: ir.Model) -> Iterator[Value | None]:
    """Yields the operands in which a small absolute error can become a large one."""
    for node in model.graph.all_nodes():
        if node.op_type in ("Log", "Reciprocal", "Sqrt", "Atanh"):
            yield node.inputs[0]
        elif node.op_type == "Div":
            yield node.inputs[1]
        elif node.op_type == "Pow":
            exponents = constant_value(node.inputs[1])
            if exponents is None or (exponents < 1).any():
                yield node.inputs[0]


def _carriers(node: ir.Node) -> Sequence[Value | None]:
    if _is_square(node) and not made_by(node.inputs[0], *_EXACT_FORMS):
        return []  # This is a norm or a variance of features, which the largest of them decide.
    if node.op_type in ("MatMul", "Einsum"):
        has_weights = any(x is not None and x.const_value is not None for x in node.inputs)
        return [] if has_weights else node.inputs
    return node.inputs if node.op_type in _KEEP_SMALL else []


def _is_square(node: ir.Node) -> bool:
    if node.op_type == "Pow":
        return number(node.inputs[1]) == 2
    if node.op_type == "Mul":
        return node.inputs[0] is node.inputs[1]
    return node.op_type == "ReduceL2"


def _sigmoid(op: Builder, x: Value) -> Value:
    return op.Reciprocal(op.Add(op.Exp(op.Neg(x)), 1.0))


def _tanh(op: Builder, x: Value) -> Value:
    """Computes the small distance from 1 first, so that the result is rounded only once. Near 0, Tanh is better."""
    magnitude = op.Abs(x)
    distance_from_one = op.Div(2.0, op.Add(op.Exp(op.Mul(magnitude, 2.0)), 1.0))
    tail = op.Mul(op.Sign(x), op.Sub(1.0, distance_from_one))
    return op.Where(op.Greater(magnitude, 1.0), tail, op.Tanh(x))


_EXACT_FORMS = {"Sigmoid": _sigmoid, "Tanh": _tanh}
