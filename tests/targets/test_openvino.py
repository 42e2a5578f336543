"""`--to openvino`: files match PyTorch in OpenVINO, and work with every command."""

import importlib.util
import math

import layers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import IMAGE, ROWS, Apply, assert_loaded_matches, command_json
from torch import nn
from torchvision.models import SwinTransformer

import torchferry
from torchferry.core.errors import UsageError
from torchferry.jobs import inspect

SHAPES = [(2, 3, 12, 16), (1, 3, 9, 20)]


def small_net():
    return nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 16, 3)).eval()


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("openvino")
    model = Apply(lambda x, net: net(x), net=small_net())
    result = torchferry.convert(
        model, torch.randn(SHAPES[0]), folder / "m.xml", dynamic=IMAGE, save_cases=folder / "cases"
    )
    assert result.files == [str(folder / "m.xml"), str(folder / "m.bin")]
    return model, folder / "m.xml"


def test_the_file_is_right_at_other_sizes(converted):
    model, path = converted
    assert_loaded_matches(path, model, SHAPES)


def test_inspect_shows_float32_weights_named_axes_and_source_lines(converted):
    _, path = converted
    contents = inspect.run(path, with_nodes=True)
    assert contents.operators["Convolution"] == 2
    assert contents.inputs[0]["shape"] == ["batch", 3, "height", "width"]
    convolution = next(node for node in contents.nodes if node["op_type"] == "Convolution")
    assert convolution["inputs"][1]["dtype"] == "float32"
    assert any(node["where"] for node in contents.nodes)


def test_it_passes_its_saved_cases_and_can_be_timed(converted):
    _, path = converted
    assert command_json("verify", path, "--cases", path.parent / "cases")[0] == 0
    status, timings = command_json("bench", path, "--rounds", "3")
    assert status == 0
    assert "Convolution" in str(timings)


def test_the_result_of_a_branch_survives_the_first_run_at_a_larger_size(tmp_path):
    swin = SwinTransformer([4, 4], 96, [2], [3], [7, 7], num_classes=4).eval()
    torchferry.convert(swin, torch.randn(2, 3, 56, 56), tmp_path / "m.xml", dynamic=IMAGE)
    assert_loaded_matches(tmp_path / "m.xml", swin, [(2, 3, 20, 20), (3, 3, 70, 90), (4, 3, 130, 120)])


def test_a_mismatch_names_the_first_wrong_layer(converted):
    model, path = converted
    other = Apply(model.function, net=small_net())
    other.load_state_dict(model.state_dict())
    other.layers.net[3].weight.data += 0.1
    with pytest.raises(torchferry.ConversionError) as caught:
        torchferry.verify(path, other, torch.randn(SHAPES[0]))
    assert "net.3" in str(caught.value.first_wrong)


def branch_and_loop(x):
    y = x.cos() if x.shape[1] > 4 else x * 2
    total = y[:, 0]
    for step in range(y.shape[1]):
        total = (total + y[:, step]).tanh()
    return total


def test_if_and_loop(tmp_path):
    model = Apply(branch_and_loop)
    torchferry.convert(model, torch.randn(2, 6, 3), tmp_path / "m.xml", dynamic=ROWS)
    assert {"If", "Loop"} <= set(inspect.run(tmp_path / "m.xml", with_nodes=False).operators)
    assert_loaded_matches(tmp_path / "m.xml", model, [(1, 2, 3), (3, 11, 3)])


def pitfalls(x):
    """OpenVINO computes each of these wrongly from the plain ONNX."""
    mask = torch.where(x[..., :1] > 0, 0.0, -math.inf).expand(-1, -1, -1, x.shape[2])
    return [
        F.scaled_dot_product_attention(x, x, x, mask),
        F.max_pool2d(x, 2, 3, ceil_mode=True),
        F.max_pool2d(x, 3, 2, ceil_mode=True),
        F.avg_pool2d(x, 2, 2, ceil_mode=True),
        (x > 0).to(torch.uint8) * 100 + 200,
        F.pad(x, (1, -1, -1, 2)),
    ]


def test_forms_that_openvino_gets_wrong_are_rewritten(tmp_path):
    torchferry.convert(Apply(pitfalls), torch.randn(SHAPES[0]), tmp_path / "m.xml", dynamic=IMAGE)
    assert_loaded_matches(tmp_path / "m.xml", Apply(pitfalls), SHAPES)


@pytest.mark.parametrize(("precision", "largest_share"), [("fp16", 0.55), ("int8", 0.35)])
def test_precision_makes_the_weights_smaller(tmp_path, precision, largest_share):
    model = small_net()
    x = torch.randn(SHAPES[0])
    samples = [torch.randn(SHAPES[0]) for _ in range(8)]
    torchferry.convert(model, x, tmp_path / "m.xml", precision=precision, samples=samples)
    float_bytes = sum(weight.nbytes for weight in model.parameters())
    assert (tmp_path / "m.bin").stat().st_size < largest_share * float_bytes
    with torchferry.load(tmp_path / "m.xml") as loaded:
        np.testing.assert_allclose(loaded(x)["output"], model(x).detach(), atol=0.1)


def test_an_onnx_file_converts_under_any_name(tmp_path):
    model = small_net()
    torchferry.convert(model, torch.randn(SHAPES[0]), tmp_path / "in.onnx")
    torchferry.convert(tmp_path / "in.onnx", None, tmp_path / "out", to="openvino")
    assert_loaded_matches(tmp_path / "out", model, SHAPES[:1])


def test_without_openvino_the_error_has_the_command(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match="pip install openvino"):
        torchferry.convert(nn.ReLU(), torch.randn(2), tmp_path / "m.xml")


@pytest.mark.sweep
@pytest.mark.parametrize("name", layers.MODELS)
def test_every_form_of_layer(tmp_path, name):
    build, shapes, options = layers.MODELS[name]
    model = build()
    torchferry.convert(model, torch.randn(shapes[0]), tmp_path / "m.xml", **options)
    assert_loaded_matches(tmp_path / "m.xml", model, shapes)


def test_a_nearest_resize_reads_pytorchs_pixels_at_every_size(tmp_path):
    model = Apply(lambda x: [F.interpolate(x, (x.shape[3], x.shape[2])), F.interpolate(x, (82, 94))])
    torchferry.convert(model, torch.randn(2, 1, 10, 14), tmp_path / "net.xml", dynamic=IMAGE)
    shapes = [(1, 1, height, width) for height in range(2, 130, 4) for width in (30, 82, 94, 110)]
    assert_loaded_matches(tmp_path / "net.xml", model, shapes)
