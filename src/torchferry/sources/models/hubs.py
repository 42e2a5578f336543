"""Models by name, from torchvision, timm and Hugging Face. Each brings an example input."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from PIL import Image

from torchferry.core.errors import UsageError, suggest

Built = tuple[torch.nn.Module, Any]


def _library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UsageError(f"This model needs the package {name}.", hint=f"Install it: pip install {name}") from error


def _torchvision(name: str, pretrained: bool, args: dict[str, Any]) -> Built:
    models = _library("torchvision").models
    if name not in models.list_models():
        raise UsageError(f"torchvision has no model '{name}'.", hint=suggest(name, models.list_models()))
    weights, detects = models.get_model_weights(name).DEFAULT, name in models.list_models(models.detection)
    has_backbone = detects or name in models.list_models(models.segmentation)
    defaults = {"weights": weights if pretrained else None} | ({"weights_backbone": None} if has_backbone else {})
    size = getattr(weights.transforms(), "crop_size", [224])[0]
    image = torch.rand(1, 3, size, size)
    return models.get_model(name, **defaults | args), (list(image) if detects else image,)


def _timm(name: str, pretrained: bool, args: dict[str, Any]) -> Built:
    timm = _library("timm")
    if ":" not in name and not timm.is_model(name):
        raise UsageError(f"timm has no model '{name}'.", hint=suggest(name, timm.list_models()))
    model = timm.create_model(name, pretrained=pretrained, **args)
    channels, *size = model.pretrained_cfg["input_size"]
    chosen = args.get("img_size", size)
    return model, (
        torch.rand(1, args.get("in_chans", channels), *([chosen] * 2 if isinstance(chosen, int) else chosen)),
    )


def _hugging_face(name: str, pretrained: bool, args: dict[str, Any]) -> Built:
    transformers = _library("transformers")
    config, rest = transformers.AutoConfig.from_pretrained(name, return_unused_kwargs=True, **args)
    if "use_cache" not in args:
        config.use_cache = False
    saved_as = getattr(transformers, (config.architectures or [""])[0], None)
    if pretrained:
        model = (saved_as or transformers.AutoModel).from_pretrained(
            name, config=config, **{"dtype": torch.float32} | rest
        )
    else:
        model = saved_as(config) if saved_as else transformers.AutoModel.from_config(config)
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        shape = [size] * 2 if isinstance(size, int) else size
        return model, {"pixel_values": torch.rand(1, getattr(config, "num_channels", 3), *shape)}
    if model.main_input_name != "input_ids":
        return model, None
    ids = torch.randint(config.vocab_size, (1, 16))
    decoder = {"decoder_input_ids": ids[:, :8]} if getattr(config, "is_encoder_decoder", False) else {}
    return model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | decoder


HUBS: dict[str, Callable[[str, bool, dict[str, Any]], Built]] = {
    "torchvision": _torchvision,
    "timm": _timm,
    "hf": _hugging_face,
}


def preprocessing_and_labels(model: torch.nn.Module, source: Any) -> tuple[dict[str, Any], list[str]]:
    """How a model's own library prepares an image for it, and what its classes are called."""
    hub, _, name = source.partition(":") if isinstance(source, str) else ("", "", "")
    if hub == "torchvision":
        return _torchvision_habits(name)
    if isinstance(getattr(model, "pretrained_cfg", None), dict):
        return _timm_habits(model)
    if hub == "hf" and model.main_input_name == "pixel_values":
        return _hugging_face_habits(model)
    return {}, []


def _torchvision_habits(name: str) -> tuple[dict[str, Any], list[str]]:
    weights = _library("torchvision").models.get_model_weights(name).DEFAULT
    preset = vars(weights.transforms())
    names = {"resize_size": "resize", "crop_size": "crop", "mean": "mean", "std": "std"}
    settings = {ours: preset[theirs] for theirs, ours in names.items() if preset.get(theirs)}
    method = {"interpolation": preset["interpolation"].value} if "interpolation" in preset else {}
    return settings | method, weights.meta.get("categories", [])


def _timm_habits(model: torch.nn.Module) -> tuple[dict[str, Any], list[str]]:
    data = importlib.import_module("timm.data")
    config = data.resolve_model_data_config(model)
    channels, *size = config["input_size"]
    size = list(getattr(getattr(model, "patch_embed", None), "img_size", None) or size)
    larger = [int(side / config["crop_pct"]) for side in size]
    by_shorter_side = size[0] == size[1] and config["crop_mode"] != "squash"
    settings = {name: config[name] for name in ("mean", "std", "interpolation")}
    settings |= {"resize": larger[0] if by_shorter_side else larger, "crop": size, "grey": channels == 1}
    subset = data.infer_imagenet_subset(model)
    names = data.ImageNetInfo(subset).label_descriptions() if subset else model.pretrained_cfg.get("label_names", [])
    return settings, list(names)


def _hugging_face_habits(model: torch.nn.Module) -> tuple[dict[str, Any], list[str]]:
    labels = [str(label) for _, label in sorted((model.config.id2label or {}).items())]
    try:
        own = _library("transformers").AutoImageProcessor.from_pretrained(model.name_or_path).to_dict()
    except (OSError, ValueError, ImportError):
        return {}, labels

    def sides(size: dict[str, int]) -> Any:
        return size.get("shortest_edge") or [size["height"], size["width"]]

    settings: dict[str, Any] = {"interpolation": Image.Resampling(own.get("resample", 2)).name.lower()}
    settings |= {"value_range": [0, 255 * own.get("rescale_factor", 1) if own.get("do_rescale") else 255]}
    settings |= {"mean": own["image_mean"], "std": own["image_std"]} if own.get("do_normalize") else {}
    settings |= {"resize": sides(own["size"])} if own.get("do_resize") else {}
    settings |= {"crop": sides(own["crop_size"])} if own.get("do_center_crop") else {}
    if own.get("crop_pct") and isinstance(side := settings.get("resize"), int):  # as ConvNeXt and ResNet have it
        settings |= {"resize": int(side / own["crop_pct"]), "crop": side} if side < 384 else {"resize": [side, side]}
    return settings, labels
