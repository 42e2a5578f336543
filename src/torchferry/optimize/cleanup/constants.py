"""Computes the nodes whose inputs are all constants, as long as the file does not grow by much.

`Expand([0.0], [1, 64, 512, 512])` takes 50 bytes as a node, and 67 MB as a constant. Runtimes compute such a node once,
as they load the file, so it stays. So does the Cast of a weight that is stored in float16, and every QuantizeLinear and
DequantizeLinear: those tell a runtime to use its integer kernels.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing, folding, operators
from torchferry.graph.builder import Value, constant, constant_value

#: Folding may add this share of the weights' size to a file, and to any file these bytes.
_GROWTH_SHARE = 0.01
_LEAST_GROWTH_ALLOWED = 16 * 1024
#: About what a node takes in a file, with its names.
_NODE_BYTES = 128
#: The most bytes that are computed for one node, even if the result is only a step on the way.
_LARGEST_RESULT = 2**28
#: What ONNX's reference implementation computes, where `folding` has no function or declines for the size.
_BY_REFERENCE = frozenset(
    """Add BatchNormalization ConstantOfShape CumSum Einsum Equal Exp Expand Flatten Gather GatherElements GatherND Gemm
    Log MatMul Mul Pow Range Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Round
    ScatterElements ScatterND Sigmoid Split Sub Tanh Tile Trilu Where Xor""".split()  # noqa: SIM905
)
_FOLDABLE = _BY_REFERENCE.union(folding.MOVES, folding.ARITHMETIC)


class ConstantFolder:
    """Folds the nodes of one model, and keeps account of the bytes that this adds to it."""

    def __init__(self, model: ir.Model) -> None:
        weights = {x for node in model.graph.all_nodes() for x in node.inputs if x is not None}
        self._bytes_left = max(_LEAST_GROWTH_ALLOWED, _GROWTH_SHARE * sum(map(_stored_bytes, weights)))

    def fold(self, node: ir.Node) -> list[Value] | None:
        """Returns the constants for the results of a node, if they take no more room than the node did."""
        if not _is_computable(node, from_nodes=()) or _growth([node]) > 0:
            return None
        return _constants_for(node)

    def fold_regions(self, graph: ir.Graph) -> None:
        """Folds the nodes that are left, where the room for that can be spared. The cheapest go first."""
        for region in sorted(_regions(graph), key=_growth):
            growth = _growth(region)
            if growth > self._bytes_left:
                break
            self._bytes_left -= growth
            for node in region:
                if not _is_computable(node, from_nodes=()):  # An earlier node of the region was not folded.
                    continue
                constants = _constants_for(node)
                if constants is not None:
                    editing.replace(node, constants)


def _is_computable(node: ir.Node, from_nodes: Container[ir.Node | None]) -> bool:
    """Whether it can be computed from constants and the results of these nodes. Its shapes must have been inferred."""
    if node.op_type not in _FOLDABLE or node.op_type == "Identity" or not operators.is_canonical(node):
        return False
    if any(x is not None and x.const_value is None and x.producer() not in from_nodes for x in node.inputs):
        return False
    if any(y.shape is None or not y.shape.is_static() or y.dtype in (None, ir.DataType.STRING) for y in node.outputs):
        return False
    return sum(map(_result_bytes, node.outputs)) <= _LARGEST_RESULT


def _regions(graph: ir.Graph) -> list[list[ir.Node]]:
    """Groups the computable nodes that read each other's results or share a weight. Each group is in graph order.

    Standardizing a weight makes several copies of it on the way, and only the whole shows that the file does not grow.
    """
    computable: dict[ir.Node | None, int] = {}
    for node in graph.all_nodes():
        if _is_computable(node, computable):
            computable[node] = len(computable)
    regions = []
    seen = set()
    for first in filter(None, computable):
        region = []
        stack = [first]
        while stack:
            node = stack.pop()
            if node in computable and node not in seen:
                seen.add(node)
                region.append(node)
                stack += _neighbors(node)
        if region:
            regions.append(sorted(region, key=computable.__getitem__))
    return regions


def _neighbors(node: ir.Node) -> list[ir.Node]:
    weights = [x for x in node.inputs if x is not None and _stored_bytes(x) > _NODE_BYTES]
    return [*node.predecessors(), *node.successors(), *(reader for x in weights for reader in x.consumers())]


def _growth(nodes: Sequence[ir.Node]) -> float:
    """The bytes of the results that others read, less those of the nodes and of the constants that only they read."""
    inside = set(nodes)

    def is_needed_outside(value: Value) -> bool:
        return value.is_graph_output() or any(use.node not in inside for use in value.uses())

    added = [y for node in nodes for y in node.outputs if is_needed_outside(y)]
    freed = {x for node in nodes for x in node.inputs if x is not None and not is_needed_outside(x)}
    return sum(map(_result_bytes, added)) - sum(map(_stored_bytes, freed)) - _NODE_BYTES * len(nodes)


def _stored_bytes(value: Value) -> int:
    return 0 if value.const_value is None else value.const_value.nbytes


def _result_bytes(result: Any) -> float:
    return math.prod(result.shape.numpy()) * result.dtype.itemsize


def _constants_for(node: ir.Node) -> list[Value] | None:
    results = _compute(node, [_native_array(x) for x in operators.given_inputs(node)])
    if results is None:
        return None
    constants = [constant(array) for array in results]
    for value, output in zip(constants, node.outputs):
        if not output.is_graph_output():  # The name of an output goes to the Identity that copies the constant.
            value.name = output.name
    return constants


def _native_array(value: Any) -> np.ndarray | None:
    """An array from a file has an explicit byte order, and NumPy then does not count its dtype as a built-in one."""
    array = constant_value(value)
    if array is None or array.dtype.kind not in "biuf":
        return array
    return array.view(value.const_value.dtype.numpy())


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
    try:
        with np.errstate(all="ignore"):
            results: Any = ReferenceEvaluator(proto, opsets={"": operators.CANONICAL_OPSET}).run(None, feed)
    except (ValueError, IndexError):  # NumPy refuses 2 ** -1 in integers, and a branch that never runs may be invalid.
        return None
    outputs: Any = node.outputs
    return [np.asarray(array, output.dtype.numpy()) for array, output in zip(results, outputs)]
