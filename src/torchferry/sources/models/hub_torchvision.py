"""Builds a model of torchvision, as torchvision builds it for the weights that it is to have.

A builder does more with `weights=` than load them. For GoogLeNet it turns on `transform_input`, and for Faster R-CNN
it takes the epsilon out of batch norm. Each set of weights also has its own preprocessing. No state dict shows any of
this, so for the user's --weights we must know which set they are, or were trained from. A published file is recognized,
`--arg weights=NAME` says it for any other, and failing both the user is told what was assumed.
"""

from __future__ import annotations

import contextlib
import hashlib
import inspect
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from torchferry.core.errors import UsageError, suggest
from torchferry.core.patching import patched
from torchferry.sources.models import pickles
from torchferry.sources.models.built_model import (
    DEFAULT_IMAGE_SIDE,
    BuiltModel,
    HubRequest,
    PreprocessingAndLabels,
    import_library,
    random_images,
)

_RGB = 3


def build(request: HubRequest) -> BuiltModel:
    models = import_library("torchvision").models
    name = request.name
    if name not in models.list_models():
        raise UsageError(f"torchvision has no model '{name}'.", hint=suggest(name, models.list_models()))
    choices = models.get_model_weights(name)
    args = dict(request.args)
    channels = args.pop("in_chans", _RGB)
    if channels != _RGB and request.checkpoint is None and request.pretrained:
        raise UsageError(f"The weights of {name} are for {_RGB} channels.", hint="Pass --weights with your own.")
    weights = _named_weights(args.pop("weights", choices.DEFAULT if request.pretrained else None), choices, name)
    is_detector = name in models.list_models(models.detection)
    if is_detector or name in models.list_models(models.segmentation):
        args.setdefault("weights_backbone", None)  # these would download a pretrained backbone of their own accord

    if request.checkpoint is None:
        built = BuiltModel(models.get_model(name, weights=weights, **args), release=weights)
        if weights is not None:
            request.diagnostics.note(f"Weights: torchvision's {weights.name}.")
    elif weights is not None:
        built = BuiltModel(_build_without_loading(name, weights, args), release=weights)
    else:
        built = _build_from_published_file(request, request.checkpoint, args) or _build_for_unknown_file(request, args)

    if channels != _RGB:
        _replace_first_convolution(built.model, channels)
    preset = (built.release or choices.DEFAULT).transforms()
    images = random_images(channels, getattr(preset, "crop_size", [DEFAULT_IMAGE_SIDE])[0])
    if is_detector:  # a detector takes a list of images, not a batch
        return built._replace(example=(list(images),))
    return built._replace(example=(images,))


def _replace_first_convolution(model: torch.nn.Module, channels: int) -> None:
    """torchvision has no `in_chans`, as timm has. People who train on other channels change this layer by hand."""
    first = next((layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d)), None)
    if first is None or type(channels) is not int or channels < 1:
        raise UsageError(f"in_chans={channels!r} needs a number above 0, and a model that starts with a convolution.")
    first.in_channels = channels
    first.weight = torch.nn.Parameter(torch.empty(first.out_channels, channels, *first.kernel_size))
    first.reset_parameters()


def _named_weights(given: Any, choices: Any, name: str) -> Any:
    if not isinstance(given, str):
        return given
    try:
        return choices.verify(given)
    except KeyError:
        raise UsageError(f"{name} has no weights '{given}'.", hint=suggest(given, choices.__members__)) from None


def _build_without_loading(name: str, weights: Any, args: dict[str, Any]) -> Any:
    """The model for a checkpoint that was trained from `weights`, perhaps for other classes. Nothing is downloaded."""
    meta = dict(weights.meta)
    if args.get("num_classes"):  # a builder insists on as many classes as the weights have
        meta["categories"] = [""] * args["num_classes"]
    with (
        patched(weights.value, "meta", meta),
        patched(weights, "get_state_dict", lambda *_, **__: {}),
        patched(torch.nn.Module, "load_state_dict", lambda *_, **__: None),
    ):
        return import_library("torchvision").models.get_model(name, weights=weights, **args)


def _build_from_published_file(request: HubRequest, path: Path, args: dict[str, Any]) -> BuiltModel | None:
    """Lets torchvision load a file that it publishes, in place of a download. None for any other file."""
    models = import_library("torchvision").models
    if not path.is_file():
        return None
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    for weights in models.get_model_weights(request.name):
        # As in resnet50-0676ba61.pth, the name ends in the start of the hash.
        published = PurePosixPath(weights.url)
        has_its_hash = digest.startswith(published.stem.rpartition("-")[2])
        if not has_its_hash and path.name != published.name:
            continue
        with (
            contextlib.suppress(RuntimeError, TypeError, ValueError),  # it does not fit, with these arguments
            patched(weights, "get_state_dict", lambda *_, **__: pickles.load(path, trust=False).content),
        ):
            model = models.get_model(request.name, weights=weights, **args)
            evidence = "hash" if has_its_hash else "name"
            request.diagnostics.note(f"Weights: {path.name}, by its {evidence} torchvision's {weights.name}.")
            return BuiltModel(model, release=weights, has_checkpoint=True)
    return None


def _build_for_unknown_file(request: HubRequest, args: dict[str, Any]) -> BuiltModel:
    models = import_library("torchvision").models
    name = request.name
    choices = models.get_model_weights(name)
    model = models.get_model(name, weights=None, **args)
    flags = " or ".join(f"--arg weights={weights.name}" for weights in choices)

    if hasattr(model, "transform_input") and "transform_input" not in args:
        model.transform_input = True
        request.diagnostics.warn(
            f"A checkpoint does not show whether {name} was trained with transform_input. It is on, as for "
            "torchvision's weights and all that were trained from them. Say which with --arg transform_input=True or "
            "--arg transform_input=False."
        )
    if "overwrite_eps" in inspect.unwrap(models.get_model_builder(name)).__code__.co_names:
        request.diagnostics.warn(
            f"A checkpoint does not show the epsilon of batch norm in {name}. It is the usual one, but torchvision's "
            f"own weights may have 0. If yours were trained from those, pass {flags}."
        )
    if len({repr(weights.transforms()) for weights in choices}) > 1:
        request.diagnostics.note(
            f"Images are prepared as for torchvision's {choices.DEFAULT.name}. To choose, pass {flags}."
        )
    return BuiltModel(model)


def describe(name: str, weights: Any) -> PreprocessingAndLabels:
    """Reads the preset of these weights, or with None that of the default ones."""
    if weights is None:
        weights = import_library("torchvision").models.get_model_weights(name).DEFAULT
    preset = vars(weights.transforms())
    our_names = {"resize_size": "resize", "crop_size": "crop", "mean": "mean", "std": "std"}
    settings = {ours: preset[theirs] for theirs, ours in our_names.items() if preset.get(theirs)}
    if "interpolation" in preset:
        settings["interpolation"] = preset["interpolation"].value
    if name in _optical_flow_models():  # their preset has no attributes that say so
        settings["value_range"] = (-1, 1)
    return PreprocessingAndLabels(settings, weights.meta.get("categories", []))


def _optical_flow_models() -> list[str]:
    models = import_library("torchvision").models
    return list(models.list_models(models.optical_flow))
