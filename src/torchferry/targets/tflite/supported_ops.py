"""The operators, types and forms that LiteRT's built-in kernels run on a CPU."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from torchferry.lower import elementary
from torchferry.lower import restrictions as shared
from torchferry.lower.target import FAILS_ON_EMPTY, PendingNode, Restriction, kernel_table
from torchferry.targets.int32 import fits_int32
from torchferry.targets.tensorflow import restrictions
from torchferry.targets.tensorflow.restrictions import ARITHMETIC_OPS, FLOAT_OPS, INTEGERS, MOVEMENT_OPS, SMALL_TYPES
from torchferry.targets.tflite import suppression

T = ir.DataType

_KERNELS = restrictions.COMMON_KERNELS | kernel_table(
    (MOVEMENT_OPS, {T.FLOAT, T.BOOL, *INTEGERS}),
    (f"{ARITHMETIC_OPS} ScatterND", {T.FLOAT, *INTEGERS}),
    (f"{FLOAT_OPS} Gelu HardSwish PRelu", {T.FLOAT}),
    ("Cast", {T.FLOAT16, T.FLOAT, T.DOUBLE, T.UINT16, *INTEGERS, *SMALL_TYPES}),
)

#: The XNNPACK delegate claims operators on more axes than this, and then fails on them.
XNNPACK_RANK = 6

#: On an empty tensor, the XNNPACK delegate rejects some of these, and leaves the result's shape undefined for others.
_FAILS_ON_EMPTY = {
    *("AveragePool", "Conv", "ConvTranspose", "DepthToSpace", "MaxPool", "Resize", "SpaceToDepth"),
    *("LogSoftmax", "MatMul", "Pad", "Softmax", "TopK"),
}

#: XNNPACK approximates Exp and Log for finite numbers only. The other operators are written with those two.
_NON_FINITE_FAULTS = {
    **dict.fromkeys(["Exp", "Cosh", "Atanh"], "gives 0 for NaN"),
    **dict.fromkeys(["Log", "Acosh", "Asinh", "ReduceLogSumExp"], "gives a finite number for infinity and NaN"),
}


def _needs_int64(node: PendingNode) -> bool:
    """Whether the node computes on int64 values that are not known to fit int32."""
    return node.x.dtype == T.INT64 and not all(fits_int32(x) for x in node.inputs if x is not None)


LITE = restrictions.LiteTarget(
    restrictions.OPSET,
    "TFLite",
    _KERNELS,
    [
        *restrictions.NORMALIZING_RESTRICTIONS,
        *shared.rank_limits(broadcast=5, slice_=5, pad=5, transpose=6),
        *shared.rank_limits_of_other_operators(XNNPACK_RANK),
        restrictions.GROUPED_CONV_3D,
        *restrictions.COMMON_RESTRICTIONS,
        Restriction(["Div"], "it takes no int64", _needs_int64, elementary.long_division),
        Restriction(["Abs", "Sign", "ArgMax", "ArgMin"], "it takes no int64", _needs_int64),
        Restriction(["Split"], "it takes floats", lambda node: node.x.dtype != T.FLOAT),
        Restriction(["PRelu"], "its slope is a constant", lambda node: node.has_non_constant(1) or node.rank > 4),
        shared.ROUNDED_SIZE,
        suppression.BOXES_NEED_AREA,
    ],
    fails_on_empty=FAILS_ON_EMPTY | _FAILS_ON_EMPTY,
    non_finite_faults=_NON_FINITE_FAULTS,
)

#: For a graph in which `own_scales.keep_roundings` has left only the QDQ nodes that TFLite can take.
LITE_WITH_ROUNDINGS = dataclasses.replace(
    LITE, kernels=_KERNELS | kernel_table(("QuantizeLinear", {T.FLOAT}), ("DequantizeLinear", {T.INT8}))
)
