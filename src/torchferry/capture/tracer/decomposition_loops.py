"""Records the loops of recipes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.ir.builder import INT64
from torchferry.capture.ops.repeating import Step, unrolled
from torchferry.capture.symbolic.sym_node import expression, hint
from torchferry.capture.tracer.dispatch_mode import Recorder

_UNROLLED = 12  # turns up to which no Loop is written, as every target runs straight code


def record(recorder: Recorder, count: Any, step: Step, *state: Tensor) -> Sequence[Tensor]:
    op, aliases = recorder.builder, recorder.aliases
    with recorder.untraced():
        turns = int(hint(count))
        is_fixed = not recorder.depends_on_inputs(count)
    if (is_fixed and turns <= _UNROLLED) or any(x.is_complex() for x in state):
        return unrolled(range(int(count)), step, state)
    with recorder.untraced():
        first = [aliases.value_of(x) for x in state]
        carried = op.carried((step.__code__, *first), [(x.dtype, x.dims) for x in first])
        stand_ins = [torch.tensor(0), *(x.clone() for x in state)]
        for tensor, term in zip(stand_ins, carried):
            aliases.bind(tensor, term)
    following = step(*stand_ins)
    with recorder.untraced():
        body = [op.literal(True), *(aliases.value_of(x) for x in following)]
        limit = op.cast(aliases.value_of(count) if isinstance(count, Tensor) else expression(count), INT64)
    with recorder.paused():
        results = [x.clone() for x in (unrolled(range(1, turns), step, following) if turns else state)]
    with recorder.untraced():
        for tensor, term in zip(results, op.loop(limit, carried, first, body)):
            aliases.bind(tensor, term)
    return results
