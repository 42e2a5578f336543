"""torchvision's compiled operators."""

from __future__ import annotations

from typing import Any

from torchferry.capture.ir.builder import FLOAT, INT64, GraphBuilder
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.registry import translates


@translates("torchvision::deform_conv2d")
def deform_conv(
    op: GraphBuilder, x: Value, weight: Value, offset: Value, mask: Value, bias: Value, *numbers: Any
) -> Value:
    strides, pads, dilations, (groups, offset_groups, masked) = numbers[0:2], numbers[2:4], numbers[4:6], numbers[6:]
    window = {"strides": strides, "pads": pads * 2, "dilations": dilations}
    return op.DeformConv(
        x, weight, offset, bias, mask if masked else None, group=groups, offset_group=offset_groups, **window
    )


@translates("torchvision::nms")
def nms(op: GraphBuilder, boxes: Value, scores: Value, threshold: float) -> Value:
    # ONNX turns an inverted box round. For torchvision it overlaps nothing, as one without area does.
    corner = op.slice(boxes, 1, 0, 2)
    boxes = op.Concat(corner, op.Max(op.slice(boxes, 1, 2, 4), corner), axis=1)
    boxes, scores = op.Unsqueeze(op.cast(boxes, FLOAT), [0]), op.Unsqueeze(op.cast(scores, FLOAT), [0, 1])
    return op.Gather(op.NonMaxSuppression(boxes, scores, [2**31 - 1], [threshold]), 2, axis=1)


@translates("torchvision::roi_align")
def roi_align(
    op: GraphBuilder, x: Value, rois: Value, scale: float, height: int, width: int, samples: int, aligned: bool
) -> Value:
    return op.RoiAlign(
        x,
        op.slice(rois, 1, 1, 5),
        op.cast(op.Gather(rois, 0, axis=1), INT64),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=height,
        output_width=width,
        sampling_ratio=max(samples, 0),
        spatial_scale=float(scale),
    )
