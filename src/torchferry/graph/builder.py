"""Adds nodes to an ONNX graph by function calls.

A pass that replaces a node makes a builder at that node, and writes the replacement as an expression:

    op = Builder(node)
    y = op.Mul(x, op.Sigmoid(op.Mul(x, 1.702)))
    editing.replace(node, [y])

The number 1.702 becomes a constant of x's type. A call on constants alone is folded, and a call that was made before
gives the earlier result. Every new value has its type, and as much of its shape as can be inferred.
"""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from torchferry.graph import folding, operators, spilling

Value = ir.Value
#: The outputs of the nodes written so far, by their operator, inputs and attributes.
NodeCache = dict[Hashable, Sequence[Value]]

#: Two such nodes with the same inputs still give different results.
RANDOM_PREFIXES = ("Random", "Bernoulli", "Multinomial", "Dropout")
#: The last input of each is the shape of its result.
_OPS_WITH_SHAPE_INPUT = ("Reshape", "Expand", "ConstantOfShape")
#: These can make a tensor of any length, or any value, out of sizes.
_NOT_SIZE_ARITHMETIC = ("If", "Loop", "Range", "ConstantOfShape", "Expand", "Tile")


def constant_value(value: Value | None) -> np.ndarray | None:
    """The content of a constant, or None for any other value."""
    if value is None or value.const_value is None:
        return None
    return value.const_value.numpy()


def constant(array: np.ndarray) -> Value:
    """A constant that is in no graph yet. `editing.clean_up` makes it an initializer if a node uses it."""
    array = spilling.stored(array)
    # `ir.tensor` takes ten times as long, to find out that an array is no tensor yet.
    tensor = ir.Tensor(array) if array.dtype.kind in "biuf" else ir.tensor(array)
    return Value(type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape), const_value=tensor)


def before_copies(value: Value) -> Value:
    """Looks back through any Identity nodes."""
    node = value.producer()
    if node is None or node.op_type != "Identity" or node.inputs[0] is None:
        return value
    return before_copies(node.inputs[0])


def shape_of(value: Value) -> operators.Shape | None:
    """Each size as a number, a name or None. The whole is None if the rank is unknown."""
    if value.shape is None:
        return None
    return [dim if isinstance(dim, int) else dim.value for dim in value.shape]


# The names of sizes that may be zero. A number may follow, as in `selected_3`.
SELECTED = "selected"
DETECTIONS = "detections"
COMPUTED = "computed"
_MAY_BE_EMPTY = re.compile(rf"({SELECTED}|{DETECTIONS}|{COMPUTED})(_\d+)*")

#: A key in the `meta` of a captured graph: the expression behind the name of each size that follows from the inputs'.
SIZE_FORMULAS = "size_formulas"
#: Another such key: the size of each dynamic axis in the example. Passes use it only to judge whether a rewrite pays.
EXAMPLE_SIZES = "example_sizes"
#: A key in the `meta` of a captured Gather: true if it comes from `x[i]`, where PyTorch takes negative indices.
COUNTS_FROM_END = "counts_from_end"


def may_be_empty(dim: int | ir.SymbolicDim) -> bool:
    return isinstance(dim, ir.SymbolicDim) and _MAY_BE_EMPTY.fullmatch(str(dim.value)) is not None


class Builder:
    """Inserts canonical nodes in front of an existing one, the anchor, whose name and source line they inherit."""

    def __init__(self, anchor: ir.Node, cache: NodeCache | None = None) -> None:
        """Builders whose anchors follow the graph's order may share a `cache`, and so never write a node twice."""
        self.anchor = anchor
        self._cache = {} if cache is None else cache

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.call, op_type)

    def call(self, op_type: str, *inputs: Any, outputs: int = 1, **attrs: Any) -> Any:
        """Returns the result, or a sequence if there are several `outputs`. An attribute that is None is left out."""
        values = self.operands(op_type, inputs, operators.CANONICAL_OPSET)
        attrs = {name: value for name, value in attrs.items() if value is not None}
        folded = _fold(op_type, values, attrs)
        if folded is not None:
            return constant(folded)
        results = self.emit(op_type, values, attrs, outputs)
        return results[0] if outputs == 1 else results

    def emit(self, op_type: str, inputs: Sequence[Value | None], attrs: dict[str, Any], count: int) -> Sequence[Value]:
        """Writes a canonical node with `count` outputs. A subclass may write other nodes in its place."""
        return self.insert(op_type, inputs, attrs, count, operators.CANONICAL_OPSET)

    def operands(self, op_type: str, inputs: Sequence[Any], opset: int) -> list[Value | None]:
        """Turns numbers and arrays into constants, and drops the absent inputs at the end."""
        dtypes = [item.dtype if isinstance(item, Value) else None for item in inputs]
        values = []
        for index, item in enumerate(inputs):
            if item is None or isinstance(item, Value):
                values.append(item)
            else:
                dtype = operators.literal_type(op_type, index, dtypes, opset)
                values.append(constant(operators.literal(item, dtype)))
        while values and values[-1] is None:
            values.pop()
        return values

    def insert(
        self, op_type: str, inputs: Sequence[Value | None], attrs: dict[str, Any], count: int, opset: int
    ) -> Sequence[Value]:
        """Adds the node as it stands, in the signature that it has at this opset."""
        key = (self.anchor.graph, op_type, *map(operand_key, inputs), operators.hashable_attributes(attrs), count)
        if key in self._cache and not op_type.startswith(RANDOM_PREFIXES):
            return self._cache[key]
        node = self.like_anchor(op_type, inputs, attrs, count)
        self.anchor.prepend(node)
        _infer_outputs(node, attrs, opset)
        self._cache[key] = node.outputs
        return node.outputs

    def like_anchor(
        self, op_type: str, inputs: Sequence[Value | None], attrs: dict[str, Any] | None = None, count: int = 1
    ) -> ir.Node:
        """A node with the anchor's name and source line, in no graph yet."""
        node = ir.Node("", op_type, inputs, operators.attributes(attrs or {}), num_outputs=count, name=self.anchor.name)
        node.doc_string = self.anchor.doc_string
        node.meta["origin"] = self.anchor.meta.get("origin")
        if COUNTS_FROM_END in self.anchor.meta:
            node.meta[COUNTS_FROM_END] = True
        return node

    def copy(self, x: Value) -> Value:
        """A value of its own, as each output of a graph must be."""
        node = self.like_anchor("Identity", [x])
        self.anchor.prepend(node)
        [result] = node.outputs
        result.type = x.type
        result.shape = x.shape
        return result

    def cast(self, x: Value, dtype: ir.DataType | None) -> Value:
        return x if x.dtype == dtype else self.Cast(x, to=dtype)

    def size(self, x: Value, axis: int) -> Value:
        """The size of an axis as a vector of one element. It is a constant where the size is fixed."""
        if x.shape is None:
            return self.Gather(self.Shape(x), [axis])
        if isinstance(x.shape[axis], int):
            return constant(np.array([x.shape[axis]], np.int64))
        return self.Gather(self.Shape(x), [axis % len(x.shape)])

    def shape(self, *sizes: int | Value) -> Value:
        """Joins numbers and vectors into one vector."""
        if len(sizes) == 1 and isinstance(sizes[0], Value):
            return sizes[0]
        if not sizes:
            return constant(np.zeros(0, np.int64))
        vectors = [size if isinstance(size, Value) else np.array([size], np.int64) for size in sizes]
        return self.Concat(*vectors, axis=0)


def entries(vector: Value) -> list[Any] | None:
    """What is known of each element of a vector, or None if its length is unknown.

    An entry is a number, or a value of one element, or None. So `Concat([2], height)` gives `[2, height]`.
    """
    array = constant_value(vector)
    if array is not None:
        return list(array.reshape(-1).tolist())
    producer = vector.producer()
    if producer is not None and producer.op_type == "Concat":
        parts = [entries(part) if part else None for part in producer.inputs]
        if None not in parts:
            return [entry for part in parts for entry in part or []]
    if vector.shape is None or len(vector.shape) != 1:
        return None
    length = vector.shape[0]
    if not isinstance(length, int):
        return None
    return [vector] if length == 1 else [None] * length


def elements(op: Builder, vector: Value) -> list[Any] | None:
    """Like `entries`, but an element of which nothing is known is read with a Gather."""
    known = entries(vector)
    if known is None:
        return None
    return [op.Gather(vector, [index]) if entry is None else entry for index, entry in enumerate(known)]


def shape_source(size: Any) -> tuple[Value, int] | None:
    """The tensor and the axis, if a vector of one element is `Gather(Shape(x), [axis])` or a Shape of that axis."""
    if not isinstance(size, Value):
        return None
    node = size.producer()
    position = 0
    if node is not None and node.op_type == "Gather":
        index = constant_value(node.inputs[1])
        if index is None or node.inputs[0] is None:
            return None
        position = index.item()
        node = node.inputs[0].producer()
    if node is None or node.op_type != "Shape":
        return None
    x = node.inputs[0]
    if x is None or x.shape is None:
        return None
    axes = range(len(x.shape))[node.attributes.get_int("start") : node.attributes.get_int("end")]
    return x, axes[position]


def is_size(value: Value) -> bool:
    """Whether a value follows from shapes and constants alone. The answer is kept on the value."""
    if "is_size" not in value.meta:
        value.meta["is_size"] = _follows_from_shapes(value)
    return bool(value.meta["is_size"])


def _follows_from_shapes(value: Value) -> bool:
    if value.const_value is not None:
        return True
    node = value.producer()
    if node is None or node.op_type in _NOT_SIZE_ARITHMETIC:
        return False
    if value.shape is None or len(value.shape) > 1:
        return False
    return node.op_type in ("Shape", "Size") or all(is_size(x) for x in node.inputs if x)


def _infer_outputs(node: ir.Node, attrs: dict[str, Any], opset: int) -> None:
    """Sets the types and shapes that can be inferred. An invalid node gets none, and is left to the checker."""
    operands = [None if x is None else (x.dtype, shape_of(x), _small_constant(x)) for x in node.inputs]
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        inferred = operators.infer(node.op_type, operands, attrs, len(node.outputs), opset)
        for output, (dtype, shape) in zip(node.outputs, inferred):
            output.type = None if dtype is None else ir.TensorType(dtype)
            output.shape = None if shape is None else ir.Shape(shape)
    if node.op_type in _OPS_WITH_SHAPE_INPUT and node.inputs[-1] and constant_value(node.inputs[-1]) is None:
        _infer_from_shape_input(node.outputs[0], node.op_type, node.inputs)


def _infer_from_shape_input(result: Value, op_type: str, inputs: Sequence[Any]) -> None:
    """ONNX gives up on a shape that is partly constant, and at old opsets even on its rank."""
    sizes = entries(inputs[-1])
    if sizes is None:
        return
    if op_type != "Expand":
        result.shape = ir.Shape([_requested_size(size) for size in sizes])
    elif inputs[0].shape is not None:
        result.shape = ir.Shape(_expanded_sizes(inputs[0].shape, sizes))


def _requested_size(size: Any) -> Any:
    """The size that an entry of a shape input asks for. To a Reshape, 0 and -1 are no sizes."""
    if isinstance(size, int):
        return size if size >= 1 else None
    source = shape_source(size)
    if source is None:
        return None
    x, axis = source
    return x.shape[axis] if x.shape else None


def _expanded_sizes(old_shape: ir.Shape, sizes: list[Any]) -> list[Any]:
    """Expand broadcasts, so where it asks for 1 the old size stays."""
    sizes = [1] * (len(old_shape) - len(sizes)) + sizes
    dims: list[Any] = [size if isinstance(size, int) and size > 1 else None for size in sizes]
    first_old_axis = len(sizes) - len(old_shape)
    for axis, old_size in enumerate(old_shape, first_old_axis):
        if isinstance(sizes[axis], int) and sizes[axis] == 1:
            dims[axis] = old_size
    return dims


def _fold(op_type: str, inputs: Sequence[Value | None], attrs: dict[str, Any]) -> np.ndarray | None:
    """The result of a node, if it is known now. Shape and Size need only fixed sizes, and the others constants."""
    if op_type in ("Shape", "Size") and inputs[0] and inputs[0].shape is not None:
        dims = inputs[0].shape[attrs.get("start") : attrs.get("end")]
        fixed = [size for size in dims if isinstance(size, int)]
        if len(fixed) == len(dims):
            if op_type == "Shape":
                return np.array(fixed, np.int64)
            return np.array(math.prod(fixed), np.int64)
    if not inputs or any(value is not None and value.const_value is None for value in inputs):
        return None
    return folding.fold(op_type, [constant_value(value) for value in inputs], attrs)


def operand_key(value: Value | None) -> Hashable:
    """Small constants are compared by their content, and other values by identity."""
    if value is None:
        return None
    array = _small_constant(value)
    if array is None:
        return value
    return value.dtype, array.shape, array.tobytes()


def _small_constant(value: Value) -> np.ndarray | None:
    if value.const_value is None or value.const_value.size > operators.LONGEST_SHAPE_OPERAND:
        return None
    return constant_value(value)
