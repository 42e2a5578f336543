"""Recognizes a module in another process, by three checksums that a file can store.

A script may hold a teacher and a student of one class, or a dozen `Sequential`s. `replay` has to tell which of them a
file was made from, and to notice when the script has loaded other weights.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from torchferry.compat import module_tensors
from torchferry.sources import methods

#: Their text is the same in every process.
_SETTING_TYPES = (bool, int, float, str)
#: A tensor is read in pieces of this many elements, which stay in the processor's cache.
_PIECE_ELEMENTS = 2**16


class Likeness(NamedTuple):
    """In what two modules are equal. It sorts higher, the more alike they are."""

    weights: bool
    layers: bool
    settings: bool


class Fingerprint(NamedTuple):
    """Three CRC-32s. They catch a mix-up, and are no proof against a forgery."""

    #: Of the classes of its layers, and the shapes of their parameters.
    layers: int
    #: Of the values of its parameters and saved buffers.
    weights: int
    #: Of its layers' other tensors, and the numbers and strings among their attributes.
    settings: int

    def likeness(self, other: Fingerprint) -> Likeness:
        return Likeness(self.weights == other.weights, self.layers == other.layers, self.settings == other.settings)


class Stamp(NamedTuple):
    """Tells whether a living module has changed. It is quick enough to take for each call, unlike a fingerprint."""

    weights: list[Any]
    settings: list[Any]
    modes: list[bool]


def stamp(model: Module) -> Stamp:
    layers = list(model.modules())
    return Stamp(
        weights=[_tensor_stamp(weight) for weight in _weights(model, in_eval_mode=False)],
        settings=[repr(list(_settings(layer, _tensor_stamp))) for layer in layers],
        modes=[getattr(layer, "training", False) for layer in layers],
    )


def _tensor_stamp(tensor: torch.Tensor) -> tuple[int, int, str]:
    """A write through `.data`, as in a swap for averaged weights, is not counted. So one value is looked at too."""
    first = None
    if _is_plain(tensor) and tensor.layout == torch.strided and tensor.numel():
        first = tensor.detach()[(0,) * tensor.dim()].item()
    return id(tensor), module_tensors.write_count(tensor), repr(first)


def of(model: Module, in_eval_mode: bool = False) -> Fingerprint:
    """`in_eval_mode` takes the module as `eval()` would leave it, which is how it is converted."""
    layers = list(model.modules())
    shapes = [tuple(parameter.shape) for parameter in model.parameters() if not torch.nn.parameter.is_lazy(parameter)]
    structure = repr([[methods.class_name(layer) for layer in layers], shapes])
    weights = _weights(model, in_eval_mode)
    settings = repr([list(_settings(layer, lambda tensor: checksum([tensor]))) for layer in layers])
    return Fingerprint(zlib.crc32(structure.encode()), checksum(weights), zlib.crc32(settings.encode()))


def checksum(tensors: Iterable[torch.Tensor]) -> int:
    """Floats count as float32, so that a model which was only widened keeps its checksum."""
    total = 0
    for tensor in tensors:
        if not _is_plain(tensor):
            continue
        values = tensor.detach().cpu().to_dense()
        if values.is_quantized:
            values = values.dequantize()
        dtype = torch.float32 if values.is_floating_point() else values.dtype
        # NumPy gets copies. torch counts a view for NumPy as a write, so a snapshot could no longer share the memory.
        for piece in values.reshape(-1).split(_PIECE_ELEMENTS):
            copy = piece.to(dtype, copy=True, memory_format=torch.contiguous_format)
            total = zlib.crc32(copy.numpy(force=True).data, total)
    return total


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not (tensor.is_meta or tensor.is_nested)


def _weights(model: Module, in_eval_mode: bool) -> list[torch.Tensor]:
    buffers = [buffer for layer in model.modules() for buffer in _used_buffers(layer, in_eval_mode)]
    return [*model.parameters(), *buffers]


def _used_buffers(layer: Module, in_eval_mode: bool) -> list[torch.Tensor]:
    """A normalization layer that goes by each input's statistics keeps changing its own, and does not read them."""
    if hasattr(layer, "track_running_stats"):
        is_training = layer.training and not in_eval_mode
        if is_training or not layer.track_running_stats:
            return []
    return module_tensors.persistent_buffers(layer)


def _settings(layer: Module, describe: Callable[[torch.Tensor], Any]) -> Iterator[tuple[str, Any]]:
    saved = set(map(id, module_tensors.persistent_buffers(layer)))
    unsaved = {name: buffer for name, buffer in layer.named_buffers(recurse=False) if id(buffer) not in saved}
    for name, value in (vars(layer) | unsaved).items():
        if name == "training" or name.startswith("_"):
            continue
        if _is_setting(value):
            yield name, value
        elif type(value) is torch.Tensor:
            yield name, describe(value)


def _is_setting(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(type(item) in _SETTING_TYPES for item in value)
    return type(value) in _SETTING_TYPES
