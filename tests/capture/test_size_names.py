"""The dynamic axes of outputs have names that say what they are."""

import numpy as np
import torch
from torch import nn
from torchvision.ops import nms

import torchferry


class Strided(nn.Module):
    def forward(self, x):
        return nn.functional.avg_pool1d(x, 8), x[..., ::2][..., ::2], x.repeat(1, 1, 2)


class Detector(nn.Module):
    def forward(self, boxes, scores):
        kept = nms(boxes, scores, 0.5)
        return boxes[kept], scores[kept], scores[scores > 0.5], scores[scores > 0.2], scores.round().unique()


def test_formulas(tmp_path):
    result = torchferry.convert(Strided(), torch.rand(1, 2, 16), tmp_path / "m.onnx", dynamic={"x": {2: "height"}})
    assert [port["shape"][2] for port in result.outputs] == ["height/8", "ceil(height/4)", "2*height"]
    outputs = torchferry.load(tmp_path / "m.onnx")(np.ones((1, 2, 21), np.float32))
    assert [output.shape[2] for output in outputs.values()] == [2, 6, 42]


def test_counts_never_share_a_name_with_another_size(tmp_path):
    corners = torch.rand(6, 2)
    example = (torch.cat([corners, corners + 1], 1), torch.rand(6))
    dynamic = {"boxes": {0: "selected"}, "scores": {0: "selected"}}
    result = torchferry.convert(Detector(), example, tmp_path / "m.onnx", dynamic=dynamic)
    names = [port["shape"][0] for port in result.outputs]
    assert names == ["detections", "detections", "selected_2", "selected_3", "selected_4"]
