"""torchvision's compiled operators."""

from __future__ import annotations

from torchferry.capture.ir.builder import FLOAT, INT64, GraphBuilder
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.registry import translates

_ALL_BOXES = 2**31 - 1  # NonMaxSuppression needs a limit on the boxes that it keeps, and torchvision has none.


@translates("torchvision::deform_conv2d")
def deform_conv(
    op: GraphBuilder,
    x: Value,
    weight: Value,
    offset: Value,
    mask: Value,
    bias: Value,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> Value:
    return op.DeformConv(
        x,
        weight,
        offset,
        bias,
        mask if use_mask else None,
        group=groups,
        offset_group=offset_groups,
        strides=[stride_h, stride_w],
        pads=[pad_h, pad_w, pad_h, pad_w],
        dilations=[dilation_h, dilation_w],
    )


@translates("torchvision::nms")
def nms(op: GraphBuilder, boxes: Value, scores: Value, iou_threshold: float) -> Value:
    # ONNX swaps the corners of an inverted box, where for torchvision it overlaps nothing. A box without area does the
    # same, so an inverted one is collapsed to that.
    top_left = op.slice(boxes, 1, 0, 2)
    bottom_right = op.Max(op.slice(boxes, 1, 2, 4), top_left)
    boxes = op.Concat(top_left, bottom_right, axis=1)
    # ONNX takes a batch of images and several classes, and returns rows of (image, class, box).
    boxes = op.Unsqueeze(op.cast(boxes, FLOAT), [0])
    scores = op.Unsqueeze(op.cast(scores, FLOAT), [0, 1])
    selected = op.NonMaxSuppression(boxes, scores, [_ALL_BOXES], [iou_threshold])
    return op.Gather(selected, 2, axis=1)


@translates("torchvision::roi_align")
def roi_align(
    op: GraphBuilder, x: Value, rois: Value, scale: float, height: int, width: int, sampling_ratio: int, aligned: bool
) -> Value:
    """Each row of `rois` is the index of an image, followed by a box."""
    boxes = op.slice(rois, 1, 1, 5)
    image_indices = op.cast(op.Gather(rois, 0, axis=1), INT64)
    return op.RoiAlign(
        x,
        boxes,
        image_indices,
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=height,
        output_width=width,
        sampling_ratio=max(sampling_ratio, 0),
        spatial_scale=float(scale),
    )
