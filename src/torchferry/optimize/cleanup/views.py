"""Rules for the nodes that change a tensor's shape, and keep the order of its elements.

A chain of them becomes one Reshape, or nothing. Its shape is a constant where that can be said with 0, which copies a
size, and -1, which infers one. For x of shape [n, length, 64]:

    Reshape(x, Concat(n, length, [4, 16]))      becomes    Reshape(x, [0, 0, 4, 16])
    Reshape(x, Concat(n * length, [64]))        becomes    Reshape(x, [-1, 64])
    Reshape(x, Concat(n, length * 64))          stays, as [0, -1] would fail on a batch of no rows
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from torchferry.capture.ir.values import RESHAPES, Dims
from torchferry.graph.builder import Value
from torchferry.optimize.cleanup.rewriter import Rewriter, integers, private_producer, producer, simplifies
from torchferry.optimize.cleanup.shape_rules import is_taken_literally
from torchferry.optimize.cleanup.size_symbols import is_positive
from torchferry.optimize.patterns import is_private
from torchferry.shapes.expr import Expr, Sym


@simplifies(*RESHAPES, "Transpose")
def view_chain(op: Rewriter, x: Value, *_: Any, **__: Any) -> Value | None:
    dims = op.result_dims
    if dims is None or not _is_view(op, op.anchor):
        return None
    chain = _viewed_tensors(op, x)
    for source in reversed(chain):
        if op.keeps_shape_of(source):
            return source
    # Skipping a view saves a node only if nothing else reads it.
    skippable = list(itertools.takewhile(is_private, chain))
    for source in reversed(chain[1 : len(skippable) + 1]):
        result = _reshape_from(op, source, dims)
        if result is not None:
            return result
    if op.anchor.op_type == "Reshape" and integers(op.anchor.inputs[1]) is None:
        shape = _constant_shape(op, x, dims)
        return None if shape is None else op.Reshape(x, shape)
    return None


@simplifies("Unsqueeze")
def unsqueeze_chain(op: Rewriter, x: Value, axes: Value) -> Value | None:
    earlier = private_producer(x, "Unsqueeze")
    if earlier is None or op.result_dims is None:
        return None
    first_axes = integers(earlier.inputs[1])
    last_axes = integers(axes)
    if first_axes is None or last_axes is None:
        return None
    rank = len(op.result_dims)
    new_axes = {axis % rank for axis in last_axes}
    kept_axes = [axis for axis in range(rank) if axis not in new_axes]
    return op.Unsqueeze(earlier.inputs[0], sorted(new_axes | {kept_axes[axis] for axis in first_axes}))


def _is_view(op: Rewriter, node: Any) -> bool:
    """A Transpose is one too, if it moves only axes of size 1."""
    if node.op_type != "Transpose":
        return True
    dims = op.shapes.dims(node.inputs[0])
    if dims is None:
        return False
    order = [axis for axis in node.attributes.get_ints("perm", range(len(dims))[::-1]) if dims[axis] != 1]
    return order == sorted(order)


def _viewed_tensors(op: Rewriter, x: Value) -> list[Value]:
    """Returns x, the tensor that x is a view of, and so on."""
    chain = [x]
    while True:
        node = producer(chain[-1], *RESHAPES, "Transpose")
        if node is None or not _is_view(op, node):
            return chain
        chain.append(node.inputs[0])


def _reshape_from(op: Rewriter, source: Value, dims: Dims) -> Value | None:
    """Gives the anchor's result in one node, if that needs no new nodes for the shape."""
    source_dims = op.shapes.dims(source)
    if source_dims is None:
        return None
    inserted = _axes_of_ones(dims, source_dims)
    if inserted:
        return op.Unsqueeze(source, inserted)
    removed = _axes_of_ones(source_dims, dims)
    if removed:
        return op.Squeeze(source, removed)
    shape = _constant_shape(op, source, dims)
    if shape is not None:
        return op.Reshape(source, shape)

    requested = _requested_sizes(op)
    if requested is None:
        return None
    allowzero = op.anchor.attributes.get_int("allowzero", 0)
    for axis, size in enumerate(requested):
        if size == -1:
            continue
        if size != dims[axis] or not is_taken_literally(op.shapes.symbols, size, source_dims, axis, allowzero):
            return None
        # The anchor may copy a zero from an axis that the source does not have.
        if not allowzero and axis >= len(source_dims) and not is_positive(size):
            return None
    return op.Reshape(source, op.anchor.inputs[1], allowzero=allowzero or None)


def _requested_sizes(op: Rewriter) -> list[Sym] | None:
    """The elements of the anchor's shape input, if it is a Reshape."""
    if op.anchor.op_type != "Reshape":
        return None
    return op.shapes.elements(op.anchor.inputs[1])


def _axes_of_ones(longer: Dims, shorter: Dims) -> list[int] | None:
    """The axes of size 1 without which the one shape is the other."""
    remaining = list(shorter)
    axes = []
    for axis, size in enumerate(longer):
        if remaining and remaining[0] == size:
            remaining.pop(0)
        elif size == 1:
            axes.append(axis)
        else:
            return None
    return None if remaining else axes


def _constant_shape(op: Rewriter, source: Value, dims: Dims) -> list[int] | None:
    """A shape input of numbers, 0 and -1 with which a Reshape of the source gives these sizes."""
    source_dims: Sequence[Any] = op.shapes.dims(source) or ()
    if 0 in dims:
        return None
    shape = []
    for axis, size in enumerate(dims):
        if not isinstance(size, Expr):
            shape.append(size)
        elif axis < len(source_dims) and source_dims[axis] == size:
            shape.append(0)
        else:
            shape.append(-1)
    if -1 not in shape:
        return shape
    inferred = shape.index(-1)
    # A size cannot be inferred beside an empty axis. Where the anchor does just that, it fails there already.
    requested = _requested_sizes(op)
    was_inferred = requested is not None and requested[inferred] == -1
    others_are_positive = all(is_positive(size) for axis, size in enumerate(dims) if axis != inferred)
    if shape.count(-1) == 1 and (was_inferred or others_are_positive):
        return shape
    return None
