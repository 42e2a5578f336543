"""Turns the table in releases.toml into a target for the legaliser.

Each release in that file lists what changed since the one before: operators under the types that they take, and the
names of the restrictions that it gains or loses. This file defines those restrictions, and adds up the releases.
"""

from __future__ import annotations

import functools
import re
import tomllib
from collections.abc import Collection
from importlib import resources
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from torchferry.core.errors import UsageError
from torchferry.graph.builder import constant_value
from torchferry.lower import convolution
from torchferry.lower import restrictions as shared
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.reductions import REDUCTIONS
from torchferry.lower.resize import optional_input
from torchferry.lower.restrictions import constant_inputs
from torchferry.lower.target import EngineTarget, PendingNode, Restriction, kernel_table

#: The words that the table's keys are made of. The operators under `float_int` take the types of both words.
_TYPE_GROUPS = {
    "float": {T.FLOAT, T.FLOAT16},
    "int": {T.INT32, T.INT64},
    "bool": {T.BOOL},
    "uint8": {T.UINT8},
    "quantised": {T.FLOAT, T.FLOAT16, T.INT8},
}

# Limits of TensorRT itself.
_HIGHEST_RANK = 8
_LARGEST_K = 3839

#: A version may be this many major releases newer than the table. Beyond that it is taken for a typo, as 86 for 8.6.
_FUTURE_MAJOR_RELEASES = 5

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


def _as_2d_window(op: LoweringBuilder, *inputs: Any, **attrs: Any) -> Any:
    """Writes a 1-D convolution or pool as a 2-D one. It declines a MaxPool that also gives its indices."""
    if op.output_count != 1:
        return None
    return convolution.in_two_dimensions(op, *inputs, **attrs)


#: By the names under `gains` and `loses` in the table.
_RESTRICTIONS: dict[str, list[Restriction]] = {
    "clip_bounds": [Restriction(["Clip"], "its bounds must be constants", lambda node: node.has_non_constant(1, 2))],
    "conv_weights": [constant_inputs(["Conv"], "W", 1, 2)],
    "cumsum_axis": [constant_inputs(["CumSum"], "axis", 1)],
    "einsum_forms": [Restriction(["Einsum"], "it takes no ellipsis and no diagonal", _has_ellipsis_or_diagonal)],
    "float_range": [
        Restriction(
            ["Range"],
            "its floats must be constants",
            lambda node: node.x.dtype == T.FLOAT and node.has_non_constant(0, 1, 2),
        )
    ],
    "grid_rank": [Restriction(["GridSample"], "it takes four axes", lambda node: node.rank != 4)],
    "lstm_forms": [Restriction(["LSTM"], "it has one layout", lambda node: node.attrs.get("layout"))],
    "negative_index": [
        Restriction(["Gather"], "it takes no negative index", _has_negative_index),
        shared.NEGATIVE_INDEX,
        Restriction(["GatherElements"], "it takes no negative index", _has_negative_index),
    ],
    "norm_outputs": [Restriction(["LayerNormalization"], "it has one output", lambda node: node.output_count > 1)],
    "norm_rank": [Restriction(["InstanceNormalization"], "it takes up to five axes", lambda node: node.rank > 5)],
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
    "reduction_axes": [constant_inputs(REDUCTIONS, "axes", 1)],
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
    "scatter_reduction": [
        Restriction(
            ["ScatterND", "ScatterElements"],
            "it takes no reduction",
            lambda node: node.attrs.get("reduction", "none") != "none",
            shared.no_remedy,
        )
    ],
    "sequence_shape": [
        Restriction(
            ["ReverseSequence"], "it takes a fixed shape", lambda node: not (node.x.shape and node.x.shape.is_static())
        )
    ],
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
    "top_k_count": [constant_inputs(["TopK"], "K", 1)],
    "top_k_largest": [
        Restriction(
            ["TopK"],
            f"its K is at most {_LARGEST_K}",
            _has_too_large_k,
            shared.no_remedy,
        )
    ],
    "transposed_weights": [constant_inputs(["ConvTranspose"], "W", 1, 2)],
    "zero_point": [
        Restriction(
            ["QuantizeLinear", "DequantizeLinear"],
            "its zero point must be 0",
            lambda node: node.has_non_constant(2) or np.any(constant_value(node.input(2))),
            shared.no_remedy,
        )
    ],
}


@functools.cache
def _releases() -> dict[str, dict[str, Any]]:
    """Returns the table's entries by version, the oldest first."""
    return tomllib.loads(resources.files(__package__).joinpath("releases.toml").read_text(encoding="utf-8"))


def target_for_version(version: str) -> EngineTarget:
    """Returns the target for the newest release in the table that is not newer than `version`."""
    releases = _releases_up_to(version)
    if not releases:
        raise UsageError(f"There are no facts on TensorRT '{version}'.", hint=f"Choose from: {', '.join(_releases())}.")
    supported: dict[str, Collection[ir.DataType]] = {}
    restriction_names: set[str] = set()
    for release in releases.values():
        supported |= _kernels_of(release)
        restriction_names.update(release.get("gains", ()))
        restriction_names.difference_update(release.get("loses", ()))
    newest = list(releases)[-1]
    restrictions = _restrictions_for(supported, restriction_names)
    return EngineTarget(releases[newest]["opset"], f"TensorRT {newest}", supported, restrictions)


def _major_and_minor(version: str) -> tuple[int, int]:
    major, minor, *_ = f"{version}.0".split(".")
    return int(major), int(minor)


def _releases_up_to(version: str) -> dict[str, dict[str, Any]]:
    """Returns the entries that are not newer than `version`, and none if that is not a plausible version."""
    if not re.fullmatch(r"\d{1,3}(\.\d{1,3}){0,3}", version):
        return {}
    major, minor = _major_and_minor(version)
    newest_major, _ = max(_major_and_minor(name) for name in _releases())
    if major > newest_major + _FUTURE_MAJOR_RELEASES:
        return {}
    return {name: release for name, release in _releases().items() if _major_and_minor(name) <= (major, minor)}


def _kernels_of(release: dict[str, Any]) -> dict[str, Collection[ir.DataType]]:
    """Returns the operators that one entry lists, each with its types."""
    groups = []
    for key, op_types in release.items():
        words = key.split("_")
        if words[0] in _TYPE_GROUPS:
            groups.append((op_types, {dtype for word in words for dtype in _TYPE_GROUPS[word]}))
    return kernel_table(*groups)


def _restrictions_for(supported: dict[str, Collection[ir.DataType]], names: set[str]) -> list[Restriction]:
    """Returns the named restrictions, together with those of every release."""
    too_many_axes = Restriction(
        supported, f"it takes at most {_HIGHEST_RANK} axes", lambda node: node.rank > _HIGHEST_RANK, shared.no_remedy
    )
    integer_product = Restriction(
        ["ReduceProd"], "it takes floats", lambda node: node.x.dtype not in supported["ReduceProd"], is_certain=False
    )
    named = [restriction for name in sorted(names) for restriction in _RESTRICTIONS[name]]
    return [too_many_axes, shared.ROUNDED_SIZE, *named, integer_product]
