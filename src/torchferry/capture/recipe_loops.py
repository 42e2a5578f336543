"""Records the loops of recipes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.operators.repeating import Step, unrolled
from torchferry.capture.recorder import Recorder
from torchferry.capture.scalars import expression, hint
from torchferry.capture.tape import INT64

_UNROLLED = 12  # turns up to which no Loop is written, as every target runs straight code


def record(recorder: Recorder, count: Any, step: Step, *state: Tensor) -> Sequence[Tensor]:
    op, memory = recorder.tape, recorder.memory
    with recorder.aside():
        turns = int(hint(count))
        is_fixed = not recorder.is_live(count)
    if (is_fixed and turns <= _UNROLLED) or any(x.is_complex() for x in state):
        return unrolled(range(int(count)), step, state)
    with recorder.aside():
        first = [memory.term(x) for x in state]
        carried = op.carried((step.__code__, *first), [(x.dtype, x.dims) for x in first])
        stand_ins = [torch.tensor(0), *(x.clone() for x in state)]
        for tensor, term in zip(stand_ins, carried):
            memory.bind(tensor, term)
    following = step(*stand_ins)
    with recorder.aside():
        body = [op.literal(True), *(memory.term(x) for x in following)]
        limit = op.cast(memory.term(count) if isinstance(count, Tensor) else expression(count), INT64)
    with recorder.resting():
        results = [x.clone() for x in (unrolled(range(1, turns), step, following) if turns else state)]
    with recorder.aside():
        for tensor, term in zip(results, op.loop(limit, carried, first, body)):
            memory.bind(tensor, term)
    return results
