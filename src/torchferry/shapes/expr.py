"""Expressions on the sizes of dynamic axes, and their evaluation on many sizes at once.

Equal expressions are one object, so `==` on them is a cheap test for "the same for every input".
A value that is known is always a plain Python number, never an `Expr`.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np


class Expr:
    """An operation on numbers and other expressions, or an atom.

    The atoms are `axis` (name, lowest, highest), `dim` (tensor, axis) for a size that follows no known
    formula, and `item` (tensor). The last two make an expression *opaque*: only a run gives its value.
    """

    __slots__ = ("__weakref__", "args", "bounds", "data_dependent", "kind", "op", "serial")

    op: str
    args: tuple[Any, ...]
    kind: type
    data_dependent: bool
    serial: int
    bounds: tuple[float, float] | None

    def __repr__(self) -> str:
        return to_text(self)


#: A number, a bool or an `Expr`. Python's numeric tower cannot be spelled usefully as a union.
Sym = Any

ATOMS = ("axis", "dim", "item")
_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()
_serials = itertools.count()


def make(op: str, kind: type, *args: Any) -> Expr:
    """The expression as given. `algebra` has the constructors that simplify."""
    key = (op, kind, args, tuple(map(type, args)))
    if (found := _interned.get(key)) is None:
        found = _interned[key] = Expr()
        found.op, found.kind, found.args, found.serial, found.bounds = op, kind, args, next(_serials), None
        found.data_dependent = op in ("dim", "item") or any(map(is_data_dependent, args))
    return found


def axis(name: str, lowest: int = 1, highest: float = float("inf")) -> Expr:
    return make("axis", int, name, lowest, highest)


def is_data_dependent(value: Sym) -> bool:
    return isinstance(value, Expr) and value.data_dependent


def kind_of(value: Sym) -> type:
    return value.kind if isinstance(value, Expr) else type(value)


def subexpressions(*roots: Sym) -> Iterator[Sym]:
    """Every distinct subexpression and number."""
    seen, pending = set(), list(roots)
    while pending:
        if (part := pending.pop()) not in seen:
            seen.add(part)
            yield part
            if isinstance(part, Expr) and part.op not in ATOMS:
                pending += part.args


def axis_names(*roots: Sym) -> set[str]:
    return {part.args[0] for part in subexpressions(*roots) if isinstance(part, Expr) and part.op == "axis"}


def _all_of(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *args: functools.reduce(function, args)


def _whole(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: np.asarray(function(np.asarray(x, np.float64))).astype(np.int64)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": _all_of(np.add),
    "mul": _all_of(np.multiply),
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "div": np.true_divide,
    "pow": np.float_power,
    "min": np.minimum,
    "max": np.maximum,
    "float": lambda x: np.asarray(x, np.float64),
    "floor": _whole(np.floor),
    "ceil": _whole(np.ceil),
    "trunc": _whole(np.trunc),
    "round": _whole(np.rint),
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
    "and": _all_of(np.logical_and),
    "or": _all_of(np.logical_or),
    "where": np.where,
}


class Evaluator:
    """Gives expressions their values, for one size of each axis or for an array of sizes."""

    def __init__(self, sizes: Mapping[str, Any]) -> None:
        self.sizes = sizes
        self.known: dict[Expr, Any] = {}

    def __call__(self, value: Sym) -> Any:
        """Raises KeyError for an opaque atom that is not in `known`."""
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
    """A number, the name of an axis, or `[operation, operand, ...]`."""
    if not isinstance(value, Expr):
        return value
    return value.args[0] if value.op == "axis" else [value.op, *map(to_json, value.args)]


def evaluate_json(value: Any, sizes: Mapping[str, Any]) -> Any:
    if not isinstance(value, list):
        return sizes[value] if isinstance(value, str) else value
    with np.errstate(all="ignore"):
        return OPERATIONS[value[0]](*(evaluate_json(operand, sizes) for operand in value[1:]))


_INFIX = {
    "or": ("or", 1), "and": ("and", 2), "eq": ("==", 3), "lt": ("<", 3), "le": ("<=", 3), "add": ("+", 4),
    "mul": ("*", 5), "div": ("/", 5), "floordiv": ("//", 5), "mod": ("%", 5), "pow": ("**", 6),
}  # fmt: skip
_NEGATED = {"eq": "!=", "lt": ">=", "le": ">"}


def to_text(value: Sym, outer: int = 0, depth: int = 9) -> str:
    """The expression in Python's notation. What lies deeper than `depth` is left out."""
    if not isinstance(value, Expr):
        return str(value)
    if value.op in ATOMS:
        return value.args[0] if value.op == "axis" else {"dim": "<size>", "item": "<value>"}[value.op]
    if depth == 0:
        return "..."
    negated = value.op == "not" and value.args[0].op in _NEGATED
    inner = value.args[0] if negated else value
    if inner.op not in _INFIX:
        return f"{value.op}({', '.join(to_text(arg, 0, depth - 1) for arg in value.args)})"
    sign, level = _INFIX[inner.op]
    written = f" {_NEGATED[inner.op] if negated else sign} ".join(to_text(arg, level, depth - 1) for arg in inner.args)
    written = written.replace("+ -1 * ", "- ").replace("+ -", "- ")
    return f"({written})" if level <= outer else written
