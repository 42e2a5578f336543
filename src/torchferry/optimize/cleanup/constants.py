"""Computes the nodes whose inputs are all constants, as long as the file does not grow by much.

`Expand([0.0], [1, 64, 512, 512])` takes 50 bytes as a node, and 67 MB as a constant. Runtimes compute such a node once,
as they load the file, so it stays. So does the Cast of a weight that is stored in float16, and every QuantizeLinear and
DequantizeLinear: those tell a runtime to use its integer kernels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph import folding, operators
from torchferry.graph.builder import Value, constant, constant_value

#: Folding may add this share of the weights' size to a file, and to any file these bytes.
_GROWTH_SHARE = 0.01
_LEAST_GROWTH_ALLOWED = 16 * 1024
#: About what a node takes in a file, with its names.
_NODE_BYTES = 128
#: What ONNX's reference implementation computes, where `folding` has no function or declines for the size.
_BY_REFERENCE = frozenset(
    """Add ConstantOfShape CumSum Einsum Equal Exp Expand Flatten Gather GatherElements GatherND Gemm Log MatMul Mul Pow
    Range Reciprocal ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Round ScatterElements ScatterND Sigmoid Split
    Sub Tanh Tile Trilu Where Xor""".split()  # noqa: SIM905
)
_FOLDABLE = _BY_REFERENCE.union(folding.MOVES, folding.ARITHMETIC)


class ConstantFolder:
    """Folds the nodes of one model, and keeps account of the bytes that this adds to it."""

    def __init__(self, model: ir.Model) -> None:
        weights = {x for node in model.graph.all_nodes() for x in node.inputs if x is not None}
        self._bytes_left = max(_LEAST_GROWTH_ALLOWED, _GROWTH_SHARE * sum(map(_stored_bytes, weights)))

    def fold(self, node: ir.Node) -> list[Value] | None:
        """Returns the constants that replace the results of a canonical node, whose shapes have been inferred."""
        inputs = operators.given_inputs(node)
        if node.op_type not in _FOLDABLE or any(x is not None and x.const_value is None for x in inputs):
            return None
        if any(
            y.shape is None or not y.shape.is_static() or y.dtype in (None, ir.DataType.STRING) for y in node.outputs
        ):
            return None
        growth = sum(map(_result_bytes, node.outputs)) - _freed_bytes(node)
        if growth > max(self._bytes_left, 0):
            return None
        results = _compute(node, [constant_value(x) for x in inputs])
        if results is None:
            return None
        self._bytes_left -= growth
        constants = [constant(array) for array in results]
        for value, output in zip(constants, node.outputs):
            value.name = None if output.is_graph_output() else output.name
        return constants


def _stored_bytes(value: Value) -> int:
    return 0 if value.const_value is None else value.const_value.nbytes


def _result_bytes(result: Any) -> float:
    return math.prod(result.shape.numpy()) * result.dtype.itemsize


def _freed_bytes(node: ir.Node) -> float:
    """The node goes, and so does each input that only it reads. Slices that cut up a weight each free their share."""
    freed: float = _NODE_BYTES
    for x in set(filter(None, node.inputs)):
        readers = x.consumers()
        if len(readers) == 1 or all(reader.op_type == "Slice" for reader in readers):
            freed += _stored_bytes(x) / len(readers)
    return freed


def _compute(node: ir.Node, arrays: Sequence[np.ndarray | None]) -> list[np.ndarray] | None:
    attrs = operators.attribute_values(node)
    result = folding.fold(node.op_type, arrays, attrs)
    if result is not None:
        return [result]
    are_plain = all(array is None or (array.dtype.isbuiltin == 1 and array.dtype.kind in "biuf") for array in arrays)
    if node.op_type not in _BY_REFERENCE or not are_plain:
        return None

    from onnx.reference import ReferenceEvaluator  # It is slow to import, and most files do without.

    proto = operators.node_proto(node.op_type, [array is not None for array in arrays], attrs, len(node.outputs))
    feed = {name: array for name, array in zip(proto.input, arrays) if name}
    with np.errstate(all="ignore"):
        results: Any = ReferenceEvaluator(proto, opsets={"": operators.CANONICAL_OPSET}).run(None, feed)
    outputs: Any = node.outputs
    return [np.asarray(array, output.dtype.numpy()) for array, output in zip(results, outputs)]
