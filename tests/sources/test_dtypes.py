"""`--dtype` casts a model, and one that was pickled in half precision is cast unasked."""

import copy

import pytest
import torch
from helpers import assert_matches

import torchferry
from torchferry.core.errors import UsageError


def network():
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)).eval()


def test_the_users_module_keeps_its_dtype(tmp_path):
    model = network().half()
    model(torch.rand(2, 3).half()).sum().backward()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(UsageError, match="--dtype float32"):
        torchferry.convert(model, torch.rand(2, 3), tmp_path / "m.onnx")
    torchferry.convert(model, torch.rand(2, 3).half(), tmp_path / "m.onnx", dtype=torch.float32)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[0].weight.grad.dtype == torch.float16
    assert_matches(tmp_path / "m.onnx", model.float(), torch.randn(2, 3))


def test_a_checkpoint_is_not_rounded_to_the_old_dtype(tmp_path):
    trained = network()
    torch.save(trained.state_dict(), tmp_path / "w.pth")
    options = {"weights": tmp_path / "w.pth", "dtype": "float32"}
    torchferry.convert(network().bfloat16(), torch.rand(2, 3), tmp_path / "m.onnx", **options)
    assert_matches(tmp_path / "m.onnx", trained, torch.randn(2, 3))


def test_a_model_that_was_pickled_in_half_precision_follows_the_example(tmp_path):
    model = network().half()
    torch.save({"epoch": 3, "model": None, "ema": model}, tmp_path / "last.pt")
    result = torchferry.convert(tmp_path / "last.pt", torch.rand(2, 3).half(), tmp_path / "m.onnx")
    assert result.outputs[0]["dtype"] == "float16"
    result = torchferry.convert(tmp_path / "last.pt", torch.rand(2, 3), tmp_path / "m.onnx")
    assert "cast to float32" in result.repairs[0]
    assert_matches(tmp_path / "m.onnx", model.float(), torch.randn(2, 3))


def test_an_unknown_dtype_is_a_usage_error(tmp_path):
    with pytest.raises(UsageError, match="--dtype is float32"):
        torchferry.convert(network(), torch.rand(2, 3), tmp_path / "m.onnx", dtype="int8")
