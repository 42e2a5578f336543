"""Rules for nodes that change nothing, or that another node makes needless.

`x + 0.0` is not among them, as it turns -0.0 into 0.0, and `x * 0` is not either, as x may be infinite.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import Value, constant, constant_value
from torchferry.optimize.cleanup.rewriter import Rewriter, integers, producer, simplifies
from torchferry.optimize.cleanup.shape_rules import BROADCASTING

#: The second operand with which an operator gives its first.
_NEUTRAL = {"Add": -0.0, "And": True, "Div": 1, "Mul": 1, "Or": False, "Pow": 1, "Sub": 0.0}
_COMMUTATIVE = ("Add", "And", "Mul", "Or")
#: A larger constant is a weight, and is not read to see whether it is uniform.
_LARGEST_UNIFORM = 16 * 1024


@simplifies("Identity")
def identity(op: Rewriter, x: Value) -> Value:
    return x


@simplifies("Dropout")
def inference_dropout(
    op: Rewriter, x: Value, ratio: Value | None = None, training: Value | None = None, **_: Any
) -> Value | None:
    return x if training is None or integers(training) == [False] else None


@simplifies("Cast")
def cast(op: Rewriter, x: Value, *, to: int, **attrs: Any) -> Value | None:
    """A Cast to the same type goes, and so does an earlier one that loses nothing."""
    if x.dtype == to:
        return x
    earlier = producer(x, "Cast")
    if earlier is None or not _widens(earlier.inputs[0].dtype, x.dtype):
        return None
    source = earlier.inputs[0]
    if source.dtype == to:
        return source
    return op.Cast(source, to=to) if _widens(source.dtype, ir.DataType(to)) else None


def _widens(source: ir.DataType | None, target: ir.DataType | None) -> bool:
    """Whether the target holds every value of the source. NumPy says so of int64 and float64 too."""
    if source is None or target is None or source.is_string() or target.is_string():
        return False
    are_plain = source.numpy().isbuiltin == 1 and target.numpy().isbuiltin == 1
    return are_plain and source.bitwidth <= 32 and np.can_cast(source.numpy(), target.numpy())


@simplifies(*_NEUTRAL)
def neutral_operand(op: Rewriter, a: Value, b: Value) -> Value | None:
    op_type = op.anchor.op_type
    orders = [(a, b), (b, a)] if op_type in _COMMUTATIVE else [(a, b)]
    for x, operand in orders:
        if _is_filled_with(operand, _NEUTRAL[op_type]) and _broadcasts_to(op, operand, x):
            return x
    return None


def _is_filled_with(value: Value, number: float) -> bool:
    """Compares bits, so that the two zeros differ."""
    if value.const_value is None or value.const_value.size > _LARGEST_UNIFORM:
        return False
    array = value.const_value.numpy()
    return array.tobytes() == np.full_like(array, number).tobytes()


def _broadcasts_to(op: Rewriter, operand: Value, x: Value) -> bool:
    return op.shapes.dims(operand) == () or op.keeps_shape_of(x)


@simplifies("Not")
def double_negation(op: Rewriter, x: Value) -> Value | None:
    earlier = producer(x, "Not")
    return None if earlier is None else earlier.inputs[0]


@simplifies("Where")
def where(op: Rewriter, condition: Value, a: Value, b: Value) -> Value | None:
    for outcome, chosen in ((True, a), (False, b)):
        if _is_filled_with(condition, outcome) and op.keeps_shape_of(chosen):
            return chosen
    negation = producer(condition, "Not")
    if negation is not None:
        return op.Where(negation.inputs[0], b, a)
    return None


@simplifies("Relu")
def relu_of_relu(op: Rewriter, x: Value) -> Value | None:
    return x if producer(x, "Relu") else None


@simplifies("Expand", "Tile")
def same_shape(op: Rewriter, x: Value, _: Value) -> Value | None:
    return x if op.keeps_shape_of(x) else None


@simplifies("Concat", "Max", "Min", "Sum")
def single_operand(op: Rewriter, *inputs: Value, **_: Any) -> Value | None:
    return inputs[0] if len(inputs) == 1 else None


@simplifies("Split")
def single_piece(op: Rewriter, x: Value, *_: Any, **__: Any) -> Value | None:
    return x if len(op.anchor.outputs) == 1 else None


@simplifies("Pad")
def no_padding(op: Rewriter, x: Value, pads: Value, *_: Any, **__: Any) -> Value | None:
    return x if _is_filled_with(pads, 0) else None


@simplifies(*BROADCASTING)
def expanded_operand(op: Rewriter, *inputs: Value, **attrs: Any) -> Value | None:
    """An operand need not be expanded to a shape that the operator broadcasts it to anyway."""
    for index, x in enumerate(inputs):
        expansion = producer(x, "Expand")
        if expansion is None:
            continue
        operands = [*inputs[:index], expansion.inputs[0], *inputs[index + 1 :]]
        shapes: list[Any] = [op.shapes.dims(operand) for operand in operands]
        if None not in shapes and tuple(op.shapes.symbols.broadcast(*shapes)) == op.result_dims:
            return op.call(op.anchor.op_type, *operands, **attrs)
    return None


@simplifies(*BROADCASTING, "Cast", "Ceil", "Clip", "Floor", "Neg", "Not", "Sqrt")
def arithmetic_on_vectors(op: Rewriter, *inputs: Value, **attrs: Any) -> Value | None:
    """Computes with vectors of one element in place of scalars that were squeezed out of them.

    Sizes are read from vectors and end in vectors, so the Squeeze moves on until an Unsqueeze cancels it.
    """
    count = 1 if op.anchor.op_type == "Clip" else len(inputs)  # Clip's bounds must stay scalars.
    if op.result_dims != () or not any(producer(x, "Squeeze") for x in inputs[:count]):
        return None
    vectors = [_as_vector(op, x) for x in inputs[:count]]
    if None in vectors:
        return None
    return op.Squeeze(op.call(op.anchor.op_type, *vectors, *inputs[count:], **attrs), [0])


def _as_vector(op: Rewriter, scalar: Value) -> Value | None:
    array = constant_value(scalar)
    if array is not None:
        return constant(array.reshape(1))
    squeeze = producer(scalar, "Squeeze")
    if squeeze is not None and op.shapes.dims(squeeze.inputs[0]) == (1,):
        return squeeze.inputs[0]
    return None
