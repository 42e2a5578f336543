import collections
import importlib.util
import json
import math
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import torchvision
from ai_edge_litert.interpreter import Interpreter
from helpers import IMAGE, ROWS, Apply, assert_loaded_matches, command, command_json
from layers import MODELS
from torch import nn

import torchferry

FILES = {"tf": "saved", "tf-frozen": "model.pb", "tflite": "model.tflite"}


def builtins(path):
    return collections.Counter(op["op_name"] for op in Interpreter(str(path))._get_ops_details())


def in_tensorflow(program, *arguments):
    """As a program that has never heard of us would."""
    start = "import json, sys, numpy as np, tensorflow as tf\n"
    done = subprocess.run([sys.executable, "-c", start + program, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize("target", FILES)
@pytest.mark.parametrize("name", MODELS)
def test_layers_with_dynamic_axes(tmp_path, name, target):
    build, shapes, options = MODELS[name]
    result = torchferry.convert(model := build(), torch.randn(shapes[0]), tmp_path / FILES[target], target, **options)
    assert result.verified and result.files == [str(tmp_path / FILES[target])]
    assert_loaded_matches(result.files[0], model, shapes)


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small"])
def test_channels_last_leaves_no_transpose(tmp_path, name):
    model, x = torchvision.models.get_model(name).eval(), torch.randn(1, 3, 64, 96)
    result = torchferry.convert(model, x, tmp_path / "m.tflite", channels_last=True)
    assert result.inputs[0]["shape"] == [1, 64, 96, 3]
    used = builtins(tmp_path / "m.tflite")
    assert not used.keys() & {"TRANSPOSE", "RELU", "RELU6", "BATCH_MATMUL"}
    assert ("DEPTHWISE_CONV_2D" in used) == ("HARD_SWISH" in used) == (name != "resnet18")
    got = Interpreter(str(tmp_path / "m.tflite")).get_signature_runner()(x=x.permute(0, 2, 3, 1).contiguous().numpy())
    np.testing.assert_allclose(got["output"], model(x).detach(), atol=1e-5)
    assert torchferry.verify(tmp_path / "m.tflite", model, x).verified


def test_tokens_and_flattened_features_stay_where_they_lie(tmp_path):
    def forward(x, patches, mix, norm, head):
        tokens = norm(patches(x).flatten(2).transpose(1, 2))
        return head(mix(tokens.transpose(1, 2).reshape(-1, 8, 3, 4)).flatten(1))

    layers = {"patches": nn.Conv2d(3, 8, 2, 2), "mix": nn.Conv2d(8, 4, 3, padding=1), "norm": nn.LayerNorm(8)}
    model = Apply(forward, **layers, head=nn.Linear(48, 5))
    torchferry.convert(
        model, torch.randn(2, 3, 6, 8), tmp_path / "m.tflite", dynamic={"x": {0: "n"}}, channels_last=True
    )
    assert not builtins(tmp_path / "m.tflite").keys() & {"TRANSPOSE", "PAD", "SHAPE"}


def test_a_frozen_graph_has_the_operators_of_1x_and_no_defaults(tmp_path):
    model = Apply(
        lambda x, conv: conv(x).relu() + 1 if x.shape[0] > 1 else conv(-x), conv=nn.Conv2d(3, 4, 3, padding=1)
    )
    torchferry.convert(model, torch.randn(2, 3, 8, 8), tmp_path / "m.pb", dynamic=IMAGE, output_names=["out::put"])
    nodes = in_tensorflow(
        "graph = tf.compat.v1.GraphDef.FromString(open(sys.argv[1], 'rb').read())\n"
        "print(json.dumps({node.name: [node.op, sorted(node.attr)] for node in graph.node}))",
        tmp_path / "m.pb",
    )
    assert nodes["x"][0] == "Placeholder" and nodes["out__put"][0] == "Identity"
    assert {"Switch", "Merge", "Add"} <= {op for op, _ in nodes.values()}
    assert {tuple(attrs) for op, attrs in nodes.values() if op == "Conv2D"} == {("T", "padding", "strides")}


def _running_sums(path):
    """Adds x to a total while that is below 10, at most 20 times, and stacks the totals."""
    body = """body (int64 i, bool going, float[n] total) => (bool more, float[n] next, float[n] kept) {
        next = Add(total, x)  top = ReduceMax<keepdims=0>(next)  ten = Constant<value_float=10.0>()
        more = Less(top, ten)  kept = Identity(next) }"""
    text = f"""<ir_version: 8, opset_import: ["": 18]> main (float[n] x) => (float[n] last, float[turns, n] all) {{
        most = Constant<value_int=20>()  go = Constant<value=bool {{1}}>()
        last, all = Loop<body={body}>(most, go, x) }}"""
    onnx.save(onnx.parser.parse_model(text), path)
    return path


@pytest.mark.parametrize("target", FILES)
def test_a_loop_in_an_existing_file(tmp_path, target):
    result = torchferry.convert(_running_sums(tmp_path / "loop.onnx"), None, tmp_path / FILES[target], target)
    got = torchferry.load(result.files[0])(np.float32([1, 3]))
    assert result.verified and got["all"].tolist() == [[2, 6], [3, 9], [4, 12]] and got["last"].tolist() == [4, 12]


def test_a_saved_model_serves_by_name_and_keeps_the_folders_other_files(tmp_path):
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved" / "notes.txt").write_text("mine")
    (tmp_path / "net.py").write_text("import torch\nnet = torch.nn.Softplus()")
    done = command("convert", "net.py:net", "--input", "2x3", "--to", "tf", "-o", "saved", cwd=tmp_path)
    assert done.returncode == 0 and "tensorflow" not in done.stderr.lower()
    assert sorted(file.name for file in (tmp_path / "saved").iterdir()) == ["notes.txt", "saved_model.pb"]
    got = in_tensorflow(
        "serve = tf.saved_model.load(sys.argv[1]).signatures['serving_default']\n"
        "print(serve(input=tf.zeros([2, 3]))['output'].numpy().tolist())",
        tmp_path / "saved",
    )
    np.testing.assert_allclose(got, np.full((2, 3), np.log(2)), rtol=1e-6)


def test_verify_catches_another_model(tmp_path):
    torchferry.convert(nn.Linear(3, 2), torch.randn(1, 3), tmp_path / "m.tflite")
    with pytest.raises(torchferry.ConversionError, match="does not match"):
        torchferry.verify(tmp_path / "m.tflite", nn.Linear(3, 2))


def test_an_axis_that_tflite_cannot_keep_is_named_with_its_line(tmp_path):
    model = Apply(lambda x: x[:, : int(x.shape[1] ** 0.7)])
    with pytest.raises(torchferry.ConversionError, match="float64") as raised:
        torchferry.convert(model, torch.randn(2, 9), tmp_path / "m.tflite", dynamic={"x": {0: "batch", 1: "length"}})
    assert "** 0.7" in raised.value.where and "'length'" in raised.value.hint and "batch" not in raised.value.hint
    assert not list(tmp_path.iterdir())


def test_tflite_keeps_the_side_of_a_square(tmp_path):
    def forward(x):
        side = int(math.sqrt(x.shape[1]))
        return x[:, :side]

    torchferry.convert(Apply(forward), torch.randn(2, 9), tmp_path / "m.tflite", dynamic=ROWS)
    assert_loaded_matches(tmp_path / "m.tflite", Apply(forward), [(3, 195), (1, 196), (4, 4095**2 // 1000)])


def test_check_lists_only_what_cannot_be_converted(tmp_path):
    text = (
        """<ir_version: 8, opset_import: ["": 18]> main (float[3, 3] x) => (float y) { z = Gemm(x, x)  y = Det(z) }"""
    )
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    status, review = command_json("check", tmp_path / "m.onnx", "--for", "tflite")
    assert status == 1 and [finding["op_type"] for finding in review["findings"]] == ["Det"]


def test_a_damaged_file_is_a_clear_error(tmp_path):
    (tmp_path / "m.tflite").write_bytes(b"\x1c\0\0\0TFL3" + bytes(9))
    with pytest.raises(torchferry.ConversionError, match="does not load"):
        torchferry.load(tmp_path / "m.tflite")


def test_without_the_extra_the_message_says_what_to_install(tmp_path, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *a: None if name == "tensorflow" else find(name, *a))
    with pytest.raises(torchferry.ConversionError, match="pip install tensorflow"):
        torchferry.convert(nn.ReLU(), torch.randn(2), tmp_path / "m.pb")


def test_no_conversion_imports_tensorflow_into_the_callers_process(tmp_path):
    assert torchferry.convert(nn.ReLU(), torch.randn(2), tmp_path / "m.pb").verified
    assert "tensorflow" not in sys.modules
