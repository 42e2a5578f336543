"""Warns where a target treats an infinity or a NaN otherwise than PyTorch, if the graph shows that one may occur.

LiteRT's Log gives 88.4 for infinity, and its Exp gives 0 for NaN. Most models meet neither, and a warning for each Exp
would be noise. So an operator is reported only on one of two signs:

    isnan(exp(x))                       the model tests a result that depends on the operator for NaN or infinity
    log(x.masked_fill(mask, inf))       the operator reads an infinite constant, or a logarithm, which is -inf at zero

The graph is canonical, and is not changed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import Value, constant_value
from torchferry.graph.origins import source_line
from torchferry.lower.target import OpsetTarget

#: An infinity among the inputs of these is an infinity in their result.
_PASS_INFINITY_ON = {
    *("Abs", "Add", "Cast", "Mul", "Neg", "Sub", "Where"),
    *("Concat", "Expand", "Gather", "Identity", "Pad", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
}

#: What goes wrong where CumSum is a product with a triangular matrix, in which a zero meets every later element.
_CUMSUM_AS_PRODUCT = "makes NaN of the sums before an infinity or a NaN"


def warnings(model: ir.Model, target: OpsetTarget) -> list[str]:
    """Returns a warning for each operator whose fault on this target matters in this graph."""
    faults: Mapping[str, str] = target.non_finite_faults
    if not target.has("CumSum"):
        faults = {**faults, "CumSum": _CUMSUM_AS_PRODUCT}
    suspects = [node for node in model.graph.all_nodes() if node.op_type in faults and _has_float_result(node)]
    if not suspects:
        return []
    tests = [node for node in model.graph.all_nodes() if _tests_for_non_finite(node)]
    tested = _values_behind(tests, lambda node: node.op_type != "Shape")
    found: dict[str, str] = {}
    for node in suspects:
        if node.outputs[0] in tested:
            sign = "the model tests for such values"
        elif any(map(_may_be_infinite, _values_behind([node], lambda each: each.op_type in _PASS_INFINITY_ON))):
            sign = "its input may be infinite"
        else:
            continue
        place = source_line(node) or f"node '{node.name}'"
        found.setdefault(node.op_type, f"In {target}, {node.op_type} {faults[node.op_type]}, and {sign}: {place}")
    return list(found.values())


def _has_float_result(node: ir.Node) -> bool:
    dtype = node.outputs[0].dtype
    return dtype is None or dtype.is_floating_point()


def _tests_for_non_finite(node: ir.Node) -> bool:
    """Whether it is `isnan(x)` or `isinf(x)`, also in the forms `x == x` and `x == inf`."""
    if node.op_type == "Equal":
        return node.inputs[0] is node.inputs[1] or any(map(_is_non_finite_constant, node.inputs))
    return node.op_type in ("IsNaN", "IsInf")


def _is_non_finite_constant(x: Value | None) -> bool:
    array = constant_value(x)
    return array is not None and array.dtype.kind == "f" and not np.isfinite(array).all()


def _may_be_infinite(x: Value) -> bool:
    producer = x.producer()
    return _is_non_finite_constant(x) or (producer is not None and producer.op_type == "Log")


def _values_behind(nodes: Iterable[ir.Node], is_followed: Callable[[ir.Node], bool]) -> set[Value]:
    """Collects the inputs of the nodes, and in turn those of each producer that is followed, with its subgraphs."""
    found: set[Value] = set()
    pending = [x for node in nodes for x in node.inputs]
    while pending:
        x = pending.pop()
        if x is None or x in found:
            continue
        found.add(x)
        producer = x.producer()
        if producer is not None and is_followed(producer):
            pending += producer.inputs
            for attribute in producer.attributes.values():
                if attribute.type == ir.AttributeType.GRAPH:
                    pending += attribute.value.outputs
    return found
