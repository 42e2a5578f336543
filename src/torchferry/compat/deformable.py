"""Modulated deformable convolution, under the names and signatures of the extensions that ship it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.utils import _pair

from torchferry.core.errors import UsageError


def _convolve(x: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None, *window: int) -> Tensor:
    """`window` is stride, padding and dilation, two numbers each. The groups follow from the shapes."""
    try:
        from torchvision.ops import deform_conv2d
    except ImportError as error:
        raise UsageError(
            "Deformable convolution needs torchvision.", hint="Install it: pip install torchvision"
        ) from error
    return deform_conv2d(x, offset, weight, bias, window[0:2], window[2:4], window[4:6], mask)


def dcn_v2_forward(x: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, *numbers: int) -> Tensor:
    """The numbers are the kernel's size, the window, and the offset groups."""
    return _convolve(x, offset, mask, weight, bias, *numbers[2:8])


_MMCV_NUMBERS = (
    "kernel_h",
    "kernel_w",
    "stride_h",
    "stride_w",
    "pad_h",
    "pad_w",
    "dilation_h",
    "dilation_w",
    "group",
    "deformable_group",
    "with_bias",
)


def modulated_deform_conv_forward(*args: Any, **kwargs: Any) -> None:
    """mmcv's kernel, and its ancestors in mmdetection and BasicSR. It writes into its seventh argument."""
    x, weight, bias, _, offset, mask, output, _, *given = args
    numbers = dict(zip(_MMCV_NUMBERS, given)) | kwargs
    window = [numbers[name] for name in _MMCV_NUMBERS[2:8]]
    output.copy_(_convolve(x, offset, mask, weight, bias if numbers["with_bias"] else None, *window))


def modulated_deform_conv2d(
    x: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    return _convolve(x, offset, mask, weight, bias, *_pair(stride), *_pair(padding), *_pair(dilation))


class ModulatedDeformConv2d(nn.Conv2d):
    """mmcv's layer, for where mmcv is not installed at all."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)
        self.deform_groups = deform_groups

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        return modulated_deform_conv2d(
            x, offset, mask, self.weight, self.bias, self.stride, self.padding, self.dilation
        )


class ModulatedDeformConv2dPack(ModulatedDeformConv2d):
    """The same, with the convolution that predicts its offsets and mask."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        count = 3 * self.deform_groups * self.kernel_size[0] * self.kernel_size[1]
        self.conv_offset = nn.Conv2d(
            self.in_channels, count, self.kernel_size, self.stride, self.padding, self.dilation
        )

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        predicted = self.conv_offset(x)
        offset, mask = predicted.split(2 * self.conv_offset.out_channels // 3, dim=1)
        return super().forward(x, offset, torch.sigmoid(mask))


#: By the name of the compiled function, in whatever module it is found.
KERNELS: dict[str, Callable[..., Any]] = {
    "dcn_v2_forward": dcn_v2_forward,
    "modulated_deform_conv_forward": modulated_deform_conv_forward,
    "modulated_deform_conv_cuda_forward": modulated_deform_conv_forward,
}

#: What `mmcv.ops` offers on top of its kernel.
MMCV_OPS = {each.__name__: each for each in (modulated_deform_conv2d, ModulatedDeformConv2d, ModulatedDeformConv2dPack)}
