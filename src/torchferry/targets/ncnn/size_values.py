"""Turns dynamic sizes into tensors, for a model that computes with them, as in `boxes * (height // 32)`.

A size can only shape a blob. So to get its value, a vector of that many ones is summed.
"""

from __future__ import annotations

import functools

import numpy as np

from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym
from torchferry.targets.ncnn import elementwise, movement, reductions
from torchferry.targets.ncnn.elementwise import binary
from torchferry.targets.ncnn.network import Network, rules
from torchferry.targets.ncnn.refusals import NeedsFixedSizes
from torchferry.targets.ncnn.tensors import Operand, Tensor

_OPERATIONS = {"add": "Add", "mul": "Mul", "div": "Div", "min": "Min", "max": "Max"}


def as_data(net: Network, x: Operand) -> Operand:
    """Returns an array of sizes as a Tensor, and any other operand as it is."""
    if isinstance(x, Tensor) or x.dtype != object:
        return x
    elements = [movement.as_tensor(net, size_value(net, size)).with_rank(1) for size in x.flat]
    return Tensor(movement.join(net, elements, 0).blob, x.shape)


def size_value(net: Network, size: Sym) -> Operand:
    """Returns a scalar."""
    if not isinstance(size, Expr):
        return np.array(size, np.float32)
    if size.op in _OPERATIONS:
        operands = [size_value(net, each) for each in size.args]
        return functools.reduce(functools.partial(binary, net, _OPERATIONS[size.op]), operands)
    if size.op == "float":
        return size_value(net, size.args[0])
    if size.op == "sqrt":
        return elementwise.unary(net, "Sqrt", size_value(net, size.args[0]))
    if size.op == "where" and size.kind is float:
        condition, chosen, otherwise = size.args
        return size_value(net, sym.add(sym.mul(condition, chosen), sym.mul(sym.negate(condition), otherwise)))
    if size.kind is float:
        raise NeedsFixedSizes(f"it computes a size with '{size.op}'")
    if sym.bounds(size)[0] >= 1:
        return _count(net, size)
    # No blob is empty, so this is the difference of two positive counts.
    minuend = sym.maximum(sym.add(size, 1), 1)
    return binary(net, "Sub", _count(net, minuend), _count(net, sym.sub(minuend, size)))


def _count(net: Network, size: Sym) -> Tensor:
    return Tensor(reductions.reduce_axes(net, "ReduceSum", elementwise.ones_vector(net, size), [0]).blob, ())


@rules("Range")
def range_(net: Network, start: Operand, limit: Operand, delta: Operand) -> Operand:
    first = movement.known(start, "start")
    step = movement.known(delta, "delta")
    count = sym.ceil(sym.div(sym.sub(movement.known(limit, "limit"), first), step))
    values = elementwise.arange(net, count)
    if step != 1:
        values = binary(net, "Mul", values, size_value(net, step))
    if first != 0:
        values = binary(net, "Add", values, size_value(net, first))
    dtype = net.node.outputs[0].dtype
    if isinstance(values, np.ndarray) and dtype is not None:
        return values.astype(dtype.numpy())
    return values
