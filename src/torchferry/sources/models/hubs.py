"""Builds models by name from torchvision, timm and Hugging Face, and asks those libraries how to feed them."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from PIL import Image

from torchferry.core.errors import UsageError, suggest

#: The side of an example image where the library names none. It is the usual one for ImageNet.
_DEFAULT_IMAGE_SIDE = 224
#: The numbers of tokens in a text model's example. They differ, so that the two lengths cannot be confused.
_EXAMPLE_TOKENS = 16
_EXAMPLE_DECODER_TOKENS = 8
#: From this side on, the image processor of ConvNeXt and ResNet resizes to a square, and does not crop.
_UNCROPPED_SIDE = 384


class BuiltModel(NamedTuple):
    """A module, with the example input that came with it, or None."""

    model: torch.nn.Module
    example: Any = None


class PreprocessingAndLabels(NamedTuple):
    """What a library knows about an image model. Either part may be empty."""

    #: Settings for `ImagePreprocessing`.
    image: dict[str, Any]
    #: The names of the classes.
    labels: list[str]


def _import_library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UsageError(f"This model needs the package {name}.", hint=f"Install it: pip install {name}") from error


def _build_torchvision(name: str, pretrained: bool, args: dict[str, Any]) -> BuiltModel:
    models = _import_library("torchvision").models
    if name not in models.list_models():
        raise UsageError(f"torchvision has no model '{name}'.", hint=suggest(name, models.list_models()))
    weights = models.get_model_weights(name).DEFAULT
    is_detector = name in models.list_models(models.detection)
    defaults = {"weights": weights if pretrained else None}
    if is_detector or name in models.list_models(models.segmentation):
        defaults["weights_backbone"] = None  # these would download a pretrained backbone of their own accord
    side = getattr(weights.transforms(), "crop_size", [_DEFAULT_IMAGE_SIDE])[0]
    images = torch.rand(1, 3, side, side)
    model = models.get_model(name, **(defaults | args))
    if is_detector:  # a detector takes a list of images, not a batch
        return BuiltModel(model, (list(images),))
    return BuiltModel(model, (images,))


def _build_timm(name: str, pretrained: bool, args: dict[str, Any]) -> BuiltModel:
    timm = _import_library("timm")
    # A name with a colon, such as hf-hub:owner/repo, is not in timm's own list.
    if ":" not in name and not timm.is_model(name):
        raise UsageError(f"timm has no model '{name}'.", hint=suggest(name, timm.list_models()))
    model = timm.create_model(name, pretrained=pretrained, **args)
    channels, *size = model.pretrained_cfg["input_size"]
    images = _random_images(args.get("in_chans", channels), args.get("img_size", size))
    return BuiltModel(model, (images,))


def _build_hugging_face(name: str, pretrained: bool, args: dict[str, Any]) -> BuiltModel:
    transformers = _import_library("transformers")
    config, other_args = transformers.AutoConfig.from_pretrained(name, return_unused_kwargs=True, **args)
    if "use_cache" not in args:
        config.use_cache = False
    # The class that the model was saved from has its head, which `AutoModel` leaves out.
    architectures = config.architectures or [""]
    saved_class = getattr(transformers, architectures[0], None)
    if pretrained:
        model_class = saved_class or transformers.AutoModel
        options = {"dtype": torch.float32} | other_args
        model = model_class.from_pretrained(name, config=config, **options)
    elif saved_class:
        model = saved_class(config)
    else:
        model = transformers.AutoModel.from_config(config)
    return BuiltModel(model, _hugging_face_example(model.main_input_name, config))


def _hugging_face_example(main_input: str, config: Any) -> dict[str, torch.Tensor] | None:
    """An example for a model of images or of text. There is none for any other kind."""
    if main_input == "pixel_values":
        size = getattr(config, "image_size", _DEFAULT_IMAGE_SIDE)
        return {"pixel_values": _random_images(getattr(config, "num_channels", 3), size)}
    if main_input != "input_ids":
        return None
    token_ids = torch.randint(config.vocab_size, (1, _EXAMPLE_TOKENS))
    example = {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
    if getattr(config, "is_encoder_decoder", False):
        example["decoder_input_ids"] = token_ids[:, :_EXAMPLE_DECODER_TOKENS]
    return example


def _random_images(channels: int, size: int | Sequence[int]) -> torch.Tensor:
    """A batch of one image. A single number is the side of a square."""
    if isinstance(size, int):
        return torch.rand(1, channels, size, size)
    return torch.rand(1, channels, *size)


#: The builder for each prefix of a MODEL. It takes the name, whether to load pretrained weights, and the arguments.
HUBS: dict[str, Callable[[str, bool, dict[str, Any]], BuiltModel]] = {
    "torchvision": _build_torchvision,
    "timm": _build_timm,
    "hf": _build_hugging_face,
}


def preprocessing_and_labels(model: torch.nn.Module, source: Any) -> PreprocessingAndLabels:
    """How a model's own library preprocesses an image for it, and what its classes are called.

    `source` is what the user gave as MODEL. A timm model is recognized however it was built.
    """
    spec = source if isinstance(source, str) else ""
    hub, _, name = spec.partition(":")
    if hub == "torchvision":
        return _describe_torchvision(name)
    if isinstance(getattr(model, "pretrained_cfg", None), dict):
        return _describe_timm(model)
    if hub == "hf" and model.main_input_name == "pixel_values":
        return _describe_hugging_face(model)
    return PreprocessingAndLabels({}, [])


def _describe_torchvision(name: str) -> PreprocessingAndLabels:
    weights = _import_library("torchvision").models.get_model_weights(name).DEFAULT
    preset = vars(weights.transforms())
    our_names = {"resize_size": "resize", "crop_size": "crop", "mean": "mean", "std": "std"}
    settings = {ours: preset[theirs] for theirs, ours in our_names.items() if preset.get(theirs)}
    if "interpolation" in preset:
        settings["interpolation"] = preset["interpolation"].value
    return PreprocessingAndLabels(settings, weights.meta.get("categories", []))


def _describe_timm(model: torch.nn.Module) -> PreprocessingAndLabels:
    timm_data = importlib.import_module("timm.data")
    config = timm_data.resolve_model_data_config(model)
    channels, *configured_size = config["input_size"]
    # A vision transformer may have been built for another size than its configuration says.
    built_size = getattr(getattr(model, "patch_embed", None), "img_size", None)
    crop = list(built_size or configured_size)
    resize = [int(side / config["crop_pct"]) for side in crop]
    keeps_aspect_ratio = crop[0] == crop[1] and config["crop_mode"] != "squash"

    settings = {name: config[name] for name in ("mean", "std", "interpolation")}
    settings["resize"] = resize[0] if keeps_aspect_ratio else resize
    settings["crop"] = crop
    settings["grey"] = channels == 1

    subset = timm_data.infer_imagenet_subset(model)
    if subset:
        labels = timm_data.ImageNetInfo(subset).label_descriptions()
    else:
        labels = model.pretrained_cfg.get("label_names", [])
    return PreprocessingAndLabels(settings, list(labels))


def _describe_hugging_face(model: torch.nn.Module) -> PreprocessingAndLabels:
    labels = [str(label) for _, label in sorted((model.config.id2label or {}).items())]
    try:
        processor = _import_library("transformers").AutoImageProcessor.from_pretrained(model.name_or_path).to_dict()
    except (OSError, ValueError, ImportError):
        return PreprocessingAndLabels({}, labels)
    return PreprocessingAndLabels(_image_processor_settings(processor), labels)


def _image_processor_settings(processor: dict[str, Any]) -> dict[str, Any]:
    """Translates the configuration of a Hugging Face image processor."""

    def sides(size: dict[str, int]) -> int | list[int]:
        return size.get("shortest_edge") or [size["height"], size["width"]]

    resampling = Image.Resampling(processor.get("resample", Image.Resampling.BILINEAR))
    settings: dict[str, Any] = {"interpolation": resampling.name.lower(), "value_range": [0, 255]}
    if processor.get("do_rescale"):
        settings["value_range"] = [0, 255 * processor.get("rescale_factor", 1)]
    if processor.get("do_normalize"):
        settings["mean"] = processor["image_mean"]
        settings["std"] = processor["image_std"]
    if processor.get("do_resize"):
        settings["resize"] = sides(processor["size"])
    if processor.get("do_center_crop"):
        settings["crop"] = sides(processor["crop_size"])

    side = settings.get("resize")
    if processor.get("crop_pct") and isinstance(side, int):  # as ConvNeXt and ResNet have it
        if side < _UNCROPPED_SIDE:
            settings["resize"] = int(side / processor["crop_pct"])
            settings["crop"] = side
        else:
            settings["resize"] = [side, side]
    return settings
