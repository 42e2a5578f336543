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
def saved(tmp_path):
    model = Apply(lambda x, layer: {"file": layer(x).tanh(), "best": x.argmax(-1)}, layer=nn.Linear(4, 3))
    result = torchferry.convert(
        model, torch.randn(2, 5, 4), tmp_path / "m.onnx", dynamic=ROWS, save_cases=tmp_path / "cases"
    )
    assert len(list((tmp_path / "cases").glob("*_inputs.npz"))) == len(result.checks) > 5
    return tmp_path


def test_a_planted_fault_is_caught_with_torch_unimportable(saved, monkeypatch):
    write(saved, {"blocked/torch/__init__.py": "raise ImportError('no torch here')"})
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(saved / "blocked"), os.environ.get("PYTHONPATH", "")]))
    status, result = command_json("verify", "m.onnx", "--cases", "cases", "--report", "r.html", cwd=saved)
    assert status == 0 and result["verified"] and len(result["checks"]) > 5
    model = onnx.load(saved / "m.onnx")
    bias = next(each for each in model.graph.initializer if list(each.dims) == [3] and each.data_type == 1)
    bias.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias) + np.float32(1e-3), bias.name))
    onnx.save(model, saved / "bad.onnx")
    status, result = command_json("verify", "bad.onnx", "--cases", "cases", cwd=saved)
    assert status == 1 and "On case 00 (the example), 'file' is" in result["error"]["message"]


def test_the_arrays_of_another_engine_are_judged(saved):
    (got := saved / "got").mkdir()
    for inputs in sorted((saved / "cases").glob("*_inputs.npz")):
        arrays = run_file(saved / "m.onnx", np.load(inputs)["x"])
        np.savez(last := got / inputs.name.replace("inputs", "outputs"), *arrays)
    assert torchferry.verify(cases=saved / "cases", outputs=got).verified
    np.savez(last, arrays[0].astype(np.float16), arrays[1])
    with pytest.raises(torchferry.ConversionError, match=f"On case {last.name[:2]}"):
        torchferry.verify(cases=saved / "cases", outputs=got)
    last.unlink()
    with pytest.raises(torchferry.ConversionError, match=last.name):
        torchferry.verify(cases=saved / "cases", outputs=got)


def test_cases_serve_a_file_of_another_layout(tmp_path):
    model, x = nn.Conv2d(3, 2, 3), torch.randn(1, 3, 6, 7)
    torchferry.convert(model, x, tmp_path / "m.onnx", save_cases=tmp_path / "cases")
    torchferry.convert(model, x, tmp_path / "m.tflite", channels_last=True)
    assert torchferry.verify(tmp_path / "m.tflite", cases=tmp_path / "cases").verified


def test_cases_of_a_later_version_say_so(saved):
    index = saved / "cases" / "cases.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"version": 2}))
    with pytest.raises(torchferry.ConversionError, match="version 2"):
        torchferry.verify(saved / "m.onnx", cases=saved / "cases")
