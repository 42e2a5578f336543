"""Finds what keeps a graph from running rightly in OpenCV 4."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir import DataType as T

from torchferry.graph.origins import source_line
from torchferry.lower import engine_forms
from torchferry.targets.opencv.supported_ops import KERNELS_OF_5_ALONE

_REASONS = {
    "If": "branches",
    "Loop": "loops",
    "Scan": "loops",
    "NonZero": "selects elements by their values",
    "NonMaxSuppression": "selects boxes",
}

#: OpenCV 4 sets these up for the sizes that it assumes while it reads the file.
_NEED_FIXED_SIZES = (
    "Expand",
    "Tile",
    "TopK",
    "MatMul",
    "Split",
    "LSTM",
    "ScatterND",
    "ScatterElements",
    "Squeeze",
    "Unsqueeze",
)
#: These look at the axes of their input, and OpenCV 4 gives a vector two.
_MISREAD_VECTORS = ("Concat", "Gather", "GatherElements", "ScatterND", "ScatterElements", "Expand", "Tile", "Pad")
#: Python's `setInput` takes no such array there.
_UNFED_DTYPES = (T.BOOL, T.UINT32)


def is_for_5_alone(model: ir.Model) -> bool:
    """Whether no lowering can make the graph fit OpenCV 4. Lowering folds the Shape of a tensor with fixed sizes."""
    has_dynamic_input = not all(map(_is_static, model.graph.inputs))
    for node in model.graph.all_nodes():
        if node.op_type in _REASONS:
            return True
        if node.op_type == "Shape" and has_dynamic_input and not _is_static(node.inputs[0]):
            return True
    return False


def warning_for_4(model: ir.Model) -> str | None:
    """Returns a warning if OpenCV 4 cannot compute a lowered graph, or cannot be relied on to."""
    for node in model.graph.all_nodes():
        if node.op_type in KERNELS_OF_5_ALONE:
            reason = _REASONS.get(node.op_type, "computes with the sizes of dynamic axes")
            return f"The file needs OpenCV 5, as it {reason}: {_place(node)}"
    for node in model.graph:
        weakness = _weakness_of_4(node)
        if weakness is not None:
            return f"The file may need OpenCV 5, as OpenCV 4 often fails on {weakness}: {_place(node)}"
    return engine_forms.large_integers_warning(model, "OpenCV 4")


def _weakness_of_4(node: ir.Node) -> str | None:
    computed = [x for x in node.inputs if x is not None and x.const_value is None]
    if any(x.shape == () for x in (*computed, *node.outputs)):
        return "a tensor with no axes"
    indexed = node.inputs[0] if node.op_type == "Gather" else None
    vectors = [x for x in computed if x.shape is not None and len(x.shape) == 1 and x is not indexed]
    if node.op_type in _MISREAD_VECTORS and vectors:
        return f"a vector in {node.op_type}"
    if node.op_type in _NEED_FIXED_SIZES and not all(map(_is_static, computed)):
        return f"{node.op_type} with dynamic axes"
    if node.op_type.startswith("Reduce") and _reduces_first_axis(node):
        return "a reduction over the first axis"
    if not computed and node.outputs[0].is_graph_output():
        return "a constant output"
    if any(x.is_graph_input() and x.dtype in _UNFED_DTYPES for x in computed):
        return "an input of this type"
    if node.op_type == "Cast" and node.outputs[0].dtype == T.FLOAT16:
        return "rounding to float16"
    return None


def _reduces_first_axis(node: ir.Node) -> bool:
    """Only a reduction of a dynamic first axis, or of all axes, goes wrong. The result has one element along it."""
    x = node.inputs[0]
    result = node.outputs[0]
    if x is None or not x.shape or not result.shape:
        return False
    if x.shape.is_static():
        return all(size == 1 for size in result.shape) and any(size != 1 for size in x.shape[:2])
    return not isinstance(x.shape[0], int) and isinstance(result.shape[0], int)


def _place(node: ir.Node) -> str:
    return source_line(node) or f"node '{node.name}'"


def _is_static(x: ir.Value | None) -> bool:
    return x is not None and x.shape is not None and x.shape.is_static()
