"""The operators, types and forms that Caffe2 runs.

Caffe2's operators ignore an argument that they do not know, so an unsupported form gives wrong results and no error.
Only the basic forms are therefore written, and the others are decomposed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
from onnx_ir import DataType as T

from torchferry.graph.builder import Value, constant_value, shape_of
from torchferry.lower import indexing, reductions, slicing
from torchferry.lower import restrictions as shared
from torchferry.lower.convolution import Window
from torchferry.lower.resize import optional_input
from torchferry.lower.target import FAILS_ON_EMPTY, EngineTarget, PendingNode, Restriction, kernel_table

#: The opset that a graph is lowered to before it is translated. It is the first with Gelu.
_OPSET = 20

_NUMBERS = {T.FLOAT, T.DOUBLE, T.INT32, T.INT64}
_MOVABLE_TYPES = {T.BOOL, T.UINT8, T.INT8, T.INT16, T.UINT16, *_NUMBERS}
_KERNELS = kernel_table(
    ("Abs Acos Asin Atan AveragePool BatchNormalization Ceil Clip Conv ConvTranspose Cos Cosh Elu Erf", {T.FLOAT}),
    ("Exp Floor Gelu HardSigmoid InstanceNormalization LeakyRelu Log MatMul MaxPool Pad Pow", {T.FLOAT}),
    ("ReduceMean Relu Resize Sigmoid Sin Sinh Softmax Sqrt Tan Tanh TopK", {T.FLOAT}),
    ("Add ArgMax ArgMin Div Equal Expand Greater GreaterOrEqual Less LessOrEqual Max Min Mul Neg", _NUMBERS),
    ("Range ReduceMax ReduceMin ReduceSum Sign Sub Transpose Where", _NUMBERS),
    ("ScatterND", {T.FLOAT, T.INT32, T.INT64}),
    ("Concat Gather Reshape Shape Slice Squeeze Unsqueeze", _MOVABLE_TYPES),
    ("Cast Identity", {T.FLOAT16, *_MOVABLE_TYPES}),
    ("And If Loop NonZero Not Or Xor", {T.BOOL, T.INT64}),
)


def has_scalar_operand(inputs: Sequence[Value | None]) -> bool:
    """Whether these are a float32 tensor and a constant scalar, which Caffe2 can take as an argument."""
    if len(inputs) != 2 or inputs[0] is None or inputs[0].dtype != T.FLOAT:
        return False
    second = constant_value(inputs[1])
    return second is not None and second.ndim == 0


def _may_broadcast(node: PendingNode) -> bool:
    """Whether the inputs are not known to have one shape. A scalar that becomes an argument does not count."""
    if has_scalar_operand(node.inputs):
        return False
    first, *others = [shape_of(x) for x in node.inputs if x is not None]
    is_unknown = first is None or None in first or "?" in first
    return is_unknown or any(other != first for other in others)


def _is_unsupported_scatter(node: PendingNode) -> bool:
    reduction = node.attrs.get("reduction", "none")
    adds_floats = reduction == "add" and node.x.dtype == T.FLOAT
    return reduction != "none" and not adds_floats


def _is_unsupported_pad(node: PendingNode) -> bool:
    """PadImage pads the height and width of a float image by constant amounts, and cannot crop."""
    if node.rank != 4 or node.x.dtype != T.FLOAT or node.attrs.get("mode") == "wrap":
        return True
    pads = constant_value(node.inputs[1])
    if pads is None or node.has_non_constant(2):
        return True
    axes = constant_value(node.input(3))
    padded_axes = np.arange(4) if axes is None else axes % 4
    batch_and_channel_pads = pads.reshape(2, -1)[:, padded_axes < 2]
    return bool((pads < 0).any() or batch_and_channel_pads.any())


def _is_unsupported_pool(node: PendingNode) -> bool:
    if node.rank != 4 or node.output_count > 1 or node.exceeds_one("dilations") or node.attrs.get("ceil_mode"):
        return True
    window = Window.from_attributes(node.attrs)
    counts_padding = node.attrs.get("count_include_pad") and window.is_padded
    pads_a_whole_kernel = (np.maximum(window.before, window.after) >= window.kernel).any()
    return bool(counts_padding or pads_a_whole_kernel)


def _is_unsupported_conv_transpose(node: PendingNode) -> bool:
    if node.rank != 4 or node.exceeds_one("group") or node.exceeds_one("dilations"):
        return True
    window = Window.from_attributes(node.attrs)
    has_large_output_padding = (node.attrs.get("output_padding", 0) > window.strides).any()
    has_negative_padding = min(*window.before, *window.after) < 0
    return bool(has_large_output_padding or has_negative_padding)


def _is_unsupported_resize(node: PendingNode) -> bool:
    """Only a resize that repeats each pixel a whole number of times is written as ResizeNearest."""
    required = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if node.rank != 4 or "axes" in node.attrs or any(node.attrs.get(name) != required[name] for name in required):
        return True
    scales = constant_value(optional_input(node.input(2)))
    return scales is None or bool((scales % 1).any() or (scales[:2] != 1).any())


def _has_step_other_than_one(node: PendingNode) -> bool:
    return not np.all(constant_value(node.inputs[2]) == 1)


CPU = EngineTarget(
    _OPSET,
    "Caffe2",
    _KERNELS,
    [
        *shared.CONSTANT_AXES,
        shared.IMPLICIT_WINDOW,
        shared.ONE_SPATIAL_AXIS,
        shared.VECTOR_PRODUCT,
        shared.NEGATIVE_INDEX,
        shared.UNLISTED_AXES,
        shared.LAST_INDEX,
        shared.TOP_K_SMALLEST,
        shared.MIXED_POWER,
        shared.NON_CONSTANT_CLIP,
        shared.INTEGER_RELU,
        shared.ROUNDED_SIZE,
        Restriction(
            ["ScatterND", "ScatterElements"], "it replaces, or adds floats", _is_unsupported_scatter, shared.no_remedy
        ),
        shared.SCATTER_ROWS_ONLY,
        Restriction(
            ["ConvTranspose"], "it ignores dilations, and older ones groups too", _is_unsupported_conv_transpose
        ),
        Restriction(
            ["MaxPool", "AveragePool"],
            "it takes only 2-D windows with limited padding and no dilation or ceil mode, and gives no indices",
            _is_unsupported_pool,
        ),
        Restriction(["Pad"], "it pads images by fixed amounts", _is_unsupported_pad),
        Restriction(["Resize"], "it only repeats pixels", _is_unsupported_resize),
        Restriction(["Slice"], "it cuts one axis, within its size", lambda node: True, slicing.slice_axis_by_axis),
        Restriction(["Range"], "it miscounts other steps than 1", _has_step_other_than_one),
        Restriction(["Abs", "Max", "Min"], "it takes floats", lambda node: node.x.dtype != T.FLOAT),
        Restriction(["NonZero"], "it takes a vector of bools", lambda node: node.rank != 1 or node.x.dtype != T.BOOL),
        Restriction(
            ["BatchNormalization", "InstanceNormalization"],
            "it is for images, in inference",
            lambda node: node.rank != 4 or node.attrs.get("training_mode"),
        ),
        Restriction(
            ["Softmax"],
            "it works on all axes from its own on",
            lambda node: node.attrs.get("axis", -1) not in (-1, node.rank - 1),
            reductions.softmax_on_last_axis,
        ),
        Restriction(
            ["Max", "Min", "Pow", "Where"], "it does not broadcast", _may_broadcast, indexing.without_broadcasting
        ),
    ],
    fails_on_empty=FAILS_ON_EMPTY
    | {"GatherElements", "InstanceNormalization", "Resize", "RoiAlign", "ScatterElements", "TopK"},
)

#: This leaves out what the CUDA build of 1.10 does not register, and what reads a tensor that must be on the CPU.
CUDA = dataclasses.replace(
    CPU,
    name="Caffe2 on CUDA",
    kernels={name: types for name, types in _KERNELS.items() if name not in ("Where", "If", "Loop")},
    restrictions=[
        Restriction(["Where"], "there is no such operator", lambda node: True),
        shared.constant_inputs(["TopK"], "K", 1),
        *CPU.restrictions,
    ],
)
