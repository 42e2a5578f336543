"""Finds how many calls it takes until the guards on counters have outcomes that they have not had yet.

For `if self.calls > 1000:` with `calls` at 3 and growing by 1, that is 998. A counter is any input of one element, or
any size of the state, that changed by the same amount in each of the last two calls. Its future is extrapolated, and
the guards are evaluated on that. This only aims the calls that are then really made, so it need not be exact.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from torchferry.capture.ir.values import INPUT, RESHAPES, Value, resolved
from torchferry.shapes import expr
from torchferry.shapes.expr import Evaluator, Expr

#: Every number of calls up to this is tried. Beyond it, those that lead to a constant of a guard, and a sparse sample.
_DENSE_CALLS = 2**16
_FARTHEST_CALL = 2**30

_PASSING_OPERATORS = RESHAPES | {"Identity", "Expand", "Gather", "ReduceMax", "ReduceMin", "ReduceSum"}
#: What a model does to a counter that it keeps in a tensor, on its way to a test.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Mod": np.mod, "Min": np.minimum,
    "Max": np.maximum, "Neg": np.negative, "Abs": np.abs, "Floor": np.floor, "Equal": np.equal, "Less": np.less,
    "LessOrEqual": np.less_equal, "Greater": np.greater, "GreaterOrEqual": np.greater_equal, "Not": np.logical_not,
    "And": np.logical_and, "Or": np.logical_or, "Where": np.where,
}  # fmt: skip

#: The outcome of each of the tests.
Outcomes = tuple[Any, ...]


class Trend(NamedTuple):
    """The value of an input or an axis before the next call, and what each call adds to it."""

    value: float
    step: float


class CounterGuards:
    """Those of a model's guards that depend on nothing but sizes and the state's inputs of one element."""

    def __init__(self, tests: Iterable[Expr], scalars: Collection[str], axes: Collection[str]) -> None:
        self.tests: list[Expr] = []
        self._constants: set[float] = set()
        ones = dict.fromkeys([*scalars, *axes], np.ones(1))
        for test in tests:
            try:
                self._evaluate(test, ones)
            except KeyError:
                continue
            self.tests.append(test)
            self._constants |= {part for part in expr.subexpressions(test) if type(part) in (int, float)}

    def outcomes(self, trends: Mapping[str, Trend]) -> Outcomes:
        """The outcomes in the next call."""
        return tuple(self._outcomes_after(np.zeros(1), trends)[0].tolist())

    def calls_until_new(self, trends: Mapping[str, Trend], seen: Collection[Outcomes], most: int | None) -> int | None:
        """How many calls come before the first with outcomes not `seen`. None if there is none within `most`."""
        if not self.tests:
            return None
        calls = self._far_calls(trends) if most is None else np.arange(most + 1, dtype=np.float64)
        outcomes = self._outcomes_after(calls, trends)
        is_new = np.ones(len(calls), bool)
        for known in seen:
            is_new &= (outcomes != known).any(axis=1)
        return int(calls[is_new].min()) if is_new.any() else None

    def _far_calls(self, trends: Mapping[str, Trend]) -> np.ndarray:
        calls = [np.arange(_DENSE_CALLS), np.geomspace(_DENSE_CALLS, _FARTHEST_CALL, 64)]
        for value, step in trends.values():
            if not step:
                continue
            for constant in self._constants:
                calls += [(sign * constant - value) / step + np.arange(-2, 3) for sign in (1, -1)]
        joined = np.rint(np.concatenate(calls))
        return joined[(joined >= 0) & (joined <= _FARTHEST_CALL)]

    def _outcomes_after(self, calls: np.ndarray, trends: Mapping[str, Trend]) -> np.ndarray:
        """A row for each number of calls, with a column for each test."""
        values = {name: trend.value + trend.step * calls for name, trend in trends.items()}
        outcomes = np.zeros((len(calls), len(self.tests)))
        for column, test in enumerate(self.tests):
            outcomes[:, column] = self._evaluate(test, values)
        return outcomes

    def _evaluate(self, test: Expr, values: Mapping[str, np.ndarray]) -> Any:
        """Raises KeyError if the test depends on anything else than `values`."""

        @functools.cache
        def element_of(value: Value) -> Any:
            value = resolved(value)
            node = value.node
            if node.op == INPUT:
                return values[value.name or ""]
            if value.content is not None and value.content.size == 1:
                element = value.content.item()
                if type(element) in (int, float):
                    self._constants.add(element)
                return self._evaluate(element, values) if isinstance(element, Expr) else element
            if node.op in _PASSING_OPERATORS or node.op == "Cast":
                return element_of(value.first_input)
            operation = _OPERATORS[node.op]
            with np.errstate(all="ignore"):
                result = operation(*(np.asarray(element_of(operand), np.float64) for operand in node.inputs))
            return np.trunc(result) if node.op == "Div" and value.dtype.is_integer() else result

        evaluate = Evaluator(values)
        for part in expr.subexpressions(test):
            if isinstance(part, Expr) and part.op == "item":
                evaluate.known[part] = element_of(part.args[0])
        return evaluate(test)
