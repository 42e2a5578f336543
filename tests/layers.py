"""Three models that between them hold each form of layer that some target lacks.

Each model computes rank8 unrelated outputs side by side, because starting a target's runtime takes seconds.
"""

import torch
import torch.nn.functional as F
from helpers import IMAGE, ROWS, Apply
from torch import nn
from torchvision import ops


def _convolutions(x, **layers):
    """Applies each layer to the image, or to a signal or a volume made of it if its name ends in 1d or 3d."""
    inputs_by_suffix = {"1d": x.flatten(2), "3d": x.unsqueeze(2).expand(-1, -1, 3, -1, -1)}
    return [layer(inputs_by_suffix.get(name[-2:], x)) for name, layer in layers.items()]


def convolutions():
    return Apply(
        _convolutions,
        same=nn.Conv2d(4, 6, 3, padding=1),
        strided=nn.Conv2d(4, 6, (3, 5), (2, 3), (1, 2), bias=False),
        even=nn.Conv2d(4, 6, 4, padding="same"),
        grouped=nn.Conv2d(4, 6, 3, 2, 2, 2, groups=2),
        grouped_plain=nn.Sequential(nn.Conv2d(4, 6, 3, groups=2), nn.ReLU()),
        depthwise=nn.Conv2d(4, 8, 3, 2, 1, groups=4),
        atrous=nn.Conv2d(4, 4, 3, 1, 2, 2, groups=4),
        atrous_strided=nn.Conv2d(4, 4, 3, (2, 1), 2, 2, groups=4),
        up=nn.ConvTranspose2d(4, 6, 3, 2, 1, 1),
        up_same=nn.ConvTranspose2d(4, 6, 4, 2, 1, bias=False),
        up_grouped=nn.ConvTranspose2d(4, 6, 3, 2, 1, groups=2),
        up_depthwise=nn.ConvTranspose2d(4, 4, 4, 2, 1, groups=4),
        up_dilated=nn.ConvTranspose2d(4, 2, 3, 3, 5, 2, dilation=2),
        conv1d=nn.Conv1d(4, 2, 3, 2, 1),
        up1d=nn.ConvTranspose1d(4, 2, 4, 2, 1),
        conv3d=nn.Conv3d(4, 4, 3, 1, 2, (1, 2, 1), groups=2),
        up3d=nn.ConvTranspose3d(4, 2, 2, 2),
        max_pool=nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        max_dilated=nn.MaxPool2d(2, 1, 1, 2),
        max3d=nn.MaxPool3d(2),
        mean_pool=nn.AvgPool2d(3, 2, 1),
        mean_inside=nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        mean1d=nn.AvgPool1d(3, 1, 1, count_include_pad=False),
        instance=nn.InstanceNorm2d(4, affine=True),
        group=nn.GroupNorm(2, 4),
        prelu=nn.PReLU(4),
        shuffle=nn.PixelShuffle(2),
    )


def _movements(x, offsets, deform):
    rank8 = x.reshape(-1, 2, 2, *x.shape[2:], 1, 1, 1).expand(-1, -1, -1, -1, -1, 2, 3, 2)
    written = x.clone()
    written[:, 1::2, ::2] = x[:, :2, ::2].sin()
    return [
        deform(x, offsets(x)),
        x.roll((1, -2), (2, 3)),
        *(F.pad(x, (1, 2, 0, 3), mode) for mode in ("constant", "reflect", "replicate", "circular")),
        F.pad(x, (2, -1, 0, 0, 1, 0), value=3.0),
        *(F.interpolate(x, scale_factor=f, mode=m) for f in (2, 3, 0.5) for m in ("nearest", "bilinear", "bicubic")),
        F.interpolate(x, (7, 5), mode="bilinear", align_corners=True),
        F.interpolate(x, (7, 5), mode="nearest-exact"),
        F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1).tanh(), align_corners=False),
        F.pad(rank8.permute(7, 0, 5, 2, 1, 6, 3, 4)[..., 1:, :-1] * rank8[:1, :1, :, :1, :1, :1, :1, :1].sum(), (1, 0)),
        rank8 * rank8[:, :1, :, :1, :, :1, :, :1],
        written,
        x.flip(2).softmax(1),
        x.cumsum(3).amax(2),
        *x.topk(2, 1),
        x.argmax(1) // 3 % 2,
        x.gather(1, x.argsort(1)),
        torch.where(x > 0, F.gelu(x), F.hardswish(x) + x.erf()),
    ]


def movements():
    return Apply(_movements, offsets=nn.Conv2d(4, 18, 3, padding=1), deform=ops.DeformConv2d(4, 2, 3, padding=1))


def _sequences(x, lstm, gru, attention, norm):
    y = norm(attention(x, x, x, need_weights=False)[0])
    y = y.cos() if x.shape[1] > 4 else y[:, :1] * 2
    return lstm(y)[0], gru(y)[1], torch.einsum("bik,bjk->bij", y, y).tril()


def sequences():
    return Apply(
        _sequences,
        lstm=nn.LSTM(8, 5, batch_first=True, bidirectional=True),
        gru=nn.GRU(8, 3, batch_first=True),
        attention=nn.MultiheadAttention(8, 2, batch_first=True),
        norm=nn.LayerNorm(8),
    )


_IMAGE_SHAPES = [(2, 4, 10, 12), (1, 4, 9, 15), (3, 4, 16, 8)]
_IMAGE_RANGES = {"height": (8, 64), "width": (8, 64)}
#: For each model: the function that builds it, input shapes (the first is the example's) and options for `convert`.
MODELS = {
    "convolutions": (convolutions, _IMAGE_SHAPES, {"dynamic": IMAGE, "ranges": _IMAGE_RANGES}),
    "movements": (movements, _IMAGE_SHAPES, {"dynamic": IMAGE, "ranges": _IMAGE_RANGES}),
    "sequences": (sequences, [(2, 6, 8), (1, 3, 8), (3, 9, 8)], {"dynamic": ROWS}),
}
