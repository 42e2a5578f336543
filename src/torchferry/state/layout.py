"""Holds a state of any of its forms in one fixed set of tensors, which are a file's inputs and outputs.

Each slot of each form has a tensor. In a form that lacks the slot, that tensor is empty:

    self.h          state_h             its shape
    None            an empty tensor     [1, 4, 0, 0]
    a tensor        that tensor         [1, 4, state_h_axis_2, state_h_axis_3]

The size of one axis, the *selector*, says which form the state has: here `state_h_axis_2`. Where no axis can tell
that, a further tensor `state_form` does by its length. So the forms are branches on a size, which capture traces,
proves and merges like any other.

A layout makes claims: that these are all the forms, that a size or a number is constant, that two of them are equal.
They hold for the first state, and each trace checks that a call keeps them true. So they hold after every call.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchferry.capture.symbolic.sym_node import compute, is_symbolic
from torchferry.state.forms import Slot
from torchferry.state.growing_lists import NUMBER_DTYPES
from torchferry.state.places import State, StateForm


@dataclass
class FormFacts:
    """What holds for the leaves of every state of one form."""

    form: StateForm
    #: The numbers that have one value only. They need no tensor.
    constants: dict[Slot, Any] = field(default_factory=dict)
    #: The shapes of the tensors that never have any element, such as `torch.tensor([])`. They need none either.
    empty_shapes: dict[Slot, tuple[Any, ...]] = field(default_factory=dict)
    #: The slots whose values come from tensors.
    variables: list[Slot] = field(default_factory=list)
    #: Lower bounds of integers. With `calls >= 1`, the file needs no branch for `if calls == 0`.
    lowest: dict[Slot, int] = field(default_factory=dict)
    #: The dynamic axes that are never empty.
    nonempty_axes: set[str] = field(default_factory=set)


@dataclass
class StateTensor:
    """One input of the file, and the output that holds its next value."""

    input: str
    output: str
    #: None for the tensor whose length selects the form.
    slot: Slot | None
    #: Each size is a number, or the name of a dynamic axis.
    shape: list[int | str]
    #: For a slot of fixed shape that some form lacks: that shape. One axis is dynamic just so that it can be empty.
    shape_when_present: list[int] | None = None
    #: The other numbers that always equal this one, as each layer's count of calls does. One test then decides for all.
    equal_slots: list[Slot] = field(default_factory=list)

    @property
    def is_scalar(self) -> bool:
        """Whether it holds one element, in each form that has it."""
        shape = self.shape if self.shape_when_present is None else self.shape_when_present
        return all(size == 1 for size in shape)

    @property
    def dtype(self) -> torch.dtype:
        if self.slot is None:
            return torch.float32
        return NUMBER_DTYPES.get(self.slot.kind, self.slot.kind)


@dataclass
class Layout:
    """How the file carries the state. `Observations` makes a new one whenever a state is seen that does not fit."""

    forms: list[FormFacts]
    tensors: list[StateTensor]
    #: The sizes that each dynamic axis can have, for those that can be 0.
    ranges: dict[str, tuple[int, int]]
    #: The axis that selects the form. None if there is only one form.
    selector: str | None
    #: The form for each size of that axis. The last one is for all larger sizes too.
    selected: list[FormFacts]
    device: torch.device

    def axis_sizes(self, tensors: Sequence[Any]) -> dict[str, Any]:
        """Reads the size of each dynamic axis from the state's tensors or arrays."""
        sizes: dict[str, Any] = {}
        for declared, tensor in zip(self.tensors, tensors):
            for label, size in zip(declared.shape, tensor.shape):
                if isinstance(label, str):
                    sizes.setdefault(label, size)
        return sizes

    def sizes_set_by(self, facts: FormFacts) -> dict[str, int]:
        """The sizes that follow from a form: its number, and those of the axes that only show a slot's absence."""
        sizes = {}
        for declared in self.tensors:
            if declared.slot is None:
                sizes[self.selector or ""] = self.selected.index(facts)
            for label, size in zip(declared.shape, declared.shape_when_present or [1]):
                if declared.shape_when_present is not None and isinstance(label, str):
                    sizes[label] = size if declared.slot in facts.variables else 0
        return sizes

    def facts_for(self, tensors: Sequence[Any]) -> FormFacts:
        """Finds the form that these tensors hold. Under the tracer, this is where the paths part."""
        if self.selector is None:
            return self.forms[0]
        size = self.axis_sizes(tensors)[self.selector]
        for index, facts in enumerate(self.selected[:-1]):
            if size == index:
                return facts
        return self.selected[-1]

    def decode(self, facts: FormFacts, tensors: Sequence[torch.Tensor]) -> State:
        leaves = dict(facts.constants)
        for empty, shape in facts.empty_shapes.items():
            leaves[empty] = torch.zeros(shape, dtype=empty.kind, device=self.device)
        for declared, tensor in zip(self.tensors, tensors):
            slot = declared.slot
            if slot is None or slot not in facts.variables:
                continue
            if declared.shape_when_present is not None:
                tensor = tensor.reshape(declared.shape_when_present)
            leaves[slot] = tensor.item() if slot.is_number else tensor
            if slot in facts.lowest:
                leaves[slot] = _at_least(leaves[slot], facts.lowest[slot])
            leaves |= dict.fromkeys(declared.equal_slots, leaves[slot])
        return State(facts.form, leaves)

    def encode(self, state: State) -> list[torch.Tensor]:
        """The tensors for a state that fits this layout."""
        form_number = [facts.form for facts in self.selected].index(state.form)
        return [self._encode_one(declared, state.leaves, form_number) for declared in self.tensors]

    def _encode_one(self, declared: StateTensor, leaves: Mapping[Slot, Any], form_number: int) -> torch.Tensor:
        slot = declared.slot
        if slot is None:
            return torch.zeros(form_number)
        if slot not in leaves:
            empty_shape = [0 if isinstance(size, str) else size for size in declared.shape]
            return torch.zeros(empty_shape, dtype=declared.dtype, device=self.device)
        tensor = leaves[slot]
        if slot.is_number:
            tensor = torch.scalar_tensor(tensor, dtype=declared.dtype)
        if slot.rank < len(declared.shape):  # a 0-d tensor cannot be empty
            tensor = tensor.reshape(1)
        return tensor


def _at_least(number: Any, lowest: int) -> Any:
    """Changes no number that a call can leave, but lets the tracer know the bound."""
    if is_symbolic(number):
        return compute("sym_max", number, lowest)
    return max(number, lowest)
