"""Which int64 values an engine may hold as int32, as it does its own shapes and indices."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import Value, constant_value, is_size

_SOURCES = {"Shape", "ArgMax", "ArgMin", "NonZero"}
#: These give no number that is much larger than those they take.
_KEEPING = {"Abs", "Add", "Div", "Max", "Min", "Mod", "Neg", "Range", "Sign", "Sub", "Where"}
_KEEPING |= {"Concat", "Expand", "Gather", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
_LARGEST = 2**31 - 1


def fits_int32(value: Value) -> bool:
    """A size, an index, or a constant that int32 holds. A product counts if it is itself a tensor's size."""
    if "fits_int32" not in value.meta:
        node, fixed = value.producer(), constant_value(value)
        if value.dtype != ir.DataType.INT64 or node is None:
            small = value.dtype == ir.DataType.BOOL or (fixed is not None and _fits(fixed, _LARGEST))
        elif node.op_type in _KEEPING or (
            node.op_type in ("Mul", "ReduceProd") and is_size(value) and _only_shapes(value)
        ):
            room = 2**24 if node.op_type in ("Add", "Sub", "Mul") else _LARGEST
            small = all(
                fits_int32(x) and ((c := constant_value(x)) is None or _fits(c, room)) for x in node.inputs if x
            )
        else:
            small = node.op_type in _SOURCES or (node.op_type, value.index()) == ("TopK", 1)
        value.meta["fits_int32"] = small
    return bool(value.meta["fits_int32"])


def _only_shapes(value: Value) -> bool:
    """Whether nothing computes with it: it is not cast, compared or returned."""
    readers = [
        node for node in value.consumers() if node.outputs[0].dtype == ir.DataType.INT64 and is_size(node.outputs[0])
    ]
    is_number = any(node.op_type in ("Cast", "Equal", "Less", "Greater") for node in value.consumers())
    if "only_shapes" not in value.meta:
        value.meta["only_shapes"] = not (is_number or value.is_graph_output()) and all(
            _only_shapes(x.outputs[0]) for x in readers
        )
    return bool(value.meta["only_shapes"])


def _fits(array: np.ndarray, largest: int) -> bool:
    return array.dtype.kind in "ib" and bool((np.abs(array.astype(float)) <= largest).all())
