"""Legacy PyTorch idioms, in-place writes and wrapped layers are captured, or refused with a reason."""

import copy
import math
import threading

import numpy as np
import pytest
import torch
from helpers import IMAGE, ROWS, Apply, assert_matches, convert_right
from torch import nn
from torch.autograd import Variable

import torchferry
from torchferry.capture import ops
from torchferry.capture.ir.builder import Untranslatable
from torchferry.capture.tracer import torch_lib
from torchferry.compat import torch_private

SHAPES = [(2, 4, 6, 8), (1, 4, 10, 4), (3, 4, 4, 12)]


def typed_constructor(x):
    boxes = torch.FloatTensor(x.shape).type(x.type())
    boxes[:, :2] = x.data[:, 2:].sigmoid()
    boxes[:, 2:] = Variable(x[:, :2]).exp()
    return boxes + x.new(x.shape[0], 1, 1, 1).fill_(2)


def writes_through_views(x):
    y = x.clone()
    early = y[:, 1]
    y.permute(0, 2, 3, 1)[..., 1] += 3
    y[:, :, 1::2, ::3] = -1
    y.view(len(y), -1)[:, -1].mul_(5)
    y.diagonal(0, 2, 3).zero_()
    first, _ = y.chunk(2, 1)
    first.clamp_(max=2)
    y[y > 1.5] = 7
    return y, early


def writes_into_a_constant(x):
    canvas = torch.ones(3, 4)
    row = canvas[1]
    canvas[:, 0] = x.mean()
    return canvas, row


def reshaped_in_place(x):
    y = x.mean(1)
    y.unsqueeze_(1).transpose_(2, 3)
    return torch.add(y, 1, out=torch.empty(0))


def through_numpy(x):
    array = x.detach().cpu().numpy()
    array[:, 0] *= 2
    return torch.from_numpy((np.float32(2) - np.tanh(array) / np.abs(array).max()).astype(np.float32)) + x


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, shift):
        return x.new_empty(x.size()).copy_(x).div_(2) + shift


def conv_with_hooks():
    layer = nn.Conv2d(4, 4, 1)
    layer.register_forward_pre_hook(lambda _, args: args[0].flip(2))
    layer.register_forward_hook(lambda _, __, output: output * 3)
    return layer


def norms_in_train_mode():
    model = nn.Sequential(
        nn.BatchNorm2d(4), nn.Dropout(0.5, inplace=True), nn.InstanceNorm2d(4, track_running_stats=True)
    )
    model(torch.randn(4, 4, 5, 5) * 3 + 1)
    return model


def scripted_part(x: torch.Tensor):
    if x.size(2) > 7:
        return x.view(x.size(0), -1) * 2
    return x.flatten(1) / float(x.size(3))


FUNCTIONS = {
    "typed constructors": typed_constructor,
    "views": writes_through_views,
    "constant": writes_into_a_constant,
    "in-place shapes": reshaped_in_place,
    "numpy": through_numpy,
    "autograd.Function": lambda x: Halved.apply(x, 1),
    "deepcopy": lambda x: copy.deepcopy(x).mul_(2) + x,
    "parameter": lambda x: nn.Parameter(x * 2) + 1,
}
LAYERS = {
    "hooks": conv_with_hooks,
    "weight norm": lambda: nn.utils.weight_norm(nn.Conv2d(4, 2, 3)),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Conv2d(4, 2, 3)),
    "parametrisation": lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 2, 3)),
    "DataParallel": lambda: nn.DataParallel(nn.Conv2d(4, 2, 3)),
    "train mode": norms_in_train_mode,
    "script": lambda: Apply(torch.jit._script.script(scripted_part)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_tensor_idiom_matches_pytorch(tmp_path, name):
    convert_right(tmp_path, FUNCTIONS[name], SHAPES, IMAGE)


@pytest.mark.parametrize("name", LAYERS)
def test_a_wrapped_or_stateful_layer_matches_pytorch(tmp_path, name):
    model = Apply(lambda x, layer: layer(x), layer=LAYERS[name]())
    convert_right(tmp_path, model, SHAPES, IMAGE)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_code_for_a_gpu_runs_without_one(tmp_path):
    model = Apply(lambda x: x.cuda() + torch.cuda.FloatTensor([1]) + torch.ones(1, device="cuda:0"))
    result = torchferry.convert(model, torch.zeros(2), tmp_path / "m.onnx")
    assert any("no GPU" in repair for repair in result.repairs)
    outputs = torchferry.load(result.files[0])(x=[1.0, 5.0])
    assert outputs["output"].tolist() == [3, 7]

    # The simulated GPU is gone after the conversion.
    with pytest.raises((RuntimeError, AssertionError)):
        torch.zeros(1).cuda()


def test_a_model_that_checks_for_an_export_keeps_its_eager_behaviour(tmp_path):
    result = convert_right(
        tmp_path, lambda x: x if torch.onnx.is_in_onnx_export() else x.softmax(1), [(2, 3), (1, 7)], ROWS
    )
    assert any("the model was traced again" in repair for repair in result.repairs)


def test_a_model_that_initializes_itself_does_so_from_the_example_and_is_restored(tmp_path):
    class ActNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = nn.Parameter(torch.zeros(3))
            self.ready = False

        def forward(self, x):
            if not self.ready:
                self.shift.data.copy_(-x.mean(0))
                self.ready = True
            return x + self.shift

    model = ActNorm()
    example = torch.randn(4, 3)
    result = torchferry.convert(model, example, tmp_path / "m.onnx")
    assert not model.ready
    assert not model.shift.any()

    x = torch.randn(4, 3)
    outputs = torchferry.load(result.files[0])(x=x)
    np.testing.assert_allclose(outputs["output"], x - example.mean(0), atol=1e-6)


def in_a_thread(x):
    results = []
    worker = threading.Thread(target=lambda: results.append(x * 2))
    worker.start()
    worker.join()
    return results[0] + x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (in_a_thread, "does not match"),
        (lambda x: torch.linalg.eigvals(x[:, :2]).real, "no translation"),
        (lambda x: torch.fft.fft(x), "view_as_real"),
        (lambda x: x + np.random.rand(), "different outputs"),
    ],
)
def test_what_cannot_be_traced_is_refused(tmp_path, function, message):
    with pytest.raises(torchferry.ConversionError, match=message):
        torchferry.convert(Apply(function), torch.randn(2, 30), tmp_path / "m.onnx")


def test_torch_onnx_export_is_the_fallback_when_nothing_translates_an_operator(tmp_path, monkeypatch):
    def decline(*_):
        raise Untranslatable("no rule")

    monkeypatch.setitem(ops.RULES, "sin", decline)
    monkeypatch.setattr(torch_lib, "translate", decline)
    monkeypatch.setattr(torch_private, "decomposition_of", lambda operator: None)
    result = convert_right(tmp_path, torch.sin, [(2, 8)])
    assert any("torch.onnx.export" in repair for repair in result.repairs)


def test_torch_cond_becomes_an_if(tmp_path):
    def forward(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) * torch.cond(x.min() > -1, x.exp, x.abs)

    path = torchferry.convert(Apply(forward), torch.rand(2, 3), tmp_path / "m.onnx").files[0]
    for x in torch.rand(2, 3), -torch.rand(2, 3), -torch.rand(2, 3) - 1:
        expected = (x.sin() if x.sum() > 0 else x.cos()) * (x.exp() if x.min() > -1 else x.abs())
        [actual] = torchferry.load(path)(x.numpy()).values()
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_filling_a_diagonal(tmp_path):
    def model(x):
        cube = x[0, :, None, None] * x[0, :, None] * x[0]
        tall = x[0, :, None] * x[:, 0]
        mask = (x.t() @ x > 0).fill_diagonal_(False)
        return mask, (x * 2).fill_diagonal_(7), tall.fill_diagonal_(7, wrap=True), cube.fill_diagonal_(1)

    convert_right(tmp_path, model, [(2, 5), (1, 1), (2, 7), (6, 3)], {"x": {0: "rows", 1: "columns"}})


def test_a_number_may_be_tested_for_being_finite(tmp_path):
    def model(x):
        score = x.max().log().item()
        return x * 0 if math.isnan(score) or math.isinf(score) else x + math.isfinite(score)

    result = convert_right(tmp_path, model, [(2, 5)])
    for value in (-1.0, 0.0, 2.0):
        assert_matches(result.files[0], Apply(model), torch.full((2, 5), value))
