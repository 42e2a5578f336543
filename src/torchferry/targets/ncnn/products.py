"""The rule for matrix products, which are a layer with weights where the second operand is a constant matrix."""

from __future__ import annotations

import numpy as np

from torchferry.shapes import algebra as sym
from torchferry.targets.ncnn import batch, elementwise, movement, tensors
from torchferry.targets.ncnn.movement import as_tensor
from torchferry.targets.ncnn.network import MAX_RANK, Blob, Network, rules
from torchferry.targets.ncnn.refusals import MixesBatch
from torchferry.targets.ncnn.tensors import Operand, Tensor

#: Gemm's code for a bias with one value for each column.
_BIAS_PER_COLUMN = 4


@rules("MatMul")
def matmul(net: Network, a: Operand, b: Operand) -> Tensor:
    if isinstance(b, np.ndarray) and b.ndim == 2:
        x = as_tensor(net, a)
        batch.require_apart(x, [x.ndim - 1])
        return x.holding(linear(net, x.blob, sym.product(x.shape[:-1]), b.T), x.with_size(x.ndim - 1, b.shape[1]))

    first, second = _operands(net, a, b)
    position = batch.common_position([first, second])
    leading = tensors.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    shape = (*leading, first.shape[-2], second.shape[-1])
    labels = elementwise.broadcast_labels(first.shape[:-2], second.shape[:-2])
    matrix_axes = [[len(leading)], [len(leading) + 1]]
    groups = tensors.group_axes(leading, labels, first.blob.shape[:-2]) + matrix_axes
    if len(groups) > MAX_RANK:
        first = movement.broadcast_to(net, first, (*leading, *first.shape[-2:]))
        second = movement.broadcast_to(net, second, (*leading, *second.shape[-2:]))
        groups = [list(range(len(leading))), *matrix_axes]
    blobs = [tensors.grouped(net, x, groups) for x in (first, second)]
    return Tensor(net.add("MatMul", blobs, tensors.grouped_shape(shape, groups)), shape, position)


def _operands(net: Network, a: Operand, b: Operand) -> list[Tensor]:
    """The batch may be in the leading axes, or else in the rows of `a` alone, or in the columns of `b` alone."""
    ranked = elementwise.with_one_rank([a, b])
    position = batch.common_position(ranked)
    row_axis = ranked[0].ndim - 2
    if position is None or position.axis < row_axis:
        return elementwise.aligned(net, ranked)
    operands = [as_tensor(net, x) for x in ranked]
    contracted_along_batch = operands[1 if position.axis == row_axis else 0]
    if contracted_along_batch.batch is not None:
        raise MixesBatch
    return operands


def linear(net: Network, blob: Blob, rows: int, weight: np.ndarray, bias: np.ndarray | None = None) -> Blob:
    """Multiplies each row by a weight of shape [outputs, inputs]. Both layers flatten a blob of a higher rank."""
    outputs, inputs = weight.shape
    weights = [weight, np.zeros(outputs) if bias is None else bias]
    if rows == 1:
        vector = tensors.view(net, blob, [inputs])
        parameters = {"num_output": outputs, "bias_term": 1, "weight_data_size": weight.size}
        return net.add("InnerProduct", [vector], [outputs], weights, **parameters)
    matrix = tensors.view(net, blob, [rows, inputs])
    parameters = {"trans_b": 1, "constant_b": 1, "constant_c": 1, "broadcast_type_c": _BIAS_PER_COLUMN}
    return net.add("Gemm", [matrix], [rows, outputs], weights, n=outputs, k=inputs, **parameters)
