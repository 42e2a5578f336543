"""TensorFlow's operators that take or give indices. `operators.py` adds these rules to its table."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import Value, constant, constant_value
from torchferry.lower.builder import NoEquivalent
from torchferry.targets.int32 import INT32_MAX
from torchferry.targets.tensorflow.layout import dims
from torchferry.targets.translation import EngineBuilder, Rules, T, cast_input, constant_list, int32

rules = Rules()

#: For each reduction of ScatterND: the operator that reduces the updates of a row, and the one that applies the result.
_SCATTER_OPERATORS = {
    "add": ("UnsortedSegmentSum", "Add"),
    "mul": ("UnsortedSegmentProd", "Mul"),
    "max": ("UnsortedSegmentMax", "Maximum"),
    "min": ("UnsortedSegmentMin", "Minimum"),
}


def _as_scalar(tf: EngineBuilder, x: Value) -> Value:
    return tf.Reshape(x, int32([]), shape=[])


def sizes_of(tf: EngineBuilder, x: Value) -> Value:
    """Returns the shape as an int32 vector, which is a constant if the shape is fixed."""
    if all(isinstance(size, int) for size in dims(x)):
        return constant(int32(dims(x)))
    return tf.Shape(x, dtype=T.INT32, shape=[len(dims(x))])


def _length(tf: EngineBuilder, x: Value) -> Value:
    """Returns the size of the first axis as an int32 scalar."""
    if isinstance(dims(x)[0], int):
        return constant(int32(dims(x)[0]))
    return tf.StridedSlice(sizes_of(tf, x), int32([0]), int32([1]), int32([1]), shrink_axis_mask=1, shape=[])


def _arange(tf: EngineBuilder, count: Value) -> Value:
    return tf.Range(int32(0), count, int32(1), shape=[_known(count)])


def _known(length: Value) -> int | None:
    array = constant_value(length)
    return None if array is None else int(array)


@rules("Slice")
def slice_(tf: EngineBuilder, x: Value, starts: Value, ends: Value, _axes: Value | None, steps: Value) -> Value:
    """Constant bounds are written as TFLite's delegates take them: within a fixed axis, and otherwise by a mask."""
    bounds = [tf.cast(vector, T.INT32) for vector in (starts, ends, steps)]
    if any(constant_value(vector) is None for vector in bounds):
        return tf.StridedSlice(x, *bounds)
    per_axis = []
    end_mask = 0
    for axis, (size, start, end, step) in enumerate(zip(dims(x), *map(constant_list, bounds))):
        if isinstance(size, int) and step > 0:
            start, end, step = slice(start, end, step).indices(size)
        open_end = INT32_MAX if step > 0 else -INT32_MAX
        if end == open_end:
            end_mask |= 1 << axis
        per_axis.append((start, end, step))
    bounds = [constant(int32(vector)) for vector in zip(*per_axis)]
    return tf.StridedSlice(x, *bounds, end_mask=end_mask)


@rules("Gather")
def gather(tf: EngineBuilder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    array = constant_value(indices)
    is_small_constant = array is not None and bool(((array >= 0) & (array < INT32_MAX)).all())
    if array is not None and is_small_constant and array.shape == (1,) and len(dims(x)) == 1:
        return tf.StridedSlice(x, int32(array), int32(array + 1), int32([1]))
    before_cast = cast_input(indices)
    was_int32 = before_cast is not None and before_cast.dtype == T.INT32
    if is_small_constant or was_int32:
        indices = tf.cast(indices, T.INT32)
    return tf.GatherV2(x, indices, int32(axis))


@rules("TopK")
def top_k(tf: EngineBuilder, x: Value, k: Value) -> list[Value]:
    k = tf.cast(k, T.INT32)
    count = _as_scalar(tf, k) if constant_value(k) is None else int32(constant_list(k)[0])
    values, indices = tf.TopKV2(x, count, outputs=2, shape=tf.result.shape)
    indices.dtype = T.INT32
    return [values, tf.cast(indices, T.INT64)]


@rules("NonZero")
def non_zero(tf: EngineBuilder, x: Value) -> Value:
    coordinates = tf.Where(x, dtype=T.INT64, shape=[None, len(dims(x))])
    return tf.Transpose(coordinates, int32([1, 0]))


@rules("ScatterND")
def scatter(tf: EngineBuilder, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    """Lowering leaves only scatters that write whole rows of a matrix."""
    row_count = _length(tf, x)
    rows = tf.Reshape(tf.cast(indices, T.INT32), int32([-1]), shape=dims(indices)[:1])
    if reduction == "none":
        return _replace_rows(tf, x, rows, updates, row_count)
    if reduction not in _SCATTER_OPERATORS:
        raise NoEquivalent(f"it has no reduction '{reduction}'")
    reduce_segments, apply = _SCATTER_OPERATORS[reduction]
    reduced = tf.call(reduce_segments, updates, rows, row_count, shape=x.shape)
    if reduction in ("max", "min") and x.dtype is not None and x.dtype.is_floating_point():
        # A row without updates comes out as the most extreme finite number, which would replace an infinity in `x`.
        empty_value = float(x.dtype.min if reduction == "max" else x.dtype.max)
        is_empty = tf.Equal(reduced, empty_value, dtype=T.BOOL)
        reduced = tf.SelectV2(is_empty, x, reduced, dtype=x.dtype)
    return tf.call(apply, x, reduced)


def _replace_rows(tf: EngineBuilder, x: Value, rows: Value, updates: Value, row_count: Value) -> Value:
    """Of several updates for one row, the last wins, as in PyTorch. TensorFlow's own scatter leaves that open.

    So each row of the result is gathered from `x` and `updates` joined together.
    """
    update_numbers = _arange(tf, _length(tf, rows))
    last_update = tf.UnsortedSegmentMax(update_numbers, rows, row_count, shape=dims(x)[:1])  # negative if there is none
    own_row = _arange(tf, row_count)
    is_untouched = tf.Less(last_update, 0, dtype=T.BOOL)
    updated_row = tf.Add(tf.Maximum(last_update, 0), row_count)
    source_row = tf.SelectV2(is_untouched, own_row, updated_row, dtype=T.INT32)
    lengths = [dims(x)[0], dims(updates)[0]]
    length = sum(lengths) if all(isinstance(each, int) for each in lengths) else None
    joined = tf.ConcatV2(x, updates, int32(0), shape=[length, dims(x)[1]])
    return tf.GatherV2(joined, source_row, int32(0))


@rules("NonMaxSuppression")
def non_max_suppression(
    tf: EngineBuilder,
    boxes: Value,
    scores: Value,
    max_boxes: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    **_: Any,
) -> Value:
    """Lowering leaves only nodes with one image and one class, so each row of the result is (0, 0, box)."""
    max_boxes = _scalar_or_default(tf, max_boxes, np.int64(0))
    iou_threshold = _scalar_or_default(tf, iou_threshold, np.float32(0))
    score_threshold = _scalar_or_default(tf, score_threshold, np.float32(-np.inf))
    boxes = tf.Reshape(boxes, int32([-1, 4]), shape=[None, 4])
    scores = tf.Reshape(scores, int32([-1]), shape=[None])
    box_count = tf.cast(_length(tf, scores), T.INT64)
    max_boxes = tf.cast(tf.Minimum(box_count, max_boxes), T.INT32)

    padded, kept_count = tf.NonMaxSuppressionV4(
        boxes, scores, max_boxes, iou_threshold, score_threshold, outputs=2, dtype=T.INT32, shape=[None]
    )
    kept_count.shape = ir.Shape([])
    kept = tf.StridedSlice(padded, int32([0]), tf.Reshape(kept_count, int32([1]), shape=[1]), int32([1]))
    column = tf.ExpandDims(tf.cast(kept, T.INT64), int32(1), shape=[None, 1])
    return tf.Pad(column, int32([[0, 0], [2, 0]]))


def _scalar_or_default(tf: EngineBuilder, x: Value | None, default: np.generic) -> Value:
    if x is None:
        return constant(np.asarray(default))
    return _as_scalar(tf, x)
