"""Computes in float32 where an engine has no arithmetic for a float type.

Casting around each node would round again after every step, and fill the graph with casts. So each result remembers its
float32 form, and the next node reads that. For float16 on an engine without it:

    y = Exp(x)                 y32 = Exp(Cast(x, float32))    y = Cast(y32, float16)    (unused, and removed later)
    z = Neg(y)      becomes    z32 = Neg(y32)                 z = Cast(z32, float16)

Every value of the original graph keeps its type, so graph outputs and subgraphs need no special care.
"""

from __future__ import annotations

from collections.abc import Callable

from onnx_ir import DataType

from torchferry.graph import operators
from torchferry.graph.builder import Builder, Value
from torchferry.lower.arithmetic import is_float
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.restrictions import ROUNDED_SIZE
from torchferry.lower.target import EngineTarget, Inputs, PendingNode

#: The key in a value's `meta` of the float32 value from which it was cast.
_FLOAT32_FORM = "float32_form"


def with_float32_fallback(op: LoweringBuilder, inputs: Inputs, write: Callable[[Inputs], list[Value]]) -> list[Value]:
    """Calls `write` to replace the builder's anchor, with float32 inputs if the target needs that."""
    node = op.anchor
    unsupported = _unsupported_floats(op)
    casts_to_unsupported = node.op_type == "Cast" and node.outputs[0].dtype in unsupported
    if not casts_to_unsupported and not any(x and x.dtype in unsupported for x in inputs):
        return write(inputs)
    pending = PendingNode(node.op_type, inputs, operators.attribute_values(node), 1)
    if op.target.violated_restriction(pending) is ROUNDED_SIZE:
        return write(inputs)  # The remedy of this restriction is exact, or else the node is refused.

    if DataType.DOUBLE in unsupported and not _is_cast_between_floats(op):
        op.note_float32_for_float64()
    float32_inputs = list(inputs)
    for index, x in enumerate(inputs):
        if x is not None and x.dtype in unsupported:
            float32_inputs[index] = x.meta.get(_FLOAT32_FORM) or op.cast(x, DataType.FLOAT)
    if casts_to_unsupported:
        results = [op.cast(x, DataType.FLOAT) for x in float32_inputs if x is not None]
    else:
        results = write(float32_inputs)
    return _cast_back(op, results, unsupported)


def _is_cast_between_floats(op: LoweringBuilder) -> bool:
    """Such a cast, as of a float64 input to float32, gives the same by way of float32."""
    ends = (*op.anchor.inputs, *op.anchor.outputs)
    return op.anchor.op_type == "Cast" and all(x is not None and is_float(x) for x in ends)


def _unsupported_floats(op: LoweringBuilder) -> set[DataType]:
    """Returns the types that the anchor must not compute in. An engine's Add stands for all of its arithmetic."""
    if not isinstance(op.target, EngineTarget) or op.anchor.op_type == "CastLike":
        return set()
    floats = {DataType.FLOAT16, DataType.BFLOAT16, DataType.DOUBLE}
    if op.anchor.op_type == "Cast":  # A cast to half precision rounds, so it must stay.
        floats = {DataType.DOUBLE}
    return floats.difference(op.target.kernels.get("Add", ()))


def _cast_back(op: LoweringBuilder, results: list[Value], unsupported: set[DataType]) -> list[Value]:
    """Casts float32 results to the types of the anchor's outputs. Most of these casts end up unused."""
    # If the target cannot even cast to float64, a plain builder writes the cast, so that an unused one is not refused.
    can_cast = DataType.DOUBLE in op.target.allowed_dtypes("Cast", 0)
    builder = op if can_cast else Builder(op.anchor)
    outputs = []
    for original, result in zip(op.anchor.outputs, results):
        output = builder.cast(result, original.dtype) if original.dtype in unsupported else result
        output.meta[_FLOAT32_FORM] = result
        outputs.append(output)
    return outputs
