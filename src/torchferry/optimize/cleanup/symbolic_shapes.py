"""Finds a formula for every size in a graph, from the graph's inputs and nodes alone.

    x: [n, 64]    y = Reshape(x, Concat(Shape(x, end=1), [-1, 16]))    y: [n, 4, 16]

What a file declares of any other value is never read. Each value's `shape` is written over with what was found, so that
later passes can rely on it too: a number is the size at every input, and two axes with one name are always equal.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from torchferry.capture.ir import values as captured
from torchferry.capture.ir.values import Dims
from torchferry.capture.ir.values import Value as Tensor
from torchferry.graph import operators
from torchferry.graph.builder import Value, shape_of
from torchferry.optimize.cleanup import shape_rules
from torchferry.optimize.cleanup.size_contents import LONGEST_CONTENT, content_of
from torchferry.optimize.cleanup.size_symbols import SizeSymbols
from torchferry.shapes.expr import Expr, Sym

#: Capture's rules tell a constant from other tensors by the kind of its node.
_CONSTANT = captured.Node(captured.CONSTANT)
_COMPUTED = captured.Node(captured.SIZES)
_CONTENT_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)


class SymbolicShapes:
    """What is known of each value during one sweep. The sweep shows it the nodes in the graph's order."""

    def __init__(self, graph: ir.Graph) -> None:
        self.symbols = SizeSymbols()
        self._tensors: dict[Value, Tensor] = {}
        self._names: dict[Expr, str] = {}
        self._sizes_by_name: dict[str, Expr] = {}
        for value in graph.inputs:
            declared = shape_of(value)
            if declared is not None:
                fixed_sizes = [size if isinstance(size, int) and size > 0 else None for size in declared]
                self._record(value, fixed_sizes)

    def dims(self, value: Value | None) -> Dims | None:
        """None if not even the rank is known."""
        tensor = self._tensor(value)
        return None if tensor is None else tensor.dims

    def elements(self, value: Value | None) -> list[Sym] | None:
        """The elements of a small tensor of sizes or conditions, as a flat list."""
        tensor = self._tensor(value)
        if tensor is None or tensor.dtype not in _CONTENT_TYPES:
            return None
        return tensor.as_list()

    def infer(self, node: ir.Node) -> None:
        """Finds the shapes of a node's results. Those of its inputs and its subgraphs' outputs have been found."""
        inputs = operators.given_inputs(node)
        tensors = [self._tensor(x) for x in inputs]
        attrs = operators.attribute_values(node)
        has_ranks = all(x is None or tensor is not None for x, tensor in zip(inputs, tensors))
        shapes = None
        content = None
        if node.op_type == "If" and operators.is_canonical(node):
            shapes = self._common_to_branches(node)
        elif has_ranks and operators.is_canonical(node):
            content = content_of(node.op_type, tensors, attrs)
            if node.op_type in shape_rules.RULES:
                shapes = shape_rules.RULES[node.op_type](self.symbols, *tensors, **attrs)
        if shapes is None:
            shapes = self._by_onnx(node, attrs)
        for output in node.outputs:
            output.shape = None
        for output, shape in zip(node.outputs, shapes):
            if shape is not None:
                self._record(output, shape, content)

    def _tensor(self, value: Value | None) -> Tensor | None:
        if value is None:
            return None
        if value not in self._tensors and value.const_value is not None:
            weight = value.const_value
            is_small = weight.size <= LONGEST_CONTENT and not weight.dtype.is_string()
            content = weight.numpy() if is_small else None
            self._tensors[value] = Tensor(_CONSTANT, weight.dtype, tuple(weight.shape.numpy()), content)
        return self._tensors.get(value)

    def _record(self, value: Value, shape: Sequence[Sym], content: np.ndarray | None = None) -> None:
        if not isinstance(value.type, ir.TensorType):
            return
        dims = tuple(map(self.symbols.as_size, shape))
        value.shape = ir.Shape([self._name(size) for size in dims])
        content = self._completed(content, value.dtype, dims)
        self._tensors[value] = Tensor(_COMPUTED, value.type.dtype, dims, content)

    def _completed(self, content: np.ndarray | None, dtype: ir.DataType | None, dims: Dims) -> np.ndarray | None:
        """Gives each unknown element of a small tensor of integers a symbol."""
        is_small = not any(isinstance(size, Expr) for size in dims) and math.prod(dims) <= LONGEST_CONTENT
        if not is_small or dtype not in _CONTENT_TYPES:
            return None
        elements = [None] * math.prod(dims) if content is None else content.reshape(-1).tolist()
        if dtype == ir.DataType.BOOL and (content is None or None in elements):
            return None
        completed = [self.symbols.unknown_integer() if element is None else element for element in elements]
        return np.array(completed, object).reshape(dims)

    def _name(self, size: Sym) -> int | str:
        if not isinstance(size, Expr):
            return size
        name = self._names.setdefault(size, f"inferred_{len(self._names)}")
        self._sizes_by_name[name] = size
        return name

    def _common_to_branches(self, node: ir.Node) -> list[Any]:
        branches = [node.attributes[name].as_graph() for name in ("then_branch", "else_branch")]
        shapes: list[Any] = []
        for results in zip(*(branch.outputs for branch in branches)):
            first, second = map(self.dims, results)
            if first is None or second is None or len(first) != len(second):
                shapes.append(None)
            else:
                shapes.append([one if one == other else None for one, other in zip(first, second)])
        return shapes

    def _by_onnx(self, node: ir.Node, attrs: dict[str, Any]) -> list[Any]:
        """ONNX's inference passes on the sizes that it is given by name, and computes with numbers only."""
        has_subgraph = any(isinstance(value, ir.Graph | ir.TypeAndShape) for value in attrs.values())
        if node.domain or not onnx.defs.has(node.op_type) or has_subgraph:
            return []
        if any(x is not None and not isinstance(x.type, ir.TensorType) for x in node.inputs):
            return []
        opset = node.meta.get(operators.SOURCE_OPSET) or operators.defining_opset(node.op_type, attrs)
        operands = [None if x is None else self._operand(x) for x in node.inputs]
        shapes: list[Any] = []
        with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            for _, shape in operators.infer(node.op_type, operands, attrs, len(node.outputs), opset):
                shapes.append(None if shape is None else [self._size_named(size) for size in shape])
        return shapes

    def _operand(self, value: Value) -> operators.Operand:
        tensor = self._tensor(value)
        if tensor is None:
            return value.dtype, None, None
        return tensor.dtype, [self._name(size) for size in tensor.dims], tensor.const_value

    def _size_named(self, size: int | str | None) -> Sym:
        return self._sizes_by_name.get(size) if isinstance(size, str) else size
