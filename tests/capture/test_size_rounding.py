"""Arithmetic on a size rounds in the file as it does in Python or NumPy, at every size."""

import math

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import Apply, convert_right, limits, skip_up_to

import torchferry
from torchferry.shapes import algebra as sym
from torchferry.shapes import expr, float32_forms, float_functions

FORMULAS = {
    "float32": lambda n: [
        int(np.float32(n) * 0.7),
        int(n * np.float32(0.7)),
        int(np.float32(0.7) * n),
        int(np.int64(n) * np.float32(0.7)),
        int(float(np.float32(n)) * 0.7),
        int(np.floor(np.float32(n) / 10 * 7)),
        int(np.ceil(n / 1).astype(np.float32) * 0.7),
        int(np.sqrt(np.float32(n)) * np.sqrt(np.float32(n))),
        int(np.float32(n) * 0.7 // 0.1),
    ],
    "float16": lambda n: [int(np.float16(n) * 0.7), int(np.float16(n) / 3 * 3)],
    "integers": lambda n: [int(np.int32(n) * np.int32(2**21)), int(np.int64(n).astype(np.uint8)), int(np.int32(n / 2))],
    "arrays": lambda n: [
        int((np.array([n, 1], dtype=np.float32) * 0.7)[0]),
        int((np.float32([n, 1]) * 0.7)[0]),
        int((np.array([0.7], np.float32) * n)[0]),
        int((np.array([0.7, n], np.float32) * n)[0]),
        int((n * np.array([0.7, n], np.float32))[0]),
        int(np.array([n, 0.5])[0] * 0.7),
    ],
    "tensors": lambda n: [
        int(torch.tensor(n).float() * 0.7),
        int(torch.tensor(n * 0.7)),
        int(torch.tensor([n / 10]).item() * 10),
        int(torch.tensor(n) / 10 * 7),
        int(torch.tensor(np.float64(n)) * 0.7),
        int(torch.tensor(160 * n / 441).ceil()),
        int((100 - torch.tensor(n) * 0.3).round()),
        int(torch.div(torch.tensor(n / 2).long() - 9, 4, rounding_mode="trunc")),
    ],
    "math": lambda n: [
        math.isqrt(n),
        (n - 1).bit_length(),
        (n * 2**45 - 1).bit_length(),
        int(math.log10(n)),
        math.ceil(math.log2(n)),
        int(math.log(n, 3)),
        int(math.log(n) / math.log(2)),
        int(math.sin(n) * 1e9),
        int(math.cos(n) * 1e9),
        int(n * 0.25 + 2.0**52),
    ],
}


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_has_pythons_value_at_every_size(tmp_path, name):
    if name == "math":
        skip_up_to("onnxruntime", "1.24")  # It has no Cos for float64.
    formula = FORMULAS[name]
    model = Apply(lambda x: torch.tensor(formula(x.shape[0])))
    result = torchferry.convert(model, torch.zeros(12), tmp_path / "m.onnx", dynamic={"x": {0: "length"}})
    session = onnxruntime.InferenceSession(str(result.files[0]))
    for length in range(1, 2200):
        [actual] = session.run(None, {"x": np.zeros(length, np.float32)})
        assert actual.tolist() == formula(length), length


def test_a_power_of_two_from_a_logarithm_is_a_size(tmp_path):
    def padded(x):
        length = x.shape[0]
        return [
            torch.nn.functional.pad(x, (0, size - length))
            for size in (
                1 << (length - 1).bit_length(),
                2 ** math.ceil(math.log2(length)),
                2 ** int(math.log(length, 2)),
            )
        ]

    convert_right(tmp_path, padded, [(6,), (1,), (8,), (9,)], {"x": {0: "length"}})


def test_isclose_on_a_size_is_a_branch(tmp_path):
    def doubled_near_a_second(x):
        return x * 2 if math.isclose(x.shape[0] / 100, 1, abs_tol=0.015) else x

    convert_right(tmp_path, doubled_near_a_second, [(4,), (98,), (99,), (101,), (102,)], {"x": {0: "length"}})


def test_a_sum_that_rounds_is_not_taken_for_a_ratio():
    floored = sym.floor(sym.add(sym.mul(expr.axis("h"), 0.25), 2.0**52))
    assert expr.Evaluator({"h": 3})(floored) == math.floor(3 * 0.25 + 2.0**52)


def test_a_remainder_by_zero_raises_as_in_python():
    with pytest.raises(ZeroDivisionError):
        sym.mod(expr.axis("h"), 0)


def test_a_window_of_dynamic_length_keeps_its_keyword_arguments(tmp_path):
    def windows(x):
        length = x.shape[0]
        hamming = torch.hamming_window(length, periodic=False, alpha=0.6, beta=0.3)
        return x * hamming + torch.hann_window(window_length=length, periodic=False)

    convert_right(tmp_path, windows, [(8,), (1,), (21,)], {"x": {0: "length"}})


@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
def test_a_length_that_went_through_a_float_tensor_is_still_a_size(tmp_path, suffix):
    def frames(x):
        x = x[: torch.ceil(torch.as_tensor(2 * x.shape[0] / 3)).long()]
        assert x.shape[0] >= 8
        return x.as_strided((1 + (x.shape[0] - 8) // 3, 8), (3, 1)) * 2

    result = torchferry.convert(Apply(frames), torch.rand(40), tmp_path / f"m.{suffix}", dynamic={"x": {0: "n"}})
    assert limits(result) == ["n is at least 11"]
    with torchferry.load(result.files[0]) as loaded:
        for length in (11, 15, 16, 100):
            x = torch.rand(length)
            np.testing.assert_allclose(loaded(x)["output"], frames(x))


@pytest.mark.parametrize(("up", "down"), [(160, 441), (441, 160), (3, 2), (2046, 2047)])
def test_a_quotient_rounds_alike_without_float64(up, down):
    lengths = (2 ** np.random.default_rng(0).uniform(0, 30, 200_000)).astype(np.int64)
    quotient = float_functions.narrowed(sym.div(sym.mul(expr.axis("n"), up), down), "float32")
    actual = expr.Evaluator({"n": lengths})(float32_forms.float32_form(quotient))
    for rounding in (np.ceil, np.floor, np.rint):
        np.testing.assert_array_equal(rounding(actual), rounding((up * lengths / down).astype(np.float32)))
