"""What TensorFlow and LiteRT take on a plain CPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import constant_value, entries, shape_of, shape_source
from torchferry.lower import convolution, elementary
from torchferry.lower import restrictions as shared
from torchferry.lower.convolution import Window
from torchferry.lower.resize import optional_input
from torchferry.lower.target import EngineTarget, PendingNode, Restriction, kernels
from torchferry.targets.int32 import fits_int32

T = ir.DataType
OPSET = 20  # the first with Gelu


_WHOLE = {T.INT32, T.INT64}
_NARROW = {T.BOOL, T.INT8, T.UINT8, T.INT16}
_MOVES = "Concat Expand Gather Pad Reshape Slice Split Squeeze Tile Transpose Unsqueeze"
_ARITHMETIC = """Abs Add ArgMax ArgMin CumSum Div Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Neg Range
ReduceMax ReduceMin ReduceProd ReduceSum Sign Sub TopK Where"""
_REAL = """Atan Ceil Clip Conv ConvTranspose Cos Elu Exp Floor LeakyRelu Log LogSoftmax MatMul Pow ReduceMean Relu Round
Sigmoid Sin Softmax Sqrt Tanh"""
_SHARED = kernels(
    ("AveragePool DepthToSpace MaxPool NonMaxSuppression Resize SpaceToDepth", {T.FLOAT}),
    ("And If Loop Not Or", {T.BOOL, T.INT64}),
    ("Identity Shape ConstantOfShape", set(T)),
    ("NonZero Equal", {T.BOOL, T.FLOAT, *_WHOLE}),
)
_FULL = _SHARED | kernels(
    (_MOVES, {T.FLOAT16, T.FLOAT, T.DOUBLE, T.UINT16, *_WHOLE, *_NARROW}),
    (f"{_ARITHMETIC} Equal ScatterND BitwiseAnd BitwiseOr BitwiseXor BitwiseNot", {T.FLOAT, T.DOUBLE, *_WHOLE}),
    (f"{_REAL} Acos Acosh Asin Asinh Atanh Cosh Erf IsNaN Sinh Softplus Tan", {T.FLOAT, T.DOUBLE}),
    ("Cast", {T.FLOAT16, T.BFLOAT16, T.FLOAT, T.DOUBLE, T.UINT16, T.UINT32, T.UINT64, *_WHOLE, *_NARROW}),
    ("MatMul", {T.FLOAT, T.DOUBLE, T.INT32}),
)
_LITE = _SHARED | kernels(
    (_MOVES, {T.FLOAT, T.BOOL, *_WHOLE}),
    (f"{_ARITHMETIC} ScatterND", {T.FLOAT, *_WHOLE}),
    (f"{_REAL} Gelu HardSwish PRelu", {T.FLOAT}),
    ("Cast", {T.FLOAT16, T.FLOAT, T.DOUBLE, T.UINT16, *_WHOLE, *_NARROW}),
)


def padding_of(op_type: str, sizes: Any, attrs: Mapping[str, Any]) -> str | None:
    """TensorFlow's name for a window's padding, if it has one that is right at these spatial sizes."""
    window = Window.of(attrs)
    if op_type == "ConvTranspose":
        total, cut = window.span - window.strides, window.before + window.after - attrs.get("output_padding", 0)
        is_same = (total >= 0).all() and (cut == total).all() and (window.before == total // 2).all()
        return "VALID" if not window.is_padded else "SAME" if is_same else None
    is_same, is_valid = not (attrs.get("count_include_pad") and window.is_padded), not window.is_padded
    for size, span, stride, before, after in zip(sizes, window.span, window.strides, window.before, window.after):
        for length in [size] if isinstance(size, int) else range(2 * span, 2 * span + stride):
            room = length + before + after - span
            count = (room + (stride - 1) * attrs.get("ceil_mode", 0)) // stride + 1
            count -= (count - 1) * stride >= length + before and attrs.get("ceil_mode", 0)
            total = max((count - 1) * stride + span - length, 0)
            is_same &= count == -(-length // stride) and before == total // 2
            is_valid &= count == room // stride + 1
    return "VALID" if is_valid else "SAME" if is_same else None


def _is_padded_otherwise(call: PendingNode) -> bool:
    sizes = [None] * 3 if call.x.shape is None else call.x.shape[2:]
    return padding_of(call.op_type, sizes, call.attrs) is None


def _groups(call: PendingNode) -> str:
    weight = call.inputs[1] and call.inputs[1].shape
    if call.attrs.get("group", 1) == 1:
        return "one"
    is_depthwise = call.rank == 4 and isinstance(weight, ir.Shape) and weight.is_static() and weight[1] == 1
    return "depthwise" if is_depthwise else "several"


def resize_flags(attrs: Mapping[str, Any]) -> dict[str, int] | None:
    mode, transform = attrs.get("mode", "nearest"), attrs.get("coordinate_transformation_mode", "half_pixel")
    flags = {"asymmetric": {}, "align_corners": {"align_corners": 1}, "half_pixel": {"half_pixel_centers": 1}}
    is_plain = mode == "linear" or (mode, transform, attrs.get("nearest_mode")) == ("nearest", "asymmetric", "floor")
    is_modern = attrs.get("antialias") or attrs.keys() & {"axes", "keep_aspect_ratio_policy"}
    return flags.get(transform) if is_plain and not is_modern else None


def _is_no_image_resize(call: PendingNode) -> bool:
    """TensorFlow resizes height and width, and takes the scale from the two sizes."""
    scales, sizes, dims = optional_input(call.input(2)), optional_input(call.input(3)), call.x.shape
    if call.rank != 4 or dims is None or resize_flags(call.attrs) is None:
        return True
    if sizes is not None:
        wanted = [_size_or_name(size) for size in entries(sizes) or [None] * 4]
        return call.attrs.get("mode") != "linear" or any(
            new is None or old != new for old, new in zip(dims[:2], wanted)
        )
    if (factors := constant_value(scales)) is None or (factors[:2] != 1).any():
        return True
    is_linear = call.attrs.get("mode") == "linear"
    olds = [size if isinstance(size, int) and is_linear else 1 for size in dims[2:]]
    # Nearest picks its pixel by a product with the reciprocal, which is exact for a power of two.
    return bool((olds * factors[2:].astype(np.float64) % 1).any() or (not is_linear and (np.log2(factors) % 1).any()))


def _size_or_name(size: Any) -> Any:
    found = shape_source(size)
    return size if found is None else (shape_of(found[0]) or [])[found[1]]


def _splits_unevenly(call: PendingNode) -> bool:
    sizes = constant_value(call.input(1))
    length = None if call.x.shape is None else call.x.shape[call.attrs.get("axis", 0)]
    return (
        not isinstance(length, int)
        or length % call.count > 0
        or call.varies(1)
        or (sizes is not None and len({*sizes}) > 1)
    )


def _is_one_ranking(call: PendingNode) -> bool:
    scores = call.inputs[1] and call.inputs[1].shape
    return isinstance(scores, ir.Shape) and list(scores[:2]) == [1, 1] and not call.attrs.get("center_point_box")


def _is_long(call: PendingNode) -> bool:
    return call.x.dtype == T.INT64 and not all(fits_int32(x) for x in call.inputs if x)


def _restrictions(first: list[Restriction], last: list[Restriction]) -> list[Restriction]:
    """The first that applies is remedied, and then the result is looked at anew."""
    return [
        *shared.FIXED_AXES,
        shared.IMPLICIT_WINDOW,
        shared.ONE_SPATIAL_AXIS,
        shared.VECTOR_PRODUCT,
        *first,
        Restriction(
            ["ConvTranspose"],
            "it is plain and for images only",
            lambda call: call.rank != 4 or call.above_one("group") or call.above_one("dilations"),
        ),
        Restriction(
            ["ConvTranspose"], "its padding is SAME or VALID", _is_padded_otherwise, convolution.cropped_afterwards
        ),
        Restriction(["Conv"], "it has up to three spatial axes", lambda call: call.rank > 5),
        Restriction(["Conv"], "its padding is SAME or VALID", _is_padded_otherwise, convolution.padded_first),
        Restriction(
            ["MaxPool", "AveragePool"],
            "it is plain and for images only",
            lambda call: call.rank != 4 or call.count > 1 or call.above_one("dilations") or _is_padded_otherwise(call),
        ),
        Restriction(["Resize"], "it has other modes", _is_no_image_resize),
        Restriction(["DepthToSpace"], "it orders the channels otherwise", lambda call: call.attrs.get("mode") == "CRD"),
        Restriction(["Pad"], "it has other modes", lambda call: call.attrs.get("mode") in ("edge", "wrap")),
        shared.NEGATIVE_PADS,
        Restriction(["Split"], "its pieces are equal", _splits_unevenly),
        Restriction(["Mod"], "it takes the divisor's sign", lambda call: call.attrs.get("fmod"), elementary.remainder),
        Restriction(["Elu"], "it takes no alpha", lambda call: call.attrs.get("alpha", 1) != 1),
        shared.VARYING_CLIP,
        shared.WHOLE_RELU,
        Restriction(
            ["NonMaxSuppression"],
            "it takes the corners of one class in one image",
            lambda call: not _is_one_ranking(call),
        ),
        shared.NEGATIVE_INDEX,
        shared.COPIED_SIZE,
        shared.UNLISTED_AXES,
        shared.LAST_INDEX,
        shared.SMALLEST,
        shared.WHOLE_ROWS,
        shared.WHOLE_SHAPE,
        shared.MIXED_POWER,
        *last,
    ]


def _in_groups(applies: Any) -> Restriction:
    return Restriction(["Conv"], "it has no such groups", applies, convolution.group_by_group)


def _dilated(applies: Any) -> Restriction:
    return Restriction(
        ["Conv"],
        "it has no such dilation",
        lambda call: call.above_one("dilations") and applies(call),
        convolution.undilated,
    )


_UNEVEN_STRIDES = Restriction(
    ["Conv"],
    "its strides are equal where it is depthwise",
    lambda call: _groups(call) == "depthwise" and len({*call.attrs.get("strides", [1])}) > 1,
    convolution.strided_afterwards,
)

TENSORFLOW = EngineTarget(
    OPSET,
    "TensorFlow",
    _FULL,
    _restrictions(
        [
            *shared.highest_ranks(broadcast=5, slice_=7, pad=5, transpose=8),
            _in_groups(lambda call: call.rank == 5 and call.above_one("group")),
            _dilated(lambda call: call.rank == 5 or (_groups(call) == "depthwise" and call.above_one("strides"))),
            _UNEVEN_STRIDES,
        ],
        [],
    ),
)

#: Grouped convolution came to the CPU in 2.x.
FROZEN = dataclasses.replace(
    TENSORFLOW, restrictions=[*TENSORFLOW.restrictions, _in_groups(lambda call: _groups(call) == "several")]
)

LITE = EngineTarget(
    OPSET,
    "TFLite",
    _LITE,
    _restrictions(
        [
            *shared.highest_ranks(broadcast=5, slice_=5, pad=5, transpose=6),
            _in_groups(lambda call: call.rank == 5 and call.above_one("group")),
        ],
        [
            Restriction(["Div"], "it takes no int64", _is_long, elementary.long_division),
            Restriction(["Abs", "Sign", "ArgMax", "ArgMin"], "it takes no int64", _is_long),
            Restriction(["Split"], "it takes floats", lambda call: call.x.dtype != T.FLOAT),
            Restriction(["PRelu"], "its slope is a constant", lambda call: call.varies(1) or call.rank > 4),
            shared.ROUNDED_SIZE,
        ],
    ),
)
