"""The guards of one recording, in the order and the nesting of the module calls in which they arose."""

from __future__ import annotations

import collections
import contextlib
import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from torchferry.capture.ir.values import Value
from torchferry.capture.symbolic import source_analysis
from torchferry.core import origin
from torchferry.core.origin import Origin
from torchferry.shapes.expr import Evaluator, Expr, Sym

RAISED = "raised"
_LIES = 256  # forced answers to one test in one call


class SimulatedFailure(RuntimeError, IndexError, ZeroDivisionError):
    """Stands for whichever of these other data would raise."""


class EndlessLoop(RuntimeError):
    """A loop whose turns change nothing was forced to go on."""


@dataclass
class ShapeConstraint:
    """An operator runs only where this holds."""

    test: Expr
    origin: Origin | None


@dataclass
class Guard:
    """Python took an expression as a plain bool or number. What follows holds where it has this value."""

    expression: Expr
    value: Any
    origin: Origin | None
    #: The outcomes of the tests on data that led here.
    route: dict[Expr, bool]
    #: The functions of the model that were running, from the innermost, each with its line.
    callers: list[tuple[CodeType, int]]


@dataclass
class CallExit:
    """How a call ended. Two ways through it with one signature look the same to the caller."""

    signature: Hashable
    results: list[Value] = field(default_factory=list)
    joins: list[Value] = field(default_factory=list)


@dataclass
class CallFrame:
    """One module call, or a loop's turn. `history` identifies all that decided the state of the program so far."""

    module: str
    history: int
    steps: list[ShapeConstraint | Guard | CallFrame] = field(default_factory=list)
    call_exit: CallExit = field(default_factory=lambda: CallExit(RAISED))
    decided: set[Expr] = field(default_factory=set)
    required: set[Expr] = field(default_factory=set)
    calls: int = 0
    draws: int = 0
    forced_outcomes: collections.Counter[Expr] = field(default_factory=collections.Counter)
    #: For a loop's turn, the term of its number.
    iteration: Value | None = None

    @property
    def branches(self) -> bool:
        return not all(isinstance(step, ShapeConstraint) for step in self.steps)

    def flat(self) -> list[ShapeConstraint | Guard | CallFrame]:
        return [
            part for step in self.steps for part in ([step, *step.flat()] if isinstance(step, CallFrame) else [step])
        ]


class GuardRecorder:
    def __init__(self, sizes: Mapping[str, int], histories: dict[Hashable, int], forced: Mapping[Expr, bool]) -> None:
        self.active, self.hints = True, Evaluator(sizes)
        self.frames = [CallFrame("", 0)]
        #: Whether a test on data was given another answer than the true one.
        self.was_forced = False
        #: Sizes that follow the data, and are to have these values whatever the data says.
        self.forced_sizes: Mapping[Expr, int] = {}
        #: The functions in which a size or a value became a plain number.
        self.specializing_functions: set[CodeType] = set()
        self.base: FrameType | None = None
        self._histories, self._forced = histories, forced
        self._route: dict[Expr, bool] = {}

    def here(self) -> Origin | None:
        return origin.of_caller(self.base, self.frames[-1].module)

    def enter(self, module: str, turn: Value | None = None) -> CallFrame:
        caller = self.frames[-1]
        caller.calls += 1
        self.frames.append(CallFrame(module, self._after(caller.history, (caller.calls, turn, None)), iteration=turn))
        return self.frames[-1]

    def leave(self, frame: CallFrame) -> None:
        """An exception in a comprehension may have left its turn open, and that is ended too."""
        while any(each is frame for each in self.frames):
            self._leave_innermost()

    def _leave_innermost(self) -> None:
        frame, caller = self.frames.pop(), self.frames[-1]
        if frame.branches:
            caller.steps.append(frame)
            caller.history = self._after(caller.history, (caller.calls, frame.call_exit.signature))
        else:
            caller.steps += frame.steps
            caller.required |= frame.required

    def require(self, condition: Sym) -> None:
        if not self.active or not isinstance(condition, Expr):
            return
        for test in condition.args if condition.op == "and" else [condition]:
            if any(test in frame.required for frame in self.frames):
                continue
            if self.is_caught():  # the model goes on where this fails, so it is a branch
                self.test(test)
                if test.data_dependent and self.was_forced and not self._holds(test):
                    raise SimulatedFailure("This would fail on the side that is being recorded.")
            elif not test.data_dependent:
                self.frames[-1].required.add(test)
                self.frames[-1].steps.append(ShapeConstraint(test, self.here()))

    def is_caught(self) -> bool:
        """Whether the model would handle an error that is raised here."""
        return any(source_analysis.catches(frame) for frame in self._callers(all_of_them=True))

    def _holds(self, test: Expr) -> bool:
        return not self._holds(test.args[0]) if test.op == "not" else self._route.get(test, True)

    def test(self, test: Sym) -> None:
        with contextlib.suppress(KeyError):  # on a size that only a translation knows of
            self.branch_on(test, bool(self.hints(test)))

    def format_size(self, value: Sym, hint: Any, spec: str) -> str:
        """The number as text. In the key of a cache it is a mark that no entry has yet: a miss is right at any size."""
        frames = self._callers()
        if isinstance(value, Expr) and self.active and frames and source_analysis.makes_cache_key(frames[0]):
            return f"{source_analysis.MARK}{value.serial};"
        return format(self.specialize(value, hint, as_text=True), spec)

    def branch_on(self, test: Sym, hint: bool) -> bool:
        if not isinstance(test, Expr):
            return bool(test)
        if test.op == "not":
            return not self.branch_on(test.args[0], not hint)
        outcome = self._forced.get(test, hint)
        self.was_forced |= outcome != hint
        self.frames[-1].forced_outcomes[test] += outcome != hint
        if self.frames[-1].forced_outcomes[test] > _LIES:
            raise EndlessLoop("With this answer, the loop would never end.")
        self._choose(test, outcome)
        if test.data_dependent:
            self._route[test] = outcome
        return outcome

    def specialize(self, value: Sym, hint: Any, as_text: bool = False) -> Any:
        if not isinstance(value, Expr) or not self.active:
            return hint
        frames = self._callers()
        if not source_analysis.only_feeds_a_message(frames, as_text):
            for frame in frames:
                self.specializing_functions.add(frame.f_code)
                if origin.is_user_code(frame.f_code.co_filename):
                    break
            self._choose(value, hint)
        return hint

    def _choose(self, expression: Expr, value: Any) -> None:
        if not any(expression in frame.decided for frame in self.frames):
            frame = self.frames[-1]
            frame.decided.add(expression)
            callers = [(x.f_code, x.f_lineno) for x in self._callers(True) if origin.is_user_code(x.f_code.co_filename)]
            frame.steps.append(Guard(expression, value, self.here(), dict(self._route), callers))
            frame.history = self._after(frame.history, (expression, value))

    def _after(self, history: int, event: Hashable) -> int:
        return self._histories.setdefault((history, event), len(self._histories) + 1)

    def _callers(self, all_of_them: bool = False) -> list[FrameType]:
        """The frames from the innermost foreign one out to the first of the user's own."""
        frames: list[FrameType] = []
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self.base:
            if not origin.is_own_code(frame.f_code.co_filename):
                frames.append(frame)
                if not all_of_them and not origin.is_installed(frame.f_code.co_filename):
                    break
            frame = frame.f_back
        return frames
