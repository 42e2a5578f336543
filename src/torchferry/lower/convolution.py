"""Rewrites the forms of convolution that an engine lacks into forms that it has.

Apart from the decomposition of ConvTranspose, these functions are remedies: an engine names one in a `Restriction`.
Each removes one feature from the node and leaves the rest to the next restriction. So a 1-D grouped convolution with
`auto_pad` may pass through `with_explicit_window`, `in_two_dimensions` and `group_by_group`. The first two serve
pooling as well.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchferry.graph.builder import Value, constant_value
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.registry import decomposes
from torchferry.lower.slicing import END, flip


@dataclass
class Window:
    """The geometry of a convolution or a pool. Each field has an entry for each spatial axis."""

    kernel: np.ndarray
    strides: np.ndarray
    dilations: np.ndarray
    #: The padding at the start of each axis.
    before: np.ndarray
    #: The padding at the end of each axis.
    after: np.ndarray

    @classmethod
    def from_attributes(cls, attrs: Mapping[str, Any]) -> Window:
        """Reads the attributes of a node, which must include `kernel_shape`. `auto_pad` is ignored."""
        rank = len(attrs["kernel_shape"])
        before, after = np.reshape(attrs.get("pads", [0] * 2 * rank), (2, rank))
        return cls(
            kernel=np.array(attrs["kernel_shape"]),
            strides=np.array(attrs.get("strides", [1] * rank)),
            dilations=np.array(attrs.get("dilations", [1] * rank)),
            before=before,
            after=after,
        )

    @property
    def span(self) -> np.ndarray:
        """The extent of the input that one window covers, with the gaps of its dilation."""
        return (self.kernel - 1) * self.dilations + 1

    @property
    def axes(self) -> list[int]:
        """The spatial axes of the input."""
        return list(range(2, 2 + len(self.kernel)))

    @property
    def zeros(self) -> np.ndarray:
        """A zero for each spatial axis."""
        return np.zeros_like(self.span)

    @property
    def is_padded(self) -> bool:
        return bool(self.before.any() or self.after.any())


def with_explicit_window(op: LoweringBuilder, x: Value, *others: Value | None, **attrs: Any) -> Any:
    """Spells out `kernel_shape` and `pads`, where the weights, `auto_pad` or `output_shape` implied them."""
    if "kernel_shape" not in attrs and others[0] is not None:
        attrs["kernel_shape"] = op.require_constant(op.shape(*op.sizes(others[0])[2:]), "kernel's shape")
    auto_pad = attrs.pop("auto_pad", "NOTSET")
    output_shape = attrs.pop("output_shape", None)
    if auto_pad in ("NOTSET", "VALID") and output_shape is None:
        return op.call(op.op_type, x, *others, outputs=op.output_count, **attrs)

    window = Window.from_attributes(attrs)
    sizes = op.shape(*op.sizes(x)[2:])
    if op.op_type == "ConvTranspose":
        total = _total_transposed_padding(op, sizes, window, attrs.get("output_padding", 0), output_shape)
    else:
        total = _total_same_padding(op, sizes, window)
    # SAME_UPPER puts the odd element at the end. A negative total, which adds to the result, goes there entirely.
    to_share = op.Max(total, 0)
    half = op.Div(to_share, 2)
    before = half if auto_pad == "SAME_UPPER" else op.Sub(to_share, half)
    pads = op.Concat(before, op.Sub(total, before), axis=0)

    if constant_value(pads) is None and op.op_type in ("Conv", "MaxPool"):
        # Amounts that depend on a dynamic size cannot be an attribute.
        pad_value = None if op.op_type == "Conv" else -np.inf
        x = op.Pad(x, pads, pad_value, window.axes)
    else:
        attrs["pads"] = op.require_constant(pads, "padding")
    attrs.pop("ceil_mode", None)
    return op.call(op.op_type, x, *others, outputs=op.output_count, **attrs)


def _total_same_padding(op: LoweringBuilder, sizes: Value, window: Window) -> Value:
    """Returns how much padding each axis needs, on both sides together, for ceil(size / stride) windows."""
    if window.strides.max() == 1:  # The padding is then a constant, even where the sizes are dynamic.
        return op.shape(*(window.span - 1))
    after_last_start = op.Mod(op.Sub(sizes, 1), window.strides)
    return op.Max(op.Sub(window.span - 1, after_last_start), 0)


def _total_transposed_padding(
    op: LoweringBuilder, sizes: Value, window: Window, output_padding: Any, output_shape: Sequence[int] | None
) -> Value:
    """Returns how much to crop from each axis of a ConvTranspose to reach `output_shape`, or else size * stride."""
    overhang = window.span - window.strides + output_padding
    if not output_shape:
        return op.shape(*overhang)
    spatial_shape = output_shape[-len(overhang) :]
    return op.Add(op.Sub(op.Mul(sizes, window.strides), spatial_shape), overhang)


def in_two_dimensions(
    op: LoweringBuilder, x: Value, weight: Value | None = None, bias: Value | None = None, **attrs: Any
) -> Value:
    """Runs a 1-D convolution or pool as a 2-D one, on an image of one row."""
    for name, neutral in {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 0}.items():
        if name in attrs:
            attrs[name] = [neutral, *attrs[name]]
    before, after = attrs.pop("pads", (0, 0))
    image = op.Unsqueeze(x, [2])
    if weight is not None:
        weight = op.Unsqueeze(weight, [2])
    return op.Squeeze(op.call(op.op_type, image, weight, bias, pads=[0, before, 0, after], **attrs), [2])


def group_by_group(
    op: LoweringBuilder, x: Value, weight: Value, bias: Value | None = None, *, group: int, **attrs: Any
) -> Value:
    """Writes a grouped convolution as one convolution for each group."""
    channels_per_group = op.size(weight, 1)
    filters_per_group = op.Div(op.size(weight, 0), group)

    def chunk(whole: Value, index: int, size: Value, axis: int) -> Value:
        return op.Slice(whole, op.Mul(size, index), op.Mul(size, index + 1), [axis])

    results = []
    for index in range(group):
        group_x = chunk(x, index, channels_per_group, axis=1)
        group_weight = chunk(weight, index, filters_per_group, axis=0)
        group_bias = None if bias is None else chunk(bias, index, filters_per_group, axis=0)
        results.append(op.Conv(group_x, group_weight, group_bias, **attrs))
    return op.Concat(*results, axis=1)


def dilation_as_zeros(op: LoweringBuilder, x: Value, weight: Value, bias: Value | None = None, **attrs: Any) -> Value:
    """Removes a dilation by writing its gaps into the kernel as zeros."""
    window = Window.from_attributes(attrs)
    with_gaps = _interleave_zeros(op, weight, window.dilations)
    weight = op.Slice(with_gaps, window.zeros, window.span, window.axes)  # No zeros follow the last tap.
    attrs.pop("dilations", None)
    attrs["kernel_shape"] = window.span.tolist()
    return op.call(op.op_type, x, weight, bias, **attrs)


def _interleave_zeros(op: LoweringBuilder, x: Value, steps: np.ndarray) -> Value:
    """Puts step - 1 zeros after each element, along each spatial axis. With step 2, [a, b] becomes [a, 0, b, 0]."""
    for axis, step in enumerate(steps.tolist(), start=2):
        if step > 1:
            padded = op.Pad(op.Unsqueeze(x, [axis + 1]), [0, step - 1], None, [axis + 1])
            sizes = op.sizes(padded)
            x = op.Reshape(padded, op.shape(*sizes[:axis], op.Mul(sizes[axis], step), *sizes[axis + 2 :]))
    return x


@decomposes("ConvTranspose")
def conv_transpose_as_conv(
    op: LoweringBuilder, x: Value, weight: Value, bias: Value | None = None, *, group: int = 1, **attrs: Any
) -> Value:
    """Spreads the input out by the strides, and convolves it with the mirrored kernel."""
    window = Window.from_attributes(attrs)
    kernel_shape = window.kernel.tolist()
    weight = _mirror_kernel(op, weight, kernel_shape, group)
    x = _interleave_zeros(op, x, window.strides)
    before = window.span - 1 - window.before
    # The stride - 1 zeros after the last element are padding already.
    after = window.span - window.strides - window.after + attrs.get("output_padding", 0)
    if min(*before, *after) < 0:  # Conv takes no negative padding, so that is cropped off.
        x = op.Slice(x, np.maximum(-before, 0), np.where(after < 0, after, END), window.axes)
    pads = np.maximum([*before, *after], 0).tolist()
    dilations = window.dilations.tolist()
    return op.Conv(x, weight, bias, group=group, kernel_shape=kernel_shape, dilations=dilations, pads=pads)


def _mirror_kernel(op: LoweringBuilder, weight: Value, kernel_shape: list[int], group: int) -> Value:
    """Turns weights [in, out / group, ...] into [out, in / group, ...], with every spatial axis reversed."""
    in_channels, out_per_group, *_ = op.sizes(weight)
    in_per_group = op.Div(in_channels, group)
    grouped = op.Reshape(weight, op.shape(group, in_per_group, out_per_group, -1))
    mirrored = flip(op, op.Transpose(grouped, perm=[0, 2, 1, 3]), axis=3)
    return op.Reshape(mirrored, op.shape(-1, in_per_group, *kernel_shape))


def padded_first(op: LoweringBuilder, x: Value, *others: Value | None, **attrs: Any) -> Value:
    """Moves the padding of a Conv into a Pad in front of it."""
    axes = Window.from_attributes(attrs).axes
    pads = attrs.pop("pads")
    return op.Conv(op.Pad(x, pads, None, axes), *others, **attrs)


def cropped_afterwards(op: LoweringBuilder, x: Value, *others: Value | None, **attrs: Any) -> Value:
    """Moves the padding of a ConvTranspose, which is what it cuts off its result, into a Slice after it."""
    window = Window.from_attributes(attrs)
    growth_at_end = np.array(attrs.pop("output_padding", window.zeros)) - window.after
    attrs.pop("pads", None)
    uncropped = op.ConvTranspose(x, *others, **attrs, output_padding=np.maximum(growth_at_end, 0).tolist())
    ends = np.where(growth_at_end < 0, growth_at_end, END)
    return op.Slice(uncropped, window.before, ends, window.axes)


def strided_afterwards(op: LoweringBuilder, x: Value, *others: Value | None, **attrs: Any) -> Value:
    """Convolves with stride 1, and keeps only the positions that the strides reach."""
    window = Window.from_attributes(attrs)
    attrs.pop("strides", None)
    dense = op.Conv(x, *others, **attrs)
    return op.Slice(dense, window.zeros, [END] * len(window.axes), window.axes, window.strides)
