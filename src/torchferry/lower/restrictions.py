"""Restrictions that several engines share, each with its remedy.

An engine often has an operator, but not every form of it that ONNX allows. A `Restriction` recognizes the forms that it
lacks, and names the rule that rewrites them. `ONE_SPATIAL_AXIS`, for example, is for engines that convolve only images:

    Conv(x[n, c, w], ...)    becomes    Squeeze(Conv(Unsqueeze(x)[n, c, 1, w], ...))

Each engine lists the restrictions that it has in its `supported_ops.py`, together with those that are its alone.

The nodes that a remedy writes are checked against the restrictions again. So a remedy must either write nodes that no
longer violate its restriction, or write them with `op.native`, which skips the check. Otherwise it would never end.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NoReturn

import numpy as np
from onnx_ir import DataType

from torchferry.graph.builder import Value, constant_value, entries, is_size
from torchferry.lower import convolution, padding, rank_reduction
from torchferry.lower.arithmetic import is_float
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.indexing import is_never_negative
from torchferry.lower.registry import Rule
from torchferry.lower.target import PendingNode, Restriction

#: The operators that slide a window over spatial axes.
WINDOW_OPERATORS = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool")
#: The reductions from which ONNX defines the others.
BASIC_REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")
#: Element-wise operators that broadcast their inputs.
BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "PRelu", "Where", "And", "Or", "Xor"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
)


def no_remedy(*_inputs: Any, **_attrs: Any) -> None:
    """A remedy that keeps the decompositions from being tried. Unless ONNX has a function body, the node is refused."""
    return None


# Inputs that must be constants


def constant_inputs(op_types: Collection[str], name: str, *indices: int) -> Restriction:
    """Refuses nodes whose inputs at these indices are not constants. The message calls the input `name`."""
    reason = f"its '{name}' must be a constant"

    def refuse(op: LoweringBuilder, *_inputs: Any, **_attrs: Any) -> NoReturn:
        op.refuse(reason)

    return Restriction(op_types, reason, lambda node: node.has_non_constant(*indices), refuse)


CONSTANT_AXES = [
    constant_inputs([*BASIC_REDUCTIONS, "Squeeze", "Unsqueeze", "CumSum"], "axes", 1),
    constant_inputs(["Slice", "Pad"], "axes", 3),
]


# Limits on rank


def rank_limits(broadcast: int, slice_: int, pad: int, transpose: int) -> list[Restriction]:
    """Returns the restrictions of an engine whose operators of each kind take at most this many axes."""
    return [
        _rank_limit([*BROADCASTING, "MatMul"], broadcast, rank_reduction.broadcasting),
        _rank_limit(["Expand"], broadcast, rank_reduction.expand),
        _rank_limit(["Tile"], slice_, rank_reduction.tile),
        _rank_limit(["Slice"], slice_, rank_reduction.slice_),
        _rank_limit(["Pad"], pad, rank_reduction.pad),
        _rank_limit(["Transpose"], transpose, rank_reduction.transpose),
    ]


def rank_limits_of_other_operators(rank: int) -> list[Restriction]:
    """For an engine that also limits the operators that work along an axis. A Split then becomes slices."""
    return [
        _rank_limit(["Softmax", "LogSoftmax"], rank, rank_reduction.softmax),
        _rank_limit(BASIC_REDUCTIONS, rank, rank_reduction.reduce),
        _rank_limit(["Concat"], rank, rank_reduction.concat),
        _rank_limit(["Split"], rank, None),
    ]


def _rank_limit(op_types: Collection[str], rank: int, remedy: Rule | None) -> Restriction:
    return Restriction(op_types, f"it takes at most {rank} axes", lambda node: _result_rank(node) > rank, remedy)


def _result_rank(node: PendingNode) -> int:
    shape = node.input(1)
    if node.op_type != "Expand" or shape is None:
        return node.rank
    return max(node.rank, len(entries(shape) or []))


# Sizes that are computed in float64


def _rounds_float64_size(node: PendingNode) -> bool:
    """Whether the node rounds or compares a size that was computed with Python's floats, as in `int(h * 0.7)`.

    float32 could give another result there, at input sizes that verification does not try.
    """
    if node.op_type == "Cast" and DataType(node.attrs["to"]).is_floating_point():
        return False
    return any(x and x.dtype == DataType.DOUBLE and constant_value(x) is None and is_size(x) for x in node.inputs)


def _integer_square_root(
    op: LoweringBuilder, x: Value, *_inputs: Value, to: int = DataType.FLOAT, **_attrs: Any
) -> Value | None:
    """Computes `int(math.sqrt(n))` exactly without float64. Other rounded sizes have no remedy.

    An engine's square root may fall short in the last bit. So it is rounded to the nearest integer, which is then
    lowered by one if its square is too large.
    """
    if op.op_type not in ("Cast", "Floor"):
        return None
    area = _square_root_operand(_before_float_casts(x))
    if area is None:
        return None
    area = _before_float_casts(area)
    if is_float(area):
        return None
    nearest = op.cast(op.Add(op.Sqrt(op.cast(area, DataType.FLOAT)), 0.5), area.dtype)
    is_too_large = op.Greater(op.Mul(nearest, nearest), area)
    side = op.Sub(nearest, op.cast(is_too_large, area.dtype))
    return op.cast(side, DataType(to) if op.op_type == "Cast" else x.dtype)


def _square_root_operand(x: Value) -> Value | None:
    """Returns n if x is `Sqrt(n)` or `Pow(n, 0.5)`."""
    node = x.producer()
    if node is None:
        return None
    if node.op_type == "Sqrt" or (node.op_type == "Pow" and np.all(constant_value(node.inputs[1]) == 0.5)):
        return node.inputs[0]
    return None


def _before_float_casts(x: Value) -> Value:
    """Looks back through any casts to float types."""
    node = x.producer()
    if node is None or node.op_type != "Cast" or node.inputs[0] is None or not is_float(x):
        return x
    return _before_float_casts(node.inputs[0])


ROUNDED_SIZE = Restriction(
    ["Cast", "Floor", "Ceil", "Round", "Mod", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"],
    "it rounds a size that needs float64",
    _rounds_float64_size,
    _integer_square_root,
)


# Arithmetic


def _has_mixed_or_integer_inputs(node: PendingNode) -> bool:
    return any(x and x.dtype and (x.dtype != node.x.dtype or x.dtype.is_integer()) for x in node.inputs)


def _has_vector_input(node: PendingNode) -> bool:
    return any(x and x.shape is not None and len(x.shape) == 1 for x in node.inputs)


INTEGER_RELU = Restriction(["Relu"], "it takes floats", lambda node: node.x.dtype and node.x.dtype.is_integer())
NON_CONSTANT_CLIP = Restriction(
    ["Clip"], "it takes floats, and constant bounds", lambda node: node.has_non_constant(1, 2) or not is_float(node.x)
)
MIXED_POWER = Restriction(["Pow"], "it takes floats of one type", _has_mixed_or_integer_inputs)
VECTOR_PRODUCT = Restriction(["MatMul"], "it takes no vector", _has_vector_input)


# Convolution and pooling


def _has_implicit_window(node: PendingNode) -> bool:
    return "kernel_shape" not in node.attrs or "auto_pad" in node.attrs or "output_shape" in node.attrs


IMPLICIT_WINDOW = Restriction(
    WINDOW_OPERATORS, "its padding is automatic", _has_implicit_window, convolution.with_explicit_window
)
ONE_SPATIAL_AXIS = Restriction(
    WINDOW_OPERATORS,
    "it has one spatial axis",
    lambda node: node.rank == 3 and node.output_count == 1,
    convolution.in_two_dimensions,
)


# Shapes and indices


def _second_input_may_be_negative(node: PendingNode) -> bool:
    amounts = node.inputs[1]
    return amounts is not None and not is_never_negative(amounts)


def _may_copy_a_size(node: PendingNode) -> bool:
    """Whether a Reshape may have a zero that means "keep the input's size".

    A size that is computed from shapes is not counted: if it is zero, it is taken to mean an empty axis.
    """
    shape = node.inputs[1]
    if shape is None or node.attrs.get("allowzero"):
        return False
    return not is_size(shape) or 0 in (entries(shape) or [])


NEGATIVE_INDEX = Restriction(["Gather"], "it takes no negative index", _second_input_may_be_negative, is_certain=False)
NEGATIVE_PADS = Restriction(
    ["Pad"], "it takes no negative amount", _second_input_may_be_negative, padding.pad_then_crop
)
COPIED_SIZE = Restriction(["Reshape"], "a zero in its shape copies no size", _may_copy_a_size)

# Every node violates these two. The decomposition writes the one form that engines take, with `op.native`.
SCATTER_ROWS_ONLY = Restriction(["ScatterND"], "it writes the rows of a matrix", lambda node: True)
EXPAND_NEEDS_FULL_SHAPE = Restriction(["Expand"], "it takes the whole shape of its result", lambda node: True)


# Reductions


def _has_no_axes(node: PendingNode) -> bool:
    axes = node.input(1)
    return axes is None or axes.shape == (0,)


UNLISTED_AXES = Restriction(BASIC_REDUCTIONS, "its axes must be listed", _has_no_axes)
LAST_INDEX = Restriction(
    ["ArgMax", "ArgMin"], "it finds the first of equals", lambda node: node.attrs.get("select_last_index")
)
TOP_K_SMALLEST = Restriction(["TopK"], "it finds the largest", lambda node: not node.attrs.get("largest", 1))
