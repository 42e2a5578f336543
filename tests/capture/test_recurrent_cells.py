"""A recurrent cell's file is valid for the sizes that PyTorch takes, and PyTorch does not broadcast a state."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import torchferry
from torchferry.core.errors import UsageError


class Step(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x, state):
        if isinstance(self.cell, nn.LSTMCell):
            return self.cell(x, (x, state))[0]
        return self.cell(x, state)


class Gradient(Step):
    def forward(self, x, state):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(super().forward(x, state).sum(), x)[0]


class Forgiving(Step):
    def forward(self, x, state):
        try:
            return super().forward(x, state)
        except RuntimeError:
            return -x


MODELS = {
    "gru": lambda: Step(nn.GRUCell(4, 4)),
    "lstm": lambda: Step(nn.LSTMCell(4, 4)),
    "tanh": lambda: Step(nn.RNNCell(4, 4)),
    "relu": lambda: Step(nn.RNNCell(4, 4, nonlinearity="relu")),
    "quantized": lambda: torch.ao.quantization.quantize_dynamic(Step(nn.GRUCell(4, 4))),
    "gradient of gru": lambda: Gradient(nn.GRUCell(4, 4)),
    "gradient of tanh": lambda: Gradient(nn.RNNCell(4, 4)),
    "error caught": lambda: Forgiving(nn.GRUCell(4, 4)),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_file_takes_the_batch_sizes_that_pytorch_takes(tmp_path, name):
    model = MODELS[name]()
    example = (torch.randn(2, 4), torch.randn(2, 4))
    dynamic = {"x": {0: "batch"}, "state": {0: "states"}}
    torchferry.convert(model, example, tmp_path / "m.onnx", dynamic=dynamic)
    with torchferry.load(tmp_path / "m.onnx") as file:
        for batch, states in itertools.product([1, 3], repeat=2):
            x = torch.randn(batch, 4)
            state = torch.randn(states, 4)
            try:
                expected = model(x, state).detach()
            except RuntimeError:
                with pytest.raises(UsageError, match="valid only where"):
                    file(x.numpy(), state.numpy())
            else:
                [actual] = file(x.numpy(), state.numpy()).values()
                np.testing.assert_allclose(actual, expected, atol=1e-5)
