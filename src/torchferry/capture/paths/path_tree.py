"""Stores all the traces of a model as one tree of the paths that they took.

A trace is a sequence of guards and shape constraints. Two traces of a repeatable model are the same up to the first
guard whose outcome differs, so together they form a tree. After tracing

    if h > 64:
        if h % 2: raise ValueError

at h=32, h=66 and h=65, the tree is

    Branch `h > 64` -- False --> CallExit
                    -- True ---> Branch `h % 2 != 0` -- False --> CallExit
                                                     -- True ---> RaisesHere

In a plain tree, n blocks with one branch each would make 2**n paths. So a module call that has branches inside gets a
tree of its own (`ModuleCall`), and all the paths through it that look the same to the caller continue in one segment.
The n blocks then make n branches in a row. The traced iteration of a loop counts as a module call here.

Invariant: every trace that reaches a segment meets the same guard or call at its end. `insert` refuses a model for
which that does not hold.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from torchferry.capture.symbolic.guards import RAISED, CallExit, CallFrame, Guard, ShapeConstraint
from torchferry.capture.trace import Trace
from torchferry.core.errors import ConversionError
from torchferry.core.origin import Origin
from torchferry.shapes.expr import Expr


@dataclass(eq=False)
class PathSegment:
    """A stretch of a path that has no branch in it. The explorer owns the root segment, and through it the tree."""

    #: The shape constraints of the operators in this stretch, each with the line that imposes it.
    constraints: dict[Expr, Origin | None] = field(default_factory=dict)
    #: What comes next. None while every trace that entered the segment has failed in it.
    end: Branch | ModuleCall | CallExit | RaisesHere | None = None
    #: How many traces failed here although they met all the constraints.
    unexplained_failures: int = 0
    #: For a side of a branch: whether a real input took it, and not only a trace with a forced outcome.
    reached_by_real_input: bool = False


@dataclass(eq=False)
class Branch:
    """A guard at the end of a segment, with a side for each outcome that a trace has had there."""

    #: The guard as the first trace recorded it, so `guard.value` is that trace's outcome.
    guard: Guard
    first_trace: Trace
    #: The outcomes are True and False for a test, and numbers for a specialized value.
    sides: dict[Any, PathSegment] = field(default_factory=dict)
    #: How many traces the explorer has aimed at this branch.
    attempts: int = 0
    #: Whether it has been the first of many branches that one trace was to flip. See `joint_flips`.
    was_flipped_first: bool = False
    #: Whether a trace failed that flipped this line of some module together with other modules' branches.
    failed_in_joint_flip: bool = False


@dataclass(eq=False)
class ModuleCall:
    """A module call that has branches inside."""

    inside: PathSegment = field(default_factory=PathSegment)
    #: How the caller continues, for each `CallExit.signature` with which the call has ended.
    after: dict[Hashable, PathSegment] = field(default_factory=dict)


@dataclass
class RaisesHere:
    """The end of a path on which PyTorch, or the model itself, raises. Inputs that take this path are invalid."""

    origin: Origin | None
    #: False if that is only presumed, from a few inputs that an operator rejected for no known reason.
    is_certain: bool


def insert(root: PathSegment, trace: Trace) -> PathSegment:
    """Adds a trace to the tree, and returns the segment in which it ended or failed."""
    return _insert_frame(root, trace.root, trace, failed=trace.error is not None)


def raising_sides(root: PathSegment) -> dict[tuple[Expr, object], PathSegment]:
    """The sides of branches that lead straight to an error, by the guard's expression and its outcome."""
    found: dict[tuple[Expr, object], PathSegment] = {}
    pending = [root]
    while pending:
        end = pending.pop().end
        if isinstance(end, Branch):
            for outcome, side in end.sides.items():
                if isinstance(side.end, RaisesHere):
                    found[end.guard.expression, outcome] = side
            pending += end.sides.values()
        elif isinstance(end, ModuleCall):
            pending += [end.inside, *end.after.values()]
    return found


def _insert_frame(segment: PathSegment, frame: CallFrame, trace: Trace, failed: bool) -> PathSegment:
    """Adds the steps of one call. `failed` says that the trace's error was raised inside this call."""
    for step in frame.steps:
        if isinstance(step, ShapeConstraint):
            segment.constraints.setdefault(step.test, step.origin)
        elif isinstance(step, Guard):
            branch = _branch_at_end(segment, step, trace)
            segment = branch.sides.setdefault(step.value, PathSegment())
            if not trace.was_forced:
                segment.reached_by_real_input = True
        else:
            call = _call_at_end(segment, step)
            failed_inside = failed and step is frame.steps[-1] and step.call_exit.signature == RAISED
            last_inside = _insert_frame(call.inside, step, trace, failed_inside)
            if failed_inside:
                return last_inside
            segment = call.after.setdefault(step.call_exit.signature, PathSegment())
    if not failed and _is_unfinished(segment):
        segment.end = frame.call_exit
    return segment


def _is_unfinished(segment: PathSegment) -> bool:
    """Whether no trace has got through the segment. One that does overrides an earlier `RaisesHere`."""
    return segment.end is None or isinstance(segment.end, RaisesHere)


def _branch_at_end(segment: PathSegment, guard: Guard, trace: Trace) -> Branch:
    if _is_unfinished(segment):
        segment.end = Branch(guard, first_trace=trace)
    if not isinstance(segment.end, Branch) or segment.end.guard.expression is not guard.expression:
        raise _not_repeatable(guard.origin)
    return segment.end


def _call_at_end(segment: PathSegment, frame: CallFrame) -> ModuleCall:
    if _is_unfinished(segment):
        segment.end = ModuleCall()
    if not isinstance(segment.end, ModuleCall):
        first_guard = next(step for step in frame.all_steps() if isinstance(step, Guard))
        raise _not_repeatable(first_guard.origin)
    return segment.end


def _not_repeatable(where: Origin | None) -> ConversionError:
    message = "The model takes different paths in two runs, though all its earlier branches went alike."
    hint = "It may keep state outside its modules, or use Python's or NumPy's random numbers. Make it repeatable."
    return ConversionError(message, where, hint)
