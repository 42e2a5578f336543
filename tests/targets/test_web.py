"""`--for web` and `check --for webgpu`, in onnxruntime-web under Node.js."""

import os

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from helpers import IMAGE, Apply, assert_loaded_matches, command_json, write
from torch import nn

import torchferry
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.runtimes.runner import Runner
from torchferry.targets.web import runtime

needs_web = pytest.mark.skipif(runtime.find_package() is None, reason="run `make runtimes`")
SHAPES = [(2, 3, 12, 16), (1, 3, 9, 20)]


def forward(x, conv):
    """The runtime would merge this padding into the pool."""
    y = F.max_pool2d(F.pad(conv(x), (0, 1, 0, 1)), 2, 1)
    return y, y.flatten(1).topk(2).values, x > 0


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    path = tmp_path_factory.mktemp("web") / "m.onnx"
    model = Apply(forward, conv=nn.Conv2d(3, 32, 3))
    result = torchferry.convert(model, torch.randn(SHAPES[0]), path, for_="web", dynamic=IMAGE)
    assert any("onnxruntime-web" in note for note in result.notes)
    return model, path


@needs_web
def test_the_file_is_right_at_other_sizes_and_is_timed_there(converted):
    model, path = converted
    assert_loaded_matches(path, model, SHAPES)
    status, timings = command_json("bench", path, "--rounds", "3")
    assert status == 0
    assert "onnxruntime-web" in str(timings)


@needs_web
def test_a_mismatch_names_the_first_wrong_layer(converted):
    _, path = converted
    with pytest.raises(torchferry.ConversionError) as caught:
        torchferry.verify(path, Apply(forward, conv=nn.Conv2d(3, 32, 3)), torch.randn(SHAPES[0]))
    assert "conv" in str(caught.value.first_wrong)


@needs_web
def test_check_lists_the_nodes_that_webgpu_leaves_to_the_cpu(converted):
    _, path = converted
    status, review = command_json("check", path, "--for", "webgpu")
    assert status == 1
    [finding] = review["findings"]
    assert finding["op_type"] == "TopK"
    assert "test_web.py" in finding["nodes"][0]["where"]


@needs_web
def test_arrays_of_any_name_type_and_order_pass_through_the_worker(tmp_path):
    feed = {
        '9 "a"': np.asfortranarray(np.arange(24).reshape(2, 3, 4)),
        "2": np.array(1.5, np.float16),
        "1": np.zeros((0, 3), bool),
    }
    make = onnx.helper

    def port(name, array):
        return make.make_tensor_value_info(name, make.np_dtype_to_tensor_dtype(array.dtype), array.shape)

    nodes = [make.make_node("Identity", [name], [f"{name}0"]) for name in feed]
    inputs = [port(name, array) for name, array in feed.items()]
    outputs = [port(f"{name}0", array) for name, array in feed.items()]
    graph = make.make_graph(nodes, "main", inputs, outputs)
    onnx.save(make.make_model(graph, ir_version=8, opset_imports=[make.make_opsetid("", 18)]), tmp_path / "m.onnx")
    with Runner(runtime.web_runtime()) as runner:
        runner.open(tmp_path / "m.onnx")
        results = runner.run(feed)
    for name, array in feed.items():
        np.testing.assert_array_equal(results[f"{name}0"], array, strict=True)


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    """Node.js and npm are scripts that fail, and onnxruntime-web is nowhere."""
    monkeypatch.delenv("NODE_PATH", raising=False)
    monkeypatch.setattr(runtime, "web_home", lambda: tmp_path / "cache/web")
    for name in ("node", "npm"):
        write(tmp_path, {f"bin/{name}": "#!/bin/sh\necho no network >&2\nexit 1\n"})
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)


def test_without_the_runtime_the_error_has_the_command(tmp_path, bare_machine):
    with pytest.raises(UsageError, match="torchferry doctor --install web"):
        torchferry.convert(nn.ReLU(), torch.randn(2), tmp_path / "m.onnx", for_="web")


def test_an_installation_that_fails_says_why_and_leaves_nothing(tmp_path, bare_machine):
    with pytest.raises(torchferry.ConversionError, match="npm says: no network"):
        runtime.install_web(Diagnostics())
    assert not list((tmp_path / "cache").iterdir())


def test_webgpu_is_only_for_check(tmp_path):
    with pytest.raises(UsageError, match="--for web"):
        torchferry.convert(nn.ReLU(), torch.randn(2), tmp_path / "m.onnx", for_="webgpu")


@needs_web
@pytest.mark.parametrize("precision", ["int4", pytest.param("int8-dynamic", marks=pytest.mark.sweep)])
def test_quantized_weights_run_there(tmp_path, precision):
    model = nn.Sequential(nn.Embedding(100, 96), nn.Linear(96, 64), nn.Conv1d(12, 64, 3))
    result = torchferry.convert(
        model, torch.randint(100, (2, 12)), tmp_path / "m.onnx", for_="web", precision=precision
    )
    assert result.precision["size"] < 0.36 * result.precision["float_size"]
    tokens = torch.randint(100, (2, 12))
    with torchferry.load(tmp_path / "m.onnx") as loaded:
        [got] = loaded(tokens).values()
    expected = model(tokens).detach().numpy()
    assert 0 < np.std(got - expected) < result.precision["max_error"] * expected.std()
