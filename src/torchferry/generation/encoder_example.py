"""The example input of an encoder, and its dynamic axes: for text, for sound and for pictures."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry.core.arrays import Feed
from torchferry.core.errors import MissingArgumentsError, UsageError
from torchferry.generation import folder, own_generate
from torchferry.generation.prompts import PromptMaker
from torchferry.options.inputs import Arguments
from torchferry.sources.inputs import images
from torchferry.sources.inputs.images import ImagePreprocessing

#: The seconds of two sounds. An axis on which their features differ is that of time.
_DURATIONS = (1.0, 1.5)
_TEXT_SHAPE = (2, 9)
#: Without a feature extractor, a config says only how many frames are left after the encoder's strides.
_STRIDES = (2, 1, 4)


class EncoderExample(NamedTuple):
    """The input on which an encoder is traced, and the axes of it that may vary."""

    feed: Feed
    #: As `convert` takes it.
    dynamic: dict[str, dict[int, str]]


def of_text(maker: PromptMaker) -> EncoderExample:
    """The second row is padded on the right."""
    mask = np.ones(_TEXT_SHAPE, np.int64)
    mask[1, -3:] = 0
    feed = {"input_ids": maker.tokens(*_TEXT_SHAPE), "attention_mask": mask}
    return EncoderExample(feed, {name: {0: folder.BATCH, 1: folder.ENCODER_LENGTH} for name in feed})


def of_signal(model: Any, given: Any, extractor: Any, preprocessing: ImagePreprocessing) -> EncoderExample:
    """The example is the user's, else what the repo's own processor makes, else one of the size in the config."""
    name = model.main_input_name
    axes = {0: folder.BATCH}
    if given is not None:
        array = _only_input(images.read_files(given, lambda _, path: preprocessing.read(path)), name)
    elif extractor is None:
        array = _of_configured_size(model)
    elif name == "pixel_values":
        array = np.asarray(extractor(images=_noise_picture(), return_tensors="pt")[name])
    else:
        array, longer = (_features_of_noise(extractor, name, seconds) for seconds in _DURATIONS)
        axes |= {axis: "frames" for axis, size in enumerate(array.shape) if size != longer.shape[axis]}
    return EncoderExample({name: array}, {name: axes})


def _only_input(given: Any, name: str) -> np.ndarray:
    values = [given]
    if isinstance(given, Arguments):
        values = [*given.args, *given.kwargs.values()]
    elif isinstance(given, dict):
        values = list(given.values())
    elif isinstance(given, tuple):
        values = list(given)
    if len(values) != 1 or not isinstance(values[0], np.ndarray | torch.Tensor):
        raise UsageError(f"With --generate, the example is one tensor, the encoder's {name}.")
    return torch.as_tensor(values[0]).float().numpy(force=True)


def _noise_picture() -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)


def _features_of_noise(extractor: Any, name: str, seconds: float) -> np.ndarray:
    rate = extractor.sampling_rate
    sound = np.random.default_rng(0).uniform(-0.1, 0.1, int(seconds * rate)).astype(np.float32)
    return np.asarray(extractor(sound, sampling_rate=rate, return_tensors="np")[name], np.float32)


def _of_configured_size(model: Any) -> np.ndarray:
    """Returns noise of the first shape that the encoder accepts."""
    name = model.main_input_name
    for shape in _configured_shapes(getattr(model.config, "encoder", model.config)):
        array = np.random.default_rng(0).standard_normal(shape, np.float32)
        with contextlib.suppress(ValueError, RuntimeError), own_generate.evaluating(model):
            model.get_encoder()(**{name: own_generate.as_input(array, model)})
            return array
    flags = ["--input", f"{name}=SHAPE"]
    message = f"The model has no processor, and its config does not say which {name} its encoder takes."
    raise MissingArgumentsError(message, f"Add {' '.join(flags)}.", flags)


def _configured_shapes(config: Any) -> Iterator[tuple[int, ...]]:
    if hasattr(config, "image_size"):
        height, width = np.broadcast_to(config.image_size, 2).tolist()
        yield 1, getattr(config, "num_channels", 3), height, width
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        for stride in _STRIDES:
            yield 1, config.num_mel_bins, stride * config.max_source_positions
