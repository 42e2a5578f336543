"""Convolutions and pooling windows in forms that engines lack."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchferry.graph.builder import Value, constant_value
from torchferry.lower.reductions import END, flipped
from torchferry.lower.rules import LoweringBuilder, decomposes


@dataclass
class Window:
    """Each is an array over the spatial axes."""

    kernel: np.ndarray
    strides: np.ndarray
    dilations: np.ndarray
    before: np.ndarray
    after: np.ndarray

    @classmethod
    def of(cls, attrs: Mapping[str, Any]) -> Window:
        rank = len(attrs["kernel_shape"])
        steps = (np.array(attrs.get(name, [1] * rank)) for name in ("strides", "dilations"))
        return cls(np.array(attrs["kernel_shape"]), *steps, *np.reshape(attrs.get("pads", [0] * 2 * rank), (2, rank)))

    @property
    def span(self) -> np.ndarray:
        return (self.kernel - 1) * self.dilations + 1

    @property
    def axes(self) -> list[int]:
        return list(range(2, 2 + len(self.kernel)))

    @property
    def is_padded(self) -> bool:
        return bool(self.before.any() or self.after.any())


def spelled_out(op: LoweringBuilder, x: Value, *others: Value | None, **attrs: Any) -> Any:
    """With its kernel's shape and its padding as numbers, whatever attributes implied them."""
    if "kernel_shape" not in attrs and others[0]:
        attrs["kernel_shape"] = op.fixed(op.shape(*op.sizes(others[0])[2:]), "kernel's shape")
    mode, wanted, window = attrs.pop("auto_pad", "NOTSET"), attrs.pop("output_shape", None), Window.of(attrs)
    if mode in ("NOTSET", "VALID") and wanted is None:
        return op.call(op.op_type, x, *others, outputs=op.count, **attrs)
    sizes = op.shape(*op.sizes(x)[2:])
    if op.op_type == "ConvTranspose":
        reach = window.span - window.strides + attrs.get("output_padding", 0)
        total = (
            op.Add(op.Sub(op.Mul(sizes, window.strides), wanted[-len(reach) :]), reach) if wanted else op.shape(*reach)
        )
    else:
        last = op.Mod(op.Sub(sizes, 1), window.strides) if window.strides.max() > 1 else op.shape(*0 * window.span)
        total = op.Max(op.Sub(window.span - 1, last), 0)
    half = op.Div(op.Max(total, 0), 2)
    before = half if mode == "SAME_UPPER" else op.Sub(op.Max(total, 0), half)
    pads = op.Concat(before, op.Sub(total, before), axis=0)
    if constant_value(pads) is None and op.op_type in ("Conv", "MaxPool"):
        x = op.Pad(x, pads, None if op.op_type == "Conv" else -np.inf, window.axes)
    else:
        attrs["pads"] = op.fixed(pads, "padding")
    attrs.pop("ceil_mode", None)
    return op.call(op.op_type, x, *others, outputs=op.count, **attrs)


def in_two_dimensions(
    op: LoweringBuilder, x: Value, w: Value | None = None, bias: Value | None = None, **attrs: Any
) -> Value:
    """A signal is an image of one row."""
    for name, first in ("kernel_shape", 1), ("strides", 1), ("dilations", 1), ("output_padding", 0):
        attrs |= {name: [first, *attrs[name]]} if name in attrs else {}
    before, after = attrs.pop("pads", (0, 0))
    images = (each and op.Unsqueeze(each, [2]) for each in (x, w))
    return op.Squeeze(op.call(op.op_type, *images, bias, pads=[0, before, 0, after], **attrs), [2])


def group_by_group(
    op: LoweringBuilder, x: Value, w: Value, bias: Value | None = None, *, group: int, **attrs: Any
) -> Value:
    width, count = op.size(w, 1), op.Div(op.size(w, 0), group)

    def part(whole: Value, size: Value, index: int, axis: int) -> Value:
        return op.Slice(whole, op.Mul(size, index), op.Mul(size, index + 1), [axis])

    parts = [
        op.Conv(part(x, width, i, 1), part(w, count, i, 0), bias and part(bias, count, i, 0), **attrs)
        for i in range(group)
    ]
    return op.Concat(*parts, axis=1)


def undilated(op: LoweringBuilder, x: Value, w: Value, bias: Value | None = None, **attrs: Any) -> Value:
    """With the zeros between its taps written into the kernel."""
    window, rest = Window.of(attrs), {name: value for name, value in attrs.items() if name != "dilations"}
    wide = op.Slice(_spread(op, w, window.dilations), 0 * window.span, window.span, window.axes)
    return op.call(op.op_type, x, wide, bias, **rest | {"kernel_shape": window.span.tolist()})


def _spread(op: LoweringBuilder, x: Value, steps: Sequence[int] | np.ndarray) -> Value:
    """Each element along the spatial axes, followed by zeros up to the next step."""
    for axis, step in enumerate(map(int, steps), 2):
        if step > 1:
            apart = op.Pad(op.Unsqueeze(x, [axis + 1]), [0, step - 1], None, [axis + 1])
            sizes = op.sizes(apart)
            merged = op.shape(*sizes[:axis], op.Mul(sizes[axis], step), *sizes[axis + 2 :])
            x = op.Reshape(apart, merged)
    return x


@decomposes("ConvTranspose")
def transposed_as_plain(
    op: LoweringBuilder, x: Value, w: Value, bias: Value | None = None, *, group: int = 1, **attrs: Any
) -> Value:
    """A plain convolution of the spread-out input, with the kernel turned round."""
    window, (inputs, outputs, *_) = Window.of(attrs), op.sizes(w)
    kernel, per_group = window.kernel.tolist(), op.Div(inputs, group)
    w = op.Reshape(w, op.shape(group, per_group, outputs, -1))
    w = op.Reshape(flipped(op, op.Transpose(w, perm=[0, 2, 1, 3]), 3), op.shape(-1, per_group, *kernel))
    before = window.span - 1 - window.before
    after = window.span - window.strides - window.after + attrs.get("output_padding", 0)
    x = _spread(op, x, window.strides)
    if min(*before, *after) < 0:
        x = op.Slice(x, np.maximum(-before, 0), np.where(after < 0, after, END), window.axes)
    pads = np.maximum([*before, *after], 0).tolist()
    return op.Conv(x, w, bias, group=group, kernel_shape=kernel, dilations=window.dilations.tolist(), pads=pads)


def padded_first(op: LoweringBuilder, x: Value, *others: Value | None, **attrs: Any) -> Value:
    axes = Window.of(attrs).axes
    return op.Conv(op.Pad(x, attrs.pop("pads"), None, axes), *others, **attrs)


def cropped_afterwards(op: LoweringBuilder, x: Value, *others: Value | None, **attrs: Any) -> Value:
    """The padding of a transposed convolution is what it cuts off its result."""
    window = Window.of(attrs)
    extra = np.array(attrs.pop("output_padding", 0 * window.span)) - window.after
    attrs |= {"pads": None, "output_padding": np.maximum(extra, 0).tolist()}
    return op.Slice(op.ConvTranspose(x, *others, **attrs), window.before, np.where(extra < 0, extra, END), window.axes)


def strided_afterwards(op: LoweringBuilder, x: Value, *others: Value | None, **attrs: Any) -> Value:
    window = Window.of(attrs)
    dense = op.Conv(x, *others, **attrs | {"strides": None})
    return op.Slice(dense, 0 * window.span, [END] * len(window.span), window.axes, window.strides)
