"""Runtimes depart from their operators' definitions at sizes and values that no probe meets. Files must avoid that."""

import math

import pytest
import torch
from helpers import ROWS, Apply, assert_loaded_matches, assert_matches, convert_right, op_types

import torchferry


def test_sums_into_rows_use_the_scatter_that_has_no_race(tmp_path):
    def sum_by_sign(x):
        rows = (x[:, 0] > 0).long()
        return x.new_zeros(2, 3).index_add(0, rows, x)

    result = convert_right(tmp_path, sum_by_sign, [(4, 3), (9, 3)], {"x": {0: "n"}})
    assert "ScatterElements" in op_types(result.files[0])
    assert "ScatterND" not in op_types(result.files[0])


@pytest.mark.parametrize(
    ("name", "function", "shapes"),
    [
        pytest.param(
            "m.pb",
            lambda x: x * (1e9 / (x.numel() * x.numel())),
            [(300, 200)],
            id="a product of sizes beyond int32",
        ),
        pytest.param(
            "m.tflite",
            lambda x: x[:1] + x.numel() * x.numel() / 2**30,
            [(300, 200)],
            id="a product of sizes beyond int32, in TFLite",
        ),
        pytest.param(
            "m.pb",
            lambda x: x[:, : int(x.shape[1] / 1.1)],
            [(1, 33), (1, 55), (1, 66)],
            id="a quotient that is just below an integer",
        ),
        pytest.param(
            "m.pb",
            lambda x: torch.full_like(x, -math.inf).scatter_reduce(1, (x > 9).long(), x, "amax"),
            [(2, 5)],
            id="a maximum scattered into minus infinity",
        ),
    ],
)
def test_tensorflow_matches_far_from_the_probes(tmp_path, name, function, shapes):
    result = torchferry.convert(Apply(function), torch.randn(2, 4), tmp_path / name, dynamic=ROWS)
    assert_loaded_matches(result.files[0], Apply(function), shapes)


@pytest.mark.parametrize("opset", [9, 10])
def test_a_write_at_indices_converts_before_the_opset_of_scatter_nd(tmp_path, opset):
    def write_at(x):
        values = x[:, None] * torch.tensor([1.0, 2.0])
        return torch.zeros(3, 4, 2).index_put((x // 4, x % 4), values)

    model = Apply(write_at)
    result = torchferry.convert(model, torch.tensor([1, 7]), tmp_path / "m.onnx", opset=opset, dynamic={"x": {0: "n"}})
    assert_matches(result.files[0], model, torch.tensor([11, 0, 5]))
