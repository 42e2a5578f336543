"""The base of the quantizers, which rewrite chosen layers of a target's final graph to compute in fp16 or int8.

Any subset of the layers may be chosen, so each layer is rewritten on its own. It reads *quantized copies* of its
inputs, and its result is converted back to float32 at once. A later layer that is chosen too skips that conversion,
and reads the quantized result itself:

    before:      x -> Conv -> Relu -> y
    Conv alone:  x -> to fp16 -> Conv -> to float32 -> Relu -> y
    both:        x -> to fp16 -> Conv -> Relu -> to float32 -> y

Conversions that nothing reads are removed at the end. The graph's inputs and outputs keep their names and dtypes.
"""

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
from torchferry.quantize.tensor_statistics import TensorStatistics

#: The range of each tensor and of its channels, by its name, over the calibration inputs.
Ranges = Mapping[str, TensorStatistics]


def layer_key(node: ir.Node) -> str:
    """Identifies a node in all copies of a graph, by the name of its first result.

    An omitted result has no name. A recurrent layer whose last state alone is used omits its first.
    """
    return next((y.name for y in node.outputs if y.name), "")


def new_node(anchor: ir.Node, op_type: str, inputs: list[Value], dtype: ir.DataType, **attrs: Any) -> ir.Node:
    """Returns a conversion of `inputs[0]` to `dtype`. It has the anchor's origin, and is in no graph yet."""
    node = Builder(anchor).like_anchor(op_type, inputs, attrs)
    node.outputs[0].type = ir.TensorType(dtype)
    node.outputs[0].shape = inputs[0].shape
    return node


def put_before(anchor: ir.Node, op_type: str, inputs: list[Value], dtype: ir.DataType, **attrs: Any) -> Value:
    """Inserts such a conversion in front of the anchor, and returns its result."""
    node = new_node(anchor, op_type, inputs, dtype, **attrs)
    anchor.prepend(node)
    return node.outputs[0]


def input_of(node: ir.Node, index: int) -> Value:
    """Returns an input that the node is known to have."""
    value = node.inputs[index]
    assert value is not None
    return value


class Quantizer(abc.ABC):
    """Rewrites one graph in place. The precision search makes a new one, on a new copy, for each choice of layers."""

    def __init__(self, model: ir.Model, ranges: Ranges) -> None:
        self.model = model
        self.ranges = dict(ranges)
        #: The quantized copy of each float value that has one.
        self.quantized_copies: dict[Value, Value] = {}

    @abc.abstractmethod
    def can_quantize(self, node: ir.Node) -> bool:
        """Whether the node is a layer that the search may choose."""

    @abc.abstractmethod
    def rewrite(self, node: ir.Node, is_chosen: bool) -> None:
        """Is called for every node in order, since one that is not chosen may follow its quantized inputs."""

    def layers(self) -> list[ir.Node]:
        """Returns the nodes that can be quantized. Those inside an If or a Loop always stay in float32."""
        return [node for node in self.model.graph if self.can_quantize(node)]

    def quantize(self, chosen: Collection[str]) -> ir.Model:
        """Quantizes the layers whose `layer_key` is in `chosen`, and returns the model."""
        # Rewriting renames results, so all keys are read first.
        keys = {node: layer_key(node) for node in self.model.graph}
        for node, key in keys.items():
            if node.graph is not None:
                self.rewrite(node, key in chosen)
        editing.clean_up(self.model)
        return self.model

    def range_of(self, value: Value) -> tuple[float, float] | None:
        """Returns the range that calibration saw.

        In TFLite, a value that reaches an output through an Identity is traced under that output's name.
        """
        copies = [use.node.outputs[0] for use in value.uses() if use.node.op_type == "Identity"]
        for candidate in (value, *copies):
            if candidate.name in self.ranges:
                statistics = self.ranges[str(candidate.name)]
                return statistics.low, statistics.high
        return None

    def convert_back(self, result: Value, *chain: ir.Node) -> None:
        """Inserts `chain` after the producer of `result`. The float32 at its end takes that value's name and uses."""
        graph = self.model.graph
        restored = chain[-1].outputs[0]
        uses = [use for use in result.uses() if use.node not in chain]
        producer = result.producer()
        assert producer is not None
        graph.insert_after(producer, chain)

        for node, index in uses:
            node.replace_input_with(index, restored)
        for index, output in enumerate(list(graph.outputs)):
            if output is result:
                graph.outputs[index] = restored
        restored.name = result.name
        assert result.dtype is not None
        result.name = f"{result.name}_{result.dtype.numpy().name}"


@dataclass(frozen=True)
class Quantization:
    """How one backend writes one precision. `Backend.quantization` returns it."""

    quantizer: type[Quantizer]
    #: Returns a copy of a lowered graph in the very operators that the file has, which the quantizer then rewrites.
    final_graph: Callable[[ir.Model], ir.Model]
    #: Writes such a graph.
    save: Callable[[ir.Model, Path, Interface], None]
