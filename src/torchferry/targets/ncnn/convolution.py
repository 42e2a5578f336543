"""Rules for convolutions: plain, transposed and deformable.

Where one element of the batch is several images, those become the depth of a volume, with a kernel that is one deep.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchferry.lower.builder import NoEquivalent
from torchferry.lower.convolution import Window
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Sym
from torchferry.targets.ncnn import batch, movement, products, slicing, tensors
from torchferry.targets.ncnn.elementwise import binary
from torchferry.targets.ncnn.images import as_images, one_image, per_axis, window_counts, window_parameters
from torchferry.targets.ncnn.movement import as_tensor
from torchferry.targets.ncnn.network import Blob, Network, is_fixed, rules
from torchferry.targets.ncnn.tensors import Operand, Tensor


def _constant(operand: Operand, name: str) -> np.ndarray:
    if isinstance(operand, Tensor):
        raise NoEquivalent(f"its '{name}' must be a constant")
    return operand


@rules("Conv", "ConvTranspose")
def convolution(net: Network, x: Operand, weight: Operand, bias: Operand | None = None, **attrs: Any) -> Tensor:
    x = as_images(net, x)
    window = Window.from_attributes(attrs)
    group = attrs.get("group", 1)
    if x.ndim == 4 and x.shape[0] != 1:
        return _convolve_as_volume(net, x, _constant(weight, "weight"), bias, window, attrs)
    image = one_image(net, x)
    if net.op_type == "ConvTranspose":
        blob = _deconvolve(net, image, _constant(weight, "weight"), bias, window, attrs)
    elif isinstance(weight, Tensor) or isinstance(bias, Tensor):
        blob = _convolve_with_blobs(net, image, weight, bias, window, group)
    elif set(x.shape[2:]) | set(weight.shape[2:]) | {group} == {1} and not window.is_padded:
        vector = products.linear(net, x.blob, 1, weight.reshape(weight.shape[:2]), bias)
        return x.holding(vector, x.with_size(1, len(weight)))
    else:
        sizes = window_counts(image.shape[1:], window)
        if x.ndim == 4:
            weight = _fit_dilated_kernel(weight, window, image.shape[1:])
        blob = _add_convolution(net, "Convolution", [image], weight, bias, window, group, sizes)
    return x.holding(blob, (1, *blob.shape))


def _fit_dilated_kernel(weight: np.ndarray, window: Window, sizes: Sequence[Sym]) -> np.ndarray:
    """Returns the weight to use where the dilation may be larger than the result, and changes the window to match.

    Without `use_packing_layout`, ncnn crashes on such a convolution if it is the same along both axes. Taps that see
    only padding are dropped, which is also faster. If the kernel is square even then, it gets a column of zeros.
    """
    if not _may_exceed_result(window, sizes):
        return weight
    for axis, size in enumerate(sizes):
        if is_fixed([size]):
            weight = _without_idle_taps(weight, window, axis, size)
    return np.pad(weight, [(0, 0), (0, 0), (0, 0), (0, _make_oblong(window))])


def _may_exceed_result(window: Window, sizes: Sequence[Sym]) -> bool:
    """Whether both axes have one dilation and no stride, and that dilation may be larger than the result."""
    smallest = min(sym.bounds(count)[0] for count in window_counts(sizes, window))
    dilation = window.dilations[0]
    return bool(dilation > max(smallest, 1) and dilation == window.dilations[1] and (window.strides == 1).all())


def _make_oblong(window: Window) -> int:
    """Widens a square, dilated window. Returns how many columns of zeros the weight then needs."""
    window.dilations[window.kernel == 1] = 1
    if window.kernel[0] != window.kernel[1] or window.kernel[0] == 1:
        return 0
    window.kernel[1] += 1
    window.after[1] += window.dilations[1]
    return 1


def _without_idle_taps(weight: np.ndarray, window: Window, axis: int, size: int) -> np.ndarray:
    """Drops as many at both ends. The stride is 1."""
    dilation = window.dilations[axis]
    first_positions = np.arange(window.kernel[axis]) * dilation - window.before[axis]
    last_positions = first_positions + size + window.before[axis] + window.after[axis] - window.span[axis]
    margin = min(window.before[axis], window.after[axis], (window.span[axis] - 1) // 2)
    idle = min((last_positions < 0).sum(), (first_positions >= size).sum(), margin // dilation)
    window.kernel[axis] -= 2 * idle
    window.before[axis] -= idle * dilation
    window.after[axis] -= idle * dilation
    return weight.take(range(idle, idle + window.kernel[axis]), axis + 2)


def _add_convolution(
    net: Network,
    kind: str,
    blobs: Sequence[Blob],
    weight: np.ndarray,
    bias: Operand | None,
    window: Window,
    group: int,
    sizes: Sequence[Sym],
    **parameters: int,
) -> Blob:
    """Every layer gets a bias, into which `fusions.py` can fold."""
    layer_type = kind
    if group > 1:
        layer_type += "DepthWise"
        parameters["group"] = group
    if len(sizes) == 3:
        layer_type += "3D"
    parameters |= window_parameters(window) | per_axis(dilation=window.dilations)
    parameters |= {"num_output": len(weight), "bias_term": 1, "weight_data_size": weight.size}
    weights = [weight, np.zeros(len(weight)) if bias is None else _constant(bias, "bias")]
    return net.add(layer_type, blobs, (len(weight), *sizes), weights, **parameters)


def _deconvolve(
    net: Network, image: Blob, weight: np.ndarray, bias: Operand | None, window: Window, attrs: dict[str, Any]
) -> Blob:
    """Within each group, ONNX has the input channels first, and ncnn the output channels."""
    group = attrs.get("group", 1)
    by_group = weight.reshape(group, -1, *weight.shape[1:]).swapaxes(1, 2)
    weight = by_group.reshape(-1, *by_group.shape[2:])
    extra = np.array(attrs.get("output_padding", window.zeros))
    margins = (window.span - window.strides + extra - window.before - window.after).tolist()
    scaled = map(sym.mul, image.shape[1:], window.strides.tolist())
    sizes = list(map(sym.add, scaled, margins))
    parameters = per_axis(output_pad=extra)
    return _add_convolution(net, "Deconvolution", [image], weight, bias, window, group, sizes, **parameters)


def _convolve_with_blobs(
    net: Network, image: Blob, weight: Operand, bias: Operand | None, window: Window, group: int
) -> Blob:
    """For weights that are computed at run time."""
    operands = [as_tensor(net, each) for each in (weight, bias) if each is not None]
    for each in operands:
        batch.require_apart(each, range(each.ndim))
    if weight.ndim != 4:
        raise NoEquivalent("its 'weight' must be a constant")
    if _may_exceed_result(window, image.shape[1:]) and _make_oblong(window):  # See `_fit_dilated_kernel`.
        operands[0] = slicing.pad_image(net, operands[0], (0, 0), (0, 1), "constant", 0.0)
    blobs = [image, *(tensors.view(net, each.blob, each.shape) for each in operands)]
    parameters = window_parameters(window) | per_axis(dilation=window.dilations)
    parameters |= {"num_output": weight.shape[0], "bias_term": int(bias is not None), "dynamic_weight": 1}
    movement.require_fixed(weight.shape, "the shape of its weight")
    shape = (weight.shape[0], *window_counts(image.shape[1:], window))
    if group == 1:
        return net.add("Convolution", blobs, shape, **parameters)
    return net.add("ConvolutionDepthWise", blobs, shape, group=group, **parameters)


def _convolve_as_volume(
    net: Network, x: Tensor, weight: np.ndarray, bias: Operand | None, window: Window, attrs: dict[str, Any]
) -> Tensor:
    volume = movement.transpose(net, Tensor(x.blob, x.shape), perm=[1, 0, 2, 3]).with_rank(5)
    volume_attrs = {
        "group": attrs.get("group", 1),
        "kernel_shape": [1, *window.kernel],
        "strides": [1, *window.strides],
        "dilations": [1, *window.dilations],
        "pads": [0, *window.before, 0, *window.after],
        "output_padding": [0, *attrs.get("output_padding", window.zeros)],
    }
    result = convolution(net, volume, weight[:, :, None], bias, **volume_attrs)
    frames = movement.transpose(net, Tensor(result.blob, result.shape[1:]), perm=[1, 0, 2, 3])
    return x.holding(frames.blob, frames.shape)


@rules("DeformConv")
def deformable_convolution(
    net: Network,
    x: Operand,
    weight: Operand,
    offset: Operand,
    bias: Operand | None = None,
    mask: Operand | None = None,
    **attrs: Any,
) -> Tensor:
    """The layer has no groups of either kind. So weights are zero across groups, and offset groups are summed."""
    position = batch.common_position(each for each in (x, offset, mask) if each is not None)
    images = [
        as_images(net, batch.for_one_element(net, each, position)) for each in (x, offset, mask) if each is not None
    ]
    dense = _without_groups(_constant(weight, "weight"), attrs.get("group", 1))
    window = Window.from_attributes(attrs | {"kernel_shape": dense.shape[2:]})
    sizes = window_counts(images[0].shape[2:], window)
    count = attrs.get("offset_group", 1)
    total = None
    for index, part in enumerate(np.split(dense, count, axis=1)):
        blobs = [one_image(net, _channel_group(net, image, index, count)) for image in images]
        blob = _add_convolution(net, "DeformableConv2D", blobs, part, None if index else bias, window, 1, sizes)
        result = Tensor(blob, (1, *blob.shape), position)
        total = result if total is None else binary(net, "Add", total, result)
    assert total is not None
    return total


def _without_groups(weight: np.ndarray, group: int) -> np.ndarray:
    outputs, inputs, *kernel = weight.shape
    by_group = weight.reshape(group, -1, 1, inputs, *kernel)
    return (by_group * np.eye(group).reshape(group, 1, group, 1, 1, 1)).reshape(outputs, -1, *kernel)


def _channel_group(net: Network, x: Tensor, index: int, count: int) -> Tensor:
    size = sym.floordiv(x.shape[1], count)
    return slicing.crop(net, x, 1, sym.mul(index, size), size)
