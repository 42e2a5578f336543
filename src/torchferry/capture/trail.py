"""The guards of one recording, in the order and the nesting of the module calls in which they arose."""

from __future__ import annotations

import collections
import contextlib
import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from torchferry.capture import statements
from torchferry.capture.terms import Term
from torchferry.core import origin
from torchferry.core.expr import Evaluator, Expr, Sym
from torchferry.core.origin import Origin

RAISED = "raised"
_LIES = 256  # forced answers to one test in one call


class Pretended(RuntimeError, IndexError, ZeroDivisionError):
    """Stands for whichever of these other data would raise."""


class Endless(RuntimeError):
    """A loop whose turns change nothing was forced to go on."""


@dataclass
class Requirement:
    """An operator runs only where this holds."""

    test: Expr
    origin: Origin | None


@dataclass
class Choice:
    """Python took an expression as a plain bool or number. What follows holds where it has this value."""

    subject: Expr
    value: Any
    origin: Origin | None
    #: The outcomes of the tests on data that led here.
    route: dict[Expr, bool]
    #: The functions of the model that were running, from the innermost, each with its line.
    callers: list[tuple[CodeType, int]]


@dataclass
class Ending:
    """How a call ended. Two ways through it with one signature look the same to the caller."""

    signature: Hashable
    results: list[Term] = field(default_factory=list)
    joins: list[Term] = field(default_factory=list)


@dataclass
class Frame:
    """One module call, or a loop's turn. `history` identifies all that decided the state of the program so far."""

    module: str
    history: int
    steps: list[Requirement | Choice | Frame] = field(default_factory=list)
    ending: Ending = field(default_factory=lambda: Ending(RAISED))
    decided: set[Expr] = field(default_factory=set)
    required: set[Expr] = field(default_factory=set)
    calls: int = 0
    draws: int = 0
    lies: collections.Counter[Expr] = field(default_factory=collections.Counter)
    #: For a loop's turn, the term of its number.
    turn: Term | None = None

    @property
    def branches(self) -> bool:
        return not all(isinstance(step, Requirement) for step in self.steps)

    def flat(self) -> list[Requirement | Choice | Frame]:
        return [part for step in self.steps for part in ([step, *step.flat()] if isinstance(step, Frame) else [step])]


class Trail:
    def __init__(self, sizes: Mapping[str, int], histories: dict[Hashable, int], forced: Mapping[Expr, bool]) -> None:
        self.active, self.hints = True, Evaluator(sizes)
        self.frames = [Frame("", 0)]
        #: Whether a test on data was given another answer than the true one.
        self.diverted = False
        #: Sizes that follow the data, and are to have these values whatever the data says.
        self.counts: Mapping[Expr, int] = {}
        #: The functions in which a size or a value became a plain number.
        self.pinning: set[CodeType] = set()
        self.base: FrameType | None = None
        self._histories, self._forced = histories, forced
        self._route: dict[Expr, bool] = {}

    def here(self) -> Origin | None:
        return origin.calling(self.base, self.frames[-1].module)

    def enter(self, module: str, turn: Term | None = None) -> Frame:
        caller = self.frames[-1]
        caller.calls += 1
        self.frames.append(Frame(module, self._after(caller.history, (caller.calls, turn, None)), turn=turn))
        return self.frames[-1]

    def leave(self, frame: Frame) -> None:
        """An exception in a comprehension may have left its turn open, and that is ended too."""
        while any(each is frame for each in self.frames):
            self._leave_innermost()

    def _leave_innermost(self) -> None:
        frame, caller = self.frames.pop(), self.frames[-1]
        if frame.branches:
            caller.steps.append(frame)
            caller.history = self._after(caller.history, (caller.calls, frame.ending.signature))
        else:
            caller.steps += frame.steps
            caller.required |= frame.required

    def need(self, condition: Sym) -> None:
        if not self.active or not isinstance(condition, Expr):
            return
        for test in condition.args if condition.op == "and" else [condition]:
            if any(test in frame.required for frame in self.frames):
                continue
            if self.is_caught():  # the model goes on where this fails, so it is a branch
                self.test(test)
                if test.opaque and self.diverted and not self._holds(test):
                    raise Pretended("This would fail on the side that is being recorded.")
            elif not test.opaque:
                self.frames[-1].required.add(test)
                self.frames[-1].steps.append(Requirement(test, self.here()))

    def is_caught(self) -> bool:
        """Whether the model would handle an error that is raised here."""
        return any(statements.catches(frame) for frame in self._callers(all_of_them=True))

    def _holds(self, test: Expr) -> bool:
        return not self._holds(test.args[0]) if test.op == "not" else self._route.get(test, True)

    def test(self, test: Sym) -> None:
        with contextlib.suppress(KeyError):  # on a size that only a translation knows of
            self.decide(test, bool(self.hints(test)))

    def spell(self, value: Sym, hint: Any, spec: str) -> str:
        """The number as text. In the key of a cache it is a mark that no entry has yet: a miss is right at any size."""
        frames = self._callers()
        if isinstance(value, Expr) and self.active and frames and statements.makes_cache_key(frames[0]):
            return f"{statements.MARK}{value.serial};"
        return format(self.pin(value, hint, as_text=True), spec)

    def decide(self, test: Sym, hint: bool) -> bool:
        if not isinstance(test, Expr):
            return bool(test)
        if test.op == "not":
            return not self.decide(test.args[0], not hint)
        outcome = self._forced.get(test, hint)
        self.diverted |= outcome != hint
        self.frames[-1].lies[test] += outcome != hint
        if self.frames[-1].lies[test] > _LIES:
            raise Endless("With this answer, the loop would never end.")
        self._choose(test, outcome)
        if test.opaque:
            self._route[test] = outcome
        return outcome

    def pin(self, value: Sym, hint: Any, as_text: bool = False) -> Any:
        if not isinstance(value, Expr) or not self.active:
            return hint
        frames = self._callers()
        if not statements.only_speaks(frames, as_text):
            for frame in frames:
                self.pinning.add(frame.f_code)
                if origin.is_users(frame.f_code.co_filename):
                    break
            self._choose(value, hint)
        return hint

    def _choose(self, subject: Expr, value: Any) -> None:
        if not any(subject in frame.decided for frame in self.frames):
            frame = self.frames[-1]
            frame.decided.add(subject)
            callers = [(x.f_code, x.f_lineno) for x in self._callers(True) if origin.is_users(x.f_code.co_filename)]
            frame.steps.append(Choice(subject, value, self.here(), dict(self._route), callers))
            frame.history = self._after(frame.history, (subject, value))

    def _after(self, history: int, event: Hashable) -> int:
        return self._histories.setdefault((history, event), len(self._histories) + 1)

    def _callers(self, all_of_them: bool = False) -> list[FrameType]:
        """The frames from the innermost foreign one out to the first of the user's own."""
        frames: list[FrameType] = []
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self.base:
            if not origin.is_ours(frame.f_code.co_filename):
                frames.append(frame)
                if not all_of_them and not origin.is_installed(frame.f_code.co_filename):
                    break
            frame = frame.f_back
        return frames
