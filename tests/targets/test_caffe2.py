"""Caffe2's pair of nets, judged in a real Caffe2."""

import json
import os
import subprocess

import numpy as np
import pytest
import torch
from helpers import CAFFE2_PYTHON, IMAGE, Apply, assert_loaded_matches, command_json, needs_caffe2
from layers import MODELS
from torch import nn

import torchferry
from torchferry.core.diagnostics import Diagnostics
from torchferry.targets.caffe2 import install
from torchferry.targets.caffe2 import runtime as caffe2_runtime

READ_NETS = """
import json, sys, numpy as np
from caffe2.proto import caffe2_pb2
from caffe2.python import workspace
init, predict = (open(path, "rb").read() for path in sys.argv[1:])
"""
LIST_OPERATORS = """
nets = [caffe2_pb2.NetDef.FromString(net) for net in (init, predict)]
print(json.dumps([[op.type, op.device_option.device_type] for net in nets for op in net.op]))
"""
#: Caffe2's `DeviceTypeProto.PROTO_CUDA`.
CUDA = 1


def in_caffe2(program, files):
    """Runs a program that uses the nets `init` and `predict` with no code of ours, and returns the JSON it prints."""
    done = subprocess.run([CAFFE2_PYTHON, "-c", READ_NETS + program, *files], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout)


@needs_caffe2
@pytest.mark.parametrize("name", MODELS)
def test_layers_match_with_dynamic_axes(tmp_path, name):
    build, shapes, options = MODELS[name]
    model = build()
    result = torchferry.convert(model, torch.randn(shapes[0]), tmp_path / "net", "caffe2", **options)
    assert result.verified
    assert result.files == [str(tmp_path / "net_init.pb"), str(tmp_path / "net_predict.pb")]
    assert_loaded_matches(tmp_path / "net", model, shapes)


@pytest.fixture(scope="module")
def small_nets(tmp_path_factory):
    """A model, and the paths of its init net and its predict net."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(3, 2, 3), nn.InstanceNorm2d(2), nn.Tanh())
    result = torchferry.convert(model, torch.randn(1, 3, 4, 5), tmp_path_factory.mktemp("nets") / "net", "caffe2")
    return model, result.files


@needs_caffe2
def test_a_predictor_runs_the_nets(small_nets):
    model, files = small_nets
    x = np.linspace(-1, 1, 60, dtype=np.float32).reshape(1, 3, 4, 5) ** 3
    actual = in_caffe2(f"print(workspace.Predictor(init, predict).run([np.float32({x.tolist()})])[0].tolist())", files)
    np.testing.assert_allclose(actual, model(torch.from_numpy(x)).detach(), atol=1e-5)


@needs_caffe2
def test_either_net_names_the_pair(small_nets):
    model, (init_net, predict_net) = small_nets
    assert torchferry.verify(predict_net, model).verified
    status, _ = command_json("check", init_net, "--for", "caffe2")
    assert status == 0


@needs_caffe2
def test_cuda_nets_are_checked_through_their_cpu_version_and_marked_so(tmp_path):
    model = Apply(lambda x: torch.where(x > 0, x.log(), -torch.inf).repeat(1, 2, 1, 1))
    x = torch.randn(1, 2, 3, 4)

    result = torchferry.convert(model, x, tmp_path / "net", "caffe2", dynamic=IMAGE, device="cuda")

    assert not result.verified
    assert result.checks
    assert any("the same operators on the CPU" in warning for warning in result.warnings)
    operators = in_caffe2(LIST_OPERATORS, result.files)
    assert {device for _, device in operators} == {CUDA}
    # Caffe2 has these only for the CPU.
    assert not {name for name, _ in operators} & {"Where", "NumpyTile", "IsNaN"}
    assert not torchferry.verify(result.files[1], model).verified


def test_with_no_runtime_the_refusal_says_how_to_install_one(tmp_path, monkeypatch):
    monkeypatch.delenv(caffe2_runtime.CAFFE2_VARIABLE, raising=False)
    monkeypatch.setattr(caffe2_runtime, "caffe2_home", lambda: tmp_path / "nowhere")
    with pytest.raises(torchferry.ConversionError, match=r"(?s)no Caffe2 runtime.*doctor --install caffe2"):
        torchferry.convert(nn.ReLU(), torch.randn(2), tmp_path / "net", "caffe2")
    assert not list(tmp_path.iterdir())


def test_installing_with_no_conda_and_no_old_python_says_what_to_get(tmp_path, monkeypatch):
    monkeypatch.setattr(caffe2_runtime, "caffe2_home", lambda: tmp_path / "home")
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})
    with pytest.raises(torchferry.ConversionError, match="Install micromamba"):
        install.install_caffe2(Diagnostics())
