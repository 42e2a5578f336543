"""Pooling windows that old opsets cannot describe."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchferry.graph.builder import Value
from torchferry.lower.rules import Lowering, lowers


@lowers("AveragePool", before=19)
@lowers("LpPool", before=18)
@lowers("MaxPool", before=10)
def undilated(op: Lowering, x: Value, *, dilations: Sequence[int] | None = None, **attrs: Any) -> Any:
    return op.call(op.op_type, x, outputs=op.count, **attrs) if dilations and set(dilations) == {1} else None


@lowers("LpPool", before=18)
@lowers("MaxPool", "AveragePool", before=10)
def rounding_up(op: Lowering, x: Value, *, ceil_mode: int = 0, **attrs: Any) -> Any:
    """Rounding the number of windows up is the same as padding the end by one less than the stride."""
    if not ceil_mode or "dilations" in attrs:
        return None
    kernel = attrs["kernel_shape"]
    rank, pads = len(kernel), list(attrs.get("pads", [0] * 2 * len(kernel)))
    if attrs.get("auto_pad", "NOTSET") != "NOTSET" or (attrs.get("count_include_pad") and any(pads)):
        op.refuse("its ceil_mode comes with padding that counts or is automatic")
    for axis, stride in enumerate(attrs.get("strides", [1] * rank)):
        extra = stride - 1
        if pads[axis + rank] + extra >= kernel[axis]:
            # A last window that starts in the padding is dropped, so the padding is never as long as the kernel.
            extra = kernel[axis] - 1 - pads[axis + rank]
        pads[axis + rank] += extra
    attrs.pop("count_include_pad", None)
    return op.call(op.op_type, x, outputs=op.count, **attrs | {"pads": pads})
