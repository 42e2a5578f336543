"""Proposes the shapes that a model's inputs may have, from its first layers and from the names of its parameters.

A first `Conv2d(15, 96)` suggests images of 15 channels. It may also follow a step that stacks pixels or appends a noise
map, so 3 channels and 1 are proposed too. `examples.py` tries the proposals.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

#: In a form, these stand for the size of the batch, and for a side or a length that is yet to be found.
BATCH = -1
SIZE = -2
#: The order of a model's children need not be that of its calls, so this many layers are looked at.
_FIRST_LAYERS = 4
#: The most channels that an image or a recording usually has.
_FEW_CHANNELS = 4
_MAX_FORMS = 300
_SIZE_NAME = re.compile(
    r"(img|image|input|in)_?(size|shape|resolution|dim)|resolution|(block|seq|context)_(size|len\w*)"
)

_IMAGE_SIDES = (64, 128, 224, 256, 32, 28, 96, 112, 160, 192, 299, 320, 384, 416, 448, 512, 48, 16, 8, 640)
_VOLUME_SIDES = (32, 16, 64, 96, 112, 128, 8)
_LENGTHS = (32, 16, 64, 128, 8, 4, 100, 256, 512, 1024, 3000, 16000)
_WAVEFORM_LENGTHS = (16000, 16384, 1024, 32000, 44100, 65536, 256, 128)
#: A classifier takes most sizes, and this is the one that most were trained on.
_CLASSIFIER_SIDE = 224


class Form(NamedTuple):
    """The shape and dtype of one input."""

    shape: tuple[int, ...]
    dtype: str = "float32"

    def sized(self, batch: int, size: int) -> tuple[int, ...]:
        return tuple({BATCH: batch, SIZE: size}.get(side, side) for side in self.shape)


def layers_with_weights(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [module for module in model.modules() if any(own.dim() > 1 for own in module.parameters(recurse=False))]


def input_width(layer: torch.nn.Module) -> int | None:
    """How many channels or features a layer takes."""
    for name in ("in_channels", "in_features", "input_size", "in_channel"):
        if type(getattr(layer, name, None)) is int:
            return getattr(layer, name)
    if isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag) or torch.nn.parameter.is_lazy(_weight(layer)):
        return None
    return _weight(layer).shape[1]


def _weight(layer: torch.nn.Module) -> torch.Tensor:
    return next(own for own in layer.parameters(recurse=False) if own.dim() > 1)


def proposals(model: torch.nn.Module, names: Sequence[str]) -> list[tuple[Form, ...]]:
    """Forms for the parameters with these names, the likeliest first."""
    layers = layers_with_weights(model)
    # The model's own parameters, such as a position embedding, come first and say the least.
    first = sorted(layers, key=lambda layer: layer is model)[:_FIRST_LAYERS]
    first += [layer for layer in layers if _weight(layer).dim() > 2][:1]
    is_sequential = any(
        re.search("attention|attn|rnn|lstm|gru", type(each).__name__.lower()) for each in model.modules()
    )
    ranked = [form for layer in first for form in enumerate(_forms_for(layer, len(names) > 1, is_sequential))]
    leading = list(dict.fromkeys(form for _, form in sorted(ranked, key=lambda entry: entry[0] > 2)))
    widths = [width for width in map(input_width, first) if width]
    found: list[tuple[Form, ...]] = []
    for form in leading:
        further = [_further_forms(name, names[0], form, leading, widths) for name in names[1:]]
        found += itertools.islice(itertools.product([form], *further), _MAX_FORMS // 4)
    return found[:_MAX_FORMS]


def _forms_for(layer: torch.nn.Module, has_further_inputs: bool, is_sequential: bool) -> Iterator[Form]:
    width = input_width(layer)
    if isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag):
        yield from (Form((BATCH, SIZE), "int64"), Form((BATCH,), "int64"))
        return
    spatial_axes = _weight(layer).dim() - 2
    if width is None:
        yield Form((BATCH, 3, *[SIZE] * spatial_axes))
    elif spatial_axes == 0:
        vectors = [Form((BATCH, width)), Form((BATCH, SIZE, width))]
        yield from vectors[::-1] if is_sequential else vectors
        yield from (Form((BATCH, channels, SIZE, SIZE)) for channels in (3, 1))
        yield from (Form((BATCH, width, SIZE)), Form((BATCH, SIZE)))
    elif spatial_axes == 1:
        yield from (Form((BATCH, width, SIZE)), Form((BATCH, SIZE, width)), Form((BATCH, SIZE)))
        yield from (Form((BATCH, channels, SIZE)) for channels in (1, 2))
    else:
        if getattr(layer, "transposed", False):  # a generator starts from a vector
            yield from (Form((BATCH, width, *[1] * spatial_axes)), Form((BATCH, width)))
        channels = [width, 3, 1, *(width // square for square in (4, 16) if not width % square)]
        if has_further_inputs and width > _FEW_CHANNELS:  # the others are probably stacked on the first
            channels = [3, 1, *channels]
        yield from (Form((BATCH, count, *[SIZE] * spatial_axes)) for count in dict.fromkeys(channels))
        yield from (Form((BATCH, SIZE, SIZE, width)), Form((BATCH, SIZE, SIZE)), Form((BATCH, SIZE)))
        yield from (Form((BATCH, frames, 3, SIZE, SIZE)) for frames in (5, width // 3) if frames)


def _further_forms(
    name: str, first_name: str, first: Form, leading: Sequence[Form], widths: Sequence[int]
) -> list[Form]:
    """A further input is most often a number for each sample, such as a noise level, or another like the first."""
    rank = len(first.shape)
    numbers = [Form((BATCH,)), Form((BATCH,), "int64"), Form((BATCH, 1)), Form((BATCH, *[1] * (rank - 1)))]
    alike = [first]
    if rank > 2:
        alike += [Form((BATCH, 1, *first.shape[2:])), Form((BATCH, SIZE), "bool")]
        missing = [width - first.shape[1] for width in widths[:1] if width > first.shape[1] > 0]
        alike += [Form((BATCH, count, *rest)) for count in missing for rest in ((), first.shape[2:])]
    is_twin = re.sub(r"\d|_?(left|right|[abxy])$", "", name) == re.sub(r"\d|_?(left|right|[abxy])$", "", first_name)
    forms = [*alike, *numbers] if is_twin or "mask" in name else [*numbers, *alike]
    return list(dict.fromkeys([*forms, *leading[:3], *(Form((BATCH, width)) for width in widths)]))


def sizes_for(forms: Sequence[Form], model: torch.nn.Module, prefers_small: bool) -> list[int]:
    """The sizes to try, in order. A size that the model itself names is the likeliest to be wanted."""
    shape = forms[0].shape
    usual: Sequence[int] = {1: _LENGTHS, 2: _IMAGE_SIDES, 3: _VOLUME_SIDES}.get(shape.count(SIZE), _LENGTHS[:1])
    is_few_channels = math.prod(side for side in shape if side > 0) <= 2
    if shape.count(SIZE) == 1 and forms[0].dtype == "float32" and is_few_channels:
        usual = _WAVEFORM_LENGTHS
    named = list(_named_sizes(model))
    if shape.count(SIZE) == 2 and isinstance(layers_with_weights(model)[-1], torch.nn.Linear):
        named.append(_CLASSIFIER_SIDE)
    if prefers_small or shape.count(SIZE) == 1:
        return list(dict.fromkeys([usual[0], *named, *usual]))
    return list(dict.fromkeys([*named, *usual]))


def _named_sizes(model: torch.nn.Module) -> Iterator[int]:
    for owner in (model, *model.children()):
        attributes: dict[str, Any] = vars(owner) | vars(owner).get("pretrained_cfg", {})
        for name, value in attributes.items():
            if _SIZE_NAME.fullmatch(name):
                side = value[-1] if isinstance(value, list | tuple) and value else value
                if type(side) is int and side > _FEW_CHANNELS:
                    yield side
