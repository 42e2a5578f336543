"""What is particular to TFLite. `test_tensorflow.py` has the tests that it shares with TensorFlow's formats."""

import math

import numpy as np
import onnx
import pytest
import torch
import torchvision
from ai_edge_litert.interpreter import Interpreter
from helpers import ROWS, Apply, assert_loaded_matches, command_json
from torch import nn

import torchferry


def builtin_operators(path):
    return {operator["op_name"] for operator in Interpreter(str(path))._get_ops_details()}


@pytest.mark.parametrize(
    ("name", "mobile_operators"),
    [
        pytest.param("resnet18", set(), marks=pytest.mark.sweep, id="resnet18"),
        pytest.param("mobilenet_v3_small", {"DEPTHWISE_CONV_2D", "HARD_SWISH"}, id="mobilenet_v3_small"),
    ],
)
def test_channels_last_leaves_no_transpose_and_fuses_activations(tmp_path, name, mobile_operators):
    model = torchvision.models.get_model(name).eval()
    x = torch.randn(1, 3, 64, 96)
    path = tmp_path / "m.tflite"

    result = torchferry.convert(model, x, path, channels_last=True)

    assert result.inputs[0]["shape"] == [1, 64, 96, 3]
    used = builtin_operators(path)
    assert not used & {"TRANSPOSE", "RELU", "RELU6", "BATCH_MATMUL"}
    assert used & {"DEPTHWISE_CONV_2D", "HARD_SWISH"} == mobile_operators
    run = Interpreter(str(path)).get_signature_runner()
    outputs = run(x=x.permute(0, 2, 3, 1).contiguous().numpy())
    np.testing.assert_allclose(outputs["output"], model(x).detach(), atol=1e-5)
    assert torchferry.verify(path, model, x).verified


def test_tokens_and_flattened_features_need_no_transpose(tmp_path):
    def forward(x, patches, mix, norm, head):
        tokens = norm(patches(x).flatten(2).transpose(1, 2))
        features = mix(tokens.transpose(1, 2).reshape(-1, 8, 3, 4))
        return head(features.flatten(1))

    model = Apply(
        forward,
        patches=nn.Conv2d(3, 8, 2, 2),
        mix=nn.Conv2d(8, 4, 3, padding=1),
        norm=nn.LayerNorm(8),
        head=nn.Linear(48, 5),
    )
    path = tmp_path / "m.tflite"
    torchferry.convert(model, torch.randn(2, 3, 6, 8), path, dynamic={"x": {0: "n"}}, channels_last=True)
    assert not builtin_operators(path) & {"TRANSPOSE", "PAD", "SHAPE"}


def test_verify_catches_another_model(tmp_path):
    torchferry.convert(nn.Linear(3, 2), torch.randn(1, 3), tmp_path / "m.tflite")
    with pytest.raises(torchferry.ConversionError, match="does not match"):
        torchferry.verify(tmp_path / "m.tflite", nn.Linear(3, 2))


def test_an_axis_that_cannot_stay_dynamic_is_named_with_its_line(tmp_path):
    model = Apply(lambda x: x[:, : int(x.shape[1] ** 0.7)])
    with pytest.raises(torchferry.ConversionError, match="float64") as raised:
        torchferry.convert(model, torch.randn(2, 9), tmp_path / "m.tflite", dynamic=ROWS)
    assert "** 0.7" in raised.value.where
    assert "'length'" in raised.value.hint
    assert "batch" not in raised.value.hint
    assert not list(tmp_path.iterdir())


def test_the_square_root_of_a_size_stays_exact_without_float64(tmp_path):
    def forward(x):
        side = int(math.sqrt(x.shape[1]))
        return x[:, :side]

    torchferry.convert(Apply(forward), torch.randn(2, 9), tmp_path / "m.tflite", dynamic=ROWS)
    assert_loaded_matches(tmp_path / "m.tflite", Apply(forward), [(3, 195), (1, 196), (4, 4095**2 // 1000)])


def test_check_lists_only_what_cannot_be_converted(tmp_path):
    text = """
        <ir_version: 8, opset_import: ["": 18]>
        main (float[n, n] x) => (float[m, n] y) {
            z = Gemm(x, x)
            y = Unique<axis = 0>(z)
        }
    """
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    status, review = command_json("check", tmp_path / "m.onnx", "--for", "tflite")
    assert status == 1
    assert [finding["op_type"] for finding in review["findings"]] == ["Unique"]


def test_a_damaged_file_is_a_clear_error(tmp_path):
    (tmp_path / "m.tflite").write_bytes(b"\x1c\0\0\0TFL3" + bytes(9))
    with pytest.raises(torchferry.ConversionError, match="does not load"):
        torchferry.load(tmp_path / "m.tflite")


def test_indices_can_be_counted_and_compared(tmp_path):
    def votes(x):
        classes = x.argmax(1)
        return torch.bincount(classes, minlength=4), classes.argmax(), (x > 0).long().argmax(1), x.round().mode(1)[0]

    result = torchferry.convert(Apply(votes), torch.randn(6, 4), tmp_path / "m.tflite", dynamic={"x": {0: "count"}})
    assert_loaded_matches(result.files[0], Apply(votes), [(9, 4)])
