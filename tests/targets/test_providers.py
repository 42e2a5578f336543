"""`--provider`: ONNX Runtime's execution providers other than the CPU."""

import onnx
import pytest
import torch
from helpers import command_json

import torchferry


@pytest.mark.parametrize("line", ["run m.onnx --input 2:float32", "check m.onnx", "convert m.onnx -o n.onnx"])
def test_an_absent_provider_is_an_error_that_names_its_package(tmp_path, line):
    torchferry.convert(torch.nn.ReLU(), torch.randn(2), tmp_path / "m.onnx")
    status, report = command_json(*line.split(), "--provider", "cuda", cwd=tmp_path)
    assert status == 2
    assert "onnxruntime-gpu" in report["error"]["hint"]
    assert not (tmp_path / "n.onnx").exists()


def test_the_nodes_that_a_provider_leaves_to_the_cpu_are_counted(tmp_path):
    """Every build has the Azure provider, and it takes no standard node."""
    result = torchferry.convert(torch.nn.Softsign(), torch.randn(2), tmp_path / "m.onnx", provider="azure")
    count = len(onnx.load(tmp_path / "m.onnx").graph.node)
    assert f"AzureExecutionProvider left {count} of {count} nodes to the CPU." in result.notes
