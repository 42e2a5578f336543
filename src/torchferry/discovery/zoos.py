"""The candidates when there is no repo: the models of torchvision and timm, by the file that defines them.

Building all 1,400 would take minutes. So a family is passed over unless its source has the words in the checkpoint's
keys, and a model is given up at its first few layers that have other shapes.
"""

from __future__ import annotations

import collections
import functools
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from torchferry.core.diagnostics import Diagnostics
from torchferry.discovery.layouts import Layout
from torchferry.discovery.recipes import Value
from torchferry.discovery.seeds import Seed
from torchferry.sources.models.built_model import HubRequest
from torchferry.sources.models.hubs import HUBS

NAMES = ("torchvision", "timm")
#: Where the search for these starts. Other sizes are then solved for.
_USUAL_CLASSES = 1000
_USUAL_CHANNELS = 3


def installed() -> list[str]:
    return [name for name in NAMES if importlib.util.find_spec(name)]


def families(saved: Layout) -> dict[str, list[str]]:
    """The MODEL strings in each family that may fit, by the family's module. The likeliest is first."""
    models = collections.defaultdict(list)
    for model, module in _all_models():
        models[module].append(model)
    children = _words(" ".join(key.partition(".")[0] for key in saved.shapes))
    names = _words(" ".join(saved.names))
    possible = [module for module in models if children <= _words_near(module)]
    possible.sort(key=lambda module: (module.startswith("timm"), len(names - _words_of(module))))
    return {module: sorted(models[module], key=len) for module in possible}


def _all_models() -> Iterator[tuple[str, str]]:
    if "torchvision" in installed():
        models = importlib.import_module("torchvision.models")
        for name in sorted(set(models.list_models()) - set(models.list_models(models.quantization))):
            yield f"torchvision:{name}", models.get_model_builder(name).__module__
    if "timm" in installed():
        timm = importlib.import_module("timm")
        for name in timm.list_models():
            yield f"timm:{name}", timm.models.model_entrypoint(name).__module__


def _words(text: str) -> set[str]:
    return {word.strip("_") for word in re.findall(r"[A-Za-z_]+", text)} - {""}


@functools.cache
def _words_of(module: str) -> set[str]:
    """The names of the attributes that a module sets, and the words at the start of its strings."""
    source = inspect.getsource(sys.modules[module])
    return _words(" ".join(re.findall(r"(?<=self\.)\w+(?= =|: )|(?<=[\"'])\w+|\w+(?==\w*\.?[A-Z])", source)))


def _words_near(module: str) -> set[str]:
    """A family may take its class from a neighbor, as one made of ResNets does."""
    classes = [value for value in vars(sys.modules[module]).values() if isinstance(value, type)]
    modules = {base.__module__ for cls in classes if issubclass(cls, torch.nn.Module) for base in cls.__mro__}
    neighbors = {other for other in modules if ".models." in other}
    return set().union(*map(_words_of, {module, *neighbors}))


def constructor(model: str) -> Callable[..., torch.nn.Module]:
    hub, _, name = model.partition(":")
    return lambda **arguments: HUBS[hub](HubRequest(name, False, arguments, None, Diagnostics())).model


def seed(model: str, saved: Layout, given: Mapping[str, Any]) -> Seed:
    """The arguments that people change when they fine-tune."""
    hub, _, name = model.partition(":")
    values = {"in_chans": Value(_USUAL_CHANNELS, "default"), "num_classes": Value(_USUAL_CLASSES, "guess")}
    if hub == "timm":
        config = importlib.import_module("timm").get_pretrained_cfg(name)
        if config is not None and config.fixed_input_size:
            values["img_size"] = Value(config.input_size[-1], "default")
    else:
        builder = importlib.import_module("torchvision.models").get_model_builder(name)
        has_auxiliary_head = any(key.lower().startswith("aux") for key in saved.shapes)
        for switch, default in {"aux_logits": True, "aux_loss": False}.items():
            if switch in inspect.getsource(builder) and has_auxiliary_head != default:
                values[switch] = Value(has_auxiliary_head, "guess")
        if "optical_flow" in builder.__module__:
            values.clear()
    values |= {name: Value(data, "user") for name, data in given.items()}
    return Seed(None, {(name,): [value] for name, value in values.items()})
