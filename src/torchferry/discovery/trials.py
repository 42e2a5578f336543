"""Runs the models that fit, with the checkpoint's weights, to see which of them compute the same."""

from __future__ import annotations

import collections
import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from torchferry.compat.scope import Compat
from torchferry.discovery import examples, sandbox
from torchferry.discovery.building import Builder, describe_failure
from torchferry.discovery.recipes import ArgumentPath, Recipe
from torchferry.sources import binding, pytree
from torchferry.sources.binding import Call

#: Two orders of the same float32 arithmetic differ by less than this share of an output's largest value.
_TOLERANCE = 1e-5
#: The CPU seconds that may go on finding no input for one class. It may have a fit for each of a hundred configs.
_MAX_SECONDS_LOST = 5


@dataclass
class Trial:
    """One run of one model."""

    outputs: list[torch.Tensor] = field(default_factory=list)
    #: Why it could not be run.
    error: str | None = None
    #: The fields that it read from its config objects, when it was built or run.
    read: dict[ArgumentPath, None] = field(default_factory=dict)

    def agrees_with(self, other: Trial) -> bool:
        """Models that could not be run are not known to agree."""
        if self.error or other.error or len(self.outputs) != len(other.outputs):
            return False
        return all(map(_is_close, self.outputs, other.outputs))


def _is_close(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape or not first.numel():
        return first.shape == second.shape
    first = first.to(torch.complex128)
    scale = float(first.abs().nan_to_num(0, 0).max())
    return torch.allclose(first, second.to(first.dtype), rtol=0, atol=_TOLERANCE * scale, equal_nan=True)


class Trials:
    """The runs of one search. All models get the same inputs, if they accept them."""

    def __init__(
        self, compat: Compat, load: Callable[[torch.nn.Module], None], activate: Callable[[str], None], given: Any
    ) -> None:
        """`load` gives a model the weights, and `activate` makes a MODEL importable. `given` is the user's example."""
        self.activate = activate
        self._compat = compat
        self._load = load
        self._is_given = given is not None
        self._examples = [] if given is None else [given]
        #: The classes that have accepted an input. If one of them fails with other arguments, those are at fault.
        self._kinds_run: set[type] = set()
        self._seconds_lost: dict[type, float] = collections.defaultdict(float)
        self._trials: dict[tuple[str, ...], Trial] = {}

    def run(self, recipe: Recipe, builder: Builder, may_infer: bool = True) -> Trial:
        """With `may_infer`, a model that rejects the inputs so far gets its own."""
        key = (recipe.model, *recipe.argument_texts())
        if key not in self._trials:
            trial = self._trials[key] = Trial()
            self.activate(recipe.model)
            try:
                with sandbox.step(sandbox.RUN_SECONDS):
                    torch.manual_seed(0)
                    model = builder.construct(recipe, trial.read)
                    self._load(model)
                    kind = type(model)
                    trial.outputs = self._outputs(model, trial, may_infer and kind not in self._kinds_run)
                    self._kinds_run.add(kind)
            except (Exception, SystemExit) as error:
                trial.error = describe_failure(error)
        return self._trials[key]

    def has_own_input(self, recipe: Recipe, builder: Builder) -> bool:
        """Whether a model that rejects the inputs so far accepts another. One that rejects the user's is ruled out."""
        if self._is_given:
            return False
        afresh = Trials(self._compat, self._load, self.activate, None)
        afresh._seconds_lost = self._seconds_lost
        return not afresh.run(recipe, builder).error

    def _outputs(self, model: torch.nn.Module, trial: Trial, may_infer: bool) -> list[torch.Tensor]:
        failure: Exception = ValueError("No input was found that it accepts.")
        for example in self._examples:
            try:
                return self._call(model, binding.bind(model, example))
            except Exception as error:  # a model rejects an input in any way that it likes
                failure = error
        read = dict(trial.read)
        inferred = self._infer(model) if may_infer else None
        for path in trial.read.keys() - read.keys():  # a snapshot of the model reads every field of its config
            del trial.read[path]
        if inferred is None:
            raise failure
        # By position, as the next class may have other names for the same inputs.
        self._examples.append(tuple(inferred.values.values()))
        return self._call(model, binding.bind(model, self._examples[-1]))

    def _infer(self, model: torch.nn.Module) -> examples.Example | None:
        if self._seconds_lost[type(model)] > _MAX_SECONDS_LOST:
            return None
        start = time.process_time()
        example = examples.infer(model, self._compat, prefers_small=True)
        if example is None:
            self._seconds_lost[type(model)] += time.process_time() - start
        return example

    def _call(self, model: torch.nn.Module, call: Call) -> list[torch.Tensor]:
        arguments = copy.deepcopy(call.with_tensors([tensor for _, tensor in call.tensors()]))
        torch.manual_seed(0)
        result = examples.call_model(model, arguments, self._compat)
        return [torch.as_tensor(tensor) for _, tensor in pytree.output_tensors(result)]
