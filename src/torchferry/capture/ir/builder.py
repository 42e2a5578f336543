"""Makes terms as function calls, folding constants and sizes and sharing what was made before."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from torchferry.capture.ir import complex_values, peephole, shape_inference
from torchferry.capture.ir.values import CARRIED, CONSTANT, SIZES, Node, Value, unbacked_size
from torchferry.core import resource_limits
from torchferry.core.origin import Origin
from torchferry.core.patching import patched
from torchferry.graph import folding, operators
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym, kind_of

BOOL, INT64, FLOAT, DOUBLE = ir.DataType.BOOL, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE
_COMPARISONS: dict[str, Callable[..., Sym]] = {
    "Equal": sym.eq, "Less": sym.lt, "Greater": sym.gt, "LessOrEqual": sym.le, "GreaterOrEqual": sym.ge,
    "And": sym.all_of, "Or": sym.any_of, "Not": sym.negate,
}  # fmt: skip
_ON_SIZES: dict[str, Callable[..., Sym]] = _COMPARISONS | {
    "Add": sym.add, "Sub": sym.sub, "Mul": sym.mul, "Neg": sym.neg, "Abs": sym.absolute, "Mod": sym.mod,
    "Min": sym.minimum, "Max": sym.maximum, "Where": sym.where, "Div": lambda a, b: sym.trunc(sym.div(a, b)),
}  # fmt: skip


class Untranslatable(Exception):
    """This way of translating an operator does not work for these arguments."""


class RandomOperator(Untranslatable):
    """With these arguments, the operator draws random numbers."""


class GraphBuilder:
    """One tape serves all the recordings of a model. The recorder sets its hooks."""

    def __init__(self) -> None:
        self.require: shape_inference.Require = lambda condition: None
        self.specialize: Callable[[Sym], Any] = lambda value: value
        self.origin: Callable[[], Origin | None] = lambda: None
        #: The dtype of the result of the torch operator that is being translated.
        self.dtype = FLOAT
        #: For the index of a rolled `range`, where that starts and stops.
        self.spans: dict[Expr, tuple[Sym, ...]] = {}
        self._made: dict[Hashable, tuple[Sequence[Value], list[Expr]]] = {}
        self._constants: dict[Hashable, list[Value]] = {}

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.call, op_type)

    def call(self, op_type: str, *given: Any, outputs: int = 1, **attrs: Any) -> Any:
        dtypes = [item.dtype if isinstance(item, Value) else None for item in given]
        inputs = [
            item
            if item is None or isinstance(item, Value)
            else self.literal(item, operators.literal_type(op_type, index, dtypes, operators.CANONICAL_OPSET))
            for index, item in enumerate(given)
        ]
        while inputs and inputs[-1] is None:
            inputs.pop()
        attrs = {name: self._attribute(value) for name, value in attrs.items() if value is not None}
        key = (op_type, tuple(inputs), operators.hashable_attributes(attrs), outputs)
        if key not in self._made:
            self._made[key] = self._make(op_type, inputs, attrs, outputs)
        results, conditions = self._made[key]
        for condition in conditions:
            self.require(condition)
        return results[0] if outputs == 1 else results

    def intern_node(self, key: Hashable, node: Node, types: Sequence[tuple[ir.DataType, Sequence[Sym]]]) -> list[Value]:
        """The results of a node that has no schema. None in their sizes stands for an unknown one."""
        if key not in self._made:
            self._made[key] = (_finish(node, types), [])
        return list(self._made[key][0])

    def constant(self, array: np.ndarray, name: str | None = None, lasting: bool = True) -> Value:
        """An array that is not `lasting` may be changed later, and is copied."""
        if array.dtype.kind == "c":
            real, imaginary = (self.constant(part.copy(), name) for part in (array.real, array.imag))
            return complex_values.pair(self, real, imaginary if array.imag.any() else None)
        sample = array.flat[:: array.size // 64 + 1].tobytes()
        twins = self._constants.setdefault((array.dtype, array.shape, sample), [])
        for twin in twins:
            if array.size < 64 or _same_bytes(twin.content, array):
                return twin
        node = Node(CONSTANT)
        node.outputs = [
            Value(node, ir.DataType.from_numpy(array.dtype), array.shape, array if lasting else array.copy(), name)
        ]
        twins.append(node.outputs[0])
        return node.outputs[0]

    def literal(self, value: Any, dtype: ir.DataType | None = None) -> Value:
        """A number, an expression, or nested lists of them."""
        if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
            return self.constant(operators.literal(value, dtype))
        content = np.array(value, object)
        elements = content.reshape(-1).tolist()
        if not any(isinstance(element, Expr) for element in elements):
            return self.constant(operators.literal(content.tolist(), dtype).reshape(content.shape))
        kinds = set(map(kind_of, elements))
        natural = DOUBLE if float in kinds else BOOL if kinds == {bool} else INT64
        key = (SIZES, content.shape, natural, tuple(elements))
        term = self.intern_node(key, Node(SIZES), [(natural, content.shape)])[0]
        term.content = content
        return self.cast(term, dtype or (FLOAT if natural == DOUBLE else natural))

    def cast(self, value: Any, dtype: ir.DataType | None = None) -> Value:
        """A term or a number in the given type; by default, that of the operator's result."""
        dtype = dtype or self.dtype
        if not isinstance(value, Value):
            return self.literal(value, dtype)
        return value if value.dtype == dtype else self.Cast(value, to=dtype)

    def reshape(self, x: Value, dims: Sequence[Sym]) -> Value:
        return self.Reshape(x, self.literal(list(dims), INT64), allowzero=1)

    def expand(self, x: Value, dims: Sequence[Sym]) -> Value:
        padded = (*[None] * (len(dims) - x.rank), *x.dims)
        for have, wanted in zip(padded, dims):
            self.require(have is None or sym.any_of(sym.eq(have, wanted), sym.eq(have, 1)))
        if tuple(dims) == x.dims:
            return x
        result = self.Expand(x, [1 if have == wanted else wanted for have, wanted in zip(padded, dims)])
        return result if result.dims == tuple(dims) else self.with_dims(result, dims)

    def with_dims(self, x: Value, dims: Sequence[Sym]) -> Value:
        """The same values, under sizes that are known to be equal and are simpler."""
        if complex_values.is_complex(x.dtype):
            return complex_values.mapped(self, x, lambda part: self.with_dims(part, dims))
        return self.intern_node(("as", x, tuple(dims)), Node("Identity", (x,)), [(x.dtype, dims)])[0]

    def full(self, dims: Sequence[Sym], value: Any, dtype: ir.DataType | None = None) -> Value:
        for size in dims:
            self.require(sym.ge(size, 0))
        return self.expand(self.cast(value, dtype), dims)

    def arange(self, count: Sym, dtype: ir.DataType = INT64) -> Value:
        return self.cast(self.Range(self.literal(0), count, 1), dtype)

    def slice(self, x: Value, axis: int, start: Sym, end: Sym, step: Sym = 1) -> Value:
        end = shape_inference.END if end == x.dims[axis] else end
        bounds = [self.literal([value], INT64) for value in (start, end, axis % x.rank, step)]
        return self.Slice(x, *bounds[: 3 if step == 1 else 4])

    def carried(self, key: Hashable, types: Sequence[tuple[ir.DataType, Sequence[Sym]]]) -> list[Value]:
        """What a Loop's body is written in terms of: the number of the turn, and a state of the given types."""
        return self.intern_node((CARRIED, key, *types), Node(CARRIED, origin=self.origin()), [(INT64, ()), *types])

    def loop(
        self,
        count: Value | None,
        carried: Sequence[Value],
        first: Sequence[Value],
        body: Sequence[Value],
        turns: Sym = None,
    ) -> list[Value]:
        """The last state, and the stacks. `body` is whether to go on, the next state, and an item for each stack."""
        inputs = (count, self.literal(True), *first)
        node = Node("Loop", inputs, {"carried": list(carried), "body": list(body)}, self.origin())
        types = [
            (x.dtype, [None if size == unbacked_size(x, axis) else size for axis, size in enumerate(x.dims)])
            for x in carried[1:]
        ]
        types += [(x.dtype, [turns, *x.dims]) for x in body[len(carried) :]]
        return self.intern_node(("Loop", *inputs, *carried, *body), node, types)

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._attribute(item) for item in value]
        return (
            int(value)
            if isinstance(value, bool | ir.DataType)
            else self.specialize(value)
            if isinstance(value, Expr)
            else value
        )

    def _make(
        self, op_type: str, inputs: list[Any], attrs: dict[str, Any], count: int
    ) -> tuple[Sequence[Value], list[Expr]]:
        if complex_values.are_involved(inputs, attrs):
            return self._on_pairs(op_type, inputs, attrs)
        if count == 1 and (folded := self._fold(op_type, inputs, attrs)) is not None:
            return [folded], []
        node = Node(op_type, tuple(inputs), attrs, self.origin(), operators.domain_of(op_type))
        resource_limits.check_nodes(len(self._made), node.origin)

        def require(condition: Sym) -> None:
            if isinstance(condition, Expr):
                node.conditions.append(condition)

        rule = shape_inference.RULES.get(op_type)
        dims = rule(require, *inputs, **attrs) if rule else None
        if dims is not None and (count == 1 or op_type in ("TopK", "MaxPool")):
            types = [(_result_type(op_type, inputs, attrs), dims), (INT64, dims)][:count]
        else:
            types = _inferred(op_type, inputs, attrs, count)
        results = _finish(node, types)
        if count == 1 and (shorter := peephole.simplify(self, results[0])) is not None:
            results = [shorter]
        return results, node.conditions

    def _on_pairs(self, op_type: str, inputs: list[Any], attrs: dict[str, Any]) -> tuple[Sequence[Value], list[Expr]]:
        conditions: list[Any] = []
        with patched(self, "require", conditions.append):
            result = complex_values.call(self, op_type, inputs, attrs)
        if result is None:
            raise Untranslatable(f"{op_type} of complex numbers")
        return [result], conditions

    def _fold(self, op_type: str, inputs: list[Any], attrs: dict[str, Any]) -> Value | None:
        if op_type in ("Shape", "Size"):
            dims = inputs[0].dims
            return self.literal(
                sym.product(dims) if op_type == "Size" else dims[attrs.get("start") : attrs.get("end")], INT64
            )
        if any(x is not None and x.content is None for x in inputs):
            return None
        if all(x is None or x.const_value is not None for x in inputs):
            result = folding.fold(op_type, [x and x.const_value for x in inputs], attrs)
            return None if result is None else self.constant(result, inputs[0].name if result.size > 1 else None)
        data = len(inputs) if op_type == "Concat" else 1
        if op_type in folding.MOVES and all(x is None or x.const_value is not None for x in inputs[data:]):
            if any(x.content.size > 64 for x in inputs[:data]):
                return None
            arrays = [x.content.astype(object) for x in inputs[:data]] + [x and x.const_value for x in inputs[data:]]
            result = folding.fold(op_type, arrays, attrs)
            return None if result is None or result.size > 64 else self.literal(result, inputs[0].dtype)
        if any(x is None or x.dtype not in (INT64, BOOL) or x.content.size > 16 for x in inputs) or attrs.get("fmod"):
            return None
        if op_type == "ReduceProd" and inputs[0].rank == 1:
            return self.literal(
                np.full([1] * attrs.get("keepdims", 1), sym.product(inputs[0].as_list()), object), INT64
            )
        if op_type not in _ON_SIZES or (op_type in ("Min", "Max") and len(inputs) != 2):
            return None
        if min(x.content.size for x in inputs) == 1 < 4 < max(x.content.size for x in inputs):
            return None  # one node for all is fewer than several for each
        result = np.frompyfunc(_ON_SIZES[op_type], len(inputs), 1)(*(x.content.astype(object) for x in inputs))
        return self.literal(result, BOOL if op_type in _COMPARISONS else inputs[-1].dtype)


def _same_bytes(a: Any, b: np.ndarray) -> bool:
    if a.__array_interface__ == b.__array_interface__:
        return True
    bits = np.dtype(f"u{a.itemsize}")
    return bool(np.array_equal(a.view(bits), b.view(bits)))


def _finish(node: Node, types: Sequence[tuple[ir.DataType, Sequence[Sym]]]) -> list[Value]:
    for dtype, dims in types:
        node.outputs.append(term := Value(node, dtype, ()))
        term.dims = tuple(unbacked_size(term, axis) if size is None else size for axis, size in enumerate(dims))
    return node.outputs


def _result_type(op_type: str, inputs: Sequence[Value], attrs: dict[str, Any]) -> ir.DataType:
    if op_type in _COMPARISONS or op_type in ("IsNaN", "IsInf"):
        return BOOL
    if op_type == "ConstantOfShape":
        return ir.DataType.from_numpy(attrs["value"].dtype) if "value" in attrs else FLOAT
    if op_type == "Cast":
        return ir.DataType(attrs["to"])
    return INT64 if op_type in ("ArgMax", "ArgMin") else inputs[op_type == "Where"].dtype


def _inferred(
    op_type: str, inputs: Sequence[Value | None], attrs: dict[str, Any], count: int
) -> list[tuple[ir.DataType, Sequence[Sym]]]:
    """ONNX's own inference, which carries a size along by name where it stays the same."""
    names = {size: f"s{size.serial}" for x in inputs if x for size in x.dims if isinstance(size, Expr)}
    operands = [(x.dtype, [names.get(size, size) for size in x.dims], x.const_value) if x else None for x in inputs]
    try:
        found = operators.infer(op_type, operands, attrs, count)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError) as error:
        raise Untranslatable(f"{op_type}: {error}") from error
    sizes: dict[Any, Expr] = {name: size for size, name in names.items()}
    types: list[tuple[ir.DataType, Sequence[Sym]]] = []
    for dtype, shape in found:
        if dtype is None or shape is None:
            raise Untranslatable(f"The rank of the result of {op_type} is not known.")
        types.append((dtype, tuple(size if isinstance(size, int) else sizes.get(size) for size in shape)))
    return types
