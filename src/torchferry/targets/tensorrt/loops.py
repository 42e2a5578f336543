"""Rewrites each Loop in the form that TensorRT's parser reads rightly.

The parser takes less than ONNX allows, and some of the rest it takes without an error, and gets wrong:

- A state keeps its shape. One that is only appended to becomes a scan output, which is joined after the loop:

      Loop(n, s): s = Concat(s, item)      becomes      Concat(s, *(Loop(n): yield item))

- A scan output has the length of the trip count, even if the loop ends early. So the iterations are counted, and the
  output is cut to that length. Without a trip count it has no length at all, and the loop is refused.
- The body gets its iteration number only if there is a trip count, and its condition only if there is a first one.

The builder of TensorRT-RTX fails on a Loop inside an If, which is how capture writes the first test of a `while`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing, operators
from torchferry.graph.builder import Builder, Value, before_copies, constant, constant_value, shape_of
from torchferry.lower import OpsetTarget
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.restrictions import no_remedy
from torchferry.lower.target import PendingNode, Restriction
from torchferry.optimize.patterns import made_by, nodes_of
from torchferry.targets.int32 import INT32_MAX
from torchferry.targets.tensorrt import rewiring


class _State(NamedTuple):
    """A value that a loop carries, as its body gets it and gives it."""

    before: Value
    after: Value

    @property
    def concatenation(self) -> Any:
        """The Concat that makes the next state of this one, if there is one."""
        node = made_by(before_copies(self.after), "Concat")
        if node is None or len(node.inputs) < 2 or self.before not in node.inputs:
            return None
        return node

    @property
    def changes_shape(self) -> bool:
        """Whether that is known. A size of which nothing is known counts as constant."""
        sizes = zip(shape_of(self.before) or (), shape_of(self.after) or ())
        return self.concatenation is not None or any(None not in pair and pair[0] != pair[1] for pair in sizes)

    @property
    def is_only_appended_to(self) -> bool:
        """Whether each iteration adds pieces of fixed lengths, and none reads the state."""
        node = self.concatenation
        if node is None or node.inputs[0] is not self.before:
            return False
        axis = node.attributes.get_int("axis")
        if not all(piece.shape is not None and isinstance(piece.shape[axis], int) for piece in node.inputs[1:]):
            return False
        return len(self.before.uses()) == 1 and not self.before.is_graph_output() and _is_only_returned(node.outputs[0])


def _is_only_returned(value: Value) -> bool:
    """Whether it is one output of its graph, perhaps through copies, and nothing else."""
    if value.is_graph_output():
        return not value.uses()
    readers = value.consumers()
    return len(readers) == 1 and readers[0].op_type == "Identity" and _is_only_returned(readers[0].outputs[0])


def _states(loop: PendingNode) -> list[_State]:
    body = loop.attrs["body"]
    return [_State(*pair) for pair in zip(body.inputs[2:], body.outputs[1:])]


def _has_trip_count(loop: PendingNode) -> bool:
    """The parser takes the largest int32, or more, for none."""
    known = constant_value(loop.input(0))
    return loop.input(0) is not None and (known is None or known.item() < INT32_MAX)


def _may_end_early(loop: PendingNode) -> bool:
    if loop.input(1) is None:
        return False
    body = loop.attrs["body"]
    goes_on = before_copies(body.outputs[0])
    return not (_is_true(loop.input(1)) and (goes_on is body.inputs[1] or _is_true(goes_on)))


def _is_true(condition: Value | None) -> bool:
    known = constant_value(condition)
    return known is not None and bool(known.all())


def _collects(loop: PendingNode) -> bool:
    """Whether it has a scan output, or will have one."""
    states = _states(loop)
    return loop.output_count > len(states) or any(state.is_only_appended_to for state in states)


def _collects_until_exit(loop: PendingNode) -> bool:
    return _collects(loop) and _may_end_early(loop)


def _is_cut_to_count(loop: PendingNode) -> bool:
    return bool(loop.attrs["body"].meta.get(_CUT_TO_COUNT))


def _reads_missing_input(loop: PendingNode) -> bool:
    iteration, condition, *_ = loop.attrs["body"].inputs
    return bool((iteration.uses() and not _has_trip_count(loop)) or (condition.uses() and loop.input(1) is None))


#: A key in the `meta` of a body: whether its loop's scan outputs are cut to the number of iterations.
_CUT_TO_COUNT = "cut_to_count"
_ONE_SHAPE = "its state must keep its shape"

RESTRICTIONS = [
    Restriction(
        ["Loop"],
        _ONE_SHAPE,
        lambda loop: any(state.changes_shape and not state.is_only_appended_to for state in _states(loop)),
        no_remedy,
    ),
    Restriction(
        ["Loop"],
        "it collects results only up to a known number of iterations",
        lambda loop: _collects(loop) and not _has_trip_count(loop),
        no_remedy,
    ),
    Restriction(["Loop"], _ONE_SHAPE, lambda loop: any(state.changes_shape for state in _states(loop))),
    Restriction(
        ["Loop"],
        "it pads what it collects if it ends early",
        lambda loop: _collects_until_exit(loop) and not _is_cut_to_count(loop),
    ),
    Restriction(["Loop"], "its body reads a count or a condition that it is not given", _reads_missing_input),
]
#: For the releases in which no shape may depend on data.
NO_EARLY_EXIT = Restriction(["Loop"], "it collects no results if it may end early", _collects_until_exit, no_remedy)


def absorb_first_tests(model: ir.Model) -> None:
    """In a canonical graph, turns `If(test, then: Loop(True, x), else: x)` into `Loop(test, x)`."""
    for node in nodes_of(model, "If"):
        entered = node.attributes["then_branch"].as_graph()
        skipped = node.attributes["else_branch"].as_graph()
        if len(entered) != 1 or entered[0].op_type != "Loop" or not _is_true(entered[0].inputs[1]):
            continue
        loop = entered[0]
        initial_values = dict(zip(loop.outputs, loop.inputs[2:]))
        results = list(entered.outputs)
        if any(initial_values.get(y) is not before_copies(x) for y, x in zip(results, skipped.outputs)):
            continue
        entered.outputs.clear()
        entered.remove(loop)
        node.prepend(loop)
        loop.replace_input_with(1, Builder(loop).Reshape(node.inputs[0], np.zeros(0, np.int64)))
        editing.replace(node, results)
    editing.clean_up(model)


def rewrite(node: ir.Node, target: OpsetTarget) -> None:
    """Repairs a lowered Loop that the restrictions have let through."""
    loop = _as_pending(node)
    body = loop.attrs["body"]
    may_end_early = _may_end_early(loop)
    _drop_needless_condition(node, may_end_early, target)

    for state in _states(loop):
        if state.is_only_appended_to:
            node = _collect_instead_of_appending(node, state, target)
    loop = _as_pending(node)
    if body.inputs[0].uses() and not _has_trip_count(loop):
        node = _with_counter(node, target)
        body.inputs[0].replace_all_uses_with(body.inputs[2])
    elif _collects(loop) and may_end_early:
        node = _with_counter(node, target)
        for stacked in node.outputs[len(body.inputs) - 2 :]:
            op = rewiring.behind(stacked, target)
            editing.replace(op.anchor, [op.Slice(stacked, [0], op.Unsqueeze(node.outputs[0], [0]), [0])])
        body.meta[_CUT_TO_COUNT] = True


def _as_pending(node: ir.Node) -> PendingNode:
    return PendingNode(node.op_type, list(node.inputs), operators.attribute_values(node), len(node.outputs))


def _drop_needless_condition(node: ir.Node, may_end_early: bool, target: OpsetTarget) -> None:
    """While the body runs, its condition is true. A loop without state keeps its first one, as it needs two inputs."""
    body = node.attributes["body"].as_graph()
    if not may_end_early:
        op = rewiring.at_output(body, 0, node, target)
        op.anchor.replace_input_with(0, constant(np.array(True)))
    if not body.inputs[1].is_graph_output():
        body.inputs[1].replace_all_uses_with(constant(np.array(True)))
    if not may_end_early and len(node.inputs) > 2:
        node.replace_input_with(1, None)


def _collect_instead_of_appending(node: ir.Node, state: _State, target: OpsetTarget) -> ir.Node:
    """Returns the loop that replaces `node`. It lacks the state, and has a further scan output."""
    body = node.attributes["body"].as_graph()
    position = list(body.inputs).index(state.before)
    concatenation = state.concatenation
    body_op = LoweringBuilder(concatenation, target)
    axis = concatenation.attributes.get_int("axis") % body_op.rank(concatenation.inputs[1])
    piece = body_op.Concat(*concatenation.inputs[1:], axis=axis)
    body.outputs.append(body_op.copy(piece))
    body.outputs.remove(state.after)
    concatenation.replace_input_with(0, None)
    body.inputs.remove(state.before)

    inputs = list(node.inputs)
    initial = inputs.pop(position)
    if len(inputs) == 2 and inputs[1] is None:
        inputs[1] = constant(np.array(True))
    outputs = list(node.outputs)
    joined = outputs.pop(position - 2)
    stacked = Value(type=piece.type, shape=ir.Shape([None, *piece.shape]))

    op = rewiring.behind(joined, target)
    assert initial is not None
    sizes = op.sizes(initial)
    sizes[axis] = op.Mul(op.size(stacked, 0), piece.shape[axis])
    in_order = op.Transpose(stacked, perm=[*range(1, axis + 1), 0, *range(axis + 1, len(sizes) + 1)])
    # Without allowzero, a length of 0 copies the number of iterations, which is then 0 too.
    appended = op.Reshape(in_order, op.shape(*sizes), allowzero=1 if target.opset >= 14 else None)
    editing.replace(op.anchor, [op.Concat(initial, appended, axis=axis)])
    return _rebuilt(node, inputs, [*outputs, stacked], target)


def _with_counter(node: ir.Node, target: OpsetTarget) -> ir.Node:
    """Returns the loop that replaces `node`, whose first state counts the iterations."""
    body = node.attributes["body"].as_graph()
    zero = constant(np.array(0, np.int64))
    before = Value(name="count", type=zero.type, shape=zero.shape)
    body.inputs.insert(2, before)
    body.outputs.insert(1, LoweringBuilder(body[0], target).Add(before, 1))
    final = Value(type=zero.type, shape=zero.shape)
    return _rebuilt(node, [*node.inputs[:2], zero, *node.inputs[2:]], [final, *node.outputs], target)


def _rebuilt(node: ir.Node, inputs: list[Any], outputs: list[Value], target: OpsetTarget) -> ir.Node:
    """Moves the body to a new Loop, whose results take the place of `outputs`."""
    body = node.attributes.pop("body").as_graph()
    new = LoweringBuilder(node, target).like_anchor("Loop", inputs, {"body": body}, len(outputs))
    node.prepend(new)
    for old, result in zip(outputs, new.outputs):
        result.name = old.name
        result.type = old.type
        result.shape = old.shape
        old.replace_all_uses_with(result, replace_graph_outputs=True)
    assert node.graph is not None
    node.graph.remove(node, safe=True)
    return new
