"""Decides which int64 values an engine may hold as int32.

ONNX computes sizes and indices in int64. TensorFlow and TFLite compute theirs in int32, and some TFLite kernels take no
int64 at all. Using int32 for every int64 value would corrupt a model's own large integers, such as hashes, so the
decision follows where a value comes from:

    n = Gather(Shape(x), 0)     fits: it is a size
    m = Add(n, 1)               fits: it is a size plus a small constant
    k = Add(ids, 1)             does not fit: the graph input `ids` may hold anything

What stays true:

- The answer is no unless the value is traced back to sizes, indices, bools and small constants.
- It assumes that sizes and indices are well below 2**31, so that a sum of a few of them fits too. It tracks no bounds.
- Answers are cached in each value's `meta`, so the cost is linear in the size of the graph.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import Value, constant_value, is_size

INT32_MAX = 2**31 - 1

#: The largest constant that may be added to a size or multiplied with one. It leaves room for the result, and rules out
#: constants such as INT32_MAX that mean "to the end".
_LARGEST_OPERAND = 2**24

#: These give sizes or indices, whatever their input holds.
_INDEX_SOURCES = {"Shape", "ArgMax", "ArgMin", "NonZero"}

#: These give no number that is much larger than those they take.
_MAGNITUDE_PRESERVING = {
    *("Abs", "Add", "Div", "Max", "Min", "Mod", "Neg", "Range", "Sign", "Sub", "Where"),
    *("Concat", "Expand", "Gather", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
}

#: After the first input, these take only shapes, or positions in that input.
_TAKE_POSITIONS = {"Expand", "Gather", "Pad", "Reshape", "Resize", "Slice", "Split", "Tile", "TopK"}


def fits_int32(value: Value) -> bool:
    """Whether the value is a size, an index, a bool, or a constant that int32 holds."""
    return _fits(value, INT32_MAX)


def _fits(value: Value, largest_constant: int) -> bool:
    """Whether the value fits, and no constant that it may stem from exceeds `largest_constant`."""
    key = f"fits_int32 {largest_constant}"
    if key not in value.meta:
        value.meta[key] = _decide_fit(value, largest_constant)
    return bool(value.meta[key])


def _decide_fit(value: Value, largest_constant: int) -> bool:
    if value.dtype == ir.DataType.BOOL:
        return True
    node = value.producer()
    if value.dtype != ir.DataType.INT64 or node is None:
        array = constant_value(value)
        return array is not None and _is_within(array, largest_constant)
    if node.op_type in _MAGNITUDE_PRESERVING or _is_product_for_shape(node, value):
        if node.op_type in ("Add", "Sub", "Mul"):
            largest_constant = _LARGEST_OPERAND
        return all(_fits(x, largest_constant) for x in node.inputs if x is not None)
    is_top_k_indices = node.op_type == "TopK" and value.index() == 1
    return node.op_type in _INDEX_SOURCES or is_top_k_indices


def _is_product_for_shape(node: ir.Node, value: Value) -> bool:
    """A product of sizes can overflow, unless it is itself used as the size of a tensor."""
    return node.op_type in ("Mul", "ReduceProd") and is_size(value) and _is_only_used_in_shapes(value)


def _is_only_used_in_shapes(value: Value) -> bool:
    """Whether this size, and each that is computed from it, serves only as a shape or a position in a tensor."""
    if "only_shapes" not in value.meta:
        derived_sizes = []
        is_used_as_number = value.is_graph_output()
        for node, index in value.uses():
            result = node.outputs[0]
            if index > 0 and node.op_type in _TAKE_POSITIONS:
                continue
            if result.dtype == ir.DataType.INT64 and is_size(result):
                derived_sizes.append(result)
            elif node.op_type not in ("ConstantOfShape", "Range"):
                is_used_as_number = True
        value.meta["only_shapes"] = not is_used_as_number and all(map(_is_only_used_in_shapes, derived_sizes))
    return bool(value.meta["only_shapes"])


def _is_within(array: np.ndarray, largest: int) -> bool:
    """Whether the array holds signed integers or bools, and none is larger in magnitude than `largest`."""
    return array.dtype.kind in "ib" and bool((np.abs(array.astype(float)) <= largest).all())
