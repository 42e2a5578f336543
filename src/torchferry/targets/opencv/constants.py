"""Brings a lowered graph's constants into the form that OpenCV 4 reads."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from torchferry.graph import editing
from torchferry.graph.builder import Builder, constant, constant_value

#: A folded result is stored in the file, so a larger one stays a node.
_LARGEST_RESULT = 2**20


def fold_constants(model: ir.Model) -> None:
    """Computes the nodes that have only constants as inputs. OpenCV 4 fails on most layers that have no input."""
    for node in list(model.graph):
        arrays = {str(x.name): constant_value(x) for x in node.inputs if x is not None}
        if not arrays or any(array is None for array in arrays.values()):
            continue
        if node.op_type in ("If", "Loop") or not all(map(_is_small, node.outputs)):
            continue
        evaluator = ReferenceEvaluator(ir.serde.serialize_node(node), opsets=dict(model.opset_imports))
        with np.errstate(all="ignore"):
            results = evaluator.run(None, arrays)
        for output, result in zip(node.outputs, results):
            assert output.dtype is not None
            folded = constant(np.asarray(result, output.dtype.numpy()))
            folded.name = output.name
            output.replace_all_uses_with(folded)
    editing.clean_up(model)


def _is_small(value: ir.Value) -> bool:
    if value.is_graph_output() or value.dtype is None or value.shape is None or not value.shape.is_static():
        return False
    return math.prod(value.shape.numpy()) <= _LARGEST_RESULT


def store_booleans_as_floats(model: ir.Model) -> None:
    """OpenCV 4 reads no boolean constant, and takes a Cast from floats for one."""
    for weight in list(model.graph.initializers.values()):
        array = constant_value(weight)
        if array is None or weight.dtype != ir.DataType.BOOL:
            continue
        floats = constant(array.astype(np.float32))
        for reader, index in list(weight.uses()):
            [cast] = Builder(reader).insert("Cast", [floats], {"to": ir.DataType.BOOL}, 1, model.opset_imports[""])
            reader.replace_input_with(index, cast)
    editing.clean_up(model)
