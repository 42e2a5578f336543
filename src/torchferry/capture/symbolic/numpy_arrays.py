"""NumPy on values that depend on the inputs. `torch._numpy` stands behind the arrays, so the recorder sees it all."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from torchferry.capture.symbolic import python_builtins
from torchferry.capture.symbolic.sym_node import SymbolicFloat, SymbolicInt, compute, is_symbolic
from torchferry.compat import torch_private
from torchferry.core.patching import patched

_ON_NUMBERS = {
    "add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "floor_divide": "floordiv",
    "remainder": "mod", "power": "pow", "absolute": "abs", "minimum": "sym_min", "maximum": "sym_max", "equal": "eq",
    "not_equal": "ne", "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge",
    **{name: name for name in ("sqrt", "exp", "log", "log2", "sin", "cos")},
}  # fmt: skip
_ROUNDINGS = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "rint": "round", "round": "round", "around": "round"}
#: These take sizes, which torch accepts in symbolic form.
_TAKE_SIZES = {"zeros", "ones", "empty", "full", "eye", "reshape", "tile", "repeat", "broadcast_to", "roll"}


def wrap(tensor: torch.Tensor) -> Any:
    return torch_private.numpy_on_torch().ndarray(tensor)


def _double(value: Any) -> Any:
    """As an array, in NumPy's default types."""
    if not python_builtins.holds_symbols(value) or python_builtins.is_traced_array(value):
        return value
    if isinstance(value, list | tuple) and any(python_builtins.is_traced_array(item) and item.ndim for item in value):
        return value
    natural = python_builtins.tensor(value)
    return wrap(python_builtins.tensor(value, torch.float64) if natural.is_floating_point() else natural)


def call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """One of NumPy's functions, on arguments of which any may be symbolic."""
    if not any(python_builtins.holds_symbols(arg) for arg in (*args, *kwargs.values())):
        return function(*args, **kwargs)
    name, numpy = function.__name__, torch_private.numpy_on_torch()
    if (result := _on_numbers(name, args, kwargs)) is not NotImplemented:
        return result
    if name in ("arange", "linspace") and kwargs.keys() <= {"dtype", "num"}:
        bounds = [python_builtins.number(arg) for arg in (*args, *([kwargs["num"]] if "num" in kwargs else []))]
        whole = name == "arange" and all(isinstance(bound, int) for bound in bounds)
        line = wrap(
            torch.arange(*bounds, dtype=torch.int64 if whole else torch.float64)
            if name == "arange"
            else _linspace(*bounds)
        )
        return line.astype(kwargs["dtype"]) if kwargs.get("dtype") else line
    home = getattr(numpy, (getattr(function, "__module__", "") or "").rpartition(".")[2], numpy)
    ours = getattr(home, name, None) or getattr(numpy, name, None)
    if ours is None:
        return getattr(function, "_implementation", function)(*args, **kwargs)
    result = ours(*(args if name in _TAKE_SIZES else map(_double, args)), **kwargs)
    from_numbers = not any(map(python_builtins.is_traced_array, torch_private.tree_leaves(args)))
    return (
        result.tensor.item()
        if from_numbers and python_builtins.is_traced_array(result) and result.ndim == 0
        else result
    )


class Grid:
    """`np.mgrid` and `np.ogrid`."""

    def __init__(self, grid: Any) -> None:
        self.grid = grid

    def __getitem__(self, index: Any) -> Any:
        slices = index if isinstance(index, tuple) else (index,)
        bounds = [
            (0 if each.start is None else each.start, each.stop, 1 if each.step is None else each.step)
            for each in slices
        ]
        if not python_builtins.holds_symbols(bounds):
            return self.grid[index]
        lines = [wrap(torch.as_tensor(python_builtins.unwrap(call(np.arange, *each)))) for each in bounds]
        planes = torch_private.numpy_on_torch().meshgrid(*lines, indexing="ij", sparse=self.grid is np.ogrid)
        return lines[0] if len(lines) == 1 else planes if self.grid is np.ogrid else call(np.stack, list(planes))


def _linspace(start: Any, stop: Any, num: Any = 50) -> torch.Tensor:
    """NumPy's very steps, as the result is often cut to whole numbers."""
    turn, gaps = torch.arange(num, dtype=torch.float64), compute("sym_max", num - 1, 1)
    return torch.where(turn == gaps, stop, turn * ((stop - start) / gaps) + start)


def _on_numbers(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def is_number(value: Any) -> bool:
        return isinstance(value, int | float | np.number)

    if kwargs:
        return NotImplemented
    if name == "prod" and len(args) == 1 and isinstance(args[0], list | tuple) and all(map(is_number, args[0])):
        return math.prod(args[0])
    if not all(map(is_number, args)):
        return NotImplemented
    if name in _ROUNDINGS and len(args) == 1:
        return compute("sym_float", compute(_ROUNDINGS[name], *args)) if isinstance(args[0], float) else args[0]
    return compute(_ON_NUMBERS[name], *args) if name in _ON_NUMBERS else NotImplemented


def _ufunc(_: Any, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    if method != "__call__" or "out" in kwargs:
        return NotImplemented
    if not any(python_builtins.is_traced_array(arg) or (is_symbolic(arg) and arg.node.is_symbolic()) for arg in args):
        return ufunc(*(arg.node.hint if is_symbolic(arg) else arg for arg in args), **kwargs)
    return call(ufunc, *args, **kwargs)


SymbolicInt.__array_ufunc__ = SymbolicFloat.__array_ufunc__ = _ufunc


@contextlib.contextmanager
def numpy_interop() -> Iterator[None]:
    """Makes NumPy hand our arrays back to us, and `torch._numpy` take NumPy's dtypes."""
    ndarray, dtype_class = torch_private.numpy_on_torch().ndarray, torch_private.numpy_dtypes_on_torch().DType
    initialise, subscript = dtype_class.__init__, ndarray.__getitem__

    def by_name(self: Any, dtype: Any) -> None:
        is_numpys = isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic))
        initialise(self, np.dtype(dtype).name if is_numpys else dtype)

    def element(self: Any, index: Any) -> Any:
        """NumPy's integer scalars serve as sizes, which an array does not."""
        picked = subscript(self, index)
        return picked.tensor.item() if picked.ndim == 0 and picked.tensor.dtype == torch.int64 else picked

    with (
        patched(ndarray, "__getitem__", element),
        patched(ndarray, "__iter__", lambda self: (element(self, index) for index in range(len(self)))),
        patched(ndarray, "__array_ufunc__", _ufunc),
        patched(
            ndarray, "__array_function__", lambda _, function, types, args, kwargs: call(function, *args, **kwargs)
        ),
        patched(
            ndarray,
            "__array__",
            lambda self, dtype=None, copy=None: np.array(self.tensor.tolist(), dtype or self.dtype.name),
        ),
        patched(dtype_class, "__init__", by_name),
        torch_private.numpy_defaults(),
    ):
        yield
