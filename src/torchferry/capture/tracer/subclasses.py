"""Traces through tensor subclasses that wrap other tensors, as torchao's quantized weights do.

Such a tensor has no memory of its own. Its class computes each function from the tensors inside:

    F.linear(x, weight)         the class runs  F.linear(x, weight.levels.float()) * weight.scale

That code is traced like the model's own, so only plain tensors reach the graph.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torchferry.capture.tracer.operator_call import OperatorCall
from torchferry.compat import torch_private, wrapper_tensors

if TYPE_CHECKING:
    from torchferry.capture.tracer.dispatch_mode import Recorder


def record(recorder: Recorder, call: OperatorCall) -> Any:
    """Traces what the wrappers among the arguments do for an operator. Returns NotImplemented if there are none."""
    wrappers = [x for x in call.leaves if wrapper_tensors.is_wrapper(x)]
    if not wrappers:
        return NotImplemented
    # Outside inference mode, torch takes a composite operator apart before the class sees it.
    composite = torch_private.composite_of(call.operator)
    if composite is not None:
        return recorder.record_composite(call, composite)
    types = tuple(dict.fromkeys(map(type, wrappers)))
    for wrapper in wrappers:
        arguments = (call.operator, types, call.args, call.kwargs)
        result = recorder.record_as(None, wrapper.__torch_dispatch__, arguments, {})
        if result is not NotImplemented:
            return result
    raise TypeError(f"{type(wrappers[0]).__name__} does not support {call.name}.")
