"""Converting, checking and editing files that other tools made."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
import torchvision
from helpers import assert_matches, command, command_json, limits, op_types, run_file, write
from onnx import helper, numpy_helper
from torch import nn

import torchferry
from torchferry.core.errors import UsageError


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.act, self.norm, self.head = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.LayerNorm(4), nn.Linear(4, 5)

    def forward(self, x):
        features = F.interpolate(self.act(self.conv(x)), scale_factor=2, mode="bilinear").softmax(1)
        return self.head(self.norm(F.adaptive_avg_pool2d(features**2, 1).view(x.size(0), -1)))


def stock(folder, model, opset, dynamic=True, dynamo=False):
    axes = {"dynamic_axes": {"x": {0: "n", 2: "h"}}} if dynamic else {}
    names = {"input_names": ["x"], "output_names": ["y"]}
    torch.onnx.export(
        model.eval(),
        (torch.randn(1, 3, 8, 8),),
        folder / "in.onnx",
        opset_version=opset,
        dynamo=dynamo,
        **names,
        **axes,
    )
    return folder / "in.onnx"


def parsed(folder, text, opset=18):
    onnx.save(
        onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}, "vendor": 1]>\n{text}'),
        folder / "in.onnx",
    )
    return folder / "in.onnx"


@pytest.mark.parametrize(
    ("source", "target", "dynamo"), [(17, 9, False), (11, 18, False), (13, 11, False), (21, 11, True)]
)
def test_a_file_goes_up_or_down(tmp_path, source, target, dynamo):
    model = Net()
    result = torchferry.convert(
        stock(tmp_path, model, source, dynamo=dynamo), None, tmp_path / "out.onnx", opset=target
    )
    assert result.verified and onnx.load(result.files[0]).opset_import[0].version == target
    assert_matches(result.files[0], model, torch.randn(3, 3, 11, 8))


def test_no_torch_is_imported(tmp_path):
    source = parsed(tmp_path, "g (float[n,3] x) => (float[n,3] y) { y = HardSwish(x) }")
    for words in (["convert", source, "--opset", "9"], ["edit", source, "--rename", "x=a"]):
        line = [sys.executable, "-X", "importtime", "-m", "torchferry", *words, "-o", tmp_path / "out.onnx"]
        done = subprocess.run(line, capture_output=True, text=True)
        assert "Verified" in done.stdout and "torch" not in [
            each.split("|")[-1].strip() for each in done.stderr.splitlines()
        ]


def test_loops_and_functions_are_lowered_too(tmp_path):
    text = """
        g (float[2,3] x) => (float[2,3] y) <int64 turns = {3}, bool yes = {1}> {
            start = vendor.Twice(x)
            y = Loop(turns, yes, start) <body = b (int64 i, bool go, float[2,3] a) => (bool on, float[2,3] c) {
                on = Identity(go)
                c = Softmax<axis = 0>(a)
            }>
        }
        <domain: "vendor", opset_import: ["": 18]>
        Twice (p) => (q) { r = Mish(p)  q = Add(r, r) }
    """
    source, x = parsed(tmp_path, text), np.random.default_rng(0).random((2, 3), np.float32)
    result = torchferry.convert(source, None, tmp_path / "out.onnx", opset=11)
    np.testing.assert_allclose(run_file(result.files[0], x), run_file(source, x), atol=1e-6)


def test_check_lists_the_nodes(tmp_path):
    def detect(x):
        return x[torchvision.ops.nms(F.hardswish(x[:, :4]), x[:, 4], 0.5)]

    model = type("Head", (nn.Module,), {"forward": staticmethod(detect)})()
    torchferry.convert(model, torch.rand(6, 5), tmp_path / "m.onnx")
    assert command("check", tmp_path / "m.onnx", "--for", "opset:18").returncode == 0
    status, report = command_json("check", tmp_path / "m.onnx", "--for", "opset:9")
    found = {finding["op_type"]: finding for finding in report["findings"]}
    assert status == 1 and not report["problems"] and "Concat" not in found
    assert found["HardSwish"]["repairable"] and not found["NonMaxSuppression"]["repairable"]
    assert (
        found["HardSwish"]["nodes"][0]["where"].startswith("test_existing_files.py:")
        and "opset 14" in found["HardSwish"]["reason"]
    )
    assert "convert cannot repair" in command("check", tmp_path / "m.onnx", "--for", "opset:9").stdout


def test_check_sees_an_invalid_file_and_a_changed_meaning(tmp_path):
    status, report = command_json(
        "check", parsed(tmp_path, "g (float[2] x, int64[2] k) => (float[2] y) { y = Add(x, k) }")
    )
    assert status == 1 and len(report["problems"]) == 2
    source = parsed(
        tmp_path, "g (float[2,3,4] x) => (float[2,3,4] y) { a = Softmax<axis=2>(x)  y = Softmax<axis=1>(a) }"
    )
    assert [node["name"] for node in command_json("check", source, "--for", "opset:11")[1]["findings"][0]["nodes"]] == [
        "y"
    ]


def with_weights_in(folder, location):
    weights = numpy_helper.from_array(np.ones(3, np.float32), "w")
    onnx.external_data_helper.set_external_data(weights, location)
    weights.ClearField("raw_data")
    proto = onnx.load(parsed(folder, "g (float[3] x) => (float[3] y) { y = Add(x, w) }"))
    proto.graph.initializer.append(weights)
    (folder / "in.onnx").write_bytes(proto.SerializeToString())


BAD = {
    "truncated": lambda folder: (folder / "in.onnx").write_bytes(stock(folder, Net(), 17).read_bytes()[:-90]),
    "not an ONNX file": lambda folder: (folder / "in.onnx").write_text("<html>hello</html>"),
    "cycle": lambda folder: parsed(folder, "g (float[3] x) => (float[3] y) { a = Add(x, y)  y = Relu(a) }"),
    "nothing produces": lambda folder: parsed(folder, "g (float[3] x) => (float[3] y) { y = Add(x, gone) }"),
    "lacks an input": lambda folder: parsed(folder, "g (float[3] x) => (float[3] y) { y = Relu() }"),
    "lacks its weights file": lambda folder: with_weights_in(folder, "absent.bin"),
    "outside its folder": lambda folder: with_weights_in(folder, "../secret.bin"),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_names_the_cause(tmp_path, cause):
    (folder := tmp_path / "inner").mkdir()
    (tmp_path / "secret.bin").write_bytes(bytes(12))
    BAD[cause](folder)
    with pytest.raises(UsageError) as raised:
        torchferry.convert(folder / "in.onnx", None, folder / "out.onnx")
    assert cause in raised.value.message.replace(str(tmp_path), "")


def test_weights_beside_a_file_come_along(tmp_path):
    with_weights_in(tmp_path, "w.bin")
    (tmp_path / "w.bin").write_bytes(np.arange(3, dtype=np.float32).tobytes())
    result = torchferry.convert(tmp_path / "in.onnx", None, tmp_path / "elsewhere" / "out.onnx", opset=9)
    assert run_file(result.files[0], np.ones(3, np.float32))[0].tolist() == [1, 2, 3]


class Deformable(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torchvision.ops.DeformConv2d(4, 3, 3, padding=1)

    def forward(self, x, shifts):
        return self.conv(x, shifts[:, :36], shifts[:, 36:].sigmoid()).softmax(1)


def test_the_dcn_plugin_node_is_expanded(tmp_path):
    model, inputs = Deformable(), (torch.randn(1, 4, 5, 6), torch.randn(1, 54, 5, 6))
    proto = onnx.load(
        parsed(tmp_path, "g (float[n,4,h,w] x, float[n,54,h,w] s) => (float[n,3,h,w] y) { y = Softmax<axis=1>(d) }")
    )
    info = json.dumps({"stride": [1, 1], "padding": [1, 1], "dilation": 1, "deformable_groups": 2})
    proto.graph.node.append(helper.make_node("Plugin", ["x", "s", "weight", "bias"], ["d"], name="dcn", info=info))
    proto.graph.node[-1].attribute.append(helper.make_attribute("name", "DCNv2"))
    proto.graph.initializer.extend(
        numpy_helper.from_array(p.detach().numpy(), name) for name, p in model.conv.named_parameters()
    )
    onnx.save(proto, source := tmp_path / "in.onnx")
    result = torchferry.convert(source, None, tmp_path / "out.onnx", opset=11)
    assert result.verified is False and "--reference" in " ".join(result.warnings)
    assert_matches(result.files[0], model, torch.randn(2, 4, 7, 4), torch.randn(2, 54, 7, 4))
    assert torchferry.convert(source, inputs, tmp_path / "out.onnx", opset=9, reference=model).verified
    with pytest.raises(torchferry.ConversionError, match="does not match"):
        torchferry.convert(source, inputs, tmp_path / "out.onnx", reference=model, dcn_mask="probabilities")


def test_users_expand_their_own_nodes(tmp_path):
    source = parsed(tmp_path, "g (float[2] x) => (float[2] y) { y = vendor.Boost<gain=3.0>(x) }")
    write(
        tmp_path,
        {"p.py": "import torchferry\ntorchferry.expands('Boost')(lambda op, x, gain: op.Round(op.Mul(x, gain)))"},
    )
    result = torchferry.convert(source, None, tmp_path / "out.onnx", opset=9, plugins=[tmp_path / "p.py"])
    assert run_file(result.files[0], np.array([0.5, 1.1], np.float32))[0].tolist() == [2, 3]
    assert op_types(torchferry.convert(source, None, tmp_path / "out.onnx").files[0]) == ["Boost"]


def test_edits_that_keep_the_values_are_verified(tmp_path):
    model, x = Net(), torch.randn(2, 3, 8, 8)
    editor = torchferry.edit(stock(tmp_path, model, 17)).replace("Relu", lambda op, x: op.Max(x, 0.0))
    result = (
        editor.add_outputs("/conv/Conv")
        .rename({"x": "image", "y": "scores"})
        .set_axes("image", {2: 8})
        .save(tmp_path / "out.onnx")
    )
    assert result.verified and result.inputs[0] == {"name": "image", "shape": ["n", 3, 8, 8], "dtype": "float32"}
    assert result.outputs[1]["shape"] == ["n", 4, 6, 6] and "Relu" not in op_types(result.files[0])
    np.testing.assert_allclose(run_file(result.files[0], x)[1], model.conv(x).detach(), atol=1e-5)


def test_cutting_out_the_middle(tmp_path):
    model, x = Net(), torch.randn(3, 4)
    result = (
        torchferry.edit(stock(tmp_path, model, 17))
        .cut(["/Reshape"], ["/norm/LayerNormalization"])
        .save(tmp_path / "out.onnx")
    )
    assert result.verified and op_types(result.files[0]) == ["LayerNormalization"]
    np.testing.assert_allclose(run_file(result.files[0], x)[0], model.norm(x).detach(), atol=1e-5)


def test_edits_that_change_the_values_say_by_how_much(tmp_path):
    source = parsed(tmp_path, "g (float[2] x) => (float[2] y) <float k = {4.0}> { a = Relu(x)  y = Add(a, k) }")
    status, report = command_json(
        "edit", source, "-o", tmp_path / "out.onnx", "--remove", "Add", "--replace", "Relu=LeakyRelu(alpha=1)"
    )
    assert status == 0 and report["verified"] is False and "by up to 4" in report["warnings"][0]
    assert run_file(tmp_path / "out.onnx", np.array([-1, 2], np.float32))[0].tolist() == [-1, 2]


def test_a_change_that_shows_only_on_large_values(tmp_path):
    editor = torchferry.edit(parsed(tmp_path, "g (float[9] x) => (float[9] y) { y = Relu(x) }"))
    result = editor.replace("Relu", "Clip", min=0, max=6).save(tmp_path / "out.onnx")
    assert not result.verified and run_file(result.files[0], np.arange(9, dtype=np.float32))[0].max() == 6


def test_old_files_with_weights_as_inputs_and_a_shrinking_resize(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.Upsample((5, 12)))
    assert torchferry.edit(stock(tmp_path, model[0], 8)).rename({"x": "image"}).save(tmp_path / "out.onnx").verified
    assert torchferry.convert(stock(tmp_path, model, 10, dynamic=False), None, tmp_path / "out.onnx", opset=13).verified


def test_sizes_that_a_freed_axis_rejects_become_limits(tmp_path):
    source = parsed(tmp_path, "g (float[1,8] x) => (float[1,2,4] y) <int64[3] s = {1, -1, 4}> { y = Reshape(x, s) }")
    assert "length is a multiple of 4" in limits(
        torchferry.edit(source).set_axes("x", {1: "length"}).save(tmp_path / "out.onnx")
    )


def test_freeing_axes(tmp_path):
    model = Net()
    source = stock(tmp_path, model, 18, dynamic=False, dynamo=True)
    result = torchferry.edit(source).set_axes("x", {0: "batch", 2: "height"}).save(tmp_path / "out.onnx")
    assert result.verified and result.outputs[0]["shape"][1] == 5
    assert_matches(result.files[0], model, torch.randn(3, 3, 12, 8))
    flat = parsed(tmp_path, "g (float[1,6] x) => (float[2,3] y) <int64[2] s = {2, 3}> { y = Reshape(x, s) }")
    with pytest.raises(torchferry.ConversionError, match="built into the graph"):
        torchferry.edit(flat).set_axes("x", {1: "length"}).save(tmp_path / "flat.onnx")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda editor: editor.remove("Relu6"), "Did you mean 'Relu'"),
        (lambda editor: editor.replace("Relu", "Add"), "do not fit Add"),
        (lambda editor: editor.rename({"x": "y"}), "name of its own"),
        (lambda editor: editor.remove("Conv"), "not valid|does not run"),
    ],
)
def test_an_edit_cannot_break_a_graph(tmp_path, change, words):
    with pytest.raises(torchferry.ConversionError, match=words):
        change(torchferry.edit(stock(tmp_path, Net(), 17))).save(tmp_path / "out.onnx")
    assert not (tmp_path / "out.onnx").exists()
