"""The record of one run of the model: its guards, its outputs, and the error that ended it, if any."""

from __future__ import annotations

import collections
import dis
import functools
import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any

from torchferry.capture.ir.values import Node, Value, topological_order
from torchferry.capture.symbolic import feasibility
from torchferry.capture.symbolic.guards import (
    CallFrame,
    EndlessLoop,
    Guard,
    MissingState,
    ScriptedError,
    ShapeConstraint,
)
from torchferry.capture.tracer import custom_ops, mutation
from torchferry.capture.tracer.dispatch_mode import Recorder
from torchferry.core import origin
from torchferry.core.arrays import Feed
from torchferry.core.interface import Sizes
from torchferry.shapes.expr import Expr

#: Maps a placeholder to the value that it stands for, and any other value to itself.
Resolver = Callable[[Value], Value]

# What PyTorch says when there is nothing to stack, or to take the maximum of. A wording that is missing
# here only makes the error count as unexplained, so that the side is traced again or refused.
_EMPTY_LIST_ERROR = re.compile(r"non-empty (TensorList|list of Tensors)|empty list of sequences")
_EMPTY_TENSOR_ERROR = re.compile(
    _EMPTY_LIST_ERROR.pattern + r"|numel\(\) == 0|non-zero size|with size 0|of 0 elements|of shape \[0\]"
)


@dataclass
class Trace:
    """One recorded run of the model, which may have ended in an error. The explorer keeps the traces."""

    sizes: Sizes
    feed: Feed
    #: The outermost call: its guards, shape constraints and branching calls, and the model's outputs.
    root: CallFrame
    #: Whether a test on data was given a forced outcome, or an unbacked size a forced value.
    was_forced: bool
    #: The calls of kernels that stay in the graph as custom nodes.
    kept_calls: list[custom_ops.KeptCall] = field(default_factory=list)
    error: BaseException | None = None
    #: The values that expressions had in this run, among them the data-dependent ones.
    hints: Mapping[Expr, object] = field(default_factory=dict)
    forced_sizes: Mapping[Expr, int] = field(default_factory=dict)

    @property
    def outputs(self) -> list[Value]:
        return self.root.call_exit.results

    def guards(self) -> list[Guard]:
        """The guards of all calls, in the order of execution."""
        return [step for step in self.root.all_steps() if isinstance(step, Guard)]

    @functools.cached_property
    def guard_counts(self) -> collections.Counter[tuple[origin.Origin | None, int | None]]:
        """How many guards each line made. Those of each joined iteration are counted apart."""
        return collections.Counter((guard.origin, guard.joined_iteration) for guard in self.guards())

    def checks(self) -> list[Guard | ShapeConstraint]:
        """The guards and the shape constraints of all calls, in the order of execution."""
        return [step for step in self.root.all_steps() if not isinstance(step, CallFrame)]

    def outcomes(self) -> list[tuple[Expr, Any]]:
        """The guards with their outcomes, which identify the path."""
        return [(guard.expression, guard.value) for guard in self.guards()]

    def tested_expressions(self) -> list[Expr]:
        return [step.test if isinstance(step, ShapeConstraint) else step.expression for step in self.checks()]

    def calls(self) -> list[CallFrame]:
        """The nested calls that have branches inside."""
        return [step for step in self.root.all_steps() if isinstance(step, CallFrame)]

    def nodes(self) -> list[Node]:
        """The nodes that the outputs of this trace need, in topological order."""
        return topological_order(self.outputs, self.resolver())

    def resolver(self) -> Resolver:
        """Resolves each join to what this trace computed for it. The joins themselves are shared by all traces."""
        own_results: dict[Value, Value] = {}
        for call in self.calls():
            own_results.update(zip(call.call_exit.joins, call.call_exit.results))

        def resolve(value: Value) -> Value:
            while (target := own_results.get(value, value.target)) is not None:
                value = target
            return value

        return resolve

    @property
    def failed_in_python(self) -> bool:
        """Whether the error came from Python code that is not ours, outside any operator.

        The guards alone then decide that it is raised. An operator may fail for reasons of its own.
        """
        if isinstance(self.error, ScriptedError | MissingState):
            return True
        raised_in = self._traceback()[-1].tb_frame.f_code
        return not origin.is_own_code(raised_in.co_filename) and not self._failed_inside(Recorder.run_operator)

    @property
    def failed_deliberately(self) -> bool:
        """Whether the error is of a kind that a real input on this path would raise too, and not due to forcing."""
        is_about_emptiness = not self._failed_in_decomposition() and _EMPTY_TENSOR_ERROR.search(str(self.error))
        if is_about_emptiness and self._is_empty_on_whole_path():
            return True
        if self._failed_on_empty_list():
            return True
        if isinstance(self.error, EndlessLoop | MissingState):
            return True
        if not self.failed_in_python:
            return False
        if not self.forced_sizes and type(self.error) is ZeroDivisionError:
            return True  # the divisor is a plain number, such as the counter of a loop that made no iteration
        innermost = self._traceback()[-1]
        opcode = innermost.tb_frame.f_code.co_code[innermost.tb_lasti]
        return dis.opname[opcode] == "RAISE_VARARGS"  # a `raise` or an `assert`

    def _failed_on_empty_list(self) -> bool:
        """The length of a Python list follows from the tests alone, unless a made-up number was specialized."""
        data_guards = [guard for guard in self.guards() if guard.expression.data_dependent]
        if any(guard.expression.kind is not bool for guard in data_guards) or self._failed_in_decomposition():
            return False
        return bool(_EMPTY_LIST_ERROR.search(str(self.error)))

    def _failed_in_decomposition(self) -> bool:
        """The functional form of a write is traced as a decomposition is, but fails where the write would."""
        codes = [entry.tb_frame.f_code for entry in self._traceback()]
        callers = [caller for caller, callee in itertools.pairwise(codes) if callee is Recorder.record_as.__code__]
        return any(caller is not mutation.record.__code__ for caller in callers)

    def _is_empty_on_whole_path(self) -> bool:
        """Whether some sizes were forced to 0, and the guards allow them no other value. After `n < 3` they do."""
        emptied = [size for size, value in self.forced_sizes.items() if value == 0]
        outcomes = tuple((guard.expression, guard.value) for guard in self.guards() if guard.expression.kind is bool)
        return bool(emptied) and all(feasibility.must_be_zero(size, outcomes) for size in emptied)

    def _failed_inside(self, function: Callable[..., Any]) -> bool:
        return any(entry.tb_frame.f_code is function.__code__ for entry in self._traceback())

    def _traceback(self) -> list[TracebackType]:
        """The entries of the error's traceback, the innermost last."""
        assert self.error is not None
        entries = []
        entry = self.error.__traceback__
        while entry is not None:
            entries.append(entry)
            entry = entry.tb_next
        return entries
