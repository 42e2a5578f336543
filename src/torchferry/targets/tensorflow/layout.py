"""The one pass that decides layout. Each value is held with a permutation, and moved only when a node needs that.

Axis i of the tensor that is held is axis perm[i] of the value that it stands for. The rules are in `following.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import onnx_ir as ir

from torchferry.graph import operators
from torchferry.graph.builder import Made, Value, constant_value, shape_of
from torchferry.lower import OpsetTarget
from torchferry.lower.legaliser import refusal
from torchferry.lower.rules import LoweringBuilder, NoEquivalent

Perm = tuple[int, ...]
Rules = dict[str, Callable[..., None]]

_DYNAMIC = 48  # what a dynamic size is taken to be, in weighing one tensor against another


def channels_last(rank: int) -> Perm:
    return (0, *range(2, rank), 1)


def dims(x: Value) -> list[Any]:
    return list(x.shape or [])


def names(x: Value) -> list[Any]:
    """Its sizes as numbers and names. None is a size that may differ from every other."""
    return [None if size == "?" else size for size in shape_of(x) or []]


def weight(sizes: Iterable[Any]) -> int:
    return math.prod(size if isinstance(size, int) else _DYNAMIC for size in sizes)


class Layout:
    """For one graph. New nodes go in front of each old one, and the old ones end up unused."""

    def __init__(self, target: OpsetTarget, rules: Rules, outer: Layout | None = None) -> None:
        self.target, self.rules = target, rules
        self._held: dict[Value, tuple[Value, Perm]] = outer._held if outer else {}
        self._moved: dict[tuple[Value, Perm], Value] = dict(outer._moved) if outer else {}
        self._sizes: dict[str | None, Value] = dict(outer._sizes) if outer else {}
        self._made = Made()
        self.op: LoweringBuilder

    def arrange(self, graph: ir.Graph, images_last: bool = False) -> None:
        """With `images_last`, the inputs and outputs of four axes become NHWC."""

        def wanted(port: Value) -> Perm | None:
            return channels_last(4) if images_last and len(dims(port)) == 4 else None

        fed = {old: Value(name=old.name, type=old.type) for old in graph.inputs if wanted(old)}
        for old, new in fed.items():
            self.hold(old, new, channels_last(4))
        for node in list(graph):
            self.op = LoweringBuilder(node, self.target, self._made)
            try:
                self._follow(node)
            except NoEquivalent as reason:
                raise refusal(node, self.target, str(reason)) from None
        graph.append(end := ir.Node("", "Identity", [None]))
        self.op = LoweringBuilder(end, self.target, self._made)
        for index, old in enumerate(list(graph.outputs)):
            graph.outputs[index] = new = self.op.copy(self.need(old, wanted(old)))
            new.name = old.name
        graph.remove(end)
        for index, old in enumerate(list(graph.inputs)):
            graph.inputs[index] = fed.get(old, old)

    def _follow(self, node: ir.Node) -> None:
        attrs, inputs = operators.attribute_values(node), operators.given_inputs(node)
        if graphs := [value for value in attrs.values() if isinstance(value, ir.Graph)]:
            for index, x in enumerate(inputs):
                node.replace_input_with(index, x and self.need(x))
            for graph in graphs:
                Layout(self.target, self.rules, self).arrange(graph)
        elif node.op_type in self.rules:
            self.rules[node.op_type](self, *inputs, **attrs)
        else:
            self.put(None, *(x and self.need(x) for x in inputs), **attrs)

    @property
    def result(self) -> Value:
        return self.op.anchor.outputs[0]

    def held(self, x: Value) -> tuple[Value, Perm]:
        return self._held.get(x) or (x, tuple(range(self.op.rank(x))))

    def hold(self, x: Value, tensor: Value, perm: Perm | None) -> None:
        perm = tuple(range(len(dims(x)))) if perm is None else perm
        self._held[x] = tensor, perm
        if x.shape is not None and constant_value(tensor) is None and not tensor.uses():
            tensor.shape = ir.Shape([x.shape[axis] for axis in perm])

    def put(self, perm: Perm | None, /, *inputs: Any, **attrs: Any) -> None:
        """Writes the present node on these inputs. Its results have this permutation."""
        old = self.op.anchor
        operands = self.op.operands(old.op_type, inputs, self.target.opset)
        old.prepend(node := self.op.like_anchor(old.op_type, operands, attrs, len(old.outputs)))
        for x, tensor in zip(old.outputs, node.outputs):
            tensor.type = x.type
            self.hold(x, tensor, perm)

    def size(self, x: Value, axis: int) -> Value:
        """A named size is read once, from the first tensor that is asked for it."""
        (tensor, perm), size = self.held(x), names(x)[axis]
        if isinstance(size, int):
            return self.op.shape(size)
        if size is None or size not in self._sizes:
            self._sizes[size] = self.op.size(tensor, perm.index(axis))
        return self._sizes[size]

    def need(self, x: Value, perm: Perm | None = None) -> Value:
        """The value with this permutation; by default with none."""
        if perm is None and x.shape is None:
            return self._held.get(x, (x,))[0]
        tensor, order = self._order(x, perm)
        if order == tuple(sorted(order)):
            return tensor
        if (tensor, order) not in self._moved:
            if constant_value(tensor) is None and self._stays(tensor, order):
                moved = self.reshaped(tensor, [self.op.size(tensor, axis) for axis in order])
            else:
                moved = self.op.Transpose(tensor, perm=order)
            moved.shape = ir.Shape([dims(tensor)[axis] for axis in order])
            self._moved[tensor, order] = moved
        return self._moved[tensor, order]

    def cost(self, x: Value, perm: Perm) -> int:
        """How many elements `need` would have to move."""
        tensor, order = self._order(x, perm)
        is_free = constant_value(tensor) is not None or (tensor, order) in self._moved or self._stays(tensor, order)
        return 0 if is_free else weight(dims(x))

    def reshaped(self, tensor: Value, sizes: Sequence[Any]) -> Value:
        """The shape is a constant wherever -1 can stand for the rest."""
        sizes = [
            size if (fixed := constant_value(size) if isinstance(size, Value) else None) is None else fixed.item()
            for size in sizes
        ]
        open_ = [size for size in sizes if isinstance(size, Value) or size < 1]
        if len(open_) == 1 and open_ != [0]:
            sizes = [-1 if size is open_[0] else size for size in sizes]
        source = tensor.producer()
        tensor = source.inputs[0] or tensor if source is not None and source.op_type == "Reshape" else tensor
        return self.op.Reshape(tensor, self.op.shape(*sizes), allowzero=1)

    def _order(self, x: Value, perm: Perm | None) -> tuple[Value, Perm]:
        tensor, have = self.held(x)
        return tensor, tuple(map(have.index, range(len(have)) if perm is None else perm))

    @staticmethod
    def _stays(tensor: Value, order: Perm) -> bool:
        """Whether only axes of size 1 change places."""
        long = [axis for axis in order if dims(tensor)[axis] != 1]
        return long == sorted(long)
