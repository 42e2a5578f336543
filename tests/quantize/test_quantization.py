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


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.gain = nn.Conv2d(3, 8, 3), nn.Linear(1, 8, bias=False)

    def forward(self, x, sigma):
        return self.conv(x).flatten(2) * self.gain(sigma)[..., None]


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 16))

    def forward(self, ids, mask):
        return self.layers(ids) * mask[..., None]


def test_an_input_that_calibration_lacks_is_warned_of(tmp_path):
    for index, x in enumerate(samples(1, 3, 8, 8)):
        np.save(tmp_path / f"{index}.npy", x)
    example = torch.rand(1, 3, 8, 8), torch.tensor([[0.1]])
    result = torchferry.convert(Scaled(), example, tmp_path / "m.onnx", precision="int8", calibration=tmp_path)
    assert [warning for warning in result.warnings if "unless 'sigma' stays near" in warning]


@pytest.mark.parametrize("options", [{}, {"to": "tflite", "channels_last": True}])
def test_a_folder_of_npz_files_covers_every_input(tmp_path, options):
    for index, (x, sigma) in enumerate(zip(samples(1, 3, 8, 8), [0.3, 0.1, 0.6] * 3)):
        np.savez(tmp_path / f"{index}.npz", x=x, sigma=[[sigma]])
    model, x, path = Scaled(), torch.rand(1, 3, 8, 8), tmp_path / f"m.{options.get('to', 'onnx')}"
    result = torchferry.convert(
        model, (x, torch.tensor([[0.1]])), path, precision="int8", calibration=tmp_path, **options
    )
    with torchferry.load(path) as loaded:
        [got] = loaded(x.permute(0, 2, 3, 1) if options else x, [[0.5]]).values()
    expected = model(x, torch.tensor([[0.5]])).detach().numpy()
    assert not result.warnings and np.std(got - expected) < 0.1 * expected.std()


def test_a_mask_follows_the_calibration_ids_and_a_photograph_is_no_ids(tmp_path):
    wide, ids, axes = tmp_path / "wide.onnx", torch.randint(20, (1, 5)), {0: "batch", 1: "length"}
    torchferry.convert(Text(), (ids, torch.ones_like(ids)), wide, dynamic={"ids": axes, "mask": axes})
    for length in range(6, 15):
        np.save(tmp_path / f"{length}.npy", torch.randint(20, (1, length)))
    result = torchferry.convert(wide, None, tmp_path / "narrow.onnx", precision="int8", calibration=tmp_path)
    assert result.precision["error"] < 0.1
    with pytest.raises(torchferry.ConversionError, match="int8 already"):
        torchferry.convert(result.files[0], None, tmp_path / "again.onnx", precision="fp16")
    Image.new("L", (8, 8), 200).save(tmp_path / "photo.png")
    with pytest.raises(torchferry.ConversionError, match=r"rejects .*photo\.png as 'ids'"):
        torchferry.convert(wide, None, tmp_path / "narrow.onnx", precision="int8", calibration=tmp_path)


def test_fp16_on_made_up_inputs_says_so(tmp_path):
    torchferry.convert(delicate(), torch.rand(8, 32), tmp_path / "wide.onnx")
    result = torchferry.convert(tmp_path / "wide.onnx", None, tmp_path / "half.onnx", precision="fp16")
    assert "made up" in result.warnings[0] and "input from -0." in " ".join(result.notes)


def test_fp16_keeps_an_epsilon_and_a_sum_that_grows_with_an_axis(tmp_path):
    model = Apply(
        lambda x, conv: (F.normalize(conv(x)), conv(x).abs().sum((2, 3))), conv=nn.Conv2d(3, 8, 1, bias=False)
    )
    result = torchferry.convert(model, torch.rand(1, 3, 8, 8), tmp_path / "m.onnx", dynamic=IMAGE, precision="fp16")
    nodes = onnx.load(result.files[0]).graph
    halves = {value.name for value in nodes.value_info if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16}
    assert {node.op_type for node in nodes.node if node.output[0] in halves} <= {"Cast", "Conv", "Abs"} and halves
