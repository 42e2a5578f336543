"""Restrictions for engines that read ONNX themselves, and accept nodes that they then compute wrongly.

They are like those in `restrictions.py`, whose rule for remedies holds here too. Each was found by running the engine.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from torchferry.graph.builder import Value, constant_value, is_size
from torchferry.graph.origins import source_line
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.convolution import Window
from torchferry.lower.target import PendingNode, Restriction

#: The operators whose integer results can be far larger than any index.
_GROWING_OPS = ("Mul", "Pow", "BitShift", "ReduceProd", "MatMul")
#: A product with a constant up to this is taken for arithmetic on indices, such as a row times the width.
_LARGEST_STRIDE = 4096


def _may_have_window_in_padding(node: PendingNode) -> bool:
    """In ceil mode, a last window that would start after the data is dropped. Only a long stride can lead to one."""
    if not node.attrs.get("ceil_mode"):
        return False
    window = Window.from_attributes(node.attrs)
    return bool((window.strides + window.after > window.span).any())


WINDOW_IN_PADDING = Restriction(
    ["MaxPool", "AveragePool"], "it keeps a window that starts in the padding", _may_have_window_in_padding
)


def _narrows_to_small_integer(node: PendingNode) -> bool:
    to = DataType(node.attrs["to"])
    source = node.x.dtype
    if source is None or not source.is_integer() or not to.is_integer() or to.bitwidth not in (8, 16):
        return False
    return bool(source.min < to.min or source.max > to.max)


def _cast_with_wrapping(op: LoweringBuilder, x: Value, *, to: int, **_: Any) -> Value:
    dtype = DataType(to)
    from_lowest = op.Sub(op.cast(x, DataType.INT64), int(dtype.min))
    wrapped = op.Add(op.Mod(from_lowest, 2**dtype.bitwidth), int(dtype.min))
    return op.native("Cast", wrapped, to=to)


SATURATING_CAST = Restriction(
    ["Cast"], "it saturates where it should wrap around", _narrows_to_small_integer, _cast_with_wrapping, False
)


def large_integers_warning(model: ir.Model, engine: str) -> str | None:
    """For an engine that computes integers in float32: warns where the graph shows that they may grow too large."""
    for node in model.graph.all_nodes():
        if may_give_large_integers(node):
            place = source_line(node) or f"node '{node.name}'"
            return f"{engine} keeps integers exact only up to 16,777,216, and they may grow beyond that at {place}"
    return None


def may_give_large_integers(node: ir.Node) -> bool:
    if node.op_type not in _GROWING_OPS:
        return False
    result = node.outputs[0]
    if result.dtype is None or not result.dtype.is_integer() or is_size(result):
        return False
    return node.op_type != "Mul" or not any(_is_small_factor(x) for x in node.inputs if x is not None)


def _is_small_factor(x: Value) -> bool:
    """Whether it is a size, a small constant, or the 0 or 1 of a condition."""
    array = constant_value(x)
    if array is not None:
        return bool(np.abs(array).max(initial=0) <= _LARGEST_STRIDE)
    producer = x.producer()
    if producer is not None and producer.op_type == "Cast" and producer.inputs[0] is not None:
        return producer.inputs[0].dtype == DataType.BOOL or is_size(x)
    return is_size(x)
