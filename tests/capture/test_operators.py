"""The translations in `capture/ops` match PyTorch at sizes that the example did not have."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from helpers import IMAGE, Apply, convert_right
from torch import nn

SHAPES = [(2, 4, 9, 12), (1, 4, 14, 7), (3, 4, 8, 17)]
INDICES = torch.tensor([2, 0, -1])


def integers(x):
    return (x * 4).long()


def indexed_writes(x):
    x = x.clone()
    x[:, INDICES, :, INDICES] = x[:, 0, :, 0]
    return x.index_add(1, torch.tensor([1, 1]), x[:, :2]), x.scatter(1, x.argmax(1, True), 5.0)


FAMILIES = {
    "arithmetic": lambda x: [
        2 - x,
        x**2,
        2**x,
        x.add(x, alpha=3),
        x.abs().rsqrt(),
        x.abs().log1p(),
        x.expm1(),
        torch.atan2(x, x.flip(1)),
    ],
    "integers": lambda x: [
        integers(x) // 3,
        integers(x) % -3,
        integers(x) / 2,
        integers(x).clamp(-1, 2),
        integers(x).div(2, rounding_mode="trunc"),
    ],
    "logic": lambda x: [
        (x > 0) + (x < -1),
        (x > 0) & ~(x > 1),
        (x > 0).any(1),
        (x > -2).all(),
        torch.where(x > 0, x, 1),
        (x > 0).sum(2),
    ],
    "activations": lambda x: [
        F.gelu(x),
        F.gelu(x, approximate="tanh"),
        F.softplus(x, 2, 3),
        F.logsigmoid(x * 30),
        F.glu(x, 1),
        F.hardswish(x),
    ],
    "reductions": lambda x: [
        x.var(2),
        x.std(),
        x.max(3),
        x.amin((0, 1)),
        x.norm(3, 1),
        x.logsumexp(2),
        x.cumsum(3),
        x.topk(2, 2),
        x.sort(3),
    ],
    "movement": lambda x: [
        x.roll((2, -3), (2, 3)),
        x.repeat(2, 1, 1, 2),
        x.repeat_interleave(2, 2),
        x.unfold(3, 3, 2),
        x.triu(1),
        x.movedim(1, 3),
    ],
    "padding": lambda x: (
        [F.pad(x, (1, 2, 3, 0), mode) for mode in ("constant", "reflect", "replicate", "circular")]
        + [F.pad(x, (-1, 2), value=3)]
    ),
    "indexing": lambda x: [
        x[:, INDICES],
        x[:, INDICES, :, INDICES],
        x[..., None, -3:, 1::2],
        x[x > 1],
        x.gather(1, x.argsort(1)),
        *indexed_writes(x),
    ],
    "pooling": lambda x: [
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 2, padding=1, count_include_pad=False),
        F.adaptive_avg_pool2d(x, (3, 5)),
        F.adaptive_max_pool2d(x, (4, 3), return_indices=True),
    ],
    "nearest": lambda x: [
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, scale_factor=1.07),
        F.interpolate(x, (11, 6), mode="nearest-exact"),
    ],
    "smooth": lambda x: [
        F.interpolate(x, **size, mode=mode, align_corners=corners)
        for size in ({"scale_factor": 0.7}, {"size": (5, 20)})
        for mode in ("bilinear", "bicubic")
        for corners in (False, True)
    ],
    "antialiasing": lambda x: [
        F.interpolate(x.repeat(1, 1, 1, 4), scale_factor=0.6, mode="bilinear", antialias=True),
        F.interpolate(x, (6, 20), mode="bicubic", antialias=True, align_corners=True),
        F.interpolate(x, scale_factor=0.5, mode="area"),
    ],
    "large values": lambda x: [
        torch.logaddexp(x * 100, x.flip(1)),
        (x * 100).logcumsumexp(3),
        x[x > 99].mean().isnan(),
    ],
    "ranks": lambda x: [x.median(2), F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape)],
    "spectra": lambda x: torch.stft(x.flatten(1), 6, 2, 4, torch.hann_window(4), return_complex=True).abs(),
    "patches": lambda x: [
        F.fold(F.unfold(x, 3, 2, 1, 2), x.shape[2:], 3, 2, 1, 2),
        F.pixel_shuffle(x, 2),
        F.pixel_unshuffle(x[..., :6, :6], 2),
    ],
    "products": lambda x: [
        torch.einsum("b...i,b...j", x[:, 0], x[:, 1]),
        torch.einsum("bij,bij,bkj->bik", x[:, 0], x[:, 1], x[:, 0]),
        x @ x.mT,
        F.cosine_similarity(x, x.flip(2)),
        torch.cdist(x, x + 1),
    ],
    "attention": lambda x: [
        F.scaled_dot_product_attention(x, x, x, is_causal=True),
        F.scaled_dot_product_attention(x, x[:, :2], x[:, :2], enable_gqa=True),
        F.scaled_dot_product_attention(x, x, x, x[..., :1] * x[..., :1].mT > 0.5),
    ],
    "sampling": lambda x: F.grid_sample(
        x, F.affine_grid(x[:, :2, 0, :3], x.shape, align_corners=False), align_corners=False
    ),
}


def over_pixels(sequence_layer):
    """Wraps a sequence layer so that it takes an image, as a sequence of pixels."""
    return Apply(lambda x, layer: layer(x.flatten(2).mT), layer=sequence_layer)


LAYERS = {
    "convolutions": lambda: nn.Sequential(
        nn.Conv2d(4, 6, (2, 3), padding="same", groups=2),
        nn.PReLU(6),
        nn.ConvTranspose2d(6, 4, 3, 2, 1, 1),
        nn.BatchNorm2d(4),
    ),
    "norms": lambda: nn.Sequential(
        nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True), nn.BatchNorm2d(4, track_running_stats=False)
    ),
    "deformable": lambda: Apply(
        lambda x, shifts, conv: conv(x, 2 * shifts(x)[:, :36], shifts(x)[:, 36:].sigmoid()),
        shifts=nn.Conv2d(4, 54, 3, 2, 1),
        conv=torchvision.ops.DeformConv2d(4, 6, 3, 2, 1, groups=2),
    ),
    "LSTM": lambda: over_pixels(nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True)),
    "GRU": lambda: over_pixels(nn.GRU(4, 3, bias=False)),
    "RNN": lambda: over_pixels(nn.RNN(4, 3, nonlinearity="relu", bidirectional=True)),
    "transformer": lambda: over_pixels(
        nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), nn.RMSNorm(4))
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_functions_convert_without_the_fallback_exporter(tmp_path, name):
    result = convert_right(tmp_path, FAMILIES[name], SHAPES, IMAGE)
    assert not any("torch.onnx.export" in repair for repair in result.repairs)


@pytest.mark.parametrize("name", LAYERS)
def test_layers_convert_without_a_repair(tmp_path, name):
    model = Apply(lambda x, layer: layer(x), layer=LAYERS[name]())
    result = convert_right(tmp_path, model, SHAPES, IMAGE)
    assert not result.repairs
