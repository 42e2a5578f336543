"""Computes the simple operators on constants, so that no file holds their nodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

# A folded result is stored in the file. So one that has more elements than its inputs must stay within these.
_LARGEST_EXPANDED = 1024
_LARGEST_RESULT = 16 * 1024


def _slice(x: np.ndarray, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> np.ndarray | None:
    index = [slice(None)] * x.ndim
    if axes is None:
        axes = range(len(starts))
    if steps is None:
        steps = [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0 and end in (np.iinfo(np.int32).max, np.iinfo(np.int64).max):
            return None  # The standard gives nothing here, but ONNX Runtime goes back to the first element.
        if step < 0:
            # From before the first element, NumPy would take nothing, where ONNX takes that element.
            start = max(start, -x.shape[axis])
        index[axis] = slice(start, end, step)
    return x[tuple(index)]


def _reshape(x: np.ndarray, shape: np.ndarray, allowzero: int = 0) -> np.ndarray:
    return x.reshape([x.shape[i] if size == 0 and not allowzero else size for i, size in enumerate(shape)])


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind not in "iu":
        return np.asarray(a / b)
    return np.asarray((a - np.fmod(a, b)) // b)  # ONNX rounds an integer quotient toward zero.


def _cast(x: np.ndarray, to: int) -> np.ndarray | None:
    """Strings and the small floats have rules of their own."""
    dtype = ir.DataType(to).numpy()
    is_plain = all(each.kind in "biuf" and each.isbuiltin == 1 for each in (x.dtype, dtype))
    widens_bfloat16 = x.dtype.name == "bfloat16" and dtype.name == "float32"
    return x.astype(dtype) if is_plain or widens_bfloat16 else None


def _expand(x: np.ndarray, shape: np.ndarray) -> np.ndarray | None:
    target = np.broadcast_shapes(x.shape, tuple(shape))
    if np.prod(target) > max(x.size, _LARGEST_EXPANDED):
        return None
    return np.broadcast_to(x, target).copy()


def _pad(x: np.ndarray, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant") -> np.ndarray | None:
    if mode != "constant":
        return None
    if axes is None:
        axes = np.arange(x.ndim)
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[axes] = pads.reshape(2, -1).T
    return np.pad(x, widths, constant_values=0 if value is None else value.item())


def _range(start: np.ndarray, limit: np.ndarray, delta: np.ndarray) -> np.ndarray | None:
    if start.dtype.kind != "i" or (limit - start) // delta > _LARGEST_RESULT:
        return None
    return np.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype)


#: These only move the elements of their first input (for Concat, of all), whatever those are.
MOVES: dict[str, Callable[..., Any]] = {
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Expand": _expand,
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Identity": lambda x: x,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else tuple(axes.reshape(-1))),
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes.reshape(-1))),
}

ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Cast": _cast,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Div": _divide,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": lambda *values: np.maximum.reduce(np.broadcast_arrays(*values)),
    "Min": lambda *values: np.minimum.reduce(np.broadcast_arrays(*values)),
    "Mod": lambda a, b, fmod=0: (np.fmod if fmod else np.mod)(a, b),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pad": _pad,
    "Range": _range,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
}


def fold(op_type: str, inputs: Sequence[np.ndarray | None], attrs: Mapping[str, Any]) -> np.ndarray | None:
    """The result of a canonical node, or None if it is to stay a node."""
    function = MOVES.get(op_type) or ARITHMETIC.get(op_type)
    if function is None:
        return None
    try:
        with np.errstate(all="ignore"):
            result = function(*inputs, **attrs)
    except (ValueError, IndexError, TypeError):  # an invalid node; its runtime has the better message
        return None
    arrays = [x for x in inputs if x is not None]
    if result is None or np.size(result) > max(_LARGEST_RESULT, sum(x.size for x in arrays)):
        return None
    if arrays[0].dtype == object:  # NumPy would turn a single string into an array of characters.
        return np.asarray(result, object)
    return np.asarray(result)
