"""The numbers that a model gets for its sizes. They compute like `int` and `float`, and remember how.

Whenever Python takes one as a plain number or a bool, the recording notes a guard.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym, kind_of

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Guards(Protocol):
    """The recording that a number belongs to."""

    active: bool

    def branch_on(self, test: Sym, hint: bool) -> bool: ...
    def specialize(self, value: Sym, hint: Any) -> Any: ...
    def format_size(self, value: Sym, hint: Any, spec: str) -> str: ...
    def require(self, condition: Sym) -> None: ...


class SymNode:
    """An expression, and its value in this run. It has the methods that torch's C++ expects of a symbolic node."""

    def __init__(self, guards: Guards, expr: Sym, hint: Any) -> None:
        self.guards, self._expr, self.hint = guards, expr, hint

    @property
    def expr(self) -> Sym:
        """One that outlives its recording, in some cache, is a plain number from then on."""
        return self._expr if self.guards.active else self.hint

    def apply(self, name: str, *others: SymNode) -> SymNode:
        compute, express = OPERATIONS[name]
        if name in ("floordiv", "mod", "truediv"):
            self.guards.require(sym.ne(others[0].expr, 0))
        guards = next((each.guards for each in (self, *others) if each.guards.active), self.guards)
        hint = compute(self.hint, *(other.hint for other in others))
        return SymNode(guards, express(self.expr, *(other.expr for other in others)), hint)

    def guard(self, *_: Any) -> Any:
        if not isinstance(self.expr, Expr):
            return self.hint
        return (
            self.guards.branch_on(self.expr, self.hint)
            if self.is_bool()
            else self.guards.specialize(self.expr, self.hint)
        )

    int_ = bool_ = guard_int = guard_float = guard_bool = guard_size_oblivious = guard

    def expect_true(self, *_: Any) -> bool:
        self.guards.require(self.expr)
        return bool(self.hint)

    # torch asks these where either answer is right, and one allows a shortcut.
    def guard_or_false(self, *_: Any) -> bool:
        return self.expr is True

    def guard_or_true(self, *_: Any) -> bool:
        return self.expr is not False

    statically_known_true = guard_or_false

    def is_int(self) -> bool:
        return type(self.hint) is int

    def is_float(self) -> bool:
        return type(self.hint) is float

    def is_bool(self) -> bool:
        return type(self.hint) is bool

    def is_nested_int(self) -> bool:
        return False

    def is_symbolic(self) -> bool:
        return isinstance(self.expr, Expr)

    def is_constant(self) -> bool:
        return not self.is_symbolic()

    def has_hint(self) -> bool:
        return True

    def maybe_as_int(self) -> int | None:
        return None if self.is_symbolic() else self.hint

    def wrap_int(self, value: Any) -> SymNode:
        return SymNode(self.guards, value, value)

    wrap_float = wrap_bool = wrap_int

    def sym_sum(self, terms: Sequence[SymNode]) -> SymNode:
        return functools.reduce(lambda total, term: total.apply("add", term), terms)

    def clone(self) -> SymNode:
        return self

    def str(self) -> Any:
        return repr(self.hint)

    _graph_repr = str

    # Only disguised tensors are asked for their layout, and those are contiguous.
    def is_contiguous(self, *_: Any) -> SymNode:
        return self.wrap_bool(True)

    def is_channels_last_contiguous_2d(self, *_: Any) -> SymNode:
        return self.wrap_bool(False)

    is_non_overlapping_and_dense = is_contiguous
    is_channels_last_contiguous_3d = is_channels_last_strides_2d = is_channels_last_strides_3d = (
        is_channels_last_contiguous_2d
    )


def _function(name: str) -> tuple[Callable[..., Any], Callable[..., Sym]]:
    return getattr(math, name), lambda a: sym.function(name, a)


#: For each operation, what Python computes and how it is expressed.
OPERATIONS: dict[str, tuple[Callable[..., Any], Callable[..., Sym]]] = {
    **{name: (getattr(operator, name), getattr(sym, name)) for name in ("add", "sub", "mul", "floordiv", "mod", "neg")},
    **{name: (getattr(operator, name), getattr(sym, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: (getattr(math, name), getattr(sym, name)) for name in ("floor", "ceil", "trunc")},
    **{name: _function(name) for name in ("sqrt", "exp", "log", "log2", "sin", "cos")},
    "truediv": (operator.truediv, sym.div),
    "pow": (operator.pow, sym.power),
    "abs": (abs, sym.absolute),
    "round": (round, sym.rounded),
    "sym_min": (min, sym.minimum),
    "sym_max": (max, sym.maximum),
    "sym_float": (float, sym.to_float),
    "sym_and": (operator.and_, sym.all_of),
    "sym_or": (operator.or_, sym.any_of),
    "sym_not": (operator.not_, sym.negate),
    "sym_ite": (lambda test, a, b: a if test else b, sym.where),
}
_SYNONYMS = {
    "int_floordiv": "floordiv", "int_truediv": "truediv", "float_truediv": "truediv", "float_pow": "pow",
    "pow_by_natural": "pow", "and_": "sym_and", "or_": "sym_or",
}  # fmt: skip
for _name, _operation in ({name: name for name in OPERATIONS} | _SYNONYMS).items():
    setattr(SymNode, _name, lambda self, *others, name=_operation: self.apply(name, *others))


def is_symbolic(value: Any) -> bool:
    return issubclass(type(value), SYMBOLIC) and isinstance(value.node, SymNode)


def hint(value: Any) -> Any:
    return value.node.hint if is_symbolic(value) else value


def expression(value: Any) -> Any:
    return value.node.expr if is_symbolic(value) else value


def wrap(scalar: SymNode) -> Any:
    """What the model sees. A bool is decided at once, as torch's argument parser rejects a symbolic one."""
    if not scalar.is_symbolic() or scalar.is_bool():
        return scalar.guard()
    return (
        SymbolicInt(scalar)
        if kind_of(scalar.expr) is int
        else SymbolicFloat(SymNode(scalar.guards, scalar.expr, float(scalar.hint)))
    )


def compute(name: str, *values: Any) -> Any:
    """One of `OPERATIONS`, on numbers of which any may be symbolic."""
    values = tuple(
        value.item() if type(value).__module__ == "numpy" and np.ndim(value) == 0 else value for value in values
    )
    if not all(is_symbolic(value) or isinstance(value, int | float) for value in values):
        return NotImplemented
    some = next((value.node for value in values if is_symbolic(value)), None)
    if some is None:
        return OPERATIONS[name][0](*values)
    first, *others = (value.node if is_symbolic(value) else some.wrap_int(value) for value in values)
    return wrap(first.apply(name, *others))


class _Number:
    node: SymNode

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(size, int)` is true, as it is in a plain run."""
        return type(self.node.hint)

    def __bool__(self) -> bool:
        return bool(compute("ne", self, 0))

    def __int__(self) -> int:
        return int(hint(whole) if not is_symbolic(whole := compute("trunc", self)) else whole.node.guard())

    def __float__(self) -> float:
        return float(self.node.guard())

    def __hash__(self) -> int:
        return hash(self.node.guard())

    def __format__(self, spec: str) -> str:
        return self.node.guards.format_size(self.node.expr, self.node.hint, spec)

    def __repr__(self) -> str:
        return format(self, "")

    __str__ = __repr__

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None or (digits >= 0 and self.node.is_int()):
            return compute("round", self)
        # Python rounds the exact decimal expansion, which no float arithmetic gives.
        return compute("sym_float", round(self)) if digits == 0 else round(self.node.guard(), digits)

    def __divmod__(self, other: Any) -> Any:
        return compute("floordiv", self, other), compute("mod", self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return compute("floordiv", other, self), compute("mod", other, self)

    def item(self) -> Any:
        return self

    __pos__ = __copy__ = item

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def astype(self, dtype: Any) -> Any:
        """NumPy's functions give such a number too."""
        return compute("trunc" if np.dtype(dtype).kind in "iu" else "sym_float", self)

    def is_integer(self) -> bool:
        return bool(compute("eq", compute("floor", self), self))


for _name in OPERATIONS.keys() - {"round"}:
    setattr(_Number, f"__{_name}__", lambda self, *others, name=_name: compute(name, self, *others))
for _name in ("add", "sub", "mul", "floordiv", "mod", "truediv", "pow"):
    setattr(_Number, f"__r{_name}__", lambda self, other, name=_name: compute(name, other, self))


class SymbolicInt(_Number, torch.SymInt):
    def __index__(self) -> int:
        return int(self.node.guard())

    def __lshift__(self, bits: Any) -> Any:
        return self * 2**bits

    def __rshift__(self, bits: Any) -> Any:
        return self // 2**bits

    def __rlshift__(self, number: Any) -> Any:
        return number * 2**self

    def __and__(self, mask: Any) -> Any:
        if type(mask) is int and (mask + 1).bit_count() == 1 and mask >= 0:
            return self % (mask + 1)
        if type(mask) is int and mask < 0 and (-mask).bit_count() == 1:
            return self // -mask * -mask
        return int(self) & mask

    __rand__ = __and__

    def bit_length(self) -> Any:
        return compute("ceil", compute("log2", abs(self) + 1))


class SymbolicFloat(_Number, torch.SymFloat):
    pass
