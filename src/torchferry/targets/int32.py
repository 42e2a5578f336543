"""Which int64 values an engine may hold as int32, as it does its own shapes and indices."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import Value, is_size, known

_SOURCES = {"Shape", "ArgMax", "ArgMin", "NonZero"}
#: These give no number that is much larger than those they take.
_KEEPING = {"Abs", "Add", "Div", "Max", "Min", "Mod", "Neg", "Range", "Sign", "Sub", "Where"}
_KEEPING |= {"Concat", "Expand", "Gather", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
_LARGEST = 2**31 - 1


def fits_int32(value: Value) -> bool:
    """A size, an index, or a constant that int32 holds. Of products, only those of sizes count."""
    if "fits_int32" not in value.meta:
        node, fixed = value.producer(), known(value)
        if value.dtype != ir.DataType.INT64 or node is None:
            small = value.dtype == ir.DataType.BOOL or (fixed is not None and _fits(fixed, _LARGEST))
        elif node.op_type in _KEEPING or (node.op_type in ("Mul", "ReduceProd") and is_size(value)):
            room = 2**24 if node.op_type in ("Add", "Sub", "Mul") else _LARGEST
            small = all(fits_int32(x) and ((c := known(x)) is None or _fits(c, room)) for x in node.inputs if x)
        else:
            small = node.op_type in _SOURCES or (node.op_type, value.index()) == ("TopK", 1)
        value.meta["fits_int32"] = small
    return bool(value.meta["fits_int32"])


def _fits(array: np.ndarray, largest: int) -> bool:
    return array.dtype.kind in "ib" and bool((np.abs(array.astype(float)) <= largest).all())
