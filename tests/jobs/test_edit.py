"""`edit` changes an ONNX file, says whether its values changed, and never writes a broken graph."""

import numpy as np
import pytest
import torch
from helpers import assert_matches, command_json, limits, op_types, run_file
from onnx_files import Net, export_with_torch, save_onnx_text
from torch import nn

import torchferry


def test_edits_that_keep_the_values_are_verified(tmp_path):
    model = Net()
    result = (
        torchferry.edit(export_with_torch(tmp_path, model, opset=17))
        .replace("Relu", lambda op, x: op.Max(x, 0.0))
        .add_outputs("/conv/Conv")
        .rename({"x": "image", "y": "scores"})
        .set_axes("image", {2: 8})
        .save(tmp_path / "out.onnx")
    )
    assert result.verified
    assert result.inputs[0] == {"name": "image", "shape": ["n", 3, 8, 8], "dtype": "float32"}
    assert result.outputs[1]["shape"] == ["n", 4, 6, 6]
    assert "Relu" not in op_types(result.files[0])

    x = torch.randn(2, 3, 8, 8)
    _, conv_output = run_file(result.files[0], x)
    np.testing.assert_allclose(conv_output, model.conv(x).detach(), atol=1e-5)


def test_a_cut_keeps_only_the_nodes_between_its_ends(tmp_path):
    model = Net()
    editor = torchferry.edit(export_with_torch(tmp_path, model, opset=17))
    result = editor.cut(["/Reshape"], ["/norm/LayerNormalization"]).save(tmp_path / "out.onnx")
    assert result.verified
    assert op_types(result.files[0]) == ["LayerNormalization"]

    x = torch.randn(3, 4)
    [y] = run_file(result.files[0], x)
    np.testing.assert_allclose(y, model.norm(x).detach(), atol=1e-5)


def test_edits_that_change_the_values_say_by_how_much(tmp_path):
    text = "g (float[2] x) => (float[2] y) <float k = {4.0}> { a = Relu(x)  y = Add(a, k) }"
    edits = ["--remove", "Add", "--replace", "Relu=LeakyRelu(alpha=1)"]
    status, report = command_json("edit", save_onnx_text(tmp_path, text), "-o", tmp_path / "out.onnx", *edits)
    assert status == 0
    assert report["verified"] is False
    assert "by up to 4" in report["warnings"][0]

    [y] = run_file(tmp_path / "out.onnx", np.array([-1, 2], np.float32))
    assert y.tolist() == [-1, 2]


def test_a_change_that_shows_only_on_large_values_is_noticed(tmp_path):
    editor = torchferry.edit(save_onnx_text(tmp_path, "g (float[9] x) => (float[9] y) { y = Relu(x) }"))
    result = editor.replace("Relu", "Clip", min=0, max=6).save(tmp_path / "out.onnx")
    assert not result.verified
    [y] = run_file(result.files[0], np.arange(9, dtype=np.float32))
    assert y.max() == 6


def test_an_old_file_that_lists_its_weights_as_inputs_can_be_edited(tmp_path):
    source = export_with_torch(tmp_path, nn.Conv2d(3, 2, 1), opset=8)
    assert torchferry.edit(source).rename({"x": "image"}).save(tmp_path / "out.onnx").verified


def test_static_axes_can_be_made_dynamic(tmp_path):
    model = Net()
    source = export_with_torch(tmp_path, model, opset=18, dynamic=False, dynamo=True)
    result = torchferry.edit(source).set_axes("x", {0: "batch", 2: "height"}).save(tmp_path / "out.onnx")
    assert result.verified
    assert result.outputs[0]["shape"][1] == 5
    assert_matches(result.files[0], model, torch.randn(3, 3, 12, 8))


def test_sizes_that_the_graph_rejects_on_a_new_dynamic_axis_become_limits(tmp_path):
    text = "g (float[1,8] x) => (float[1,2,4] y) <int64[3] s = {1, -1, 4}> { y = Reshape(x, s) }"
    editor = torchferry.edit(save_onnx_text(tmp_path, text))
    result = editor.set_axes("x", {1: "length"}).save(tmp_path / "out.onnx")
    assert "length is a multiple of 4" in limits(result)


def test_an_axis_whose_size_is_built_into_the_graph_cannot_be_made_dynamic(tmp_path):
    text = "g (float[1,6] x) => (float[2,3] y) <int64[2] s = {2, 3}> { y = Reshape(x, s) }"
    source = save_onnx_text(tmp_path, text)
    with pytest.raises(torchferry.ConversionError, match="built into the graph"):
        torchferry.edit(source).set_axes("x", {1: "length"}).save(tmp_path / "out.onnx")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda editor: editor.remove("Relu6"), "Did you mean 'Relu'"),
        (lambda editor: editor.replace("Relu", "Add"), "do not fit Add"),
        (lambda editor: editor.rename({"x": "y"}), "name of its own"),
        (lambda editor: editor.remove("Conv"), "not valid|does not run"),
    ],
)
def test_an_edit_that_would_break_the_graph_is_refused(tmp_path, change, message):
    editor = torchferry.edit(export_with_torch(tmp_path, Net(), opset=17))
    with pytest.raises(torchferry.ConversionError, match=message):
        change(editor).save(tmp_path / "out.onnx")
    assert not (tmp_path / "out.onnx").exists()
