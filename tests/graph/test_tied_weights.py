"""A weight that a model uses in several layouts is in the file once."""

from pathlib import Path

import onnx
import pytest
import torch
import torch.nn.functional as F
from helpers import EVERY_TARGET, assert_loaded_matches, assert_matches, op_types

import torchferry

ROWS = 600
WIDTH = 48
WEIGHT_BYTES = ROWS * WIDTH * 4


class Tied(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = torch.nn.Parameter(torch.randn(ROWS, WIDTH) / 8)
        self.norm = torch.nn.BatchNorm1d(ROWS)
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        return self.function(self, x)


def language_model(model, x):
    return F.linear(F.embedding(x.argmax(-1), model.weight).tanh(), model.weight)


def autoencoder(model, x):
    code = model.norm(F.linear(x.flatten(0, 1), model.weight)).tanh()
    return F.linear(code, model.weight.t().contiguous())


def convolution_as_head(model, x):
    return F.conv1d(F.embedding(x.argmax(-1), model.weight).transpose(1, 2), model.weight[:, :, None])


def head_in_a_branch(model, x):
    hidden = F.embedding(x.argmax(-1), model.weight)
    if x.sum() > 0:
        return F.linear(hidden, model.weight)
    return hidden.sum(-1, keepdim=True).expand(-1, -1, ROWS)


def size_of(result):
    paths = [each for path in map(Path, result.files) for each in (path, *path.rglob("*"))]
    return sum(path.stat().st_size for path in paths if path.is_file())


@pytest.mark.parametrize("to", EVERY_TARGET)
def test_an_embedding_that_is_also_the_head_is_stored_once(tmp_path, to):
    model = Tied(language_model)
    result = torchferry.convert(model, torch.randn(2, 5, WIDTH), tmp_path / "model", to=to)
    assert size_of(result) < 1.2 * WEIGHT_BYTES
    assert_loaded_matches(tmp_path / "model", model, [(2, 5, WIDTH)])


@pytest.mark.parametrize("function", [autoencoder, convolution_as_head, head_in_a_branch])
def test_other_ties(tmp_path, function):
    model = Tied(function)
    x = torch.randn(2, 5, WIDTH)
    result = torchferry.convert(model, x, tmp_path / "model.onnx", opset=11)
    assert size_of(result) < 1.2 * WEIGHT_BYTES
    onnx.checker.check_model(result.files[0], full_check=True)
    assert_matches(result.files[0], model, x)
    assert_matches(result.files[0], model, -x)


def test_a_weight_that_differs_in_one_element_is_not_tied(tmp_path):
    def nearly_tied(model, x):
        head = model.weight.clone()
        head[1, 1] += 1e-6
        return F.linear(F.embedding(x.argmax(-1), model.weight), head)

    result = torchferry.convert(Tied(nearly_tied), torch.randn(2, 5, WIDTH), tmp_path / "model.onnx")
    assert size_of(result) > 2 * WEIGHT_BYTES


def test_the_tie_survives_fp16_and_another_conversion(tmp_path):
    model = Tied(language_model)
    x = torch.randn(2, 5, WIDTH)
    half = torchferry.convert(model, x, tmp_path / "half.onnx", precision="fp16")
    assert size_of(half) < 0.6 * WEIGHT_BYTES
    torchferry.convert(model, x, tmp_path / "first.onnx")
    again = torchferry.convert(tmp_path / "first.onnx", None, tmp_path / "again.onnx", opset=13)
    assert size_of(again) < 1.2 * WEIGHT_BYTES
    assert op_types(again.files[0]).count("Transpose") == 1
    assert_matches(again.files[0], model, x)


@pytest.mark.parametrize(("precision", "share"), [(None, 1.2), ("fp16", 0.6)])
def test_openvino(tmp_path, precision, share):
    model = Tied(language_model)
    result = torchferry.convert(model, torch.randn(2, 5, WIDTH), tmp_path / "model.xml", precision=precision)
    assert result.verified
    assert size_of(result) < share * WEIGHT_BYTES
