"""What a builder of models is asked for, and what it gives back."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError

#: The side of an example image where the library names none. It is the usual one for ImageNet.
DEFAULT_IMAGE_SIDE = 224


class HubRequest(NamedTuple):
    """A model of torchvision, timm or Hugging Face, as the user asked for it."""

    name: str
    #: Whether to load the weights that the hub has.
    pretrained: bool
    args: dict[str, Any]
    #: The user's --weights, or None.
    checkpoint: Path | None
    diagnostics: Diagnostics


class BuiltModel(NamedTuple):
    """A module, with what came with it."""

    model: torch.nn.Module
    #: An example input, or None.
    example: Any = None
    #: Which of a hub's releases under this name it is: one of torchvision's weights, or a Hugging Face `Repo`.
    release: Any = None
    #: Whether the builder has loaded the user's --weights itself.
    has_checkpoint: bool = False
    #: For a function that is taken as the model itself: why it could not be called as a factory.
    factory_error: UsageError | None = None


class PreprocessingAndLabels(NamedTuple):
    """What a library knows about an image model. Either part may be empty."""

    #: Settings for `ImagePreprocessing`.
    image: dict[str, Any]
    #: The names of the classes.
    labels: list[str]


def import_library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UsageError(f"This model needs the package {name}.", hint=f"Install it: pip install {name}") from error


def random_images(channels: int, size: int | Sequence[int]) -> torch.Tensor:
    """A batch of one image. A single number is the side of a square."""
    if isinstance(size, int):
        return torch.rand(1, channels, size, size)
    return torch.rand(1, channels, *size)
