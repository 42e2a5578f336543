import shlex

import onnx
import pytest
import torch
from helpers import IMAGE, Apply, assert_matches, command_json
from layers import MODELS
from torch import nn

import torchferry
from torchferry.core.diagnostics import Diagnostics
from torchferry.jobs import check
from torchferry.options.groups import Request


def findings(path, version):
    return check.run(path, Request.from_keywords(for_=f"tensorrt:{version}"), Diagnostics()).findings


#: What it is about, the release that objects, one that does not, the opset, the inputs, and the node.
CASES = {
    "there is no such operator": ("7", "8.2", 11, "float[2] x", "Round(x)"),
    "takes no int32": ("8.5", "8.6", 13, "int32[2] x", "ArgMax(x)"),
    "takes no bool": ("7", "8.0", 11, "bool[2] x", "Concat<axis=0>(x, x)"),
    "two or three spatial axes": ("10.1", None, 13, "float[1, 1, 8] x", "MaxPool<kernel_shape=[2]>(x)"),
    "at most 8 axes": ("10.1", None, 13, "float[1, 1, 1, 1, 1, 1, 1, 1, 2] x", "Relu(x)"),
    "bounds must be constants": ("7", "8.2", 11, "float[2] x, float low", "Clip(x, low)"),
    "'W' must be a constant": ("8.4", "8.5", 13, "float[1, 1, 4, 4] x, float[1, 1, 2, 2] w", "Conv(x, w)"),
    "asymmetric": ("7", "8.0", 11, "float[1, 1, 2, 2] x", 'Resize<mode="linear">(x, none, scales)'),
    "with zeros": ("8.0", "8.2", 13, "float[1, 1, 3, 3] x", 'Pad<mode="reflect">(x, pads)'),
    "negative index": ("8.0", "8.2", 13, "float[3] x", "Gather(x, last)"),
}


@pytest.mark.parametrize("reason", CASES)
def test_each_kind_of_restriction_names_its_node(tmp_path, reason):
    strict, lenient, opset, inputs, call = CASES[reason]
    text = f"""<ir_version: 7, opset_import: ["": {opset}]> main ({inputs}) => (int64[n] y)
        <float[0] none = {{}}, float[4] scales = {{1, 1, 2, 2}}, int64[8] pads = {{0, 0, 1, 1, 0, 0, 1, 1}}>
        {{ [index] last = Constant<value=int64 {{-1}}>()  [culprit] z = {call}  [fine] y = Shape(z) }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    found = [each for each in findings(tmp_path / "m.onnx", strict) if each["op_type"] != "Shape"]
    assert [[node["name"] for node in each["nodes"]] for each in found] == [["culprit"]] and reason in found[0][
        "reason"
    ]
    assert lenient is None or not findings(tmp_path / "m.onnx", lenient)


def test_a_newer_opset_and_a_line_of_the_users_are_named(tmp_path):
    torchferry.convert(Apply(lambda x: x.round()), torch.randn(3), tmp_path / "m.onnx")
    status, review = command_json("check", tmp_path / "m.onnx", "--for", "tensorrt:7")
    by_type = {each["op_type"]: each for each in review["findings"]}
    assert status == 1 and "reads up to 11" in by_type["opset"]["reason"]
    assert "test_tensorrt.py" in by_type["Round"]["nodes"][0]["where"] and by_type["Round"]["repairable"]


@pytest.mark.parametrize(("version", "opset"), [("7", 11), ("8.6", 17), ("10.3", 20)])
@pytest.mark.parametrize("name", ["convolutions", "movements"])
def test_converted_files_pass_the_check(tmp_path, name, version, opset):
    build, shapes, options = MODELS[name]
    torchferry.convert(
        model := build(), torch.randn(shapes[0]), tmp_path / "m.onnx", for_=f"tensorrt:{version}", **options
    )
    assert onnx.load(tmp_path / "m.onnx").opset_import[0].version == opset
    assert not findings(tmp_path / "m.onnx", version)
    assert_matches(tmp_path / "m.onnx", model, torch.randn(shapes[1]))


def test_the_trtexec_line_keeps_to_the_ranges_and_to_what_is_valid(tmp_path):
    ranges, path = {"height": (5, 99), "batch": (1, 4)}, tmp_path / "my model.onnx"
    model = Apply(lambda x, fold: fold(x), fold=nn.PixelUnshuffle(4))
    result = torchferry.convert(
        model, torch.randn(2, 3, 16, 8), path, dynamic=IMAGE, ranges=ranges, for_="tensorrt:8.6"
    )
    words = shlex.split(next(note for note in result.notes if "trtexec" in note).partition("To build one: ")[2])
    assert words[:2] == ["trtexec", f"--onnx={path}"]
    assert words[3:] == ["--minShapes=x:1x3x8x8", "--optShapes=x:2x3x16x8", "--maxShapes=x:4x3x96x8"]
