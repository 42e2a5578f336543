"""int8-dynamic and int4 need no data, store every weight once in few bits, and stay within their tolerance."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from torch import nn

import torchferry
from torchferry.core.errors import UsageError
from torchferry.quantize import rounding
from torchferry.quantize.error import quantization_error
from torchferry.quantize.token_error import token_error

TOKENS = {"ids": {0: "batch", 1: "length"}}
#: The most that a file may have of the float file's size.
SIZES = {"int8-dynamic": 0.31, "int4": 0.22}


class TiedModel(nn.Module):
    """Its width is an odd number of blocks, the last of them short. One layer is called twice, and one in a branch."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(600, 152)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.shared = nn.Linear(152, 152)
        self.long_only = nn.Linear(152, 152)
        self.head = nn.Linear(152, 600, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        x = self.shared(self.shared(self.embedding(ids)).tanh())
        if ids.shape[1] > 8:
            x = x + self.long_only(x)
        return self.head(x)


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(24, 96, 3, padding=1)
        self.depthwise = nn.Conv2d(96, 96, 3, padding=1, groups=96)
        self.lstm = nn.LSTM(96, 128, batch_first=True)
        self.head = nn.Linear(128, 40)

    def forward(self, x):
        frames = self.depthwise(self.conv(x).relu()).mean(3).transpose(1, 2)
        return self.head(self.lstm(frames)[0][:, -1])


def error_against(model, path, x):
    with torchferry.load(path) as loaded:
        [got] = loaded(x).values()
    expected = model(x).detach().numpy()
    return np.sqrt(np.mean((got - expected) ** 2)) / expected.std()


def float_bytes(model):
    return 4 * sum(weight.numel() for weight in model.parameters())


def operators_in(path):
    return {(node.domain, node.op_type) for node in ir.load(path).graph.all_nodes()}


@pytest.mark.parametrize(
    ("precision", "name", "profile", "operators"),
    [
        ("int8-dynamic", "m.onnx", None, {"DynamicQuantizeLinear", "MatMulInteger"}),
        ("int8-dynamic", "m.onnx", "opset:11", {"DynamicQuantizeLinear", "MatMulInteger"}),
        ("int4", "m.onnx", None, {"DequantizeLinear"}),
        ("int4", "m.onnx", "onnxruntime", {"MatMulNBits", "GatherBlockQuantized"}),
        ("int8-dynamic", "m.tflite", None, set()),
    ],
)
def test_a_tied_embedding_is_stored_once_and_branches_are_quantized(tmp_path, precision, name, profile, operators):
    model = TiedModel()
    path = tmp_path / name
    example = torch.randint(600, (2, 6))
    result = torchferry.convert(model, example, path, dynamic=TOKENS, precision=precision, for_=profile)
    assert result.precision["kind"] == precision
    assert result.precision["error"] <= result.precision["max_error"]
    assert path.stat().st_size < SIZES[precision] * float_bytes(model)
    for length in (3, 40):
        assert 0 < error_against(model, path, torch.randint(600, (3, length))) < result.precision["max_error"]
    if operators:
        onnx.checker.check_model(path, full_check=True)
        assert operators <= {op_type for _, op_type in operators_in(path)}
        assert profile == "onnxruntime" or {domain for domain, _ in operators_in(path)} == {""}


@pytest.mark.parametrize(
    ("precision", "name"), [("int8-dynamic", "m.onnx"), ("int4", "m.onnx"), ("int8-dynamic", "m.tflite")]
)
def test_convolutions_and_recurrent_layers_are_quantized(tmp_path, precision, name):
    model = Listener()
    path = tmp_path / name
    result = torchferry.convert(model, torch.randn(2, 24, 5, 4), path, precision=precision)
    assert path.stat().st_size < SIZES[precision] * float_bytes(model)
    assert 0 < error_against(model, path, torch.randn(2, 24, 5, 4)) < result.precision["max_error"]


@pytest.mark.parametrize("precision", SIZES)
def test_an_onnx_file_is_quantized(tmp_path, precision):
    model = TiedModel()
    torchferry.convert(model, torch.randint(600, (2, 6)), tmp_path / "float.onnx", dynamic=TOKENS)
    path = tmp_path / "small.onnx"
    result = torchferry.convert(tmp_path / "float.onnx", None, path, precision=precision)
    assert path.stat().st_size < SIZES[precision] * float_bytes(model)
    assert error_against(model, path, torch.randint(600, (3, 20))) < result.precision["max_error"]


class Sensitive(nn.Module):
    """One input is a thousand times the others, and `first` has tiny weights for it, which rounding loses."""

    def __init__(self, outlier):
        super().__init__()
        self.register_buffer("gain", torch.tensor([outlier] + [1.0] * 63))
        self.first = nn.Linear(64, 64, bias=False)
        self.first.weight.data /= self.gain
        self.second = nn.Linear(64, 256, bias=False)

    def forward(self, x):
        return self.second(self.first(x * self.gain).tanh())


@pytest.mark.parametrize("profile", [None, "onnxruntime"])
@pytest.mark.parametrize(
    ("outlier", "precision", "max_error", "kept"),
    [(30, "int4", 0.11, "1 of 2 weights in 8 bits"), (1000, "int8-dynamic", 0.05, "1 of 2 layers in float32")],
)
def test_the_weight_that_hurts_keeps_more_bits(tmp_path, outlier, precision, max_error, kept, profile):
    model = Sensitive(outlier)
    path = tmp_path / "m.onnx"
    result = torchferry.convert(
        model, torch.randn(64, 64), path, precision=precision, max_error=max_error, for_=profile
    )
    assert any(kept in note and "first" in note for note in result.notes)
    assert error_against(model, path, torch.randn(64, 64)) < max_error


def test_nothing_is_written_if_no_weight_is_within_the_tolerance(tmp_path):
    with pytest.raises(torchferry.ConversionError, match="no weight can be in 8 bits"):
        torchferry.convert(nn.Linear(64, 64), torch.randn(4, 64), tmp_path / "m.onnx", precision="int4", max_error=1e-6)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("precision", "kernel"), [("int4", "MatMulNBits"), ("int8-dynamic", "DynamicQuantizeMatMul")])
def test_onnx_runtime_fuses_each_product_into_its_quantized_kernel(tmp_path, precision, kernel):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
    torchferry.convert(model, torch.randn(4, 64), tmp_path / "m.onnx", precision=precision)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(tmp_path / "m.onnx", options)
    assert [node.op_type for node in ir.load(tmp_path / "fused.onnx").graph].count(kernel) == 2


def test_integer_products_cannot_saturate_without_vnni(tmp_path):
    torchferry.convert(nn.Linear(64, 64), torch.randn(4, 64), tmp_path / "m.onnx", precision="int8-dynamic")
    [product] = [node for node in ir.load(tmp_path / "m.onnx").graph if node.op_type == "MatMulInteger"]
    levels = product.inputs[1].const_value.numpy().astype(int)
    ordered = np.sort(levels, axis=0)
    assert 255 * max(ordered[-2:].sum(0).max(), -ordered[:2].sum(0).min()) <= np.iinfo(np.int16).max


def test_a_table_of_indices_stays_exact(tmp_path):
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.randint(1000, (64, 32)).float())
            self.linear = nn.Linear(32, 32)

        def forward(self, ids):
            return self.table[ids], self.linear(self.table[ids])

    model = Lookup()
    torchferry.convert(model, torch.arange(8), tmp_path / "m.onnx", precision="int8-dynamic")
    with torchferry.load(tmp_path / "m.onnx") as loaded:
        rows, _ = loaded(torch.arange(50, 58)).values()
    assert np.array_equal(rows, model.table[50:58])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int4", "opset": 17}, "opset 21 or higher"),
        ({"precision": "int4", "for_": "opset:18"}, "opset 21 or higher"),
        ({"precision": "int8-dynamic", "opset": 9}, "opset 11 or higher"),
        ({"precision": "int4", "to": "tflite"}, "is not for"),
        *(({"precision": "int8-dynamic", "for_": name}, "is not for") for name in ("opencv", "tensorrt:10", "ncnn")),
    ],
)
def test_a_target_without_the_form_refuses_before_the_model_runs(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        torchferry.convert(nn.Module(), torch.randn(4, 64), tmp_path / "m", **options)


def test_the_search_for_scales_beats_plain_rounding():
    matrix = np.random.default_rng(0).normal(size=(50, 96)).astype(np.float32)
    matrix[0] = 0
    levels, scales, zero_points = rounding.round_blocks(matrix)
    blocks = matrix.reshape(50, 3, 32)
    restored = (levels.reshape(blocks.shape) - zero_points[..., None].astype(np.float32)) * scales[..., None]
    assert levels.max() == 15
    assert not restored[0].any()
    step = np.ptp(blocks[1:], axis=2, keepdims=True) / 15
    plain = np.rint(blocks[1:] / step) * step
    assert np.mean((restored[1:] - blocks[1:]) ** 2) < 0.92 * np.mean((plain - blocks[1:]) ** 2)


def test_the_error_of_logits_is_the_root_of_their_divergence():
    logits = 4 * torch.randn(50, 200)
    noisy = logits + 0.2 * torch.randn(50, 200)
    divergence = torch.kl_div(noisy.log_softmax(1), logits.softmax(1)).sum(1).mean()
    assert token_error([noisy.numpy() + 30], [logits.numpy()]) == pytest.approx(divergence.sqrt().item(), rel=1e-3)
    flat, flat_noisy = logits.numpy() / 100, noisy.numpy() / 100
    plain = quantization_error([{"y": flat_noisy}], [{"y": flat}])
    assert token_error([flat_noisy], [flat]) == pytest.approx(plain, rel=0.05)


def test_layers_that_omit_their_first_result_keep_their_own_weights(tmp_path):
    class LastStates(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.GRU(32, 32)
            self.second = nn.GRU(32, 32)

        def forward(self, x):
            return self.first(x)[1] - self.second(x)[1]

    model = LastStates()
    path = tmp_path / "m.onnx"
    torchferry.convert(model, torch.randn(5, 3, 32), path, precision="int8-dynamic")
    assert path.stat().st_size < 0.5 * float_bytes(model)
    assert error_against(model, path, torch.randn(5, 3, 32)) < 0.05


def test_a_row_of_one_block_is_looked_up_by_a_scalar(tmp_path):
    model = nn.Embedding(200, 32)
    path = tmp_path / "m.onnx"
    torchferry.convert(model, torch.tensor(7), path, precision="int4")
    assert path.stat().st_size < 0.28 * float_bytes(model)
    assert error_against(model, path, torch.tensor(150)) < 0.2


class Masked(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.tensor([0.0] * 60 + [-1e4, -1e4, -1e9, -1e9])


def test_a_mask_in_an_output_does_not_hide_its_error(tmp_path):
    model = Masked(64, 64)
    path = tmp_path / "m.onnx"
    result = torchferry.convert(model, torch.randn(32, 64), path, precision="int4", max_error=0.02)
    x = torch.randn(32, 64)
    with torchferry.load(path) as loaded:
        [got] = loaded(x).values()
    expected = model(x).detach().numpy()[:, :60]
    error = np.sqrt(np.mean((got[:, :60] - expected) ** 2)) / expected.std()
    assert error < 0.02
    assert result.precision["error"] == pytest.approx(error, rel=0.3)


def test_an_output_that_is_always_empty_is_said_to_be_unmeasured(tmp_path):
    class Detector(nn.Linear):
        def forward(self, x):
            return super().forward(x)[x[:, 0] > 20]

    model = Detector(64, 64)
    x = torch.randn(8, 64)
    converted = torchferry.convert(model, x, tmp_path / "m.onnx", precision="int4")
    verified = torchferry.verify(tmp_path / "m.onnx", model, x)
    for result in (converted, verified):
        assert any("The error says nothing of 'output'" in warning for warning in result.warnings)
