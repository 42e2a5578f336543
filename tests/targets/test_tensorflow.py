"""SavedModels and frozen graphs, and what TFLite has in common with them."""

import importlib.util
import json
import sys

import numpy as np
import onnx
import pytest
import torch
from helpers import IMAGE, Apply, assert_loaded_matches, command, skip_up_to, write
from layers import MODELS
from onnx_files import save_onnx_text
from processes import run_python
from torch import nn

import torchferry
from torchferry.targets.tensorflow import reader

FILE_NAMES = {"tf": "saved", "tf-frozen": "model.pb", "tflite": "model.tflite"}

LIST_NODES = """
graph = tf.compat.v1.GraphDef.FromString(open(sys.argv[1], "rb").read())
print(json.dumps({node.name: {"op": node.op, "attributes": sorted(node.attr)} for node in graph.node}))
"""
SERVE_ZEROS = """
serve = tf.saved_model.load(sys.argv[1]).signatures["serving_default"]
print(serve(input=tf.zeros([2, 3]))["output"].numpy().tolist())
"""
#: As TensorFlow 1 and TensorFlow Serving load it.
SERVE_ZEROS_IN_A_SESSION = """
with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], sys.argv[1])
    assert not any(node.attr["debug_name"].s for node in meta_graph.graph_def.node)
    serve = meta_graph.signature_def["serving_default"]
    print(session.run(serve.outputs["output"].name, {serve.inputs["input"].name: [[0, 0, 0]] * 2}).tolist())
"""
#: Adds x to a total while that is below 10, at most 20 times, and stacks the totals.
RUNNING_SUMS = """
<ir_version: 8, opset_import: ["": 18]>
main (float[n] x) => (float[n] last, float[iterations, n] all) {
    most = Constant<value_int=20>()
    go = Constant<value=bool {1}>()
    last, all = Loop<body=body (int64 i, bool going, float[n] total) => (bool more, float[n] next, float[n] kept) {
        next = Add(total, x)
        top = ReduceMax<keepdims=0>(next)
        ten = Constant<value_float=10.0>()
        more = Less(top, ten)
        kept = Identity(next)
    }>(most, go, x)
}
"""


def in_tensorflow(program, path):
    """Runs a program that uses the file with no code of ours, and returns the JSON that it prints."""
    done = run_python("-c", "import json, sys, tensorflow as tf" + program, path, server="tf")
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout)


# A SavedModel holds the same operators as a frozen graph, so `make test` gives it only the model with control flow.
@pytest.mark.parametrize(
    ("name", "target"),
    [
        *((name, "tf-frozen") for name in MODELS),
        *((name, "tflite") for name in MODELS),
        ("sequences", "tf"),
        *(pytest.param(name, "tf", marks=pytest.mark.sweep) for name in MODELS if name != "sequences"),
    ],
)
def test_layers_match_with_dynamic_axes(tmp_path, name, target):
    if (name, target) == ("convolutions", "tflite"):
        skip_up_to("ai-edge-litert", "2.2")  # It gets the dilated 3-D convolution wrong.
    build, shapes, options = MODELS[name]
    model = build()
    path = tmp_path / FILE_NAMES[target]
    result = torchferry.convert(model, torch.randn(shapes[0]), path, target, **options)
    assert result.verified
    assert result.files == [str(path)]
    assert_loaded_matches(path, model, shapes)


@pytest.mark.parametrize("target", FILE_NAMES)
def test_a_loop_in_an_onnx_file_keeps_its_condition_and_its_stacked_output(tmp_path, target):
    onnx.save(onnx.parser.parse_model(RUNNING_SUMS), tmp_path / "loop.onnx")
    result = torchferry.convert(tmp_path / "loop.onnx", None, tmp_path / FILE_NAMES[target], target)
    assert result.verified
    outputs = torchferry.load(result.files[0])(np.float32([1, 3]))
    assert outputs["all"].tolist() == [[2, 6], [3, 9], [4, 12]]
    assert outputs["last"].tolist() == [4, 12]


def test_a_frozen_graph_has_only_the_operators_and_attributes_of_tensorflow_1(tmp_path):
    def forward(x, conv):
        if x.shape[0] > 1:
            return conv(x).relu() + 1
        return conv(-x)

    model = Apply(forward, conv=nn.Conv2d(3, 4, 3, padding=1))
    torchferry.convert(model, torch.randn(2, 3, 8, 8), tmp_path / "m.pb", dynamic=IMAGE, output_names=["out::put"])

    nodes = in_tensorflow(LIST_NODES, tmp_path / "m.pb")

    assert nodes["x"]["op"] == "Placeholder"
    assert nodes["out__put"]["op"] == "Identity"
    assert {"Switch", "Merge", "Add"} <= {node["op"] for node in nodes.values()}
    # An old release rejects an attribute that it does not know, even one that holds its default.
    conv_attributes = {tuple(node["attributes"]) for node in nodes.values() if node["op"] == "Conv2D"}
    assert conv_attributes == {("T", "padding", "strides")}


def test_a_saved_model_serves_by_name_and_keeps_the_folders_other_files(tmp_path):
    write(tmp_path, {"saved/notes.txt": "mine", "net.py": "import torch\nnet = torch.nn.Softplus()"})

    # The command is fresh, as TensorFlow prints most of its noise when it is imported.
    done = command("convert", "net.py:net", "--input", "2x3", "--to", "tf", "-o", "saved", cwd=tmp_path, fresh=True)

    assert done.returncode == 0
    assert "tensorflow" not in done.stderr.lower()
    assert sorted(file.name for file in (tmp_path / "saved").iterdir()) == ["notes.txt", "saved_model.pb"]
    actual = in_tensorflow(SERVE_ZEROS, tmp_path / "saved")
    np.testing.assert_allclose(actual, np.full((2, 3), np.log(2)), rtol=1e-6)


def test_a_large_saved_model_has_its_weights_in_variables(tmp_path, monkeypatch):
    def forward(x, first, second, last):
        x = first(x)
        if x.shape[0] > 1:
            x = second(x).relu()
        for _ in range(x.shape[0]):
            x = second(x).tanh()
        return last(x)

    monkeypatch.setattr("torchferry.targets.tensorflow.backend.MOST_CONSTANT_BYTES", 0)
    model = Apply(forward, first=nn.Linear(3, 200), second=nn.Linear(200, 200), last=nn.Linear(200, 100))
    path = tmp_path / "saved"
    options = {"input_names": ["input"], "output_names": ["output"], "dynamic": {"input": {0: "batch"}}}
    assert torchferry.convert(model, torch.randn(2, 3), path, "tf", **options).verified

    assert (path / "saved_model.pb").stat().st_size < 4 * 200 * 100
    assert sorted(file.name for file in (path / "variables").iterdir()) == [
        "variables.data-00000-of-00001",
        "variables.index",
    ]
    expected = model(torch.zeros(2, 3)).detach()
    np.testing.assert_allclose(in_tensorflow(SERVE_ZEROS, path), expected, atol=1e-5)
    np.testing.assert_allclose(in_tensorflow(SERVE_ZEROS_IN_A_SESSION, path), expected, atol=1e-5)
    listing = reader.read_saved(memoryview((path / "saved_model.pb").read_bytes()))
    assert not {"SaveV2", "AssignVariableOp"} & {node["op_type"] for node in listing.nodes}
    assert listing.parameters >= sum(parameter.numel() for parameter in model.parameters())


def test_without_the_extra_the_message_says_what_to_install(tmp_path, monkeypatch):
    find_spec = importlib.util.find_spec

    def find_all_but_tensorflow(name, *arguments):
        return None if name == "tensorflow" else find_spec(name, *arguments)

    monkeypatch.setattr(importlib.util, "find_spec", find_all_but_tensorflow)
    with pytest.raises(torchferry.ConversionError, match="pip install tensorflow"):
        torchferry.convert(nn.ReLU(), torch.randn(2), tmp_path / "m.pb")


def test_a_max_pool_with_column_major_indices_is_refused_for_that_reason(tmp_path):
    text = """
    pool (float[1, 1, 4, 4] x) => (float[1, 1, 3, 3] y, int64[1, 1, 3, 3] indices) {
        y, indices = MaxPool <kernel_shape = [2, 2], storage_order = 1> (x)
    }
    """
    with pytest.raises(torchferry.ConversionError, match="as it gives no indices in column-major order"):
        torchferry.convert(save_onnx_text(tmp_path, text), None, tmp_path / "m.pb")


def test_no_conversion_imports_tensorflow_into_the_callers_process(tmp_path):
    assert torchferry.convert(nn.ReLU(), torch.randn(2), tmp_path / "m.pb").verified
    assert "tensorflow" not in sys.modules
