"""Records the conditions under which one trace is valid.

A trace follows one path through the model's Python code, at one set of sizes. To know which other inputs it is right
for, we note every point at which the run depended on a size or on a tensor's value:

    def forward(self, x):           # traced with x of shape [n, h] = [2, 32]
        if x.shape[1] > 64:         # Guard(h > 64, False)
            x = self.pool(x)
        scale = float(x.shape[0])   # Guard(n, 2): the size is specialized
        return x[:, 3] * scale      # ShapeConstraint(3 < h)

An input that breaks a *guard* takes another path, which needs a trace of its own. An input that breaks a *shape
constraint* makes the model itself fail, so it needs none.

The recorder keeps these things true:

- Guards and constraints are stored in the order in which they arose, nested by module call. A call that contains no
  guard leaves no frame behind, and its constraints move up to the caller.
- An expression is guarded at most once along the stack of open calls.
- Two traces of one session have the same `CallFrame.history` where the same guards led there. Of a call that has
  returned, only its signature counts, and not the guards inside it.
"""

from __future__ import annotations

import collections
import os
import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from torchferry.capture import refusals
from torchferry.capture.ir.values import Value
from torchferry.capture.symbolic import feasibility, source_analysis, value_flow
from torchferry.core import origin
from torchferry.core.origin import Origin
from torchferry.shapes import algebra as sym
from torchferry.shapes import intervals
from torchferry.shapes.expr import Evaluator, Expr, Sym

#: The signature that a call has until it returns, and so the one that it keeps if it raises.
RAISED = "raised"

#: How often one call may force the outcome of one test. A `while` loop that tests the same expression in every
#: iteration would otherwise never end.
_MAX_FORCED_OUTCOMES = 256
#: After a forced outcome the values are made up, and any loop on data may be endless, as a solver is with a step of 0.
#: So a trace then stops after this many tests of one `while`, or this many operators in untraced iterations.
_MAX_FORCED_WHILE_TESTS = 64
_MAX_FORCED_UNTRACED_STEPS = 4000


class SimulatedFailure(RuntimeError, IndexError, ZeroDivisionError):
    """Raised where a forced outcome says that an operator fails, although it succeeds on the real data.

    It derives from each error that such an operator might raise, so that the model's `except` clause catches it.
    """


class ScriptedError(RuntimeError):
    """What a `raise` or an `assert` in scripted code raises. It is the model's own error, though our code raises it."""


class MissingState(RuntimeError):
    """Stands for the model's own error on a path that needs what its state does not hold, such as `x - None`."""


class EndlessLoop(RuntimeError):
    """A forced outcome keeps a loop going whose iterations do not change its test."""


@dataclass
class ShapeConstraint:
    """A condition on sizes that an operator needs. Where it does not hold, the model raises."""

    test: Expr
    origin: Origin | None


@dataclass
class Guard:
    """Python used `expression` as a plain bool or number, so the rest of the trace is valid where it equals `value`."""

    expression: Expr
    value: Any
    origin: Origin | None
    #: The outcomes of the data-dependent tests that came before this guard.
    prior_outcomes: dict[Expr, bool]
    #: The model's functions that were running, innermost first, each with its current line.
    callers: list[tuple[CodeType, int]]
    #: The innermost joined iteration that it is in, as a number that is unique within the trace.
    joined_iteration: int | None = None


@dataclass
class CallExit:
    """How a call ended. The caller cannot tell apart two paths through the call that have the same `signature`."""

    signature: Hashable
    #: What this path computed.
    results: list[Value] = field(default_factory=list)
    #: The placeholders that the caller got for `results`. All paths with this signature share them.
    joins: list[Value] = field(default_factory=list)


@dataclass
class CallFrame:
    """The guards and constraints of one module call, or of the traced iteration of a loop."""

    #: The path of the module within the model, such as "encoder.layers.0".
    module: str
    #: A number that identifies all the guards and calls that have decided the state of the program so far.
    history: int
    steps: list[ShapeConstraint | Guard | CallFrame] = field(default_factory=list)
    call_exit: CallExit = field(default_factory=lambda: CallExit(RAISED))
    #: The expressions of the guards in `steps`.
    guarded: set[Expr] = field(default_factory=set)
    #: The tests of the shape constraints in `steps`.
    required: set[Expr] = field(default_factory=set)
    #: How many calls this one has made so far. Together with `history`, it identifies a call across traces.
    call_count: int = 0
    #: How many tensors of noise this call has made so far, which identifies each of them in the same way.
    noise_count: int = 0
    #: How often each test was given an outcome other than its true one.
    forced_outcomes: collections.Counter[Expr] = field(default_factory=collections.Counter)
    #: How often each `while` on data has been tested since the trace's first forced outcome.
    forced_while_tests: collections.Counter[Origin] = field(default_factory=collections.Counter)
    #: For a loop's iteration, the value that holds the iteration number.
    iteration: Value | None = None
    #: The same number as `Guard.joined_iteration`, for the guards of this call.
    joined_iteration: int | None = None

    @property
    def has_guards(self) -> bool:
        """Whether there is a guard in this call, or in a call below it."""
        return not all(isinstance(step, ShapeConstraint) for step in self.steps)

    def all_steps(self) -> list[ShapeConstraint | Guard | CallFrame]:
        """Returns the steps at all depths, in order. Each nested frame comes just before its own steps."""
        steps: list[ShapeConstraint | Guard | CallFrame] = []
        for step in self.steps:
            steps.append(step)
            if isinstance(step, CallFrame):
                steps += step.all_steps()
        return steps


class GuardRecorder:
    """Collects the guards and shape constraints of one trace. The trace session makes a new one for each trace.

    `sizes` gives each dynamic axis its size in this run. `histories` is the table that numbers histories, which all
    traces of the session share. `forced` gives the outcomes that some tests are to have whatever the data says, so
    that a path can be traced without an input that takes it.
    """

    def __init__(self, sizes: Mapping[str, int], histories: dict[Hashable, int], forced: Mapping[Expr, bool]) -> None:
        #: False while recording is paused and after the trace has ended. Symbolic numbers then act as plain ones.
        self.active = True
        #: Evaluates an expression to the value that it has in this run.
        self.hints = Evaluator(sizes)
        #: The stack of open calls, outermost first.
        self.frames = [CallFrame("", 0)]
        #: Whether this run departs from the real data, through a forced outcome or a forced size.
        self.was_forced = False
        #: Unbacked sizes that are to have these values whatever the data says.
        self.forced_sizes: Mapping[Expr, int] = {}
        #: The functions in which a symbolic number was specialized. Rewriting them may avoid that.
        self.specializing_functions: set[CodeType] = set()
        #: The Python frame that started the trace. Searches of the stack stop there.
        self.base_frame: FrameType | None = None
        #: The number that each mark in a text stands for. See `dict_keys`.
        self.marked_numbers: dict[str, Any] = {}
        #: The loop whose untraced iterations are running after a forced outcome, or were when the trace failed.
        self.forced_loop: Hashable = None
        self._forced_untraced_steps = 0
        self._histories = histories
        self._forced_outcomes = forced
        #: The tests `size == 1` on which a gradient's sum depends. Autograd asks them as if they were only shortcuts.
        self.broadcast_tests: set[Sym] = set()
        self._data_dependent_outcomes: dict[Expr, bool] = {}

    def current_origin(self) -> Origin | None:
        """Returns the line of the model that is running."""
        return origin.of_caller(self.base_frame, self.frames[-1].module)

    def enter(self, module: str, iteration: Value | None = None) -> CallFrame:
        """Opens the frame of a module call or, given an iteration number, of a loop's iteration."""
        caller = self.frames[-1]
        caller.call_count += 1
        history = self._extend_history(caller.history, (caller.call_count, iteration, None))
        frame = CallFrame(module, history, iteration=iteration, joined_iteration=caller.joined_iteration)
        self.frames.append(frame)
        return frame

    def leave(self, frame: CallFrame) -> None:
        """Closes the frame, and any that is still open inside it, as after an exception in a comprehension."""
        while any(open_frame is frame for open_frame in self.frames):
            self._leave_innermost()

    def _leave_innermost(self) -> None:
        frame = self.frames.pop()
        caller = self.frames[-1]
        if frame.has_guards:
            caller.steps.append(frame)
            # Only the signature enters the caller's history, so paths that end alike join again here.
            caller.history = self._extend_history(caller.history, (caller.call_count, frame.call_exit.signature))
        else:
            caller.steps += frame.steps
            caller.required |= frame.required

    def require(self, condition: Sym) -> None:
        """Notes that the running operator fails unless the condition holds.

        That is a shape constraint, unless the model catches the failure and goes on, which makes it a branch.
        A data-dependent condition whose failure is not caught is not recorded.
        """
        if not self.active or not isinstance(condition, Expr):
            return
        tests = condition.args if condition.op == "and" else [condition]
        for test in tests:
            if any(test in frame.required for frame in self.frames):
                continue
            if self.is_caught():
                self._branch_on_failure(test)
            elif not test.data_dependent:
                self.frames[-1].required.add(test)
                self.frames[-1].steps.append(ShapeConstraint(test, self.current_origin()))

    def is_caught(self) -> bool:
        """Whether the model would catch an error that is raised here, and go on."""
        return any(source_analysis.catches_errors(frame) for frame in self._foreign_frames())

    def _branch_on_failure(self, test: Expr) -> None:
        """Guards on an operator's condition, and raises in the operator's place if that is forced to be false."""
        self.guard_on_condition(test)
        if test.data_dependent and self.was_forced and not self._holds_on_this_path(test):
            raise SimulatedFailure("This would fail on the path that is being traced.")

    def _holds_on_this_path(self, test: Expr) -> bool:
        if test.op == "not":
            return not self._holds_on_this_path(test.args[0])
        return self._data_dependent_outcomes.get(test, True)

    def guard_on_condition(self, condition: Sym) -> None:
        """Guards on a condition whose outcome the caller does not know, by evaluating it for this run."""
        try:
            outcome = bool(self.hints(condition))
        except KeyError:
            # It is on an unbacked size that exists only inside an operator's translation, and so has no hint.
            raise refusals.unknown_outcome(self.current_origin()) from None
        self.branch_on(condition, outcome)

    def branch_on(self, test: Sym, hint: bool) -> bool:
        """Guards on a test and returns its outcome: the forced one if there is one, else `hint`, the true one."""
        if not isinstance(test, Expr):
            return bool(test)
        if test.op == "not":  # A test and its negation are the same branch.
            return not self.branch_on(test.args[0], not hint)

        frame = self.frames[-1]
        outcome = self._forced_outcomes.get(test, hint)
        if outcome != hint:
            self.was_forced = True
            frame.forced_outcomes[test] += 1
        if frame.forced_outcomes[test] > _MAX_FORCED_OUTCOMES:
            raise EndlessLoop("With this outcome forced, the loop would never end.")

        self._add_guard(test, outcome)
        if test.data_dependent:
            self._data_dependent_outcomes[test] = outcome
            self._count_forced_while_test()
        return outcome

    def _count_forced_while_test(self) -> None:
        where = self.current_origin() if self.was_forced else None
        if where is None or not where.source.startswith("while "):
            return
        tests = self.frames[-1].forced_while_tests
        tests[where] += 1
        if tests[where] > _MAX_FORCED_WHILE_TESTS:
            raise EndlessLoop("After a forced outcome, this loop finds no end.")

    def count_untraced_step(self) -> None:
        """Counts an operator or an iteration that runs while recording is paused."""
        if self.forced_loop is None:
            return
        self._forced_untraced_steps += 1
        if self._forced_untraced_steps > _MAX_FORCED_UNTRACED_STEPS:
            raise EndlessLoop("After a forced outcome, this loop finds no end.")

    def specialize(self, value: Sym, hint: Any) -> Any:
        """Returns `hint`, the plain number, and guards on it, unless it only feeds a message."""
        if not isinstance(value, Expr) or not self.active:
            return hint
        # What is done with the number on its way to the message may fail, and the model may go on after that.
        if not self.flow(as_text=False).is_message or self.is_caught():
            if feasibility.is_small_counter(value):
                return self._choose_value(value, hint)
            self.specialize_always(value, hint)
        return hint

    def _choose_value(self, value: Expr, hint: int) -> int:
        """Tests for one value after the other, as for the index in `self.ring[self.calls % 4]`."""
        self._note_specializing_functions()
        low, high = map(int, intervals.bounds(value))
        return next((each for each in range(low, high) if self.branch_on(sym.eq(value, each), hint == each)), high)

    def specialize_always(self, value: Sym, hint: Any) -> None:
        """Guards on the value being equal to `hint`, wherever it goes."""
        if not isinstance(value, Expr) or not self.active:
            return
        self._note_specializing_functions()
        self._add_guard(value, hint)

    def _note_specializing_functions(self) -> None:
        for frame in self._foreign_frames():
            self.specializing_functions.add(frame.f_code)
            if origin.is_user_code(frame.f_code.co_filename):
                break

    def refuse_unless_message(self, frame: FrameType) -> None:
        """Refuses the text of a tensor that the frame is making, if it can change what the model computes."""
        if not value_flow.follow(frame, as_text=True).is_message:
            raise refusals.tensor_as_text(self.current_origin())

    def is_comparing_addresses(self) -> bool:
        """Whether the `data_ptr()` that is running is only compared with that of another tensor."""
        frames = self._foreign_frames()
        return bool(frames) and source_analysis.compares_addresses(frames[0])

    def flow(self, as_text: bool) -> value_flow.Flow:
        """Where the plain value goes that the running code is taking from a symbolic number."""
        frame = sys._getframe()
        while frame.f_back is not None and os.path.dirname(frame.f_code.co_filename) == os.path.dirname(__file__):
            frame = frame.f_back
        return value_flow.follow(frame, as_text)

    def _add_guard(self, expression: Expr, value: Any) -> None:
        if any(expression in frame.guarded for frame in self.frames):
            return
        callers = [
            (caller.f_code, caller.f_lineno)
            for caller in self._foreign_frames()
            if origin.is_user_code(caller.f_code.co_filename)
        ]
        frame = self.frames[-1]
        frame.guarded.add(expression)
        prior_outcomes = dict(self._data_dependent_outcomes)
        frame.steps.append(
            Guard(expression, value, self.current_origin(), prior_outcomes, callers, frame.joined_iteration)
        )
        frame.history = self._extend_history(frame.history, (expression, value))

    def _extend_history(self, history: int, event: Hashable) -> int:
        """Returns the number of the history that is `history` followed by `event`. The empty history is 0."""
        return self._histories.setdefault((history, event), len(self._histories) + 1)

    def _foreign_frames(self) -> list[FrameType]:
        """Returns the Python frames of this trace that are not torchferry's own, innermost first."""
        frames: list[FrameType] = []
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self.base_frame:
            if not origin.is_own_code(frame.f_code.co_filename):
                frames.append(frame)
            frame = frame.f_back
        return frames
