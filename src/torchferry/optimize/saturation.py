"""Makes Sigmoid and Tanh exact where they saturate, if a logarithm, a divisor, a root or a ranking shows their error.

Runtimes approximate both to within about 1e-7, which is enough for an activation. But the sigmoid of -20 is 2e-9, and
comes out as 0:

    log(sigmoid(-20))               -20 in PyTorch, and -inf in ONNX Runtime
    argmax(sigmoid([-21, -20]))     1 in PyTorch, and 0 in ONNX Runtime

So this pass walks up from each operator that magnifies small numbers, through those that can leave a number small, and
writes each Sigmoid or Tanh that it meets with Exp. An activation that feeds only layers, outputs or the variance of a
normalization stays as it is.

In `x * sigmoid(x)` the error grows with x, to 2e-6 at -17. That shows only where a whole channel of an output is so far
out, and so the walk starts from the outputs too only once verification has seen such an error.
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
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
#: An error of 1e-7 is a hundredth of this.
_TINY_THRESHOLD = 1e-5
#: Here three terms of the series and the plain formula are both right to a few parts in a million.
_SOFTPLUS_TAIL = -4.0


def make_tails_exact(model: ir.Model, is_for_engine: bool, exact_outputs: bool) -> None:
    forms = _EXACT_FORMS | _ENGINE_FORMS if is_for_engine else _EXACT_FORMS
    if not nodes_of(model, *forms):
        return
    starts = list(_magnified_values(model))
    if exact_outputs:
        starts.extend(model.graph.outputs)
    magnified = dataflow.upstream(starts, _carriers, dataflow.ControlFlow(model))
    for value in list(magnified):
        node = made_by(value, *forms)
        if node:
            editing.replace(node, [forms[node.op_type](Builder(node), node.inputs[0])])


def _magnified_values(model: ir.Model) -> Iterator[Value | None]:
    """Yields the operands in which a small absolute error can become a large one."""
    for node in model.graph.all_nodes():
        if node.op_type in ("Log", "Reciprocal", "Sqrt", "Atanh", "ArgMax", "ArgMin", "TopK"):
            yield node.inputs[0]
        elif node.op_type in _COMPARISONS and any(map(_is_tiny_threshold, node.inputs)):
            yield from node.inputs
        elif node.op_type == "Div":
            yield node.inputs[1]
        elif node.op_type == "Pow":
            exponents = constant_value(node.inputs[1])
            if exponents is None or (exponents < 1).any():
                yield node.inputs[0]


def _is_tiny_threshold(x: Value | None) -> bool:
    threshold = number(x)
    return threshold is not None and abs(threshold) < _TINY_THRESHOLD


def _carriers(node: ir.Node) -> Sequence[Value | None]:
    if _is_square(node) and not made_by(node.inputs[0], *_EXACT_FORMS):
        return []  # This is a norm or a variance of features, which the largest of them decide.
    if node.op_type in ("Conv", "Einsum", "Gemm", "MatMul"):
        # A layer's weights have both signs. A blur or a weighted mean has no negative ones, and keeps small numbers.
        weights = [constant_value(x) for x in node.inputs if x is not None and x.const_value is not None]
        is_layer = any(array is None or (array < 0).any() for array in weights)
        return [] if is_layer else node.inputs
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


def _softplus(op: Builder, x: Value) -> Value:
    """An engine may compute log(1 + e), for e = exp(x), which rounds a small e away. This takes its series there."""
    small = op.Exp(op.Min(x, _SOFTPLUS_TAIL))
    series = op.Mul(small, op.Add(op.Mul(small, op.Sub(op.Div(small, 3.0), 0.5)), 1.0))
    return op.Where(op.Less(x, _SOFTPLUS_TAIL), series, op.Softplus(x))


_EXACT_FORMS = {"Sigmoid": _sigmoid, "Tanh": _tanh}
_ENGINE_FORMS = {"Softplus": _softplus}
