"""The builder with which rules write nodes, and which lowers each of those nodes in turn.

A rule writes canonical (opset 18) nodes, whatever the target is, so that each decomposition is written only once. For
opset 9, `op.Round(x)` inserts no Round: it runs the rule for Round, whose calls of `op.Floor` and `op.Where` come back
here, until only nodes that the target accepts are left.

A node goes through these steps, and stops at the first that yields a result:

1. If its inputs are constants, it is folded. If one may be empty, it may start again with a spare row.
2. The rules for its operator are tried, or else the remedy of the restriction that it violates.
3. It is inserted, if it fits the target's signature. To make it fit, attributes that have their default value are
   dropped, negative axes are counted from the front, and inputs are cast to a type that the operator takes. A node that
   violates a restriction skips this step.
4. The operator's function body from the ONNX specification is inlined.
5. It is refused with `NoEquivalent`.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from torchferry.graph import operators
from torchferry.graph.builder import Builder, NodeCache, Value, constant_value, is_size
from torchferry.lower import empty_tensors
from torchferry.lower.registry import LOWERINGS, ONNX_DECOMPOSITIONS, UPGRADES, Rule, find_rules
from torchferry.lower.target import EngineTarget, Inputs, OpsetTarget, PendingNode, Restriction, has_negative_axis

#: A number that is either known now, or computed by the graph as a vector of one element.
IntOrValue = int | Value

#: A key in the `meta` of a node that has been replaced, and whose replacement computes float64 data in float32.
LOSES_FLOAT64 = "loses_float64"


class NoEquivalent(Exception):
    """The target cannot express a node.

    The message is a clause that completes "X has no equivalent there, as ...", such as "its 'axes' must be a constant".
    """


class LoweringBuilder(Builder):
    """Writes the replacement of one node, the anchor, in nodes that the target accepts.

    One is made for each node that is rewritten. It is the `op` that rules receive, and so do users' functions for
    `torchferry.expands` and `Editor.replace`. Throughout the rules, a *size* is an int64 vector of one element.
    """

    def __init__(self, anchor: ir.Node, target: OpsetTarget, cache: NodeCache | None = None) -> None:
        super().__init__(anchor, cache)
        self.target = target
        #: The operator of the node whose rule is running. Rules nest, so this is not always the anchor's.
        self.op_type = anchor.op_type
        #: The number of outputs of the node whose rule is running.
        self.output_count = len(anchor.outputs)

    # What a rule demands of its inputs

    def refuse(self, reason: str) -> NoReturn:
        """Gives up on the anchor. See `NoEquivalent` for the wording of the reason."""
        raise NoEquivalent(reason)

    def rank(self, x: Value) -> int:
        """Returns the rank of x, and refuses the node if that is not known."""
        if x.shape is None:
            self.refuse("the rank of its input is not known")
        return len(x.shape)

    def require_constant(self, value: Value, name: str) -> Any:
        """Returns a constant as a Python number or list. Otherwise it refuses the node, and calls the input `name`."""
        array = constant_value(value)
        if array is None:
            self.refuse(f"its '{name}' must be a constant")
        return array.tolist()

    def note_float32_for_float64(self) -> None:
        """Records, for a warning, that the anchor is computed in float32 where it has float64.

        Arithmetic on sizes does not count: its result ends as a float32, or `ROUNDED_SIZE` keeps it exact.
        """
        inputs = [x for x in self.anchor.inputs if x is not None]
        has_float64 = any(x.dtype == DataType.DOUBLE for x in (*inputs, *self.anchor.outputs))
        if has_float64 and not all(map(is_size, (*inputs, *self.anchor.outputs))):
            self.anchor.meta[LOSES_FLOAT64] = True

    # Idioms that many rules use

    def arange(self, count: IntOrValue, dtype: DataType | None = DataType.INT64) -> Value:
        """Returns the vector 0, 1, ..., count - 1."""
        limit = self.Squeeze(count, [0]) if isinstance(count, Value) else count
        return self.cast(self.Range(0, limit, 1), dtype)

    def along_axis(self, vector: Value, axis: int, rank: int) -> Value:
        """Reshapes a vector so that it broadcasts along one axis of a tensor of this rank."""
        return self.Reshape(vector, [-1 if other == axis % rank else 1 for other in range(rank)])

    def arange_along_axis(self, count: Value, axis: int, rank: int) -> Value:
        """Returns 0, 1, ..., count - 1, shaped to broadcast along one axis of a tensor of this rank."""
        return self.along_axis(self.arange(count), axis, rank)

    def sizes(self, x: Value) -> list[Value]:
        """Returns the size of each axis of x."""
        return [self.size(x, axis) for axis in range(self.rank(x))]

    def product(self, factors: Sequence[Value]) -> Value:
        """Multiplies values, usually sizes. The product of none is the size 1."""
        if not factors:
            return self.shape(1)
        return functools.reduce(self.Mul, factors)

    def take(self, x: Value, indices: Any, axis: int = 0) -> Value:
        """A Gather whose computed indices the caller knows not to be negative, so no nodes are spent to wrap them."""
        if isinstance(indices, Value) and constant_value(indices) is None:
            return self.native("Gather", x, indices, axis=axis)
        return self.Gather(x, indices, axis=axis)

    def loop(self, trip_count: Value, states: Sequence[Value], step: Callable[..., Sequence[Value]]) -> Sequence[Value]:
        """Writes a Loop, and returns its final states followed by its scan outputs.

        `step(op, iteration, *states)` writes the body. It returns the next states, followed by the values to stack.
        """
        body = self._loop_body(states, step)
        results = body.outputs[1:]  # The first is the condition.
        inputs = [self.Squeeze(trip_count, [0]), None, *states]
        node = self.like_anchor("Loop", inputs, {"body": body}, len(results))
        self.anchor.prepend(node)

        known_count = constant_value(trip_count)
        length = None if known_count is None else known_count.item()
        for index, (output, result) in enumerate(zip(node.outputs, results)):
            output.type = result.type
            if result.shape is not None:
                stacked_axis = [] if index < len(states) else [length]
                output.shape = ir.Shape([*stacked_axis, *result.shape])
        return node.outputs

    def _loop_body(self, states: Sequence[Value], step: Callable[..., Sequence[Value]]) -> ir.Graph:
        iteration = Value(type=ir.TensorType(DataType.INT64), shape=ir.Shape([]))
        condition = Value(type=ir.TensorType(DataType.BOOL), shape=ir.Shape([]))
        carried = [Value(type=state.type, shape=state.shape) for state in states]
        # This node passes the condition through, and is the anchor in front of which the body is written.
        last_node = self.like_anchor("Identity", [condition])
        next_condition = last_node.outputs[0]
        body = ir.Graph([iteration, condition, *carried], [], nodes=[last_node], name="body")
        next_condition.type = condition.type
        next_condition.shape = condition.shape

        body_op = LoweringBuilder(last_node, self.target)
        results = [body_op.copy(x) for x in step(body_op, iteration, *carried)]
        body.outputs.extend([next_condition, *results])
        return body

    # The three ways to write a node: in the canonical signature, in the target's, and in that of any opset

    def emit(self, op_type: str, inputs: Inputs, attrs: dict[str, Any], count: int) -> Sequence[Value]:
        """Lowers a canonical node. A call such as `op.Mul(x, y)` arrives here unless it was folded."""
        node = PendingNode(op_type, inputs, attrs, count)
        if empty_tensors.needs_spare_rows(node, self.target):
            results = empty_tensors.with_spare_rows(self, node)
            if results:
                return results
        restriction = self.target.violated_restriction(node)
        results = self._try_rules(self._rules_for(op_type, restriction), node)
        if results:
            return results
        if restriction is not None:
            return self._inline_or_refuse(node, restriction.reason)
        return self._fit_to_target(node)

    def native(self, op_type: str, *inputs: Any, outputs: int = 1, **attrs: Any) -> Any:
        """Writes a node in the signature of the target's opset, bypassing its rules and restrictions.

        A rule uses this to write its own operator without being called again.
        """
        operands = self.operands(op_type, inputs, self.target.opset)
        results = self._fit_to_target(PendingNode(op_type, operands, _without_none(attrs), outputs))
        return results[0] if outputs == 1 else results

    def call_at_opset(
        self, op_type: str, inputs: Inputs, attrs: dict[str, Any], count: int, opset: int
    ) -> Sequence[Value]:
        """Writes a node that is given in the signature of `opset`: upgrades it to canonical form, and lowers that."""
        results = self._try_rules(find_rules(UPGRADES, op_type, opset), PendingNode(op_type, inputs, attrs, count))
        if results:
            return results
        return _as_sequence(self.call(op_type, *inputs, outputs=count, **attrs))

    # Rules

    def _rules_for(self, op_type: str, restriction: Restriction | None) -> list[Rule]:
        opset = self.target.opset
        if restriction is not None:
            return [restriction.remedy] if restriction.remedy else find_rules(ONNX_DECOMPOSITIONS, op_type, opset)
        lowerings = find_rules(LOWERINGS, op_type, opset)
        if isinstance(self.target, EngineTarget) and op_type not in self.target.kernels:
            return find_rules(ONNX_DECOMPOSITIONS, op_type, opset) + lowerings
        return lowerings

    def _try_rules(self, rules: Sequence[Rule], node: PendingNode) -> Sequence[Value] | None:
        """Returns the results of the first rule that does not pass on the node."""
        outer_op_type = self.op_type
        outer_count = self.output_count
        self.op_type = node.op_type
        self.output_count = node.output_count
        try:
            for rule in rules:
                results = rule(self, *node.inputs, **node.attrs)
                if results is not None:
                    return _as_sequence(results)
            return None
        finally:
            self.op_type = outer_op_type
            self.output_count = outer_count

    # Nodes that no rule takes

    def _fit_to_target(self, node: PendingNode) -> Sequence[Value]:
        """Inserts a node, after adapting its attributes and types to the target's signature if need be."""
        reason = self.target.why_illegal(node)
        if reason is not None and self.target.has(node.op_type):
            node = self._without_unknown_defaults(node)
            node = self._without_negative_axes(node)
            results = self._compute_in_supported_dtype(node)
            if results is not None:
                return results
            reason = self.target.why_illegal(node)
        if reason is not None:
            return self._inline_or_refuse(node, reason)
        return self.insert(node.op_type, node.inputs, dict(node.attrs), node.output_count, self.target.opset)

    def _without_unknown_defaults(self, node: PendingNode) -> PendingNode:
        """Drops the attributes that the target's signature lacks, where they have their default value."""
        accepted = operators.schema(node.op_type, self.target.opset).attributes
        defaults = _default_attributes(node)
        attrs = {
            name: value
            for name, value in node.attrs.items()
            if name in accepted or not np.array_equal(value, defaults.get(name, ()))
        }
        return dataclasses.replace(node, attrs=attrs)

    def _without_negative_axes(self, node: PendingNode) -> PendingNode:
        """Counts axes from the front, as opsets before 11 require."""
        if self.target.opset >= 11 or node.input(0) is None or not has_negative_axis(node.attrs):
            return node
        reference = node.x
        if node.op_type == "Concat":  # Its inputs all have one rank, so any of them can tell it.
            reference = next((x for x in node.inputs if x and x.shape is not None), reference)
        rank = self.rank(reference)
        attrs = dict(node.attrs)
        if node.op_type == "Unsqueeze":  # Its axes are those of the result.
            rank += len(attrs["axes"])
        if "axis" in attrs:
            attrs["axis"] %= rank
        else:
            attrs["axes"] = [axis % rank for axis in attrs["axes"]]
        return dataclasses.replace(node, attrs=attrs)

    def _compute_in_supported_dtype(self, node: PendingNode) -> Sequence[Value] | None:
        """Works round the first input whose type the operator does not take. Returns None if there is none to mend."""
        schema = operators.schema(node.op_type, self.target.opset)
        for index, x in enumerate(node.inputs[: schema.max_input]):
            allowed = self.target.allowed_dtypes(node.op_type, index)
            if x is None or not isinstance(x.type, ir.TensorType) or x.dtype in allowed:
                continue
            substitutes = [dtype for dtype in self.target.substitute_dtypes(x.type.dtype) if dtype in allowed]
            if not substitutes or node.op_type == "Cast":
                return None
            return self._with_casts(node, index, original=x.type.dtype, substitute=substitutes[0])
        return None

    def _with_casts(self, node: PendingNode, index: int, original: DataType, substitute: DataType) -> list[Value]:
        """Casts input `index` and all inputs that share its type variable, and casts the outputs that share it back."""
        if original == DataType.DOUBLE:
            self.note_float32_for_float64()
        opset = self.target.opset
        type_variable, _ = operators.input_type(node.op_type, index, opset)
        inputs = list(node.inputs)
        for position, x in enumerate(node.inputs):
            if x is not None and operators.input_type(node.op_type, position, opset)[0] == type_variable:
                inputs[position] = self.cast(x, substitute)

        results = list(self._fit_to_target(dataclasses.replace(node, inputs=inputs))[: node.output_count])
        formal_outputs = operators.schema(node.op_type, opset).outputs
        for position, result in enumerate(results):
            formal = formal_outputs[min(position, len(formal_outputs) - 1)]  # The last may be variadic.
            if formal.type_str == type_variable:
                results[position] = self.cast(result, original)
        return results

    def _inline_or_refuse(self, node: PendingNode, reason: str) -> Sequence[Value]:
        results = self._inline_function_body(node)
        if results:
            return results
        if node.op_type != self.anchor.op_type:
            reason = f"it needs {node.op_type}, and {reason}"
        self.refuse(reason)

    def _inline_function_body(self, node: PendingNode) -> Sequence[Value] | None:
        """Writes ONNX's definition of the operator in terms of others, if it has one that is free of control flow."""
        input_types = [(x.dtype, x.shape) if x and x.type else None for x in node.inputs]
        body = operators.function_body(node.op_type, input_types, node.attrs, node.output_count)
        if body is None:
            return None
        # Maps each value of the body to ours. An optional input that is left out maps to None.
        values = dict(zip(body.inputs, itertools.chain(node.inputs, itertools.repeat(None))))
        caller_attrs = {**_default_attributes(node), **node.attrs}
        for inner in body:
            attrs = _resolve_attributes(inner, caller_attrs)
            if any(isinstance(value, ir.Graph) for value in attrs.values()):
                return None
            if any(x is not None and x not in values for x in inner.inputs):
                return (
                    None  # ONNX's definition reads a value that it does not compute, as one form of Attention's does.
                )
            operands = [None if x is None else values[x] for x in inner.inputs]
            results = self.call_at_opset(inner.op_type, operands, attrs, len(inner.outputs), body.opset_imports[""])
            values.update(zip(inner.outputs, results))
        outputs: list[Any] = [values[output] for output in body.outputs[: node.output_count]]
        return outputs


def _resolve_attributes(node: ir.Node, caller_attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the attributes of a node in a function body, with references replaced by the caller's values."""
    attrs = operators.attribute_values(node)
    for name, attribute in node.attributes.items():
        if attribute.ref_attr_name:
            attrs[name] = caller_attrs.get(attribute.ref_attr_name)
    return _without_none(attrs)


def _default_attributes(node: PendingNode) -> dict[str, Any]:
    return operators.default_attributes(node.op_type, operators.defining_opset(node.op_type, node.attrs))


def _without_none(attrs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attrs.items() if value is not None}


def _as_sequence(results: Value | Sequence[Value]) -> Sequence[Value]:
    return [results] if isinstance(results, Value) else results
