"""What Caffe2 takes. Its operators ignore an argument that they do not know, so only plain forms are written."""

from __future__ import annotations

import dataclasses

import numpy as np

from torchferry.graph.builder import constant_value, shape_of
from torchferry.lower import indexing, movement, reductions
from torchferry.lower import restrictions as shared
from torchferry.lower.convolution import Window
from torchferry.lower.resize import optional_input
from torchferry.lower.rules import T
from torchferry.lower.target import EngineTarget, PendingNode, Restriction, kernels

_NUMBERS = {T.FLOAT, T.DOUBLE, T.INT32, T.INT64}
_ANY = {T.BOOL, T.UINT8, T.INT8, T.INT16, T.UINT16, *_NUMBERS}
_KERNELS = kernels(
    ("Abs Acos Asin Atan AveragePool BatchNormalization Ceil Clip Conv ConvTranspose Cos Cosh Elu Erf", {T.FLOAT}),
    ("Exp Floor Gelu HardSigmoid InstanceNormalization LeakyRelu Log MatMul MaxPool Pad Pow", {T.FLOAT}),
    ("ReduceMean Relu Resize Sigmoid Sin Sinh Softmax Sqrt Tan Tanh TopK", {T.FLOAT}),
    ("Add ArgMax ArgMin Div Equal Expand Greater GreaterOrEqual Less LessOrEqual Max Min Mul Neg", _NUMBERS),
    ("Range ReduceMax ReduceMin ReduceSum Sign Sub Transpose Where", _NUMBERS),
    ("ScatterND", {T.FLOAT, T.INT32, T.INT64}),
    ("Concat Gather Reshape Shape Slice Squeeze Unsqueeze", _ANY),
    ("Cast Identity", {T.FLOAT16, *_ANY}),
    ("And If Loop NonZero Not Or Xor", {T.BOOL, T.INT64}),
)


def _differ_in_shape(call: PendingNode) -> bool:
    first, *others = (shape_of(x) for x in call.inputs if x)
    return first is None or None in first or "?" in first or any(other != first for other in others)


def has_scalar(call: PendingNode) -> bool:
    """Whether the second of two floats can be an argument."""
    second = constant_value(call.inputs[-1])
    return len(call.inputs) == 2 and call.x.dtype == T.FLOAT and second is not None and second.ndim == 0


def _is_no_image_padding(call: PendingNode) -> bool:
    pads, axes = constant_value(call.inputs[1]), constant_value(call.input(3))
    if call.rank != 4 or call.x.dtype != T.FLOAT or pads is None or call.varies(2) or call.attrs.get("mode") == "wrap":
        return True
    leading = (np.arange(4) if axes is None else axes % 4) < 2
    return bool((pads < 0).any() or pads.reshape(2, -1)[:, leading].any())


def _is_no_plain_pool(call: PendingNode) -> bool:
    window = Window.of(call.attrs)
    counts_padding = call.attrs.get("count_include_pad") and window.is_padded
    is_overpadded = (np.maximum(window.before, window.after) >= window.kernel).any()
    is_special = call.count > 1 or call.above_one("dilations") or call.attrs.get("ceil_mode")
    return bool(call.rank != 4 or counts_padding or is_overpadded or is_special)


def _is_no_plain_transposed(call: PendingNode) -> bool:
    window = Window.of(call.attrs)
    is_odd = (call.attrs.get("output_padding", 0) > window.strides).any() or min(*window.before, *window.after) < 0
    return bool(call.rank != 4 or call.above_one("group") or call.above_one("dilations") or is_odd)


def _is_no_repetition(call: PendingNode) -> bool:
    scales, form = (
        constant_value(optional_input(call.input(2))),
        ("mode", "coordinate_transformation_mode", "nearest_mode"),
    )
    is_plain = [call.attrs.get(name) for name in form] == [
        "nearest",
        "asymmetric",
        "floor",
    ] and "axes" not in call.attrs
    return not is_plain or call.rank != 4 or scales is None or bool((scales % 1).any() or (scales[:2] != 1).any())


CPU = EngineTarget(
    20,
    "Caffe2",
    _KERNELS,
    [
        *shared.FIXED_AXES,
        shared.IMPLICIT_WINDOW,
        shared.ONE_SPATIAL_AXIS,
        shared.VECTOR_PRODUCT,
        shared.NEGATIVE_INDEX,
        shared.UNLISTED_AXES,
        shared.LAST_INDEX,
        shared.SMALLEST,
        shared.MIXED_POWER,
        shared.VARYING_CLIP,
        shared.WHOLE_RELU,
        shared.ROUNDED_SIZE,
        Restriction(
            ["ScatterND", "ScatterElements"],
            "it replaces, or adds floats",
            lambda call: (
                call.attrs.get("reduction", "none") not in ("none", "add" if call.x.dtype == T.FLOAT else "none")
            ),
            shared.no_remedy,
        ),
        shared.WHOLE_ROWS,
        Restriction(["ConvTranspose"], "it ignores dilations, and older ones groups too", _is_no_plain_transposed),
        Restriction(["MaxPool", "AveragePool"], "it is plain and for images only", _is_no_plain_pool),
        Restriction(["Pad"], "it pads images by fixed amounts", _is_no_image_padding),
        Restriction(["Resize"], "it only repeats pixels", _is_no_repetition),
        Restriction(["Slice"], "it cuts one axis, within its size", lambda call: True, movement.slice_axis_by_axis),
        Restriction(
            ["Range"], "it miscounts other steps than 1", lambda call: not np.all(constant_value(call.inputs[2]) == 1)
        ),
        Restriction(["Abs", "Max", "Min"], "it takes floats", lambda call: call.x.dtype != T.FLOAT),
        Restriction(["NonZero"], "it takes a vector of bools", lambda call: call.rank != 1 or call.x.dtype != T.BOOL),
        Restriction(
            ["BatchNormalization", "InstanceNormalization"],
            "it is for images, in inference",
            lambda call: call.rank != 4 or call.attrs.get("training_mode"),
        ),
        Restriction(
            ["Softmax"],
            "it works on all axes from its own on",
            lambda call: call.attrs.get("axis", -1) not in (-1, call.rank - 1),
            reductions.softmax_last,
        ),
        Restriction(
            ["Max", "Min", "Pow", "Where"],
            "it does not broadcast",
            lambda call: not has_scalar(call) and _differ_in_shape(call),
            indexing.without_broadcasting,
        ),
    ],
)

#: Less what the CUDA build of 1.10 does not register, and what reads a tensor that would have to be on the CPU.
CUDA = dataclasses.replace(
    CPU,
    name="Caffe2 on CUDA",
    kernels={name: types for name, types in _KERNELS.items() if name not in ("Where", "If", "Loop")},
    restrictions=[
        Restriction(["Where"], "there is no such operator", lambda call: True),
        shared.constant_inputs(["TopK"], "K", 1),
        *CPU.restrictions,
    ],
)
