"""The operators and forms that the rules in this folder take. Lowering decomposes the others into them.

This table lets integers and high ranks through, since most of them are sizes, constants or reshapes, which never reach
a layer. `translation.py` refuses those that are left.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from onnx_ir import DataType as T

from torchferry.graph.builder import Value, constant_value
from torchferry.lower import attention as shared_attention
from torchferry.lower import restrictions as shared
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.convolution import Window
from torchferry.lower.resize import optional_input, resize_by_axes
from torchferry.lower.target import EngineTarget, PendingNode, Restriction, kernel_table

#: The opset that a graph is lowered to before it is translated. It is the first with RMSNormalization.
_OPSET = 23

_NUMBERS = {T.FLOAT, T.INT32, T.INT64}
_MOVABLE_TYPES = {T.BOOL, T.UINT8, T.INT8, T.INT16, T.FLOAT16, T.DOUBLE, *_NUMBERS}
_KERNELS = kernel_table(
    ("Acos Asin Atan Ceil Cos Erf Exp Floor Log Pow Reciprocal Round Sin Sqrt Tan", {T.FLOAT}),
    ("Celu Elu Gelu HardSigmoid HardSwish LeakyRelu Mish PRelu Selu Sigmoid Softmax Softplus Tanh", {T.FLOAT}),
    ("AveragePool Conv ConvTranspose DeformConv DepthToSpace GridSample MaxPool Resize", {T.FLOAT}),
    ("GroupNormalization InstanceNormalization LayerNormalization RMSNormalization", {T.FLOAT}),
    ("GRU LSTM MatMul ReduceMean RNN", {T.FLOAT}),
    ("Abs Add Clip CumSum Div Max Min Mod Mul Neg Range Relu Sign Sub", _NUMBERS),
    ("Greater GreaterOrEqual Less LessOrEqual ReduceMax ReduceMin ReduceProd ReduceSum", _NUMBERS),
    ("And Equal Not Or Where Xor", {T.BOOL, *_NUMBERS}),
    ("Cast Concat ConstantOfShape Expand Identity If Pad Reshape Shape Slice Split Squeeze Tile", _MOVABLE_TYPES),
    ("Gather GatherElements GatherND ScatterElements ScatterND Transpose Unsqueeze", _MOVABLE_TYPES),
)

_LOWEST_FLOAT = float(np.finfo(np.float32).min)
#: Cubic interpolation reads this many pixels along an axis.
_CUBIC_TAPS = 4
_USUAL_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def _attention(
    op: LoweringBuilder, query: Value, key: Value, value: Value, mask: Value | None = None, **attrs: Any
) -> Value:
    """A row that the mask hides entirely gives zeros. With a finite mask that takes a product, and no slow Where."""
    if mask is None or _hides_no_row(mask) or attrs.get("hidden_rows_are_nan"):
        return shared_attention.attention(op, query, key, value, mask, **attrs)
    if mask.dtype == T.BOOL:
        is_visible = op.cast(mask, query.dtype)
        finite_mask = op.Mul(op.Sub(1.0, is_visible), _LOWEST_FLOAT)
    else:
        is_visible = op.cast(op.Greater(mask, -math.inf), query.dtype)
        finite_mask = op.Max(mask, _LOWEST_FLOAT)
    result = shared_attention.attention(op, query, key, value, finite_mask, scale=attrs["scale"], hidden_rows_are_nan=1)
    return op.Mul(result, op.ReduceMax(is_visible, [-1]))


def _hides_no_row(mask: Value) -> bool:
    known = constant_value(mask)
    if known is None:
        return False
    is_visible = known if mask.dtype == T.BOOL else known > -math.inf
    return bool(is_visible.any(-1).all())


def _as_it_is(op: LoweringBuilder, *inputs: Value | None, **attrs: Any) -> Value:
    return op.native(op.op_type, *inputs, **attrs)


def _is_unsupported_pool(node: PendingNode) -> bool:
    if node.output_count > 1 or node.exceeds_one("dilations"):
        return True
    window = Window.from_attributes(node.attrs)
    return bool((np.maximum(window.before, window.after) >= window.kernel).any())


def _is_unsupported_pad(node: PendingNode) -> bool:
    mode = node.attrs.get("mode")
    return mode == "wrap" or (mode == "reflect" and node.has_non_constant(1)) or node.has_non_constant(2)


def _is_unsupported_resize(node: PendingNode) -> bool:
    attrs = node.attrs
    has_rare_option = any(attrs.get(name) for name in ("antialias", "axes", "exclude_outside"))
    if node.rank != 4 or has_rare_option or attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return True
    mode = attrs.get("mode", "nearest")
    transformation = attrs.get("coordinate_transformation_mode", "half_pixel")
    old_sizes = list(node.x.shape or [None] * 4)
    if not _scales_give_whole_sizes(optional_input(node.input(2)), old_sizes, transformation == "align_corners"):
        return True
    if mode == "nearest":
        return (transformation, attrs.get("nearest_mode")) != ("asymmetric", "floor")
    if mode == "cubic":
        has_all_taps = all(isinstance(size, int) and size >= _CUBIC_TAPS for size in old_sizes[2:])
        if not has_all_taps or attrs.get("cubic_coeff_a", -0.75) != -0.75:
            return True
    if transformation == "pytorch_half_pixel":  # It differs from half_pixel only in a result of size 1.
        new_sizes = constant_value(optional_input(node.input(3)))
        scales = constant_value(optional_input(node.input(2)))
        return not any(each is not None and (each[2:] > 1).all() for each in (new_sizes, scales))
    return transformation not in ("half_pixel", "align_corners")


def _may_resample_batch(node: PendingNode) -> bool:
    """Computed sizes do not show the decomposition that axis 0 stays as it is."""
    sizes = optional_input(node.input(3))
    has_computed_sizes = sizes is not None and constant_value(sizes) is None
    has_dynamic_batch = node.x.shape is not None and not isinstance(node.x.shape[0], int)
    has_plain_axes = not node.attrs.get("axes") and node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    has_region = optional_input(node.input(1)) is not None
    return (
        has_computed_sizes and has_dynamic_batch and has_plain_axes and not has_region and _is_unsupported_resize(node)
    )


def _resize_each_element(
    op: LoweringBuilder, x: Value, roi: Value | None, scales: Value | None, sizes: Value, **attrs: Any
) -> Value:
    """The last Resize is no layer if axis 0 keeps its size. If not, the translation refuses it."""
    axes = list(range(1, op.rank(x)))
    resized = resize_by_axes(op, x, None, None, op.take(sizes, axes), **attrs | {"axes": axes})
    return op.native("Resize", resized, None, None, sizes, mode="nearest")


def _scales_give_whole_sizes(scales: Value | None, sizes: list[Any], aligns_corners: bool) -> bool:
    """Interp takes its scale from the two sizes, which is another than the given one if the new size was rounded."""
    if scales is None:
        return True
    factors = constant_value(scales)
    if factors is None or (factors[:2] != 1).any():
        return False
    fixed_sizes = [size if isinstance(size, int) else 1 for size in sizes]
    return aligns_corners or not (factors.astype(np.float64) * fixed_sizes % 1).any()


def _is_unsupported_sampling(node: PendingNode) -> bool:
    """ncnn reflects only once, and rounds a tie between pixels otherwise than PyTorch."""
    is_linear = node.attrs.get("mode", "linear") in ("linear", "bilinear")
    return node.rank != 4 or not is_linear or node.attrs.get("padding_mode") == "reflection"


def _is_unsupported_recurrence(node: PendingNode) -> bool:
    attrs = node.attrs
    usual = _USUAL_ACTIVATIONS[node.op_type]
    has_rare_option = any(attrs.get(name) for name in ("clip", "input_forget", "layout"))
    has_lengths_or_peepholes = node.input(4) is not None or node.input(7) is not None
    resets_first = node.op_type == "GRU" and not attrs.get("linear_before_reset")
    has_other_activations = list(attrs.get("activations", usual)) not in (usual, usual * 2)
    return has_rare_option or has_lengths_or_peepholes or resets_first or has_other_activations


def _has_negative_padding(node: PendingNode) -> bool:
    return min(node.attrs.get("pads", [0])) < 0


NCNN = EngineTarget(
    _OPSET,
    "ncnn",
    _KERNELS,
    [
        *shared.CONSTANT_AXES,
        shared.IMPLICIT_WINDOW,
        shared.ONE_SPATIAL_AXIS,
        shared.VECTOR_PRODUCT,
        shared.UNLISTED_AXES,
        shared.MIXED_POWER,
        shared.ROUNDED_SIZE,
        Restriction(["Attention"], "it has no such layer", lambda node: "scale" in node.attrs, _attention),
        Restriction(["DeformConv"], "it has a layer for it", lambda node: node.rank == 4, _as_it_is),
        Restriction(["ConvTranspose"], "it takes no negative padding", _has_negative_padding),
        Restriction(["MaxPool", "AveragePool"], "it has no dilation, and gives no indices", _is_unsupported_pool),
        Restriction(["Pad"], "it does not wrap, and reflects by fixed amounts", _is_unsupported_pad),
        Restriction(["Resize"], "it samples at other positions", _may_resample_batch, _resize_each_element),
        Restriction(["Resize"], "it samples at other positions", _is_unsupported_resize),
        Restriction(["GridSample"], "it is bilinear, and does not reflect", _is_unsupported_sampling),
        Restriction(["DepthToSpace"], "it has PyTorch's order", lambda node: node.attrs.get("mode") != "CRD"),
        Restriction(
            ["RNN", "GRU", "LSTM"], "it has PyTorch's usual form only", _is_unsupported_recurrence, shared.no_remedy
        ),
        Restriction(["LayerNormalization"], "it gives no statistics", lambda node: node.output_count > 1),
        Restriction(
            ["CumSum"],
            "it sums forward, inclusively",
            lambda node: node.attrs.get("exclusive") or node.attrs.get("reverse"),
        ),
        Restriction(
            ["GatherND"],
            "its 'indices' must be a constant",
            lambda node: node.has_non_constant(1) or node.attrs.get("batch_dims"),
        ),
    ],
    fails_on_empty=frozenset(),
    non_finite_faults={
        **dict.fromkeys(["Relu", "Clip", "Max", "Min", "MaxPool", "ReduceMax", "ReduceMin"], "may lose a NaN"),
        **dict.fromkeys(["Sigmoid", "Tanh", "Softmax"], "may give a finite number for NaN"),
    },
)
