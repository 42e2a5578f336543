"""A stack of layers that the data may leave early stays unrolled, with one path for each exit."""

import numpy as np
import torch
from helpers import run_file

import torchferry


class Pruning(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Threshold(-100.0, index) for index in range(6))

    def forward(self, x):
        for index in range(len(self.layers)):
            if x.shape[0] == 0 or x.sum() > 50:
                break
            x = self.layers[index](x) * 2 - 1
            x = x[x > 0]
        return x, index


def test_many_exits_at_one_line(tmp_path):
    model = Pruning()
    example = torch.tensor([1.0, 1.1, 0.3])
    result = torchferry.convert(model, example, tmp_path / "m.onnx", dynamic={"x": [0]}, keep_outputs=[0, 1])
    assert not any("Loop" in repair for repair in result.repairs)
    for values in ([60.0], [0.2, 0.7], [0.9, 9.0, 3.0], [1.0, 1.0]):
        x = torch.tensor(values)
        for got, expected in zip(run_file(result.files[0], x), model(x), strict=True):
            np.testing.assert_allclose(got, expected)
