"""Symbolic versions of what plain Python does with sizes: `int`, `len`, `range`, `math`, and building tensors."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry.capture.symbolic.sym_node import compute, expression, hint, is_symbolic
from torchferry.shapes.expr import is_data_dependent


class LazyList(collections.UserList[Any]):
    """A list whose length follows a size. It can become a tensor as it is; only going through it fixes that size."""

    _items: list[Any] | None = None

    def as_list(self) -> list[Any]:
        raise NotImplementedError

    def tensor(self, dtype: torch.dtype | None, device: Any) -> Tensor:
        raise NotImplementedError

    def length(self) -> Any:
        return len(self.data)

    def joined(self, join: Callable[..., Tensor], dim: int) -> Tensor:
        """`torch.cat` or `torch.stack` of it."""
        return join(self.data, dim)

    @property
    def data(self) -> list[Any]:  # type: ignore[override]
        if self._items is None:
            self._items = self.as_list()
        return self._items

    @property
    def is_lazy(self) -> bool:
        return self._items is None

    def __iter__(self) -> Any:
        return iter(self.data)

    def __getitem__(self, index: Any) -> Any:
        return self.data[index]

    def __add__(self, other: Iterable[Any]) -> Any:
        return [*self.data, *other]

    def __radd__(self, other: Iterable[Any]) -> Any:
        return [*other, *self.data]

    def __mul__(self, count: Any) -> Any:
        return self.data * count

    __rmul__ = __mul__


class Repeated(LazyList):
    """`items * size`."""

    def __init__(self, items: list[Any], times: Any) -> None:
        self.items, self.times = list(items), times

    def as_list(self) -> list[Any]:
        return self.items * int(self.times)

    def tensor(self, dtype: torch.dtype | None, device: Any) -> Tensor:
        return self.along(tensor(self.items, dtype, device), 0)

    def joined(self, join: Callable[..., Tensor], dim: int) -> Tensor:
        return self.along(join(self.items, dim), dim)

    def along(self, once: Tensor, dim: int) -> Tensor:
        return once.repeat([self.times if axis == dim % once.dim() else 1 for axis in range(once.dim())])


class Computed(LazyList):
    """`[arithmetic for i in range(size)]`, from its first element and all of them in float64."""

    def __init__(self, first: Any, whole: Any) -> None:
        if not isinstance(first, int | float) or not isinstance(whole, Tensor):
            raise TypeError("Only a list of numbers that follow from the index can have a dynamic length.")
        self.is_whole, self.whole = isinstance(first, int), whole

    def as_list(self) -> list[Any]:
        return list(to_list(self.whole.long() if self.is_whole else self.whole))

    def tensor(self, dtype: torch.dtype | None, device: Any) -> Tensor:
        return self.whole.to(device, dtype or (torch.int64 if self.is_whole else torch.get_default_dtype()))


class LazyRange(LazyList):
    """`range(size)`, or a list of it."""

    def __init__(self, *bounds: Any) -> None:
        self.bounds = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]

    def as_list(self) -> list[Any]:
        return list(range(*self.bounds))

    def tensor(self, dtype: torch.dtype | None, device: Any) -> Tensor:
        return torch.arange(*self.bounds, device=device).to(dtype or torch.int64)

    def __getitem__(self, index: Any) -> Any:
        return self.reversed() if self.is_lazy and index == slice(None, None, -1) else self.data[index]

    def length(self) -> Any:
        start, stop, step = self.bounds
        return compute("sym_max", -((start - stop) // step), 0) if self.is_lazy else len(self.data)

    def reversed(self) -> LazyRange:
        start, _, step = self.bounds
        return LazyRange(start + (self.length() - 1) * step, start - step, -step)


def is_traced_array(value: Any) -> bool:
    """Whether it is what we give the model in place of a NumPy array."""
    return type(value).__module__ == "torch._numpy._ndarray"


def unwrap(value: Any) -> Any:
    return value.tensor if is_traced_array(value) else value


def holds_symbols(value: Any) -> bool:
    """Whether a number or nested list has parts that torch and NumPy would read as plain numbers."""
    if isinstance(value, list | tuple):
        return any(holds_symbols(item) or isinstance(item, Tensor) for item in value)
    return is_symbolic(value) or isinstance(value, LazyList) or is_traced_array(value)


def tensor(data: Any, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Tensor:
    """`torch.tensor`, for data that may hold symbolic numbers and tensors."""
    if isinstance(data := unwrap(data), Tensor):
        return data.to(dtype or data.dtype)
    if not holds_symbols(data):
        return torch.tensor(data, dtype=dtype, device=device)
    if isinstance(data, LazyList):
        return data.tensor(dtype, device) if data.is_lazy else tensor(data.data, dtype, device)
    dtype = dtype or functools.reduce(torch.promote_types, _dtypes(data))
    if is_symbolic(data):
        return torch.scalar_tensor(data, dtype=dtype, device=device)
    parts = [tensor(item, dtype, device) for item in data]
    return torch.stack([part.reshape([]) if isinstance(item, Tensor) else part for item, part in zip(data, parts)])


def _dtypes(data: Any) -> list[torch.dtype]:
    if isinstance(data, list | tuple):
        return [dtype for item in data for dtype in _dtypes(item)]
    if isinstance(data := unwrap(data), Tensor):
        return [data.dtype]
    return [tensor(data if isinstance(data, LazyList) else hint(data)).dtype]


def legacy_tensor(dtype: torch.dtype, *args: Any) -> Tensor:
    """`torch.FloatTensor(...)` takes either sizes or data."""
    if isinstance(args[0], torch.Size) or is_symbolic(args[0]) or isinstance(args[0], int):
        return torch.empty(*args, dtype=dtype)
    return tensor(args[0], dtype)


class Values(LazyList):
    """`tolist()` of a tensor whose length follows the data."""

    def __init__(self, whole: Tensor) -> None:
        self.whole = whole

    def as_list(self) -> list[Any]:
        return [to_list(row) for row in self.whole.unbind()]

    def tensor(self, dtype: torch.dtype | None, device: Any) -> Tensor:
        return self.whole.to(device, dtype or torch.tensor(torch.zeros((), dtype=self.whole.dtype).item()).dtype)

    def length(self) -> Any:
        return self.whole.shape[0] if self.is_lazy else len(self.data)

    def __bool__(self) -> bool:
        return bool(self.length() > 0)

    def __getitem__(self, index: Any) -> Any:
        return to_list(self.whole[index]) if self.is_lazy else self.data[index]


def to_list(x: Tensor) -> Any:
    if x.dim() and is_data_dependent(expression(x.shape[0])):
        return Values(x.clone())
    return [to_list(row) for row in x.unbind()] if x.dim() else x.item()


def number(value: Any) -> Any:
    """A tensor of one element, as Python's numeric functions take it."""
    value = unwrap(value)
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def _numeric(name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        values = [number(arg) for arg in args]
        return compute(name, *values) if any(map(is_symbolic, values)) else plain(*args, **kwargs)

    return call


def _log(x: Any, *base: Any) -> Any:
    log = _numeric("log", math.log)
    return log(x) / log(base[0]) if base else log(x)


def _length(value: Any) -> Any:
    if isinstance(value := unwrap(value), Tensor) and value.dim():
        return value.shape[0]
    return value.length() if isinstance(value, LazyList) else len(value)


def _range(*bounds: Any) -> Any:
    values = [number(bound) for bound in bounds]
    return LazyRange(*values) if any(map(is_symbolic, values)) else range(*bounds)


def _extreme(name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs or not args:
            return plain(*args, **kwargs)
        if len(args) == 1 and isinstance(args[0], Tensor) and args[0].dim() == 1:
            return getattr(args[0], plain.__name__)()
        values = list(args[0]) if len(args) == 1 else args
        if any(map(is_symbolic, values)) and all(isinstance(value, int | float) for value in values):
            if any(isinstance(x, float) and is_data_dependent(expression(x)) for x in values):  # which may be NaN
                return _unbranched(plain is max, [tensor(x, torch.float64) for x in values]).item()
            return functools.reduce(functools.partial(compute, name), values)
        tensors = [value for value in values if isinstance(value, Tensor)]
        if tensors and all(isinstance(x, int | float) or (isinstance(x, Tensor) and not x.dim()) for x in values):
            kinds = {x.is_floating_point() if isinstance(x, Tensor) else isinstance(x, float) for x in values}
            if len({x.dtype for x in tensors}) == 1 and (len(kinds) == 1 or tensors[0].is_floating_point()):
                return _unbranched(plain is max, [tensor(x, tensors[0].dtype, tensors[0].device) for x in values])
        return plain(values)

    return call


def _unbranched(is_max: bool, values: list[Tensor]) -> Tensor:
    """Python's own rule, by which a later value must be strictly better."""
    return functools.reduce(lambda best, x: torch.where(x > best if is_max else x < best, x, best), values)


def _lazy(plain: Callable[..., Any], change: Callable[[LazyRange], LazyRange]) -> Callable[..., Any]:
    return lambda *args: change(args[0]) if args and type(args[0]) is LazyRange and args[0].is_lazy else plain(*args)


def _joining(join: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(tensors: Any, dim: int = 0, **options: Any) -> Tensor:
        dim = options.pop("axis", dim)
        if isinstance(tensors, LazyList) and tensors.is_lazy:
            return tensors.joined(join, dim)
        return join(tensors.data if isinstance(tensors, LazyList) else tensors, dim, **options)

    return call


def _legacy(kind: Any, dtype: torch.dtype | None) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        is_symbolic_data = (len(args) == 1 and holds_symbols(args[0])) or any(map(is_symbolic, args))
        return legacy_tensor(dtype or torch.get_default_dtype(), *args) if is_symbolic_data else kind(*args, **kwargs)

    return call


_LEGACY_TYPES = [
    getattr(torch, f"{kind}Tensor")
    for kind in ("Float", "Double", "Half", "Long", "Int", "Short", "Char", "Byte", "Bool")
]

#: What a rewritten function calls in place of each of these.
SUBSTITUTES: dict[Any, Any] = {
    int: _numeric("trunc", int),
    float: _numeric("sym_float", float),
    len: _length,
    range: _range,
    min: _extreme("sym_min", min),
    max: _extreme("sym_max", max),
    type: lambda *args, **kwargs: (
        args[0].__class__ if len(args) == 1 and is_symbolic(args[0]) else type(*args, **kwargs)
    ),
    list: _lazy(list, lambda lazy: LazyRange(*lazy.bounds)),
    reversed: _lazy(reversed, LazyRange.reversed),
    map: lambda function, *iterables: map(SUBSTITUTES.get(function) or function, *iterables),
    math.log: _log,
    math.log10: lambda x: _log(x, 10) + 4096 - 4096 if is_symbolic(x) else math.log10(x),  # whole at powers of ten
    math.pow: lambda a, b: _numeric("sym_float", float)(a) ** b if holds_symbols([a, b]) else math.pow(a, b),
    math.fabs: lambda x: abs(_numeric("sym_float", float)(x)),
    math.isqrt: lambda x: math.floor(compute("sqrt", x)) if is_symbolic(x) else math.isqrt(x),
    **{
        getattr(math, name): _numeric(name, getattr(math, name))
        for name in ("sqrt", "exp", "log2", "sin", "cos", "floor", "ceil")
    },
    np.int64: _numeric("trunc", np.int64),
    np.int32: _numeric("trunc", np.int32),
    np.float64: _numeric("sym_float", np.float64),
    np.float32: _numeric("sym_float", np.float32),
    **{join: _joining(join) for join in (torch.cat, torch.concat, torch.stack)},
    torch.from_numpy: lambda array: array.tensor if is_traced_array(array) else torch.from_numpy(array),
    torch.Tensor: _legacy(torch.Tensor, None),
    **{kind: _legacy(kind, kind.dtype) for kind in _LEGACY_TYPES},
}
