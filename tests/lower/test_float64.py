"""Float64 on a target without it: data gets a warning, and sizes round as in Python."""

import math

import pytest
import torch
from helpers import Apply, needs_caffe2

import torchferry


@pytest.mark.parametrize(
    ("function", "name", "is_warned"),
    [
        (lambda x: (x.double() * 1e-3).cumsum(0).float(), "m.tflite", True),
        (lambda x: torch.nn.functional.gelu(x.double()), "m.onnx", True),
        (lambda x: (x.double() * 1e-3).cumsum(0), "m.onnx", False),
        (lambda x: x / math.sqrt(x.shape[0]), "m.tflite", False),
    ],
)
def test_float64_that_is_computed_in_float32_is_a_warning(tmp_path, function, name, is_warned):
    result = torchferry.convert(Apply(function), torch.randn(5), tmp_path / name, dynamic={"x": {0: "n"}})
    warnings = [text for text in result.warnings if "computes in float32" in text]
    assert len(warnings) == is_warned
    assert all("test_float64.py" in text for text in warnings)


def scaled_sizes(x):
    n = x.shape[0]
    sizes = [
        int(n * 0.7),
        int(n * 0.29),
        math.floor(n / 1.1),
        math.ceil(n * 1.1),
        math.ceil(n / 0.7),
        int(n * (1 / 49)),
    ]
    return torch.tensor(sizes)


@pytest.mark.parametrize("to", ["tflite", pytest.param("caffe2", marks=[pytest.mark.sweep, needs_caffe2])])
def test_a_scaled_size_rounds_as_in_python(tmp_path, to):
    path = tmp_path / ("m.tflite" if to == "tflite" else "m")
    result = torchferry.convert(Apply(scaled_sizes), torch.zeros(12), path, to=to, dynamic={"x": {0: "n"}})
    with torchferry.load(result.files[0]) as loaded:
        for n in [*range(1, 400), *range(7700, 200_000, 7700)]:
            [actual] = loaded(torch.zeros(n)).values()
            assert actual.tolist() == scaled_sizes(torch.zeros(n)).tolist(), n


def test_other_rounding_of_a_size_is_refused(tmp_path):
    model = Apply(lambda x: x[: int(x.shape[0] ** 0.7)])
    with pytest.raises(torchferry.ConversionError, match="needs float64"):
        torchferry.convert(model, torch.zeros(12), tmp_path / "m.tflite", dynamic={"x": {0: "n"}})
