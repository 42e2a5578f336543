"""The tables of translations, keyed by an operator's name without its overload.

A *rule* writes ONNX. It has the operator's signature after `op`, with terms for tensors and expressions for sizes,
and returns None to decline. A *recipe* is plain PyTorch that is recorded in the operator's place, and returns
NotImplemented to decline. An *inverse* says what a write to a view does to the tensor behind it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}
#: Rules for where an operand or the result is complex.
COMPLEX_RULES: dict[str, Callable[..., Any]] = {}
INVERSES: dict[str, Callable[..., Any]] = {}
#: These are followed for constants too, as their results are views that may be written to later.
VIEW_DECOMPOSITIONS: set[str] = set()
#: For these the operator is run too, as it raises on arguments that its recipe would take.
CHECKED_DECOMPOSITIONS: set[str] = set()


def _register(table: dict[str, Callable[..., Any]], names: Sequence[str]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        table.update(dict.fromkeys(names, function))
        return function

    return register


def translates(*names: str) -> Callable[[Function], Function]:
    return _register(RULES, names)


def translates_complex(*names: str) -> Callable[[Function], Function]:
    return _register(COMPLEX_RULES, names)


def decomposition(*names: str, view: bool = False, checked: bool = False) -> Callable[[Function], Function]:
    VIEW_DECOMPOSITIONS.update(names if view else ())
    CHECKED_DECOMPOSITIONS.update(names if checked else ())
    return _register(DECOMPOSITIONS, names)


def inverts(*names: str) -> Callable[[Function], Function]:
    return _register(INVERSES, names)


def has_translation(name: str) -> bool:
    return name in RULES or name in DECOMPOSITIONS


def spread(values: Any, count: int) -> list[Any]:
    """torch lets one number stand for all the spatial axes."""
    listed = list(values) if isinstance(values, list | tuple) else [values]
    return listed * count if len(listed) == 1 else listed


def _resized(x: torch.Tensor, size: Sequence[int], **_: Any) -> torch.Tensor:
    if x.numel() == 0:
        return x.new_empty(size)
    wanted = x.new_empty(size).numel()
    flat = x.reshape(-1)
    return (flat[:wanted] if wanted <= x.numel() else torch.cat([flat, x.new_empty(wanted - x.numel())])).view(size)


_PURE_FORMS: dict[str, Callable[..., Any]] = {
    "resize_": _resized,
    "resize_as_": lambda x, other, **_: _resized(x, other.shape),
    "_index_put_impl_": lambda x, indices, values, accumulate=False, *_: torch.ops.aten.index_put(
        x, indices, values, accumulate
    ),
}


def functional_form(name: str, by_keyword: bool) -> Callable[..., Any] | None:
    """The operator that returns what this one writes, in place or to `out=`."""
    if name in _PURE_FORMS:
        return _PURE_FORMS[name]
    if not by_keyword and not name.endswith("_"):
        return None
    plain = name if by_keyword else f"__{name[3:]}" if name.startswith("__i") else name[:-1]
    return getattr(torch.ops.aten, plain, None)
