"""The layout pass, which takes a graph from ONNX's channels-first layout to TensorFlow's channels-last.

ONNX convolves NCHW images, and TensorFlow and TFLite convolve NHWC. A Transpose on each side of every convolution would
be right, but slow. So the pass transposes lazily. Each value of the old graph (a *logical* value) is *stored* as a
tensor of the new graph together with a permutation. Most operators can work on the stored tensor as it is, once their
axes are renumbered, and a Transpose only changes the permutation. Data moves when a node needs another permutation:

    old graph                   new graph                       the result is stored with
    a = Conv(x)                 t = Transpose(x, [0, 2, 3, 1])
                                a' = Conv(t)                    (0, 2, 3, 1)
    b = Concat(a, a, axis=1)    b' = Concat(a', a', axis=3)     (0, 2, 3, 1)
    c = Conv(b)                 c' = Conv(b')                   (0, 2, 3, 1)
    return c                    return Transpose(c', [0, 3, 1, 2])

What stays true:

- `tensor == logical.transpose(perm)`: axis i of the stored tensor is axis `perm[i]` of the logical value. So a logical
  axis is found at `perm.index(axis)`. (`layout_reshape.FEATURE_ORDER` is the one exception.)
- Within a graph, a tensor is transposed to a given order at most once.
- Inputs and outputs, of subgraphs too, keep their logical order, unless the user asked for NHWC.
- An operator without a rule gets its inputs in their logical order, which is always right.

This file has the bookkeeping. The rules for each operator start in `layout_rules.py`. The nodes that they write keep
ONNX's names but not always its signatures, and `operators.py` then translates them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from torchferry.graph import operators
from torchferry.graph.builder import NodeCache, Value, constant_value, elements, shape_of
from torchferry.lower import OpsetTarget
from torchferry.lower.builder import LoweringBuilder, NoEquivalent
from torchferry.lower.legaliser import no_equivalent_error

Perm = tuple[int, ...]

#: A rule gets the `Layout`, the node's logical inputs, and its attributes as keywords. It stores the node's results.
LayoutRule = Callable[..., None]

#: What a dynamic size is taken to be when tensors are compared by size. It affects only which of them is transposed.
_ASSUMED_DYNAMIC_SIZE = 48


class Stored(NamedTuple):
    """How a logical value is stored: `tensor` is that value transposed by `perm`."""

    tensor: Value
    perm: Perm


def identity_perm(rank: int) -> Perm:
    return tuple(range(rank))


def channels_last(rank: int) -> Perm:
    return (0, *range(2, rank), 1)


def dims(x: Value) -> list[Any]:
    """Returns the shape as ints and symbolic dimensions. It is empty if the rank is not known."""
    return list(x.shape or [])


def named_sizes(x: Value) -> list[int | str | None]:
    """Returns the shape as ints and names. Equal names are equal sizes, and None may differ from every other size."""
    return [None if size == "?" else size for size in shape_of(x) or []]


def estimated_elements(sizes: Iterable[Any]) -> int:
    return math.prod(size if isinstance(size, int) else _ASSUMED_DYNAMIC_SIZE for size in sizes)


class Layout:
    """Runs the pass over one graph, and is what the rules work through. Each subgraph gets a Layout of its own.

    New nodes are inserted in front of each old one. The old nodes end up unused, and the caller removes them.
    """

    def __init__(self, target: OpsetTarget, rules: dict[str, LayoutRule], outer: Layout | None = None) -> None:
        self.target = target
        self._rules = rules
        #: By logical value. A value that has no entry is stored as itself.
        self._stored: dict[Value, Stored] = {}
        #: The transposes that have been written, by their input and their order of axes.
        self._transposed: dict[tuple[Value, Perm], Value] = {}
        #: The dynamic sizes that have been read, by name.
        self._sizes: dict[str, Value] = {}
        if outer is not None:
            # A subgraph may use what the graph around it has computed, but not the reverse, so the caches are copied.
            self._stored = outer._stored
            self._transposed = dict(outer._transposed)
            self._sizes = dict(outer._sizes)
        self._node_cache = NodeCache()
        #: Inserts nodes in front of the current node.
        self.op: LoweringBuilder

    def arrange(self, graph: ir.Graph, images_last: bool = False) -> None:
        """Rewrites the graph in place. With `images_last`, its inputs and outputs of four axes become NHWC."""
        nhwc_inputs = {}
        for old in graph.inputs:
            if images_last and len(dims(old)) == 4:
                nhwc_inputs[old] = Value(name=old.name, type=old.type)
                self.store(old, nhwc_inputs[old], channels_last(4))
        for node in list(graph):
            self.op = LoweringBuilder(node, self.target, self._node_cache)
            try:
                self._visit(node)
            except NoEquivalent as reason:
                raise no_equivalent_error(node, self.target, str(reason)) from None
        self._replace_outputs(graph, images_last)
        for index, old in enumerate(list(graph.inputs)):
            graph.inputs[index] = nhwc_inputs.get(old, old)

    def _visit(self, node: ir.Node) -> None:
        attrs = operators.attribute_values(node)
        inputs = operators.given_inputs(node)
        subgraphs = [value for value in attrs.values() if isinstance(value, ir.Graph)]
        if subgraphs:
            for index, x in enumerate(inputs):
                node.replace_input_with(index, self.materialize_optional(x))
            for subgraph in subgraphs:
                Layout(self.target, self._rules, outer=self).arrange(subgraph)
        elif node.op_type in self._rules:
            self._rules[node.op_type](self, *inputs, **attrs)
        else:
            self.emit(None, *map(self.materialize_optional, inputs), **attrs)

    def _replace_outputs(self, graph: ir.Graph, images_last: bool) -> None:
        end = ir.Node("", "Identity", [None])  # the builder needs a node to insert in front of
        graph.append(end)
        self.op = LoweringBuilder(end, self.target, self._node_cache)
        for index, old in enumerate(list(graph.outputs)):
            perm = channels_last(4) if images_last and len(dims(old)) == 4 else None
            new = self.op.copy(self.materialize(old, perm))
            graph.outputs[index] = new
            new.name = old.name
        graph.remove(end)

    @property
    def result(self) -> Value:
        """The first logical output of the current node."""
        return self.op.anchor.outputs[0]

    def stored(self, x: Value) -> Stored:
        """Returns how a logical value is stored. It writes no node."""
        if x in self._stored:
            return self._stored[x]
        return Stored(x, identity_perm(self.op.rank(x)))

    def store(self, x: Value, tensor: Value, perm: Perm | None) -> None:
        """Records that `tensor` is the logical value `x` transposed by `perm`. None means the logical order."""
        if perm is None:
            perm = identity_perm(len(dims(x)))
        self._stored[x] = Stored(tensor, perm)
        is_new = constant_value(tensor) is None and not tensor.uses()
        if is_new and x.shape is not None:
            tensor.shape = ir.Shape([x.shape[axis] for axis in perm])

    def emit(self, perm: Perm | None, /, *inputs: Any, **attrs: Any) -> None:
        """Writes the current node anew with these inputs and attributes, and stores its results with `perm`."""
        old = self.op.anchor
        operands = self.op.operands(old.op_type, inputs, self.target.opset)
        new = self.op.like_anchor(old.op_type, operands, attrs, len(old.outputs))
        old.prepend(new)
        for x, tensor in zip(old.outputs, new.outputs):
            tensor.type = x.type
            self.store(x, tensor, perm)

    def size(self, x: Value, axis: int) -> Value:
        """Returns the size of a logical axis as a vector of one element.

        A named size is read once, from the first tensor that is asked for it.
        """
        tensor, perm = self.stored(x)
        size = named_sizes(x)[axis]
        if isinstance(size, int):
            return self.op.shape(size)
        if size is None:
            return self.op.size(tensor, perm.index(axis))
        if size not in self._sizes:
            self._sizes[size] = self.op.size(tensor, perm.index(axis))
        return self._sizes[size]

    def materialize(self, x: Value, perm: Perm | None = None) -> Value:
        """Returns a tensor that is the logical value `x` transposed by `perm`, by default in its logical order.

        This is where data moves, if `x` is stored with another permutation.
        """
        if perm is None and x.shape is None:
            return self._stored[x].tensor if x in self._stored else x
        tensor = self.stored(x).tensor
        order = self._transpose_order(x, perm)
        if order == identity_perm(len(order)):
            return tensor
        if (tensor, order) not in self._transposed:
            self._transposed[tensor, order] = self._transpose(tensor, order)
        return self._transposed[tensor, order]

    def materialize_optional(self, x: Value | None) -> Value | None:
        """Returns an optional input in its logical order, or None if it is left out."""
        return None if x is None else self.materialize(x)

    def vector_entries(self, vector: Value) -> list[Any]:
        """Returns each entry of an integer vector as an int, or as an int64 vector of one element."""
        found = elements(self.op, self.op.cast(self.materialize(vector), ir.DataType.INT64))
        if found is None:
            self.op.refuse("the length of an input is not known")
        return found

    def cost(self, x: Value, perm: Perm) -> int:
        """Estimates how many elements `materialize` would move at run time."""
        tensor = self.stored(x).tensor
        order = self._transpose_order(x, perm)
        is_free = (
            constant_value(tensor) is not None
            or (tensor, order) in self._transposed
            or _moves_only_unit_axes(tensor, order)
        )
        return 0 if is_free else estimated_elements(dims(x))

    def reshape(self, tensor: Value, sizes: Sequence[int | Value]) -> Value:
        """Reshapes a stored tensor. The shape is a constant if -1 can stand for its only dynamic size."""
        sizes = [_as_int_if_constant(size) for size in sizes]
        # A zero counts too, since -1 cannot be resolved beside one.
        open_axes = [axis for axis, size in enumerate(sizes) if isinstance(size, Value) or size < 1]
        if len(open_axes) == 1 and sizes[open_axes[0]] != 0:
            sizes[open_axes[0]] = -1
        producer = tensor.producer()
        if producer is not None and producer.op_type == "Reshape":
            tensor = producer.inputs[0] or tensor
        return self.op.Reshape(tensor, self.op.shape(*sizes), allowzero=1)

    def _transpose_order(self, x: Value, wanted: Perm | None) -> Perm:
        """Returns the order of axes for a Transpose from the stored permutation of `x` to the wanted one."""
        current = self.stored(x).perm
        if wanted is None:
            wanted = identity_perm(len(current))
        return tuple(current.index(axis) for axis in wanted)

    def _transpose(self, tensor: Value, order: Perm) -> Value:
        if constant_value(tensor) is None and _moves_only_unit_axes(tensor, order):
            transposed = self.reshape(tensor, [self.op.size(tensor, axis) for axis in order])
        else:
            transposed = self.op.Transpose(tensor, perm=order)
        transposed.shape = ir.Shape([dims(tensor)[axis] for axis in order])
        return transposed


def _moves_only_unit_axes(tensor: Value, order: Perm) -> bool:
    """Whether only axes of size 1 change places, so that a Reshape can do the work of the Transpose."""
    other_axes = [axis for axis in order if dims(tensor)[axis] != 1]
    return other_axes == sorted(other_axes)


def _as_int_if_constant(size: int | Value) -> int | Value:
    array = constant_value(size) if isinstance(size, Value) else None
    return size if array is None else array.item()
