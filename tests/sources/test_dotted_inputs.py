"""Inputs with dotted names build the dicts and lists that a model takes."""

import numpy as np
import pytest
import torch
from helpers import command_json, run_file, write

from torchferry.core.errors import UsageError
from torchferry.sources import dotted_inputs

MATCHER = """
import torch

class Matcher(torch.nn.Module):
    def forward(self, data):
        left, right = data["views"]
        return left["points"] @ right["points"].T * data["scale"] + left["bias"]
"""


def test_a_nested_argument_is_given_on_the_command_line(tmp_path):
    write(tmp_path, {"matcher.py": MATCHER})
    specs = ["data.views.1.points=5x2", "data.views.0.points=4x2", "data.views.0.bias=4x1", "data.scale=3"]
    flags = [word for spec in specs for word in ("--input", spec)]
    flags += ["--dynamic", "data.views.0=m", "--dynamic", "data=n"]
    status, result = command_json("convert", "matcher.py:Matcher", *flags, "-o", "m.onnx", cwd=tmp_path)
    assert status == 0
    assert [port["shape"] for port in result["inputs"]] == [["m", 2], ["m", 1], ["n", 2]]
    left, bias, right = torch.rand(7, 2), torch.rand(7, 1), torch.rand(3, 2)
    [got] = run_file(tmp_path / "m.onnx", left, bias, right)
    np.testing.assert_allclose(got, left @ right.T * 3 + bias, rtol=1e-5)


def test_a_dotted_name_that_starts_with_no_parameter_is_a_keyword():
    assert dotted_inputs.nest({"past.0": 1, "x.a": 2}, ["x"]) == {"past.0": 1, "x": {"a": 2}}


def test_an_input_cannot_be_given_whole_and_in_parts():
    with pytest.raises(UsageError, match="both as a whole and in parts"):
        dotted_inputs.nest({"x.a": 1, "x.a.b": 2}, ["x"])
