"""A conversion leaves the model's large weights with the values and the memory that they had."""

import torch
from torch import nn

import torchferry


class Decaying(nn.Linear):
    def forward(self, x):
        self.weight.data.mul_(0.5)
        return super().forward(x)


def test_large_weights_that_the_model_writes_to_are_restored(tmp_path):
    model = Decaying(128, 128)
    before = model.weight.detach().clone()
    torchferry.convert(model, torch.randn(2, 128), tmp_path / "m.onnx")
    assert torch.equal(model.weight, before)


def test_the_model_can_still_be_trained_and_keeps_its_numpy_views(tmp_path):
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128))
    view = model[0].weight.detach().numpy()
    before = model[1].weight.detach().clone()
    torchferry.convert(model, torch.randn(2, 128), tmp_path / "m.onnx")

    model(torch.randn(2, 128)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert torch.equal(torch.from_numpy(view), model[0].weight)
    assert not torch.equal(model[1].weight, before)
