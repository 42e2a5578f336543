"""Rewrites a lowered graph in an engine's own operators, node by node."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph import editing, operators
from torchferry.graph.builder import Builder, Value, constant, constant_value
from torchferry.lower import OpsetTarget
from torchferry.lower.legaliser import refusal
from torchferry.lower.rules import NoEquivalent

T = ir.DataType
Rule = Callable[..., Any]
DOMAIN = "engine"

#: Casts that lose nothing, so that a further cast may start from what they were given.
_EXACT = {(T.INT32, T.INT64), (T.INT32, T.DOUBLE), (T.INT64, T.DOUBLE), (T.FLOAT, T.DOUBLE), (T.FLOAT16, T.FLOAT)}


class Rules(dict[str, Rule]):
    """By ONNX operator. A rule gets a `Writer`, the node's inputs, and its attributes as keywords."""

    def __call__(self, *op_types: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self.update(dict.fromkeys(op_types, rule))
            return rule

        return register

    def rename(self, **names: str) -> None:
        """For operators that differ in their name alone."""
        for op_type, name in names.items():
            self[op_type] = lambda out, *inputs, name=name, **attrs: out.call(name, *inputs, **attrs)


class Writer:
    """Writes the engine's nodes as calls. A result is like the first input, unless `dtype` or `shape` say otherwise."""

    def __init__(self, anchor: ir.Node, target: OpsetTarget) -> None:
        self.target = target
        self.anchor, self.op_type, self.result = anchor, anchor.op_type, anchor.outputs[0]

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.call, op_type)

    def call(
        self, op_type: str, *inputs: Any, outputs: int = 1, dtype: Any = None, shape: Any = ..., **attrs: Any
    ) -> Any:
        """A Python number takes the type of the first tensor."""
        first = next((x for x in inputs if isinstance(x, Value)), Value())
        values = [
            x
            if x is None or isinstance(x, Value)
            else constant(x if isinstance(x, np.ndarray) else operators.literal(x, first.dtype))
            for x in inputs
        ]
        node = Builder(self.anchor).like_anchor(op_type, values, attrs, outputs)
        node.domain = DOMAIN
        self.anchor.prepend(node)
        for output in node.outputs:
            output.dtype = dtype or first.dtype or T.UNDEFINED
            output.shape = first.shape if shape is ... else None if shape is None else ir.Shape(shape)
        return node.outputs[0] if outputs == 1 else node.outputs

    def rank(self, x: Value) -> int:
        if x.shape is None:
            raise NoEquivalent("the rank of its input is not known")
        return len(x.shape)

    def axis(self, x: Value, axis: int) -> int:
        return axis if axis >= 0 else axis + self.rank(x)

    def cast(self, x: Value, dtype: ir.DataType) -> Value:
        source = x.producer()
        if source and source.op_type == "Cast" and source.inputs[0] and (source.inputs[0].dtype, x.dtype) in _EXACT:
            x = x if x.dtype == dtype else source.inputs[0]
        if (fixed := constant_value(x)) is not None:
            return constant(fixed.astype(dtype.numpy()))
        return x if x.dtype == dtype else self.Cast(x, dtype=dtype)


def listed(vector: Value) -> list[Any]:
    """The numbers of a constant."""
    fixed = constant_value(vector)
    assert fixed is not None
    return list(fixed.ravel().tolist())


def int32(numbers: Any) -> np.ndarray:
    return np.array(numbers, np.int32)


def translate(
    model: ir.Model, target: OpsetTarget, rule: Callable[[Writer, ir.Node], Sequence[Value] | Value | None]
) -> None:
    """A rule that gives None keeps its node."""
    for node in list(model.graph.all_nodes()):
        try:
            results = rule(Writer(node, target), node)
        except NoEquivalent as reason:
            raise refusal(node, target, str(reason)) from None
        if results is not None:
            results = [results] if isinstance(results, Value) else results
            for old, new in zip(node.outputs, results):
                if constant_value(new) is None and new not in node.inputs and not new.uses():
                    new.type, new.shape = old.type, old.shape
            editing.replace(node, results, keep_types=False)
    editing.clean_up(model)
