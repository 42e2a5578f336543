"""Saved cases (inputs with PyTorch's outputs) verify a file, or another engine's outputs, without the model."""

import json
import os

import numpy as np
import onnx
import pytest
import torch
from helpers import ROWS, Apply, command_json, run_file, write
from torch import nn

import torchferry


@pytest.fixture
def folder(tmp_path):
    """A folder with a verified m.onnx, and its cases under cases/."""
    model = Apply(lambda x, layer: {"file": layer(x).tanh(), "best": x.argmax(-1)}, layer=nn.Linear(4, 3))
    cases = tmp_path / "cases"
    result = torchferry.convert(model, torch.randn(2, 5, 4), tmp_path / "m.onnx", dynamic=ROWS, save_cases=cases)
    assert len(list(cases.glob("*_inputs.npz"))) == len(result.checks) > 5
    return tmp_path


@pytest.fixture
def torch_unimportable(tmp_path, monkeypatch):
    """Makes `import torch` fail in child processes."""
    write(tmp_path, {"blocked/torch/__init__.py": "raise ImportError('no torch here')"})
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path / "blocked"), os.environ.get("PYTHONPATH", "")]))


def save_with_shifted_bias(source, destination):
    proto = onnx.load(source)
    floats = [each for each in proto.graph.initializer if each.data_type == onnx.TensorProto.FLOAT]
    bias = next(each for each in floats if list(each.dims) == [3])
    shifted = onnx.numpy_helper.to_array(bias) + np.float32(1e-3)
    bias.CopyFrom(onnx.numpy_helper.from_array(shifted, bias.name))
    onnx.save(proto, destination)


def test_a_good_file_passes_without_torch(folder, torch_unimportable):
    status, result = command_json("verify", "m.onnx", "--cases", "cases", "--report", "r.html", cwd=folder)
    assert status == 0
    assert result["verified"]
    assert len(result["checks"]) > 5


def test_a_planted_fault_is_caught_without_torch(folder, torch_unimportable):
    save_with_shifted_bias(folder / "m.onnx", folder / "bad.onnx")
    status, result = command_json("verify", "bad.onnx", "--cases", "cases", cwd=folder)
    assert status == 1
    assert "On case 00 (the example), 'file' is" in result["error"]["message"]


@pytest.fixture
def engine_outputs(folder):
    """A folder with the outputs for each case, as a user would save them from an engine that we cannot run."""
    outputs = folder / "outputs"
    outputs.mkdir()
    for inputs_file in sorted((folder / "cases").glob("*_inputs.npz")):
        arrays = run_file(folder / "m.onnx", np.load(inputs_file)["x"])
        np.savez(outputs / inputs_file.name.replace("inputs", "outputs"), *arrays)
    return outputs


def test_another_engines_right_outputs_pass(folder, engine_outputs):
    assert torchferry.verify(cases=folder / "cases", outputs=engine_outputs).verified


def test_another_engines_imprecise_output_fails_with_its_case(folder, engine_outputs):
    last_file = max(engine_outputs.iterdir())
    with np.load(last_file) as arrays:
        scores, best = arrays.values()
    np.savez(last_file, scores.astype(np.float16), best)
    case_number = last_file.name[:2]
    with pytest.raises(torchferry.ConversionError, match=f"On case {case_number}"):
        torchferry.verify(cases=folder / "cases", outputs=engine_outputs)


def test_a_missing_outputs_file_is_named(folder, engine_outputs):
    last_file = max(engine_outputs.iterdir())
    last_file.unlink()
    with pytest.raises(torchferry.ConversionError, match=last_file.name):
        torchferry.verify(cases=folder / "cases", outputs=engine_outputs)


def test_cases_verify_a_file_of_another_layout(tmp_path):
    model = nn.Conv2d(3, 2, 3)
    x = torch.randn(1, 3, 6, 7)
    torchferry.convert(model, x, tmp_path / "m.onnx", save_cases=tmp_path / "cases")
    torchferry.convert(model, x, tmp_path / "m.tflite", channels_last=True)
    assert torchferry.verify(tmp_path / "m.tflite", cases=tmp_path / "cases").verified


def test_cases_of_a_later_version_are_refused(folder):
    index_file = folder / "cases" / "cases.json"
    index = json.loads(index_file.read_text())
    index["version"] = 3
    index_file.write_text(json.dumps(index))
    with pytest.raises(torchferry.ConversionError, match="version 3"):
        torchferry.verify(folder / "m.onnx", cases=folder / "cases")
