"""Rewrites chosen layers of a target's final graph to compute on narrower numbers."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from torchferry.core.interface import Interface
from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value

T = ir.DataType
#: The least and the greatest value of each tensor, by its name, over the calibration inputs.
Ranges = Mapping[str, tuple[float, float]]


def name_of(node: ir.Node) -> str:
    return str(node.outputs[0].name)


def new_node(anchor: ir.Node, op_type: str, inputs: list[Any], dtype: T, **attrs: Any) -> ir.Node:
    node = Builder(anchor).like_anchor(op_type, inputs, attrs)
    node.outputs[0].type, node.outputs[0].shape = ir.TensorType(dtype), inputs[0].shape
    return node


def put_before(anchor: ir.Node, op_type: str, inputs: list[Any], dtype: T, **attrs: Any) -> Value:
    anchor.prepend(node := new_node(anchor, op_type, inputs, dtype, **attrs))
    return node.outputs[0]


class Quantizer(abc.ABC):
    """Each narrow result is also converted back for its other readers. Most of those conversions end up unused."""

    def __init__(self, model: ir.Model, ranges: Ranges) -> None:
        self.model, self.ranges = model, ranges
        #: The narrow twin of each float value that has one.
        self.narrow: dict[Value, Value] = {}

    @abc.abstractmethod
    def can_narrow(self, node: Any) -> bool: ...

    @abc.abstractmethod
    def rewrite(self, node: Any, is_chosen: bool) -> None: ...

    def layers(self) -> list[ir.Node]:
        return [node for node in self.model.graph if self.can_narrow(node)]

    def applied(self, chosen: Collection[str]) -> ir.Model:
        for node, name in [(node, name_of(node)) for node in self.model.graph]:
            if node.graph is not None:
                self.rewrite(node, name in chosen)
        editing.clean_up(self.model)
        return self.model

    def range_of(self, value: Value) -> tuple[float, float] | None:
        """TFLite's last tensors bear the names of the outputs."""
        copies = [use.node.outputs[0] for use in value.uses() if use.node.op_type == "Identity"]
        return next((self.ranges[str(x.name)] for x in (value, *copies) if x.name in self.ranges), None)

    def restore(self, old: Value, *chain: ir.Node) -> None:
        """`chain` follows the node that makes `old`, and ends in a float that takes its place and its name."""
        new, readers, graph = (
            chain[-1].outputs[0],
            [use for use in old.uses() if use.node not in chain],
            self.model.graph,
        )
        graph.insert_after(old.producer(), chain)  # type: ignore[arg-type]
        for node, index in readers:
            node.replace_input_with(index, new)
        for index in [index for index, output in enumerate(graph.outputs) if output is old]:
            graph.outputs[index] = new
        new.name, old.name = old.name, f"{old.name}_narrow"


@dataclass(frozen=True)
class Quantization:
    """How one backend writes one precision. `Backend.quantization` returns it."""

    quantizer: type[Quantizer]
    #: Returns a copy of a lowered graph in the very operators that the file has, which the quantizer then rewrites.
    final_graph: Callable[[ir.Model], ir.Model]
    #: Writes such a graph.
    save: Callable[[ir.Model, Path, Interface], None]
