"""The tables of rules, and what a rule writes with."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import onnx_ir as ir

from torchferry.graph import operators
from torchferry.graph.builder import Builder, Made, Value, known
from torchferry.lower.target import Inputs, Target

Rule = Callable[..., Any]
Table = dict[str, list[tuple[range, Rule]]]
T = ir.DataType

LOWERINGS: Table = collections.defaultdict(list)
RAISINGS: Table = collections.defaultdict(list)

#: For a type that an operator does not take, those that hold all its values, the cheapest first.
_CARRIERS = {
    **dict.fromkeys([T.BOOL, T.INT8, T.UINT8, T.INT16, T.UINT16], (T.INT32, T.INT64, T.FLOAT)),
    **dict.fromkeys([T.INT32, T.UINT32], (T.INT64, T.DOUBLE)),
    T.INT64: (T.DOUBLE,),  # exact up to 2**53, which sizes and indices stay below
    T.UINT64: (T.INT64, T.DOUBLE),
    T.FLOAT16: (T.FLOAT,),
}


class NoEquivalent(Exception):
    """The reason, as the end of a sentence about the node."""


def _registering(table: Table, op_types: Sequence[str], opsets: range) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for op_type in op_types:
            table[op_type].append((opsets, rule))
        return rule

    return register


def lowers(*op_types: str, since: int = 0, before: int = 1000) -> Callable[[Rule], Rule]:
    """Registers a rule for targets whose opset is at least `since` and less than `before`.

    A rule has its operator's canonical signature. It returns the outputs, or None to leave the node to the next rule.
    """
    return _registering(LOWERINGS, op_types, range(since, before))


def raises(*op_types: str, since: int = 0, before: int = 1000) -> Callable[[Rule], Rule]:
    """The same for nodes that come from these opsets, with the signature of their time. It writes canonical nodes."""
    return _registering(RAISINGS, op_types, range(since, before))


class Lowering(Builder):
    """Each canonical node that a rule makes is lowered in turn.

    What no rule takes is fitted by general means: default attributes are dropped, negative axes counted from the
    front, narrow types widened, and last of all the operator's own function body from ONNX is written out.
    """

    def __init__(self, anchor: ir.Node, target: Target, made: Made | None = None) -> None:
        super().__init__(anchor, made)
        self.target = target
        #: The operator and the number of outputs of the node whose rule is running.
        self.op_type, self.count = anchor.op_type, len(anchor.outputs)

    def refuse(self, reason: str) -> NoReturn:
        raise NoEquivalent(reason)

    def rank(self, x: Value) -> int:
        return self.refuse("the rank of its input is not known") if x.shape is None else len(x.shape)

    def fixed(self, value: Value, name: str) -> Any:
        """A constant input as Python numbers."""
        array = known(value)
        return self.refuse(f"its '{name}' must be a constant") if array is None else array.tolist()

    def arange(self, count: Value | int, dtype: ir.DataType | None = T.INT64) -> Value:
        """Up to a number, or a size as a vector of one element."""
        limit = self.Squeeze(count, [0]) if isinstance(count, Value) else count
        return self.cast(self.Range(0, limit, 1), dtype)

    def take(self, x: Value, indices: Any, axis: int = 0) -> Value:
        """Gather, for indices that are never negative."""
        if isinstance(indices, Value) and known(indices) is None:
            return self.native("Gather", x, indices, axis=axis)
        return self.Gather(x, indices, axis=axis)

    def native(self, op_type: str, *inputs: Any, outputs: int = 1, **attrs: Any) -> Any:
        """A node in the target's own signature, to which only the general means are applied."""
        operands = self.operands(op_type, inputs, self.target.opset)
        results = self._fit(
            op_type, operands, {name: value for name, value in attrs.items() if value is not None}, outputs
        )
        return results[0] if outputs == 1 else results

    def adopt(self, op_type: str, inputs: Inputs, attrs: dict[str, Any], count: int, opset: int) -> Sequence[Value]:
        """A node in the signature of any opset."""
        results = self._apply(RAISINGS, opset, op_type, inputs, attrs, count)
        results = results or self.call(op_type, *inputs, outputs=count, **attrs)
        return [results] if isinstance(results, Value) else results

    def emit(self, op_type: str, inputs: Inputs, attrs: dict[str, Any], count: int) -> Sequence[Value]:
        results = self._apply(LOWERINGS, self.target.opset, op_type, inputs, attrs, count)
        return results or self._fit(op_type, inputs, attrs, count)

    def expand(self, op_type: str, inputs: Inputs, attrs: dict[str, Any], count: int) -> Sequence[Value] | None:
        """Writes out the operator's definition in terms of others, if ONNX has one."""
        if (
            body := operators.function_body(
                op_type, [x and x.type and (x.dtype, x.shape) for x in inputs], attrs, count
            )
        ) is None:
            return None
        values: dict[Value, Any] = dict(zip(body.inputs, [*inputs, *[None] * len(body.inputs)]))
        defaults = operators.default_attributes(op_type, operators.defining_opset(op_type, attrs))
        for node in body:
            own = {
                name: (defaults | attrs).get(each.ref_attr_name)
                for name, each in node.attributes.items()
                if each.ref_attr_name
            }
            given = {
                name: value for name, value in (operators.attribute_values(node) | own).items() if value is not None
            }
            if any(isinstance(value, ir.Graph) for value in given.values()):
                return None
            operands = [x and values[x] for x in node.inputs]
            values.update(
                zip(node.outputs, self.adopt(node.op_type, operands, given, len(node.outputs), body.opset_imports[""]))
            )
        return [values[output] for output in body.outputs[:count]]

    def _apply(
        self, table: Table, opset: int, op_type: str, inputs: Inputs, attrs: dict[str, Any], count: int
    ) -> Sequence[Value] | None:
        outer = self.op_type, self.count
        try:
            for opsets, rule in table.get(op_type, []):
                self.op_type, self.count = op_type, count
                if opset in opsets and (results := rule(self, *inputs, **attrs)) is not None:
                    return [results] if isinstance(results, Value) else results
        finally:
            self.op_type, self.count = outer
        return None

    def _fit(self, op_type: str, inputs: Inputs, attrs: dict[str, Any], count: int) -> Sequence[Value]:
        target = self.target
        if target.objection(op_type, inputs, attrs, count) and target.has(op_type):
            attrs = self._plain_attributes(op_type, inputs, attrs)
            if (widened := self._widened(op_type, inputs, attrs, count)) is not None:
                return widened
        if (reason := target.objection(op_type, inputs, attrs, count)) is None:
            return self.insert(op_type, inputs, attrs, count, target.opset)
        return self.expand(op_type, inputs, attrs, count) or self.refuse(
            reason if op_type == self.anchor.op_type else f"it needs {op_type}, and {reason}"
        )

    def _plain_attributes(self, op_type: str, inputs: Inputs, attrs: dict[str, Any]) -> dict[str, Any]:
        accepted = operators.schema(op_type, self.target.opset).attributes
        defaults = operators.default_attributes(op_type, operators.defining_opset(op_type, attrs))
        attrs = {
            name: value
            for name, value in attrs.items()
            if name in accepted or not np.array_equal(value, defaults.get(name, ()))
        }
        if (
            self.target.opset < 11
            and inputs
            and inputs[0]
            and any(axis < 0 for axis in [attrs.get("axis", 0), *attrs.get("axes", [])])
        ):
            ranked = next((x for x in inputs if x and x.shape is not None and op_type == "Concat"), inputs[0])
            rank = self.rank(ranked) + (len(attrs["axes"]) if op_type == "Unsqueeze" else 0)
            attrs |= (
                {"axis": attrs["axis"] % rank} if "axis" in attrs else {"axes": [axis % rank for axis in attrs["axes"]]}
            )
        return attrs

    def _widened(self, op_type: str, inputs: Inputs, attrs: dict[str, Any], count: int) -> Sequence[Value] | None:
        opset, schema = self.target.opset, operators.schema(op_type, self.target.opset)
        for index, x in enumerate(inputs[: schema.max_input]):
            allowed = self.target.types(op_type, index)
            if x is None or not isinstance(x.type, ir.TensorType) or x.dtype in allowed:
                continue
            carrier = next((dtype for dtype in _CARRIERS.get(x.type.dtype, ()) if dtype in allowed), None)
            if carrier is None:
                return None
            variable = operators.input_type(op_type, index, opset)[0]
            kin = [
                each is not None and operators.input_type(op_type, i, opset)[0] == variable
                for i, each in enumerate(inputs)
            ]
            results = self._fit(
                op_type,
                [self.cast(each, carrier) if each and same else each for each, same in zip(inputs, kin)],
                attrs,
                count,
            )
            formal = [schema.outputs[min(i, len(schema.outputs) - 1)].type_str for i in range(count)]
            return [self.cast(result, x.dtype) if name == variable else result for result, name in zip(results, formal)]
        return None
