"""What TensorRT's parser rejects is rewritten where that can be done, and is otherwise refused at its line."""

import numpy as np
import onnx
import onnx.reference
import onnx_ir as ir
import pytest
import torch
from helpers import IMAGE, ROWS, Apply, assert_matches, op_types
from tensorrt_models import RANGES, REPAIRED, findings, in_bytes, pools_if_long, stops_early
from torch import nn

import torchferry


def convert(path, function, release=None):
    target = release and f"tensorrt:{release}"
    return torchferry.convert(Apply(function), torch.randn(2, 6), path, dynamic=ROWS, ranges=RANGES, for_=target)


@pytest.mark.parametrize("release", ["8.6", "rtx"])
@pytest.mark.parametrize("name", REPAIRED)
def test_a_repaired_file_matches(tmp_path, name, release):
    convert(tmp_path / "m.onnx", REPAIRED[name], release)
    torch.manual_seed(0)
    for shape in [(1, 2), (3, 5), (2, 9), (4, 20)]:
        assert_matches(tmp_path / "m.onnx", Apply(REPAIRED[name]), torch.randn(shape))


def test_no_narrow_integer_is_left_between_layers(tmp_path):
    convert(tmp_path / "plain.onnx", in_bytes)
    assert any("uint8" in finding["reason"] for finding in findings(tmp_path / "plain.onnx", "10.3"))

    torchferry.convert(tmp_path / "plain.onnx", None, tmp_path / "m.onnx", for_="tensorrt:10.3")

    graph = ir.load(tmp_path / "m.onnx").graph
    narrow = [y for node in graph for y in node.outputs if y.dtype.is_integer() and y.dtype.bitwidth < 32]
    assert narrow == [graph.outputs[1]]
    assert not findings(tmp_path / "m.onnx", "10.3")


def test_an_input_of_bytes_is_only_cast_to_float(tmp_path):
    model = Apply(lambda x: (x.permute(2, 0, 1) + 100).float() / 255)
    image = torch.randint(256, (4, 5, 3), dtype=torch.uint8)
    torchferry.convert(model, image, tmp_path / "m.onnx", for_="tensorrt:8.5")
    [reader] = ir.load(tmp_path / "m.onnx").graph.inputs[0].consumers()
    assert (reader.op_type, reader.outputs[0].dtype) == ("Cast", ir.DataType.FLOAT)
    assert_matches(tmp_path / "m.onnx", model, 255 - image)
    with pytest.raises(torchferry.ConversionError, match=r"tensorrt:8\.5"):
        torchferry.convert(model, image, tmp_path / "old.onnx", for_="tensorrt:8.2")


def test_both_sides_of_an_if_get_one_shape(tmp_path):
    """Each side is run in turn, by forcing the condition."""
    convert(tmp_path / "m.onnx", pools_if_long, "8.6")
    shapes = []
    for outcome in (True, False):
        model = onnx.load(tmp_path / "m.onnx")
        [node] = [node for node in model.graph.node if node.op_type == "If"]
        node.input[0] = "forced"
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(outcome), "forced"))
        evaluator = onnx.reference.ReferenceEvaluator(model)
        shapes.append(evaluator.run([node.output[0]], {"x": np.ones((2, 12), np.float32)})[0].shape)
    assert shapes == [(2, 12), (2, 12)]


def feeds_back(x):
    joined = x[:, :1]
    for i in range(x.shape[1]):
        joined = torch.cat([joined, joined.sum(1, keepdim=True) + x[:, i, None]], 1)
    return joined


def crops_by_value(x):
    return x[:, :1] * 2 if x.sum() > 0 else x


@pytest.mark.parametrize(
    ("function", "release", "reason"),
    [(feeds_back, "11.4", "keep its shape"), (crops_by_value, "8.6", "one shape"), (stops_early, "8.2", "end early")],
)
def test_what_has_no_repair_is_refused_and_found_by_check(tmp_path, function, release, reason):
    with pytest.raises(torchferry.ConversionError, match=reason) as refusal:
        convert(tmp_path / "m.onnx", function, release)
    assert f"in {function.__name__}" in refusal.value.where

    convert(tmp_path / "plain.onnx", function)
    [finding] = [each for each in findings(tmp_path / "plain.onnx", release) if reason in each["reason"]]
    assert not finding["repairable"]


@pytest.mark.parametrize(
    ("layer", "op_type", "lacks_it", "has_it"),
    [
        (nn.InstanceNorm2d(2), "InstanceNormalization", "7.0", "7.2"),
        (Apply(lambda x: x.cumsum(2)), "CumSum", "7.2", "8.0"),
        (nn.MaxPool2d(2, 1, dilation=2), "MaxPool", "8.6", None),
    ],
)
def test_layers_that_old_parsers_reject(tmp_path, layer, op_type, lacks_it, has_it):
    model = Apply(lambda x, layer: layer(x), layer=layer)
    for release in filter(None, (lacks_it, has_it)):
        path = tmp_path / f"{release}.onnx"
        torchferry.convert(model, torch.randn(1, 2, 6, 7), path, dynamic=IMAGE, for_=f"tensorrt:{release}")
        assert (op_type in op_types(path)) == (release == has_it)
        assert_matches(path, model, torch.randn(2, 2, 9, 5))


def test_int8_is_symmetric_and_leaves_biases_in_float(tmp_path):
    def residual(x, first, second):
        y = first(x).relu()
        return (second(y) + y).relu()

    torch.manual_seed(0)
    model = Apply(residual, first=nn.Conv2d(3, 8, 1), second=nn.Conv2d(8, 8, 1))
    samples = [torch.randn(1, 3, 8, 8) for _ in range(12)]
    path = tmp_path / "m.onnx"

    result = torchferry.convert(model, samples[0], path, for_="tensorrt:8.6", precision="int8", samples=samples)

    graph = ir.load(path).graph
    zero_points = [node.inputs[2].const_value.numpy() for node in graph if node.op_type.endswith("uantizeLinear")]
    assert len(zero_points) == 7
    assert all(each.dtype == np.int8 and not each.any() for each in zero_points)
    assert all(node.inputs[2].is_initializer() for node in graph if node.op_type == "Conv")
    assert not findings(path, "8.6")
    assert any("--int8" in note for note in result.notes)
    with torchferry.load(path) as loaded:
        np.testing.assert_allclose(loaded(samples[1])["output"], model(samples[1]).detach(), atol=0.2)
