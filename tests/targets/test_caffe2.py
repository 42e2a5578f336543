import json
import subprocess

import numpy as np
import pytest
import torch
from helpers import IMAGE, Apply, assert_loaded_matches, command_json, needs_caffe2
from layers import MODELS
from torch import nn

import torchferry
from torchferry.targets.caffe2 import runtime as caffe2_runtime


def in_caffe2(program, *arguments):
    """As a program that has never heard of us would."""
    start = "import json, sys, numpy as np\nfrom caffe2.proto import caffe2_pb2\nfrom caffe2.python import workspace\n"
    start += "init, predict = (open(path, 'rb').read() for path in sys.argv[1:])\n"
    python = caffe2_runtime.caffe2_runtime().command[0]
    done = subprocess.run([python, "-c", start + program, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout)


@needs_caffe2
@pytest.mark.parametrize("name", MODELS)
def test_layers_with_dynamic_axes(tmp_path, name):
    build, shapes, options = MODELS[name]
    result = torchferry.convert(model := build(), torch.randn(shapes[0]), tmp_path / "net", "caffe2", **options)
    assert result.verified and result.files == [str(tmp_path / "net_init.pb"), str(tmp_path / "net_predict.pb")]
    assert_loaded_matches(tmp_path / "net", model, shapes)


@needs_caffe2
def test_a_predictor_runs_the_nets_and_so_do_our_commands(tmp_path):
    model = nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(3, 2, 3), nn.InstanceNorm2d(2), nn.Tanh())
    files = torchferry.convert(model, torch.randn(1, 3, 4, 5), tmp_path / "net", "caffe2").files
    x = np.linspace(-1, 1, 60, dtype=np.float32).reshape(1, 3, 4, 5) ** 3
    got = in_caffe2(f"print(workspace.Predictor(init, predict).run([np.float32({x.tolist()})])[0].tolist())", *files)
    np.testing.assert_allclose(got, model(torch.from_numpy(x)).detach(), atol=1e-5)
    assert torchferry.verify(files[1], model).verified
    assert command_json("check", files[0], "--for", "caffe2")[0] == 0


@needs_caffe2
def test_cuda_nets_are_checked_through_their_twin_and_marked_so(tmp_path):
    model = Apply(lambda x: torch.where(x > 0, x.log(), -torch.inf).repeat(1, 2, 1, 1))
    result = torchferry.convert(
        model, torch.randn(1, 2, 3, 4), tmp_path / "net", "caffe2", dynamic=IMAGE, device="cuda"
    )
    assert not result.verified and result.checks and any("twin on the CPU" in text for text in result.warnings)
    program = "nets = map(caffe2_pb2.NetDef.FromString, (init, predict))\n"
    ops = in_caffe2(
        program + "print(json.dumps([[op.type, op.device_option.device_type] for n in nets for op in n.op]))",
        *result.files,
    )
    assert {device for _, device in ops} == {1} and not {name for name, _ in ops} & {"Where", "NumpyTile", "IsNaN"}
    assert not torchferry.verify(result.files[1], model).verified


def test_with_no_runtime_it_is_refused(tmp_path, monkeypatch):
    monkeypatch.delenv(caffe2_runtime.CAFFE2_VARIABLE, raising=False)
    monkeypatch.setattr(caffe2_runtime, "caffe2_home", lambda: tmp_path / "nowhere")
    with pytest.raises(torchferry.ConversionError, match=r"(?s)no Caffe2 runtime.*doctor --install caffe2"):
        torchferry.convert(nn.ReLU(), torch.randn(2), tmp_path / "net", "caffe2")
    assert not list(tmp_path.iterdir())
