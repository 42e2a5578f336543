"""`torchferry inspect`."""

import tracemalloc

import pytest
import torch
from helpers import EVERY_TARGET, Apply, command, command_json
from torch import nn

import torchferry
from torchferry.jobs import inspect


def conv_and_tanh(width=4):
    return Apply(lambda x, conv: conv(x).tanh(), conv=nn.Conv2d(3, width, 5))


@pytest.fixture(scope="module")
def heavy_file(tmp_path_factory):
    """A file of 15 MB, nearly all of it weights."""
    path = tmp_path_factory.mktemp("heavy") / "m.onnx"
    torch.manual_seed(0)
    torchferry.convert(conv_and_tanh(50_000), torch.randn(1, 3, 5, 5), path)
    return path


@pytest.mark.parametrize("target", EVERY_TARGET)
def test_it_describes_a_file_of_any_target(tmp_path, target):
    options = {"dynamic": {"x": {0: "batch"}}, "ranges": {"batch": (1, 4)}, "image": {"bgr": True}}
    result = torchferry.convert(conv_and_tanh(), torch.randn(1, 3, 8, 8), tmp_path / "m", target, **options)

    status, contents = command_json("inspect", result.files[0], "--graph")

    assert status == 0
    assert contents["target"] == target
    assert contents["inputs"] == result.inputs
    # The layer has 304 parameters, and a format may add a few small constants.
    assert 304 <= contents["parameters"] < 320
    assert contents["metadata"]["image"] == {"bgr": True}
    assert [count for name, count in contents["operators"].items() if name.lower() == "tanh"] == [1]
    assert sum(contents["operators"].values()) == len(contents["nodes"])
    assert "batch is between 1 and 4" in command("inspect", result.files[0]).stdout


def test_each_node_is_listed_with_its_shapes_and_its_source_line(heavy_file):
    line = command("inspect", heavy_file, "--graph").stdout.splitlines()[-2]
    assert line.startswith("Conv layers.conv/Conv  (1x3x5x5, 50000x3x5x5, 50000) -> 1x50000x1x1  test_inspect.py:")


def test_no_weight_is_read(heavy_file):
    tracemalloc.start()
    try:
        contents = inspect.run(heavy_file, with_nodes=True)
        _, peak_memory = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_memory < contents.size / 20


@pytest.mark.parametrize("name", ["m.onnx", "m.tflite"])
def test_a_truncated_file_is_a_usage_error(tmp_path, name):
    path = tmp_path / name
    torchferry.convert(conv_and_tanh(), torch.randn(1, 3, 8, 8), path)
    path.write_bytes(path.read_bytes()[:700])
    status, _ = command_json("inspect", path)
    assert status == 2


def test_a_quantized_files_error_is_shown_in_words(tmp_path):
    path = tmp_path / "m.onnx"
    result = torchferry.convert(nn.Linear(32, 32), torch.randn(2, 32), path, precision="int8-dynamic")
    shown = command("inspect", path).stdout
    assert "int8-dynamic" in shown
    assert f"{result.precision['error']:.3g} against the float file, of a permitted 0.2" in shown
