"""The tables of translations, and how to add an operator to them.

An operator is one decorated function in the file of its family (a new file must be imported in `__init__.py`).
docs/architecture.md has the steps for adding one. The decorator takes the operator's aten name without an overload, so
one function serves all the overloads. That function receives the arguments of the operator's schema, with every
default filled in: positional ones by position, and keyword-only ones by name. In-place and `out=` variants need
nothing of their own (see `functional_form`). There are four kinds of function.

A *rule* writes ONNX nodes with the graph builder `op`. It gets a `Value` for each tensor, and an int or an expression
for each size. `op.dtype` is the dtype of PyTorch's result, and `op.cast(x)` casts to it. The tracer casts what the rule
returns to that dtype too, and checks its shape against the real result. A rule returns None to decline.

    @translates("silu")
    def silu(op: GraphBuilder, x: Value) -> Value:
        return op.Mul(x, op.Sigmoid(x))

A *complex rule* is used in place of the rule when an argument or the result is complex. Most operators need none,
because the builder applies linear ONNX operators to the real and imaginary parts by itself.

    @translates_complex("isnan")
    def isnan(op: GraphBuilder, z: Value) -> Value:
        real, imaginary = parts(op, z)
        return op.Or(op.IsNaN(real), op.IsNaN(imaginary))

A *decomposition* is plain PyTorch that is traced in the operator's place. Its sizes are symbolic, so an `if` on one is
a branch like any in the model; for a loop, see `repeating.repeat`. It is tried before the operator's rule, and returns
NotImplemented to decline. Its result must alias the input only if the operator's does, which is why some end in
`.clone()`.

    @decomposition("glu")
    def glu(x: Tensor, dim: int) -> Tensor:
        value, gate = x.chunk(2, dim)
        return value * gate.sigmoid()

An *inverse* goes with the rule of a view, and says what a write to the view does to its base. It gets the base's old
value, the view's new value and the view's other arguments, and returns the base's new value.

    @inverts("transpose")
    def transpose_back(op: GraphBuilder, old: Value, new: Value, first: int, second: int) -> Value:
        return transpose(op, new, first, second)
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchferry.capture.ir.builder import Untranslatable

Function = TypeVar("Function", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}
COMPLEX_RULES: dict[str, Callable[..., Any]] = {}
INVERSES: dict[str, Callable[..., Any]] = {}
SPARSE_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}
#: The names of the decompositions that were registered with `view=True`.
VIEW_DECOMPOSITIONS: set[str] = set()
#: The names of the decompositions that were registered with `checked=True`.
CHECKED_DECOMPOSITIONS: set[str] = set()


def _register(table: dict[str, Callable[..., Any]], names: Sequence[str]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for name in names:
            table[name] = function
        return function

    return register


def translates(*names: str) -> Callable[[Function], Function]:
    """Registers a function as the rule of these operators."""
    return _register(RULES, names)


def translates_complex(*names: str) -> Callable[[Function], Function]:
    """Registers a function as the rule of these operators for when an argument or the result is complex."""
    return _register(COMPLEX_RULES, names)


def decomposition(*names: str, view: bool = False, checked: bool = False) -> Callable[[Function], Function]:
    """Registers a function as the decomposition of these operators.

    Args:
        names: The operators.
        view: The results are views. The decomposition is then traced even for a constant, because the model may later
            write something through the view that depends on the inputs.
        checked: The operator raises on some arguments that the decomposition would accept, such as a singular matrix.
            The real operator is then run first, so that the model sees the same error.
    """
    if view:
        VIEW_DECOMPOSITIONS.update(names)
    if checked:
        CHECKED_DECOMPOSITIONS.update(names)
    return _register(DECOMPOSITIONS, names)


def sparse_decomposition(*names: str) -> Callable[[Function], Function]:
    """Registers a function as the decomposition of these operators for sparse tensors. See `sparse.py`."""
    return _register(SPARSE_DECOMPOSITIONS, names)


def inverts(*names: str) -> Callable[[Function], Function]:
    """Registers a function as the inverse of these views."""
    return _register(INVERSES, names)


def has_translation(name: str) -> bool:
    return name in RULES or name in DECOMPOSITIONS


def as_list(values: Any, count: int = 1) -> list[Any]:
    """Returns an argument such as `stride` as a list. As in torch, a single number stands for all `count` axes."""
    if not isinstance(values, list | tuple):
        return [values] * count
    if len(values) == 1:
        return list(values) * count
    return list(values)


def _resize(x: Tensor, size: Sequence[int], **_: Any) -> Tensor:
    """Keeps the leading elements of `x`. Any further ones are uninitialized."""
    if x.numel() == 0:
        return x.new_empty(size)
    count = x.new_empty(size).numel()
    flat = x.reshape(-1)
    if count <= x.numel():
        return flat[:count].view(size)
    return torch.cat([flat, x.new_empty(count - x.numel())]).view(size)


def _resize_as(x: Tensor, other: Tensor, **_: Any) -> Tensor:
    return _resize(x, other.shape)


def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, *_: Any
) -> Tensor:
    return torch.ops.aten.index_put(x, indices, values, accumulate)


def _fill_diagonal(x: Tensor, value: Any, wrap: bool = False) -> Tensor:
    """With `wrap`, the diagonal of a tall matrix starts again after a gap of one row."""
    positions = [torch.arange(size, device=x.device) for size in x.shape]
    if wrap and x.dim() == 2:
        if not x.is_contiguous():  # torch then writes to other places, or past the end of the memory.
            raise Untranslatable("fill_diagonal_ with `wrap` on a matrix that is not contiguous")
        positions[0] = positions[0] % (x.shape[1] + 1)
    first, second, *others = [index.view(-1, *[1] * (x.dim() - axis - 1)) for axis, index in enumerate(positions)]
    is_diagonal = first == second
    for index in others:
        is_diagonal = is_diagonal & (first == index)
    return x.masked_fill(is_diagonal, value)


#: The in-place operators whose functional form is not found by changing their name.
_FUNCTIONAL_FORMS: dict[str, Callable[..., Any]] = {
    "resize_": _resize,
    "resize_as_": _resize_as,
    "_index_put_impl_": _index_put,
    "fill_diagonal_": _fill_diagonal,
}


def functional_form(name: str, by_keyword: bool) -> Callable[..., Any] | None:
    """Finds the operator that returns what the operator `name` writes, or None if there is none.

    It is `add` for `add_`, and `__and__` for `__iand__`. `by_keyword` says that the written tensor was passed as a
    keyword such as `out=`; the functional form is then another overload of the same name.
    """
    if name in _FUNCTIONAL_FORMS:
        return _FUNCTIONAL_FORMS[name]
    if by_keyword:
        functional_name = name
    elif not name.endswith("_"):
        return None
    elif name.startswith("__i"):
        functional_name = "__" + name.removeprefix("__i")
    else:
        functional_name = name.removesuffix("_")
    return getattr(torch.ops.aten, functional_name, None)
