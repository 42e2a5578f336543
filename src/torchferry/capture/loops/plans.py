"""What is known about each loop so far. A recording that learns more ends, and the exploration starts again."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from torchferry.capture.loops.reachable_state import Path

_PEELS = 2  # turns that may run ahead of the Loop, until the state has settled


class Replan(BaseException):
    """No `except Exception` of the model's may stop it."""


class CannotRoll(Exception):
    """Its message completes "It cannot become a Loop, as ..."."""


@dataclass(frozen=True)
class Site:
    """A loop in the source."""

    file: str
    line: int
    column: int
    #: The variables that it assigns, and those of them that the source shows to outlive a turn.
    assigned: frozenset[str] = field(default=frozenset(), compare=False)
    lasting: frozenset[str] = field(default=frozenset(), compare=False)
    #: Whether it can end before its items do.
    exits: bool = field(default=False, compare=False)


@dataclass
class Slot:
    """A tensor or a Python number that one turn hands to the next."""

    #: The axes whose size changes.
    varying: set[int] = field(default_factory=set)
    #: For a number, the widest type that it takes.
    kind: type = bool


@dataclass
class Growth:
    """A list that the turns append to."""

    dtype: torch.dtype
    #: An item's sizes, with None for one that differs between items.
    dims: list[Any]
    is_of_numbers: bool
    #: False while each turn appends one item and reads none. Else the items so far are carried as one tensor.
    is_carried: bool
    #: Whether only a turn that was not recorded has appended so far, so that the sizes are those of one run.
    is_guess: bool = False

    @property
    def axis(self) -> int | None:
        return self.dims.index(None) if None in self.dims else None


@dataclass
class Plan:
    lasting: set[str]
    peeled: int = 0
    slots: dict[Path, Slot] = field(default_factory=dict)
    #: Older tensors that the turns write into.
    written: list[Path] = field(default_factory=list)
    lists: dict[Path, Growth] = field(default_factory=dict)
    #: For the plan of one way through the turns that ran ahead, that of the whole loop; and the reverse.
    whole: Plan | None = None
    ways: dict[Hashable, Plan] = field(default_factory=dict)

    def after(self, way: Hashable) -> Plan:
        return self.ways.setdefault(way, Plan(self.lasting, self.peeled, whole=self))

    def peel(self, reason: str) -> Replan:
        """For a state that may settle after a turn, as `None` or `0` becomes a tensor."""
        if self.peeled == _PEELS:
            raise CannotRoll(reason)
        whole = self.whole or self
        whole.peeled, whole.ways = self.peeled + 1, {}
        return Replan()


class Plans:
    def __init__(self) -> None:
        #: Loops that are rolled even though no size gives their length.
        self.chosen: set[Site] = set()
        #: Loops that stay as Python runs them, with the reason.
        self.given_up: dict[Site, str] = {}
        #: In the latest recording, the variables that were deleted as no later line seemed to read them.
        self.deleted: dict[str, Plan] = {}
        self._plans: dict[Hashable, Plan] = {}

    def of(self, site: Site, occasion: Hashable) -> Plan:
        return self._plans.setdefault((site, occasion), Plan(set(site.lasting)))

    def learn_from(self, error: BaseException | None) -> None:
        for name, plan in self.deleted.items() if isinstance(error, NameError) else ():
            if f"'{name}'" in str(error):
                plan.lasting.add(name)
                raise Replan
