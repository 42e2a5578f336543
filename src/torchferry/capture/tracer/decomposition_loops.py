"""Records a loop in one of our decompositions, written with `ops.repeating.repeat`, as an ONNX Loop.

Only the first iteration is traced, on placeholders for the iteration number and the state. That gives the Loop's body.
The other iterations then run with the recorder paused, because the model needs the real result.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.ir.builder import INT64
from torchferry.capture.ops.repeating import Step, unrolled
from torchferry.capture.symbolic.sym_node import hint
from torchferry.capture.tracer.dispatch_mode import Recorder

#: A loop with a constant count of up to this many iterations is unrolled, since every target runs straight-line code.
MAX_UNROLLED_ITERATIONS = 12


def record(recorder: Recorder, count: Any, step: Step, *state: Tensor) -> Sequence[Tensor]:
    """Runs and records `state = step(iteration, *state)`, `count` times. The count is a number or a tensor."""
    with recorder.untraced():
        real_count = int(hint(count))
        is_constant_count = not recorder.depends_on_inputs(count)
    is_short = is_constant_count and real_count <= MAX_UNROLLED_ITERATIONS
    if is_short or any(x.is_complex() for x in state):  # A Loop cannot carry a complex value.
        return unrolled(range(int(count)), step, state)
    return _record_loop(recorder, count, real_count, step, state)


def _record_loop(recorder: Recorder, count: Any, real_count: int, step: Step, state: Sequence[Tensor]) -> list[Tensor]:
    op = recorder.builder
    aliases = recorder.aliases
    with recorder.untraced():
        initial = [aliases.value_of(x) for x in state]
        carried = op.loop_body_inputs((step.__code__, *initial), [(value.dtype, value.dims) for value in initial])
        placeholders = [torch.tensor(0), *(x.clone() for x in state)]
        for tensor, value in zip(placeholders, carried):
            aliases.bind(tensor, value)

    after_first_iteration = step(*placeholders)
    with recorder.untraced():
        keep_going = op.literal(True)
        body = [keep_going, *(aliases.value_of(x) for x in after_first_iteration)]
        trip_count = op.cast(recorder.translator.operand(count), INT64)

    with recorder.paused():
        final_state = state
        if real_count != 0:
            final_state = unrolled(range(1, real_count), step, after_first_iteration)
        results = [x.clone() for x in final_state]

    with recorder.untraced():
        for tensor, value in zip(results, op.loop(trip_count, carried, initial, body)):
            aliases.bind(tensor, value)
    return results
