import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from helpers import IMAGE, Apply, command_json, op_types
from PIL import Image
from torch import nn

import torchferry


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.block = nn.Sequential(
            nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.ReLU6(), nn.Conv2d(64, 64, 3, padding=1)
        )
        self.head = nn.Linear(64, 200)

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.block(x)).relu().mean((2, 3)))


def samples(*shape):
    return [torch.rand(shape) for _ in range(9)]


def error(path, model, x):
    with torchferry.load(path) as loaded:
        [got], expected = loaded(x).values(), model(x).detach().numpy()
    assert got.dtype == np.float32
    return np.sqrt(np.mean((got - expected) ** 2)) / expected.std()


@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
@pytest.mark.parametrize(("kind", "share", "bound"), [("fp16", 0.55, 0.01), ("int8", 0.33, 0.1)])
def test_a_narrow_file_is_smaller_and_within_its_bound(tmp_path, suffix, kind, share, bound):
    model, x, paths = Net(), torch.rand(2, 3, 16, 16), [tmp_path / f"{name}.{suffix}" for name in ("wide", "narrow")]
    torchferry.convert(model, x, paths[0], dynamic=IMAGE)
    result = torchferry.convert(model, x, paths[1], dynamic=IMAGE, samples=samples(1, 3, 16, 16), precision=kind)
    assert result.verified and 0 < result.precision["error"] <= bound == result.precision["max_error"]
    assert paths[1].stat().st_size < share * paths[0].stat().st_size
    assert error(paths[1], model, torch.rand(3, 3, 20, 12)) < bound


def delicate():
    """The middle layer's input has one channel that dwarfs the others, and which it ignores."""
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32))
    model[2].bias.data[0], model[3].weight.data[:, 0] = 500, 0
    return model


def test_the_layer_that_hurts_stays_in_float(tmp_path):
    model, path = delicate(), tmp_path / "m.onnx"
    result = torchferry.convert(model, torch.rand(8, 32), path, samples=samples(8, 32), precision="int8")
    assert "Kept 1 of 4 layers in float32: Gemm_2." in result.notes
    assert "QuantizeLinear" in op_types(path) and error(path, model, torch.rand(8, 32)) < 0.1


def test_a_bound_that_cannot_hold_is_refused(tmp_path):
    with pytest.raises(torchferry.ConversionError, match="no layer can be int8 within"):
        torchferry.convert(
            delicate(), torch.rand(8, 32), tmp_path / "m.onnx", samples=samples(8, 32), precision="int8", max_error=1e-6
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "int8"}, "needs real inputs"),
        ({"precision": "int4"}, "fp32, fp16 or int8"),
        ({"precision": "int8", "opset": 11}, "opset 13"),
        ({"precision": "fp16", "to": "tf-frozen"}, "ONNX and TFLite"),
        ({"precision": "int8", "calibration": "nowhere"}, "no folder"),
        ({"max_error": 0.1}, "go with --precision"),
    ],
)
def test_a_wrong_request_says_why(tmp_path, options, words):
    with pytest.raises(torchferry.ConversionError, match=words):
        torchferry.convert(delicate(), torch.rand(8, 32), tmp_path / "m.onnx", **options)


def test_an_existing_file_is_calibrated_on_a_folder_and_timed(tmp_path):
    torchferry.convert(Net(), torch.rand(1, 3, 16, 16), tmp_path / "wide.onnx", dynamic=IMAGE)
    (tmp_path / "pictures").mkdir()
    for index in range(6):
        Image.fromarray(np.random.default_rng(index).integers(0, 256, (20, 24, 3), np.uint8)).save(
            tmp_path / f"pictures/{index}.png"
        )
    words = "wide.onnx --precision int8 --calibration pictures -o narrow.tflite --channels-last"
    status, result = command_json("convert", *words.split(), cwd=tmp_path)
    assert status == 0 and result["precision"]["kind"] == "int8"

    words = f"wide.onnx narrow.tflite --input x=1x3x64x64 --rounds 3 --model {__file__}:Net"
    status, result = command_json("bench", *words.split(), cwd=tmp_path)
    first, second, third = result["timings"]
    assert status == 0 and [first["runtime"], second["runtime"], third["runtime"]] == [
        "ONNX Runtime",
        "LiteRT",
        "PyTorch",
    ]
    assert second["ratio"] == pytest.approx(second["median"] / first["median"]) and first["peak_memory"] > 10**7
    assert "Conv" in " ".join(first["operators"]) and "conv" in " ".join(third["operators"])


def test_fp16_keeps_an_epsilon_and_a_sum_that_grows_with_an_axis(tmp_path):
    model = Apply(
        lambda x, conv: (F.normalize(conv(x)), conv(x).abs().sum((2, 3))), conv=nn.Conv2d(3, 8, 1, bias=False)
    )
    result = torchferry.convert(model, torch.rand(1, 3, 8, 8), tmp_path / "m.onnx", dynamic=IMAGE, precision="fp16")
    nodes = onnx.load(result.files[0]).graph
    halves = {value.name for value in nodes.value_info if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16}
    assert {node.op_type for node in nodes.node if node.output[0] in halves} <= {"Cast", "Conv", "Abs"} and halves
