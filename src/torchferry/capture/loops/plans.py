"""What is known so far about the state of each loop.

The state of a Python loop cannot be read from its source: the body may assign an attribute, write into a tensor or
append to a list, in any function that it calls. So it is found by iterating to a fixed point. A plan starts with what
the source shows. A trace that sees an iteration do more widens the plan and raises `Replan`, and the exploration
starts again.

In this loop, the first trace finds that `state` changes from None to a tensor, and peels one iteration. The second
finds that `outputs` grows, and adds a scan output. The third finds nothing new.

    state, outputs = None, []
    for row in x:
        state = row if state is None else state + row
        outputs.append(state)

If no finished trace has used the plan, the exploration is kept, and only the latest trace is made again (`Retrace`).

A trace is kept only if its loops did nothing outside their plans.
"""

from __future__ import annotations

import dis
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from torchferry.capture.loops.reachable_state import is_within
from torchferry.sources.access_paths import AccessPath

if TYPE_CHECKING:
    from torchferry.capture.loops.join_plans import JoinPlan

#: How many iterations may be peeled. Each one is another copy of the body in the graph.
_MAX_PEELED = 2


class Replan(BaseException):
    """Ends a trace that is out of date because a plan has changed. The explorer catches it and starts again.

    It is not an `Exception`, so that no `except Exception` in the model can stop it.
    """


class Retrace(Replan):
    """A `Replan` for a plan that no finished trace has used. Only the trace that raised it has to be made again."""


class CannotCaptureLoop(Exception):
    """The loop has to be unrolled. The message completes the sentence "The loop cannot become a Loop, as ..."."""


@dataclass(frozen=True)
class LoopSite:
    """A loop or comprehension in the source. Two sites are equal if they are at the same place."""

    file: str
    line: int
    column: int
    #: The variables that the loop assigns.
    assigned: frozenset[str] = field(default=frozenset(), compare=False)
    #: Those of them that the source shows to be read by the next iteration, or after the loop.
    live_out: frozenset[str] = field(default=frozenset(), compare=False)
    #: Whether it is a `while` loop or has a `break` or a `return`, so that its items do not give its trip count.
    can_exit_early: bool = field(default=False, compare=False)
    #: What else the user can do if it cannot be captured, as a sentence.
    remedy: str = field(default="", compare=False)


@dataclass
class CarriedVariable:
    """A loop-carried variable: a tensor or a Python number that one iteration hands to the next."""

    #: The axes whose size changes between iterations.
    varying_axes: set[int] = field(default_factory=set)
    #: For a number, the widest type that it takes, out of bool, int and float.
    number_type: type = bool


@dataclass
class AppendedList:
    """A list that the iterations append to.

    It is a scan output if each iteration appends exactly one item, all of one shape, and never reads the list.
    Otherwise the items so far are loop-carried, as one tensor that each iteration concatenates to.
    """

    dtype: torch.dtype
    #: The sizes of an item. At most one is None, for an axis on which the items differ.
    item_dims: list[Any]
    #: Whether the items are Python numbers, and not tensors.
    holds_numbers: bool
    #: False for a scan output.
    is_carried: bool
    #: Whether only untraced iterations have appended so far, so that `item_dims` are the plain sizes of one run.
    is_provisional: bool = False
    #: Whether items are added at the front, as by `insert(0, item)`. The Loop still holds them in the order of adding.
    grows_at_front: bool = False

    def joined(self, older: list[Any], added: list[Any]) -> list[Any]:
        """The list after items were added to the older ones, one by one."""
        if self.grows_at_front:
            return added[::-1] + older
        return older + added

    def added(self, items: list[Any], older_count: int) -> list[Any]:
        """The items beside the older ones, in the order in which they were added. This undoes `joined`."""
        if self.grows_at_front:
            return items[::-1][older_count:]
        return items[older_count:]

    @property
    def ragged_axis(self) -> int | None:
        return ragged_axis_in(self.item_dims)


def ragged_axis_in(item_dims: Sequence[Any]) -> int | None:
    """The axis on which a list's items differ in size, if there is one. Its entry in `item_dims` is None."""
    if None not in item_dims:
        return None
    return item_dims.index(None)


@dataclass
class LoopPlan:
    """The state of one loop, in one calling context. `LoopPlans` owns it.

    The peeled iterations may branch, and leave a different state on each path. So the plan of the whole loop only says
    how many iterations to peel, and has a child plan for the Loop at the end of each path through them.
    """

    #: The variables that outlive an iteration. A plan shares this set with its children.
    live_out: set[str]
    #: How many iterations are traced as straight-line code ahead of the Loop.
    peeled: int = 0
    variables: dict[AccessPath, CarriedVariable] = field(default_factory=dict)
    #: The tensors from before the loop that the iterations write to in place.
    mutated: list[AccessPath] = field(default_factory=list)
    lists: dict[AccessPath, AppendedList] = field(default_factory=dict)
    #: Whether a trace has finished since the plan was made. Such a trace may have used it.
    is_in_use: bool = False
    parent: LoopPlan | None = None
    children: dict[Hashable, LoopPlan] = field(default_factory=dict)

    def after_peeling(self, context: Hashable) -> LoopPlan:
        """The child plan for the path through the peeled iterations that `context` identifies."""
        return self.children.setdefault(context, LoopPlan(self.live_out, self.peeled, parent=self))

    def peel_another(self, reason: str) -> Replan:
        """Peels one more iteration, for a state that may settle by then, as when `None` or `0` becomes a tensor.

        Returns the exception for the caller to raise. If no more may be peeled, it gives up for `reason`.
        """
        if self.peeled == _MAX_PEELED:
            raise CannotCaptureLoop(reason)
        whole_loop = self.parent or self
        whole_loop.peeled = self.peeled + 1
        whole_loop.children = {}
        return Replan()

    def set_list(self, path: AccessPath, appended_list: AppendedList) -> None:
        """Plans a list as a whole. Its items are then no loop-carried variables of their own."""
        self.lists[path] = appended_list
        self.variables = {other: variable for other, variable in self.variables.items() if not is_within(other, [path])}


class LoopPlans:
    """The plans for all the loops of a model. The `Interceptors` own it, so it lasts from one trace to the next."""

    def __init__(self) -> None:
        #: The loops that the explorer wants captured, even though no dynamic size gives their trip count.
        self.requested: set[LoopSite] = set()
        #: The loops that stay unrolled, each with the reason.
        self.unrolled_reasons: dict[LoopSite, str] = {}
        #: The variables that the latest trace deleted as temporaries, each with the plan of its loop.
        self.deleted_temporaries: dict[str, LoopPlan | JoinPlan] = {}
        #: For a loop whose body is a function, the most scan outputs that it has been seen to have.
        self.output_counts: dict[LoopSite, int] = {}
        #: The loops that make no untraced iterations after a forced outcome.
        self.cut_short: set[Hashable] = set()
        #: The loops whose paths are joined after each iteration, if they are unrolled.
        self.joined: dict[LoopSite, JoinPlan] = {}
        self.may_join = True
        self._plans: dict[Hashable, LoopPlan] = {}

    def plan_for(self, site: LoopSite, context: Hashable) -> LoopPlan:
        """The plan of a loop. `context` tells apart the times that one run of the model reaches the same site."""
        return self._plans.setdefault((site, context), LoopPlan(set(site.live_out)))

    def mark_in_use(self) -> None:
        for plan in self._plans.values():
            plan.is_in_use = True

    def stop_joining(self) -> None:
        """From now on, the branches of an unrolled loop multiply the paths."""
        self.joined = {}
        self.may_join = False

    def learn_from(self, error: BaseException | None) -> None:
        """Marks a variable as live-out and raises `Replan`, if the trace failed because that variable was deleted."""
        for name in _unbound_variables(error):
            plan = self.deleted_temporaries.get(name)
            if plan is not None and name not in plan.live_out:
                plan.live_out.add(name)
                raise Replan


def _unbound_variables(error: BaseException | None) -> tuple[str, ...]:
    """The operands of the instruction that raised a `NameError`. An `UnboundLocalError` itself names no variable."""
    if not isinstance(error, NameError) or error.__traceback__ is None:
        return ()
    innermost = error.__traceback__
    while innermost.tb_next is not None:
        innermost = innermost.tb_next
    for instruction in dis.get_instructions(innermost.tb_frame.f_code):
        if instruction.offset == innermost.tb_lasti:
            return (instruction.argval,)
    return ()
