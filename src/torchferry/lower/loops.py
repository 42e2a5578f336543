"""ONNX's Loop as the plain while loop that engines have."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Value, constant
from torchferry.lower.rules import LoweringBuilder, T
from torchferry.lower.target import OpsetTarget


def as_whiles(model: ir.Model, target: OpsetTarget) -> None:
    for node in list(model.graph.all_nodes()):
        if node.op_type == "Loop":
            _as_while(node, target)
    editing.clean_up(model)


def _as_while(loop: ir.Node, target: OpsetTarget) -> None:
    """A While carries its condition first. What a Loop stacks is appended to a vector, beside its shape."""
    body, (limit, going, *starts) = (
        loop.attributes["body"].as_graph(),
        [*loop.inputs, None, None][: max(len(loop.inputs), 2)],
    )
    (turn, was_going, *carried), (goes_on, *results) = body.inputs, body.outputs
    states, stacked = results[: len(starts)], results[len(starts) :]
    turn.type, turn.shape, was_going.type = ir.TensorType(T.INT64), ir.Shape([]), ir.TensorType(T.BOOL)
    body.append(end := LoweringBuilder(loop, target).like_anchor("Identity", [goes_on]))
    op, inner = LoweringBuilder(loop, target), LoweringBuilder(end, target)

    def condition(builder: LoweringBuilder, flag: Value | None, count: Value) -> Value:
        tests = [builder.Reshape(flag, [])] if going and flag else []
        tests += [builder.Less(count, builder.Reshape(limit, []))] if limit else []
        return builder.And(*tests) if len(tests) > 1 else tests[0] if tests else constant(np.array(True))

    zero, next_turn = constant(np.array(0, np.int64)), inner.Add(turn, 1)
    firsts, inputs = [condition(op, going, zero), zero, *starts], [was_going, turn, *carried]
    nexts = [condition(inner, goes_on, next_turn), next_turn, *states]
    for item in stacked:
        assert item.dtype is not None and item.shape is not None
        sizes = np.array([size if isinstance(size, int) else 0 for size in item.shape], np.int64)
        firsts += [constant(np.zeros(0, item.dtype.numpy())), constant(np.append(0, sizes))]
        inputs += [
            flat := Value(type=item.type, shape=ir.Shape([None])),
            Value(type=turn.type, shape=ir.Shape([len(sizes) + 1])),
        ]
        shape = inner.shape(inner.Unsqueeze(next_turn, [0]), *inner.sizes(item))
        nexts += [inner.Concat(flat, inner.Reshape(item, [-1]), axis=0), shape]
    for old, new in (body.inputs, inputs), (body.outputs, list(map(inner.copy, nexts))):
        old.clear()
        old.extend(new)
    loop.attributes.pop("body")
    loop.prepend(node := op.like_anchor("While", firsts, {"body": body}, len(firsts)))
    for output, value in zip(node.outputs, inputs):
        output.type, output.shape = value.type, value.shape
    _, _, *finals = node.outputs
    vectors = finals[len(states) :]
    stacks = [op.Reshape(flat, shape, allowzero=1) for flat, shape in zip(vectors[::2], vectors[1::2])]
    editing.replace(loop, [*finals[: len(states)], *stacks])
