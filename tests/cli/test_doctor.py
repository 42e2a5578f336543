import os
import sys

import onnx
import pytest
import torch
from helpers import command_json, write

import torchferry
from torchferry.core.diagnostics import Diagnostics
from torchferry.jobs.doctor import packages
from torchferry.targets.caffe2 import install
from torchferry.targets.caffe2 import runtime as caffe2_runtime


def _distribution(name, version, *needs):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {n}" for n in needs)]
    return {f"{name.replace('-', '_')}-{version}.dist-info/METADATA": "\n".join(lines)}


def test_it_works_where_nothing_imports_and_knows_the_usual_conflicts(tmp_path, monkeypatch):
    write(
        tmp_path,
        {
            "numpy/__init__.py": "raise ImportError('built for another CPU')",
            "google/__init__.py": "import os; os.abort()",
        },
    )
    write(tmp_path, _distribution("onnxruntime-gpu", "1.24.0") | _distribution("protobuf", "3.0.0"))
    write(tmp_path, _distribution("torchvision", "0.1.0", "torch==1.0.0"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))
    status, diagnosis = command_json("doctor")
    problems = [(item["name"], item["detail"], item["fix"]) for item in diagnosis["problems"]]

    def has(name, detail, fix):
        return any(name == each[0] and detail in each[1] and fix in each[2] for each in problems)

    assert status == 1 and not any(target["works"] for target in diagnosis["targets"])
    assert has("onnxruntime", "both installed", "pip uninstall -y onnxruntime onnxruntime-gpu")
    assert has("torch", "torchvision needs ==1.0.0", "torchvision")
    assert has("protobuf", "3.0.0 is installed, but onnx needs", "protobuf")
    assert has("numpy", "built for another CPU", "install")


def test_here_the_targets_really_run_and_a_file_from_the_future_is_noticed(tmp_path):
    torchferry.convert(torch.nn.ReLU(), torch.randn(2), tmp_path / "m.onnx")
    model = onnx.load(tmp_path / "m.onnx")
    model.ir_version = 99
    onnx.save(model, tmp_path / "m.onnx")
    status, diagnosis = command_json("doctor", tmp_path / "m.onnx")
    assert {"onnx", "tf", "tf-frozen", "tflite"} <= {
        target["name"] for target in diagnosis["targets"] if target["works"]
    }
    assert diagnosis["opsets"][:10] == list(range(9, 19)) and diagnosis["providers"][0]["works"]
    assert status == 1 and ["IR version 99" in item["detail"] for item in diagnosis["problems"]] == [True]


def test_under_conda_the_command_is_condas(tmp_path, monkeypatch):
    (tmp_path / "conda-meta").mkdir()
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert packages.install("torch", ">=2.11") == "conda install -c conda-forge 'pytorch>=2.11'"


def test_installing_caffe2_says_what_it_lacks(tmp_path, monkeypatch):
    monkeypatch.setattr(caffe2_runtime, "caffe2_home", lambda: tmp_path / "home")
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})
    with pytest.raises(torchferry.ConversionError, match="Install micromamba"):
        install.install_caffe2(Diagnostics())


def test_an_absent_provider_is_an_error_that_names_its_package(tmp_path):
    torchferry.convert(torch.nn.ReLU(), torch.randn(2), tmp_path / "m.onnx")
    for words in ["run", "m.onnx", "--input", "2:float32"], ["check", "m.onnx"], ["convert", "m.onnx", "-o", "n.onnx"]:
        status, result = command_json(*words, "--provider", "cuda", cwd=tmp_path)
        assert status == 2 and "onnxruntime-gpu" in result["error"]["hint"]
    assert not (tmp_path / "n.onnx").exists()


def test_the_nodes_that_a_provider_leaves_to_the_cpu_are_counted(tmp_path):
    """Every build has this provider, and it takes no standard node."""
    result = torchferry.convert(torch.nn.Softsign(), torch.randn(2), tmp_path / "m.onnx", provider="azure")
    count = len(onnx.load(tmp_path / "m.onnx").graph.node)
    assert f"AzureExecutionProvider left {count} of {count} nodes to the CPU." in result.notes
