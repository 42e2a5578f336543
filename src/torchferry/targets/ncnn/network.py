"""Records ncnn's layers as the nodes of a graph, and keeps the shape of each blob.

A *blob* is ncnn's tensor. It has one to four axes, whose sizes here are numbers or expressions on the dynamic axes.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.core.interface import Limit
from torchferry.graph import operators
from torchferry.graph.builder import constant
from torchferry.graph.origins import source_line
from torchferry.shapes import algebra as sym
from torchferry.shapes import expr
from torchferry.shapes.expr import Expr, Sym
from torchferry.targets.ncnn.layer_types import AXIS_NAMES
from torchferry.targets.ncnn.size_expressions import SizeExpressions
from torchferry.targets.translation import Rules

Shape = tuple[Sym, ...]

DOMAIN = "ncnn"
MAX_RANK = 4
#: ncnn reads 255 bytes of a name, and we may add a suffix.
_LONGEST_NAME_BYTES = 200

#: The rule for each operator. It gets the `Network`, the node's inputs as `Operand`s, and its attributes as keywords.
rules = Rules()


@dataclass(eq=False)
class Blob:
    """A tensor of the ncnn network: the value in the graph of layers, with its shape in ncnn's axes."""

    value: ir.Value
    shape: Shape
    #: The content, if it is the result of a MemoryData.
    content: np.ndarray | None = None
    #: If it is an input of integers that was turned into floats: the input itself.
    integers: Blob | None = None
    #: Its reshapes so far, by their shapes.
    views: dict[Shape, Blob] = field(default_factory=dict)


class Network:
    """The layers so far. `translation.py` owns it, and hands it to each rule. Unused layers are removed at the end."""

    #: The node that is being translated. New layers get its name.
    node: ir.Node

    def __init__(self, batch_size: Sym) -> None:
        self.batch_size = batch_size
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": operators.CANONICAL_OPSET, DOMAIN: 1}, name="main")
        #: Each warning and each note for the user, with the first place that it is about.
        self.warnings: dict[str, str] = {}
        self.notes: dict[str, str] = {}
        #: The conditions on the dynamic axes outside which some layer is wrong. They join the file's `valid_for`.
        self.limits: list[Limit] = []
        #: A blob for each dynamic size that one has.
        self.size_sources: dict[Expr, Blob] = {}

    @property
    def op_type(self) -> str:
        return self.node.op_type

    @functools.cached_property
    def single_pixel(self) -> Blob:
        return self.add_constant(np.ones((1, 1, 1)))

    def warn(self, text: str) -> None:
        self.warnings.setdefault(text, place_of(self.node))

    def remark(self, text: str) -> None:
        self.notes.setdefault(text, place_of(self.node))

    def limit_size(self, size: Expr, highest: int) -> None:
        condition = sym.le(size, highest)
        if condition is not True:
            text = f"{expr.to_text(size)} is at most {highest}"
            self.limits.append(Limit(text=text, condition=expr.to_json(condition), where=place_of(self.node)))

    def add_input(self, name: str, shape: Shape) -> Blob:
        blob = self._blob(ir.Value(name=name), shape)
        self.graph.inputs.append(blob.value)
        return blob

    def add(
        self,
        layer_type: str,
        blobs: Sequence[Blob],
        shape: Sequence[Sym],
        weights: Sequence[Any] = (),
        /,
        **parameters: Any,
    ) -> Blob:
        """Appends a layer with one result of this shape, and returns that."""
        [result] = self.add_with_results(layer_type, blobs, [shape], weights, **parameters)
        return result

    def add_with_results(
        self,
        layer_type: str,
        blobs: Sequence[Blob],
        shapes: Sequence[Sequence[Sym]],
        weights: Sequence[Any] = (),
        **parameters: Any,
    ) -> list[Blob]:
        name = legal_name(self.node.name or self.op_type)
        node = new_layer(layer_type, name, [blob.value for blob in blobs], weights, parameters, len(shapes))
        self.graph.append(node)
        return [self._blob(value, tuple(shape)) for value, shape in zip(node.outputs, shapes)]

    def add_constant(self, content: np.ndarray) -> Blob:
        blob = self.add("MemoryData", [], content.shape, [content], **named_sizes(content.shape))
        blob.content = content
        return blob

    def expressions_for(self, data: Blob) -> SizeExpressions:
        """Returns what writes the dynamic sizes of a layer whose first input is `data`."""
        return SizeExpressions(self, data)

    def respelled(self, blob: Blob, equal_sizes: dict[Sym, Sym]) -> Blob:
        """Returns the same blob, with other expressions for some of its sizes."""
        result = self._blob(blob.value, tuple(equal_sizes.get(size, size) for size in blob.shape))
        result.integers = blob.integers
        return result

    def _blob(self, value: ir.Value, shape: Shape) -> Blob:
        assert 1 <= len(shape) <= MAX_RANK
        value.type = ir.TensorType(ir.DataType.FLOAT)
        value.shape = ir.Shape([None if isinstance(size, Expr) else size for size in shape])
        blob = Blob(value, shape)
        # The latest blob with a size is its source, since a reader keeps a blob in memory.
        self.size_sources.update((size, blob) for size in shape if isinstance(size, Expr))
        return blob


def place_of(node: ir.Node) -> str:
    return source_line(node) or f"node '{node.name}'"


def new_layer(
    layer_type: str,
    name: str | None,
    blobs: Sequence[ir.Value],
    weights: Sequence[Any],
    parameters: dict[str, Any],
    result_count: int = 1,
) -> ir.Node:
    inputs = [*blobs, *map(as_weight, weights)]
    return ir.Node(DOMAIN, layer_type, inputs, operators.attributes(parameters), num_outputs=result_count, name=name)


def set_parameters(layer: ir.Node, **parameters: Any) -> None:
    for attribute in operators.attributes(parameters):
        layer.attributes[attribute.name] = attribute


def as_weight(array: Any) -> ir.Value:
    return constant(np.asarray(array, np.float32))


def blobs_of(layer: ir.Node) -> list[ir.Value]:
    return [x for x in layer.inputs if x is not None and x.const_value is None]


def weights_of(layer: ir.Node) -> list[np.ndarray]:
    return [x.const_value.numpy() for x in layer.inputs if x is not None and x.const_value is not None]


def named_sizes(shape: Sequence[int]) -> dict[str, int]:
    return dict(zip(AXIS_NAMES[len(shape)], shape))


def is_fixed(sizes: Sequence[Sym]) -> bool:
    return not any(isinstance(size, Expr) for size in sizes)


def legal_name(name: str) -> str:
    """White space ends a name in a `.param`."""
    shortened = name.encode(errors="replace")[:_LONGEST_NAME_BYTES].decode(errors="ignore")
    return re.sub(r"[\s\x00-\x1f]", "_", shortened)
