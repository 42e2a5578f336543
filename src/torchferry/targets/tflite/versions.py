"""Gives each TFLite operator the lowest version that has the types, ranks and options which it uses.

A runtime rejects a file that names a version which it does not know. So a version that is too high shuts out devices
that could run the file, and with one that is too low, an old runtime may ignore an option and compute something else.
FULLY_CONNECTED, for example, is version 1 in float32, 4 in int8, and 5 in either if it keeps the leading axes.

The numbers are those of `GetBuiltinOperatorVersion` in TFLite's `op_version.cc`, for the operators that we write.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import Value

T = ir.DataType

_INT8_IN_VERSION_2 = """ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND CONCATENATION DEPTH_TO_SPACE
EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL LOG_SOFTMAX LOGISTIC MAX_POOL_2D MAXIMUM MEAN MINIMUM MIRROR_PAD NOT_EQUAL
REDUCE_MAX REDUCE_MIN RELU RELU6 SOFTMAX SPACE_TO_BATCH_ND SPACE_TO_DEPTH SUM TANH TOPK_V2"""

#: For each operator, the version that brought each type of its data. All other types are in its first version.
_VERSIONS_OF_TYPES: dict[str, dict[ir.DataType, int]] = {
    **{builtin: {T.INT8: 2} for builtin in _INT8_IN_VERSION_2.split()},
    "ABS": {T.INT8: 2, T.INT32: 5},
    "ADD": {T.INT8: 2, T.INT64: 4},
    "BROADCAST_TO": {T.INT8: 3, T.INT16: 3},
    "CAST": {T.UINT32: 2, T.INT8: 3, T.UINT16: 4, T.FLOAT16: 5, T.DOUBLE: 5},
    "CONV_2D": {T.INT8: 3},
    "DEPTHWISE_CONV_2D": {T.INT8: 3},
    "DEQUANTIZE": {T.INT8: 2, T.FLOAT16: 3},
    "FILL": {T.BOOL: 2, T.INT8: 3, T.INT16: 3, T.FLOAT16: 4},
    "FLOOR_DIV": {T.FLOAT: 2},
    "FULLY_CONNECTED": {T.INT8: 4},
    "GATHER": {T.INT8: 2, T.BOOL: 3},
    "GATHER_ND": {T.BOOL: 5},
    "MUL": {T.INT8: 2, T.INT64: 5},
    "PAD": {T.INT8: 2, T.BOOL: 5},
    "PADV2": {T.INT8: 2, T.BOOL: 5},
    "RANGE": {T.INT64: 2},
    "SIGN": {T.INT32: 2},
    "SPLIT": {T.INT8: 2, T.INT32: 3},
    "STRIDED_SLICE": {T.INT8: 2, T.BOOL: 3},
    "SUB": {T.INT8: 2, T.INT64: 4},
    "TILE": {T.INT8: 3},
    "TRANSPOSE": {T.INT8: 2, T.BOOL: 3},
}

#: The operators whose data is their second input. The first is a shape or an axis.
_DATA_IS_SECOND = ("FILL", "SPLIT")


def lowest_version(
    builtin: str, inputs: Sequence[Value | None], outputs: Sequence[Value], options: Mapping[str, Any]
) -> int:
    """`builtin` is the schema's name of the operator. An input that is left out is None."""
    operands = [x for x in inputs if x is not None]
    data = [operands[1] if builtin in _DATA_IS_SECOND else operands[0]]
    if builtin == "CAST":
        data.append(outputs[0])
    by_type = _VERSIONS_OF_TYPES.get(builtin, {})
    versions = [by_type[x.dtype] for x in data if x.dtype in by_type]
    return max([_version_of_form(builtin, operands, options), *versions])


def _version_of_form(builtin: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> int:
    """Returns the version that the options and the shapes need."""
    rank = len(inputs[0].shape or ())
    match builtin:
        case "BROADCAST_TO":  # its first version was withdrawn
            return 2
        case "CONV_2D" if inputs[0].shape[3] != inputs[1].shape[3]:  # in groups
            return 6
        case "CONV_2D" if inputs[0].dtype != inputs[1].dtype:  # dynamic range, with a scale for each channel
            return 5
        case "FULLY_CONNECTED" if inputs[0].dtype != inputs[1].dtype:  # the same
            return 12
        case "DEQUANTIZE" if "scale" in inputs[0].meta and np.size(inputs[0].meta["scale"].scale) > 1:
            return 5
        case "DEPTHWISE_CONV_2D" if options["dilation_w_factor"] > 1 or options["dilation_h_factor"] > 1:
            return 2
        case "FULLY_CONNECTED" if options["keep_num_dims"]:
            return 5
        case "TRANSPOSE_CONV" if len(inputs) > 3:  # with a bias
            return 3
        case "RESIZE_BILINEAR" if options.get("half_pixel_centers"):
            return 3
        case "RESIZE_NEAREST_NEIGHBOR" if options.get("half_pixel_centers") or options.get("align_corners"):
            return 3
        case "GATHER" if options.get("batch_dims"):
            return 5
        case "STRIDED_SLICE" if options.get("ellipsis_mask") or options.get("new_axis_mask"):
            return 6
        case "TRANSPOSE" if rank > 5:
            return 6
        case "PAD" | "PADV2" | "STRIDED_SLICE" | "TRANSPOSE" if rank > 4:
            return 4
        case "BATCH_TO_SPACE_ND" | "SPACE_TO_BATCH_ND" if rank != 4:
            return 3
        case "MAXIMUM" | "MINIMUM" | "SUB" if _broadcasts_five_axes(inputs):
            return 3
        case "DIV" if _broadcasts_five_axes(inputs):
            return 2
        case "WHERE" if inputs[0].dtype != T.BOOL:
            return 2
    return 1


def _broadcasts_five_axes(inputs: Sequence[Value]) -> bool:
    left, right = inputs
    return left.shape != right.shape and any(len(x.shape or ()) > 4 for x in inputs)
