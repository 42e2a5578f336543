"""The forms of operators that some release of TensorRT rejects, under the names that releases.toml gives them.

A restriction without a remedy of its own goes to the operator's `@decomposes` rules.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx_ir import DataType as T

from torchferry.graph.builder import Value, constant_value
from torchferry.lower import convolution, indexing
from torchferry.lower import restrictions as shared
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.reductions import REDUCTIONS
from torchferry.lower.resize import optional_input
from torchferry.lower.restrictions import constant_inputs
from torchferry.lower.target import PendingNode, Restriction
from torchferry.targets.tensorrt import branches, loops, nested_branches

_LARGEST_K = 3840
#: A linear Resize changes at most this many axes, which are the last.
_INTERPOLATED_AXES = 3

_POOLS = ["AveragePool", "MaxPool", "LpPool"]
_RESIZE_TRANSFORMS = ("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric", "align_corners")


def _is_unsupported_pad(node: PendingNode) -> bool:
    """Only zeros around the last two of at least four axes are supported.

    Before opset 11, the amounts and the value are attributes.
    """
    pads = np.array(node.attrs["pads"]) if "pads" in node.attrs else constant_value(node.input(1))
    value = node.attrs.get("value", 0) if node.input(2) is None else constant_value(node.input(2))
    if pads is None or value is None or node.attrs.get("mode", "constant") != "constant":
        return True
    axes = constant_value(node.input(3))
    if axes is None:
        rank = pads.size // 2
        axes = np.arange(rank)
    else:
        rank = node.rank
    if rank < 4:
        return True
    leading_pads = pads.reshape(2, -1)[:, axes % rank < rank - 2]
    return bool(np.any(value) or leading_pads.any())


def _is_old_resize(node: PendingNode) -> bool:
    """Before opset 11, Resize has two inputs, is asymmetric, and rounds down."""
    return len(node.inputs) == 2


def _resize_transform(node: PendingNode) -> str:
    default = "asymmetric" if _is_old_resize(node) else "half_pixel"
    return node.attrs.get("coordinate_transformation_mode", default)


def _is_unsupported_resize(node: PendingNode) -> bool:
    return bool(
        node.attrs.get("mode") == "cubic"
        or _resize_transform(node) not in _RESIZE_TRANSFORMS
        or node.attrs.get("antialias")
        or node.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    )


def _is_unsupported_resize_in_7(node: PendingNode) -> bool:
    if _is_unsupported_resize(node) or _resize_transform(node) != "asymmetric":
        return True
    default_rounding = "floor" if _is_old_resize(node) else "round_prefer_floor"
    rounding = node.attrs.get("nearest_mode", default_rounding)
    return node.attrs.get("mode", "nearest") == "nearest" and rounding != "floor"


def _has_varying_scales(node: PendingNode) -> bool:
    scales = optional_input(node.input(1 if _is_old_resize(node) else 2))
    return scales is not None and constant_value(scales) is None


def _has_ellipsis_or_diagonal(node: PendingNode) -> bool:
    left_side, _, _ = node.attrs["equation"].partition("->")
    operands = left_side.replace(" ", "").split(",")
    return any("." in subscripts or len(set(subscripts)) < len(subscripts) for subscripts in operands)


def _has_negative_index(node: PendingNode) -> bool:
    indices = constant_value(node.inputs[1])
    return indices is not None and bool((indices < 0).any())


def _has_too_large_k(node: PendingNode) -> bool:
    k = constant_value(node.input(1))
    return k is not None and k.max() > _LARGEST_K


def _interpolates_leading_axes(node: PendingNode) -> bool:
    scales = constant_value(node.input(1 if _is_old_resize(node) else 2))
    if scales is None or node.attrs.get("mode", "nearest") == "nearest":
        return False
    axes = np.array(node.attrs.get("axes", range(scales.size)), int)
    if "axes" in node.attrs:
        leading = axes % node.rank < node.rank - _INTERPOLATED_AXES
    else:
        leading = axes < scales.size - _INTERPOLATED_AXES
    return bool(scales.size and (scales[leading] != 1).any())


def _has_dynamic_input(node: PendingNode) -> bool:
    return any(x is not None and (x.shape is None or not x.shape.is_static()) for x in node.inputs)


def _extra_padding_at_end(node: PendingNode) -> np.ndarray:
    before, after = np.reshape(node.attrs.get("pads", [0, 0]), (2, -1))
    return np.asarray(after - before)


def _reduces(node: PendingNode) -> bool:
    return bool(node.attrs.get("reduction", "none") != "none")


def _is_asymmetric_quantization(node: PendingNode) -> bool:
    """A QuantizeLinear without a zero point gives uint8."""
    zero_point = node.input(2)
    if zero_point is None:
        return node.op_type == "QuantizeLinear" and node.attrs.get("output_dtype") != T.INT8
    return node.has_non_constant(2) or zero_point.dtype == T.UINT8 or bool(np.any(constant_value(zero_point)))


def _is_unsupported_attention(node: PendingNode) -> bool:
    has_other_rank = any(x is not None and x.shape is not None and len(x.shape) != 4 for x in node.inputs)
    has_cache = any(node.inputs[4:]) or node.output_count > 1
    return has_other_rank or has_cache or bool(node.attrs.get("softcap"))


def _is_unsupported_stft(node: PendingNode) -> bool:
    is_complex = node.x.shape is not None and len(node.x.shape) == 3 and node.x.shape[2] == 2
    return is_complex or node.has_non_constant(1, 2)


def _unchanged(op: LoweringBuilder, *inputs: Value, **attrs: Any) -> Any:
    """The remedy for a node that a pass over the whole graph deals with afterwards."""
    return op.native(op.op_type, *inputs, **attrs)


def _without_reduction(op: LoweringBuilder, *inputs: Value, **_: Any) -> Any:
    return op.native("ScatterND", *inputs)


def _on_a_column(op: LoweringBuilder, x: Value, *, axis: int = 0, **attrs: Any) -> Any:
    """Searches a vector as a matrix of one column."""
    found = op.call(op.op_type, op.Unsqueeze(x, [1]), axis=0, **attrs)
    return op.Squeeze(found, [-1])


def _as_2d_window(op: LoweringBuilder, *inputs: Any, **attrs: Any) -> Any:
    """Writes a 1-D convolution or pool as a 2-D one. It declines a MaxPool that also gives its indices."""
    if op.output_count != 1:
        return None
    return convolution.in_two_dimensions(op, *inputs, **attrs)


#: By the names under `gains` and `loses` in the table.
RESTRICTIONS: dict[str, list[Restriction]] = {
    "arg_rank": [Restriction(["ArgMax", "ArgMin"], "it takes no vector", lambda node: node.rank == 1, _on_a_column)],
    "attention_forms": [
        Restriction(["Attention"], "it takes four axes, no cache and no softcap", _is_unsupported_attention)
    ],
    "average_pads": [
        Restriction(
            ["AveragePool"],
            "it pads the end as much as the start, or by one more",
            lambda node: not np.isin(_extra_padding_at_end(node), (0, 1)).all(),
        )
    ],
    "branch_ranks": [branches.DIFFERENT_RANKS],
    "branch_shapes": [branches.UNEQUAL_FOR_GOOD, branches.UNEQUAL],
    "branch_sizes": [branches.PARTLY_EQUAL],
    "clip_bounds": [Restriction(["Clip"], "its bounds must be constants", lambda node: node.has_non_constant(1, 2))],
    "conv_weights": [constant_inputs(["Conv"], "W", 1, 2)],
    "cumsum_axis": [constant_inputs(["CumSum"], "axis", 1)],
    "cumsum_shape": [Restriction(["CumSum"], "it takes a fixed shape", _has_dynamic_input)],
    "dft_plugin": [Restriction(["DFT"], "it needs a plugin", lambda node: True, is_certain=False)],
    "early_exits": [loops.NO_EARLY_EXIT],
    "einsum_forms": [Restriction(["Einsum"], "it takes no ellipsis and no diagonal", _has_ellipsis_or_diagonal)],
    "einsum_letters": [
        Restriction(
            ["Einsum"], "it takes no capital letters", lambda node: any(map(str.isupper, node.attrs["equation"]))
        )
    ],
    "eye_shape": [Restriction(["EyeLike"], "it takes a fixed shape", _has_dynamic_input)],
    "float_range": [
        Restriction(
            ["Range"],
            "its floats must be constants",
            lambda node: node.x.dtype == T.FLOAT and node.has_non_constant(0, 1, 2),
        )
    ],
    "gather_shape": [Restriction(["GatherElements"], "it takes fixed shapes", _has_dynamic_input)],
    "grid_rank": [Restriction(["GridSample"], "it takes four axes", lambda node: node.rank != 4)],
    "loops": loops.RESTRICTIONS,
    "lstm_forms": [
        Restriction(["LSTM"], "it has one layout", lambda node: node.attrs.get("layout")),
        Restriction(["LSTM"], "it does not couple its gates", lambda node: node.attrs.get("input_forget")),
    ],
    "mixed_power": [shared.MIXED_POWER],
    "negative_index": [
        Restriction(["Gather"], "it takes no negative index", _has_negative_index),
        shared.NEGATIVE_INDEX,
        Restriction(["GatherElements"], "it takes no negative index", _has_negative_index),
    ],
    "nested_branches": [nested_branches.NESTED],
    "norm_orders": [
        Restriction(["LpPool", "LpNormalization"], "its p is 1 or 2", lambda node: node.attrs.get("p", 2) not in (1, 2))
    ],
    "norm_outputs": [Restriction(["LayerNormalization"], "it has one output", lambda node: node.output_count > 1)],
    "norm_rank": [Restriction(["InstanceNormalization"], "it takes up to five axes", lambda node: node.rank > 5)],
    "norm_shape": [Restriction(["InstanceNormalization"], "it takes a fixed shape", _has_dynamic_input)],
    "norm_weights": [
        Restriction(
            ["InstanceNormalization"], "its scale and bias must be constants", lambda node: node.has_non_constant(1, 2)
        )
    ],
    "one_hot_depth": [Restriction(["OneHot"], "its 'depth' must be a constant", lambda node: node.has_non_constant(1))],
    "pad_axes": [constant_inputs(["Pad"], "axes", 3)],
    "padding": [
        Restriction(["Pad"], "it pads the last two of four axes with zeros, by constants", _is_unsupported_pad)
    ],
    "pool_dilations": [Restriction(_POOLS, "it takes no dilations", lambda node: node.exceeds_one("dilations"))],
    "pool_indices": [Restriction(["MaxPool"], "it gives no indices", lambda node: node.output_count > 1)],
    "quantisation_constants": [constant_inputs(["QuantizeLinear", "DequantizeLinear"], "scale", 1, 2)],
    "real_stft": [
        Restriction(["STFT"], "it takes a real signal, and a constant step and window", _is_unsupported_stft)
    ],
    "reduction_axes": [constant_inputs(REDUCTIONS, "axes", 1)],
    "resize_axes": [Restriction(["Resize"], "it interpolates only the last three axes", _interpolates_leading_axes)],
    "resize_modes": [
        Restriction(
            ["Resize"],
            "it is nearest or linear, without antialiasing, cropping or a kept aspect ratio",
            _is_unsupported_resize,
        )
    ],
    "resize_modes_of_7": [
        Restriction(
            ["Resize"],
            "it is nearest or linear, asymmetric, and rounds down",
            _is_unsupported_resize_in_7,
        )
    ],
    "resize_scales": [Restriction(["Resize", "Upsample"], "its 'scales' must be a constant", _has_varying_scales)],
    "scatter_nd_attribute": [
        Restriction(
            ["ScatterND"],
            "it takes no attribute 'reduction'",
            lambda node: node.attrs.get("reduction") == "none",
            _without_reduction,
        )
    ],
    "scatter_nd_reduction": [
        Restriction(["ScatterND"], "it takes no reduction", _reduces, indexing.scatter_nd_by_rows)
    ],
    "scatter_reduction": [
        Restriction(["ScatterElements"], "it takes no reduction", _reduces, indexing.scatter_by_comparing)
    ],
    "sequence_shape": [Restriction(["ReverseSequence"], "it takes a fixed shape", _has_dynamic_input)],
    "slice_axes": [constant_inputs(["Slice"], "axes", 3)],
    "spatial_axes": [
        Restriction(
            shared.WINDOW_OPERATORS, "it has two or three spatial axes", lambda node: node.rank == 3, _as_2d_window
        ),
        Restriction(
            shared.WINDOW_OPERATORS, "it has two or three spatial axes", lambda node: node.rank > 5, shared.no_remedy
        ),
    ],
    "split_sizes": [Restriction(["Split"], "its 'split' must be a constant", lambda node: node.has_non_constant(1))],
    "squeeze_axes": [constant_inputs(["Squeeze", "Unsqueeze"], "axes", 1)],
    "squeeze_shape": [
        Restriction(
            ["Squeeze"],
            "it needs its axes where the shape is dynamic",
            lambda node: node.input(1) is None and "axes" not in node.attrs and _has_dynamic_input(node),
            shared.no_remedy,
        )
    ],
    "top_k_count": [constant_inputs(["TopK"], "K", 1)],
    "top_k_largest": [
        Restriction(
            ["TopK"],
            f"its K is at most {_LARGEST_K}",
            _has_too_large_k,
            shared.no_remedy,
        )
    ],
    "transposed_dilations": [
        Restriction(
            ["ConvTranspose"],
            "it takes no dilations",
            lambda node: node.exceeds_one("dilations"),
            convolution.dilation_as_zeros,
        )
    ],
    "transposed_pads": [
        Restriction(
            ["ConvTranspose"],
            "it pads both ends of a volume alike",
            lambda node: node.rank == 5 and _extra_padding_at_end(node).any(),
            convolution.cropped_afterwards,
        )
    ],
    "transposed_strides": [
        Restriction(
            ["ConvTranspose"],
            "it takes strides or dilations, but not both",
            lambda node: node.exceeds_one("dilations") and node.exceeds_one("strides"),
            convolution.dilation_as_zeros,
        )
    ],
    "transposed_weights": [constant_inputs(["ConvTranspose"], "W", 1, 2)],
    # Its parser takes a missing `upper` for 0, where ONNX says 1.
    "trilu_forms": [
        Restriction(
            ["Trilu"],
            "it takes up to three axes, and needs 'upper'",
            lambda node: node.rank > 3 or "upper" not in node.attrs,
        )
    ],
    "uint8_ports": [
        Restriction(
            ["Cast"],
            "only the inputs and outputs of a graph may be uint8",
            lambda node: node.x.dtype == T.UINT8 and node.x.producer() is not None,
            _unchanged,
        )
    ],
    "zero_point": [
        Restriction(
            ["QuantizeLinear", "DequantizeLinear"],
            "its zero point must be 0, in int8",
            _is_asymmetric_quantization,
            shared.no_remedy,
        )
    ],
}
