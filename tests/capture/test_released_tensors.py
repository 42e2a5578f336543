"""A trace lets go of the tensors that the model has no more use for, and still follows those that it has."""

import weakref

import torch
from helpers import ROWS, assert_matches, convert_right
from torch import nn

import torchferry
from torchferry.capture.tracer import aliasing


class Windows(nn.Module):
    """Only a detached alias holds the memory while the layer runs."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Tanh()

    def forward(self, x):
        alias = (x * 2).detach()
        y = self.layer(x)
        return alias.as_strided((3, 2), (1, 1)) + y[:3, None]


def test_strides_are_known_after_a_sweep(monkeypatch, tmp_path):
    monkeypatch.setattr(aliasing, "_BYTES_BETWEEN_SWEEPS", 0)
    monkeypatch.setattr(aliasing, "_BYTES_PER_VISIT", 0)
    model = Windows()
    torchferry.convert(model, torch.randn(5), tmp_path / "m.onnx", dynamic={"x": {0: "length"}})
    assert_matches(tmp_path / "m.onnx", model, torch.randn(9))


def test_a_sweep_leaves_it_known_whether_a_reshape_is_a_view(monkeypatch, tmp_path):
    def function(x):
        y = x * 2
        z = y[:, ::2].reshape(-1)
        y += x.tanh()
        return z

    monkeypatch.setattr(aliasing, "_BYTES_BETWEEN_SWEEPS", 0)
    monkeypatch.setattr(aliasing, "_BYTES_PER_VISIT", 0)
    convert_right(tmp_path, function, [(2, 7), (2, 6), (1, 7), (3, 2)], ROWS)


def test_no_activation_outlives_its_trace(monkeypatch, tmp_path):
    results = []
    bind = aliasing.AliasTracker.bind

    def watched_bind(self, tensor, *args):
        results.append(weakref.ref(tensor))
        bind(self, tensor, *args)

    monkeypatch.setattr(aliasing.AliasTracker, "bind", watched_bind)
    torchferry.convert(nn.Sequential(nn.Tanh(), nn.Sigmoid()), torch.randn(5), tmp_path / "m.onnx")
    assert len(results) >= 3
    assert all(result() is None for result in results)
