"""Tells the `BoundModel` what a trace wrote to the model and to its arguments, for the warnings about state.

A plain run can hide a write. `self.peak = torch.maximum(self.peak, x.max())` leaves the same number behind unless `x`
is large, and so looks like a cache. A trace shows that the new value is computed from the input's values. And since
every path is traced, the traces also show the writes that only some inputs lead to.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from torchferry.capture.ir import values
from torchferry.capture.ir.values import Value
from torchferry.capture.symbolic.guards import CallFrame
from torchferry.capture.symbolic.sym_node import expression, is_symbolic
from torchferry.capture.tracer.dispatch_mode import Recorder
from torchferry.compat import torch_private
from torchferry.core.arrays import Feed
from torchferry.shapes import expr
from torchferry.sources.bound_model import BoundModel, TracedCall

#: The operators whose result tells only of their operand's shape.
_SHAPE_OPS = ("Shape", "Size")


def report_writes(bound_model: BoundModel, recorder: Recorder, feed: Feed, inputs: Sequence[torch.Tensor]) -> None:
    """For the end of a traced call on `inputs`, before the snapshot is restored."""
    roots = [root.tensor for root in dict.fromkeys(recorder.aliases.written_roots) if root.tensor is not None]
    storages = {torch_private.storage_identity(tensor) for tensor in roots}
    for (name, array), tensor in zip(feed.items(), inputs):
        if torch_private.storage_identity(tensor) in storages or tensor.shape != array.shape:
            bound_model.changed_arguments[name] = None

    snapshot = bound_model.snapshot
    call = TracedCall(feed, recorder.guards.was_forced, snapshot.writes(storages), set())
    for name, place in list(call.writes.items()):
        if _holds_input_values(recorder, snapshot.leaves_at(place)):
            call.holding_input_values.add(name)
        elif not call.was_forced and any(map(is_symbolic, torch_private.tree_leaves(place.step))):
            del call.writes[name]  # A plain run shows this entry of a dict, under its real key.
    bound_model.traced_calls.append(call)


def _holds_input_values(recorder: Recorder, leaves: Iterable[Any]) -> bool:
    """Whether one of these depends on the values in an input, and not just on its sizes."""
    pending: list[Value] = []
    for leaf in leaves:
        if is_symbolic(leaf) and expr.is_data_dependent(expression(leaf)):
            return True
        if isinstance(leaf, torch.Tensor):
            state = recorder.aliases.state_of(leaf)
            pending += [value for value in (state.value, state.root.value) if value is not None]
    joined = _joined_results(recorder.guards.frames[0]) if pending else {}
    seen = set()
    while pending:
        value = pending.pop()
        if value in seen or value.node.op in _SHAPE_OPS:
            continue
        seen.add(value)
        if value.node.op == values.INPUT:
            return True
        if value in joined:
            pending.append(joined[value])
        pending += [*values.operands(value.node), *values.subgraph_results(value.node)]
    return False


def _joined_results(frame: CallFrame) -> dict[Value, Value]:
    """What each join placeholder stands for in this trace."""
    joined = dict(zip(frame.call_exit.joins, frame.call_exit.results))
    for step in frame.steps:
        if isinstance(step, CallFrame):
            joined |= _joined_results(step)
    return joined
