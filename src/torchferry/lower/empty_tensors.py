"""Keeps a selection of no rows away from the kernels that cannot take one.

`x[mask]` may have no rows, which PyTorch takes in its stride. ONNX Runtime's LSTM aborts the process on that, and
LiteRT's convolution returns a tensor of arbitrary shape. Few targets have a cheap If, so such an operator always gets a
spare row, which is cut off its result:

    y = LSTM(x[5, n, 2])       becomes    y = LSTM(Concat(x, zeros[5, 1, 2], axis=1))[:, :-1]
    y = MatMul(a[3, n], b[n, 3])          y = MatMul(Concat(a, zeros[3, 1]), Concat(b, zeros[1, 3]))

Each operator is described by labels for its axes, as in an einsum. Axes with one label grow together. A label that the
results have is an axis of independent rows, and one that they lack is summed over, to which zeros add nothing.

What stays true:

- An axis gets a spare row only if the data decides its size, or a valid input is known to make it 0. So no other graph
  changes. Such sizes are known by their names (`graph.builder.may_be_empty`).
- Only the operators that a target lists in `fails_on_empty` get one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph import operators
from torchferry.graph.builder import Builder, Value, constant_value, may_be_empty
from torchferry.lower.target import OpsetTarget, PendingNode

#: A label for each of a tensor's leading axes. An axis with None, or beyond these, never gets a spare row.
Labels = Sequence[Hashable]


@dataclass
class _Axes:
    """How the axes of a node's inputs and outputs correspond."""

    #: By the position of the input.
    inputs: Mapping[int, Labels]
    outputs: Sequence[Labels]
    #: What the spare rows hold.
    fill: float = 0
    #: For a label whose size an input states as a number: the position of that input, and what to add to it.
    stated_sizes: Mapping[Hashable, tuple[int, list[int]]] = field(default_factory=dict)
    #: The labels on which an input of size 1 broadcasts.
    broadcasting: Labels = ()


def needs_spare_rows(node: PendingNode, target: OpsetTarget) -> bool:
    if node.op_type not in target.fails_on_empty:
        return False
    return any(may_be_empty(dim) for x in node.inputs if x is not None for dim in x.shape or ())


def with_spare_rows(op: Builder, node: PendingNode) -> Sequence[Value] | None:
    """Writes the node on inputs that cannot be empty. Returns None if none of its axes can take a spare row."""
    if any(x is not None and x.shape is None for x in node.inputs):
        return None
    axes = _DESCRIPTIONS[node.op_type](node)
    sizes = _sizes_to_extend(node, axes)
    if not sizes:
        return None

    inputs = list(node.inputs)
    for label in sizes:
        for index, axis, _ in _occurrences(node, axes, label):
            inputs[index] = _append_row(op, inputs[index], axis, axes.fill)
        if label in axes.stated_sizes:
            index, increment = axes.stated_sizes[label]
            inputs[index] = op.Add(inputs[index], increment)
    results = op.emit(node.op_type, inputs, dict(node.attrs), node.output_count)
    return [_drop_rows(op, y, labels, sizes, axes) for y, labels in zip(results, axes.outputs)]


def _occurrences(node: PendingNode, axes: _Axes, label: Hashable) -> list[tuple[int, int, Any]]:
    """Lists the input, the axis and the size of each axis with this label, less those that are only broadcast."""
    found = []
    for index, labels in axes.inputs.items():
        x = node.input(index)
        if x is None or x.shape is None:
            continue
        for axis, (own_label, dim) in enumerate(zip(labels, x.shape)):
            if own_label == label and not (dim == 1 and label in axes.broadcasting):
                found.append((index, axis, dim))
    return found


def _sizes_to_extend(node: PendingNode, axes: _Axes) -> dict[Hashable, Any]:
    """Finds the labels that get a spare row, each with its size. Sizes that may differ cannot grow together."""
    sizes = {}
    for label in dict.fromkeys(label for labels in axes.inputs.values() for label in labels if label is not None):
        dims = [dim for _, _, dim in _occurrences(node, axes, label)]
        selected = next(filter(may_be_empty, dims), None)
        if selected is not None and (label not in axes.broadcasting or all(dim == selected for dim in dims)):
            sizes[label] = selected
    return sizes


def _append_row(op: Builder, x: Any, axis: int, fill: float) -> Value:
    """This is a Concat, because the Pad of some engines is itself wrong on an empty tensor."""
    sizes = [1 if other == axis else op.size(x, other) for other in range(len(x.shape))]
    row = op.ConstantOfShape(op.shape(*sizes), value=np.full(1, fill, x.dtype.numpy()))
    extended = op.Concat(x, row, axis=axis)
    extended.shape = ir.Shape([None if other == axis else dim for other, dim in enumerate(x.shape)])
    return extended


def _drop_rows(op: Builder, y: Value, labels: Labels, sizes: Mapping[Hashable, Any], axes: _Axes) -> Value:
    """Cuts the spare rows off a result. Its sizes get their names back, for the nodes that a rule writes next."""
    extended = [axis for axis, label in enumerate(labels) if label in sizes]
    if not extended:
        return y
    result = op.Slice(y, [0] * len(extended), [-1] * len(extended), extended)
    if y.shape is not None:
        dims: list[Any] = list(y.shape)
        for axis in extended:
            dims[axis] = None if labels[axis] in axes.stated_sizes else sizes[labels[axis]]
        result.shape = ir.Shape(dims)
    return result


# The axes of each operator


def _rank(node: PendingNode, index: int) -> int:
    x = node.input(index)
    return 0 if x is None or x.shape is None else len(x.shape)


def _batched(*indices: int) -> Callable[[PendingNode], _Axes]:
    """For an operator whose inputs at these positions, and all outputs, begin with the batch axis."""
    return lambda node: _Axes(dict.fromkeys(indices, "n"), ["n"] * node.output_count)


def _resize(node: PendingNode) -> _Axes:
    """A resize in our graphs keeps the batch size. If it is given sizes and not scales, they include that."""
    if "axes" in node.attrs:
        return _Axes({}, [])
    increment = [1] + [0] * (_rank(node, 0) - 1)
    return _Axes({0: "n"}, ["n"], stated_sizes={} if node.input(3) is None else {"n": (3, increment)})


def _recurrent(node: PendingNode) -> _Axes:
    """The inputs with a batch axis are the sequences, their lengths and the initial states."""
    if node.attrs.get("layout"):
        return _Axes(dict.fromkeys((0, 4, 5, 6), "n"), ["n"] * 3)
    second = [None, "n"]
    return _Axes({0: second, 4: "n", 5: second, 6: second}, [[None, None, "n"], second, second])


def _matmul(node: PendingNode) -> _Axes:
    rank_a = _rank(node, 0)
    rank_b = _rank(node, 1)
    rows = "m" if rank_a > 1 else ""
    columns = "n" if rank_b > 1 else ""
    batch = range(-max(rank_a, rank_b), -2)
    inputs = {0: [*range(-rank_a, -2), *rows, "k"], 1: [*range(-rank_b, -2), "k", *columns]}
    return _Axes(inputs, [[*batch, *rows, *columns]], broadcasting=batch)


def _einsum(node: PendingNode) -> _Axes:
    ranks = [_rank(node, index) for index in range(len(node.inputs))]
    inputs, output = operators.einsum_subscripts(node.attrs["equation"], ranks)
    return _Axes(dict(enumerate(inputs)), [output], broadcasting="".join(inputs))


def _softmax(node: PendingNode) -> _Axes:
    """An element of -inf takes no share from the others."""
    labels = range(_rank(node, 0))
    return _Axes({0: labels}, [labels], fill=-math.inf)


def _top_k(node: PendingNode) -> _Axes:
    """One more is taken. The spare element is the worst, and the last of equals, so it is never among the first k."""
    labels = range(_rank(node, 0))
    dtype = node.x.dtype
    assert dtype is not None
    if not node.attrs.get("largest", 1):  # Engines write that in terms of the largest, which comes back here.
        return _Axes({}, [])
    lowest: Any = -math.inf if dtype.is_floating_point() else int(dtype.min)
    return _Axes({0: labels}, [labels, labels], lowest, {labels[node.attrs.get("axis", -1)]: (1, [1])})


def _pad(node: PendingNode) -> _Axes:
    """The rows are independent along the axes that are not padded."""
    labels: list[int | None] = list(range(_rank(node, 0)))
    pads = constant_value(node.input(1))
    if pads is None or node.has_non_constant(3):
        return _Axes({}, [])
    listed = constant_value(node.input(3))
    for axis, amounts in zip(range(len(labels)) if listed is None else listed, pads.reshape(2, -1).T):
        if amounts.any():
            labels[axis] = None
    return _Axes({0: labels}, [labels])


def _indexed_elements(node: PendingNode) -> _Axes:
    """The rows are independent on the other axes than the indexed one, where the indices are as long as the data."""
    data_shape = node.x.shape or ()
    indices = node.input(1)
    assert indices is not None
    labels = [axis if dim == data_shape[axis] else None for axis, dim in enumerate(indices.shape or ())]
    labels[node.attrs.get("axis", 0)] = None
    return _Axes(dict.fromkeys(range(3), labels), [labels])


_DESCRIPTIONS: dict[str, Callable[[PendingNode], _Axes]] = {
    **dict.fromkeys(["Conv", "ConvTranspose", "AveragePool", "MaxPool"], _batched(0)),
    **dict.fromkeys(["GroupNorm", "InstanceNormalization", "DepthToSpace", "SpaceToDepth"], _batched(0)),
    **dict.fromkeys(["LSTM", "GRU", "RNN"], _recurrent),
    **dict.fromkeys(["Softmax", "LogSoftmax"], _softmax),
    **dict.fromkeys(["GatherElements", "ScatterElements"], _indexed_elements),
    "DeformConv": _batched(0, 2, 4),
    "Einsum": _einsum,
    "GridSample": lambda node: _Axes({0: "n", 1: "nhwd"[: _rank(node, 1) - 1]}, [["n", None, *"hwd"]]),
    "MatMul": _matmul,
    "Pad": _pad,
    "Resize": _resize,
    "RoiAlign": _batched(1, 2),
    "TopK": _top_k,
}
