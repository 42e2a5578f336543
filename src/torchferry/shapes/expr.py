"""Expressions on the sizes of dynamic axes, and how to evaluate, store and print them.

A trace runs at one size, but the file must work at all of them. So every size in a trace is kept as a formula on
the input axes. After a convolution of stride 2, the height is:

    height = algebra.ceildiv(axis("h"), 2)
    to_text(height)                                  # "(h + 1) // 2"
    to_json(height)                                  # ["floordiv", ["add", "h", 1], 2]
    Evaluator({"h": 7})(height)                      # 4
    Evaluator({"h": np.array([7, 8, 9])})(height)    # array([4, 4, 5])

This module keeps two things true:

- Expressions are interned: those of the same structure are one object. So `==` is a cheap test, and where it holds,
  the two are equal for every input. The reverse does not hold, although `algebra` makes it hold often.
- A constant is always a plain Python number, never an `Expr`.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np


class Expr:
    """An atom, or an operation on numbers and other expressions. Only `make` creates one.

    There are three atoms, with these `args`:

    - `axis` (name, lowest, highest) is the size of a dynamic input axis.
    - `dim` (tensor, axis) is an unbacked size: one that follows no known formula.
    - `item` (tensor) is the value of a tensor with one element.
    """

    __slots__ = ("__weakref__", "args", "bounds", "data_dependent", "kind", "op", "serial")

    #: One of `ATOMS`, or a key of `OPERATIONS`.
    op: str
    args: tuple[Any, ...]
    #: The Python type of its value: int, float or bool.
    kind: type
    #: Whether it contains a `dim` or an `item`, so that only a run of the model gives its value.
    data_dependent: bool
    #: Counts up in the order of creation. `algebra` sorts the operands of commutative operations by it.
    serial: int
    #: The cache of `intervals.bounds`.
    bounds: tuple[float, float] | None

    def __repr__(self) -> str:
        return to_text(self)


#: A number, a bool or an `Expr`. Python's numeric tower cannot be spelled usefully as a union.
Sym = Any

ATOMS = ("axis", "dim", "item")
_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()
_serials = itertools.count()


def make(op: str, kind: type, *args: Any) -> Expr:
    """Returns the interned expression exactly as given. `algebra` has the constructors that simplify."""
    # The types are part of the key, because 1, 1.0 and True are equal in Python.
    key = (op, kind, args, tuple(map(type, args)))
    existing = _interned.get(key)
    if existing is not None:
        return existing

    created = Expr()
    created.op = op
    created.kind = kind
    created.args = args
    created.serial = next(_serials)
    created.bounds = None
    created.data_dependent = op in ("dim", "item") or any(map(is_data_dependent, args))
    _interned[key] = created
    return created


def axis(name: str, lowest: int = 1, highest: float = float("inf")) -> Expr:
    """Returns the atom for a dynamic input axis. Both bounds are inclusive."""
    return make("axis", int, name, lowest, highest)


def is_data_dependent(value: Sym) -> bool:
    return isinstance(value, Expr) and value.data_dependent


def kind_of(value: Sym) -> type:
    """Returns the Python type of a constant, or of an expression's value."""
    return value.kind if isinstance(value, Expr) else type(value)


def subexpressions(*roots: Sym) -> Iterator[Sym]:
    """Yields each distinct expression and number within the roots, the roots included. Atoms are not entered."""
    seen = set()
    pending = list(roots)
    while pending:
        part = pending.pop()
        if part in seen:
            continue
        seen.add(part)
        yield part
        if isinstance(part, Expr) and part.op not in ATOMS:
            pending += part.args


def axis_names(*roots: Sym) -> set[str]:
    """Returns the names of the input axes that occur in the roots."""
    return {part.args[0] for part in subexpressions(*roots) if isinstance(part, Expr) and part.op == "axis"}


def _variadic(binary: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *args: functools.reduce(binary, args)


def _returning_int(rounding: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: np.asarray(rounding(np.asarray(x, np.float64))).astype(np.int64)


def _rounding_to(dtype: type) -> Callable[[Any], Any]:
    return lambda x: np.asarray(x, np.float64).astype(dtype).astype(np.float64)


#: What each operation computes, on numbers or on arrays of them. Files store these names in their metadata.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": _variadic(np.add),
    "mul": _variadic(np.multiply),
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "div": np.true_divide,
    "pow": np.float_power,
    "min": np.minimum,
    "max": np.maximum,
    "float": lambda x: np.asarray(x, np.float64),
    "float32": _rounding_to(np.float32),
    "float16": _rounding_to(np.float16),
    "floor": _returning_int(np.floor),
    "ceil": _returning_int(np.ceil),
    "trunc": _returning_int(np.trunc),
    "round": _returning_int(np.rint),
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "log2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "not": np.logical_not,
    "and": _variadic(np.logical_and),
    "or": _variadic(np.logical_or),
    "where": np.where,
}


class Evaluator:
    """Evaluates expressions, given one size for each axis, or an array of sizes for each."""

    def __init__(self, sizes: Mapping[str, Any]) -> None:
        self.sizes = sizes
        #: Every value computed so far. The owner may add the values of data-dependent atoms.
        self.known: dict[Expr, Any] = {}

    def __call__(self, value: Sym) -> Any:
        """Raises KeyError for a data-dependent atom that is not in `known`."""
        if not isinstance(value, Expr):
            return value
        if value not in self.known:
            self.known[value] = self._compute(value)
        return self.known[value]

    def _compute(self, value: Expr) -> Any:
        if value.op == "axis":
            return self.sizes[value.args[0]]
        if value.op in ATOMS:
            raise KeyError(value)
        operands = [self(arg) for arg in value.args]
        with np.errstate(all="ignore"):
            result = OPERATIONS[value.op](*operands)
        return result if np.ndim(result) else value.kind(result)


def to_json(value: Sym) -> Any:
    """Returns the form that files store: a number, the name of an axis, or `[operation, operand, ...]`."""
    if not isinstance(value, Expr):
        return value
    if value.op == "axis":
        return value.args[0]
    return [value.op, *map(to_json, value.args)]


def evaluate_json(value: Any, sizes: Mapping[str, Any]) -> Any:
    """Evaluates what `to_json` returned. Raises KeyError for an axis that is not in `sizes`."""
    if isinstance(value, str):
        return sizes[value]
    if not isinstance(value, list):
        return value
    operation = OPERATIONS[value[0]]
    with np.errstate(all="ignore"):
        return operation(*(evaluate_json(operand, sizes) for operand in value[1:]))


class _Infix(NamedTuple):
    """How an operator is written between its operands. One of higher precedence binds tighter."""

    symbol: str
    precedence: int


_INFIX = {
    "or": _Infix("or", 1),
    "and": _Infix("and", 2),
    "eq": _Infix("==", 3),
    "lt": _Infix("<", 3),
    "le": _Infix("<=", 3),
    "add": _Infix("+", 4),
    "mul": _Infix("*", 5),
    "div": _Infix("/", 5),
    "floordiv": _Infix("//", 5),
    "mod": _Infix("%", 5),
    "pow": _Infix("**", 6),
}
_NEGATED_SYMBOLS = {"eq": "!=", "lt": ">=", "le": ">"}
_DATA_DEPENDENT_TEXT = {"dim": "<size>", "item": "<value>"}


def to_text(value: Sym, outer_precedence: int = 0, depth: int = 9) -> str:
    """Writes the expression in Python's notation. What is nested deeper than `depth` becomes "..."."""
    if not isinstance(value, Expr):
        return str(value)
    if value.op == "axis":
        return value.args[0]
    if value.op in ATOMS:
        return _DATA_DEPENDENT_TEXT[value.op]
    if depth == 0:
        return "..."

    if value.op == "not" and value.args[0].op in _NEGATED_SYMBOLS:
        comparison = value.args[0]
        infix = _Infix(_NEGATED_SYMBOLS[comparison.op], _INFIX[comparison.op].precedence)
        operands = comparison.args
    elif value.op in _INFIX:
        infix = _INFIX[value.op]
        operands = value.args
    else:
        arguments = ", ".join(to_text(arg, 0, depth - 1) for arg in value.args)
        return f"{value.op}({arguments})"

    text = f" {infix.symbol} ".join(to_text(operand, infix.precedence, depth - 1) for operand in operands)
    text = text.replace("+ -1 * ", "- ").replace("+ -", "- ")  # there is no operation for subtraction
    return f"({text})" if infix.precedence <= outer_precedence else text
