"""Each target's form of an operator agrees with PyTorch at the ends of its domain, or the user is warned."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Apply, needs_caffe2

import torchferry

INF = math.inf
BELOW_ONE = 1 - 2**-24
ABOVE_ONE = 1 + 2**-23
PICTURE = torch.arange(1.0, 13).view(1, 1, 3, 4)


def both_signs(*values):
    return [*values, *(-value for value in values)]


def sampled(mode, padding):
    def sample(x):
        grid = torch.stack([x, torch.full_like(x, 0.1)], 1)[None, None]
        return F.grid_sample(PICTURE, grid, mode, padding, align_corners=False).flatten()

    return sample


UNIT = both_signs(0.0, 1e-30, 1e-7, 0.03, 0.05, BELOW_ONE, 1.0, 1.5)
FINITE = both_signs(0.0, 1e-30, 1e-7, 0.03, 0.5, 1.0, 2.5, 20.0, 2**23 + 1.0, 1e30)
ALL = [*FINITE, INF, -INF]
FAR = both_signs(1.0, 1.1, 3e9, 1e19)

#: For each operator, the function and the values at which it is tried.
TABLE = {
    "acos": (torch.acos, UNIT),
    "asin": (torch.asin, UNIT),
    "atanh": (torch.atanh, UNIT),
    "atan": (torch.atan, ALL),
    "acosh": (torch.acosh, [0.5, 1.0, ABOVE_ONE, 1.01, 1e30]),
    "asinh": (torch.asinh, FINITE),
    "sinh": (torch.sinh, both_signs(0.0, 1e-30, 1e-7, 89.2, 100.0, INF)),
    "cosh": (torch.cosh, both_signs(0.0, 89.2, 100.0, INF)),
    "tan": (torch.tan, both_signs(0.0, 1e-30, 1.5, 20.0)),
    "erf": (torch.erf, ALL),
    "softplus": (lambda x: F.softplus(x) + 1, ALL),
    "rsqrt": (torch.rsqrt, FINITE),
    "division by a root": (lambda x: (x + 1) / x.sqrt(), [0.0, 1e-30, 1e30]),
    "power": (lambda x: x**-3, both_signs(0.0, 1.0, 2.5, INF)),
    "power of zero": (lambda x: (x - x) ** x, both_signs(0.0, 0.5, 2.0)),
    "integer power": (lambda x: torch.tensor([[-1], [0], [1]]) ** x.long(), [0.0, 1.0, 64.0, 70001.0]),
    "fmod": (lambda x: x.fmod(0.7), both_signs(0.0, 0.7, 2**23 + 1.0, 1e19, INF)),
    "remainder": (lambda x: x % -3, both_signs(1.0, 3.0, 1e19)),
    "sign": (torch.sign, ALL),
    "round": (torch.round, [*ALL, 1.5, -1.5, 0.5 - 2**-25]),
    "isinf": (torch.isinf, [*ALL, 3.4e38, math.nan]),
    "isnan": (torch.isnan, [*ALL, math.nan]),
    "lower bound": (lambda x: x.clamp(min=-1), ALL),
    "upper bound": (lambda x: x.clamp(max=1), ALL),
    "bilinear, zeros": (sampled("bilinear", "zeros"), FAR),
    "bilinear, border": (sampled("bilinear", "border"), [*FAR, INF, -INF, math.nan]),
    "nearest, zeros": (sampled("nearest", "zeros"), [*FAR, INF, -INF, math.nan]),
    "bicubic, border": (sampled("bicubic", "border"), FAR),
}

TARGETS = [
    pytest.param("m.onnx", {"opset": 9}, id="opset 9"),
    pytest.param("m.onnx", {"opset": 11}, id="opset 11"),
    pytest.param("m.tflite", {}, id="tflite"),
    pytest.param("m", {"to": "tf"}, id="tf", marks=pytest.mark.sweep),
    pytest.param("m", {"to": "caffe2"}, id="caffe2", marks=[pytest.mark.sweep, needs_caffe2]),
]


def whole_table(x):
    """Gives each function its own piece of x, so that one conversion serves them all."""
    pieces = x.split([len(values) for _, values in TABLE.values()])
    return [function(piece) for (function, _), piece in zip(TABLE.values(), pieces)]


@pytest.mark.parametrize(("name", "options"), TARGETS)
def test_operators_agree_with_pytorch_at_the_ends_of_their_domains(tmp_path, name, options):
    x = torch.tensor([value for _, values in TABLE.values() for value in values])
    result = torchferry.convert(Apply(whole_table), torch.rand(len(x)), tmp_path / name, **options)
    with torchferry.load(result.files[0]) as loaded:
        outputs = loaded(x).values()
    for operator, actual, expected in zip(TABLE, outputs, whole_table(x), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, err_msg=operator)


def test_an_engine_raises_integers_to_negative_and_large_powers(tmp_path):
    def power(x):
        return torch.tensor([[-1], [1], [2], [3]]) ** x

    result = torchferry.convert(Apply(power), torch.arange(6), tmp_path / "m.tflite")
    exponents = torch.tensor([-3, -2, 0, 39, 64, 65])
    with torchferry.load(result.files[0]) as loaded:
        [actual] = loaded(exponents).values()
    np.testing.assert_array_equal(actual, power(exponents))


@pytest.mark.parametrize(
    ("function", "name", "options", "warning"),
    [
        (lambda x: x.abs().add(1).log().isinf(), "m.tflite", {}, "Log gives a finite number for infinity"),
        (lambda x: x.abs().add(1).log() + x.tanh().exp(), "m.tflite", {}, None),
        (lambda x: x.abs().add(1).log().cumsum(0), "m.onnx", {"opset": 9}, "CumSum makes NaN"),
    ],
)
def test_a_fault_at_infinity_is_reported_where_it_matters(tmp_path, function, name, options, warning):
    result = torchferry.convert(Apply(function), torch.randn(5), tmp_path / name, **options)
    reported = [text for text in result.warnings if text.startswith("In ")]
    assert [warning in text for text in reported] == ([True] if warning else [])
