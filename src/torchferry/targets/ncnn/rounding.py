"""Slower forms of layers that round less. A file gets them only after it has failed its verification without.

Each function changes a finished graph of layers, and returns what to tell the user, or None if it found nothing to do.
"""

from __future__ import annotations

import onnx_ir as ir

from torchferry.graph import editing, operators
from torchferry.targets.ncnn.layer_types import NO_WINOGRAD
from torchferry.targets.ncnn.network import blobs_of, new_layer, set_parameters
from torchferry.targets.ncnn.reductions import POOLING_TYPES, reduction_parameters

_MEAN = POOLING_TYPES["ReduceMean"]
#: A sum of this many equal numbers is off by about as much as a convolution.
_SHORT_SUM = 256


def average_rows_first(model: ir.Model) -> str | None:
    """Pooling adds a whole image one pixel after another, and on a flat image all the errors go one way."""
    layers = [layer for layer in model.graph if _is_long_mean(layer)]
    if not layers:
        return None
    for layer in layers:
        [image] = blobs_of(layer)
        assert image.shape is not None
        channels, height, width = image.shape
        name = f"{layer.name}/rows"
        if isinstance(width, int):
            window = {"kernel_w": width, "kernel_h": 1, "pad_mode": 1, "count_include_pad": 1}
            rows = new_layer("Pooling", name, [image], [], {"pooling_type": _MEAN, **window})
        else:
            rows = new_layer("Reduction", name, [image], [], reduction_parameters("ReduceMean", [2]))
        rows.outputs[0].shape = ir.Shape([channels, height, 1])
        layer.prepend(rows)
        layer.replace_input_with(0, rows.outputs[0])
    editing.clean_up(model)
    return "The first file was not precise enough, so this one averages an image row by row."


def _is_long_mean(layer: ir.Node) -> bool:
    parameters = operators.attribute_values(layer)
    if not parameters.get("global_pooling") or parameters["pooling_type"] != _MEAN:
        return False
    [image] = blobs_of(layer)
    assert image.shape is not None
    _, height, width = image.shape
    if width == 1:
        return False
    return not (isinstance(height, int) and isinstance(width, int) and height * width <= _SHORT_SUM)


def turn_winograd_off(model: ir.Model) -> str | None:
    """Winograd's algorithm saves multiplications by adding and subtracting large intermediate values."""
    layers = [layer for layer in model.graph if _may_use_winograd(layer)]
    if not layers:
        return None
    for layer in layers:
        set_parameters(layer, featmask=NO_WINOGRAD)
    return "ncnn's fast kernels for 3x3 convolutions rounded too coarsely, so the file turns them off."


def _may_use_winograd(layer: ir.Node) -> bool:
    parameters = operators.attribute_values(layer)
    if layer.op_type not in ("Convolution", "ConvolutionDepthWise") or "featmask" in parameters:
        return False
    is_depthwise = parameters.get("group") == parameters["num_output"]
    return not is_depthwise and all(parameters[f"kernel_{axis}"] == 3 for axis in "hw")
