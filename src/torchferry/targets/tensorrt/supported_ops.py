"""The table in releases.toml as targets of the legaliser."""

from __future__ import annotations

import functools
import re
import tomllib
from importlib import resources
from typing import Any

import numpy as np

from torchferry.core.errors import UsageError
from torchferry.graph.builder import constant_value
from torchferry.lower import convolution
from torchferry.lower import restrictions as shared
from torchferry.lower.reductions import REDUCTIONS
from torchferry.lower.resize import optional_input
from torchferry.lower.restrictions import constant_inputs
from torchferry.lower.rules import LoweringBuilder, T
from torchferry.lower.target import EngineTarget, PendingNode, Restriction, kernels

_TYPES = {
    "float": {T.FLOAT, T.FLOAT16},
    "int": {T.INT32, T.INT64},
    "bool": {T.BOOL},
    "uint8": {T.UINT8},
    "quantised": {T.FLOAT, T.FLOAT16, T.INT8},
}
_MOST_AXES, _MOST_OF_TOP_K = 8, 3839
_POOLS = ["AveragePool", "MaxPool", "LpPool"]


def _is_no_zero_border(call: PendingNode) -> bool:
    pads, axes = (
        np.array(call.attrs["pads"]) if "pads" in call.attrs else constant_value(call.input(1)),
        constant_value(call.input(3)),
    )
    filler = call.attrs.get("value", 0) if call.input(2) is None else constant_value(call.input(2))
    rank = call.rank if pads is None or axes is not None else pads.size // 2
    if pads is None or filler is None or rank < 4 or call.attrs.get("mode", "constant") != "constant":
        return True
    leading = (np.arange(rank) if axes is None else axes % rank) < rank - 2
    return bool(np.any(filler) or pads.reshape(2, -1)[:, leading].any())


def _resizes_otherwise(call: PendingNode, transforms: tuple[str, ...], roundings: tuple[str, ...] | None) -> bool:
    """Before opset 11 it has two inputs, and is asymmetric."""
    attrs, is_old = call.attrs, len(call.inputs) == 2
    transform = attrs.get("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel")
    mode, rounding = (
        attrs.get("mode", "nearest"),
        attrs.get("nearest_mode", "floor" if is_old else "round_prefer_floor"),
    )
    is_modern = attrs.get("antialias") or attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    rounds_otherwise = mode == "nearest" and roundings is not None and rounding not in roundings
    return bool(mode == "cubic" or transform not in transforms or rounds_otherwise or is_modern)


def _has_varying_scales(call: PendingNode) -> bool:
    scales = optional_input(call.input(1 if len(call.inputs) == 2 else 2))
    return scales is not None and constant_value(scales) is None


def _is_no_plain_einsum(call: PendingNode) -> bool:
    operands = call.attrs["equation"].partition("->")[0].replace(" ", "").split(",")
    return any("." in spec or len({*spec}) < len(spec) for spec in operands)


def _has_negative_index(call: PendingNode) -> bool:
    return (indices := constant_value(call.inputs[1])) is not None and bool((indices < 0).any())


def _as_image(op: LoweringBuilder, *inputs: Any, **attrs: Any) -> Any:
    return convolution.in_two_dimensions(op, *inputs, **attrs) if op.count == 1 else None


_TRANSFORMS = ("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric", "align_corners")
_RESTRICTIONS: dict[str, list[Restriction]] = {
    "clip_bounds": [Restriction(["Clip"], "its bounds must be constants", lambda call: call.varies(1, 2))],
    "conv_weights": [constant_inputs(["Conv"], "W", 1, 2)],
    "cumsum_axis": [constant_inputs(["CumSum"], "axis", 1)],
    "einsum_forms": [Restriction(["Einsum"], "it takes no ellipsis and no diagonal", _is_no_plain_einsum)],
    "float_range": [
        Restriction(
            ["Range"], "its floats must be constants", lambda call: call.x.dtype == T.FLOAT and call.varies(0, 1, 2)
        )
    ],
    "grid_rank": [Restriction(["GridSample"], "it takes four axes", lambda call: call.rank != 4)],
    "lstm_forms": [Restriction(["LSTM"], "it has one layout", lambda call: call.attrs.get("layout"))],
    "negative_index": [
        Restriction(["Gather"], "it takes no negative index", _has_negative_index),
        shared.NEGATIVE_INDEX,
        Restriction(["GatherElements"], "it takes no negative index", _has_negative_index),
    ],
    "norm_outputs": [Restriction(["LayerNormalization"], "it has one output", lambda call: call.count > 1)],
    "norm_rank": [Restriction(["InstanceNormalization"], "it takes up to five axes", lambda call: call.rank > 5)],
    "norm_weights": [
        Restriction(["InstanceNormalization"], "its scale and bias must be constants", lambda call: call.varies(1, 2))
    ],
    "one_hot_depth": [Restriction(["OneHot"], "its 'depth' must be a constant", lambda call: call.varies(1))],
    "pad_axes": [constant_inputs(["Pad"], "axes", 3)],
    "padding": [Restriction(["Pad"], "it pads the last two of four axes with zeros, by constants", _is_no_zero_border)],
    "pool_dilations": [Restriction(_POOLS, "it takes no dilations", lambda call: call.above_one("dilations"))],
    "pool_indices": [Restriction(["MaxPool"], "it gives no indices", lambda call: call.count > 1)],
    "quantisation_constants": [constant_inputs(["QuantizeLinear", "DequantizeLinear"], "scale", 1, 2)],
    "reduction_axes": [constant_inputs(REDUCTIONS, "axes", 1)],
    "resize_modes": [
        Restriction(
            ["Resize"], "it is nearest or linear, and plain", lambda call: _resizes_otherwise(call, _TRANSFORMS, None)
        )
    ],
    "resize_modes_of_7": [
        Restriction(
            ["Resize"],
            "it is nearest or linear, asymmetric, and rounds down",
            lambda call: _resizes_otherwise(call, ("asymmetric",), ("floor",)),
        )
    ],
    "resize_scales": [Restriction(["Resize", "Upsample"], "its 'scales' must be a constant", _has_varying_scales)],
    "scatter_reduction": [
        Restriction(
            ["ScatterND", "ScatterElements"],
            "it takes no reduction",
            lambda call: call.attrs.get("reduction", "none") != "none",
            shared.no_remedy,
        )
    ],
    "sequence_shape": [
        Restriction(
            ["ReverseSequence"], "it takes a fixed shape", lambda call: not (call.x.shape and call.x.shape.is_static())
        )
    ],
    "slice_axes": [constant_inputs(["Slice"], "axes", 3)],
    "spatial_axes": [
        Restriction(shared.WINDOWS, "it has two or three spatial axes", lambda call: call.rank == 3, _as_image),
        Restriction(shared.WINDOWS, "it has two or three spatial axes", lambda call: call.rank > 5, shared.no_remedy),
    ],
    "split_sizes": [Restriction(["Split"], "its 'split' must be a constant", lambda call: call.varies(1))],
    "squeeze_axes": [constant_inputs(["Squeeze", "Unsqueeze"], "axes", 1)],
    "top_k_count": [constant_inputs(["TopK"], "K", 1)],
    "top_k_largest": [
        Restriction(
            ["TopK"],
            f"its K is at most {_MOST_OF_TOP_K}",
            lambda call: (k := constant_value(call.input(1))) is not None and k.max() > _MOST_OF_TOP_K,
            shared.no_remedy,
        )
    ],
    "transposed_weights": [constant_inputs(["ConvTranspose"], "W", 1, 2)],
    "zero_point": [
        Restriction(
            ["QuantizeLinear", "DequantizeLinear"],
            "its zero point must be 0",
            lambda call: call.varies(2) or np.any(constant_value(call.input(2))),
            shared.no_remedy,
        )
    ],
}


@functools.cache
def _releases() -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath("releases.toml").read_text(encoding="utf-8"))


def engine(version: str) -> EngineTarget:
    """That of the newest release in the table which is not newer than this one."""
    wanted = [*map(int, version.split(".")), 0][:2] if re.fullmatch(r"\d{1,3}(\.\d{1,3}){0,3}", version) else []
    releases = {name: facts for name, facts in _releases().items() if [*map(int, name.split("."))] <= wanted}
    if not releases or wanted[0] > max(int(name.partition(".")[0]) for name in _releases()) + 5:  # as 86 for 8.6
        raise UsageError(f"There are no facts on TensorRT '{version}'.", hint=f"Choose from: {', '.join(_releases())}.")
    found: dict[str, Any] = {}
    names: set[str] = set()
    for facts in releases.values():
        groups = [(listed, key.split("_")) for key, listed in facts.items() if key.partition("_")[0] in _TYPES]
        found |= kernels(*((listed, set().union(*map(_TYPES.__getitem__, kinds))) for listed, kinds in groups))
        names = names.union(facts.get("gains", ())).difference(facts.get("loses", ()))
    too_many = Restriction(
        found, f"it takes at most {_MOST_AXES} axes", lambda call: call.rank > _MOST_AXES, shared.no_remedy
    )
    whole_product = Restriction(
        ["ReduceProd"], "it takes floats", lambda call: call.x.dtype not in found["ReduceProd"], is_certain=False
    )
    own = [each for name in sorted(names) for each in _RESTRICTIONS[name]]
    return EngineTarget(
        facts["opset"], f"TensorRT {list(releases)[-1]}", found, [too_many, shared.ROUNDED_SIZE, *own, whole_product]
    )
