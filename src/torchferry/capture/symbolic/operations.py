"""The operations on symbolic numbers, each as it acts on hints and as it acts on expressions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Sym


class Operation(NamedTuple):
    """One arithmetic or logical operation, in the two forms that a `SymNode` needs."""

    on_hints: Callable[..., Any]
    on_expressions: Callable[..., Sym]


def _math_function(name: str) -> Operation:
    return Operation(getattr(math, name), functools.partial(sym.function, name))


#: The keys are the names of the methods that torch calls on a node.
OPERATIONS: dict[str, Operation] = {
    "add": Operation(operator.add, sym.add),
    "sub": Operation(operator.sub, sym.sub),
    "mul": Operation(operator.mul, sym.mul),
    "truediv": Operation(operator.truediv, sym.div),
    "floordiv": Operation(operator.floordiv, sym.floordiv),
    "mod": Operation(operator.mod, sym.mod),
    "pow": Operation(operator.pow, sym.power),
    "neg": Operation(operator.neg, sym.neg),
    "abs": Operation(abs, sym.absolute),
    "eq": Operation(operator.eq, sym.eq),
    "ne": Operation(operator.ne, sym.ne),
    "lt": Operation(operator.lt, sym.lt),
    "le": Operation(operator.le, sym.le),
    "gt": Operation(operator.gt, sym.gt),
    "ge": Operation(operator.ge, sym.ge),
    "floor": Operation(math.floor, sym.floor),
    "ceil": Operation(math.ceil, sym.ceil),
    "trunc": Operation(math.trunc, sym.trunc),
    "round": Operation(round, sym.rounded),
    **{name: _math_function(name) for name in ("sqrt", "exp", "log", "log2", "sin", "cos")},
    "sym_min": Operation(min, sym.minimum),
    "sym_max": Operation(max, sym.maximum),
    "sym_float": Operation(float, sym.to_float),
    "sym_and": Operation(operator.and_, sym.all_of),
    "sym_or": Operation(operator.or_, sym.any_of),
    "sym_not": Operation(operator.not_, sym.negate),
    "sym_ite": Operation(lambda test, x, y: x if test else y, sym.where),
}

#: Further names under which torch calls the same operations.
SYNONYMS = {
    "int_floordiv": "floordiv",
    "int_truediv": "truediv",
    "float_truediv": "truediv",
    "float_pow": "pow",
    "pow_by_natural": "pow",
    "and_": "sym_and",
    "or_": "sym_or",
}
