"""Builds a model of timm, and reads how timm's own transform feeds it."""

from __future__ import annotations

import functools
import importlib

import torch

from torchferry.core.errors import UsageError, suggest
from torchferry.sources.models.built_model import (
    BuiltModel,
    HubRequest,
    PreprocessingAndLabels,
    import_library,
    random_images,
)


def build(request: HubRequest) -> BuiltModel:
    timm = import_library("timm")
    name = request.name
    args = request.args
    # A name with a colon, such as hf-hub:owner/repo, is not in timm's own list.
    if ":" not in name and not timm.is_model(name):
        raise UsageError(f"timm has no model '{name}'.", hint=suggest(name, timm.list_models()))
    model = timm.create_model(name, pretrained=request.pretrained, **args)

    trained_classes = model.pretrained_cfg.get("num_classes")
    has_new_head = args.get("num_classes") not in (None, 0, trained_classes)
    has_own_weights = request.checkpoint or args.get("checkpoint_path")
    if request.pretrained and has_new_head and not has_own_weights:
        request.diagnostics.warn(
            f"The weights of {name} are for {trained_classes} classes, so its head for {args['num_classes']} is "
            "random. Pass --weights with a checkpoint that was trained for them."
        )
    channels, *size = model.pretrained_cfg["input_size"]
    images = random_images(args.get("in_chans", channels), args.get("img_size", size))
    return BuiltModel(model, (images,))


def describe(model: torch.nn.Module) -> PreprocessingAndLabels:
    """Mirrors `timm.data.transforms_imagenet_eval`."""
    timm_data = importlib.import_module("timm.data")
    config = timm_data.resolve_model_data_config(model)
    channels, *configured_size = config["input_size"]
    # A vision transformer may have been built for another size than its configuration says.
    built_size = getattr(getattr(model, "patch_embed", None), "img_size", None)
    crop = list(built_size or configured_size)
    resize = [int(side / config["crop_pct"]) for side in crop]

    settings = {name: config[name] for name in ("mean", "std", "interpolation")}
    settings["resize"] = resize
    settings["crop"] = crop
    settings["grey"] = channels == 1
    if config["crop_mode"] == "center" and resize[0] == resize[1]:
        settings["resize"] = resize[0]
    elif config["crop_mode"] != "squash":  # timm adds borders, or keeps the aspect ratio within an oblong
        settings["approximate"] = True

    subset = timm_data.infer_imagenet_subset(model)
    labels = _imagenet_labels(subset) if subset else model.pretrained_cfg.get("label_names", [])
    return PreprocessingAndLabels(settings, list(labels))


@functools.cache
def _imagenet_labels(subset: str) -> list[str]:
    """timm reads all of ImageNet's 21,000 classes for each answer."""
    return list(importlib.import_module("timm.data").ImageNetInfo(subset).label_descriptions())
