"""ONNX files that other tools wrote are converted to other opsets, or refused with the cause."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import torchvision
from helpers import assert_matches, op_types, run_file, write
from onnx import helper, numpy_helper
from onnx_files import Net, export_with_torch, save_onnx_text
from torch import nn

import torchferry
from torchferry.core.errors import UsageError


@pytest.mark.parametrize(
    ("source_opset", "target_opset", "dynamo"), [(17, 9, False), (11, 18, False), (13, 11, False), (21, 11, True)]
)
def test_a_file_converts_to_a_higher_or_lower_opset(tmp_path, source_opset, target_opset, dynamo):
    model = Net()
    source = export_with_torch(tmp_path, model, source_opset, dynamo=dynamo)
    result = torchferry.convert(source, None, tmp_path / "out.onnx", opset=target_opset)
    assert result.verified
    assert onnx.load(result.files[0]).opset_import[0].version == target_opset
    assert_matches(result.files[0], model, torch.randn(3, 3, 11, 8))


def test_a_shrinking_resize_of_opset_10_is_upgraded(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.Upsample((5, 12)))
    source = export_with_torch(tmp_path, model, opset=10, dynamic=False)
    assert torchferry.convert(source, None, tmp_path / "out.onnx", opset=13).verified


@pytest.mark.parametrize(("job", "options"), [("convert", ["--opset", "9"]), ("edit", ["--rename", "x=a"])])
def test_a_job_on_a_file_does_not_import_torch(tmp_path, job, options):
    source = save_onnx_text(tmp_path, "g (float[n,3] x) => (float[n,3] y) { y = HardSwish(x) }")
    python = [sys.executable, "-X", "importtime"]
    command_line = [*python, "-m", "torchferry", job, source, *options, "-o", tmp_path / "out.onnx"]
    process = subprocess.run(command_line, capture_output=True, text=True)
    assert "Verified" in process.stdout
    imported_modules = [line.split("|")[-1].strip() for line in process.stderr.splitlines()]
    assert "torch" not in imported_modules


def test_loop_bodies_and_local_functions_are_lowered_too(tmp_path):
    text = """
        g (float[2,3] x) => (float[2,3] y) <int64 trip_count = {3}, bool yes = {1}> {
            start = vendor.Twice(x)
            y = Loop(trip_count, yes, start) <body = b (int64 i, bool go, float[2,3] a) => (bool on, float[2,3] c) {
                on = Identity(go)
                c = Softmax<axis = 0>(a)
            }>
        }
        <domain: "vendor", opset_import: ["": 18]>
        Twice (p) => (q) { r = Mish(p)  q = Add(r, r) }
    """
    source = save_onnx_text(tmp_path, text)
    result = torchferry.convert(source, None, tmp_path / "out.onnx", opset=11)
    x = np.random.default_rng(0).random((2, 3), np.float32)
    np.testing.assert_allclose(run_file(result.files[0], x), run_file(source, x), atol=1e-6)


def save_with_external_weights(folder, location):
    """Writes folder/in.onnx, which adds three weights to its input and expects to find them at `location`."""
    weights = numpy_helper.from_array(np.ones(3, np.float32), "w")
    onnx.external_data_helper.set_external_data(weights, location)
    weights.ClearField("raw_data")
    path = save_onnx_text(folder, "g (float[3] x) => (float[3] y) { y = Add(x, w) }")
    proto = onnx.load(path)
    proto.graph.initializer.append(weights)
    path.write_bytes(proto.SerializeToString())


def save_truncated(folder):
    path = export_with_torch(folder, Net(), opset=17)
    path.write_bytes(path.read_bytes()[:-90])


#: What the message must say, and how to write a folder/in.onnx with that fault.
BAD_FILES = {
    "truncated": save_truncated,
    "not an ONNX file": lambda folder: (folder / "in.onnx").write_text("<html>hello</html>"),
    "cycle": lambda folder: save_onnx_text(folder, "g (float[3] x) => (float[3] y) { a = Add(x, y)  y = Relu(a) }"),
    "nothing produces": lambda folder: save_onnx_text(folder, "g (float[3] x) => (float[3] y) { y = Add(x, gone) }"),
    "lacks an input": lambda folder: save_onnx_text(folder, "g (float[3] x) => (float[3] y) { y = Relu() }"),
    "lacks its weights file": lambda folder: save_with_external_weights(folder, "absent.bin"),
    "outside its folder": lambda folder: save_with_external_weights(folder, "../secret.bin"),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_names_the_cause(tmp_path, cause):
    (tmp_path / "secret.bin").write_bytes(bytes(12))
    folder = tmp_path / "inner"
    folder.mkdir()
    BAD_FILES[cause](folder)
    with pytest.raises(UsageError) as raised:
        torchferry.convert(folder / "in.onnx", None, folder / "out.onnx")
    # pytest names the folder after the test case, so the folder's name must not count as a match.
    assert cause in raised.value.message.replace(str(tmp_path), "")


def test_external_weights_come_along_to_another_folder(tmp_path):
    save_with_external_weights(tmp_path, "w.bin")
    (tmp_path / "w.bin").write_bytes(np.arange(3, dtype=np.float32).tobytes())
    result = torchferry.convert(tmp_path / "in.onnx", None, tmp_path / "elsewhere" / "out.onnx", opset=9)
    [y] = run_file(result.files[0], np.ones(3, np.float32))
    assert y.tolist() == [1, 2, 3]


class Deformable(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torchvision.ops.DeformConv2d(4, 3, 3, padding=1)

    def forward(self, x, shifts):
        return self.conv(x, shifts[:, :36], shifts[:, 36:].sigmoid()).softmax(1)


@pytest.fixture
def dcn(tmp_path):
    """A file with a DCNv2 plugin node, which no runtime here can run, with the model that it means and an example."""
    model = Deformable()
    example = (torch.randn(1, 4, 5, 6), torch.randn(1, 54, 5, 6))
    text = "g (float[n,4,h,w] x, float[n,54,h,w] s) => (float[n,3,h,w] y) { y = Softmax<axis=1>(d) }"
    path = save_onnx_text(tmp_path, text)

    info = json.dumps({"stride": [1, 1], "padding": [1, 1], "dilation": 1, "deformable_groups": 2})
    plugin = helper.make_node("Plugin", ["x", "s", "weight", "bias"], ["d"], name="dcn", info=info)
    plugin.attribute.append(helper.make_attribute("name", "DCNv2"))
    proto = onnx.load(path)
    proto.graph.node.append(plugin)
    for name, parameter in model.conv.named_parameters():
        proto.graph.initializer.append(numpy_helper.from_array(parameter.detach().numpy(), name))
    onnx.save(proto, path)
    return path, model, example


def test_a_dcn_plugin_node_is_expanded_but_unverified_without_a_reference(tmp_path, dcn):
    source, model, _ = dcn
    result = torchferry.convert(source, None, tmp_path / "out.onnx", opset=11)
    assert result.verified is False
    assert "--reference" in " ".join(result.warnings)
    assert_matches(result.files[0], model, torch.randn(2, 4, 7, 4), torch.randn(2, 54, 7, 4))


def test_a_reference_model_verifies_the_dcn_expansion(tmp_path, dcn):
    source, model, example = dcn
    assert torchferry.convert(source, example, tmp_path / "out.onnx", opset=9, reference=model).verified


def test_a_reference_model_catches_the_wrong_dcn_mask_convention(tmp_path, dcn):
    source, model, example = dcn
    with pytest.raises(torchferry.ConversionError, match="does not match"):
        torchferry.convert(source, example, tmp_path / "out.onnx", reference=model, dcn_mask="probabilities")


def test_a_users_plugin_expands_a_custom_node_for_that_conversion_only(tmp_path):
    source = save_onnx_text(tmp_path, "g (float[2] x) => (float[2] y) { y = vendor.Boost<gain=3.0>(x) }")
    plugin = "import torchferry\ntorchferry.expands('Boost')(lambda op, x, gain: op.Round(op.Mul(x, gain)))"
    write(tmp_path, {"plugin.py": plugin})

    with_plugin = torchferry.convert(source, None, tmp_path / "out.onnx", opset=9, plugins=[tmp_path / "plugin.py"])
    [y] = run_file(with_plugin.files[0], np.array([0.5, 1.1], np.float32))
    assert y.tolist() == [2, 3]

    without_plugin = torchferry.convert(source, None, tmp_path / "out.onnx")
    assert op_types(without_plugin.files[0]) == ["Boost"]
