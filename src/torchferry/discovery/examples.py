"""Finds an example input for a model by running it on the proposals of `input_forms.py`.

Each form is tried at one size. Those that got furthest, in layers that ran, are then tried at other sizes. If a Linear
layer gets too few or too many features, the size is found by bisection.

Trials have a batch of two, as with one sample a noise level of shape [1] passes for one of shape [1, 1, 1, 1].
"""

from __future__ import annotations

import contextlib
import inspect
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchferry.compat.scope import Compat
from torchferry.core.errors import ConversionError
from torchferry.discovery import input_forms
from torchferry.discovery.input_forms import SIZE, Form
from torchferry.options import parsers
from torchferry.options.inputs import Arguments
from torchferry.sources import binding, pytree, signatures
from torchferry.sources.snapshot import Snapshot
from torchferry.verification.time_limit import time_limit

#: The seconds for all trials, and for one.
_MAX_SECONDS = 60
_TRIAL_SECONDS = 40
#: How many forms are tried at other sizes.
_MAX_RESIZED_FORMS = 6
#: The largest side or length that bisection goes up to, by the number of axes that have it.
_LARGEST_SIZE = {1: 2**18, 2: 2**10, 3: 2**8}
#: A parameter with one of these types is a setting, which no trial can choose for the user.
_SETTINGS = (bool, int, float, str, "bool", "int", "float", "str")


@dataclass
class Example:
    """An input that the model has accepted in a trial run."""

    #: The values of --input that give it, such as `x=1x3x64x64`.
    specs: list[str]
    values: dict[str, Any]
    #: Whether a side or a length in it was chosen by us, and not dictated by a layer's weights.
    has_chosen_size: bool


@dataclass
class _Trial:
    """How far the model got with one proposed input."""

    is_accepted: bool = False
    layers_run: int = 0
    #: How many features too many a Linear layer was given.
    surplus: int = 0
    error: str = ""


def infer(model: torch.nn.Module, compat: Compat, prefers_small: bool) -> Example | None:
    """None if no input was found. The model is left as it was."""
    names = _input_names(model)
    if not names or isinstance(model, torch.jit.ScriptModule) or not input_forms.layers_with_weights(model):
        return None
    with _Search(model, compat, names).watching() as search:
        proposals = input_forms.proposals(model, names)
        for batch in (2, 1):
            for forms, size in search.accepted(proposals, batch, prefers_small):
                if batch == 2 and search.run(forms, 1, size).is_accepted:
                    batch = 1
                specs = _specs(names, forms, batch, size)
                return Example(specs, parsers.inputs(specs)[1], any(SIZE in form.shape for form in forms))
    return None


def call_model(model: torch.nn.Module, arguments: Arguments, compat: Compat) -> Any:
    """Calls it for inference, and once more if a repair can cure the first failure."""
    with contextlib.suppress(NotImplementedError):  # an exported program has one mode only
        model.eval()
    while True:
        try:
            with torch.no_grad(), compat.running():
                return model(*arguments.args, **arguments.kwargs)
        except Exception as error:
            if not compat.repair_after(error):
                raise


def _input_names(model: torch.nn.Module) -> list[str]:
    """The required parameters of `forward`, or else its first. It is empty if they cannot all be tensors."""
    parameters = signatures.named(binding.parameters(model))
    required = [parameter for parameter in parameters if parameter.default is inspect.Parameter.empty]
    if any(parameter.annotation in _SETTINGS for parameter in required):
        return []
    return [parameter.name for parameter in required or parameters[:1]]


def _specs(names: Sequence[str], forms: Sequence[Form], batch: int, size: int) -> list[str]:
    specs = []
    for name, form in zip(names, forms):
        spec = f"{name}={'x'.join(map(str, form.sized(batch, size)))}"
        if form.dtype != "float32" or len(form.shape) == 1:  # a bare number would be a literal
            spec += f":{form.dtype}"
        specs.append(spec)
    return specs


class _Search:
    """The trials on one model."""

    def __init__(self, model: torch.nn.Module, compat: Compat, names: Sequence[str]) -> None:
        self._model = model
        self._compat = compat
        self._names = names
        self._trial = _Trial()
        self._deadline = time.monotonic() + _MAX_SECONDS
        self._dtype = next(own.dtype for layer in input_forms.layers_with_weights(model) for own in layer.parameters())

    @contextlib.contextmanager
    def watching(self) -> Iterator[_Search]:
        with contextlib.ExitStack() as hooks:
            for layer in input_forms.layers_with_weights(self._model):
                hooks.enter_context(layer.register_forward_pre_hook(self._before_layer))
                hooks.enter_context(layer.register_forward_hook(self._after_layer))
            self._snapshot = Snapshot(self._model)
            yield self

    def _before_layer(self, layer: torch.nn.Module, args: tuple[Any, ...]) -> None:
        if isinstance(layer, torch.nn.Linear) and args and torch.is_tensor(args[0]) and args[0].dim():
            self._trial.surplus = args[0].shape[-1] - layer.in_features

    def _after_layer(self, *_: Any) -> None:
        self._trial.layers_run += 1

    def accepted(
        self, proposals: Sequence[tuple[Form, ...]], batch: int, prefers_small: bool
    ) -> Iterator[tuple[tuple[Form, ...], int]]:
        sizes = {forms: input_forms.sizes_for(forms, self._model, prefers_small) for forms in proposals}
        trials = {}
        for forms in proposals:
            trials[forms] = self.run(forms, batch, sizes[forms][0])
            if trials[forms].is_accepted:
                yield forms, sizes[forms][0]
            if trials[forms].layers_run and not trials[forms].error:
                break  # It ran to the end, and gave NaN. The form is right, and the size is not.
        resizable = [forms for forms in trials if SIZE in forms[0].shape]
        for forms in sorted(resizable, key=lambda forms: -trials[forms].layers_run)[:_MAX_RESIZED_FORMS]:
            has_surplus = False
            for size in sizes[forms][1:]:
                trial = self.run(forms, batch, size)
                if trial.is_accepted:
                    yield forms, size
                if trial.layers_run and trial == trials[forms] and re.search(r"\d", trial.error):
                    break  # it names the very same numbers, so the size is not what is wrong
                has_surplus |= bool(trial.surplus)
            if has_surplus:
                yield from ((forms, size) for size in self._bisected(forms, batch))

    def _bisected(self, forms: tuple[Form, ...], batch: int) -> Iterator[int]:
        """A failure that is not at a Linear layer is taken to mean that the size is too small."""
        low = 1
        high = _LARGEST_SIZE[forms[0].shape.count(SIZE)]
        while low <= high:
            size = min(2 * low, (low + high) // 2)
            trial = self.run(forms, batch, size)
            if trial.is_accepted:
                yield size
            if trial.surplus > 0:
                high = size - 1
            else:
                low = size + 1

    def run(self, forms: Sequence[Form], batch: int, size: int) -> _Trial:
        self._trial = _Trial()
        if time.monotonic() > self._deadline:
            return self._trial
        self._compat.diagnostics.working_on(lambda: f"Finding an example input: size {size}")
        try:
            call = binding.bind(self._model, parsers.inputs(_specs(self._names, forms, batch, size))[1])
            tensors = [tensor.to(self._dtype) if tensor.is_floating_point() else tensor for _, tensor in call.tensors()]
            with time_limit(_TRIAL_SECONDS):
                result = call_model(self._model, call.with_tensors(tensors), self._compat)
            outputs = [torch.as_tensor(output) for _, output in pytree.output_tensors(result)]
            # Code that divides by `side - 1` runs on a size that is too small, and gives NaN.
            self._trial.is_accepted = bool(outputs) and not any(output.isnan().any() for output in outputs)
        except ConversionError as error:
            if error.where:  # the model needs a package that is missing, whatever its input
                raise
        except (Exception, SystemExit) as error:  # a model rejects an input in any way that it likes
            self._trial.error = str(error)
        finally:
            self._snapshot.restore()
        return self._trial
