"""ONNX for a release of TensorRT. No engine is built: the files are judged by `check` and by ONNX Runtime."""

import shlex
from typing import NamedTuple

import onnx
import pytest
import torch
from helpers import IMAGE, Apply, assert_matches, command_json
from layers import MODELS
from tensorrt_models import findings
from torch import nn

import torchferry


class Restriction(NamedTuple):
    """A node that one release rejects. Its inputs and the node itself are in ONNX's text format."""

    rejected_by: str
    accepted_by: str | None
    opset: int
    inputs: str
    node: str


#: Each is listed under words from the reason that `check` gives.
RESTRICTIONS = {
    "there is no such operator": Restriction("7", "8.2", 11, "float[2] x", "Round(x)"),
    "takes no int32": Restriction("8.5", "8.6", 13, "int32[2] x", "ArgMax(x)"),
    "takes no bool": Restriction("7", "8.0", 11, "bool[2] x", "Concat<axis=0>(x, x)"),
    "two or three spatial axes": Restriction("10.1", None, 13, "float[1, 1, 8] x", "MaxPool<kernel_shape=[2]>(x)"),
    "at most 8 axes": Restriction("10.1", None, 13, "float[1, 1, 1, 1, 1, 1, 1, 1, 2] x", "Relu(x)"),
    "bounds must be constants": Restriction("7", "8.2", 11, "float[2] x, float low", "Clip(x, low)"),
    "'W' must be a constant": Restriction("8.4", "8.5", 13, "float[1, 1, 4, 4] x, float[1, 1, 2, 2] w", "Conv(x, w)"),
    "asymmetric": Restriction("7", "8.0", 11, "float[1, 1, 2, 2] x", 'Resize<mode="linear">(x, none, scales)'),
    "with zeros": Restriction("8.0", "8.2", 13, "float[1, 1, 3, 3] x", 'Pad<mode="reflect">(x, pads)'),
    "no dilations": Restriction(
        "8.6", None, 13, "float[1, 1, 4, 4] x", "MaxPool<kernel_shape=[2, 2], dilations=[2, 2]>(x)"
    ),
    "fixed shape": Restriction("7.2", "8.0", 11, "float[n] x", "CumSum(x, last)"),
    "no ellipsis": Restriction("10.11", "10.12", 13, "float[2, 3] x", 'Einsum<equation="...i->...">(x)'),
    "four axes": Restriction(
        "11.1", "11.2", 20, "float[1, 1, 2, 2, 2] x, float[1, 1, 1, 1, 3] at", "GridSample(x, at)"
    ),
    "negative index": Restriction("8.0", "8.2", 13, "float[3] x", "Gather(x, last)"),
}


@pytest.mark.parametrize("reason", RESTRICTIONS)
def test_each_kind_of_restriction_names_its_node(tmp_path, reason):
    restriction = RESTRICTIONS[reason]
    text = f"""
        <ir_version: 7, opset_import: ["": {restriction.opset}]>
        main ({restriction.inputs}) => (int64[n] y)
        <float[0] none = {{}}, float[4] scales = {{1, 1, 2, 2}}, int64[8] pads = {{0, 0, 1, 1, 0, 0, 1, 1}}>
        {{
            [index] last = Constant<value=int64 {{-1}}>()
            [culprit] z = {restriction.node}
            [fine] y = Shape(z)
        }}
    """
    path = tmp_path / "m.onnx"
    onnx.save(onnx.parser.parse_model(text), path)

    [finding] = [finding for finding in findings(path, restriction.rejected_by) if finding["op_type"] != "Shape"]

    assert [node["name"] for node in finding["nodes"]] == ["culprit"]
    assert reason in finding["reason"]
    if restriction.accepted_by is not None:
        assert not findings(path, restriction.accepted_by)


def test_check_names_an_opset_that_is_too_new_and_the_users_line(tmp_path):
    torchferry.convert(Apply(lambda x: x.round()), torch.randn(3), tmp_path / "m.onnx")
    status, review = command_json("check", tmp_path / "m.onnx", "--for", "tensorrt:7")
    by_type = {finding["op_type"]: finding for finding in review["findings"]}
    assert status == 1
    assert "reads up to 11" in by_type["opset"]["reason"]
    assert "test_tensorrt.py" in by_type["Round"]["nodes"][0]["where"]
    assert by_type["Round"]["repairable"]


@pytest.mark.parametrize(
    ("release", "opset"),
    [("7", 11), pytest.param("8.6", 17, marks=pytest.mark.sweep), pytest.param("10.3", 20, marks=pytest.mark.sweep)],
)
@pytest.mark.parametrize("name", ["convolutions", "movements"])
def test_a_converted_file_passes_the_check(tmp_path, name, release, opset):
    build, shapes, options = MODELS[name]
    model = build()
    path = tmp_path / "m.onnx"
    torchferry.convert(model, torch.randn(shapes[0]), path, for_=f"tensorrt:{release}", **options)
    assert onnx.load(path).opset_import[0].version == opset
    assert not findings(path, release)
    assert_matches(path, model, torch.randn(shapes[1]))


def test_the_trtexec_command_keeps_to_the_ranges_and_to_valid_sizes(tmp_path):
    model = Apply(lambda x, fold: fold(x), fold=nn.PixelUnshuffle(4))
    path = tmp_path / "my model.onnx"
    ranges = {"height": (5, 99), "batch": (1, 4)}

    result = torchferry.convert(
        model, torch.randn(2, 3, 16, 8), path, dynamic=IMAGE, ranges=ranges, for_="tensorrt:8.6"
    )

    note = next(note for note in result.notes if "trtexec" in note)
    words = shlex.split(note.partition("To build one: ")[2])
    assert words[:2] == ["trtexec", f"--onnx={path}"]
    assert words[3:] == ["--minShapes=x:1x3x8x8", "--optShapes=x:2x3x16x8", "--maxShapes=x:4x3x96x8"]
