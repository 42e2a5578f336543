"""Each rule for ncnn, against PyTorch. A model computes many unrelated outputs, as a conversion costs a second."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import IMAGE, Apply, assert_loaded_matches
from layers import convolutions
from torch import nn
from torchvision import ops

import torchferry

pytest.importorskip("ncnn")


def arithmetic(x):
    whole = (x * 4).long()
    return [
        *(x.abs() ** 0.3, x**3, x**4, 2**x, (x.abs() + 0.1).log(), 1 / (x.abs() + 1), x.erf(), x.sign()),
        *(F.softplus(x * 50), F.mish(x), F.elu(x, 0.7), F.selu(x), F.celu(x, 0.5), F.gelu(x), F.hardsigmoid(x)),
        *(x.clamp(min=0.5), x.clamp(x.flip(1), x.flip(2)), x >= x.flip(1), (x > 0) ^ (x < 1)),
        *((whole // 3).float(), (whole % -3).float(), whole.fmod(3).float()),
        x.masked_fill(x > 1, -math.inf),
        x * x.shape[2] / x.shape[3] + torch.arange(x.shape[3]),
    ]


def movement(x):
    many_axes = x.unflatten(1, (2, 2, 2))
    return [
        *(x[:, 1::3], x[:, :, 1::2, ::3], x[..., -5:-1:2], x[:, :, -2], x[:, [3, 1, 1, -1]], x.roll(3, 2)),
        *(x[..., torch.arange(80) * 7 % 6], x.chunk(3, 1)[2], x.repeat(1, 2, 1, 3), torch.stack([x, -x], 2), x),
        many_axes.permute(0, 5, 3, 1, 4, 2).flatten(1, 2),
        (many_axes * many_axes[:, :1, :, :1, :, :1]).flatten(1, 3),
        x.transpose(0, 1).softmax(0).transpose(0, 1),
        x.flatten(0, 2).cumsum(1).view_as(x),
        torch.cat([x, torch.ones_like(x[:, :3])], 1),
        *(F.channel_shuffle(x, 2), F.pixel_shuffle(x, 2), F.pad(x, (-1, 2, 0, 0, 3, 5), value=-math.inf)),
        *(F.pad(x, (0, -x.shape[3] % 4, 2, 0), mode) for mode in ("constant", "reflect", "replicate")),
        x.gather(1, (x[:, :3].abs() * 3).long().clamp(max=7)),
    ]


def images(x, offsets, deform, frames, gate):
    return [
        deform(x, offsets(x)[:, :36], offsets(x)[:, 36:].sigmoid()),
        frames(x.reshape(-1, 4, *x.shape[2:])).reshape(len(x), -1),
        *(F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
        F.interpolate(x[..., :1, :], x.shape[2:], mode="bilinear"),
        F.interpolate(x, (1, 5), mode="bilinear", align_corners=True),
        F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1).tanh(), align_corners=False),
        *(F.max_pool2d(x, 2, 2, 1, ceil_mode=True), F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)),
        x * F.hardsigmoid(gate(x.mean((2, 3), keepdim=True))),
        *(x.amax((2, 3)), x.sum((1, 3)), F.layer_norm(x, x.shape[2:])),
    ]


def sequences(x, lstm, gru, rnn, encoder):
    pixels = x.flatten(2).mT
    mask = x[..., :1] * x[..., :1].mT > 0.5  # It hides some rows entirely.
    states = [state.transpose(0, 1) for state in lstm(pixels)[1]]
    return [*states, gru(pixels)[0], rnn(pixels)[0], encoder(pixels), F.scaled_dot_product_attention(x, x, x, mask)]


MODELS = {
    "arithmetic": lambda: Apply(arithmetic),
    "movement": lambda: Apply(movement),
    "images": lambda: Apply(
        images,
        offsets=nn.Conv2d(8, 54, 3, padding=1),
        deform=ops.DeformConv2d(8, 6, 3, padding=1, groups=2),
        gate=nn.Conv2d(8, 8, 1),
        frames=nn.Sequential(nn.Conv2d(4, 2, 3, 2, 1), nn.GroupNorm(1, 2)),
    ),
    "sequences": lambda: Apply(
        sequences,
        lstm=nn.LSTM(8, 5, batch_first=True, bidirectional=True),
        gru=nn.GRU(8, 3, batch_first=True),
        rnn=nn.RNN(8, 3, batch_first=True),
        encoder=nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.RMSNorm(8)),
    ),
    "convolutions": lambda: Apply(lambda x, layers: layers(x[:, :4]), layers=convolutions()),
}


def names(*quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.sweep) for name in MODELS]


@pytest.mark.parametrize("name", names("arithmetic", "movement"))
def test_operators_match_with_dynamic_axes(tmp_path, name):
    model = MODELS[name]()
    ranges = {"height": (8, 64), "width": (8, 64)}
    result = torchferry.convert(model, torch.randn(2, 8, 10, 12), tmp_path / "net.param", dynamic=IMAGE, ranges=ranges)
    assert result.verified
    assert_loaded_matches(tmp_path / "net.param", model, [(1, 8, 9, 15), (3, 8, 16, 8)])


@pytest.mark.parametrize("batch", [pytest.param(1, marks=pytest.mark.sweep), 2])
@pytest.mark.parametrize("name", names("sequences", "convolutions"))
def test_operators_match_with_fixed_sizes(tmp_path, name, batch):
    model = MODELS[name]()
    assert torchferry.convert(model, torch.randn(batch, 8, 10, 12), tmp_path / "net.param").verified
    assert_loaded_matches(tmp_path / "net.param", model, [(batch, 8, 10, 12)])


def test_a_nan_on_the_other_side_of_a_where_stays_out(tmp_path):
    model = Apply(lambda x: [torch.where(x > 0, x.sqrt(), x), x.log().nan_to_num(0, 0, 0), x.sqrt() <= 1])
    assert torchferry.convert(model, torch.randn(2, 3, 7), tmp_path / "net.param").verified
    assert_loaded_matches(tmp_path / "net.param", model, [(2, 3, 7)])


def test_writes_at_constant_indices(tmp_path):
    def write(x):
        y = x.clone()
        y[:, [0, 2], [3, 1]] = x[:, 1, :2] * 2
        return y, x[torch.arange(2)[:, None], torch.tensor([[2, 0]])]

    assert torchferry.convert(Apply(write), torch.randn(2, 3, 4), tmp_path / "net.param").verified
    assert_loaded_matches(tmp_path / "net.param", Apply(write), [(2, 3, 4)])


def test_integer_inputs_are_embedded_and_compared(tmp_path):
    model = Apply(lambda x, table: table(x) * (x != 0)[..., None] + table(x[:, -1:]), table=nn.Embedding(50, 8))
    dynamic = {"x": {0: "batch", 1: "length"}}
    assert torchferry.convert(model, torch.randint(50, (2, 6)), tmp_path / "net.param", dynamic=dynamic).verified
    ids = torch.tensor([[0, 49, 7]])
    with torchferry.load(tmp_path / "net.param") as loaded:
        [y] = loaded(ids).values()
        torch.testing.assert_close(torch.from_numpy(y), model(ids).detach())
        with pytest.raises(torchferry.ConversionError, match="do not fit into int32"):
            loaded(ids + 2**32)
