"""One call of a model with state, as a function from its inputs and its state to its outputs and its next state."""

from __future__ import annotations

import collections
import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from torchferry.capture.symbolic import python_data
from torchferry.capture.symbolic.guards import MissingState
from torchferry.compat import torch_private
from torchferry.core.arrays import Feed, Outputs
from torchferry.core.errors import ConversionError, InputRejected
from torchferry.core.interface import StatePair
from torchferry.shapes.axes import Axes
from torchferry.sources import pytree
from torchferry.sources.file_tensors import to_numpy
from torchferry.state.arguments import ModelWithState
from torchferry.state.forms import Slot
from torchferry.state.growing_lists import UnevenItems
from torchferry.state.layout import Layout
from torchferry.state.observations import Observation
from torchferry.state.places import State, StatePlaces

#: What Python and torch say when code uses something that the state does not hold yet.
_MISSING_STATE = re.compile(r"NoneType|(list|deque|tuple) index out of range|pop from (an )?empty|local variable")


class LayoutOutgrown(ConversionError):
    """A call left a state that the layout cannot hold. The `Lifter` catches it; anywhere else it is a refusal."""

    def __init__(self, observation: Observation) -> None:
        super().__init__(
            "A call leaves the model's state in a form that none of its traces did.",
            hint="The model may go another way while it is traced, or use Python's or NumPy's random numbers.",
        )
        self.observation = observation


class StepModel(ModelWithState):
    """Writes the state into the model before each call, and reads it back afterwards.

    Its example is the user's in a second call, where the model accepts that, as most calls are like the second.
    """

    def __init__(self, model: ModelWithState, places: StatePlaces, layout: Layout) -> None:
        vars(self).update(vars(model))
        self.own = model
        self.places = places
        self.layout = layout
        self.pairs = [StatePair(input=each.input, output=each.output) for each in layout.tensors]
        self.traced_calls = []
        self.changed_arguments = {}
        self.samples = []
        self.observed_calls = []
        #: Whether some call failed for lack of state.
        self.missed_state = False
        #: The slots whose tensors some call has left sharing their memory with another.
        self.aliased_slots: set[Slot] = set()
        self._default_dtype = torch.get_default_dtype()
        self._latest_state = State((), {})

        self.output_names = [*model.output_names, *(pair["output"] for pair in self.pairs)]
        numbers = [each.input for each in layout.tensors if each.slot and each.slot.is_number]
        self.variables = [*model.variables, *numbers]
        first_tensors = layout.encode(places.read())
        self.first_state = {each.input: to_numpy(tensor) for each, tensor in zip(layout.tensors, first_tensors)}
        self._devices = [*self._devices, *(tensor.device for tensor in first_tensors)]
        self.bfloat16_names = set(model.bfloat16_names)
        for each in layout.tensors:
            if each.dtype == torch.bfloat16:
                self.bfloat16_names |= {each.input, each.output}

        self._choose_example()
        self.axes = self._with_state_axes(model.axes)

    def _choose_example(self) -> None:
        """Takes the second call on the user's input, or the first if the model rejects a second."""
        self.example = self.own.example | self.first_state
        self.expected = self.run(self.example)
        second_call = self.own.example | self.next_state(self.expected)
        with contextlib.suppress(InputRejected):
            self.expected = self.run(second_call)
            self.example = second_call

    def next_state(self, outputs: Outputs) -> Feed:
        """Picks the state from a call's outputs, and names it as the inputs that the next call is fed."""
        return {tensor.input: outputs[tensor.output] for tensor in self.layout.tensors}

    def invoke(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if torch.get_default_dtype() != self._default_dtype:
            raise InputRejected("The state has its own dtypes.")  # Verification tries a run in float64.
        own_count = len(self.own.example)
        nonempty_sizes = self._write_state(tensors[own_count:])
        outputs = self._call_with_state(tensors[:own_count])
        return [*outputs, *self._read_state(nonempty_sizes)]

    def _write_state(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """Puts the state's tensors into the model. Returns those of their sizes that are known not to be 0."""
        facts = self.layout.facts_for(tensors)
        sizes = self.layout.axis_sizes(tensors)
        try:
            self.places.write(self.layout.decode(facts, tensors))
        except RuntimeError as error:
            raise InputRejected(f"No call leaves such a state. {error}") from error
        return [sizes[label] for label in facts.nonempty_axes]

    def _read_state(self, nonempty_sizes: list[Any]) -> list[torch.Tensor]:
        """The state that the call has left in the model, as the layout's tensors."""
        try:
            self._latest_state = self.places.read()
        except UnevenItems as error:
            raise InputRejected(f"The items of a list do not fit into one tensor. {error}") from error
        observation = Observation.of(self._latest_state, nonempty_sizes)
        if not observation.fits(self.layout):
            raise LayoutOutgrown(observation)
        return self.layout.encode(self._latest_state)

    def evaluate(self, feed: Feed) -> Outputs:
        outputs = super().evaluate(feed)
        self._note_aliases()
        return outputs

    def _call_with_state(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """A path may need a state that it never meets, such as `if calls > 1000:` with what the 1000th call sets."""
        try:
            result = super().invoke(tensors)
        except InputRejected as rejection:
            if not _is_for_missing_state(rejection.__cause__):
                raise
            self.missed_state = True
            try:
                raise MissingState(str(rejection)) from rejection.__cause__
            except MissingState as missing:
                raise InputRejected(str(rejection)) from missing
        outputs = [leaf for _, leaf in pytree.output_tensors(result)]
        outputs = outputs or [leaf for _, leaf in pytree.leaves(result) if python_data.is_traced_array(leaf)]
        return [torch.as_tensor(python_data.unwrap(output)) for output in outputs]

    def _note_aliases(self) -> None:
        storages = {
            slot: torch_private.storage_identity(leaf)
            for slot, leaf in self._latest_state.leaves.items()
            if isinstance(leaf, torch.Tensor) and not self.places.is_written_in_place(slot)
        }
        if not storages:
            return
        counts = collections.Counter(
            [*storages.values(), *map(torch_private.storage_identity, self.snapshot.weights())]
        )
        self.aliased_slots |= {slot for slot, storage in storages.items() if counts[storage] > 1}

    def _with_state_axes(self, own_axes: Axes) -> Axes:
        axes = replace(own_axes, labels=dict(own_axes.labels), ranges=own_axes.ranges | self.layout.ranges)
        for each in self.layout.tensors:
            labels = {axis: label for axis, label in enumerate(each.shape) if isinstance(label, str)}
            if labels:
                axes.labels[each.input] = labels
        axes.example = axes.sizes(self.example)
        return axes


def _is_for_missing_state(error: Any) -> bool:
    """Whether the error follows from the form of the state and the path alone, whatever the values and sizes are."""
    if isinstance(error, KeyError):
        return all(type(key) is str for key in error.args)
    is_of_python = isinstance(error, TypeError | AttributeError | IndexError | UnboundLocalError)
    return is_of_python and bool(_MISSING_STATE.search(str(error)))
