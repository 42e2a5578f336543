"""Traces NumPy code that works on symbolic numbers, or on tensors that depend on the inputs.

The tracer cannot see into NumPy. But `torch._numpy` implements NumPy's API on tensors, so the model gets one of its
arrays, a *traced array*, wherever a real one would depend on the inputs:

    steps = np.arange(x.shape[1])       # a traced array, around torch.arange(w)
    wave = np.sin(steps / 10)           # NumPy hands this call to `call`, which runs torch.sin
    x + torch.from_numpy(wave)          # the tensor behind the array

A call whose arguments have nothing symbolic in them goes to the real NumPy.
"""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from torchferry.capture.symbolic import python_data
from torchferry.capture.symbolic.python_data import holds_symbols, is_traced_array
from torchferry.capture.symbolic.sym_node import (
    SymbolicFloat,
    SymbolicInt,
    as_numpy_scalar,
    compute,
    is_symbolic,
    numpy_type,
)
from torchferry.compat import torch_private
from torchferry.core.patching import patched

#: The operation of `compute` that each of these NumPy functions is, when all its arguments are numbers.
_SCALAR_OPERATIONS = {
    "add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "floor_divide": "floordiv",
    "remainder": "mod", "power": "pow", "absolute": "abs", "minimum": "sym_min", "maximum": "sym_max", "equal": "eq",
    "not_equal": "ne", "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge",
    "sqrt": "sqrt", "exp": "exp", "log": "log", "log2": "log2", "sin": "sin", "cos": "cos",
}  # fmt: skip

#: The same for rounding. These differ from Python's functions in that they return a float for a float.
_ROUNDINGS = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "rint": "round", "round": "round", "around": "round"}

#: These functions take sizes, which torch accepts as symbolic numbers, so their arguments do not become arrays.
_TAKE_SIZES = {"zeros", "ones", "empty", "full", "eye", "reshape", "tile", "repeat", "broadcast_to", "roll"}


def wrap(tensor: torch.Tensor) -> Any:
    """Returns a traced array that is backed by the tensor."""
    return torch_private.numpy_on_torch().ndarray(tensor)


def call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls one of NumPy's functions on arguments of which any may be symbolic."""
    if function in (np.asarray, np.asanyarray, np.ascontiguousarray, np.array) and args:
        args = (_tensor_as_array(args[0]), *args[1:])
    if args and type(args[0]) is collections.deque and holds_symbols(list(args[0])):
        args = (list(args[0]), *args[1:])
    if not any(holds_symbols(arg) for arg in (*args, *kwargs.values())):
        return function(*args, **kwargs)

    name = function.__name__
    result = _call_on_numbers(name, args, kwargs)
    if result is not NotImplemented:
        return result
    if name in ("arange", "linspace") and kwargs.keys() <= {"dtype", "num"}:
        return _evenly_spaced(name, args, kwargs)

    counterpart = _torch_counterpart(function)
    if counterpart is None and isinstance(function, np.ufunc):
        return _call_unknown_ufunc(function, args, kwargs)
    if counterpart is None:
        # `_implementation` is NumPy's own code without the dispatch, which would hand the call back to us.
        return getattr(function, "_implementation", function)(*args, **kwargs)

    if isinstance(function, np.ufunc):
        args = _with_weak_scalars_cast(args)
    operands = args if name in _TAKE_SIZES else [_as_traced_array(arg) for arg in args]
    result = counterpart(*operands, **kwargs)
    has_array_argument = any(map(is_traced_array, torch_private.tree_leaves(args)))
    if not has_array_argument and is_traced_array(result) and result.ndim == 0:
        return as_scalar(result)
    return result


def _call_unknown_ufunc(ufunc: np.ufunc, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs a compiled function, such as one of SciPy's. That is refused only if an output needs its result."""
    operands = [python_data.unwrap(_as_traced_array(arg)) for arg in args]
    results = torch.overrides.handle_torch_function(run_ufunc, (), ufunc, *operands, **kwargs)
    arrays = tuple(map(wrap, results))
    return arrays[0] if ufunc.nout == 1 else arrays


def run_ufunc(ufunc: np.ufunc, *operands: Any, **kwargs: Any) -> list[torch.Tensor]:
    """Calls a ufunc on the real contents of tensors. The function mode intercepts this."""
    arrays = [operand.numpy(force=True) if isinstance(operand, torch.Tensor) else operand for operand in operands]
    results = ufunc(*arrays, **kwargs)
    return [torch.from_numpy(np.array(result)) for result in (results if ufunc.nout > 1 else [results])]


def as_scalar(array: Any) -> Any:
    """Turns a traced array without axes into a NumPy scalar, which can serve as a size. Others stay as they are."""
    if array.ndim:
        return array
    return as_numpy_scalar(array.tensor.item(), array.dtype.name, fits=True)


def _tensor_as_array(value: Any) -> Any:
    """NumPy reads a tensor through `numpy()`, but would not accept the traced array that this may give."""
    return value.numpy() if isinstance(value, torch.Tensor) else value


def _with_weak_scalars_cast(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Gives each of Python's numbers that is symbolic the type that it takes on beside the arrays."""
    arrays = [arg for arg in args if is_traced_array(arg) or isinstance(arg, np.ndarray)]
    if not arrays:
        return args
    array_type = np.result_type(*(array.dtype.name for array in arrays))
    cast = []
    for arg in args:
        if is_symbolic(arg) and numpy_type(arg) is None:
            arg = as_numpy_scalar(arg, np.result_type(array_type, type(arg.plain_hint())(0)), fits=True)
        cast.append(arg)
    return tuple(cast)


def _torch_counterpart(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """Finds the function of the same name in `torch._numpy`, looking first in a submodule such as `linalg`."""
    numpy_on_torch = torch_private.numpy_on_torch()
    module_name = getattr(function, "__module__", "") or ""
    submodule = getattr(numpy_on_torch, module_name.rpartition(".")[2], numpy_on_torch)
    return getattr(submodule, function.__name__, None) or getattr(numpy_on_torch, function.__name__, None)


def _as_traced_array(value: Any) -> Any:
    """Turns a symbolic number, or a list with symbolic parts, into a traced array of NumPy's default dtype.

    A list of traced arrays, such as the argument of `np.concatenate`, stays a list.
    """
    if not holds_symbols(value) or is_traced_array(value):
        return value
    if isinstance(value, list | tuple) and any(is_traced_array(item) and item.ndim for item in value):
        return value
    tensor = python_data.tensor(value)
    leaves = torch_private.tree_leaves(value)
    is_narrow = all(numpy_type(leaf) is not None or is_traced_array(leaf) for leaf in leaves)
    if tensor.is_floating_point() and not is_narrow:
        tensor = python_data.tensor(value, torch.float64)
    return wrap(tensor)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number)


def _call_on_numbers(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Computes a call such as `np.ceil(h / 8)` as a symbolic number. Returns NotImplemented if it needs arrays."""
    if kwargs:
        return NotImplemented
    if name == "prod" and len(args) == 1 and isinstance(args[0], list | tuple) and all(map(_is_number, args[0])):
        return _as_numpy_result(math.prod(args[0]))
    if not all(map(_is_number, args)):
        return NotImplemented
    if name in _ROUNDINGS and len(args) == 1:
        [x] = args
        if isinstance(x, float):
            return as_numpy_scalar(compute(_ROUNDINGS[name], x), numpy_type(_as_numpy_result(x)))
        return _as_numpy_result(x)
    if name in _SCALAR_OPERATIONS:
        return _as_numpy_result(compute(_SCALAR_OPERATIONS[name], *args))
    return NotImplemented


def _as_numpy_result(number: Any) -> Any:
    """NumPy's functions return its own scalars, even for Python's numbers."""
    if isinstance(number, bool) or numpy_type(number) is not None:
        return number
    return as_numpy_scalar(number, np.int64 if isinstance(number, int) else np.float64)


def _evenly_spaced(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Computes `np.arange` or `np.linspace`."""
    numbers = [python_data.number(arg) for arg in args]
    if "num" in kwargs:
        numbers.append(python_data.number(kwargs["num"]))

    if name == "linspace":
        array = wrap(_linspace(*numbers))
    elif all(isinstance(number, int) for number in numbers):
        array = wrap(torch.arange(*numbers, dtype=torch.int64))
    else:
        array = wrap(torch.arange(*numbers, dtype=torch.float64))

    if kwargs.get("dtype"):
        return array.astype(kwargs["dtype"])
    return array


def _linspace(start: Any, stop: Any, num: Any = 50) -> torch.Tensor:
    """Follows NumPy's arithmetic step by step. Models often truncate the result to integers, so the last bit counts."""
    index = torch.arange(num, dtype=torch.float64)
    intervals = compute("sym_max", num - 1, 1)
    return torch.where(index == intervals, stop, index * ((stop - start) / intervals) + start)


class Grid:
    """Takes the place of `np.mgrid` or `np.ogrid` in a rewritten function, and accepts symbolic bounds."""

    def __init__(self, grid: Any) -> None:
        self._grid = grid

    def __getitem__(self, index: Any) -> Any:
        slices = index if isinstance(index, tuple) else (index,)
        bounds = [_arange_arguments(axis_slice) for axis_slice in slices]
        if not holds_symbols(bounds):
            return self._grid[index]

        coordinates = []
        for axis_bounds in bounds:
            steps = call(np.arange, *axis_bounds)  # This is a real array if these bounds are plain numbers.
            coordinates.append(wrap(torch.as_tensor(python_data.unwrap(steps))))
        is_sparse = self._grid is np.ogrid
        grids = torch_private.numpy_on_torch().meshgrid(*coordinates, indexing="ij", sparse=is_sparse)
        if len(coordinates) == 1:
            return coordinates[0]
        if is_sparse:
            return grids
        return call(np.stack, list(grids))


def _arange_arguments(axis_slice: slice) -> list[Any]:
    start = 0 if axis_slice.start is None else axis_slice.start
    step = 1 if axis_slice.step is None else axis_slice.step
    return [start, axis_slice.stop, step]


def _array_ufunc(_: Any, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    """The `__array_ufunc__` of symbolic numbers and traced arrays, through which NumPy hands a ufunc call to us."""
    if method != "__call__" or "out" in kwargs:
        return NotImplemented
    if any(is_traced_array(arg) or (is_symbolic(arg) and arg.node.is_symbolic()) for arg in args):
        return call(ufunc, *args, **kwargs)
    # The trace that these numbers belong to is paused or over.
    return ufunc(*(arg.plain_hint() if is_symbolic(arg) else arg for arg in args), **kwargs)


SymbolicInt.__array_ufunc__ = _array_ufunc
SymbolicFloat.__array_ufunc__ = _array_ufunc


def _array_function(_: Any, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
    """The `__array_function__` of traced arrays, which does the same for NumPy's other functions."""
    return call(function, *args, **kwargs)


def _to_real_array(array: Any, dtype: Any = None, copy: Any = None) -> np.ndarray:
    """The `__array__` of traced arrays. It goes through `tolist`, so that every element is guarded on."""
    return np.array(array.tensor.tolist(), dtype or array.dtype.name)


@contextlib.contextmanager
def _operators_take_symbolic_numbers(array_class: type) -> Iterator[None]:
    """`torch._numpy` would make a float64 of a symbolic number, where NumPy gives it the type of the array."""

    def with_cast(original: Callable[..., Any]) -> Callable[..., Any]:
        def operator(array: Any, other: Any) -> Any:
            if is_symbolic(other):
                other = _as_traced_array(_with_weak_scalars_cast((array, other))[1])
            return original(array, other)

        return operator

    arithmetic = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
    names = [prefix + name for name in arithmetic for prefix in ("", "r", "i")] + ["eq", "ne", "lt", "le", "gt", "ge"]
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(patched(array_class, f"__{name}__", with_cast(getattr(array_class, f"__{name}__"))))
        yield


@contextlib.contextmanager
def numpy_interop() -> Iterator[None]:
    """Inside the block, NumPy hands calls on traced arrays to `call`, and `torch._numpy` accepts NumPy's dtypes."""
    array_class = torch_private.numpy_on_torch().ndarray
    dtype_class = torch_private.numpy_dtypes_on_torch().DType
    original_dtype_init = dtype_class.__init__
    original_astype = array_class.astype
    original_getitem = array_class.__getitem__

    def dtype_init(self: Any, dtype: Any) -> None:
        is_scalar_type = isinstance(dtype, type) and issubclass(dtype, np.generic)
        if is_scalar_type or isinstance(dtype, np.dtype):
            dtype = np.dtype(dtype).name
        original_dtype_init(self, dtype)

    def getitem(self: Any, index: Any) -> Any:
        """Returns a single int64 as a number. NumPy's integer scalars can serve as sizes, and a 0-d array cannot."""
        selected = original_getitem(self, index)
        if selected.ndim == 0 and selected.tensor.dtype == torch.int64:
            return as_scalar(selected)
        return selected

    def astype(self: Any, dtype: Any, *args: Any, copy: bool = True, **options: Any) -> Any:
        if not copy and self.dtype == dtype_class(dtype):
            return self
        converted = original_astype(self, dtype, *args, **options)
        return converted.copy() if converted.dtype == self.dtype else converted

    def flatten(self: Any, order: str = "C") -> Any:
        return self.ravel(order).copy()

    def iterate(self: Any) -> Iterator[Any]:
        return (getitem(self, index) for index in range(len(self)))

    with (
        _operators_take_symbolic_numbers(array_class),
        patched(array_class, "__getitem__", getitem),
        # NumPy's methods copy, where those of `torch._numpy` may give a view.
        patched(array_class, "astype", astype),
        patched(array_class, "flatten", flatten),
        patched(array_class, "__iter__", iterate),
        patched(array_class, "__array_ufunc__", _array_ufunc),
        patched(array_class, "__array_function__", _array_function),
        patched(array_class, "__array__", _to_real_array),
        patched(dtype_class, "__init__", dtype_init),
        torch_private.numpy_defaults(),
    ):
        yield
