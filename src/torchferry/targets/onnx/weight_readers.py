"""Finds the nodes of an ONNX graph that read a weight, and the matrix that each of them sees."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import Value, constant_value
from torchferry.quantize.quantizer import layer_key
from torchferry.quantize.weights import Reader, Reading, Role

#: The inputs that take learned weights. Any other constant may be a grid or a mask, which must stay exact.
_WEIGHT_INPUTS = {
    "Conv": (1,), "ConvTranspose": (1,), "Einsum": (0, 1), "Gather": (0,), "Gemm": (0, 1), "GRU": (1, 2),
    "LSTM": (1, 2), "MatMul": (0, 1), "RNN": (1, 2), "Slice": (0,),
}  # fmt: skip


def readings(graph: ir.Graph) -> Iterator[Reading]:
    """Skips a constant that any other node reads as well, since its float copy would stay in the file."""
    operands = dict.fromkeys(x for node in graph.all_nodes() for x in node.inputs)
    for x in operands:
        if x is None or x.dtype != ir.DataType.FLOAT or x.is_graph_input():
            continue
        array = constant_value(x)
        if array is None or not array.size:
            continue
        found = list(_readings_of(x, array, str(x.name)))
        if all(reading is not None for reading in found):
            yield from filter(None, found)


def _readings_of(x: Value, array: np.ndarray, name: str) -> Iterator[Reading | None]:
    """Follows a constant through the nodes that only rearrange it. None stands for a use that is not as a weight."""
    if x.is_graph_output():
        yield None
    for node, position in x.uses():
        rearranged = _rearranged(node, array)
        if rearranged is not None:
            yield from _readings_of(node.outputs[0], rearranged, name)
        elif not node.domain and position in _WEIGHT_INPUTS.get(node.op_type, ()) and array.ndim >= 2:
            role, matrix = _role_and_matrix(node, position, array)
            yield Reading(Reader(layer_key(node), position, role, array.shape), matrix, name)
        else:
            yield None


def _rearranged(node: ir.Node, array: np.ndarray) -> np.ndarray | None:
    """Files, ours among them, derive the second layout of a tied weight from the first."""
    if node.domain:
        return None
    if node.op_type == "Identity":
        return array
    if node.op_type == "Transpose":
        return array.transpose(node.attributes.get_ints("perm"))
    if node.op_type == "Reshape":
        shape = constant_value(node.inputs[1])
        if shape is not None and shape.all():
            return array.reshape(shape)
    return None


def _role_and_matrix(node: ir.Node, position: int, array: np.ndarray) -> tuple[Role, np.ndarray]:
    attributes = node.attributes
    if array.ndim == 2 and node.op_type == "Gather" and attributes.get_int("axis", 0) in (0, -2):
        return Role.LOOKUP, array
    if array.ndim == 2 and position == 1 and _is_plain_product(node):
        matrix = array if attributes.get_int("transB") else array.T
        return Role.PRODUCT, matrix
    if node.op_type in ("Conv", "ConvTranspose"):
        return Role.OTHER, array.reshape(len(array), -1)
    return Role.OTHER, array.reshape(-1, array.shape[-1])


def _is_plain_product(node: ir.Node) -> bool:
    """Whether it is `x @ weight`, perhaps with a bias."""
    if node.op_type != "Gemm":
        return node.op_type == "MatMul"
    attributes = node.attributes
    is_scaled = attributes.get_float("alpha", 1.0) != 1 or attributes.get_float("beta", 1.0) != 1
    return not is_scaled and not attributes.get_int("transA")
