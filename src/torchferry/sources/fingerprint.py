"""Recognizes a module in another process, by three checksums that a file can store.

A script may hold a teacher and a student of one class, or a dozen `Sequential`s. `replay` has to tell which of them a
file was made from, and to notice when the script has loaded other weights.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from torchferry.compat import module_tensors
from torchferry.sources import methods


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
    #: Of the numbers and strings among its layers' attributes.
    settings: int

    def likeness(self, other: Fingerprint) -> Likeness:
        return Likeness(self.weights == other.weights, self.layers == other.layers, self.settings == other.settings)


def of(model: Module, in_eval_mode: bool = False) -> Fingerprint:
    """`in_eval_mode` takes the module as `eval()` would leave it, which is how it is converted."""
    layers = list(model.modules())
    shapes = [tuple(parameter.shape) for parameter in model.parameters() if not torch.nn.parameter.is_lazy(parameter)]
    structure = repr([[methods.class_name(layer) for layer in layers], shapes])
    weights = [*model.parameters(), *(buffer for layer in layers for buffer in _used_buffers(layer, in_eval_mode))]
    settings = repr([list(_settings(layer)) for layer in layers])
    return Fingerprint(zlib.crc32(structure.encode()), checksum(weights), zlib.crc32(settings.encode()))


def checksum(tensors: Iterable[torch.Tensor]) -> int:
    """Floats count as float32, so that a model which was only widened keeps its checksum."""
    total = 0
    for tensor in tensors:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not (tensor.is_meta or tensor.is_nested)
        if not is_plain:
            continue
        values = tensor.detach().cpu().to_dense()
        if values.is_quantized:
            values = values.dequantize()
        if values.is_floating_point():
            values = values.float()
        total = zlib.crc32(values.contiguous().numpy(force=True).reshape(-1).view("uint8").data, total)
    return total


def _used_buffers(layer: Module, in_eval_mode: bool) -> list[torch.Tensor]:
    """A normalization layer that goes by each input's statistics keeps changing its own, and does not read them."""
    if hasattr(layer, "track_running_stats"):
        is_training = layer.training and not in_eval_mode
        if is_training or not layer.track_running_stats:
            return []
    return module_tensors.persistent_buffers(layer)


def _settings(layer: Module) -> Iterator[tuple[str, Any]]:
    for name, value in vars(layer).items():
        if type(value) in (bool, int, float, str) and name != "training" and not name.startswith("_"):
            yield name, value
