"""Builds values by calling ONNX operators as functions, with hash-consing, folding and shape inference.

Operator rules are written like the mathematics, with no care for whether an operand is a constant, a size or a tensor.
The builder keeps the result small. With `x` of shape [n, 6]:

    op.Add(x, 1)                  a new Add, in which 1 has become a constant of x's dtype
    op.Add(x, 1)                  the same object again, in this trace or in any other
    op.Mul(op.Shape(x), [2, 1])   no Shape and no Mul, but a tensor of the sizes [2 * n, 6]
    op.Mul(x, 1)                  `x` itself
    op.reshape(x, [4, -1])        a Reshape, and the shape constraint that 6 * n is a multiple of 4

A call that has not been made before goes through these steps:

1. An operator on complex values is expanded to operators on their parts (`complex_values`).
2. If its result can be computed now, that is the result (`constant_folding`).
3. Otherwise a node is made. Its result's sizes come from our rule (`shape_inference`), or else from ONNX's inference.
4. If an identity gives a simpler value, that replaces the node's result (`peephole`).

So equal calls give the same object, and every value has a dtype and a size for each axis. A call reports its shape
constraints each time that it is made, cached or not, because each trace collects its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from torchferry.capture.ir import complex_values, constant_folding, peephole, shape_arithmetic, shape_inference
from torchferry.capture.ir.values import CARRIED, CONSTANT, SIZES, Node, Value, ValueType, declared_dims, unbacked_size
from torchferry.core import resource_limits
from torchferry.core.origin import Origin
from torchferry.core.patching import patched
from torchferry.graph import operators, spilling
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym, kind_of

BOOL = ir.DataType.BOOL
INT64 = ir.DataType.INT64
FLOAT = ir.DataType.FLOAT
DOUBLE = ir.DataType.DOUBLE

#: A constant is looked up by at most this many of its elements, so that a large weight is not hashed whole.
_SAMPLE_SIZE = 64
#: The second output of these holds indices, in the shape of the first.
_OPS_WITH_INDICES = ("TopK", "MaxPool")


class Untranslatable(Exception):
    """This way of translating an operator does not work for these arguments."""


class RandomOperator(Untranslatable):
    """With these arguments, the operator is a random op."""


class _CallResult(NamedTuple):
    """What a call of an operator gave. The builder keeps it, and returns it again for an equal call."""

    values: Sequence[Value]
    #: The shape constraints that the call needs.
    conditions: list[Expr]


class GraphBuilder:
    """Makes and interns all the values of one model. `op.Relu(x)` calls the ONNX operator of that name.

    The `TraceSession` owns it, and shares it between the traces. The recorder of each trace sets the three callbacks.
    """

    def __init__(self) -> None:
        #: Reports a shape constraint to the trace that is running.
        self.require: shape_arithmetic.Require = lambda condition: None
        #: Turns a size into a plain number, and adds a guard on it.
        self.specialize: Callable[[Sym], Any] = lambda value: value
        #: Gives the line of the model that is running.
        self.origin: Callable[[], Origin | None] = lambda: None
        #: The dtype of the result of the torch operator that is being translated.
        self.dtype = FLOAT
        #: The memory layout of that operator's first argument. A few of PyTorch's kernels compute differently by it.
        self.is_channels_last = False
        #: For the variable of each captured loop over an ascending `range`, the start and the stop of that range.
        self.loop_ranges: dict[Expr, tuple[Sym, ...]] = {}
        self._interned: dict[Hashable, _CallResult] = {}
        self._constants_by_sample: dict[Hashable, list[Value]] = {}

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.call, op_type)

    def call(self, op_type: str, *arguments: Any, outputs: int = 1, **attrs: Any) -> Any:
        """Applies an operator. It returns one value, or a sequence of them if there are several `outputs`.

        An argument may be anything that `literal` takes. An argument or an attribute that is None is left out.
        """
        inputs = self._as_inputs(op_type, arguments)
        attrs = {name: self._as_attribute(value) for name, value in attrs.items() if value is not None}
        key = (op_type, tuple(inputs), operators.hashable_attributes(attrs), outputs)
        if key not in self._interned:
            self._interned[key] = self._build(op_type, inputs, attrs, outputs)
        result = self._interned[key]
        for condition in result.conditions:
            self.require(condition)
        return result.values[0] if outputs == 1 else result.values

    def intern_node(self, key: Hashable, node: Node, types: Sequence[ValueType]) -> list[Value]:
        """The outputs of a node whose types the caller gives. If `key` is known, they are those of the first node."""
        if key not in self._interned:
            self._interned[key] = _CallResult(_add_outputs(node, types), [])
        return list(self._interned[key].values)

    def constant(self, array: np.ndarray, name: str | None = None, is_immutable: bool = True) -> Value:
        """The constant with these numbers. Arrays with equal bytes give one value, which keeps the first name.

        `is_immutable` promises that the array will not change. Otherwise it is copied.
        """
        if array.dtype.kind == "c":
            real = self.constant(array.real.copy(), name)
            imaginary = self.constant(array.imag.copy(), name)
            return complex_values.from_parts(self, real, imaginary if array.imag.any() else None)
        sample = array.flat[:: array.size // _SAMPLE_SIZE + 1].tobytes()
        sample_is_whole = array.size < _SAMPLE_SIZE
        candidates = self._constants_by_sample.setdefault((array.dtype, array.shape, sample), [])
        for candidate in candidates:
            if sample_is_whole or _same_bytes(candidate.content, array):
                return candidate
        node = Node(CONSTANT)
        content = spilling.stored(array if is_immutable else array.copy())
        value = Value(node, ir.DataType.from_numpy(array.dtype), array.shape, content, name)
        node.outputs = [value]
        candidates.append(value)
        return value

    def literal(self, value: Any, dtype: ir.DataType | None = None) -> Value:
        """A value for a number, a size expression, an array, or nested lists of numbers and expressions."""
        if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
            return self.constant(operators.literal(value, dtype))
        content = np.array(value, object)
        elements = content.reshape(-1).tolist()
        if not any(isinstance(element, Expr) for element in elements):
            return self.constant(operators.literal(content.tolist(), dtype).reshape(content.shape))
        exact_dtype = _exact_dtype(elements)
        key = (SIZES, content.shape, exact_dtype, tuple(elements))
        [sizes] = self.intern_node(key, Node(SIZES), [(exact_dtype, content.shape)])
        sizes.content = content
        default_dtype = FLOAT if exact_dtype == DOUBLE else exact_dtype
        return self.cast(sizes, dtype or default_dtype)

    def cast(self, value: Any, dtype: ir.DataType | None = None) -> Value:
        """A value or a literal in the given dtype. The default is the dtype of the torch operator's result."""
        dtype = dtype or self.dtype
        if not isinstance(value, Value):
            return self.literal(value, dtype)
        if value.dtype == dtype:
            return value
        return self.Cast(value, to=dtype)

    def reshape(self, x: Value, dims: Sequence[Sym]) -> Value:
        """A Reshape in which a 0 means 0, as it does in torch."""
        return self.Reshape(x, self.literal(list(dims), INT64), allowzero=1)

    def expand(self, x: Value, dims: Sequence[Sym]) -> Value:
        """Broadcasts `x` to exactly `dims`. ONNX's own Expand would also let a 1 in `dims` give way to `x`."""
        aligned_dims = [None] * (len(dims) - x.rank) + list(x.dims)
        for size, wanted in zip(aligned_dims, dims):
            if size is not None:
                self.require(sym.any_of(sym.eq(size, wanted), sym.eq(size, 1)))
        if tuple(dims) == x.dims:
            return x
        # A 1 keeps an axis as it is, and spares the graph from computing its size.
        result = self.Expand(x, [1 if size == wanted else wanted for size, wanted in zip(aligned_dims, dims)])
        if result.dims == tuple(dims):
            return result
        return self.with_dims(result, dims)

    def with_dims(self, x: Value, dims: Sequence[Sym]) -> Value:
        """The same tensor, under simpler expressions for its sizes. The caller knows that they are equal."""
        if complex_values.is_complex(x.dtype):
            return complex_values.map_parts(self, x, lambda part: self.with_dims(part, dims))
        return self.intern_node(("as", x, tuple(dims)), Node("Identity", (x,)), [(x.dtype, dims)])[0]

    def full(self, dims: Sequence[Sym], value: Any, dtype: ir.DataType | None = None) -> Value:
        for size in dims:
            self.require(sym.ge(size, 0))
        return self.expand(self.cast(value, dtype), dims)

    def arange(self, count: Sym, dtype: ir.DataType = INT64) -> Value:
        return self.cast(self.Range(self.literal(0), count, 1), dtype)

    def slice(self, x: Value, axis: int, start: Sym, end: Sym, step: Sym = 1) -> Value:
        """A Slice on one axis. An end that is the axis's size is written as a constant, so that it is not computed."""
        if end == x.dims[axis]:
            end = shape_arithmetic.END
        starts, ends, axes, steps = (self.literal([bound], INT64) for bound in (start, end, axis % x.rank, step))
        if step == 1:
            return self.Slice(x, starts, ends, axes)
        return self.Slice(x, starts, ends, axes, steps)

    def loop_body_inputs(self, key: Hashable, types: Sequence[ValueType]) -> list[Value]:
        """The inputs of a Loop's body: the index of the iteration, and loop-carried values of the given types."""
        return self.intern_node((CARRIED, key, *types), Node(CARRIED, origin=self.origin()), [(INT64, ()), *types])

    def loop(
        self,
        max_trip_count: Value | None,
        body_inputs: Sequence[Value],
        initial_values: Sequence[Value],
        body_outputs: Sequence[Value],
        scan_length: Sym = None,
    ) -> list[Value]:
        """The results of a Loop: the final loop-carried values, and then the scan outputs.

        `body_inputs` come from `loop_body_inputs`. As in ONNX, `body_outputs` are the condition to go on, the next
        loop-carried
        values, and an item for each scan output. `scan_length` is the number of iterations, if a formula gives it.
        """
        inputs = (max_trip_count, self.literal(True), *initial_values)
        node = Node("Loop", inputs, {"carried": list(body_inputs), "body": list(body_outputs)}, self.origin())
        types: list[ValueType] = [(value.dtype, declared_dims(value)) for value in body_inputs[1:]]
        scan_items = body_outputs[len(body_inputs) :]
        types += [(item.dtype, [scan_length, *item.dims]) for item in scan_items]
        return self.intern_node(("Loop", *inputs, *body_inputs, *body_outputs), node, types)

    def _as_inputs(self, op_type: str, arguments: Sequence[Any]) -> list[Value | None]:
        """Turns each literal into a value of the dtype that the operator's schema implies, and drops trailing Nones."""
        dtypes = [argument.dtype if isinstance(argument, Value) else None for argument in arguments]
        inputs = []
        for index, argument in enumerate(arguments):
            if argument is None or isinstance(argument, Value):
                inputs.append(argument)
            else:
                dtype = operators.literal_type(op_type, index, dtypes, operators.CANONICAL_OPSET)
                inputs.append(self.literal(argument, dtype))
        while inputs and inputs[-1] is None:
            inputs.pop()
        return inputs

    def _as_attribute(self, value: Any) -> Any:
        """An attribute is static, so a size expression in one is specialized."""
        if isinstance(value, list | tuple):
            return [self._as_attribute(item) for item in value]
        if isinstance(value, bool | ir.DataType):
            return int(value)
        if isinstance(value, Expr):
            return self.specialize(value)
        return value

    def _build(self, op_type: str, inputs: list[Any], attrs: dict[str, Any], output_count: int) -> _CallResult:
        """Takes a new call through the steps that the module's docstring lists."""
        if complex_values.are_involved(inputs, attrs):
            return self._build_complex(op_type, inputs, attrs)
        if output_count == 1:
            folded = constant_folding.fold(self, op_type, inputs, attrs)
            if folded is not None:
                return _CallResult([folded], [])
        node = Node(op_type, tuple(inputs), attrs, self.origin(), operators.domain_of(op_type))
        resource_limits.check_nodes(len(self._interned), node.origin)
        results = _add_outputs(node, _infer_types(node, output_count))
        if output_count == 1:
            simpler = peephole.simplify(self, results[0])
            if simpler is not None:
                results = [simpler]
        return _CallResult(results, node.shape_constraints)

    def _build_complex(self, op_type: str, inputs: list[Any], attrs: dict[str, Any]) -> _CallResult:
        conditions: list[Any] = []  # those of all the calls on the parts
        with patched(self, "require", conditions.append):
            result = complex_values.call(self, op_type, inputs, attrs)
        if result is None:
            raise Untranslatable(f"{op_type} of complex numbers")
        return _CallResult([result], conditions)


def _same_bytes(a: Any, b: np.ndarray) -> bool:
    """Compares bits, so that a NaN equals itself and -0.0 differs from 0.0."""
    if a.__array_interface__ == b.__array_interface__:
        return True
    bits = np.dtype(f"u{a.itemsize}")
    return bool(np.array_equal(a.view(bits), b.view(bits)))


def _exact_dtype(elements: Sequence[Sym]) -> ir.DataType:
    """The dtype in which the graph computes these numbers and expressions as Python does."""
    kinds = {kind_of(element) for element in elements}
    if float in kinds:
        return DOUBLE
    return BOOL if kinds == {bool} else INT64


def _add_outputs(node: Node, types: Sequence[ValueType]) -> list[Value]:
    """Gives the node its outputs. A size of None becomes an unbacked size of that output."""
    for dtype, dims in types:
        value = Value(node, dtype, ())
        value.dims = tuple(unbacked_size(value, axis) if size is None else size for axis, size in enumerate(dims))
        node.outputs.append(value)
    return node.outputs


def _infer_types(node: Node, output_count: int) -> list[ValueType]:
    """The types of a new node's outputs. The shape constraints that its rule finds are added to the node."""

    def require(condition: Sym) -> None:
        if isinstance(condition, Expr):
            node.shape_constraints.append(condition)

    rule = shape_inference.RULES.get(node.op)
    dims = rule(require, *node.inputs, **node.attrs) if rule else None
    if dims is not None and output_count == 1:
        return [(_result_dtype(node.op, node.inputs, node.attrs), dims)]
    if dims is not None and node.op in _OPS_WITH_INDICES:
        return [(_result_dtype(node.op, node.inputs, node.attrs), dims), (INT64, dims)]
    return _infer_types_with_onnx(node, output_count)


def _result_dtype(op_type: str, inputs: Sequence[Any], attrs: dict[str, Any]) -> ir.DataType:
    """The dtype of the first output, for an operator that has a shape rule."""
    if op_type in constant_folding.PREDICATES or op_type in ("IsNaN", "IsInf"):
        return BOOL
    if op_type == "ConstantOfShape":
        return ir.DataType.from_numpy(attrs["value"].dtype) if "value" in attrs else FLOAT
    if op_type == "Cast":
        return ir.DataType(attrs["to"])
    if op_type in ("ArgMax", "ArgMin"):
        return INT64
    if op_type == "MatMulInteger":
        return ir.DataType.INT32
    if op_type == "Where":
        return inputs[1].dtype
    return inputs[0].dtype


def _infer_types_with_onnx(node: Node, output_count: int) -> list[ValueType]:
    """ONNX's own inference. It knows each size expression as a name, so it can only pass one through unchanged."""
    names: dict[Any, str] = {}
    operands: list[Any] = []
    for x in node.inputs:
        if x is None:
            operands.append(None)
            continue
        names |= {size: f"s{size.serial}" for size in x.dims if isinstance(size, Expr)}
        operands.append((x.dtype, [names.get(size, size) for size in x.dims], x.const_value))
    try:
        inferred = operators.infer(node.op, operands, node.attrs, output_count)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError) as error:
        raise Untranslatable(f"{node.op}: {error}") from error
    sizes_by_name: dict[Any, Expr] = {name: size for size, name in names.items()}
    types: list[ValueType] = []
    for dtype, shape in inferred:
        if dtype is None or shape is None:
            raise Untranslatable(f"The rank of the result of {node.op} is not known.")
        types.append((dtype, tuple(size if isinstance(size, int) else sizes_by_name.get(size) for size in shape)))
    return types
