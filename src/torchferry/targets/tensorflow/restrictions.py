"""The kernels and restrictions that TensorFlow and TFLite share. Each one's `supported_ops.py` builds on these."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import constant_value, entries, shape_of, shape_source
from torchferry.lower import convolution, elementary
from torchferry.lower import restrictions as shared
from torchferry.lower.convolution import Window
from torchferry.lower.resize import optional_input
from torchferry.lower.target import EngineTarget, PendingNode, Restriction, kernel_table

T = ir.DataType

#: The opset that a graph is lowered to before it is translated. It is the first with Gelu.
OPSET = 20

INTEGERS = {T.INT32, T.INT64}
SMALL_TYPES = {T.BOOL, T.INT8, T.UINT8, T.INT16}

# Operators that both engines have, but for different types.
MOVEMENT_OPS = "Concat Expand Gather Pad Reshape Slice Split Squeeze Tile Transpose Unsqueeze"
ARITHMETIC_OPS = """Abs Add ArgMax ArgMin CumSum Div Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Neg Range
ReduceMax ReduceMin ReduceProd ReduceSum Sign Sub TopK Where"""
FLOAT_OPS = """Atan Ceil Clip Conv ConvTranspose Cos Elu Exp Floor LeakyRelu Log LogSoftmax MatMul Pow ReduceMean Relu
Round Sigmoid Sin Softmax Sqrt Tanh"""

COMMON_KERNELS = kernel_table(
    ("AveragePool DepthToSpace MaxPool NonMaxSuppression Resize SpaceToDepth", {T.FLOAT}),
    ("And If Loop Not Or", {T.BOOL, T.INT64}),
    ("Identity Shape ConstantOfShape", set(T)),
    ("RandomNormal RandomNormalLike RandomUniform RandomUniformLike", set(T)),
    ("NonZero Equal", {T.BOOL, T.FLOAT, *INTEGERS}),
)

#: The attributes of TensorFlow's resize operators for each of ONNX's coordinate transformation modes.
_RESIZE_FLAGS = {"asymmetric": {}, "align_corners": {"align_corners": 1}, "half_pixel": {"half_pixel_centers": 1}}


class LiteTarget(EngineTarget):
    """TFLite as a target. The layout pass tells it from TensorFlow, as it stores convolution weights differently."""


def padding_name(op_type: str, spatial_sizes: Iterable[Any], attrs: Mapping[str, Any]) -> str | None:
    """Returns "VALID" or "SAME" if that gives the padding of a convolution or pool, and None if neither does.

    For a dynamic size, the name has to be right at every length.
    """
    window = Window.from_attributes(attrs)
    if op_type == "ConvTranspose":
        return _transposed_padding_name(window, attrs.get("output_padding", 0))
    is_valid = not window.is_padded
    # TensorFlow's average leaves the padding out.
    is_same = not (attrs.get("count_include_pad") and window.is_padded)
    axes = zip(spatial_sizes, window.span, window.strides, window.before, window.after)
    for size, span, stride, before, after in axes:
        # The padding depends only on the length modulo the stride, so one length for each remainder stands for all.
        lengths = [size] if isinstance(size, int) else range(2 * span, 2 * span + stride)
        for length in lengths:
            room = length + before + after - span
            valid_count = room // stride + 1
            count = _ceil_mode_count(room, stride, length + before) if attrs.get("ceil_mode") else valid_count
            same_padding = max((count - 1) * stride + span - length, 0)
            is_same &= count == _ceil_divide(length, stride) and before == same_padding // 2
            is_valid &= count == valid_count
    if is_valid:
        return "VALID"
    return "SAME" if is_same else None


def _ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _ceil_mode_count(room: int, stride: int, end_of_data: int) -> int:
    """Counts a pool's windows in ceil mode, where a last window that would start after the data is dropped."""
    count = _ceil_divide(room, stride) + 1
    last_start = (count - 1) * stride
    return count - 1 if last_start >= end_of_data else count


def _transposed_padding_name(window: Window, output_padding: Any) -> str | None:
    if not window.is_padded:
        return "VALID"
    same_crop = window.span - window.strides
    crop = window.before + window.after - output_padding
    is_same = (same_crop >= 0).all() and (crop == same_crop).all() and (window.before == same_crop // 2).all()
    return "SAME" if is_same else None


def _has_explicit_padding(node: PendingNode) -> bool:
    spatial_sizes = [None] * 3 if node.x.shape is None else node.x.shape[2:]
    return padding_name(node.op_type, spatial_sizes, node.attrs) is None


def _second_input_shape(node: PendingNode) -> ir.Shape | None:
    second = node.inputs[1]
    return None if second is None else second.shape


def is_depthwise(conv: PendingNode) -> bool:
    """Whether this is a grouped 2-D convolution with one input channel in each group, and weights of a fixed shape."""
    if conv.attrs.get("group", 1) == 1 or conv.rank != 4:
        return False
    weight_shape = _second_input_shape(conv)
    return weight_shape is not None and weight_shape.is_static() and weight_shape[1] == 1


def unsupported_groups(applies: Callable[[PendingNode], bool]) -> Restriction:
    return Restriction(["Conv"], "it has no such groups", applies, convolution.group_by_group)


GROUPED_CONV_3D = unsupported_groups(lambda conv: conv.rank == 5 and conv.exceeds_one("group"))


def resize_flags(attrs: Mapping[str, Any]) -> dict[str, int] | None:
    """Returns TensorFlow's attributes for a Resize with these ONNX attributes, or None if it has no such mode."""
    if attrs.get("antialias") or attrs.keys() & {"axes", "keep_aspect_ratio_policy"}:
        return None
    mode = attrs.get("mode", "nearest")
    transform = attrs.get("coordinate_transformation_mode", "half_pixel")
    is_floor_nearest = mode == "nearest" and transform == "asymmetric" and attrs.get("nearest_mode") == "floor"
    if mode == "linear" or is_floor_nearest:
        return _RESIZE_FLAGS.get(transform)
    return None


def _is_unsupported_resize(node: PendingNode) -> bool:
    """TensorFlow resizes only height and width, and derives the scale from the old and the new size."""
    shape = node.x.shape
    if node.rank != 4 or shape is None or resize_flags(node.attrs) is None:
        return True
    is_linear = node.attrs.get("mode") == "linear"
    sizes = optional_input(node.input(3))
    if sizes is not None:
        new_sizes = [_size_or_name(size) for size in entries(sizes) or [None] * 4]
        changes_batch_or_channels = any(new is None or old != new for old, new in zip(shape[:2], new_sizes))
        return not is_linear or changes_batch_or_channels
    scales = constant_value(optional_input(node.input(2)))
    if scales is None or (scales[:2] != 1).any():
        return True
    # The new size must be whole, or TensorFlow derives another scale. For a dynamic size, the scale itself must be.
    old_sizes = [size if isinstance(size, int) and is_linear else 1 for size in shape[2:]]
    if (old_sizes * scales[2:].astype(np.float64) % 1).any():
        return True
    # Nearest picks its pixel by a product with the reciprocal, which is exact for a power of two.
    return not is_linear and bool((np.log2(scales) % 1).any())


def _size_or_name(entry: Any) -> Any:
    """For an entry of a vector that was read from a tensor's shape, returns that dimension. Others stay as they are."""
    source = shape_source(entry)
    if source is None:
        return entry
    tensor, axis = source
    return (shape_of(tensor) or [])[axis]


def _may_split_unevenly(node: PendingNode) -> bool:
    if node.x.shape is None:
        return True
    length = node.x.shape[node.attrs.get("axis", 0)]
    if not isinstance(length, int) or length % node.output_count > 0 or node.has_non_constant(1):
        return True
    sizes = constant_value(node.input(1))
    return sizes is not None and len(set(sizes)) > 1


def _is_unsupported_suppression(node: PendingNode) -> bool:
    scores_shape = _second_input_shape(node)
    is_one_image_and_class = scores_shape is not None and list(scores_shape[:2]) == [1, 1]
    return not is_one_image_and_class or bool(node.attrs.get("center_point_box"))


def _is_unsupported_conv_transpose(node: PendingNode) -> bool:
    return node.rank != 4 or node.exceeds_one("group") or node.exceeds_one("dilations")


def _is_unsupported_pool(node: PendingNode) -> bool:
    return node.rank != 4 or node.output_count > 1 or node.exceeds_one("dilations") or _has_explicit_padding(node)


# The first restriction that applies to a node is remedied, and the new nodes are then checked again. So the order
# matters: an engine's own restrictions on ranks and convolutions go between these two lists.

#: These bring a node into the explicit form that the later restrictions expect.
NORMALIZING_RESTRICTIONS = [
    *shared.CONSTANT_AXES,
    shared.IMPLICIT_WINDOW,
    shared.ONE_SPATIAL_AXIS,
    shared.VECTOR_PRODUCT,
]

COMMON_RESTRICTIONS = [
    Restriction(
        ["ConvTranspose"], "it takes only 2-D kernels, without groups or dilation", _is_unsupported_conv_transpose
    ),
    Restriction(
        ["ConvTranspose"], "its padding is SAME or VALID", _has_explicit_padding, convolution.cropped_afterwards
    ),
    Restriction(["Conv"], "it has up to three spatial axes", lambda node: node.rank > 5),
    Restriction(["Conv"], "its padding is SAME or VALID", _has_explicit_padding, convolution.padded_first),
    Restriction(
        ["MaxPool", "AveragePool"],
        "it takes only 2-D windows with SAME or VALID padding and no dilation, and gives no indices",
        _is_unsupported_pool,
    ),
    Restriction(["Resize"], "it has other modes", _is_unsupported_resize),
    Restriction(["DepthToSpace"], "it has no CRD mode", lambda node: node.attrs.get("mode") == "CRD"),
    Restriction(["Pad"], "it has other modes", lambda node: node.attrs.get("mode") in ("edge", "wrap")),
    shared.NEGATIVE_PADS,
    Restriction(["Split"], "its pieces are equal", _may_split_unevenly),
    Restriction(["Mod"], "it takes the divisor's sign", lambda node: node.attrs.get("fmod"), elementary.fmod_from_mod),
    Restriction(["Elu"], "it takes no alpha", lambda node: node.attrs.get("alpha", 1) != 1),
    shared.NON_CONSTANT_CLIP,
    shared.INTEGER_RELU,
    Restriction(["NonMaxSuppression"], "it takes the corners of one class in one image", _is_unsupported_suppression),
    shared.NEGATIVE_INDEX,
    shared.COPIED_SIZE,
    shared.UNLISTED_AXES,
    shared.LAST_INDEX,
    shared.TOP_K_SMALLEST,
    shared.SCATTER_ROWS_ONLY,
    shared.EXPAND_NEEDS_FULL_SHAPE,
    shared.MIXED_POWER,
]
