"""The dynamic axes of outputs have names that say what they are."""

import numpy as np
import torch
from torch import nn
from torchvision.ops import nms

import torchferry


class Strided(nn.Module):
    def forward(self, x):
        return nn.functional.avg_pool1d(x, 8), x[..., ::2][..., ::2], x[..., ::3].repeat(1, 1, 2)


class Detector(nn.Module):
    def forward(self, boxes, scores):
        kept = nms(boxes, scores, 0.5)
        return boxes[kept], scores[kept], scores[scores > 0.5], scores[scores > 0.2], scores.round().unique()


def test_formulas(tmp_path):
    result = torchferry.convert(Strided(), torch.rand(1, 2, 16), tmp_path / "m.onnx", dynamic={"x": {2: "height"}})
    assert [port["shape"][2] for port in result.outputs] == ["height/8", "ceil(height/4)", "2*ceil(height/3)"]
    outputs = torchferry.load(tmp_path / "m.onnx")(np.ones((1, 2, 21), np.float32))
    assert [output.shape[2] for output in outputs.values()] == [2, 6, 14]


def test_counts_never_share_a_name_with_another_size(tmp_path):
    corners = torch.rand(6, 2)
    example = (torch.cat([corners, corners + 1], 1), torch.rand(6))
    dynamic = {"boxes": {0: "selected"}, "scores": {0: "selected"}}
    result = torchferry.convert(Detector(), example, tmp_path / "m.onnx", dynamic=dynamic)
    names = [port["shape"][0] for port in result.outputs]
    assert names == ["detections", "detections", "selected_2", "selected_3", "selected_4"]


def test_a_size_that_is_the_same_on_both_sides_keeps_its_name(tmp_path):
    class Refined(nn.Module):
        def forward(self, x, ratio):
            small = nn.functional.interpolate(x, scale_factor=ratio)
            if ratio != 1:
                return nn.functional.interpolate(torch.cat([small, small], 1), x.shape[2]), small
            return torch.cat([x[..., ::2].repeat_interleave(2, 2)[..., : x.shape[2]], x], 1), small

    options = {"dynamic": {"x": {2: "length"}}, "variables": ["ratio"]}
    result = torchferry.convert(Refined(), (torch.rand(1, 2, 16), 0.5), tmp_path / "m.onnx", **options)
    assert [port["shape"][2] for port in result.outputs] == ["length", "computed"]
    with torchferry.load(tmp_path / "m.onnx") as loaded:
        for ratio in (1.0, 0.25):
            x = torch.rand(1, 2, 21)
            for got, expected in zip(loaded(x, np.float32(ratio)).values(), Refined()(x, ratio), strict=True):
                np.testing.assert_allclose(got, expected)
