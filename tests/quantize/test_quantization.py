"""fp16 and int8 files are smaller, stay within their tolerance, and say what they were calibrated on."""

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


def random_samples(*shape):
    return [torch.rand(shape) for _ in range(9)]


def relative_error(path, model, x):
    """The root mean square of the file's error, over the standard deviation of the model's output."""
    with torchferry.load(path) as loaded:
        [actual] = loaded(x).values()
    expected = model(x).detach().numpy()
    assert actual.dtype == np.float32
    return np.sqrt(np.mean((actual - expected) ** 2)) / expected.std()


@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
@pytest.mark.parametrize(("precision", "size_ratio", "tolerance"), [("fp16", 0.55, 0.01), ("int8", 0.33, 0.1)])
def test_a_quantized_file_is_smaller_and_within_its_tolerance(tmp_path, suffix, precision, size_ratio, tolerance):
    model = Net()
    x = torch.rand(2, 3, 16, 16)
    float_path = tmp_path / f"float.{suffix}"
    quantized_path = tmp_path / f"quantized.{suffix}"
    torchferry.convert(model, x, float_path, dynamic=IMAGE)
    samples = random_samples(1, 3, 16, 16)
    result = torchferry.convert(model, x, quantized_path, dynamic=IMAGE, samples=samples, precision=precision)

    assert result.verified
    assert result.precision["max_error"] == tolerance
    assert 0 < result.precision["error"] <= tolerance
    assert quantized_path.stat().st_size < size_ratio * float_path.stat().st_size
    assert relative_error(quantized_path, model, torch.rand(3, 3, 20, 12)) < tolerance


def model_with_an_outlier():
    """The input of the third linear layer has one channel that dwarfs the others, and which that layer ignores."""
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32))
    model[2].bias.data[0] = 500
    model[3].weight.data[:, 0] = 0
    return model


def test_a_layer_that_is_sensitive_to_int8_stays_in_float(tmp_path):
    model = model_with_an_outlier()
    path = tmp_path / "m.onnx"
    result = torchferry.convert(model, torch.rand(8, 32), path, samples=random_samples(8, 32), precision="int8")
    assert "Kept 1 of 4 layers in float32: Gemm_2." in result.notes
    assert "QuantizeLinear" in op_types(path)
    assert relative_error(path, model, torch.rand(8, 32)) < 0.1


def test_a_tolerance_that_cannot_be_met_is_refused(tmp_path):
    model = model_with_an_outlier()
    x = torch.rand(8, 32)
    samples = random_samples(8, 32)
    with pytest.raises(torchferry.ConversionError, match="no layer can be int8 within"):
        torchferry.convert(model, x, tmp_path / "m.onnx", samples=samples, precision="int8", max_error=1e-6)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "needs real inputs"),
        ({"precision": "int3"}, "fp32, fp16, int8"),
        ({"precision": "int8", "opset": 11}, "opset 13"),
        ({"precision": "fp16", "to": "tf-frozen"}, "fp16 is not for TensorFlow"),
        ({"precision": "int8", "calibration": "nowhere"}, "no folder"),
        ({"precision": "int8", "calibration": [1]}, "must be a path"),
        ({"max_error": 0.1}, "go with --precision"),
    ],
)
def test_a_wrong_request_says_why(tmp_path, options, message):
    with pytest.raises(torchferry.ConversionError, match=message):
        torchferry.convert(model_with_an_outlier(), torch.rand(8, 32), tmp_path / "m.onnx", **options)


@pytest.fixture(scope="module")
def quantized_by_command(tmp_path_factory):
    """Quantizes float.onnx to int8.tflite on a folder of images. Returns their folder, the exit status and the JSON."""
    folder = tmp_path_factory.mktemp("quantized")
    torch.manual_seed(0)
    torchferry.convert(Net(), torch.rand(1, 3, 16, 16), folder / "float.onnx", dynamic=IMAGE)
    (folder / "images").mkdir()
    for index in range(6):
        pixels = np.random.default_rng(index).integers(0, 256, (20, 24, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"images/{index}.png")
    arguments = "float.onnx --precision int8 --calibration images -o int8.tflite --channels-last"
    status, result = command_json("convert", *arguments.split(), cwd=folder)
    return folder, status, result


@pytest.mark.xdist_group("quantized_by_command")
def test_an_existing_file_is_calibrated_on_a_folder_of_images(quantized_by_command):
    _, status, result = quantized_by_command
    assert status == 0
    assert result["precision"]["kind"] == "int8"


@pytest.mark.xdist_group("quantized_by_command")
def test_bench_times_the_float_file_the_quantized_file_and_the_model(quantized_by_command):
    folder, _, _ = quantized_by_command
    arguments = "float.onnx int8.tflite --input x=1x3x64x64 --rounds 3"
    status, result = command_json("bench", *arguments.split(), "--model", f"{__file__}:Net", cwd=folder)
    assert status == 0
    assert [timing["runtime"] for timing in result["timings"]] == ["ONNX Runtime", "LiteRT", "PyTorch"]

    onnx_timing, tflite_timing, pytorch_timing = result["timings"]
    assert tflite_timing["ratio"] == pytest.approx(tflite_timing["median"] / onnx_timing["median"])
    assert onnx_timing["peak_memory"] > 10**7
    assert "Conv" in " ".join(onnx_timing["operators"])
    assert "conv" in " ".join(pytorch_timing["operators"])


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3)
        self.gain = nn.Linear(1, 8, bias=False)

    def forward(self, x, sigma):
        return self.conv(x).flatten(2) * self.gain(sigma)[..., None]


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 16))

    def forward(self, ids, mask):
        return self.layers(ids) * mask[..., None]


def test_an_input_that_the_calibration_data_lacks_gets_a_warning(tmp_path):
    for index, x in enumerate(random_samples(1, 3, 8, 8)):
        np.save(tmp_path / f"{index}.npy", x)
    example = (torch.rand(1, 3, 8, 8), torch.tensor([[0.1]]))
    result = torchferry.convert(Scaled(), example, tmp_path / "m.onnx", precision="int8", calibration=tmp_path)
    assert any("unless 'sigma' stays near" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("file_name", "options"), [("m.onnx", {}), ("m.tflite", {"to": "tflite", "channels_last": True})]
)
def test_a_folder_of_npz_files_calibrates_every_input(tmp_path, file_name, options):
    sigmas = [0.3, 0.1, 0.6] * 3
    for index, x in enumerate(random_samples(1, 3, 8, 8)):
        np.savez(tmp_path / f"{index}.npz", x=x, sigma=[[sigmas[index]]])
    model = Scaled()
    x = torch.rand(1, 3, 8, 8)
    example = (x, torch.tensor([[0.1]]))
    path = tmp_path / file_name
    result = torchferry.convert(model, example, path, precision="int8", calibration=tmp_path, **options)
    assert not result.warnings

    file_input = x.permute(0, 2, 3, 1) if "channels_last" in options else x
    with torchferry.load(path) as loaded:
        [actual] = loaded(file_input, [[0.5]]).values()
    expected = model(x, torch.tensor([[0.5]])).detach().numpy()
    assert np.std(actual - expected) < 0.1 * expected.std()


@pytest.fixture
def text_file(tmp_path):
    """A float file of Text in `tmp_path`, beside calibration files that hold ids of several lengths and no mask."""
    path = tmp_path / "float.onnx"
    ids = torch.randint(20, (1, 5))
    axes = {0: "batch", 1: "length"}
    torchferry.convert(Text(), (ids, torch.ones_like(ids)), path, dynamic={"ids": axes, "mask": axes})
    for length in range(6, 15):
        np.save(tmp_path / f"{length}.npy", torch.randint(20, (1, length)))
    return path


def test_a_mask_follows_the_length_of_the_calibration_ids(tmp_path, text_file):
    result = torchferry.convert(text_file, None, tmp_path / "int8.onnx", precision="int8", calibration=tmp_path)
    assert result.precision["error"] < 0.1


def test_an_int8_file_is_not_quantized_again(tmp_path, text_file):
    result = torchferry.convert(text_file, None, tmp_path / "int8.onnx", precision="int8", calibration=tmp_path)
    with pytest.raises(torchferry.ConversionError, match="int8 already"):
        torchferry.convert(result.files[0], None, tmp_path / "again.onnx", precision="fp16")


def test_a_photograph_is_refused_as_calibration_for_token_ids(tmp_path, text_file):
    Image.new("L", (8, 8), 200).save(tmp_path / "photo.png")
    with pytest.raises(torchferry.ConversionError, match=r"rejects .*photo\.png as 'ids'"):
        torchferry.convert(text_file, None, tmp_path / "int8.onnx", precision="int8", calibration=tmp_path)


def test_fp16_that_was_checked_on_synthetic_inputs_says_so(tmp_path):
    torchferry.convert(model_with_an_outlier(), torch.rand(8, 32), tmp_path / "float.onnx")
    result = torchferry.convert(tmp_path / "float.onnx", None, tmp_path / "half.onnx", precision="fp16")
    assert "made up" in result.warnings[0]
    assert "input from -0." in " ".join(result.notes)


def test_fp16_leaves_an_epsilon_and_a_sum_over_dynamic_axes_in_float32(tmp_path):
    conv = nn.Conv2d(3, 8, 1, bias=False)
    model = Apply(lambda x, conv: (F.normalize(conv(x)), conv(x).abs().sum((2, 3))), conv=conv)
    result = torchferry.convert(model, torch.rand(1, 3, 8, 8), tmp_path / "m.onnx", dynamic=IMAGE, precision="fp16")

    graph = onnx.load(result.files[0]).graph
    elem_types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    fp16_values = {name for name, elem_type in elem_types.items() if elem_type == onnx.TensorProto.FLOAT16}
    fp16_op_types = {node.op_type for node in graph.node if node.output[0] in fp16_values}
    assert fp16_values
    assert fp16_op_types <= {"Cast", "Conv", "Abs"}
