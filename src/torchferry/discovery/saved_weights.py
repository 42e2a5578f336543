"""Reads, without running any of its code, what a checkpoint says about its model: the weights, and stored settings."""

from __future__ import annotations

import collections
import itertools
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchferry.core.errors import UsageError, suggest
from torchferry.discovery.layouts import Layout, Shape
from torchferry.sources.models import checkpoints, pickles
from torchferry.sources.models.checkpoints import Entry, without_wrappers

#: Keys that mark the state of an optimizer, a scheduler or a gradient scaler, whose `eps` is not the model's.
_TRAINING_STATE = {"param_groups", "last_epoch", "growth_factor"}
_TRAINING_SECTION = re.compile(r"optimizer.*|lr_scheduler.*|((amp|grad|loss)_)?scaler\d*")
#: How many levels of containers are searched for settings. A pickle may hold itself.
_MAX_DEPTH = 12


@dataclass
class Reading:
    """One way to read the weights: as they are, or without a prefix that all their keys have."""

    #: The value of --weights-key that selects it.
    key: str
    layout: Layout


def readings(content: Any, path: Path, key: str | None, ignored: Sequence[str]) -> list[Reading]:
    """`key` and `ignored` are --weights-key and --ignore-key. The reading with the shortest prefix is first."""
    entry, prefix = _choose_entry(content, path, key)
    whole = Layout.of(entry.items, entry.versions or {})
    found = []
    while True:
        layout = _under(whole, prefix, ignored)
        found.append(Reading(_join(entry.name, prefix), layout))
        shared = common_prefix(list(layout.shapes))
        if not shared:
            return found
        prefix += shared.partition(".")[0] + "."


def common_prefix(keys: Sequence[str]) -> str:
    """The longest start that all keys share, up to and with a dot."""
    columns = zip(*(key.split(".")[:-1] for key in keys))
    return "".join(f"{names[0]}." for names in itertools.takewhile(lambda names: len(set(names)) == 1, columns))


def _join(entry: str, prefix: str) -> str:
    return ".".join(part for part in (entry, prefix.removesuffix(".")) if part) or "."


def _under(layout: Layout, prefix: str, ignored: Sequence[str]) -> Layout:
    def kept(names: Any) -> dict[str, str]:
        inner = {name: name.removeprefix(prefix) for name in names if name.startswith(prefix)}
        starts = tuple(f"{name}." for name in ignored)
        return {name: rest for name, rest in inner.items() if not f"{rest}.".startswith(starts)}

    shapes = {rest: layout.shapes[name] for name, rest in kept(layout.shapes).items()}
    layers = {"", *kept(layout.layers).values()}
    # A script that renames the keys in place leaves the paths as they were, and then they say nothing.
    if not all(key.rpartition(".")[0] in layers for key in shapes) or not layout.layers:
        layers = set()
    return Layout(shapes, frozenset(layers))


def _choose_entry(content: Any, path: Path, key: str | None) -> tuple[Entry, str]:
    """The entry with the model's weights, and the prefix that the user's key names within it."""
    entries = model_entries(content)
    if not entries:
        hint = "If it needs its own code to load, name the model's class, and add --trust-pickle."
        raise UsageError(f"{path} holds no named tensors.", hint=hint)
    if key is not None:
        return _entry_for_key(entries, path, key)
    largest = max(entries, key=lambda entry: _matrices(entry).total())
    # An average of the weights has the same shapes, or some of them. A discriminator has others.
    others = [entry for entry in entries if _matrices(entry) - _matrices(largest)]
    if others:
        choices = " or ".join(f"--weights-key {shlex.quote(entry.name or '.')}" for entry in (largest, *others))
        raise UsageError(f"{path} holds the weights of several models.", hint=f"Choose one: {choices}.")
    return largest, ""


def _entry_for_key(entries: Sequence[Entry], path: Path, key: str) -> tuple[Entry, str]:
    known = {}
    for entry in entries:
        for name in map(without_wrappers, entry.items):
            for prefix in ("", *(name[: end + 1] for end, character in enumerate(name) if character == ".")):
                known[_join(entry.name, prefix)] = (entry, prefix)
    if key not in known:
        raise UsageError(f"{path} has no weights under '{key}'.", hint=suggest(key, known))
    return known[key]


def model_entries(content: Any) -> list[Entry]:
    """The entries that look like a model's, and not like an optimizer's moments or a lone best loss."""
    entries = list(checkpoints.entries_in(content))
    with_layers = [entry for entry in entries if entry.versions or any(map(_is_layer_key, _tensors(entry)))]
    return with_layers or entries


def _is_layer_key(key: str) -> bool:
    return "." in key or key.startswith(("weight", "bias"))


def _tensors(entry: Entry) -> dict[str, torch.Tensor]:
    return {key: value for key, value in entry.items.items() if torch.is_tensor(value)}


def _matrices(entry: Entry) -> collections.Counter[Shape]:
    return collections.Counter(tuple(tensor.shape) for tensor in _tensors(entry).values() if tensor.dim() > 1)


def stored_settings(content: Any) -> dict[str, Any]:
    """All but the tensors, as nested dicts. An `argparse.Namespace` or a config object becomes a dict too."""
    settings = _as_plain(content, _MAX_DEPTH)
    return settings if isinstance(settings, dict) else {}


def _as_plain(value: Any, depth: int) -> Any:
    """What cannot be read stays an object, which `settings.py` then passes over."""
    if not depth or pickles.is_inert_module(value):
        return object()
    if isinstance(value, pickles.Inert):
        # OmegaConf keeps a container's items, and a leaf's value, under these names.
        for name in ("_content", "_val"):
            if name in value.contents:
                return _as_plain(value.contents[name], depth - 1)
        return _as_plain(value.contents, depth - 1) if value.contents else value
    if isinstance(value, Mapping):
        return dict(_plain_items(value, depth))
    if type(value) in (list, tuple):
        return type(value)(_as_plain(item, depth - 1) for item in value)
    return value


def _plain_items(mapping: Mapping[Any, Any], depth: int) -> Iterator[tuple[Any, Any]]:
    if _TRAINING_STATE & mapping.keys():
        return
    for name, value in mapping.items():
        if isinstance(value, Mapping) and _TRAINING_SECTION.fullmatch(str(name)):
            continue
        plain = _as_plain(value, depth - 1)
        is_emptied = isinstance(plain, dict) and not plain
        if not torch.is_tensor(plain) and not is_emptied:
            yield name, plain
