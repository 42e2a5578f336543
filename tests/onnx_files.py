"""Writes ONNX files without torchferry, for the tests that convert, check and edit other tools' files."""

import onnx
import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    """A small classifier, several of whose operators differ between opsets."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.act = nn.ReLU()
        self.norm = nn.LayerNorm(4)
        self.head = nn.Linear(4, 5)

    def forward(self, x):
        features = F.interpolate(self.act(self.conv(x)), scale_factor=2, mode="bilinear").softmax(1)
        return self.head(self.norm(F.adaptive_avg_pool2d(features**2, 1).view(x.size(0), -1)))


def export_with_torch(folder, model, opset, dynamic=True, dynamo=False):
    """Writes folder/in.onnx with `torch.onnx.export`. Its input is the image `x`, and its output is `y`."""
    path = folder / "in.onnx"
    torch.onnx.export(
        model.eval(),
        (torch.randn(1, 3, 8, 8),),
        path,
        opset_version=opset,
        dynamo=dynamo,
        input_names=["x"],
        output_names=["y"],
        dynamic_axes={"x": {0: "n", 2: "h"}} if dynamic else None,
    )
    return path


def save_onnx_text(folder, text, opset=18):
    """Writes folder/in.onnx from a graph in ONNX's text syntax, with a custom domain `vendor`."""
    path = folder / "in.onnx"
    header = f'<ir_version: 8, opset_import: ["": {opset}, "vendor": 1]>'
    onnx.save(onnx.parser.parse_model(f"{header}\n{text}"), path)
    return path
