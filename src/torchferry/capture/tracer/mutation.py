"""Records the operators that write to an argument, either in place or through `out=`.

No rule is written for such an operator. `x.add_(y)` is recorded as its functional form, `add(x, y)`, and the result is
then assigned to `x`: its value in the alias tracker, and its real contents by a copy.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchferry.capture import ops, refusals
from torchferry.capture.ir.dtypes import DTYPES
from torchferry.capture.tracer.aliasing import AliasTracker
from torchferry.capture.tracer.operator_call import Args, Kwargs, OperatorCall
from torchferry.capture.tracer.translation import Translator
from torchferry.compat.tensor_trees import tensors_in
from torchferry.compat.torch_private import tree_leaves

#: The type of `Recorder.record_as`, which traces a function in an operator's place.
RecordAs = Callable[[Any, Callable[..., Any], Args, Kwargs], Any]


def record(
    translator: Translator, record_as: RecordAs, call: OperatorCall, depends_on_inputs: bool, is_random: bool
) -> Any:
    """Carries out and records a call that writes to an argument, and returns what the model gets."""
    written = call.written_parameters()
    arguments = call.arguments_by_name()
    targets = tree_leaves([arguments.get(name) for name in written])
    writes_to_out = written[0] in call.kwargs
    # An operator such as `unsqueeze_` changes its argument's shape and not its memory. That is followed for a constant
    # too, because the tensor may be a view that is written to later.
    changes_view = call.has_tag(torch.Tag.inplace_view)

    functional = ops.functional_form(call.name, by_keyword=writes_to_out)
    needs_translation = changes_view or (depends_on_inputs and not is_random)
    if functional is None or not needs_translation:
        return _run_untranslated(translator, call, targets, depends_on_inputs, is_random)

    options = {name: value for name, value in call.kwargs.items() if name not in written}
    results = tree_leaves(record_as(call.operator, functional, call.args, options))
    for target, result in zip(targets, results):
        if changes_view or (writes_to_out and target.shape != result.shape):  # torch resizes an `out=` tensor.
            set_data(translator.aliases, target, result)
        else:
            _overwrite(translator.aliases, target, result)
    if len(targets) == 1:
        return targets[0]
    return tuple(targets)


def set_data(aliases: AliasTracker, target: Tensor, source: Tensor) -> None:
    """Carries out and records `target.data = source`, by which the target takes on the source's memory and shape."""
    aliases.rebind(target, source)
    with torch.inference_mode(target.is_inference()):
        if target.is_inference() == source.is_inference():
            target.data = source
        else:  # torch does not mix inference tensors with others here. A clone is of the target's kind.
            target.data = source.detach().clone()


def _overwrite(aliases: AliasTracker, target: Tensor, source: Tensor) -> None:
    """Carries out and records a write of the source's elements to the target's memory."""
    dims = aliases.dims(target)
    value = aliases.builder.cast(aliases.value_of(source), DTYPES.get(target.dtype))
    # This notes the shape constraint. It comes before the check below, so that a failing trace has it too.
    aliases.write(target, aliases.builder.expand(value, dims))
    if target.shape != source.shape:
        raise RuntimeError(f"A result of shape {source.shape} cannot be written to a tensor of shape {target.shape}.")
    target.copy_(source)


def _run_untranslated(
    translator: Translator, call: OperatorCall, targets: list[Any], depends_on_inputs: bool, is_random: bool
) -> Any:
    """Runs the real operator. Its targets stay constants if all its arguments are, and are refused otherwise."""
    aliases = translator.aliases
    result = call.run()
    if not depends_on_inputs:
        for target in tensors_in(targets):
            aliases.write(target, None)
        return result

    where = translator.guards.current_origin()
    error = refusals.random_numbers(call.name, where) if is_random else refusals.missing_operator(call.name, "", where)
    for target in tensors_in(targets):
        aliases.write(target, translator.refused_value(error, target, aliases.dims(target)))
    if not any(result is target for target in targets):
        translator.bind_refused(result, call.args, error)
    return result
