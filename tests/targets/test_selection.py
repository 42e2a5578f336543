"""Options that contradict each other or the name of OUT."""

import pytest
import torch

import torchferry
from torchferry.core.errors import UsageError
from torchferry.options.groups import TargetOptions
from torchferry.targets.selection import choose_backend, misleading_name


@pytest.mark.parametrize("name", ["net.xml", "net.param"])
def test_a_bin_file_that_belongs_to_something_else_is_kept(tmp_path, name):
    (tmp_path / "net.bin").write_text("a checkpoint")
    with pytest.raises(UsageError, match="would overwrite"):
        torchferry.convert(torch.nn.ReLU(), torch.randn(1, 3), tmp_path / name)
    assert (tmp_path / "net.bin").read_text() == "a checkpoint"


def test_onnx_under_the_name_of_another_format_is_written_with_a_warning_and_loads(tmp_path):
    x = torch.randn(3)
    result = torchferry.convert(torch.nn.ReLU(), x, tmp_path / "x.tflite", for_="onnxruntime")
    [warning] = result.warnings
    assert "--for onnxruntime contradicts the name x.tflite" in warning
    with torchferry.load(tmp_path / "x.tflite") as loaded:
        torch.testing.assert_close(torch.from_numpy(loaded(x)["output"]), x.relu())


@pytest.mark.parametrize(
    ("options", "name", "expected"),
    [
        (TargetOptions(to="tf"), "x.onnx", "--to tf contradicts the name x.onnx"),
        (TargetOptions(for_="tflite"), "x.onnx", "--for tflite contradicts the name x.onnx"),
        (TargetOptions(), "x.engine", "x.engine is a .onnx file"),
    ],
)
def test_a_misleading_name_gets_a_warning(tmp_path, options, name, expected):
    path = tmp_path / name
    assert expected in misleading_name(options, path, choose_backend(options, path))


def test_a_profile_given_to_to_is_pointed_at_for():
    with pytest.raises(UsageError, match="Use --for onnxruntime"):
        choose_backend(TargetOptions(to="onnxruntime"))
