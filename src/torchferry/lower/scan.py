"""Rewrites a Scan as a Loop, for targets that have only that.

    Scan(h, xs)                             Loop(len(xs), h)
        body: (h, x) -> (h', y)                 body: (i, c, h) -> (c, h', y), where x = xs[i]

The body moves to the Loop with all its nodes, which have been lowered by then. A Loop stacks its outputs forwards
and on the first axis, so other directions and axes are arranged after it.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir import DataType

from torchferry.graph.builder import Value
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.target import OpsetTarget

#: Before this, a Scan ran over a batch of sequences, and had other inputs.
_FIRST_OPSET = 9


def is_batched(node: ir.Node, source_opset: int) -> bool:
    """Whether this is the Scan of opset 8, which no later opset has."""
    return node.op_type == "Scan" and source_opset < _FIRST_OPSET


def needs_loop(node: ir.Node, target: OpsetTarget, source_opset: int) -> bool:
    """Whether this is a Scan that the target lacks, or whose axes are negative before opset 11 allowed that."""
    if node.op_type != "Scan" or node.domain or is_batched(node, source_opset) or not target.has("Loop"):
        return False
    axes = [*node.attributes.get_ints("scan_input_axes", ()), *node.attributes.get_ints("scan_output_axes", ())]
    return not target.has("Scan") or (target.opset < 11 and min(axes, default=0) < 0)


def infer_body_inputs(node: ir.Node) -> None:
    """Gives the body's inputs their types and shapes, which a file may leave out. A state keeps its shape."""
    state_count = len(node.inputs) - node.attributes["num_scan_inputs"].as_int()
    scanned_axes = itertools.chain([None] * state_count, _or_zeros(node.attributes.get_ints("scan_input_axes", ())))
    for outer, inner, axis in zip(node.inputs, node.attributes["body"].as_graph().inputs, scanned_axes):
        if outer is None or outer.shape is None:
            continue
        sizes = list(outer.shape)
        if axis is not None:
            del sizes[axis]
        inner.type = outer.type
        inner.shape = ir.Shape(sizes)


def as_loop(
    op: LoweringBuilder,
    *inputs: Value,
    body: ir.Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    """Returns the values that replace the Scan's outputs. A direction of 1 is backwards."""
    states = inputs[:-num_scan_inputs]
    scanned = inputs[-num_scan_inputs:]
    # The body is changed below, so whatever can be refused is refused first.
    if any(x.shape is None or x.type is None for x in (*inputs, *body.outputs[len(states) :])):
        op.refuse("the rank of an input or of a stacked output is not known")

    sequences = []
    for x, axis, is_backwards in zip(scanned, _or_zeros(scan_input_axes), _or_zeros(scan_input_directions)):
        x = _move_axis(op, x, axis, 0)
        sequences.append(_reversed(op, x) if is_backwards else x)
    outputs = _write_loop(op, body, states, sequences)

    results = list(outputs[: len(states)])
    stacked = outputs[len(states) :]
    for y, axis, is_backwards in zip(stacked, _or_zeros(scan_output_axes), _or_zeros(scan_output_directions)):
        results.append(_move_axis(op, _reversed(op, y) if is_backwards else y, 0, axis))
    return results


def _or_zeros(attribute: Sequence[int]) -> itertools.chain[int]:
    return itertools.chain(attribute, itertools.repeat(0))


def _move_axis(op: LoweringBuilder, x: Value, source: int, destination: int) -> Value:
    rank = op.rank(x)
    if source % rank == destination % rank:
        return x
    perm = list(range(rank))
    perm.insert(destination % rank, perm.pop(source))
    return op.Transpose(x, perm=perm)


def _reversed(op: LoweringBuilder, x: Value) -> Value:
    length = op.size(x, 0)
    return op.take(x, op.Sub(op.Sub(length, 1), op.arange(length)))


def _write_loop(
    op: LoweringBuilder, body: ir.Graph, states: Sequence[Value], sequences: Sequence[Value]
) -> Sequence[Value]:
    """Makes the Scan's body that of a Loop over the first axis of the sequences."""
    trip_count = op.Squeeze(op.size(sequences[0], 0), [0])
    iteration = Value(type=ir.TensorType(DataType.INT64), shape=ir.Shape([]))
    condition = Value(type=ir.TensorType(DataType.BOOL), shape=ir.Shape([]))
    # This node passes the condition through, and is the anchor in front of which the elements are read.
    first_node = op.like_anchor("Identity", [condition])
    next_condition = first_node.outputs[0]
    next_condition.type = condition.type
    next_condition.shape = condition.shape
    if len(body):
        body.insert_before(body[0], first_node)
    else:
        body.append(first_node)

    body_op = LoweringBuilder(first_node, op.target)
    carried = list(body.inputs[: len(states)])
    for element, sequence in zip(body.inputs[len(states) :], sequences):
        element.replace_all_uses_with(body_op.take(sequence, iteration), replace_graph_outputs=True)
    results = list(body.outputs)
    body.inputs.clear()
    body.inputs.extend([iteration, condition, *carried])
    body.outputs.clear()
    body.outputs.extend([next_condition, *results])

    op.anchor.attributes.pop("body")
    loop = op.like_anchor("Loop", [trip_count, None, *states], {"body": body}, len(results))
    op.anchor.prepend(loop)
    for output, state in zip(loop.outputs, states):
        output.type = state.type
        output.shape = state.shape
    length = (sequences[0].shape or [None])[0]
    for output, item in zip(loop.outputs[len(states) :], results[len(states) :]):
        output.type = item.type
        output.shape = ir.Shape([length, *(item.shape or ())])
    return loop.outputs
