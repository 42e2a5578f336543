"""Substitutes for the built-in functions that would specialize a symbolic number: `int`, `len`, `range`, `math.sqrt`.

Python requires `int(h / 2)` to be a plain int, whatever the argument's class does. So a function in which that happens
is rewritten to look up each callee in `SUBSTITUTES`, and the substitute for `int` returns a symbolic number. On plain
arguments, a substitute gives what the original gives.

To support another idiom on sizes, add an entry to `SUBSTITUTES`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry.capture.symbolic import numpy_arrays
from torchferry.capture.symbolic.lazy_lists import LazyRange
from torchferry.capture.symbolic.python_data import (
    LazyList,
    holds_symbols,
    is_traced_array,
    legacy_tensor,
    number,
    tensor,
    unwrap,
)
from torchferry.capture.symbolic.sym_node import (
    as_numpy_scalar,
    compute,
    derived,
    expression,
    hint,
    is_symbolic,
    numpy_type,
)
from torchferry.shapes import float_functions
from torchferry.shapes.expr import is_data_dependent


def _numeric(operation: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the substitute for a function that is one operation of `compute`."""

    def substitute(*args: Any, **kwargs: Any) -> Any:
        numbers = [number(arg) for arg in args]
        if any(map(is_symbolic, numbers)) and len(numbers) == 1:
            # These functions are Python's own, so they take a NumPy scalar as a plain int or float.
            return compute(operation, numbers[0].item())
        return original(*args, **kwargs)

    return substitute


def _numpy_scalar(scalar_type: Any) -> Callable[..., Any]:
    """Makes the substitute for a constructor such as `np.float32`."""

    def substitute(*args: Any) -> Any:
        if len(args) == 1 and is_symbolic(args[0]):
            # NumPy raises for one of Python's numbers that does not fit, and wraps its own around.
            return as_numpy_scalar(args[0], scalar_type, fits=numpy_type(args[0]) is None)
        if len(args) == 1 and (holds_symbols(args[0]) or isinstance(args[0], Tensor)):
            array = numpy_arrays.call(np.asarray, args[0], dtype=scalar_type)
            return numpy_arrays.as_scalar(array) if is_traced_array(array) else scalar_type(array)
        return scalar_type(*args)

    return substitute


_float = _numeric("sym_float", float)
_natural_log = _numeric("log", math.log)


def _log(x: Any, *base: Any) -> Any:
    if base:
        return _natural_log(x) / _natural_log(base[0])
    return _natural_log(x)


def _log10(x: Any) -> Any:
    if not is_symbolic(x):
        return math.log10(x)
    return derived(x, float_functions.log10)


def _pow(x: Any, y: Any) -> Any:
    if holds_symbols([x, y]):
        return _float(x) ** _float(y)
    return math.pow(x, y)


def _fabs(x: Any) -> Any:
    return abs(_float(x))


def _isqrt(x: Any) -> Any:
    if is_symbolic(x):
        return derived(x, float_functions.isqrt)
    return math.isqrt(x)


def _float_test(on_tensor: Callable[[Tensor], Tensor], original: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """Makes the substitute for a test such as `math.isnan`, which becomes a branch on data."""

    def substitute(x: Any) -> bool:
        x = number(x)
        if not is_symbolic(x):
            return original(x)
        return bool(on_tensor(tensor(x, torch.float64)))

    return substitute


def _isclose(a: Any, b: Any, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> bool:
    """The formula holds for finite numbers, which data need not be."""
    is_finite = all(not is_data_dependent(expression(x)) and math.isfinite(hint(x)) for x in (a, b))
    if not holds_symbols([a, b]) or not is_finite:
        return math.isclose(a, b, rel_tol=rel_tol, abs_tol=abs_tol)
    a = _float(a)
    b = _float(b)
    tolerance = compute("sym_max", rel_tol * compute("sym_max", abs(a), abs(b)), float(abs_tol))
    return bool(abs(a - b) <= tolerance)


def _min_or_max(original: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the substitute for `min` or `max`, whose comparisons would otherwise each be a branch."""
    is_max = original is max

    def substitute(*args: Any, **kwargs: Any) -> Any:
        if kwargs or not args:
            return original(*args, **kwargs)
        if len(args) == 1 and isinstance(args[0], Tensor) and args[0].dim() == 1:
            return args[0].max() if is_max else args[0].min()

        values = list(args[0]) if len(args) == 1 else args
        if any(map(is_symbolic, values)) and _are_alike_numbers(values):
            return _select_number(is_max, values)
        if _fit_one_dtype(values):
            like = next(value for value in values if isinstance(value, Tensor))
            return _select_tensor(is_max, [tensor(value, like.dtype, like.device) for value in values])
        return original(values)

    return substitute


def _are_alike_numbers(values: Sequence[Any]) -> bool:
    """Whether they are numbers, and what follows will round in the same way whichever of them is chosen."""
    if not all(isinstance(value, int | float) for value in values):
        return False
    dtypes = {numpy_type(value) for value in values}
    return len(dtypes) == 1 or all(dtype is None or dtype.itemsize == 8 for dtype in dtypes)


def _select_number(is_max: bool, values: Sequence[Any]) -> Any:
    may_be_nan = any(isinstance(value, float) and is_data_dependent(expression(value)) for value in values)
    if may_be_nan:
        return _select_tensor(is_max, [tensor(value, torch.float64) for value in values]).item()
    operation = "sym_max" if is_max else "sym_min"
    return functools.reduce(functools.partial(compute, operation), values)


def _select_tensor(is_max: bool, values: list[Tensor]) -> Tensor:
    """Follows Python's rule, which matters for NaN: a later value wins only if it is strictly better."""
    best = values[0]
    for value in values[1:]:
        is_better = value > best if is_max else value < best
        best = torch.where(is_better, value, best)
    return best


def _fit_one_dtype(values: Sequence[Any]) -> bool:
    """Whether the values are 0-d tensors of one dtype, beside any numbers that can be converted to that dtype."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    others = [value for value in values if not isinstance(value, Tensor)]
    if not tensors or not all(isinstance(value, int | float) for value in others):
        return False
    if any(x.dim() != 0 or x.dtype != tensors[0].dtype for x in tensors):
        return False
    return tensors[0].is_floating_point() or not any(isinstance(value, float) for value in others)


def _len(value: Any) -> Any:
    value = unwrap(value)
    if isinstance(value, Tensor) and value.dim():
        return value.shape[0]
    if isinstance(value, LazyList):
        return value.length()
    return len(value)


def _range(*bounds: Any) -> Any:
    numbers = [number(bound) for bound in bounds]
    if any(map(is_symbolic, numbers)):
        return LazyRange(*numbers)
    return range(*bounds)


def _is_lazy_range(value: Any) -> bool:
    return type(value) is LazyRange and value.is_lazy


def _list(*args: Any) -> Any:
    if args and _is_lazy_range(args[0]):
        return LazyRange(*args[0].bounds)
    if args and isinstance(args[0], LazyList) and args[0].is_lazy:
        return args[0].shallow_list()
    return list(*args)


def _reversed(*args: Any) -> Any:
    if args and _is_lazy_range(args[0]):
        return args[0].reversed()
    return reversed(*args)


def _type(*args: Any, **kwargs: Any) -> Any:
    """Makes `type(size) is int` true, as it is in a plain run."""
    if len(args) == 1 and is_symbolic(args[0]):
        return type(args[0].plain_hint())
    return type(*args, **kwargs)


def _map(function: Any, *iterables: Any) -> Any:
    """In `map(int, sizes)` the call to `int` is not in the source, so no interceptor sees it."""
    return map(SUBSTITUTES.get(function, function), *iterables)


def _cat_or_stack(join: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Makes the substitute for `torch.cat` or `torch.stack`, whose argument parser rejects a lazy list."""

    def substitute(tensors: Any, dim: int = 0, **options: Any) -> Tensor:
        dim = options.pop("axis", dim)
        if not isinstance(tensors, LazyList):
            return join(tensors, dim, **options)
        if tensors.is_lazy and options.get("out") is None:
            return tensors.joined(join, dim)
        return join(tensors.data, dim, **options)

    return substitute


def _from_numpy(array: Any) -> Tensor:
    if is_traced_array(array):
        return array.tensor.detach()  # a new tensor on the same memory
    return torch.from_numpy(array)


def _legacy_constructor(tensor_type: Any, dtype: torch.dtype | None) -> Callable[..., Any]:
    """Makes the substitute for a constructor such as `torch.FloatTensor`. A `dtype` of None is the default dtype."""

    def substitute(*args: Any, **kwargs: Any) -> Any:
        has_symbolic_data = len(args) == 1 and holds_symbols(args[0])
        if has_symbolic_data or any(map(is_symbolic, args)):
            return legacy_tensor(dtype or torch.get_default_dtype(), *args)
        return tensor_type(*args, **kwargs)

    return substitute


def _legacy_sparse_constructor(tensor_type: Any) -> Callable[..., Any]:
    """Makes the substitute for a constructor such as `torch.sparse.FloatTensor`, which takes plain sizes only."""

    def substitute(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 3 and isinstance(args[0], torch.Tensor):
            return torch.sparse_coo_tensor(*args, **kwargs)
        return tensor_type(*args, **kwargs)

    return substitute


_LEGACY_SPARSE_TYPES = [getattr(torch.sparse, f"{name}Tensor") for name in ("Float", "Double", "Long", "Int")]

_LEGACY_TENSOR_TYPES = [
    getattr(torch, f"{name}Tensor")
    for name in ("Float", "Double", "Half", "Long", "Int", "Short", "Char", "Byte", "Bool")
]

_NUMPY_SCALAR_TYPES = [
    np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.float16, np.float32, np.float64,
]  # fmt: skip

#: A rewritten function calls each value in place of its key.
SUBSTITUTES: dict[Any, Any] = {
    int: _numeric("trunc", int),
    float: _float,
    len: _len,
    range: _range,
    min: _min_or_max(min),
    max: _min_or_max(max),
    type: _type,
    list: _list,
    reversed: _reversed,
    map: _map,
    math.log: _log,
    math.log10: _log10,
    math.pow: _pow,
    math.fabs: _fabs,
    math.isqrt: _isqrt,
    math.isclose: _isclose,
    math.isnan: _float_test(torch.isnan, math.isnan),
    math.isinf: _float_test(torch.isinf, math.isinf),
    math.isfinite: _float_test(torch.isfinite, math.isfinite),
    math.sqrt: _numeric("sqrt", math.sqrt),
    math.exp: _numeric("exp", math.exp),
    math.log2: _numeric("log2", math.log2),
    math.sin: _numeric("sin", math.sin),
    math.cos: _numeric("cos", math.cos),
    math.floor: _numeric("floor", math.floor),
    math.ceil: _numeric("ceil", math.ceil),
    **{scalar_type: _numpy_scalar(scalar_type) for scalar_type in _NUMPY_SCALAR_TYPES},
    torch.cat: _cat_or_stack(torch.cat),
    torch.concat: _cat_or_stack(torch.concat),
    torch.concatenate: _cat_or_stack(torch.concatenate),
    torch.stack: _cat_or_stack(torch.stack),
    torch.from_numpy: _from_numpy,
    torch.Tensor: _legacy_constructor(torch.Tensor, None),
    **{tensor_type: _legacy_constructor(tensor_type, tensor_type.dtype) for tensor_type in _LEGACY_TENSOR_TYPES},
    **{tensor_type: _legacy_sparse_constructor(tensor_type) for tensor_type in _LEGACY_SPARSE_TYPES},
}
