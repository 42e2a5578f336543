"""Computes the simple operators on constants, so that no file holds their nodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

LARGEST_GROWTH = 1024  # elements; past this an Expand stays a node, and past 16 times this any that grows


def _slice(x: np.ndarray, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> np.ndarray:
    index = [slice(None)] * x.ndim
    for i, (start, end) in enumerate(zip(starts, ends)):
        index[i if axes is None else axes[i]] = slice(start, end, None if steps is None else steps[i])
    return x[tuple(index)]


def _reshape(x: np.ndarray, shape: np.ndarray, allowzero: int = 0) -> np.ndarray:
    return x.reshape([x.shape[i] if size == 0 and not allowzero else size for i, size in enumerate(shape)])


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray((a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b)


def _cast(x: np.ndarray, to: int) -> np.ndarray | None:
    """Strings and the small floats have rules of their own."""
    dtype = ir.DataType(to).numpy()
    is_plain = all(each.kind in "biuf" and each.isbuiltin == 1 for each in (x.dtype, dtype))
    return x.astype(dtype) if is_plain or (x.dtype.name, dtype.name) == ("bfloat16", "float32") else None


def _expand(x: np.ndarray, shape: np.ndarray) -> np.ndarray | None:
    target = np.broadcast_shapes(x.shape, tuple(shape))
    return np.broadcast_to(x, target).copy() if np.prod(target) <= max(x.size, LARGEST_GROWTH) else None


def _pad(x: np.ndarray, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant") -> np.ndarray | None:
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[slice(None) if axes is None else axes] = pads.reshape(2, -1).T
    return np.pad(x, widths, constant_values=0 if value is None else value.item()) if mode == "constant" else None


def _range(start: np.ndarray, limit: np.ndarray, delta: np.ndarray) -> np.ndarray | None:
    short = start.dtype.kind == "i" and (limit - start) // delta <= 16 * LARGEST_GROWTH
    return np.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype) if short else None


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
    if np.size(result) > max(16 * LARGEST_GROWTH, sum(x.size for x in inputs if x is not None)):
        return None
    return None if result is None else np.asarray(result, object if inputs[0].dtype == object else None)  # type: ignore[union-attr]
