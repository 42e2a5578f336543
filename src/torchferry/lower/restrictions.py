"""Restrictions that several engines share, each with its remedy."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from torchferry.graph.builder import Value, constant_value, entries, is_size
from torchferry.lower import convolution, padding, rank_reduction
from torchferry.lower.arithmetic import is_float
from torchferry.lower.indexing import never_negative
from torchferry.lower.rules import LoweringBuilder, Rule, T
from torchferry.lower.target import PendingNode, Restriction

WINDOWS = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool")
BASIC_REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")
BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "PRelu", "Where", "And", "Or", "Xor"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
)


def constant_inputs(op_types: Collection[str], name: str, *indices: int) -> Restriction:
    reason = f"its '{name}' must be a constant"
    return Restriction(op_types, reason, lambda call: call.varies(*indices), lambda op, *_, **__: op.refuse(reason))


def highest_rank(op_types: Collection[str], rank: int, remedy: Rule) -> Restriction:
    return Restriction(op_types, f"it takes at most {rank} axes", lambda call: _result_rank(call) > rank, remedy)


def _result_rank(call: PendingNode) -> int:
    shape = call.input(1) if call.op_type == "Expand" else None
    return max(call.rank, len(entries(shape) or []) if shape else 0)


def _is_implicit(call: PendingNode) -> bool:
    return "kernel_shape" not in call.attrs or bool(call.attrs.keys() & {"auto_pad", "output_shape"})


def _copies_a_size(call: PendingNode) -> bool:
    """A zero that was read off a shape is taken to mean an empty axis."""
    shape = call.inputs[1]
    return bool(shape and not call.attrs.get("allowzero") and (not is_size(shape) or 0 in (entries(shape) or [])))


def _has_no_axes(call: PendingNode) -> bool:
    return (axes := call.input(1)) is None or axes.shape == (0,)


def _rounds_a_size(call: PendingNode) -> bool:
    """float32 could give another size than Python's floats do, at sizes that no probe tries."""
    gives_whole = call.op_type != "Cast" or not T(call.attrs["to"]).is_floating_point()
    return gives_whole and any(
        x and x.dtype == T.DOUBLE and constant_value(x) is None and is_size(x) for x in call.inputs
    )


def _before_casts(x: Value) -> Value:
    node = x.producer()
    return _before_casts(node.inputs[0]) if node and node.op_type == "Cast" and node.inputs[0] and is_float(x) else x


def _whole_root(op: LoweringBuilder, x: Value, *_: Value, to: int = T.FLOAT, **__: Any) -> Value | None:
    """The side of a square, as `int(math.sqrt(n))` gives it. An engine's root may be a last bit short."""
    root = _before_casts(x).producer()
    if root is None or op.op_type not in ("Cast", "Floor") or not (area := root.inputs[0]):
        return None
    is_root = root.op_type == "Sqrt" or (root.op_type == "Pow" and np.all(constant_value(root.inputs[1]) == 0.5))
    if not is_root or is_float(area := _before_casts(area)):
        return None
    side = op.cast(op.Add(op.Sqrt(op.cast(area, T.FLOAT)), 0.5), area.dtype)
    side = op.Sub(side, op.cast(op.Greater(op.Mul(side, side), area), area.dtype))
    return op.cast(side, T(to) if op.op_type == "Cast" else x.dtype)


def no_remedy(*_: Any, **__: Any) -> None:
    return None


ROUNDED_SIZE = Restriction(
    ["Cast", "Floor", "Ceil", "Round", "Equal", "Less", "LessOrEqual", "Greater"],
    "it rounds a size that needs float64",
    _rounds_a_size,
    _whole_root,
)
WHOLE_RELU = Restriction(["Relu"], "it takes floats", lambda call: call.x.dtype and call.x.dtype.is_integer())
VARYING_CLIP = Restriction(
    ["Clip"], "it takes floats, and constant bounds", lambda call: call.varies(1, 2) or not is_float(call.x)
)
IMPLICIT_WINDOW = Restriction(WINDOWS, "its padding is automatic", _is_implicit, convolution.spelled_out)
ONE_SPATIAL_AXIS = Restriction(
    WINDOWS, "it has one spatial axis", lambda call: call.rank == 3 and call.count == 1, convolution.in_two_dimensions
)
NEGATIVE_INDEX = Restriction(
    ["Gather"],
    "it takes no negative index",
    lambda call: call.inputs[1] and not never_negative(call.inputs[1]),
    is_certain=False,
)
COPIED_SIZE = Restriction(["Reshape"], "a zero in its shape copies no size", _copies_a_size)
UNLISTED_AXES = Restriction(BASIC_REDUCTIONS, "its axes must be listed", _has_no_axes)
LAST_INDEX = Restriction(
    ["ArgMax", "ArgMin"], "it finds the first of equals", lambda call: call.attrs.get("select_last_index")
)
SMALLEST = Restriction(["TopK"], "it finds the largest", lambda call: not call.attrs.get("largest", 1))
WHOLE_ROWS = Restriction(["ScatterND"], "it writes the rows of a matrix", lambda call: True)
WHOLE_SHAPE = Restriction(["Expand"], "it takes the whole shape of its result", lambda call: True)
MIXED_POWER = Restriction(
    ["Pow"],
    "it takes floats of one type",
    lambda call: any(x and x.dtype and (x.dtype != call.x.dtype or x.dtype.is_integer()) for x in call.inputs),
)
VECTOR_PRODUCT = Restriction(
    ["MatMul"],
    "it takes no vector",
    lambda call: any(x and x.shape is not None and len(x.shape) == 1 for x in call.inputs),
)
NEGATIVE_PADS = Restriction(
    ["Pad"],
    "it takes no negative amount",
    lambda call: call.inputs[1] and not never_negative(call.inputs[1]),
    padding.pad_then_crop,
)
FIXED_AXES = [
    constant_inputs([*BASIC_REDUCTIONS, "Squeeze", "Unsqueeze", "CumSum"], "axes", 1),
    constant_inputs(["Slice", "Pad"], "axes", 3),
]


def highest_ranks(broadcast: int, slice_: int, pad: int, transpose: int) -> list[Restriction]:
    return [
        highest_rank([*BROADCASTING, "MatMul"], broadcast, rank_reduction.broadcasting),
        highest_rank(["Expand"], broadcast, rank_reduction.expand),
        highest_rank(["Tile"], slice_, rank_reduction.tile),
        highest_rank(["Slice"], slice_, rank_reduction.slice_),
        highest_rank(["Pad"], pad, rank_reduction.pad),
        highest_rank(["Transpose"], transpose, rank_reduction.transpose),
    ]
