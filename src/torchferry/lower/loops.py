"""Rewrites ONNX's Loop as the plain while loop that engines have.

A Loop has a trip count, a condition, carried values, and scan outputs that it stacks over the iterations. The `While`
node that is written here has only carried values. It runs its body for as long as the first of them is true:

    Loop(trip_count, condition, h)
        body: (i, c, h) -> (c', h', y)

becomes

    While(condition and 0 < trip_count, 0, h, empty vector, shape)
        body: (c, i, h, ys, shape) -> (c' and i + 1 < trip_count, i + 1, h', [*ys, *y.flat], [i + 1, *y.shape])

So a scan output is carried as a flat vector beside its shape, and is reshaped after the loop. If its shape is fixed,
the vector has its full length throughout, so that no shape in the loop changes. A While's inputs, its
outputs, and the inputs and outputs of its body all match one to one. It is no ONNX operator: only the backends that
write a format of their own read it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from torchferry.graph import editing
from torchferry.graph.builder import Value, before_copies, constant, constant_value
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.target import OpsetTarget


@dataclass
class _Carried:
    """A value that a While carries from one iteration to the next."""

    initial: Value | None
    body_input: Value
    body_output: Value


def replace_loops_with_whiles(model: ir.Model, target: OpsetTarget) -> None:
    """Replaces every Loop of a lowered model by a While."""
    for node in list(model.graph.all_nodes()):
        if node.op_type == "Loop":
            _replace_loop(node, target)
    editing.clean_up(model)


def _replace_loop(loop: ir.Node, target: OpsetTarget) -> None:
    body = loop.attributes["body"].as_graph()
    op = LoweringBuilder(loop, target)
    # A builder writes in front of a node, so the body gets a last one. It stays unused, and is removed later.
    last_node = op.like_anchor("Identity", [body.outputs[0]])
    body.append(last_node)
    body_op = LoweringBuilder(last_node, target)

    condition, counter = _carry_condition_and_counter(op, body_op, body)
    initial_states = loop.inputs[2:]
    states = [_Carried(*parts) for parts in zip(initial_states, body.inputs[2:], body.outputs[1:])]
    carried = [condition, counter, *states]
    first_scan = len(carried)
    items = body.outputs[1 + len(states) :]
    count = _fixed_count(loop, body)
    fixed_shapes = [_fixed_stack_shape(count, item) for item in items]
    for item, shape in zip(items, fixed_shapes):
        if shape is None:
            carried += _carry_scan_output(body_op, item, counter.body_output)
        else:
            carried.append(_carry_fixed_scan_output(op, body_op, item, math.prod(shape)))

    outputs = _write_while(op, body_op, body, carried)
    results = outputs[2:first_scan]
    scans = iter(outputs[first_scan:])
    for shape in fixed_shapes:
        flat = next(scans)
        results.append(op.Reshape(flat, shape or next(scans), allowzero=1))
    editing.replace(loop, results)


def _fixed_count(loop: ir.Node, body: ir.Graph) -> int | None:
    """Returns the number of iterations, if that is a constant and no condition can end the loop before."""
    trip_count, condition, *_ = [*loop.inputs, None, None]
    if condition is not None:
        goes_on = before_copies(body.outputs[0])
        tests = [condition] if goes_on is body.inputs[1] else [condition, goes_on]
        if not all(np.all(constant_value(test)) for test in tests):
            return None
    count = constant_value(trip_count)
    return None if count is None else count.item()


def _fixed_stack_shape(count: int | None, item: Value) -> list[int] | None:
    """Returns the shape of a scan output, if it is fixed and not empty."""
    if count is None or item.shape is None or not item.shape.is_static():
        return None
    shape = [count, *item.shape.numpy()]
    return shape if min(shape) > 0 else None


def _carry_fixed_scan_output(op: LoweringBuilder, body_op: LoweringBuilder, item: Value, length: int) -> _Carried:
    """The vector has its final length from the start. Each iteration drops as many elements in front as it appends."""
    assert item.dtype is not None and item.shape is not None
    flat = Value(type=item.type, shape=ir.Shape([length]))
    next_flat = body_op.Reshape(item, [-1])
    item_length = math.prod(item.shape.numpy())
    if item_length < length:
        next_flat = body_op.Concat(body_op.Slice(flat, [item_length], [length], [0]), next_flat, axis=0)
    return _Carried(op.Expand(np.zeros((), item.dtype.numpy()), [length]), flat, next_flat)


def _carry_condition_and_counter(
    op: LoweringBuilder, body_op: LoweringBuilder, body: ir.Graph
) -> tuple[_Carried, _Carried]:
    """Makes the Loop's implicit iteration number a carried value, and folds the trip count into the condition."""
    trip_count, initial_condition, *_ = [*op.anchor.inputs, None, None]  # Both are optional.
    iteration, body_condition, *_ = body.inputs
    iteration.type = ir.TensorType(DataType.INT64)
    iteration.shape = ir.Shape([])
    body_condition.type = ir.TensorType(DataType.BOOL)

    zero = constant(np.array(0, np.int64))
    next_iteration = body_op.Add(iteration, 1)
    # A Loop that is given no condition ignores the one that its body returns.
    next_condition = None if initial_condition is None else body.outputs[0]
    starts = _should_run(op, initial_condition, zero, trip_count)
    continues = _should_run(body_op, next_condition, next_iteration, trip_count)
    return _Carried(starts, body_condition, continues), _Carried(zero, iteration, next_iteration)


def _should_run(op: LoweringBuilder, condition: Value | None, iteration: Value, trip_count: Value | None) -> Value:
    """Writes `condition and iteration < trip_count` as a scalar, leaving out what the Loop does not have."""
    tests = []
    if condition is not None:
        tests.append(op.Reshape(condition, []))
    if trip_count is not None:
        tests.append(op.Less(iteration, op.Reshape(trip_count, [])))
    if not tests:
        return constant(np.array(True))
    return tests[0] if len(tests) == 1 else op.And(*tests)


def _carry_scan_output(body_op: LoweringBuilder, item: Value, next_iteration: Value) -> list[_Carried]:
    """Returns the flat vector to which each iteration appends `item`, and the shape of what is stacked so far."""
    assert item.dtype is not None and item.shape is not None
    # If the loop never runs, a size that is not known beforehand is given as 0.
    item_sizes = [size if isinstance(size, int) else 0 for size in item.shape]
    empty_vector = constant(np.zeros(0, item.dtype.numpy()))
    empty_shape = constant(np.array([0, *item_sizes], np.int64))

    flat = Value(type=item.type, shape=ir.Shape([None]))
    shape = Value(type=ir.TensorType(DataType.INT64), shape=ir.Shape([len(item_sizes) + 1]))
    next_shape = body_op.shape(body_op.Unsqueeze(next_iteration, [0]), *body_op.sizes(item))
    next_flat = body_op.Concat(flat, body_op.Reshape(item, [-1]), axis=0)
    return [_Carried(empty_vector, flat, next_flat), _Carried(empty_shape, shape, next_shape)]


def _write_while(op: LoweringBuilder, body_op: LoweringBuilder, body: ir.Graph, carried: list[_Carried]) -> list[Value]:
    """Moves the body from the Loop to a new While in front of it, and returns the outputs of that."""
    body_outputs = [body_op.copy(value.body_output) for value in carried]
    body.inputs.clear()
    body.inputs.extend([value.body_input for value in carried])
    body.outputs.clear()
    body.outputs.extend(body_outputs)

    loop = op.anchor
    loop.attributes.pop("body")
    node = op.like_anchor("While", [value.initial for value in carried], {"body": body}, len(carried))
    loop.prepend(node)
    for output, value in zip(node.outputs, carried):
        output.type = value.body_input.type
        output.shape = value.body_input.shape
    return list(node.outputs)
