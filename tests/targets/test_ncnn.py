"""ncnn's files, judged in the real ncnn against PyTorch: what the commands do with them, and what is refused."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from helpers import IMAGE, Apply, assert_loaded_matches, command_json
from torch import nn

import torchferry
from torchferry.core.errors import MismatchError
from torchferry.pipeline import stages
from torchferry.targets.ncnn import elementwise, reader

pytest.importorskip("ncnn")

RUN_IN_NCNN = """
import sys, ncnn, numpy as np
net = ncnn.Net()
net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
net.opt.use_bf16_storage = net.opt.use_packing_layout = False
assert net.load_param(sys.argv[1] + "/net.param") == 0 and net.load_model(sys.argv[1] + "/net.bin") == 0
image = np.load(sys.argv[1] + "/x.npy")
with net.create_extractor() as extractor:
    extractor.input(net.input_names()[0], ncnn.Mat(image).clone())
    np.save(sys.argv[1] + "/y.npy", np.array(extractor.extract(net.output_names()[0])[1]))
"""


def small_network():
    torch.manual_seed(0)
    layers = [nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.Hardswish()]
    layers += [nn.Conv2d(16, 16, 3, padding=6, dilation=6), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(16, 5), nn.ReLU()).eval()


def layer_types(path):
    return [layer.type for layer in reader.read_layers(path)]


def onnx_file(folder, text):
    path = folder / "model.onnx"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 13]> {text}'), path)
    return path


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """The path of the small network, with dynamic sizes and saved cases."""
    folder = tmp_path_factory.mktemp("ncnn")
    dynamic = {"input": IMAGE["x"]}
    path = folder / "net.param"
    result = torchferry.convert(
        small_network(), torch.randn(2, 3, 20, 24), path, dynamic=dynamic, save_cases=folder / "cases"
    )
    assert result.verified
    assert result.files == [str(path), str(folder / "net.bin")]
    return path


def test_one_file_is_right_at_other_sizes(converted):
    assert_loaded_matches(converted, small_network(), [(1, 3, 9, 31), (3, 3, 40, 6)])


def test_a_program_runs_the_file_with_no_code_of_ours(converted):
    """The image is smaller than the dilation, on which ncnn without packing crashes for a square kernel."""
    x = torch.randn(1, 3, 8, 8)
    np.save(converted.parent / "x.npy", x[0].numpy())
    subprocess.run([sys.executable, "-c", RUN_IN_NCNN, converted.parent], check=True)
    np.testing.assert_allclose(np.load(converted.parent / "y.npy"), small_network()(x)[0].detach(), atol=1e-5)


def test_padding_norms_and_activations_are_fused(converted):
    assert layer_types(converted) == ["Input", "Convolution", "Convolution", "Swish", "Pooling", "InnerProduct"]


def test_the_commands_take_the_file(converted):
    status, contents = command_json("inspect", converted)
    assert (status, contents["target"]) == (0, "ncnn")
    assert contents["inputs"][0]["shape"] == ["batch", 3, "height", "width"]
    assert contents["parameters"] == 16 * (3 * 9 + 1) + 16 * (16 * 12 + 1) + 5 * (16 + 1)
    assert command_json("check", converted)[0] == 0
    assert command_json("verify", converted, "--cases", converted.parent / "cases")[0] == 0


@pytest.mark.parametrize(("kept_bytes", "message"), [(None, "lacks its weights file"), (100, "is truncated")])
def test_missing_weights_are_named(converted, tmp_path, kept_bytes, message):
    (tmp_path / "net.param").write_bytes(converted.read_bytes())
    if kept_bytes:
        (tmp_path / "net.bin").write_bytes(converted.with_suffix(".bin").read_bytes()[:kept_bytes])
    with pytest.raises(torchferry.ConversionError, match=message):
        torchferry.load(tmp_path / "net.param")


def test_a_file_from_another_tool_loads(tmp_path):
    (tmp_path / "net.param").write_text("7767517\n2 2\nInput in0 0 1 in0\nReLU relu 1 1 in0 out0\n")
    (tmp_path / "net.bin").write_bytes(b"")
    x = np.float32([[-1, 2], [3, -4]])
    with torchferry.load(tmp_path / "net.param") as loaded:
        np.testing.assert_array_equal(loaded(x)["out0"], np.maximum(x, 0))


def test_fp16_halves_the_weights(converted, tmp_path):
    x = torch.randn(1, 3, 20, 24)
    torchferry.convert(small_network(), x, tmp_path / "net.param", precision="fp16")
    assert (tmp_path / "net.bin").stat().st_size < 0.6 * converted.with_suffix(".bin").stat().st_size
    with torchferry.load(tmp_path / "net.param") as loaded:
        [y] = loaded(x).values()
    np.testing.assert_allclose(y, small_network()(x).detach(), atol=2e-3)


def test_the_first_wrong_layer_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(elementwise._PLAIN_LAYERS, "Tanh", "Erf")
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Tanh(), nn.Conv2d(4, 2, 1))
    with pytest.raises(torchferry.ConversionError, match="first diverge in '1'"):
        torchferry.convert(model, torch.randn(2, 3, 4, 5), tmp_path / "net.param")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dynamic", [None, IMAGE])
def test_a_mismatch_gets_layers_that_round_less(tmp_path, monkeypatch, dynamic):
    """How much a layer rounds depends on the processor, so the first two verdicts are planted."""
    mismatch = MismatchError("It is slightly off.")
    mismatch.output = "output"
    planted = [mismatch, mismatch]
    verify = stages.verify_and_diagnose

    def fail_twice(*arguments):
        if planted:
            raise planted.pop()
        verify(*arguments)

    monkeypatch.setattr(stages, "verify_and_diagnose", fail_twice)
    model = Apply(lambda x, conv: conv(x).mean((2, 3)), conv=nn.Conv2d(16, 16, 3, padding=1))
    result = torchferry.convert(model, torch.randn(1, 16, 20, 20), tmp_path / "net.param", dynamic=dynamic)
    assert result.verified
    assert len(result.repairs) == 2
    _input, convolution, _rows, _pooling = reader.read_layers(tmp_path / "net.param")
    assert convolution.number("featmask") == 64


def test_an_existing_file_converts_with_its_size_arithmetic(tmp_path):
    source = onnx_file(
        tmp_path,
        """main (float[batch, 4, height, width] x) => (float[batch, 2, size] y)
        <int64[1] zero = {0}, int64[1] two = {2}, int64[1] three = {3}, float[4] scales = {1, 1, 2, 2}> {
            up = Resize<mode = "linear">(x, , scales)
            shape = Shape(up)
            count = Gather(shape, zero)
            rows = Gather(shape, two)
            columns = Gather(shape, three)
            area = Mul(rows, columns)
            length = Mul(area, two)
            target = Concat<axis = 0>(count, two, length)
            flat = Reshape(up, target)
            y = Softmax(flat)
        }""",
    )
    assert torchferry.convert(source, None, tmp_path / "net.param").verified
    model = Apply(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear").view(len(x), 2, -1).softmax(2))
    assert_loaded_matches(tmp_path / "net.param", model, [(2, 4, 3, 5), (1, 4, 1, 7)])


def test_check_finds_what_only_the_translation_refuses(tmp_path):
    source = onnx_file(tmp_path, "main (float[n, 4] x) => (float[n, 4] y) { y = Softmax<axis = 0>(x) }")
    status, review = command_json("check", source, "--for", "ncnn")
    [finding] = review["findings"]
    assert (status, finding["op_type"], finding["repairable"]) == (1, "Softmax", False)
    assert "mixes the elements of the batch" in finding["reason"]


def test_names_with_spaces_become_words(tmp_path):
    x = torch.randn(1, 3)
    result = torchferry.convert(nn.Tanh(), x, tmp_path / "net.param", input_names=["my x"], output_names=["my y"])
    assert result.verified
    with torchferry.load(tmp_path / "net.param") as loaded:
        np.testing.assert_allclose(loaded(my_x=x)["my_y"], x.tanh(), atol=1e-6)


def test_the_weights_do_not_replace_the_graph(tmp_path):
    with pytest.raises(torchferry.ConversionError, match="is the name of the weights"):
        torchferry.convert(nn.Tanh(), torch.randn(1, 3), tmp_path / "net.bin", "ncnn")
    assert not list(tmp_path.iterdir())


#: The last two mix only for values that no probe has, or by too little to see.
MIXING = {
    "mean": lambda x: x - x.mean(0),
    "first": lambda x: x + x[:1],
    "pairs": lambda x: x @ x.T,
    "position": lambda x: x + torch.arange(len(x))[:, None],
    "transposed": lambda x: x.T.reshape(x.shape),
    "rare": lambda x: torch.where(x > 1e6, x.flip(0), x),
    "faint": lambda x: x + 1e-9 * x.roll(1, 0),
}


@pytest.mark.parametrize("dynamic", [None, pytest.param({"x": {0: "batch"}}, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", MIXING)
def test_a_model_that_mixes_its_batch_is_refused_at_its_line(tmp_path, name, dynamic):
    with pytest.raises(torchferry.ConversionError, match="one element at a time") as caught:
        torchferry.convert(Apply(MIXING[name]), torch.randn(2, 6), tmp_path / "net.param", dynamic=dynamic)
    assert f"test_ncnn.py:{MIXING[name].__code__.co_firstlineno}" in caught.value.where
    assert not list(tmp_path.iterdir())


def test_a_batch_of_one_is_the_way_out_and_stays_fixed(tmp_path):
    assert torchferry.convert(Apply(MIXING["first"]), torch.randn(1, 6), tmp_path / "net.param").verified
    with torchferry.load(tmp_path / "net.param") as loaded, pytest.raises(torchferry.ConversionError):
        loaded(torch.randn(2, 6))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.argmax(1), "ArgMax has no equivalent"),
        (lambda x: (x * 3).long(), "it is int64"),
        (lambda x: x.view(2, 2, 1, 3, 1, 1).sin(), "more than 4 axes"),
        (lambda x: x.T.sin(), "axis 0 must be the batch"),
    ],
)
def test_what_no_blob_holds_is_refused_at_its_line(tmp_path, function, reason):
    with pytest.raises(torchferry.ConversionError, match=reason) as caught:
        torchferry.convert(Apply(function), torch.randn(2, 6), tmp_path / "net.param")
    assert f"test_ncnn.py:{function.__code__.co_firstlineno}" in caught.value.where


# Valid inputs that no probe has


def assert_matches_on(path, model, x):
    with torchferry.load(path) as loaded:
        for got, expected in zip(loaded(x).values(), model(x), strict=True):
            np.testing.assert_allclose(got, expected.detach(), rtol=0, atol=1e-5)


def test_a_negative_index_counts_from_the_end_of_a_table(tmp_path):
    rows = torch.randn(10, 4)
    model = Apply(lambda x, table: [rows[x], table(x.abs())], table=nn.Embedding(10, 3))
    torchferry.convert(model, torch.randint(10, (2, 3)), tmp_path / "net.param")
    assert_matches_on(tmp_path / "net.param", model, torch.tensor([[-1, -9, 0], [9, -4, 2]]))


def test_an_embedding_is_still_one_layer(tmp_path):
    torchferry.convert(nn.Embedding(10, 3), torch.randint(10, (2, 3)), tmp_path / "net.param")
    assert layer_types(tmp_path / "net.param") == ["Input", "Embed"]


def test_integers_divide_exactly_as_far_as_float32_holds_them(tmp_path):
    def divide(x):
        results = [[x % d, x.fmod(d), x // d, x.div(d, rounding_mode="trunc")] for d in (1, 3, 10, -7, 1921)]
        return [torch.cat(each, 1).float() for each in results]

    torchferry.convert(Apply(divide), torch.randint(-99, 99, (1, 4000)), tmp_path / "net.param")
    x = torch.randint(-16_700_000, 16_700_000, (1, 4000), generator=torch.Generator().manual_seed(0))
    assert_matches_on(tmp_path / "net.param", Apply(divide), x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x > x.flip(1)).float(),
        lambda x: (x == 0) * (torch.arange(x.shape[1]) * torch.arange(x.shape[1]) % 7).float(),
    ],
)
def test_integers_that_may_be_too_large_get_a_warning(tmp_path, function):
    example = torch.randint(3, (2, 6))
    result = torchferry.convert(Apply(function), example, tmp_path / "net.param", dynamic={"x": {1: "length"}})
    assert any("16,777,216" in warning for warning in result.warnings)


def test_a_size_beyond_exact_coordinates_is_outside_valid_for(tmp_path):
    model = Apply(lambda x: x.gather(1, (x[:, :1] > 0).long() * 7))
    torchferry.convert(model, torch.randn(2, 8, 5, 6), tmp_path / "net.param", dynamic=IMAGE)
    assert_loaded_matches(tmp_path / "net.param", model, [(1, 8, 256, 512)])
    with torchferry.load(tmp_path / "net.param") as loaded, pytest.raises(torchferry.ConversionError, match="at most"):
        loaded(torch.zeros(1, 8, 257, 512))


def test_a_where_of_dynamic_sizes_keeps_a_rare_nan_out(tmp_path):
    model = Apply(lambda x: [torch.where(x > -6, (x + 6).sqrt(), x), torch.where(x == 7, 0, (x - 7) / (x - 7))])
    torchferry.convert(model, torch.randn(2, 3, 5, 6), tmp_path / "net.param", dynamic=IMAGE)
    x = torch.tensor([-9.0, 7.0]).repeat(32)[:63].view(1, 3, 3, 7)
    assert_matches_on(tmp_path / "net.param", model, x)


def test_a_computed_dilated_kernel_runs_on_a_small_image_without_packing(tmp_path):
    kernel = torch.randn(2, 3, 3, 3)
    model = Apply(lambda x: F.conv2d(x, kernel * x.amax(), padding=4, dilation=4))
    torchferry.convert(model, torch.randn(1, 3, 9, 10), tmp_path / "net.param", dynamic={"x": {2: "h", 3: "w"}})
    x = torch.randn(1, 3, 2, 3)
    np.save(tmp_path / "x.npy", x[0].numpy())
    subprocess.run([sys.executable, "-c", RUN_IN_NCNN, tmp_path], check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), model(x)[0], atol=1e-4)


def test_a_resize_to_computed_sizes_does_not_mix_the_batch(tmp_path):
    source = onnx_file(
        tmp_path,
        """main (float[batch, 3, height, width] x) => (float[count, 3, rows, columns] y)
        <int64[4] factors = {1, 1, 2, 2}> {
            shape = Shape(x)
            sizes = Mul(shape, factors)
            y = Resize(x, , , sizes)
        }""",
    )
    torchferry.convert(source, None, tmp_path / "net.param")
    assert_loaded_matches(tmp_path / "net.param", nn.Upsample(scale_factor=2), [(3, 3, 4, 5), (1, 3, 1, 7)])


def test_a_guard_on_a_size_does_not_mix_the_batch(tmp_path):
    model = Apply(lambda x: F.max_pool2d(x, (x.size(2) // 2, x.size(3))).flatten(1))
    torchferry.convert(model, torch.randn(2, 3, 8, 6), tmp_path / "net.param", dynamic=IMAGE)
    assert_loaded_matches(tmp_path / "net.param", model, [(3, 3, 11, 7), (1, 3, 12, 9)])
