"""The numbers that a model gets for its sizes, and from `item()`.

If `x.shape[2]` were a plain int, the example's size would end up in the graph as a constant. So the model gets a number
that computes like an `int` or a `float`, and carries two things: an *expression* over the dynamic axes, and a *hint*,
which is its value in this run.

    h = x.shape[2]          # expression h, hint 32
    half = (h + 1) // 2     # expression (h + 1) // 2, hint 16
    x.view(-1, half)        # the graph computes (h + 1) // 2
    if half > 8: ...        # Python needs a bool: a guard on (h + 1) // 2 > 8
    names[half]             # Python needs an int: a guard that specializes (h + 1) // 2 to 16

There are two layers, as in torch. `SymbolicInt` and `SymbolicFloat` are what the model holds. They derive from
`torch.SymInt` and `torch.SymFloat`, so operators accept them. Each wraps a `SymNode`, whose methods torch's C++ calls.

This module keeps these things true:

- The model gets a hint as a plain value only by way of the guard recorder.
- The model never holds a symbolic bool, nor a symbolic number whose expression is a constant. See `wrap`.
- A number that outlives its trace, as in a cache, acts as its hint from then on.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from torchferry.capture.symbolic import dict_keys, numpy_scalars
from torchferry.capture.symbolic.operations import OPERATIONS, SYNONYMS
from torchferry.shapes import algebra as sym
from torchferry.shapes import float_functions
from torchferry.shapes.expr import Expr, Sym, kind_of

_TORCH_SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Guards(Protocol):
    """What a number needs of the `GuardRecorder` of the trace that it belongs to."""

    active: bool
    broadcast_tests: set[Sym]

    def branch_on(self, test: Sym, hint: bool) -> bool: ...
    def specialize(self, value: Sym, hint: Any) -> Any: ...
    def require(self, condition: Sym) -> None: ...


class SymNode:
    """An expression and its hint, with the methods that torch's C++ expects of a symbolic node.

    `_define_operations` adds a method for each entry of `OPERATIONS`.
    """

    def __init__(self, guards: Guards, expr: Sym, hint: Any) -> None:
        self.guards = guards
        self.hint = hint
        self._expr = expr

    @property
    def expr(self) -> Sym:
        """The expression, or just the hint while the trace is paused and once it has ended."""
        return self._expr if self.guards.active else self.hint

    def apply(self, name: str, *others: SymNode) -> SymNode:
        """Applies one of `OPERATIONS`, with this node as the first operand."""
        operation = OPERATIONS[name]
        if name in ("floordiv", "mod", "truediv"):
            self.guards.require(sym.ne(others[0].expr, 0))
        # An operand may be left over from an earlier trace. The result belongs to the one that is running.
        guards = next((node.guards for node in (self, *others) if node.guards.active), self.guards)
        hint = operation.on_hints(self.hint, *(other.hint for other in others))
        expr = operation.on_expressions(self.expr, *(other.expr for other in others))
        return SymNode(guards, expr, hint)

    def guard(self, *_: Any) -> Any:
        """Returns the plain bool or number, and guards on it."""
        if not isinstance(self.expr, Expr):
            return self.hint
        if self.is_bool():
            return self.guards.branch_on(self.expr, self.hint)
        return self.guards.specialize(self.expr, self.hint)

    int_ = bool_ = guard_int = guard_float = guard_bool = guard_size_oblivious = guard

    def expect_true(self, *_: Any) -> bool:
        """torch calls this for a condition without which it raises, so that is a shape constraint."""
        self.guards.require(self.expr)
        return bool(self.hint)

    # torch asks these where the default answer is always right, and the other only allows a shortcut. Giving the
    # default for anything symbolic needs no guard.
    def guard_or_false(self, *_: Any) -> bool:
        if isinstance(self.expr, Expr) and self.expr in self.guards.broadcast_tests:
            return bool(self.guard())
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
        """Returns a node of the same trace for a constant."""
        return SymNode(self.guards, value, value)

    wrap_float = wrap_bool = wrap_int

    def sym_sum(self, addends: Sequence[SymNode]) -> SymNode:
        return functools.reduce(lambda total, addend: total.apply("add", addend), addends)

    def clone(self) -> SymNode:
        return self

    def str(self) -> Any:
        return repr(self.hint)

    _graph_repr = str

    # torch asks about the memory format only for a `SymbolicShapeTensor`, and those have contiguous strides.
    def is_contiguous(self, *_: Any) -> SymNode:
        return self.wrap_bool(True)

    def is_channels_last_contiguous_2d(self, *_: Any) -> SymNode:
        return self.wrap_bool(False)

    is_non_overlapping_and_dense = is_contiguous
    is_channels_last_contiguous_3d = is_channels_last_contiguous_2d
    is_channels_last_strides_2d = is_channels_last_contiguous_2d
    is_channels_last_strides_3d = is_channels_last_contiguous_2d


def is_symbolic(value: Any) -> bool:
    """Whether the value is a number that wraps one of our nodes."""
    return issubclass(type(value), _TORCH_SYMBOLIC_TYPES) and isinstance(value.node, SymNode)


def hint(value: Any) -> Any:
    """Returns a symbolic number's value in this run, without a guard. Anything else is returned as it is."""
    return value.node.hint if is_symbolic(value) else value


def expression(value: Any) -> Any:
    """Returns a symbolic number's expression. Anything else is returned as it is."""
    return value.node.expr if is_symbolic(value) else value


def wrap(node: SymNode) -> Any:
    """Returns what the model gets for a node.

    A constant becomes a plain number. A bool is guarded on at once, as torch's argument parser rejects a symbolic one.
    """
    if not node.is_symbolic() or node.is_bool():
        return node.guard()
    if kind_of(node.expr) is int:
        return SymbolicInt(node)
    return SymbolicFloat(SymNode(node.guards, node.expr, float(node.hint)))


def compute(name: str, *values: Any) -> Any:
    """Applies the operation of this name, such as "add" or "sym_max", to numbers of which any may be symbolic.

    Like Python's own operators, it returns NotImplemented if an operand is no number.
    """
    numbers = [value[()] if type(value) is np.ndarray and value.ndim == 0 else value for value in values]
    if not all(is_symbolic(number) or isinstance(number, int | float | np.number | np.bool_) for number in numbers):
        return NotImplemented
    if not any(map(is_symbolic, numbers)):
        return OPERATIONS[name].on_hints(*map(_as_python_number, numbers))
    if name not in numpy_scalars.PYTHON_CONVERSIONS and any(numpy_type(number) is not None for number in numbers):
        return _compute_as_numpy(name, numbers)
    return _compute_as_python(name, numbers)


def _compute_as_python(name: str, numbers: Sequence[Any]) -> Any:
    numbers = [_as_python_number(number) for number in numbers]
    any_node = next((number.node for number in numbers if is_symbolic(number)), None)
    if any_node is None:
        return OPERATIONS[name].on_hints(*numbers)
    first, *others = [number.node if is_symbolic(number) else any_node.wrap_int(number) for number in numbers]
    return wrap(first.apply(name, *others))


def _compute_as_numpy(name: str, numbers: Sequence[Any]) -> Any:
    plain_numbers = [number.plain_hint() if is_symbolic(number) else number for number in numbers]
    dtype = numpy_scalars.common_type(name, plain_numbers)
    if dtype.kind == "f" and dtype.itemsize < 8:
        numbers = [as_numpy_scalar(number, dtype) for number in numbers]
    result = _compute_as_python(name, numbers)
    if isinstance(result, bool):
        return result
    return as_numpy_scalar(result, dtype, fits=name in numpy_scalars.CANNOT_OVERFLOW)


def as_numpy_scalar(number: Any, dtype: Any, fits: bool = False) -> Any:
    """Casts a number to one of NumPy's types. `fits` says that it is within the range of an integer type."""
    dtype = np.dtype(dtype)
    if not is_symbolic(number) or dtype.kind not in "iuf":
        return np.asarray(number.node.guard() if is_symbolic(number) else number).astype(dtype)[()]
    node = number.node
    computed_as = np.dtype(np.int64) if fits and dtype.kind != "f" else dtype
    expr = numpy_scalars.converted(node.expr, computed_as)
    result = wrap(SymNode(node.guards, expr, numpy_scalars.converted(node.hint, computed_as)))
    if not is_symbolic(result):
        return dtype.type(result)
    result.numpy_type = dtype
    return result


def as_same_type(number: Any, like: Any) -> Any:
    """Makes the number a NumPy scalar of the type of `like`, if that is one."""
    dtype = numpy_type(like)
    return number if dtype is None else as_numpy_scalar(number, dtype, fits=True)


def derived(number: Any, formula: Callable[[Sym], Sym]) -> Any:
    """Applies a function of `algebra` to a symbolic number."""
    node = number.node
    return wrap(SymNode(node.guards, formula(node.expr), formula(node.hint)))


def numpy_type(number: Any) -> np.dtype[Any] | None:
    """The type of a NumPy scalar, real or symbolic. It is None for Python's own numbers."""
    if isinstance(number, np.generic):
        return number.dtype
    return getattr(number, "numpy_type", None) if is_symbolic(number) else None


def _as_python_number(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


class _SymbolicNumber:
    """What `SymbolicInt` and `SymbolicFloat` share. `_define_operations` adds the arithmetic and the comparisons.

    Python insists on a plain result from `__bool__`, `__int__`, `__float__` and `__hash__`, so those add a guard.
    """

    node: SymNode
    #: The type of the NumPy scalar that this stands for, or None if it stands for one of Python's numbers.
    numpy_type: np.dtype[Any] | None = None

    def plain_hint(self) -> Any:
        """The number that a plain run has here. It adds no guard."""
        if self.numpy_type is None:
            return self.node.hint
        return self.numpy_type.type(self.node.hint)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance(size, int)` true, as it is in a plain run. Only `type(size)` tells the difference."""
        return type(self.node.hint)

    def __bool__(self) -> bool:
        return bool(compute("ne", self, 0))

    def __int__(self) -> int:
        truncated = compute("trunc", self)
        if is_symbolic(truncated):
            return int(truncated.node.guard())
        return int(truncated)

    def __float__(self) -> float:
        return float(self.node.guard())

    def __hash__(self) -> int:
        return hash(self.node.guard())

    def __format__(self, spec: str) -> str:
        return dict_keys.format_number(self, spec)

    def __str__(self) -> str:
        if self.numpy_type is None or self.numpy_type.kind != "f":
            return format(self, "")
        return dict_keys.text_by(str, self)

    def __repr__(self) -> str:
        if self.numpy_type is None:
            return format(self, "")
        return dict_keys.text_by(repr, self)

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None or (digits >= 0 and self.node.is_int()):
            return compute("round", self)
        if digits == 0:
            return as_same_type(compute("sym_float", round(self)), self)
        # Python rounds the exact decimal expansion, which no float arithmetic gives, so this specializes.
        self.node.guard()
        return round(self.plain_hint(), digits)

    def __divmod__(self, other: Any) -> Any:
        return compute("floordiv", self, other), compute("mod", self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return compute("floordiv", other, self), compute("mod", other, self)

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def is_integer(self) -> bool:
        return bool(compute("eq", compute("floor", self), self))

    # These two are the methods of a NumPy scalar.
    def astype(self, dtype: Any) -> Any:
        return as_numpy_scalar(self, dtype)

    def item(self) -> Any:
        return wrap(self.node)

    def __pos__(self) -> Any:
        return self

    __copy__ = __pos__


class SymbolicInt(_SymbolicNumber, torch.SymInt):
    """A symbolic `int`. Expressions have no bit operations, so the common ones are written as arithmetic."""

    def __index__(self) -> int:
        return int(self.node.guard())

    def __lshift__(self, bits: Any) -> Any:
        return self * 2**bits

    def __rshift__(self, bits: Any) -> Any:
        return self // 2**bits

    def __rlshift__(self, number: Any) -> Any:
        return number * 2**self

    def __and__(self, mask: Any) -> Any:
        if type(mask) is int:
            if mask >= 0 and (mask + 1).bit_count() == 1:  # `size & 7` is the remainder by 8.
                return self % (mask + 1)
            if mask < 0 and (-mask).bit_count() == 1:  # `size & ~7` rounds down to a multiple of 8.
                return self // -mask * -mask
        return int(self) & mask

    __rand__ = __and__

    def bit_length(self) -> Any:
        return derived(self, float_functions.bit_length)


class SymbolicFloat(_SymbolicNumber, torch.SymFloat):
    """A symbolic `float`."""


def _define_operations() -> None:
    """Adds the methods for `OPERATIONS`: `add` to the node, `__add__` and `__radd__` to the number, and so on."""

    def node_method(name: str) -> Callable[..., SymNode]:
        return lambda self, *others: self.apply(name, *others)

    def number_method(name: str) -> Callable[..., Any]:
        return lambda self, *others: compute(name, self, *others)

    def reflected_number_method(name: str) -> Callable[..., Any]:
        return lambda self, other: compute(name, other, self)

    for name in OPERATIONS:
        setattr(SymNode, name, node_method(name))
        if name != "round":  # `__round__` also takes a number of digits, and is written out above.
            setattr(_SymbolicNumber, f"__{name}__", number_method(name))
    for synonym, name in SYNONYMS.items():
        setattr(SymNode, synonym, node_method(name))
    for name in ("add", "sub", "mul", "floordiv", "mod", "truediv", "pow"):
        setattr(_SymbolicNumber, f"__r{name}__", reflected_number_method(name))


_define_operations()
