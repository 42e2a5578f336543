"""Models by name, from torchvision, timm and Hugging Face. Each brings an example input."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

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
