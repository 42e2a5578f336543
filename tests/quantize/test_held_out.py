"""What is said of a quantized file's error is true, also where the inputs are few or the sizes are others."""

import math

import numpy as np
import onnx
import pytest
import torch
from helpers import ROWS, Apply, run_file
from torch import nn

import torchferry
from torchferry.quantize.error import quantization_error
from torchferry.quantize.search import PrecisionSearch
from torchferry.runtimes.runner import RuntimeFailure, RuntimeTimeout


def two_layers():
    return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))


def random_inputs(count):
    return [torch.rand(8, 32) for _ in range(count)]


def to_int8(folder, model, samples, **options):
    return torchferry.convert(
        model, samples[0].clone(), folder / "m.onnx", samples=samples, precision="int8", **options
    )


def error_against_pytorch(result, model, inputs):
    got = np.stack([run_file(result.files[0], x)[0] for x in inputs])
    expected = np.stack([model(x).detach().numpy() for x in inputs])
    return np.sqrt(np.mean((got - expected) ** 2)) / expected.std()


@pytest.fixture
def choosing_inputs(monkeypatch):
    """Collects the bytes of every input that calibrates or chooses layers."""
    used = set()
    real_choose = PrecisionSearch._choose
    real_calibrate = PrecisionSearch._calibrate

    def add(feeds):
        used.update(array.tobytes() for feed in feeds for array in feed.values())

    def choose(self, layers, test_sets, diagnostics):
        for test_set in test_sets:
            add(test_set.feeds)
        return real_choose(self, layers, test_sets, diagnostics)

    def calibrate(self, feeds, diagnostics):
        add(feeds)
        return real_calibrate(self, feeds, diagnostics)

    monkeypatch.setattr(PrecisionSearch, "_choose", choose)
    monkeypatch.setattr(PrecisionSearch, "_calibrate", calibrate)
    return used


@pytest.mark.parametrize("copies", [1, 2])
def test_the_error_is_that_of_the_inputs_that_neither_calibrated_nor_chose(tmp_path, choosing_inputs, copies):
    model = two_layers()
    inputs = random_inputs(10)
    result = to_int8(tmp_path, model, inputs * copies)
    unused = [x for x in inputs if x.numpy().tobytes() not in choosing_inputs]
    assert len(unused) == 4
    assert result.precision["error"] == pytest.approx(error_against_pytorch(result, model, unused), rel=1e-3)
    assert not result.warnings


def test_held_out_inputs_that_changed_the_choice_no_longer_measure(tmp_path, choosing_inputs):
    model = two_layers()
    inputs = random_inputs(18)
    inputs[0] = inputs[0] * 1.8  # which the first layer would clip
    result = to_int8(tmp_path, model, inputs)
    unused = [x for x in inputs if x.numpy().tobytes() not in choosing_inputs]
    assert len(unused) == 3
    assert result.precision["error"] == pytest.approx(error_against_pytorch(result, model, unused), rel=1e-3)
    assert error_against_pytorch(result, model, inputs[:9:3]) < 0.1


def test_it_is_a_warning_when_every_held_out_input_had_to_choose(tmp_path):
    model = two_layers()
    inputs = random_inputs(9)
    inputs[0] = inputs[0] * 1.8
    result = to_int8(tmp_path, model, inputs)
    assert error_against_pytorch(result, model, inputs[::3]) <= result.precision["error"] * 1.001 < 0.1
    assert any("No input was left over" in warning for warning in result.warnings)


def test_a_sample_that_is_the_example_is_not_held_out(tmp_path):
    result = to_int8(tmp_path, two_layers(), random_inputs(1))
    assert any("No input was left over" in warning for warning in result.warnings)
    assert any("on the inputs that chose the layers" in note for note in result.notes)


def test_fp16_without_real_inputs_keeps_a_probe_out(tmp_path):
    result = torchferry.convert(two_layers(), torch.rand(8, 32), tmp_path / "m.onnx", precision="fp16")
    assert any("neither calibrated nor chose" in note for note in result.notes)
    names = [name for node in onnx.load(result.files[0]).graph.node for name in node.output]
    assert any(name.endswith("_float16") for name in names)


def test_a_size_at_which_a_tensor_outgrows_its_range_is_a_warning(tmp_path):
    model = Apply(lambda x, linear: linear(x.sum(1)), linear=nn.Linear(32, 32))
    samples = [torch.rand(2, 6, 32) for _ in range(9)]
    result = to_int8(tmp_path, model, samples, dynamic=ROWS)
    assert error_against_pytorch(result, model, [torch.rand(2, 14, 32)]) > 0.2
    assert any("length=" in warning and "above the permitted" in warning for warning in result.warnings)


def test_a_layer_whose_input_was_always_empty_stays_in_float(tmp_path):
    def function(x, always, rarely):
        return always(x) + rarely(x[x[:, 0] > 2]).sum(0)

    model = Apply(function, always=nn.Linear(32, 32), rarely=nn.Linear(32, 32))
    example = torch.rand(8, 32)
    example[0, 0] = 3
    result = torchferry.convert(model, example, tmp_path / "m.onnx", samples=random_inputs(9), precision="int8")
    weights = [tensor.name for tensor in onnx.load(result.files[0]).graph.initializer if tensor.name.endswith("int8")]
    assert len(weights) == 1
    assert "always" in weights[0]


@pytest.mark.parametrize(
    ("failure", "message"), [(RuntimeTimeout, "^no answer"), (RuntimeFailure, "no layer.*no answer")]
)
def test_a_runtimes_failure_is_told_and_a_timeout_ends_the_search(tmp_path, monkeypatch, failure, message):
    def fail(*_):
        raise failure("no answer")

    monkeypatch.setattr(PrecisionSearch, "_error_on", fail)
    with pytest.raises(torchferry.ConversionError, match=message):
        to_int8(tmp_path, two_layers(), random_inputs(6))


class Difference(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 32)

    def forward(self, left, right):
        return self.linear(left) - right


def test_the_input_that_unnamed_files_were_taken_for_is_told(tmp_path):
    for index, x in enumerate(random_inputs(6)):
        np.save(tmp_path / f"{index}.npy", x)
    example = tuple(random_inputs(2))
    result = torchferry.convert(Difference(), example, tmp_path / "m.onnx", precision="fp16", calibration=tmp_path)
    assert any("taken as 'left', though 'right'" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("got", "expected", "error"),
    [(-9, -math.inf, math.inf), (math.inf, 9, math.inf), (0, math.nan, math.inf), (-math.inf, -math.inf, 0)],
)
def test_an_infinity_that_comes_or_goes_is_an_infinite_error(got, expected, error):
    assert quantization_error([{"y": np.float32([1, 2, got])}], [{"y": np.float32([1, 2, expected])}]) == error
