"""`--for opencv`: files match PyTorch in the installed OpenCV, and in OpenCV 4 where `make runtimes` has put that."""

import dataclasses
import os
from pathlib import Path

import layers
import pytest
import torch
import torch.nn.functional as F
from helpers import IMAGE, ROWS, Apply, assert_loaded_matches, command_json, skip_up_to
from torch import nn

import torchferry
from torchferry.core.errors import UsageError
from torchferry.runtimes.runner import Runner
from torchferry.targets import registry

OPENCV_4 = Path(os.environ.get("TORCHFERRY_TEST_OPENCV_4", Path(__file__).parents[2] / ".venv/opencv4"))
SHAPES = [(2, 4, 9, 12), (1, 4, 16, 10), (3, 4, 21, 33)]


def assert_right_in_both(path, model, shapes):
    assert_loaded_matches(path, model, shapes)
    if not OPENCV_4.is_dir():
        pytest.skip("run `make runtimes`")
    with Runner(dataclasses.replace(registry.runtime_of(path), environment={"PYTHONPATH": str(OPENCV_4)})) as runner:
        runner.open(path)
        assert "OpenCV 4" in runner.notes[0]
        for shape in shapes:
            x = torch.randn(shape)
            for actual, expected in zip(runner.run({"x": x.numpy()}).values(), model(x), strict=True):
                torch.testing.assert_close(torch.from_numpy(actual), expected.detach(), rtol=1e-4, atol=2e-5)


def gate(x):
    return x * F.hardsigmoid(x.mean((2, 3), keepdim=True))


def pitfalls(x, conv):
    """From the plain ONNX, OpenCV 4 or 5 computes each of these wrongly, or crashes."""
    return [
        gate(x),
        x * (0.5 * (torch.erf(x / 2**0.5) + 1)),
        x.cos() * F.softplus(x).tanh(),
        F.softplus(x * 100),
        F.avg_pool2d(x, 3, 1, 1),
        conv(x) + x.mean((2, 3), keepdim=True),
        (x * 4).long() // 3,
        ((x > 0) & (x < 1)).float(),
        x.flip(1).tril(),
        F.normalize(x, dim=-1),
        F.interpolate(x, (7, 5), mode="nearest"),
    ]


def test_forms_that_opencv_gets_wrong_are_rewritten(tmp_path):
    model = Apply(pitfalls, conv=nn.Conv2d(4, 4, 1))
    result = torchferry.convert(model, torch.randn(SHAPES[0]), tmp_path / "m.onnx", for_="opencv")
    assert not any("OpenCV 5" in warning for warning in result.warnings)
    assert_right_in_both(tmp_path / "m.onnx", model, SHAPES[:1])


def test_a_classifier_keeps_its_dynamic_axes_in_both_releases(tmp_path):
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)]
    net = nn.Sequential(nn.Conv2d(4, 8, 3, 2, 1), nn.GELU(), nn.MaxPool2d(3, 2, 1), *head)
    model = Apply(lambda x, net: [net(x)], net=net)
    result = torchferry.convert(model, torch.randn(SHAPES[0]), tmp_path / "m.onnx", for_="opencv", dynamic=IMAGE)
    assert not result.warnings
    assert_right_in_both(tmp_path / "m.onnx", model, SHAPES)


def test_a_loop_works_and_is_said_to_need_release_5(tmp_path):
    skip_up_to("opencv-python-headless", "4.14")
    model = Apply(lambda x, gru: gru(x)[0], gru=nn.GRU(3, 4, batch_first=True))
    result = torchferry.convert(model, torch.randn(2, 5, 3), tmp_path / "m.onnx", for_="opencv", dynamic=ROWS)
    assert any("needs OpenCV 5" in warning for warning in result.warnings)
    assert_loaded_matches(tmp_path / "m.onnx", model, [(1, 2, 3), (3, 9, 3)])


def test_check_finds_a_wrong_fusion_that_convert_then_repairs(tmp_path):
    model = Apply(lambda x: [gate(x)])
    torchferry.convert(model, torch.randn(SHAPES[0]), tmp_path / "plain.onnx", opset=17)
    status, review = command_json("check", tmp_path / "plain.onnx", "--for", "opencv")
    assert status == 1
    assert [(finding["op_type"], finding["repairable"]) for finding in review["findings"]] == [("HardSigmoid", True)]

    torchferry.convert(tmp_path / "plain.onnx", None, tmp_path / "m.onnx", for_="opencv")
    assert command_json("check", tmp_path / "m.onnx", "--for", "opencv")[0] == 0
    assert registry.runtime_of(tmp_path / "m.onnx").name == "OpenCV"
    assert registry.runtime_of(tmp_path / "m.onnx", "cpu").name == "ONNX Runtime"
    assert_right_in_both(tmp_path / "m.onnx", model, SHAPES[:1])


def test_a_mismatch_names_the_first_wrong_layer(tmp_path):
    skip_up_to("opencv-python-headless", "4.14")  # The refusal names no layer there.
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.Tanh())
    x = torch.randn(SHAPES[0])
    torchferry.convert(model, x, tmp_path / "m.onnx", for_="opencv")
    model[2].weight.data += 0.1
    with pytest.raises(torchferry.ConversionError) as caught:
        torchferry.verify(tmp_path / "m.onnx", model, x)
    assert caught.value.first_wrong["modules"][0] == "2"


@pytest.mark.parametrize("options", [{"provider": "cuda"}, {"precision": "int8"}, {"opset": 11}, {"to": "tflite"}])
def test_options_that_contradict_it_are_errors(tmp_path, options):
    with pytest.raises(UsageError):
        torchferry.convert(nn.ReLU(), torch.randn(2), tmp_path / "m.onnx", for_="opencv", **options)


@pytest.mark.sweep
def test_every_form_of_convolution(tmp_path):
    build, shapes, _ = layers.MODELS["convolutions"]
    model = build()
    torchferry.convert(model, torch.randn(shapes[0]), tmp_path / "m.onnx", for_="opencv")
    assert_right_in_both(tmp_path / "m.onnx", model, shapes[:1])
