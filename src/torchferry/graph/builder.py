"""Writes nodes as function calls: `op.Mul(x, op.Sigmoid(x))`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from torchferry.graph import folding, operators

Value = ir.Value
Made = dict[Hashable, Sequence[Value]]
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


def constant_value(value: Value | None) -> np.ndarray | None:
    """The content of a constant."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def constant(array: np.ndarray) -> Value:
    """`tidy` makes it an initializer if a node uses it."""
    tensor = ir.tensor(array)
    return Value(type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape), const_value=tensor)


def shape_of(value: Value) -> operators.Shape | None:
    return None if value.shape is None else [dim if isinstance(dim, int) else dim.value for dim in value.shape]


#: How the name of a size begins that the data decides and that may be zero, such as the number of detections.
SELECTED = "selected_"


def may_be_empty(dim: int | ir.SymbolicDim) -> bool:
    return isinstance(dim, ir.SymbolicDim) and str(dim.value).startswith(SELECTED)


class Builder:
    """Inserts canonical nodes in front of an existing one, whose origin they inherit.

    Python numbers become constants of the right type, constants are folded, and results get a type and shape.
    """

    def __init__(self, anchor: ir.Node, made: Made | None = None) -> None:
        """Builders whose anchors follow the graph's order may share `made`, and so never write a node twice."""
        self.anchor, self._made = anchor, {} if made is None else made

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.call, op_type)

    def call(self, op_type: str, *inputs: Any, outputs: int = 1, **attrs: Any) -> Any:
        values = self.operands(op_type, inputs, operators.CANONICAL_OPSET)
        attrs = {name: value for name, value in attrs.items() if value is not None}
        if (folded := _folded(op_type, values, attrs)) is not None:
            return constant(folded)
        results = self.emit(op_type, values, attrs, outputs)
        return results[0] if outputs == 1 else results

    def emit(self, op_type: str, inputs: Sequence[Value | None], attrs: dict[str, Any], count: int) -> Sequence[Value]:
        return self.insert(op_type, inputs, attrs, count, operators.CANONICAL_OPSET)

    def operands(self, op_type: str, inputs: Sequence[Any], opset: int) -> list[Value | None]:
        dtypes = [item.dtype if isinstance(item, Value) else None for item in inputs]
        values = [
            item
            if item is None or isinstance(item, Value)
            else constant(operators.literal(item, operators.literal_type(op_type, index, dtypes, opset)))
            for index, item in enumerate(inputs)
        ]
        while values and values[-1] is None:
            values.pop()
        return values

    def insert(
        self, op_type: str, inputs: Sequence[Value | None], attrs: dict[str, Any], count: int, opset: int
    ) -> Sequence[Value]:
        """Adds the node as it stands, in the signature that it has at this opset."""
        operands = [
            x if x is None or (array := _small(x)) is None else (x.dtype, array.shape, array.tobytes()) for x in inputs
        ]
        key = (self.anchor.graph, op_type, *operands, operators.hashable_attributes(attrs), count)
        if key in self._made and not op_type.startswith(_RANDOM):
            return self._made[key]
        self.anchor.prepend(node := self.like_anchor(op_type, inputs, attrs, count))
        described = [None if value is None else (value.dtype, shape_of(value), _small(value)) for value in inputs]
        with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            for output, (dtype, shape) in zip(node.outputs, operators.infer(op_type, described, attrs, count, opset)):
                output.type = None if dtype is None else ir.TensorType(dtype)
                output.shape = None if shape is None else ir.Shape(shape)
        if op_type in ("Reshape", "Expand", "ConstantOfShape") and inputs[-1] and constant_value(inputs[-1]) is None:
            _shape_from_sizes(node.outputs[0], op_type, inputs)
        self._made[key] = node.outputs
        return node.outputs

    def like_anchor(
        self, op_type: str, inputs: Sequence[Value | None], attrs: dict[str, Any] | None = None, count: int = 1
    ) -> ir.Node:
        """A node with the anchor's name and origin, in no graph yet."""
        node = ir.Node("", op_type, inputs, operators.attributes(attrs or {}), num_outputs=count, name=self.anchor.name)
        node.doc_string, node.meta["origin"] = self.anchor.doc_string, self.anchor.meta.get("origin")
        return node

    def copy(self, x: Value) -> Value:
        """A value of its own, as each output of a graph must be."""
        self.anchor.prepend(node := self.like_anchor("Identity", [x]))
        node.outputs[0].type, node.outputs[0].shape = x.type, x.shape
        return node.outputs[0]

    def cast(self, x: Value, dtype: ir.DataType | None) -> Value:
        return x if x.dtype == dtype else self.Cast(x, to=dtype)

    def size(self, x: Value, axis: int) -> Value:
        """One size as a vector of one element: a constant where it is fixed."""
        if x.shape is not None and isinstance(fixed := x.shape[axis], int):
            return constant(np.array([fixed], np.int64))
        return self.Gather(self.Shape(x), [axis if x.shape is None else axis % len(x.shape)])

    def shape(self, *sizes: int | Value) -> Value:
        """Numbers and vectors as one vector."""
        if len(sizes) == 1 and isinstance(sizes[0], Value):
            return sizes[0]
        if not sizes:
            return constant(np.zeros(0, np.int64))
        return self.Concat(*(size if isinstance(size, Value) else np.array([size], np.int64) for size in sizes), axis=0)


def entries(vector: Value) -> list[Any] | None:
    """The numbers of a vector where they are known, a value of one element where there is one, and else None."""
    if (array := constant_value(vector)) is not None:
        return list(array.reshape(-1).tolist())
    producer = vector.producer()
    if producer is not None and producer.op_type == "Concat":
        parts = [entries(part) if part else None for part in producer.inputs]
        if None not in parts:
            return [entry for part in parts for entry in part or []]
    length = vector.shape[0] if vector.shape is not None and len(vector.shape) == 1 else None
    return None if not isinstance(length, int) else [vector] if length == 1 else [None] * length


def elements(op: Builder, vector: Value) -> list[Any] | None:
    """Each element as a number, or else as a vector of one. None if not even their count is known."""
    found = entries(vector)
    return found and [op.Gather(vector, [index]) if entry is None else entry for index, entry in enumerate(found)]


def shape_source(size: Any) -> tuple[Value, int] | None:
    """The tensor and the axis, if a vector of one element was read off a shape."""
    node = size.producer() if isinstance(size, Value) else None
    index = constant_value(node.inputs[1]) if node and node.op_type == "Gather" else None
    if node and index is not None and node.inputs[0]:
        node = node.inputs[0].producer()
    if node is None or node.op_type != "Shape" or (x := node.inputs[0]) is None or x.shape is None:
        return None
    axes = range(len(x.shape))[node.attributes.get_int("start") : node.attributes.get_int("end")]
    return x, axes[0 if index is None else index.item()]


def is_size(value: Value) -> bool:
    """Whether it follows from shapes and constants alone."""
    if "is_size" not in value.meta:
        node = value.producer()
        value.meta["is_size"] = value.const_value is not None or (
            node is not None
            and value.shape is not None
            and len(value.shape) <= 1
            and node.op_type not in ("If", "Loop", "Range", "ConstantOfShape", "Expand", "Tile")
            and (node.op_type in ("Shape", "Size") or all(is_size(x) for x in node.inputs if x))
        )
    return bool(value.meta["is_size"])


def _shape_from_sizes(result: Value, op_type: str, inputs: Sequence[Any]) -> None:
    """ONNX gives up on a shape that is partly constant, and at old opsets even on its rank."""
    sizes, source = entries(inputs[-1]), inputs[0].shape if op_type == "Expand" else ()
    if sizes is None or source is None:
        return
    sizes, lowest = [1] * (len(source) - len(sizes)) + sizes, 2 if op_type == "Expand" else 1
    dims: list[Any] = [size if isinstance(size, int) and size >= lowest else None for size in sizes]
    for axis, old in enumerate(source, len(sizes) - len(source)):
        if isinstance(sizes[axis], int) and sizes[axis] == 1:
            dims[axis] = old
    if op_type != "Expand":
        for axis, found in enumerate(map(shape_source, sizes)):
            dims[axis] = found[0].shape[found[1]] if found and found[0].shape else dims[axis]
    result.shape = ir.Shape(dims)


def _folded(op_type: str, inputs: Sequence[Value | None], attrs: dict[str, Any]) -> np.ndarray | None:
    if op_type in ("Shape", "Size") and inputs[0] and (dims := shape_of(inputs[0])) is not None:
        dims = dims[attrs.get("start") : attrs.get("end")]
        if all(isinstance(size, int) for size in dims):
            return np.array(dims, np.int64) if op_type == "Shape" else np.array(np.array(dims, np.int64).prod())
    if not inputs or any(value is not None and value.const_value is None for value in inputs):
        return None
    return folding.fold(op_type, [constant_value(value) for value in inputs], attrs)


def _small(value: Value) -> np.ndarray | None:
    return constant_value(value) if value.const_value is not None and value.const_value.size <= 16 else None
