"""`--dynamic auto` finds the axes that a model lets vary, and names them."""

import pytest
import torch
from helpers import assert_matches, command_json, write
from torch import nn

import torchferry
from torchferry.core.errors import UsageError
from torchferry.options import parsers


class Calls(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function = function
        self.layer = layer

    def forward(self, a, b=None, c=None):
        return self.function(*(x for x in (self.layer, a, b, c) if x is not None))


def shapes(ports):
    return [port["shape"] for port in ports]


#: A model, the example's shapes, the shapes that the file should declare, and others on which it is run.
CASES = {
    "image": (
        lambda: nn.Conv2d(3, 2, 3, 2, 1),
        [(1, 3, 8, 8)],
        [["batch", 3, "height", "width"]],
        [(2, 3, 5, 11)],
    ),
    "classifier that also takes one pixel more": (
        lambda: nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 2)),
        [(1, 1, 8, 8)],
        [["batch", 1, 8, 8]],
        [(3, 1, 8, 8)],
    ),
    "mask that broadcasts": (
        lambda: Calls(lambda layer, x, mask: layer(x) * mask[..., None], nn.Linear(6, 2)),
        [(1, 6, 6), (1, 6)],
        [["batch", "length", 6], ["batch", "length"]],
        [(2, 3, 6), (2, 3)],
    ),
    "lengths that are equal by chance": (
        lambda: Calls(lambda layer, q, k, v: layer(q) @ layer(k).mT @ layer(v), nn.Linear(3, 3)),
        [(2, 4, 3)] * 3,
        [["batch", "length", 3], ["batch", "b_length", 3], ["batch", "b_length", 3]],
        [(3, 2, 3), (3, 5, 3), (3, 5, 3)],
    ),
    "time-major": (
        lambda: nn.GRU(3, 4),
        [(5, 1, 3), (1, 1, 4)],
        [["length", "batch", 3], [1, "batch", 4]],
        [(2, 3, 3), (1, 3, 4)],
    ),
    "pyramid": (
        lambda: Calls(lambda layer, fine, coarse: torch.cat([layer(fine), coarse], 1).sum(1), nn.Conv1d(2, 2, 2, 2)),
        [(1, 2, 8), (1, 2, 4)],
        [["batch", 2, "length"], ["batch", "b_axis_1", "b_axis_2"]],
        [(2, 2, 6), (2, 5, 3)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_chosen_axes(tmp_path, name):
    build, example, declared, other = CASES[name]
    model = build().eval()
    result = torchferry.convert(model, tuple(map(torch.randn, example)), tmp_path / "m.onnx", dynamic="auto")
    assert shapes(result.inputs) == declared
    assert_matches(tmp_path / "m.onnx", model, *map(torch.randn, other))


def test_an_axis_that_no_file_can_keep_is_fixed_with_a_warning(tmp_path):
    model = Calls(lambda x: x * len(str(x.shape[1])))
    result = torchferry.convert(model, torch.randn(2, 4), tmp_path / "m.onnx", dynamic="auto", ranges={"batch": (1, 8)})
    assert shapes(result.inputs) == [["batch", 4]]
    assert "--dynamic auto chose --dynamic a=batch,_" in result.notes
    assert any("length=4 only" in warning for warning in result.warnings)


def test_record_adds_to_the_axes_that_the_script_varied(tmp_path):
    script = "import torch\nnet = torch.nn.Conv1d(2, 3, 1)\nnet(torch.rand(1, 2, 5))\nnet(torch.rand(1, 2, 7))\n"
    write(tmp_path, {"demo.py": script})
    _, result = command_json("record", "--dynamic", "auto", "-o", "m.onnx", "--", "demo.py", cwd=tmp_path)
    assert shapes(result["inputs"]) == [["batch", 2, "length"]]


def test_auto_takes_no_other_axes():
    with pytest.raises(UsageError, match="no other --dynamic"):
        parsers.dynamic_or_auto(["auto", "x=batch"])


def test_an_axis_that_is_only_named_auto_gets_a_warning(tmp_path):
    result = torchferry.convert(nn.Linear(4, 2), torch.randn(3, 4), tmp_path / "m.onnx", dynamic={"input": {0: "auto"}})
    assert result.inputs[0]["shape"] == ["auto", 4]
    assert any("pass just --dynamic auto" in warning for warning in result.warnings)
