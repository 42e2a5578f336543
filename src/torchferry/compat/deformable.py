"""Modulated deformable convolution, under the names and signatures of the extensions that ship it.

Many detection and restoration repos carry their own CUDA build of this operator (DCNv2). Each function here takes the
arguments of one such build, and computes the result with torchvision's `deform_conv2d`, which can be converted.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchferry.compat.torch_private import as_pair
from torchferry.core.errors import UsageError


def _convolve(x: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None, *window: int) -> Tensor:
    """`window` holds the stride, padding and dilation, two numbers each. The groups follow from the shapes."""
    try:
        from torchvision.ops import deform_conv2d
    except ImportError as error:
        raise UsageError(
            "Deformable convolution needs torchvision.", hint="Install it: pip install torchvision"
        ) from error
    stride = window[0:2]
    padding = window[2:4]
    dilation = window[4:6]
    return deform_conv2d(x, offset, weight, bias, stride, padding, dilation, mask)


def dcn_v2_forward(x: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, *numbers: int) -> Tensor:
    """DCNv2's kernel. The numbers are kernel size, stride, padding and dilation (two each), then the offset groups."""
    return _convolve(x, offset, mask, weight, bias, *numbers[2:8])


#: The parameters of mmcv's kernel that follow its tensors. Some callers pass them by name.
_MMCV_SETTINGS = (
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
    x, weight, bias, _ones, offset, mask, output, _columns, *positional_settings = args
    settings = dict(zip(_MMCV_SETTINGS, positional_settings)) | kwargs
    window = [settings[name] for name in _MMCV_SETTINGS[2:8]]
    if not settings["with_bias"]:
        bias = None
    output.copy_(_convolve(x, offset, mask, weight, bias, *window))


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
    """mmcv's function, for where mmcv is not installed at all."""
    return _convolve(x, offset, mask, weight, bias, *as_pair(stride), *as_pair(padding), *as_pair(dilation))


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
    """mmcv's layer that also holds the convolution which predicts its offsets and mask."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Each tap of the kernel gets two offsets and one mask value.
        channels = 3 * self.deform_groups * self.kernel_size[0] * self.kernel_size[1]
        self.conv_offset = nn.Conv2d(
            self.in_channels, channels, self.kernel_size, self.stride, self.padding, self.dilation
        )

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        predicted = self.conv_offset(x)
        offset, mask = predicted.split(2 * self.conv_offset.out_channels // 3, dim=1)
        return super().forward(x, offset, torch.sigmoid(mask))


#: The built-in equivalents, by the name of the compiled function, in whatever module it is found.
KERNELS: dict[str, Callable[..., Any]] = {
    "dcn_v2_forward": dcn_v2_forward,
    "modulated_deform_conv_forward": modulated_deform_conv_forward,
    "modulated_deform_conv_cuda_forward": modulated_deform_conv_forward,
}

#: What `mmcv.ops` offers on top of its kernel.
MMCV_OPS = {op.__name__: op for op in (modulated_deform_conv2d, ModulatedDeformConv2d, ModulatedDeformConv2dPack)}
