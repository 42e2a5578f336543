"""The layout rule of each operator. `layout.py` explains the pass and its terms.

An operator's axes and per-axis amounts refer to the logical value, but its input may be stored permuted. To avoid a
Transpose, a rule restates them for the stored tensor. For `x` stored as NHWC, with the permutation (0, 2, 3, 1):

    ReduceMean(x, axes=[2, 3])          becomes     ReduceMean(x', axes=[1, 2])
    Tile(x, repeats=[1, 2, 3, 4])       becomes     Tile(x', repeats=[1, 3, 4, 2])

In this file, `axis` is a logical axis, and `position` is where that axis lies in the stored tensor.

What stays true:

- Every rule stores all of its node's results, through `layout.emit` or `layout.store`.
- Slice, Pad, Tile and Expand come out with an entry for every axis, in the stored order.

The rules for reshapes are in `layout_reshape.py`, and those for convolutions, pools and Resize in `layout_images.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx_ir import DataType as T

from torchferry.graph.builder import Value, constant_value, entries
from torchferry.lower import padding, restrictions
from torchferry.targets.int32 import INT32_MAX, fits_int32
from torchferry.targets.tensorflow import layout_images, layout_reshape
from torchferry.targets.tensorflow.layout import Layout, LayoutRule, Perm, dims, estimated_elements, identity_perm
from torchferry.targets.tensorflow.layout_reshape import constant_axes, insert_unit_axes, perm_without, remove_unit_axes

RULES: dict[str, LayoutRule] = {
    "Reshape": layout_reshape.reshape,
    "Squeeze": layout_reshape.squeeze,
    "Unsqueeze": layout_reshape.unsqueeze,
    "MaxPool": layout_images.pool,
    "AveragePool": layout_images.pool,
    "DepthToSpace": layout_images.rearrange_blocks,
    "SpaceToDepth": layout_images.rearrange_blocks,
    "Conv": layout_images.conv,
    "ConvTranspose": layout_images.conv_transpose,
    "Resize": layout_images.resize,
}

_ELEMENTWISE = """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Clip Cos Cosh Elu Erf Exp Floor Gelu
HardSwish IsNaN LeakyRelu Log Neg Not Relu Round Sigmoid Sign Sin Sinh Softplus Sqrt Tan Tanh
QuantizeLinear DequantizeLinear"""

#: The most axes that a slice may have in both engines. The limit is TFLite's.
_HIGHEST_SLICE_RANK = 5


def layout_rule(*op_types: str) -> Callable[[LayoutRule], LayoutRule]:
    def register(rule: LayoutRule) -> LayoutRule:
        RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register


def _position(perm: Perm, axis: int) -> int:
    """Returns where a logical axis, which may be negative, is stored."""
    return perm.index(axis % len(perm))


def _with_axis_last(perm: Perm, axis: int) -> Perm:
    axis %= len(perm)
    return (*(other for other in perm if other != axis), axis)


def _stored_at_any_rank(layout: Layout, x: Value) -> tuple[Value, Perm | None]:
    """Like `layout.stored`, but it also takes a value of unknown rank, for which the permutation is None."""
    if x.shape is None:
        return layout.materialize(x), None
    return layout.stored(x)


@layout_rule("Identity")
def identity(layout: Layout, x: Value) -> None:
    tensor, perm = _stored_at_any_rank(layout, x)
    layout.store(layout.result, tensor, perm)


@layout_rule("Transpose")
def transpose(layout: Layout, x: Value, *, perm: Sequence[int] | None = None) -> None:
    """Writes no node: the result is the same tensor with another permutation."""
    tensor, stored_perm = layout.stored(x)
    if not perm:
        perm = identity_perm(len(stored_perm))[::-1]
    layout.store(layout.result, tensor, tuple(perm.index(axis) for axis in stored_perm))


@layout_rule("Shape")
def shape(layout: Layout, x: Value, *, start: int = 0, end: int | None = None) -> None:
    if x.shape is None and start == 0 and end is None:
        layout.emit(None, layout.materialize(x))
        return
    axes = range(layout.op.rank(x))[start:end]
    sizes = [layout.size(x, axis) for axis in axes]
    layout.store(layout.result, layout.op.shape(*sizes), None)


@layout_rule(*_ELEMENTWISE.split())
def elementwise(layout: Layout, x: Value, *scalars: Value | None, **attrs: Any) -> None:
    tensor, perm = _stored_at_any_rank(layout, x)
    layout.emit(perm, tensor, *scalars, **attrs)


@layout_rule(*restrictions.BROADCASTING, "BitwiseAnd", "BitwiseOr", "BitwiseXor")
def broadcasting(layout: Layout, *inputs: Value, **attrs: Any) -> None:
    if any(x.shape is None for x in inputs):
        layout.emit(None, *map(layout.materialize, inputs), **attrs)
        return
    perm = _cheapest_perm(layout, inputs, rank=max(len(dims(x)) for x in inputs))
    operands = [_broadcast_operand(layout, x, perm) for x in inputs]
    layout.emit(perm, *operands, **attrs)


def _cheapest_perm(layout: Layout, inputs: Sequence[Value], rank: int) -> Perm:
    """Of the permutations that the inputs of this rank are stored with, returns the one that moves the least data.

    In a tie, the largest input that is not a constant decides.
    """
    full_rank = [x for x in inputs if len(dims(x)) == rank]
    full_rank.sort(key=lambda x: (constant_value(x) is not None, -estimated_elements(dims(x))))
    candidates = [layout.stored(x).perm for x in full_rank]
    return min(candidates, key=lambda perm: sum(layout.cost(x, perm) for x in full_rank))


def _broadcast_operand(layout: Layout, x: Value, perm: Perm) -> Value:
    """Returns `x` such that it broadcasts against a tensor that is stored with `perm`.

    Broadcasting adds the missing axes of a lower rank in front. Where `perm` has them elsewhere, they are inserted.
    """
    missing = len(perm) - len(dims(x))
    if missing and estimated_elements(dims(x)) == 1:
        return layout.materialize(x)
    own_perm = tuple(axis - missing for axis in perm if axis >= missing)
    missing_positions = [position for position, axis in enumerate(perm) if axis < missing]

    array = constant_value(x)
    if array is not None:
        array = np.expand_dims(np.transpose(array, own_perm), missing_positions)
        sizes = array.shape
        if missing:  # Leading ones are dropped, so that one number for each channel is a vector.
            first_kept = next((position for position, size in enumerate(sizes) if size != 1), 0)
            sizes = sizes[first_kept:]
        return layout.op.Reshape(array, sizes, allowzero=1)

    tensor = layout.materialize(x, own_perm)
    if missing_positions == list(range(missing)):
        return tensor
    return insert_unit_axes(layout, tensor, missing_positions)


@layout_rule("Concat")
def concat(layout: Layout, *inputs: Value, axis: int) -> None:
    perm = _cheapest_perm(layout, inputs, rank=max(map(layout.op.rank, inputs)))
    parts = [layout.materialize(x, perm) for x in inputs]
    layout.emit(perm, *parts, axis=_position(perm, axis))


@layout_rule("Split")
def split(layout: Layout, x: Value, *_sizes: Value, axis: int = 0, **_: Any) -> None:
    """Lowering leaves only splits into equal pieces, so the sizes are dropped."""
    tensor, perm = layout.stored(x)
    layout.emit(perm, tensor, axis=_position(perm, axis))


@layout_rule("CumSum")
def cumsum(layout: Layout, x: Value, axis: Value, **attrs: Any) -> None:
    tensor, perm = layout.stored(x)
    constant_axis = np.ravel(layout.op.require_constant(axis, "axis"))[0]
    layout.emit(perm, tensor, _position(perm, constant_axis), **attrs)


@layout_rule("Softmax", "LogSoftmax", "TopK")
def along_last_axis(layout: Layout, x: Value, *others: Value, axis: int = -1, **_: Any) -> None:
    """TensorFlow has these only for the last axis."""
    perm = _with_axis_last(layout.stored(x).perm, axis)
    layout.emit(perm, layout.materialize(x, perm), *map(layout.materialize, others))


@layout_rule(*restrictions.BASIC_REDUCTIONS)
def reduce(layout: Layout, x: Value, axes: Value, *, keepdims: int = 1, **_: Any) -> None:
    tensor, perm = layout.stored(x)
    reduced = [axis % len(perm) for axis in constant_axes(layout, axes)]
    positions = sorted(perm.index(axis) for axis in reduced)
    result_perm = perm if keepdims else perm_without(perm, reduced)
    layout.emit(result_perm, tensor, positions, keepdims=keepdims)


@layout_rule("ArgMax", "ArgMin")
def arg_extreme(layout: Layout, x: Value, *, axis: int = 0, keepdims: int = 1, **_: Any) -> None:
    """TensorFlow's operators always drop the axis."""
    tensor, perm = layout.stored(x)
    axis %= len(perm)
    position = perm.index(axis)
    indices = layout.op.native(layout.op.anchor.op_type, tensor, axis=position, keepdims=0)
    if keepdims:
        layout.store(layout.result, insert_unit_axes(layout, indices, [position]), perm)
    else:
        layout.store(layout.result, indices, perm_without(perm, [axis]))


@layout_rule("Gather")
def gather(layout: Layout, x: Value, indices: Value, *, axis: int = 0) -> None:
    tensor, perm = layout.stored(x)
    indices_rank = layout.op.rank(indices)
    axis %= len(perm)
    position = perm.index(axis)
    index = constant_value(indices)

    # One entry of a vector of sizes is often known without the vector.
    if index is not None and index.shape == (1,) and len(perm) == 1 and x.dtype == T.INT64:
        known = entries(tensor)
        if known and known[index.item()] is not None:
            layout.store(layout.result, layout.op.shape(known[index.item()]), None)
            return

    result_perm = _perm_after_gather(perm, axis, indices_rank)
    if index is not None and indices_rank == 0 and 1 < len(perm) <= _HIGHEST_SLICE_RANK:
        layout.store(layout.result, _select(layout, tensor, len(perm), position, int(index)), result_perm)
    else:
        layout.emit(result_perm, tensor, layout.materialize(indices), axis=position)


def _perm_after_gather(perm: Perm, gathered_axis: int, indices_rank: int) -> Perm:
    """The axes of the indices take the place of the gathered axis, and the logical axes behind it are renumbered."""
    result: list[int] = []
    for axis in perm:
        if axis < gathered_axis:
            result.append(axis)
        elif axis == gathered_axis:
            result.extend(range(axis, axis + indices_rank))
        else:
            result.append(axis + indices_rank - 1)
    return tuple(result)


def _select(layout: Layout, tensor: Value, rank: int, position: int, index: int) -> Value:
    """Writes a Gather of one index as a slice, for which the runtimes have faster kernels."""
    starts = [0] * rank
    ends = [INT32_MAX] * rank
    starts[position] = index
    ends[position] = index + 1
    piece = layout.op.native("Slice", tensor, starts, ends, None, [1] * rank)
    return remove_unit_axes(layout, piece, [position])


@layout_rule("Slice")
def slice_(
    layout: Layout, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> None:
    tensor, perm = layout.stored(x)
    given_axes = range(len(perm)) if axes is None else layout.op.require_constant(axes, "axes")
    sliced_axes = [axis % len(perm) for axis in given_axes]

    def for_every_axis(vector: Value | None, default: int) -> Value:
        given = [] if vector is None else layout.vector_entries(vector)
        by_axis = dict(zip(sliced_axes, given))
        return layout.op.shape(*(_clamp_to_int32(layout, by_axis.get(axis, default)) for axis in perm))

    all_starts = for_every_axis(starts, default=0)
    all_ends = for_every_axis(ends, default=INT32_MAX)
    all_steps = for_every_axis(steps, default=1)
    layout.emit(perm, tensor, all_starts, all_ends, None, all_steps)


def _clamp_to_int32(layout: Layout, bound: int | Value) -> int | Value:
    """ONNX writes "to the end" as the largest int64, which a cast to TensorFlow's int32 would wrap around."""
    if not isinstance(bound, Value):
        return max(-INT32_MAX, min(bound, INT32_MAX))
    if fits_int32(bound):
        return bound
    return layout.op.Max(layout.op.Min(bound, INT32_MAX), -INT32_MAX)


@layout_rule("Pad")
def pad(
    layout: Layout, x: Value, pads: Value, value: Value | None = None, axes: Value | None = None, **attrs: Any
) -> None:
    """The amounts come out as TensorFlow takes them: a matrix with a row (before, after) for each axis."""
    op = layout.op
    tensor, perm = layout.stored(x)
    sides = padding.axis_paddings(op, x, layout.materialize(pads), axes)
    if all(before_and_after == (0, 0) for before_and_after in sides):
        layout.store(layout.result, tensor, perm)
        return
    amounts = op.shape(*(amount for axis in perm for amount in sides[axis]))
    amounts = op.Reshape(amounts, [len(perm), 2])
    if value is not None:
        value = op.Reshape(layout.materialize(value), [])
    layout.emit(perm, tensor, amounts, value, **attrs)


@layout_rule("Tile", "Expand")
def repeat(layout: Layout, x: Value, vector: Value) -> None:
    amounts = layout.vector_entries(vector)
    if len(dims(x)) == len(amounts):
        tensor, perm = layout.stored(x)
    else:
        tensor = layout.materialize(x)
        perm = identity_perm(len(amounts))
    layout.emit(perm, tensor, layout.op.shape(*(amounts[axis] for axis in perm)))


@layout_rule("MatMul")
def matmul(layout: Layout, a: Value, b: Value) -> None:
    weights = constant_value(b)
    if weights is not None and weights.ndim == 2:
        # A linear layer needs its features last, and its other axes may be in any order.
        perm = _with_axis_last(layout.stored(a).perm, -1)
        feature_order = a.meta.get(layout_reshape.FEATURE_ORDER)
        matrix = b if feature_order is None else weights[feature_order]
        layout.emit(perm, layout.materialize(a, perm), matrix)
        return
    left, is_left_transposed = _matmul_operand(layout, a)
    right, is_right_transposed = _matmul_operand(layout, b)
    layout.emit(None, left, right, adj_x=int(is_left_transposed), adj_y=int(is_right_transposed))


def _matmul_operand(layout: Layout, x: Value) -> tuple[Value, bool]:
    """Returns the operand and whether its last two axes are swapped, which TensorFlow's product can undo itself.

    They are swapped if that moves less data, or, in a tie, if that keeps the innermost stored axis innermost.
    """
    rank = layout.op.rank(x)
    innermost = layout.stored(x).perm[-1]
    swapped = (*range(rank - 2), rank - 1, rank - 2)
    perm = min((identity_perm(rank), swapped), key=lambda each: (layout.cost(x, each), each[-1] != innermost))
    return layout.materialize(x, perm), perm == swapped
