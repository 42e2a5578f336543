"""Finds a model's weights in a checkpoint, however they were wrapped when it was saved.

A model with the key `conv.weight` may have been saved as

    {"epoch": 3, "state_dict": {"module.net.conv.weight": ...}, "ema": {"conv.weight": ...}}

Each dict of tensors in the file is an entry (`state_dict`, `ema`). An entry's keys may carry a prefix (`net.`) and the
names of wrappers (`module.`). Every entry, with every prefix that leads to a key of the model, is scored against the
model's state dict, and the best is loaded. Any other that fits, wholly or in part, is named to the user.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchferry.compat import torch_private
from torchferry.core import origin
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError, describe_exception, list_briefly, suggest
from torchferry.sources import mapped_weights
from torchferry.sources.models import pickles, shards, state_dicts
from torchferry.sources.models.state_dicts import LayerVersions, SavedWeights, StateDict
from torchferry.sources.wrappers import WRAPPED_CHILD_NAMES

#: How many levels of containers are searched for entries.
_MAX_DEPTH = 4


class Entry(NamedTuple):
    """A container in a checkpoint that holds named tensors."""

    #: Its dotted path. That is empty for the top level.
    name: str
    #: All its named items, as a state dict may hold more than tensors.
    items: StateDict
    #: None for a pickled module, whose layers have the versions of their classes.
    versions: LayerVersions | None


class Misfit(NamedTuple):
    """How badly some weights fit the model. Less is better, and the first field counts first."""

    missing_or_misshapen: int
    left_over: int


@dataclass
class FoundWeights:
    """One way to read the checkpoint: an entry, and a prefix to take off its keys."""

    #: The dotted path to the entry. It is empty for the top level.
    entry: str
    #: The prefix without the names of wrappers, and as it is spelled in the file.
    prefix: str
    saved_prefix: str
    #: The tensors that have the prefix, under the model's own keys where it has them.
    state: StateDict
    #: The layers' versions, under the model's own paths.
    versions: LayerVersions
    keys_without_prefix: list[str]
    misfit: Misfit

    @property
    def key(self) -> str:
        """The value of --weights-key that selects these weights."""
        parts = [part for part in (self.entry, self.prefix.removesuffix(".")) if part]
        return ".".join(parts) or "."


def load_weights(
    model: torch.nn.Module,
    path: Path,
    diagnostics: Diagnostics,
    key: str | None,
    trust: bool,
    ignored: Sequence[str] = (),
) -> None:
    """Loads the weights in the file that fit the model best. `key` and `ignored` are --weights-key and --ignore-key."""
    content = shards.load(path, trust)
    with mapped_weights.DropReadPages():
        load_content(model, content, path, diagnostics, key, ignored)


def load_content(
    model: torch.nn.Module, content: Any, path: Path, diagnostics: Diagnostics, key: str | None, ignored: Sequence[str]
) -> None:
    """As `load_weights`, for a file that has been read."""
    options = _find_weights(content, model.state_dict())
    if not options:
        hint = "If it needs its own code to load, add --trust-pickle."
        raise UsageError(f"{path} holds no named tensors.", hint=hint)
    if key is not None:
        options = _select_by_key(options, key, path)
    best = min(options, key=lambda option: option.misfit)
    source = f"{path} (entry '{best.entry}')" if best.entry else str(path)
    _report_choice(best, options, model.state_dict(), path, diagnostics)
    state_dicts.load_into(model, SavedWeights(source, best.state, best.versions), ignored, diagnostics)


def keys_that_fit(content: Any, model: torch.nn.Module) -> list[str]:
    """The values of --weights-key under which a file's content has other weights than the model's, that fit it."""
    model_state = model.state_dict()
    keys = []
    for option in _find_weights(content, model_state):
        if not option.misfit.missing_or_misshapen and _differ(option.state, model_state):
            keys.append(option.key)
    return keys


def _differ(first: StateDict, second: StateDict) -> bool:
    shared = [key for key, value in first.items() if torch.is_tensor(value) and torch.is_tensor(second.get(key))]
    return any(not torch.equal(first[key], second[key]) for key in shared)


def _find_weights(content: Any, model_state: StateDict) -> list[FoundWeights]:
    return [option for entry in entries_in(content) for option in _ways_to_read(entry, model_state)]


def load_with(model: torch.nn.Module, path: Path, method: str, diagnostics: Diagnostics) -> None:
    """Lets the model read a format of its own, by calling its `method` with the path."""
    if not callable(getattr(model, method, None)):
        loaders = [name for name in dir(type(model)) if not name.startswith("_") and "load" in name]
        raise UsageError(f"{type(model).__name__} has no method '{method}'.", hint=suggest(method, loaders))
    pickles.check_file(path)
    try:
        getattr(model, method)(str(path))
    except Exception as error:
        message = f"{method} cannot read {path}. {describe_exception(error)}"
        raise UsageError(message, origin.of_exception(error)) from error
    diagnostics.note(f"Weights: {path.name}, read by {method}.")


def entries_in(content: Any, name: str = "", depth: int = _MAX_DEPTH) -> Iterator[Entry]:
    items = _as_mapping(content)
    if items is None or not depth:
        return
    named = {key: value for key, value in items.items() if isinstance(key, str)}
    if any(_is_weight(key, value) for key, value in named.items()):
        versions = None if pickles.is_inert_module(content) else torch_private.layer_versions(items)
        yield Entry(name, named, versions)
    for key, value in items.items():
        child_name = f"{name}.{key}" if name else str(key)
        yield from entries_in(value, child_name, depth - 1)


def _is_weight(key: str, value: Any) -> bool:
    return torch.is_tensor(value) or state_dicts.is_extra_state(key)


def _as_mapping(content: Any) -> Mapping[Any, Any] | None:
    if isinstance(content, torch.nn.Module):
        return content.state_dict()
    if pickles.is_inert_module(content):
        return dict(_inert_state_dict(content))
    if isinstance(content, pickles.Inert):
        return content.contents
    if isinstance(content, list | tuple):
        return dict(enumerate(content))
    if isinstance(content, Mapping):
        return content
    return None


def _inert_state_dict(module: pickles.Inert, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the state dict of a whole module that was read without its classes."""
    for name, tensor in torch_private.saved_tensors_in(module.contents):
        yield prefix + name, tensor
    for name, child in torch_private.children_in(module.contents).items():
        if isinstance(child, pickles.Inert):
            yield from _inert_state_dict(child, f"{prefix}{name}.")


def _ways_to_read(entry: Entry, model_state: StateDict) -> Iterator[FoundWeights]:
    """Yields the entry as it is, and then without each prefix that hides one of the model's keys."""
    # A quantized layer, for one, also stores objects. Any other object, such as the epoch, is no part of the weights.
    object_keys = tuple(f".{key}" for key, value in model_state.items() if not torch.is_tensor(value))
    saved_state = {
        key: value for key, value in entry.items.items() if _is_weight(key, value) or f".{key}".endswith(object_keys)
    }
    # Wrappers' names are ignored on both sides, unless that would make two keys the same. A model may really have
    # both `module.weight` and `weight`.
    ignore_wrappers = _is_distinct_without_wrappers(saved_state) and _is_distinct_without_wrappers(model_state)
    normalize = without_wrappers if ignore_wrappers else str
    model_keys = {normalize(key): key for key in model_state}
    normalized = {key: normalize(key) for key in saved_state}

    for prefix in _possible_prefixes(list(normalized.values()), model_keys):
        stripped = {key: name.removeprefix(prefix) for key, name in normalized.items() if name.startswith(prefix)}
        state = {model_keys.get(name, name): saved_state[key] for key, name in stripped.items()}
        first_key, first_name = next(iter(stripped.items()))
        saved_prefix = first_key.removesuffix(first_name) if first_key.endswith(first_name) else prefix
        yield FoundWeights(
            entry=entry.name,
            prefix=prefix,
            saved_prefix=saved_prefix,
            state=state,
            versions=_versions_for_model(entry, prefix, normalize, model_state),
            keys_without_prefix=[key for key in saved_state if key not in stripped],
            misfit=_measure_misfit(state, model_state),
        )


def _versions_for_model(
    entry: Entry, prefix: str, normalize: Callable[[str], str], model_state: StateDict
) -> LayerVersions:
    """Moves the saved versions to the model's paths, as the keys are moved."""
    model_versions = torch_private.layer_versions(model_state)
    if entry.versions is None:
        return model_versions

    def start_of_keys(path: str) -> str:
        return normalize(f"{path}." if path else "")

    # A wrapper and its child have the same keys. The child comes later, and so it wins.
    saved = {start_of_keys(path): version for path, version in entry.versions.items()}
    versions = {}
    for path in model_versions:
        # A script that adds a prefix to the keys in place leaves the versions under the paths without it.
        for start in (start_of_keys(path), prefix + start_of_keys(path)):
            if start in saved:
                versions[path] = saved[start]
    return versions


def without_wrappers(key: str) -> str:
    """Turns `module.body.module.weight` into `body.weight`."""
    *module_names, tensor_name = key.split(".")
    kept = [name for name in module_names if name not in WRAPPED_CHILD_NAMES]
    return ".".join([*kept, tensor_name])


def _is_distinct_without_wrappers(state: StateDict) -> bool:
    return len({without_wrappers(key) for key in state}) == len(state)


def _possible_prefixes(saved_keys: Sequence[str], model_keys: Mapping[str, str]) -> list[str]:
    """The empty prefix, and each start of a saved key, up to a dot, that leaves a key of the model."""
    prefixes = [""]
    for key in saved_keys:
        for end, character in enumerate(key, 1):
            if character == "." and key[end:] in model_keys:
                prefixes.append(key[:end])
    return list(dict.fromkeys(prefixes))


def _measure_misfit(state: StateDict, model_state: StateDict) -> Misfit:
    needed = [key for key in model_state if not state_dicts.is_counter(key)]
    return Misfit(
        missing_or_misshapen=sum(not _has_fitting(state, key, model_state) for key in needed),
        left_over=sum(key not in model_state and not state_dicts.is_counter(key) for key in state),
    )


def _has_fitting(state: StateDict, key: str, model_state: StateDict) -> bool:
    return key in state and not state_dicts.has_other_shape(key, state[key], model_state[key])


def _select_by_key(options: Sequence[FoundWeights], key: str, path: Path) -> list[FoundWeights]:
    """The key names an entry with its prefix, or failing that an entry with any prefix."""
    selected = [option for option in options if option.key == key]
    if not selected:
        selected = [option for option in options if option.entry == key]
    if not selected:
        known = dict.fromkeys(option.key for option in options)
        raise UsageError(f"{path} has no weights under '{key}'.", hint=suggest(key, known))
    return selected


def _report_choice(
    best: FoundWeights, options: Sequence[FoundWeights], model_state: StateDict, path: Path, diagnostics: Diagnostics
) -> None:
    place = f"entry '{best.entry}'" if best.entry else "top level"
    if best.saved_prefix:
        place += f", prefix '{best.saved_prefix}'"
    diagnostics.note(f"Weights: {path.name}, {place}.")
    if best.keys_without_prefix:
        diagnostics.note(f"Left out, as they lack that prefix: {list_briefly(best.keys_without_prefix)}.")

    # Keys that are left over do not count against a rival: an average of the weights often has some of its own.
    rivals = []
    partial = []
    for option in options:
        if option is best:
            continue
        if option.misfit.missing_or_misshapen == best.misfit.missing_or_misshapen:
            rivals.append(option.key)
        elif option.entry != best.entry and any(_has_fitting(option.state, key, model_state) for key in model_state):
            partial.append(option.key)
    if rivals:
        choices = " or ".join(f"--weights-key {key}" for key in rivals)
        diagnostics.warn(
            f"More than one set of weights in {path.name} fits. Used '{best.key}'; to choose, pass {choices}."
        )
    if partial:
        diagnostics.note(f"Not used, as they hold only some of the model's weights: {list_briefly(partial)}.")
