"""Finds the values from which a value is computed, also through the subgraphs of an If or a Loop.

A pass says which inputs of a node *carry* the property that it cares about. For the smallness of a number, the walk up
from the argument of `Log(Reshape(Sigmoid(Conv(x))))` passes the Reshape, and ends at the result of the Sigmoid.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import onnx_ir as ir

from torchferry.graph.builder import Value

#: Gives those inputs of a node that the walk goes on to.
Carriers = Callable[[ir.Node], Sequence[Value | None]]

#: The operators whose results hold only elements of their inputs.
MOVES = frozenset(
    """Cast Compress Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Pad Reshape Roll
    ScatterElements ScatterND Slice SpaceToDepth Split Squeeze Tile TopK Transpose Trilu Unsqueeze
    Where""".split()  # noqa: SIM905
)
#: The layers that mix their input with weights.
LAYERS = frozenset(
    {"Attention", "Conv", "ConvTranspose", "DeformConv", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"}
)


def upstream(values: Iterable[Value | None], carriers: Carriers, control_flow: ControlFlow) -> Iterator[Value]:
    """Yields each of the float values, and each float value that is carried into one of them, once."""
    seen: set[Value] = set()
    stack = list(values)
    while stack:
        value = stack.pop()
        if value is None or value in seen or not is_float(value):
            continue
        seen.add(value)
        yield value
        node = value.producer()
        if value in control_flow:
            stack += control_flow[value]
        elif node is not None:
            stack += carriers(node)


def is_float(value: Value | None) -> bool:
    return value is not None and value.dtype is not None and value.dtype.is_floating_point()


class ControlFlow(dict[Value, list[Value | None]]):
    """Maps each result of an If or a Loop, and each loop-carried value, to the values that it can stand for."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__()
        for node in model.graph.all_nodes():
            if node.op_type == "If":
                self._add_if(node)
            elif node.op_type == "Loop":
                self._add_loop(node)

    def _add_if(self, node: ir.Node) -> None:
        branches = [node.attributes[name].as_graph() for name in ("then_branch", "else_branch")]
        for index, result in enumerate(node.outputs):
            self[result] = [branch.outputs[index] for branch in branches]

    def _add_loop(self, node: ir.Node) -> None:
        body = node.attributes["body"].as_graph()
        for result, from_body in zip(node.outputs, body.outputs[1:]):
            self[result] = [from_body]
        for result, carried, initial in zip(node.outputs, body.inputs[2:], node.inputs[2:]):
            self[result].append(initial)
            self[carried] = self[result]
