"""Floats that an engine has no arithmetic for are computed in float32, from one node to the next."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torchferry.graph import operators
from torchferry.graph.builder import Builder, Value
from torchferry.lower.restrictions import ROUNDED_SIZE
from torchferry.lower.rules import LoweringBuilder, T
from torchferry.lower.target import EngineTarget, Inputs, PendingNode

_SINGLE = "single"


def in_single_precision(op: LoweringBuilder, inputs: Inputs, write: Callable[[Inputs], Sequence[Value]]) -> list[Value]:
    """Each result is also cast back, for what needs its own type. Most of those casts end up unused."""
    node, target = op.anchor, op.target
    lacking = (
        {T.FLOAT16, T.BFLOAT16, T.DOUBLE}.difference(target.kernels["Add"]) if isinstance(target, EngineTarget) else ()
    )
    if node.op_type in ("Cast", "CastLike"):  # one to half precision rounds, and must stay
        lacking = {T.DOUBLE}.intersection(lacking if node.op_type == "Cast" else ())
    if not any(x and x.dtype in lacking for x in (*inputs, *node.outputs[: node.op_type == "Cast"])):
        return list(write(inputs))
    if target.restriction(PendingNode(node.op_type, inputs, operators.attribute_values(node), 1)) is ROUNDED_SIZE:
        return list(write(inputs))  # which is exact, or refused
    singles = [x.meta.get(_SINGLE) or op.cast(x, T.FLOAT) if x and x.dtype in lacking else x for x in inputs]
    is_widening = node.op_type == "Cast" and node.outputs[0].dtype in lacking
    results = [op.cast(x, T.FLOAT) for x in singles if x] if is_widening else write(singles)
    back = op if T.DOUBLE in target.types("Cast", 0) else Builder(node)
    own = [back.cast(new, old.dtype) if old.dtype in lacking else new for old, new in zip(node.outputs, results)]
    for result, single in zip(own, results):
        result.meta[_SINGLE] = single
    return own
