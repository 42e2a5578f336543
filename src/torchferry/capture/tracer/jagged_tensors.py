"""Traces jagged nested tensors as the dense tensors inside them.

The model gets real nested tensors. Each operator on them runs twice: as it is, untraced, which gives PyTorch's own
errors and the nested result; and as its handler in `ops/jagged.py`, traced, which gives the values for that result.

This module keeps this true: the values and offsets inside each nested tensor are tracked tensors. The nested tensor
itself holds a refused value, so whatever takes it for a dense one is refused.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchferry.capture import refusals
from torchferry.capture.ir.values import REFUSED, Node
from torchferry.capture.ops import jagged
from torchferry.capture.symbolic.sym_node import hint
from torchferry.capture.tracer.operator_call import Args, Kwargs, OperatorCall
from torchferry.compat import nested_private
from torchferry.compat.torch_private import tree_leaves, tree_map

if TYPE_CHECKING:
    from torchferry.capture.tracer.dispatch_mode import Recorder

#: torch's C++ asks a nested tensor for these through the dispatcher. The model's own code asks the function mode.
_QUERIES = {"dim", "sym_size", "size", "sym_stride", "sym_numel", "numel", "sym_storage_offset", "prim::layout"}
_QUERIES |= {"is_contiguous", "sym_is_contiguous", "is_non_overlapping_and_dense", "is_same_size"}
#: A nested tensor runs these in Python, so no operator of their name is dispatched.
_PYTHON_FUNCTIONS = (torch.nn.functional.scaled_dot_product_attention, torch.flatten, Tensor.flatten)
#: These would give the model the example's numbers.
_REFUSED_FUNCTIONS = (Tensor.numel, torch.numel, Tensor.stride, Tensor.storage_offset, Tensor.data_ptr, Tensor.tolist)


def are_involved(types: Any) -> bool:
    """Whether there is a jagged tensor among the classes that torch passes to a mode."""
    return any(map(nested_private.is_jagged_type, types))


def _is_jagged(value: Any) -> bool:
    return nested_private.is_jagged_type(type(value))


def call_function(recorder: Recorder, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Handles a call that the function mode sees."""
    if function in (Tensor.shape.__get__, Tensor.size):
        return _size(recorder, *args, **kwargs)
    if function in _REFUSED_FUNCTIONS:
        raise refusals.jagged_operator(function.__name__, recorder.guards.current_origin())
    if function in _PYTHON_FUNCTIONS:
        return _record(recorder, function, function.__name__, jagged.HANDLERS[function.__name__], args, kwargs)
    return function(*args, **kwargs)


def record(recorder: Recorder, call: OperatorCall) -> Any:
    """Handles a call that the dispatch mode sees."""
    # On first use in a process, torch makes itself a placeholder on the meta device.
    is_placeholder = call.name == "detach" and nested_private.values_of(call.args[0]).is_meta
    if call.name in _QUERIES or is_placeholder:
        with recorder.paused(), recorder:
            return call.run()
    if call.name == "_nested_view_from_jagged":
        return _construct(recorder, call)
    handler = jagged.HANDLERS.get(call.name)
    if call.has_tag(torch.Tag.pointwise):
        handler = jagged.elementwise
    call = call.with_defaults()
    if handler is jagged.elementwise and call.written_parameters():
        _trace(recorder, call.operator, call.name, handler, call.args, call.kwargs)
        return call.args[0]
    return _record(recorder, call.operator, call.name, handler, call.args, call.kwargs)


def _size(recorder: Recorder, nested: Tensor, dim: int | None = None) -> Any:
    """The ragged size is torch's own placeholder, which is no number."""
    ragged_axis = nested_private.ragged_axis_of(nested)
    [border_count] = recorder.sizes(_offsets_of(nested))
    sizes = [border_count - 1, *recorder.sizes(nested_private.values_of(nested))]
    sizes[ragged_axis] = nested.size(ragged_axis)
    return torch.Size(sizes) if dim is None else sizes[dim]


def _offsets_of(nested: Any) -> Tensor:
    return nested.offsets()


def _construct(recorder: Recorder, call: OperatorCall) -> Any:
    values, offsets, _, lengths, *_ = call.with_defaults().args
    if lengths is not None:
        raise refusals.jagged_gaps(recorder.guards.current_origin())
    nested = call.run()
    _track(recorder, nested, values, offsets)
    return nested


def _record(
    recorder: Recorder, operator: Any, name: str, handler: jagged.Handler | None, args: Args, kwargs: Kwargs
) -> Any:
    # The handler goes first, since the real operator may cache the longest length.
    traced = _trace(recorder, operator, name, handler, args, kwargs)
    with recorder.untraced():
        with recorder.paused(), recorder:
            real = _run(operator, args, kwargs)
        offsets = _offsets_of(next(filter(_is_jagged, tree_leaves((args, kwargs)))))
        is_sequence = isinstance(real, list | tuple)
        results = []
        for real_result, result in zip(real if is_sequence else [real], traced if is_sequence else [traced]):
            dense = nested_private.values_of(real_result) if _is_jagged(real_result) else real_result
            if (dense.shape, dense.dtype) != (result.shape, result.dtype) and not recorder.guards.was_forced:
                raise refusals.jagged_operator(name, recorder.guards.current_origin())
            if _is_jagged(real_result):
                _track(recorder, real_result, result, offsets)
                result = real_result
            results.append(result)
    return type(real)(results) if is_sequence else results[0]


def _run(operator: Any, args: Args, kwargs: Kwargs) -> Any:
    plain_args, plain_kwargs = tree_map(hint, (args, kwargs))
    if operator not in _PYTHON_FUNCTIONS:
        return operator(*plain_args, **plain_kwargs)
    nested = next(filter(_is_jagged, tree_leaves((args, kwargs))))
    return nested.__torch_function__(operator, (type(nested),), plain_args, plain_kwargs)


def _trace(
    recorder: Recorder, operator: Any, name: str, handler: jagged.Handler | None, args: Args, kwargs: Kwargs
) -> Any:
    def run_handler(handler: Callable[..., Any]) -> Any:
        dense_args, dense_kwargs = tree_map(functools.partial(_as_parts, recorder), (args, kwargs))
        return handler(operator, *dense_args, **dense_kwargs)

    result = None if handler is None else recorder.record_as(None, run_handler, [handler], {})
    if result is None:
        raise refusals.jagged_operator(name, recorder.guards.current_origin())
    return result


def _as_parts(recorder: Recorder, value: Any) -> Any:
    if not _is_jagged(value):
        return value
    values = nested_private.values_of(value)
    offsets = _offsets_of(value)

    def default_length() -> Any:
        """PyTorch pads to the longest length only where it knows that already, and else to the number of rows."""
        marker = nested_private.longest_marker_of(value)
        if marker is None:
            return values.shape[nested_private.ragged_axis_of(value) - 1]
        with recorder.untraced():
            is_given_by_model = recorder.aliases.state_of(marker).created_at > 0
        return marker.shape[0] if is_given_by_model else offsets.diff().max().item()

    return jagged.Jagged(values, offsets, nested_private.ragged_axis_of(value), default_length)


def _track(recorder: Recorder, nested: Tensor, values: Tensor, offsets: Tensor) -> None:
    nested_private.set_parts(nested, values, offsets)
    aliases = recorder.aliases
    parts = [aliases.read(aliases.state_of(part)) for part in (values, offsets)]
    node = Node(REFUSED, attrs={"error": refusals.jagged_result(recorder.guards.current_origin())})
    [value] = recorder.builder.intern_node((REFUSED, *parts), node, [(parts[0].dtype, (None, *parts[0].dims))])
    aliases.bind(nested, value)
    # No join may stand for it, as that would hide its parts. A tensor that counts as old is described by its value.
    aliases.state_of(nested).created_at = 0
