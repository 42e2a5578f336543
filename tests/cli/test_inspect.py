import tracemalloc

import pytest
import torch
from helpers import Apply, command, command_json, needs_caffe2
from torch import nn

import torchferry
from torchferry.jobs import inspect


def _model(width=4):
    return Apply(lambda x, conv: conv(x).tanh(), conv=nn.Conv2d(3, width, 5))


@pytest.mark.parametrize("target", ["onnx", "tf", "tf-frozen", "tflite", pytest.param("caffe2", marks=needs_caffe2)])
def test_every_target(tmp_path, target):
    options = {"dynamic": {"x": {0: "batch"}}, "ranges": {"batch": (1, 4)}, "image": {"bgr": True}}
    result = torchferry.convert(_model(), torch.randn(1, 3, 8, 8), tmp_path / "m", target, **options)
    status, contents = command_json("inspect", result.files[0], "--graph")
    assert status == 0 and contents["target"] == target and contents["inputs"] == result.inputs
    assert 304 <= contents["parameters"] < 320 and contents["metadata"]["image"] == {"bgr": True}
    assert [count for name, count in contents["operators"].items() if name.lower() == "tanh"] == [1]
    assert sum(contents["operators"].values()) == len(contents["nodes"])
    assert "batch is between 1 and 4" in command("inspect", result.files[0]).stdout


def test_the_graph_has_shapes_and_lines_and_no_weight_is_read(tmp_path):
    torchferry.convert(_model(50_000), torch.randn(1, 3, 5, 5), tmp_path / "m.onnx")
    line = command("inspect", tmp_path / "m.onnx", "--graph").stdout.splitlines()[-2]
    assert line.startswith("Conv layers.conv/Conv  (1x3x5x5, 50000x3x5x5, 50000) -> 1x50000x1x1  test_inspect.py:")
    tracemalloc.start()
    contents = inspect.run(tmp_path / "m.onnx", with_nodes=True)
    assert tracemalloc.get_traced_memory()[1] < contents.size / 20
    tracemalloc.stop()


@pytest.mark.parametrize("name", ["m.onnx", "m.tflite"])
def test_a_truncated_file_is_a_clear_error(tmp_path, name):
    torchferry.convert(_model(), torch.randn(1, 3, 8, 8), path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:700])
    assert command_json("inspect", path)[0] == 2
