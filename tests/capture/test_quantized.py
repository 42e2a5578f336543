"""Models that were quantized in PyTorch. Each file is held against PyTorch's own integer kernels."""

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from helpers import IMAGE, ROWS, Apply, assert_loaded_matches, convert_right, op_types, run_file
from torch import nn
from torch.ao import quantization
from torch.ao.quantization.fx import _decomposed  # noqa: F401  Importing it registers `quantized_decomposed`.
from torch.nn import functional

import torchferry
from torchferry.capture.ops import quantized_dynamic, quantized_layers

pytestmark = pytest.mark.filterwarnings("ignore")

IMAGES = [(2, 3, 8, 10), (1, 3, 12, 8)]
SEQUENCES = [(2, 5, 8), (3, 7, 8)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def between_stubs(function, **layers):
    def forward(x, enter, leave, **others):
        return leave(function(enter(x), **others))

    return Apply(forward, enter=quantization.QuantStub(), leave=quantization.DeQuantStub(), **layers)


def statically_quantized(function, **layers):
    model = between_stubs(function, **layers).eval()
    model.qconfig = quantization.QConfig(
        quantization.MinMaxObserver.with_args(reduce_range=True), quantization.default_per_channel_weight_observer
    )
    model = quantization.prepare(model)
    model(torch.randn(8, 3, 8, 8))
    return quantization.convert(model)


def residual_block():
    def forward(x, first, second, skip):
        x = first(x).relu_()
        return functional.max_pool2d(skip.add_relu(x, second(x)), 2)

    second = nn.Conv2d(4, 4, 3, padding=1, groups=4)
    return statically_quantized(forward, first=nn.Conv2d(3, 4, 3), second=second, skip=nn.quantized.FloatFunctional())


def assert_nearly_all_equal(got, expected, step):
    assert np.abs(got - expected.numpy()).max() < 1.5 * step
    assert (np.abs(got - expected.numpy()) > step / 2).mean() < 0.05


@pytest.mark.parametrize("name", ["m.onnx", "m.tflite"])
def test_static_model_keeps_its_scales(tmp_path, name):
    model = residual_block()
    result = torchferry.convert(model, torch.randn(IMAGES[0]), tmp_path / name, dynamic=IMAGE)
    assert any("quantization step" in note for note in result.notes)
    x = torch.randn(IMAGES[1])
    with torchferry.load(tmp_path / name) as loaded:
        assert_nearly_all_equal(loaded(x)["output"], model(x), model.layers.skip.scale)

    if name == "m.onnx":
        assert op_types(tmp_path / name)[:2] == ["QuantizeLinear", "DequantizeLinear"]
        return
    tensors = Interpreter(str(tmp_path / name)).get_tensor_details()
    weight_scales = [each["quantization_parameters"]["scales"] for each in tensors if each["dtype"] == np.int8]
    for layer in (model.layers.first, model.layers.second):
        assert any(np.array_equal(scales, layer.weight().q_per_channel_scales()) for scales in weight_scales)


def write_through_view(x):
    x[:, 1:].relu_()
    return torch.cat(x.chunk(2, 3)[::-1], 3).permute(0, 2, 3, 1).flatten(1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.avg_pool2d(x, 2),
        lambda x: functional.avg_pool2d(x.contiguous(memory_format=torch.channels_last), 2),
        lambda x: functional.interpolate(x, scale_factor=2, mode="bilinear"),
        lambda x: torch.ops.quantized.add_scalar(torch.ops.quantized.mul_scalar(x.sigmoid(), -0.7), 1.3),
        write_through_view,
    ],
)
def test_operators_on_quantized_tensors_are_exact(tmp_path, function):
    def forward(x):
        return function(torch.quantize_per_tensor(x, 0.05, 63, torch.quint8)).dequantize()

    convert_right(tmp_path, forward, IMAGES, IMAGE)


def test_each_branch_keeps_its_own_scale(tmp_path):
    def enter(x):
        return torch.quantize_per_tensor(x, 0.05 if x.shape[2] > 10 else 0.3, 64, torch.quint8)

    model = Apply(lambda x, enter: functional.avg_pool2d(enter(x), 2).dequantize(), enter=Apply(enter))
    convert_right(tmp_path, model, IMAGES, IMAGE)


def trained_with_fake_quantization():
    model = between_stubs(lambda x, head: head(x), head=nn.Linear(8, 4))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    model = quantization.prepare_qat(model)
    model(torch.randn(8, 5, 8))
    return model.eval()


def test_fake_quantization_with_frozen_observers(tmp_path):
    model = trained_with_fake_quantization()
    with pytest.raises(torchferry.ConversionError, match="disable_observer"):
        torchferry.convert(model, torch.randn(SEQUENCES[0]), tmp_path / "m.onnx")
    model.apply(quantization.disable_observer)
    torchferry.convert(model, torch.randn(SEQUENCES[0]), tmp_path / "m.onnx", dynamic=ROWS)
    x = 3 * torch.randn(SEQUENCES[1])
    step = model.layers.head.activation_post_process.scale.item()
    assert_nearly_all_equal(run_file(tmp_path / "m.onnx", x)[0], model(x).detach(), step)


def test_batch_norm_of_training_is_folded(tmp_path):
    block = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    block[1].weight.data = torch.tensor([0.5, -2.0, 1.0, 3.0])
    model = between_stubs(lambda x, block: block(x), block=quantization.fuse_modules_qat(block, ["0", "1"]))
    model.qconfig = quantization.get_default_qat_qconfig("qnnpack")
    model = quantization.prepare_qat(model)
    model(torch.randn(8, 3, 8, 8))
    model.apply(quantization.disable_observer).eval()
    x = torch.randn(IMAGES[0])
    torchferry.convert(model, x, tmp_path / "m.onnx")
    assert set(op_types(tmp_path / "m.onnx")) == {"QuantizeLinear", "DequantizeLinear", "Conv"}
    step = model.layers.block[0].activation_post_process.scale.item()
    assert_nearly_all_equal(run_file(tmp_path / "m.onnx", x)[0], model(x).detach(), step)


def test_tflite_keeps_equal_levels_with_other_scales_apart(tmp_path):
    layers = nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.Conv2d(3, 3, 1, bias=False))
    layers[1].weight.data = 4 * layers[0].weight.data
    model = statically_quantized(lambda x, layers: layers(x), layers=layers)
    x = torch.randn(IMAGES[0])
    torchferry.convert(model, x, tmp_path / "m.tflite")
    with torchferry.load(tmp_path / "m.tflite") as loaded:
        assert_nearly_all_equal(loaded(x)["output"], model(x), model.layers.layers[1].scale)


@pytest.mark.parametrize("opset", [9, 18])
def test_other_grids(tmp_path, opset):
    scales = torch.linspace(0.01, 0.1, 8)
    decomposed = torch.ops.quantized_decomposed

    def forward(x):
        levels = decomposed.quantize_per_tensor(x, 0.02, -3, -100, 100, torch.int8)
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.25, 0, -8, 7),
            torch.fake_quantize_per_tensor_affine(x, 2**-10, 3, -32768, 32767),
            torch.fake_quantize_per_channel_affine(x, scales, torch.arange(8).int(), 2, 0, 100),
            decomposed.dequantize_per_tensor(levels, 0.02, -3, -100, 100, torch.int8),
        )

    convert_right(tmp_path, forward, SEQUENCES, ROWS, opset=opset)


DYNAMIC_LAYERS = {
    "linear": lambda: Apply(lambda x, layer: layer(x), layer=nn.Linear(8, 4)),
    "lstm": lambda: Apply(lambda x, layer: layer(x), layer=nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True)),
    "gru": lambda: Apply(lambda x, layer: layer(x), layer=nn.GRU(8, 4)),
    "cell": lambda: Apply(lambda x, layer: layer(x[:, 1], layer(x[:, 0])), layer=nn.LSTMCell(8, 4)),
}


@pytest.mark.parametrize("name", DYNAMIC_LAYERS)
def test_dynamic_quantization_is_exact(tmp_path, name):
    convert_right(tmp_path, quantization.quantize_dynamic(DYNAMIC_LAYERS[name]()), SEQUENCES, ROWS)


def test_tflite_stores_dynamic_weights_in_int8(tmp_path):
    model = quantization.quantize_dynamic(Apply(lambda x, layer: layer(x), layer=nn.Linear(128, 128)))
    torchferry.convert(model, torch.randn(2, 128), tmp_path / "m.tflite")
    assert_loaded_matches(tmp_path / "m.tflite", model, [(2, 128)])
    assert (tmp_path / "m.tflite").stat().st_size < 2 * 128 * 128


def test_quantized_checkpoint_loads_without_trust(tmp_path):
    saved = quantization.quantize_dynamic(DYNAMIC_LAYERS["linear"]())
    weights = tmp_path / "weights.pth"
    torch.save(saved.state_dict(), weights)
    model = DYNAMIC_LAYERS["linear"]()
    x = torch.randn(SEQUENCES[0])
    with pytest.raises(torchferry.ConversionError, match="quantizes it in the same way"):
        torchferry.convert(model, x, tmp_path / "m.onnx", weights=weights)
    torchferry.convert(quantization.quantize_dynamic(model), x, tmp_path / "m.onnx", weights=weights)
    np.testing.assert_allclose(run_file(tmp_path / "m.onnx", x)[0], saved(x), atol=1e-6)


def test_embedding(tmp_path):
    model = Apply(lambda x, table: table(x[..., 0].abs().long().clamp(max=4)), table=nn.Embedding(5, 8))
    spec = {nn.Embedding: quantization.float_qparams_weight_only_qconfig}
    convert_right(tmp_path, quantization.quantize_dynamic(model, spec), SEQUENCES, ROWS)


def test_long_integer_product_is_exact_without_an_integer_kernel(tmp_path):
    weight = torch.randint(100, 128, (2400, 8), dtype=torch.int8)
    model = Apply(lambda x: torch._int_mm((x > -2).to(torch.int8) * 127, weight) % 16)
    torchferry.convert(model, torch.randn(2, 2400), tmp_path / "m.tflite")
    assert_loaded_matches(tmp_path / "m.tflite", model, [(2, 2400)])


class Int8Weight(torch.Tensor):
    """Looks like float32, and knows only the operators that `linear` is made of."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, levels):
        self = torch.Tensor._make_wrapper_subclass(cls, levels.shape, levels.stride(), dtype=torch.float32)
        self.levels = levels
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator in (torch.ops.aten.detach.default, torch.ops.aten.t.default):
            return cls(operator(args[0].levels))
        assert operator is torch.ops.aten.mm.default
        x, weight = args
        return x @ weight.levels.float() * (0.01 if x.shape[0] > 4 else 0.02)


def test_wrapper_subclass_is_traced_with_its_branches(tmp_path):
    layer = nn.Linear(32, 128, bias=False)
    layer.weight = nn.Parameter(Int8Weight(torch.randint(-127, 128, (128, 32), dtype=torch.int8)), False)
    model = Apply(lambda x, layer: layer(x), layer=layer)
    result = convert_right(tmp_path, model, [(2, 32), (9, 32)], {"x": {0: "batch"}})
    assert (tmp_path / "model.onnx").stat().st_size < 2 * layer.weight.numel()
    assert not any("quantization step" in note for note in result.notes)


def test_an_error_of_one_step_everywhere_is_refused(tmp_path, monkeypatch):
    model = residual_block()
    step = model.layers.skip.scale
    monkeypatch.setitem(quantized_layers.FLOAT_FORMS, "quantized::add_relu", lambda a, b, *_: (a + b + step).relu())
    with pytest.raises(torchferry.ConversionError, match="does not match"):
        torchferry.convert(model, torch.randn(IMAGES[0]), tmp_path / "m.onnx")


def deep_model():
    """No layer damps an error, so flipped roundings add up to several steps."""
    layers = nn.Sequential(nn.Conv2d(3, 8, 1), *(nn.Conv2d(8, 8, 1) for _ in range(11)))
    for layer in layers:
        nn.init.orthogonal_(layer.weight)

    def forward(x, layers):
        for layer in layers:
            x = layer(x)
        return x

    return statically_quantized(forward, layers=layers)


@pytest.mark.parametrize("name", ["m.onnx", "m.tflite"])
def test_deep_model_is_compared_one_rounding_at_a_time(tmp_path, monkeypatch, name):
    model = deep_model()
    x = torch.randn(IMAGES[0])
    result = torchferry.convert(model, x, tmp_path / name)
    assert any("one rounding at a time" in note for note in result.notes)

    right = quantized_layers.FLOAT_FORMS["quantized::conv2d"]

    def off_by_less_than_the_noise(x, packed, scale, zero_point):
        y = right(x, packed)
        if scale != model.layers.layers[5].scale:
            return y
        return y + 2 * scale * (torch.arange(y[0].numel()) % 97 == 0).view(y.shape[1:])

    monkeypatch.setitem(quantized_layers.FLOAT_FORMS, "quantized::conv2d", off_by_less_than_the_noise)
    with pytest.raises(torchferry.ConversionError, match="further off is the result of quantized::conv2d") as refusal:
        torchferry.convert(model, x, tmp_path / name)
    assert "x = layer(x)" in str(refusal.value)


def test_eight_bits_in_place_of_seven_are_refused(tmp_path, monkeypatch):
    right = quantized_dynamic.dynamic_grid
    monkeypatch.setattr(quantized_dynamic, "dynamic_grid", lambda op, x, *_: right(op, x, 0, 255, False))
    model = quantization.quantize_dynamic(DYNAMIC_LAYERS["linear"]())
    with pytest.raises(torchferry.ConversionError, match="does not match"):
        torchferry.convert(model, torch.randn(4, 16, 8), tmp_path / "m.onnx")


def test_a_scale_from_the_inputs_is_not_taken_for_a_constant(tmp_path):
    def forward(x):
        return functional.avg_pool2d(torch.quantize_per_tensor_dynamic(x, torch.quint8, False), 2).dequantize()

    with pytest.raises(torchferry.ConversionError, match="scale depends on the inputs"):
        torchferry.convert(Apply(forward), torch.randn(IMAGES[0]), tmp_path / "m.onnx")


def test_a_float_layer_between_roundings_keeps_its_weights(tmp_path):
    def forward(x, conv):
        x = torch.fake_quantize_per_tensor_affine(x, 0.05, 128, 0, 255)
        return torch.fake_quantize_per_tensor_affine(conv(x), 0.01, 128, 0, 255)

    convert_right(tmp_path, Apply(forward, conv=nn.Conv2d(3, 4, 3)), IMAGES, IMAGE)


@pytest.mark.parametrize("name", ["mul_scalar", "add_scalar"])
@pytest.mark.parametrize("number", [lambda x: x.shape[0], lambda x: x.max().clamp(min=50)])
def test_a_number_from_the_inputs_that_sets_a_scale_is_refused(tmp_path, name, number):
    def forward(x):
        levels = torch.quantize_per_tensor(x, 0.05, 128, torch.quint8)
        return getattr(torch.ops.quantized, name)(levels, number(x)).dequantize()

    with pytest.raises(torchferry.ConversionError, match="scale depends on the inputs"):
        torchferry.convert(Apply(forward), torch.randn(IMAGES[0]), tmp_path / "m.onnx", dynamic=IMAGE)
