"""Builds models by name from torchvision, timm and Hugging Face, and asks those libraries how to feed them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from torchferry.sources.models import hub_hugging_face, hub_timm, hub_torchvision
from torchferry.sources.models.built_model import BuiltModel, HubRequest, PreprocessingAndLabels

#: The builder for each prefix of a MODEL.
HUBS: dict[str, Callable[[HubRequest], BuiltModel]] = {
    "torchvision": hub_torchvision.build,
    "timm": hub_timm.build,
    "hf": hub_hugging_face.build,
}


def preprocessing_and_labels(model: torch.nn.Module, source: Any, release: Any = None) -> PreprocessingAndLabels:
    """How a model's own library preprocesses an image for it, and what its classes are called.

    `source` is what the user gave as MODEL, and `release` is from its `BuiltModel`. A timm model is recognized however
    it was built.
    """
    spec = source if isinstance(source, str) else ""
    hub, _, name = spec.partition(":")
    if hub == "torchvision":
        return hub_torchvision.describe(name, release)
    if hub == "hf":
        return hub_hugging_face.describe(model, release)
    if isinstance(getattr(model, "pretrained_cfg", None), dict):
        return hub_timm.describe(model)
    return PreprocessingAndLabels({}, [])
