"""The operators, types and forms that TensorFlow runs on a CPU without oneDNN."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from torchferry.lower import convolution
from torchferry.lower import restrictions as shared
from torchferry.lower.target import FAILS_ON_EMPTY, EngineTarget, PendingNode, Restriction, kernel_table
from torchferry.targets.tensorflow import restrictions
from torchferry.targets.tensorflow.restrictions import (
    ARITHMETIC_OPS,
    FLOAT_OPS,
    INTEGERS,
    MOVEMENT_OPS,
    SMALL_TYPES,
    is_depthwise,
)

T = ir.DataType

_KERNELS = restrictions.COMMON_KERNELS | kernel_table(
    (MOVEMENT_OPS, {T.FLOAT16, T.FLOAT, T.DOUBLE, T.UINT16, *INTEGERS, *SMALL_TYPES}),
    (f"{ARITHMETIC_OPS} Equal ScatterND BitwiseAnd BitwiseOr BitwiseXor BitwiseNot", {T.FLOAT, T.DOUBLE, *INTEGERS}),
    (f"{FLOAT_OPS} Acos Acosh Asin Asinh Atanh Cosh Erf IsNaN Sinh Softplus Tan", {T.FLOAT, T.DOUBLE}),
    ("Cast", {T.FLOAT16, T.BFLOAT16, T.FLOAT, T.DOUBLE, T.UINT16, T.UINT32, T.UINT64, *INTEGERS, *SMALL_TYPES}),
    ("MatMul", {T.FLOAT, T.DOUBLE, T.INT32}),
)


def _has_unsupported_dilation(conv: PendingNode) -> bool:
    """There is no dilation in 3-D, nor together with strides in a depthwise convolution."""
    if not conv.exceeds_one("dilations"):
        return False
    return conv.rank == 5 or (is_depthwise(conv) and conv.exceeds_one("strides"))


def _is_depthwise_with_unequal_strides(conv: PendingNode) -> bool:
    return is_depthwise(conv) and len(set(conv.attrs.get("strides", [1]))) > 1


def _is_grouped_but_not_depthwise(conv: PendingNode) -> bool:
    return conv.attrs.get("group", 1) != 1 and not is_depthwise(conv)


#: The target of a SavedModel.
TENSORFLOW = EngineTarget(
    restrictions.OPSET,
    "TensorFlow",
    _KERNELS,
    [
        *restrictions.NORMALIZING_RESTRICTIONS,
        *shared.rank_limits(broadcast=5, slice_=7, pad=5, transpose=8),
        restrictions.GROUPED_CONV_3D,
        Restriction(["Conv"], "it has no such dilation", _has_unsupported_dilation, convolution.dilation_as_zeros),
        Restriction(
            ["Conv"],
            "its strides are equal where it is depthwise",
            _is_depthwise_with_unequal_strides,
            convolution.strided_afterwards,
        ),
        *restrictions.COMMON_RESTRICTIONS,
    ],
    fails_on_empty=FAILS_ON_EMPTY | {"Pad"},
)

#: The target of a frozen graph, which must also run in 1.x. Grouped convolution came to the CPU in 2.x.
FROZEN = dataclasses.replace(
    TENSORFLOW,
    restrictions=[*TENSORFLOW.restrictions, restrictions.unsupported_groups(_is_grouped_but_not_depthwise)],
)
