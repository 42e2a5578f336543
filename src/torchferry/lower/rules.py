"""The tables of rules, and what a rule writes with."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import onnx_ir as ir

from torchferry.graph import operators
from torchferry.graph.builder import Builder, Made, Value, constant_value
from torchferry.lower.target import EngineTarget, Inputs, OpsetTarget, PendingNode

Rule = Callable[..., Any]
Table = dict[str, list[tuple[range, Rule]]]
T = ir.DataType

LOWERINGS: Table = collections.defaultdict(list)
RAISINGS: Table = collections.defaultdict(list)
DECOMPOSITIONS: Table = collections.defaultdict(list)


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


def decomposes(*op_types: str, before: int = 0) -> Callable[[Rule], Rule]:
    """Registers a rule that writes an operator by others: for engines that lack it, and for opsets before this."""
    return lambda rule: lowers(*op_types, before=before)(_registering(DECOMPOSITIONS, op_types, range(1000))(rule))


def upgrades(*op_types: str, since: int = 0, before: int = 1000) -> Callable[[Rule], Rule]:
    """The same for nodes that come from these opsets, with the signature of their time. It writes canonical nodes."""
    return _registering(RAISINGS, op_types, range(since, before))


def _rules(table: Table, opset: int, op_type: str) -> list[Rule]:
    return [rule for opsets, rule in table.get(op_type, []) if opset in opsets]


class LoweringBuilder(Builder):
    """Each canonical node that a rule makes is lowered in turn.

    What no rule takes is fitted by general means: default attributes are dropped, negative axes counted from the
    front, narrow types widened, and last of all the operator's own function body from ONNX is written out.
    """

    def __init__(self, anchor: ir.Node, target: OpsetTarget, made: Made | None = None) -> None:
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
        array = constant_value(value)
        return self.refuse(f"its '{name}' must be a constant") if array is None else array.tolist()

    def arange(self, count: Value | int, dtype: ir.DataType | None = T.INT64) -> Value:
        """Up to a number, or a size as a vector of one element."""
        limit = self.Squeeze(count, [0]) if isinstance(count, Value) else count
        return self.cast(self.Range(0, limit, 1), dtype)

    def along(self, vector: Value, axis: int, rank: int) -> Value:
        """A vector, laid along one of `rank` axes."""
        return self.Reshape(vector, [-1 if each == axis % rank else 1 for each in range(rank)])

    def sizes(self, x: Value) -> list[Value]:
        return [self.size(x, axis) for axis in range(self.rank(x))]

    def product(self, sizes: Sequence[Value]) -> Value:
        return functools.reduce(self.Mul, sizes or [self.shape(1)])

    def take(self, x: Value, indices: Any, axis: int = 0) -> Value:
        """Gather, for indices that are never negative."""
        if isinstance(indices, Value) and constant_value(indices) is None:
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
        results = self._apply(_rules(RAISINGS, opset, op_type), op_type, inputs, attrs, count)
        results = results or self.call(op_type, *inputs, outputs=count, **attrs)
        return [results] if isinstance(results, Value) else results

    def emit(self, op_type: str, inputs: Inputs, attrs: dict[str, Any], count: int) -> Sequence[Value]:
        target, restriction = self.target, self.target.restriction(PendingNode(op_type, inputs, attrs, count))
        rules = _rules(LOWERINGS, target.opset, op_type)
        if restriction and restriction.remedy:
            rules = [restriction.remedy]
        elif restriction or (isinstance(target, EngineTarget) and op_type not in target.kernels):
            rules = _rules(DECOMPOSITIONS, target.opset, op_type) + ([] if restriction else rules)
        if results := self._apply(rules, op_type, inputs, attrs, count):
            return results
        if restriction:
            return self.expand(op_type, inputs, attrs, count) or self._decline(op_type, restriction.reason)
        return self._fit(op_type, inputs, attrs, count)

    def loop(self, count: Value, states: Sequence[Value], step: Callable[..., Sequence[Value]]) -> Sequence[Value]:
        """Calls `step(op, turn, *states)` for the new states, and then for what is stacked over the turns."""
        turn, going = (Value(type=ir.TensorType(dtype), shape=ir.Shape([])) for dtype in (T.INT64, T.BOOL))
        carried = [Value(type=state.type, shape=state.shape) for state in states]
        body = ir.Graph([turn, going, *carried], [], nodes=[end := self.like_anchor("Identity", [going])], name="body")
        end.outputs[0].type, end.outputs[0].shape = going.type, going.shape
        inner = LoweringBuilder(end, self.target)
        results = [inner.copy(x) for x in step(inner, turn, *carried)]
        body.outputs.extend([end.outputs[0], *results])
        node = self.like_anchor("Loop", [self.Squeeze(count, [0]), None, *states], {"body": body}, len(results))
        self.anchor.prepend(node)
        for index, (output, result) in enumerate(zip(node.outputs, results)):
            stacked = (
                [] if index < len(states) else [None if (fixed := constant_value(count)) is None else fixed.item()]
            )
            output.type = result.type
            output.shape = None if result.shape is None else ir.Shape([*stacked, *result.shape])
        return node.outputs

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

    def _decline(self, op_type: str, reason: str) -> NoReturn:
        self.refuse(reason if op_type == self.anchor.op_type else f"it needs {op_type}, and {reason}")

    def _apply(
        self, rules: Sequence[Rule], op_type: str, inputs: Inputs, attrs: dict[str, Any], count: int
    ) -> Sequence[Value] | None:
        outer = self.op_type, self.count
        try:
            for rule in rules:
                self.op_type, self.count = op_type, count
                if (results := rule(self, *inputs, **attrs)) is not None:
                    return [results] if isinstance(results, Value) else results
        finally:
            self.op_type, self.count = outer
        return None

    def _fit(self, op_type: str, inputs: Inputs, attrs: dict[str, Any], count: int) -> Sequence[Value]:
        target = self.target
        if target.why_illegal(op_type, inputs, attrs, count) and target.has(op_type):
            attrs = self._plain_attributes(op_type, inputs, attrs)
            if (widened := self._widened(op_type, inputs, attrs, count)) is not None:
                return widened
        if (reason := target.why_illegal(op_type, inputs, attrs, count)) is None:
            return self.insert(op_type, inputs, attrs, count, target.opset)
        return self.expand(op_type, inputs, attrs, count) or self._decline(op_type, reason)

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
            carrier = next((dtype for dtype in self.target.wider_types(x.type.dtype) if dtype in allowed), None)
            if carrier is None or op_type == "Cast":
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
