"""Keeps the tokens of a transformer as the rows of one matrix, so that each linear layer is a Gemm.

    Gelu(Add(MatMul(x, W), b))    becomes    Reshape(Gelu(Gemm(Reshape(x, [-1, width]), W, b)), [batch, length, -1])

A Gemm adds its bias without a pass of its own. ONNX Runtime makes this change itself, but only where all sizes are
fixed. Otherwise it joins the Add and the Gelu into BiasGelu, which takes twice as long as Gelu. On three axes it may
also join an Add and a norm into SkipLayerNormalization, which takes several times as long as the two.

The nodes that treat each row by itself stay on the matrix, so the residual stream is reshaped once, and not in each
layer. Only a node that mixes rows, such as attention, gets the old shape back. A Reshape moves no data.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from torchferry.graph import editing, tied_weights
from torchferry.graph.builder import Builder, NodeCache, Value, shape_of
from torchferry.graph.operators import OWN_DOMAIN
from torchferry.optimize.convolutions import is_fixed
from torchferry.optimize.linear_layers import Linear, as_linear, is_standard
from torchferry.optimize.patterns import ELEMENTWISE, are_same_sizes, copy_with

#: With fewer linear layers than this, the Reshapes and the sizes for them are more nodes than are saved.
_FEWEST_LAYERS = 3


class _Rows(NamedTuple):
    """A matrix that holds the elements of a tensor, with the sizes of all but that tensor's last axis."""

    matrix: Any
    sizes: Sequence[Any]


def compute_on_matrices(model: ir.Model) -> None:
    layers_by_graph = {graph: _biased_layers(graph) for graph in (model.graph, *model.graph.subgraphs())}
    layers_by_graph = {graph: layers for graph, layers in layers_by_graph.items() if len(layers) >= _FEWEST_LAYERS}
    if not layers_by_graph:
        return
    # A writer has ways to read such a weight in place, which need the MatMul.
    transposed = {product for product, _ in tied_weights.transposed_operands(model.graph, "MatMul", 1)}
    for graph, layers in layers_by_graph.items():
        _Flattener(graph).run([layer for layer in layers if layer.product not in transposed])


def _biased_layers(graph: ir.Graph) -> list[Linear]:
    layers = [layer for layer in map(as_linear, graph) if layer and layer.bias is not None]
    return [layer for layer in layers if _has_named_rows(layer.x) and _has_named_rows(layer.result)]


def _has_named_rows(x: Value) -> bool:
    """Whether there are several axes of rows, each with a number or a name as its size, and a fixed width."""
    shape = shape_of(x) or []
    return len(shape) > 2 and None not in shape and 0 not in shape and isinstance(shape[-1], int)


def _is_one_row(value: Any) -> bool:
    return is_fixed(value) and len(value.const_value.shape) <= 1


def _has_rows_of(value: Any, x: Any) -> bool:
    return not is_fixed(value) and _has_named_rows(value) and are_same_sizes(value.shape[:-1], x.shape[:-1])


class _Flattener:
    """Rewrites one graph, but not its subgraphs. The old nodes stay until the end, beside the new ones."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._cache: NodeCache = {}
        #: The values that are now computed as matrices, and the other values that were reshaped for those to read.
        self._computed: dict[Any, _Rows] = {}
        self._reshaped: dict[Any, _Rows] = {}
        #: The first tensor and axis from which the size of each name can be read.
        self._sources: dict[Any, tuple[Value, int]] = {}
        self._shapes: dict[tuple[Any, ...], Value] = {}

    def run(self, layers: list[Linear]) -> None:
        by_product = {layer.product: layer for layer in layers}
        additions = {layer.addition for layer in layers}
        for x in self._graph.inputs:
            self._note_sizes(x)
        old_nodes = []
        for node in list(self._graph):
            if node in by_product:
                self._write_gemm(by_product[node])
            elif self._only_names_rows(node):
                self._write_matrix(node)
            elif self._treats_rows_alike(node):
                self._write_on_rows(node)
            elif node not in additions:
                self._keep(node)
                continue
            old_nodes.append(node)
        # Going backwards, a value has lost its old readers by the time that its turn comes.
        for node in reversed(old_nodes):
            editing.replace(node, [self._restored(value) for value in node.outputs])

    def _write_gemm(self, layer: Linear) -> None:
        matrix, sizes = self._rows(layer.product, layer.product.inputs[0])
        gemm = Builder(layer.product).like_anchor("Gemm", [matrix, layer.weight, layer.bias])
        layer.product.prepend(gemm)
        [result] = gemm.outputs
        result.type = matrix.type
        result.shape = ir.Shape([matrix.shape[0], layer.width])
        self._note_computed(layer.product, layer.result, _Rows(result, sizes))

    def _only_names_rows(self, node: Any) -> bool:
        """Whether the node reshapes the model's own matrix into rows of sizes that can be read elsewhere."""
        if not is_standard(node, "Reshape") or not _has_named_rows(node.outputs[0]):
            return False
        *sizes, width = shape_of(node.outputs[0]) or ()
        are_known = all(isinstance(size, int) or size in self._sources for size in sizes)
        return are_known and (shape_of(node.inputs[0]) or [])[1:] == [width]

    def _write_matrix(self, reshape: Any) -> None:
        [y] = reshape.outputs
        self._note_computed(reshape, y, _Rows(reshape.inputs[0], (shape_of(y) or [])[:-1]))

    def _treats_rows_alike(self, node: Any) -> bool:
        """Whether the node reads a value that is a matrix by now, and can work on that."""
        x = next((value for value in node.inputs if value in self._computed), None)
        if x is None or node.domain not in ("", OWN_DOMAIN) or not all(map(_has_named_rows, node.outputs)):
            return False
        inputs = [value for value in node.inputs if value is not None]
        if node.op_type in ELEMENTWISE:
            return all(_is_one_row(value) or _has_rows_of(value, x) for value in inputs)
        if node.op_type == "MatMul":
            return as_linear(node) is not None
        if node.op_type not in ("LayerNormalization", "RMSNorm", "Split"):
            return False
        return node.attributes.get_int("axis") in (-1, len(x.shape) - 1) and all(map(_is_one_row, inputs[1:]))

    def _write_on_rows(self, node: Any) -> None:
        matrix, sizes = next(self._computed[value] for value in node.inputs if value in self._computed)
        inputs = [x if x is None or is_fixed(x) else self._rows(node, x).matrix for x in node.inputs]
        shapes = [ir.Shape([matrix.shape[0], value.shape[-1]]) for value in node.outputs]
        axis = {"axis": -1} if "axis" in node.attributes else {}
        for value, result in zip(node.outputs, copy_with(node, inputs, shapes, **axis)):
            self._note_computed(node, value, _Rows(result, sizes))

    def _note_computed(self, node: ir.Node, value: Any, rows: _Rows) -> None:
        """The shape that would restore the value is written now, in front of all that may share it."""
        self._computed[value] = rows
        self._shape(node, [*rows.sizes, value.shape[-1]])

    def _rows(self, reader: ir.Node, x: Any) -> _Rows:
        """`x` as a matrix. If it was itself reshaped from something, that is used."""
        known = self._computed.get(x) or self._reshaped.get(x)
        if known:
            return known
        self._note_sizes(x)
        *sizes, width = shape_of(x) or ()
        source = x
        while is_standard(source.producer(), "Reshape") and source not in self._computed:
            source = source.producer().inputs[0]
        if source in self._computed:
            source = self._computed[source].matrix
        if (shape_of(source) or [])[1:] != [width]:
            source = Builder(reader).Reshape(source, [-1, width])
            source.shape = ir.Shape([math.prod(x.shape[:-1]) if x.shape.is_static() else None, width])
        self._reshaped[x] = _Rows(source, sizes)
        return self._reshaped[x]

    def _keep(self, node: Any) -> None:
        """A Reshape can read the matrix itself, if the sizes that it would copy are spelled out."""
        results = node.outputs
        if is_standard(node, "Reshape") and node.inputs[0] in self._computed:
            matrix = self._computed[node.inputs[0]].matrix
            if (shape_of(results[0]) or [])[1:] == [matrix.shape[1]] and not results[0].is_graph_output():
                node.outputs[0].replace_all_uses_with(matrix)
                self._graph.remove(node, safe=True)
                return
            sizes = self._spelled_out(node)
            if sizes is not None:
                results = [_reshape_for(node.outputs[0], matrix, self._shape(node, sizes))]
                editing.replace(node, results)
        for value in results:
            self._note_sizes(value)

    def _spelled_out(self, reshape: Any) -> list[Any] | None:
        """None also where a -1 stands beside a dynamic size, as that might be 0."""
        x, shape = reshape.inputs
        if not is_fixed(shape) or reshape.attributes.get_int("allowzero"):
            return None
        old_sizes = [*self._computed[x].sizes, x.shape[-1]]
        sizes = [size or old_sizes[axis] for axis, size in enumerate(shape.const_value.numpy().tolist())]
        if -1 in sizes and not all(isinstance(size, int) for size in sizes):
            return None
        return sizes

    def _restored(self, value: Any) -> Value | None:
        """The value in its old shape, if anything still reads it."""
        if not value.uses() and not value.is_graph_output():
            return None
        matrix, sizes = self._computed[value]
        return _reshape_for(value, matrix, self._shapes[(*sizes, value.shape[-1])])

    def _shape(self, anchor: ir.Node, sizes: list[Any]) -> Value:
        """The vector for sizes that are numbers or names. All later nodes share it."""
        key = tuple(sizes)
        if key in self._shapes:
            return self._shapes[key]
        op = Builder(anchor, self._cache)
        if sum(isinstance(size, str) for size in sizes) == 1:
            self._shapes[key] = op.shape(*(-1 if isinstance(size, str) else size for size in sizes))
        else:
            self._shapes[key] = op.shape(*(self._size(op, size) for size in sizes))
        return self._shapes[key]

    def _size(self, op: Builder, size: int | str) -> Any:
        if isinstance(size, int):
            return size
        x, axis = self._sources[size]
        return op.Shape(x, start=axis, end=axis + 1)

    def _note_sizes(self, x: Value) -> None:
        for axis, size in enumerate(shape_of(x) or ()):
            if isinstance(size, str):
                self._sources.setdefault(size, (x, axis))


def _reshape_for(old: Any, matrix: Value, shape: Value) -> Value:
    """Writes the Reshape that takes the place of a value. A size of 0 in a computed shape is an empty axis."""
    attrs = {} if is_fixed(shape) else {"allowzero": 1}
    reshape = Builder(old.producer()).like_anchor("Reshape", [matrix, shape], attrs)
    old.producer().prepend(reshape)
    return reshape.outputs[0]
