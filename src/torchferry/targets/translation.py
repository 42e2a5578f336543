"""Rewrites a lowered graph in an engine's own operators, node by node.

After lowering, the engine has a kernel for every node, but the nodes are still spelled as in ONNX. The engine has
other names, takes as an input what ONNX has as an attribute, and sometimes needs several operators for one. A rule
for each operator bridges that:

    @rules("Transpose")
    def transpose(tf: EngineBuilder, x: Value, *, perm: Sequence[int]) -> Value:
        return tf.Transpose(x, int32(perm))

turns `y = Transpose<perm=[1, 0]>(x)` into `y = engine::Transpose(x, [1, 0])`. The result is still an `onnx_ir` graph,
so each format's writer only has to serialize it.

What stays true:

- Nodes are translated in the graph's order, so the inputs that a rule gets come from nodes that are translated.
- A new node has the name and the source line of the node that it replaces.
- A rule's new results get the type and shape of the outputs that they replace. There is no shape inference for an
  engine's operators, so the values inside a rule have only the types and shapes that the rule gives them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing, operators, tied_weights
from torchferry.graph.builder import Builder, Value, constant, constant_value
from torchferry.lower import OpsetTarget
from torchferry.lower.builder import NoEquivalent
from torchferry.lower.legaliser import no_equivalent_error

T = ir.DataType
Rule = Callable[..., Any]
Results = Value | Sequence[Value]

#: The domain of translated nodes. Many of them have the name of an ONNX operator, but another signature.
ENGINE_DOMAIN = "engine"

#: These have no rule. Each format's writer handles them itself.
STRUCTURAL_OPS = ("Identity", "If", "While")

#: Casts that count as lossless, so that a further cast may start from their input.
_LOSSLESS_CASTS = {
    (T.INT32, T.INT64),
    (T.INT32, T.DOUBLE),
    (T.FLOAT, T.DOUBLE),
    (T.FLOAT16, T.FLOAT),
}


class Rules(dict[str, Rule]):
    """The translation rules of one engine, by ONNX operator. Calling the table gives a decorator that adds a rule.

    A rule gets an `EngineBuilder`, the node's inputs, and the node's attributes as keywords.
    """

    def __call__(self, *op_types: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self.update(dict.fromkeys(op_types, rule))
            return rule

        return register

    def rename(self, **engine_names: str) -> None:
        """Adds rules for operators that differ from the engine's only in their name."""
        for op_type, engine_name in engine_names.items():
            self[op_type] = functools.partial(_call_as, engine_name)

    def keep(self, op_types: str) -> None:
        """Adds rules for operators that the engine has under the same name. The names are separated by spaces."""
        self.rename(**{op_type: op_type for op_type in op_types.split()})


def _call_as(engine_name: str, builder: EngineBuilder, /, *inputs: Value | None, **attrs: Any) -> Value:
    return builder.call(engine_name, *inputs, **attrs)


class EngineBuilder:
    """Inserts an engine's nodes, written as calls such as `tf.Relu6(x)`, in front of the node being translated.

    `translate` makes one for each node.
    """

    def __init__(self, anchor: ir.Node, target: OpsetTarget) -> None:
        self.target = target
        #: The node being translated, its operator and its first output.
        self.anchor = anchor
        self.op_type = anchor.op_type
        self.result = anchor.outputs[0]

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.call, op_type)

    def call(
        self,
        op_type: str,
        *inputs: Any,
        outputs: int = 1,
        dtype: ir.DataType | None = None,
        shape: Any = ...,
        **attrs: Any,
    ) -> Any:
        """Inserts one node, and returns its output, or all of them if it has several.

        Outputs have the type and shape of the first input that is a Value, unless `dtype` or `shape` is given.
        `shape=None` means an unknown rank. Python numbers among the inputs take the type of that first input too.
        """
        first = next((x for x in inputs if isinstance(x, Value)), Value())
        operands = [_as_operand(x, first.dtype) for x in inputs]
        node = Builder(self.anchor).like_anchor(op_type, operands, attrs, outputs)
        node.domain = ENGINE_DOMAIN
        self.anchor.prepend(node)
        for output in node.outputs:
            output.dtype = dtype or first.dtype or T.UNDEFINED
            if shape is ...:
                output.shape = first.shape
            elif shape is not None:
                output.shape = ir.Shape(shape)
        return node.outputs[0] if outputs == 1 else node.outputs

    def rank(self, x: Value) -> int:
        if x.shape is None:
            raise NoEquivalent("the rank of its input is not known")
        return len(x.shape)

    def axis(self, x: Value, axis: int) -> int:
        """Returns an axis of `x` counted from the front."""
        return axis if axis >= 0 else axis + self.rank(x)

    def cast(self, x: Value, dtype: ir.DataType) -> Value:
        """Returns `x` in this type. It folds a constant, and looks through a lossless cast that produced `x`."""
        if x.dtype != dtype:
            x = _before_lossless_cast(x)
        array = constant_value(x)
        if array is not None:
            return constant(array.astype(dtype.numpy()))
        if x.dtype == dtype:
            return x
        return self.Cast(x, dtype=dtype)


def _as_operand(given: Any, dtype: ir.DataType | None) -> Value | None:
    if given is None or isinstance(given, Value):
        return given
    if isinstance(given, np.ndarray):
        return constant(given)
    return constant(operators.literal(given, dtype))


def cast_input(x: Value) -> Value | None:
    """Returns the value that `x` was cast from, or None if it does not come from a Cast."""
    producer = x.producer()
    if producer is None or producer.op_type != "Cast":
        return None
    return producer.inputs[0]


def _before_lossless_cast(x: Value) -> Value:
    original = cast_input(x)
    if original is not None and (original.dtype, x.dtype) in _LOSSLESS_CASTS:
        return original
    return x


def constant_list(value: Value) -> list[Any]:
    """Returns the elements of a value that must be a constant, as a flat list."""
    array = constant_value(value)
    assert array is not None
    return list(array.ravel().tolist())


def int32(numbers: Any) -> np.ndarray:
    return np.array(numbers, np.int32)


def translate(model: ir.Model, target: OpsetTarget, rule: Callable[[EngineBuilder, ir.Node], Results | None]) -> None:
    """Replaces each node, in subgraphs too, by what `rule` returns for it. Where that is None, the node stays."""
    for node in list(model.graph.all_nodes()):
        try:
            results = rule(EngineBuilder(node, target), node)
        except NoEquivalent as reason:
            raise no_equivalent_error(node, target, str(reason)) from None
        if isinstance(results, Value):
            _replace(node, [results])
        elif results is not None:
            _replace(node, results)
    editing.clean_up(model)
    tied_weights.merge_identical(model.graph)


def _replace(node: ir.Node, results: Sequence[Value]) -> None:
    for old, new in zip(node.outputs, results):
        is_new = constant_value(new) is None and new not in node.inputs and not new.uses()
        if is_new:
            new.type = old.type
            new.shape = old.shape
    editing.replace(node, results, keep_types=False)
