"""Finds a model's weights in a checkpoint, however they were wrapped when it was saved.

A model with the key `conv.weight` may have been saved as

    {"epoch": 3, "state_dict": {"module.net.conv.weight": ...}, "ema": {"conv.weight": ...}}

Each dict of tensors in the file is an entry (`state_dict`, `ema`). An entry's keys may carry a prefix (`net.`) and the
names of wrappers (`module.`). Every entry, with every prefix that leads to a key of the model, is scored against the
model's state dict, and the best is loaded. It must fit: a weight that is missing, left over or misshapen is an error.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchferry.compat import torch_private
from torchferry.core import origin
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError, describe_exception, list_briefly, suggest
from torchferry.core.interface import describe_shape
from torchferry.sources.models import pickles
from torchferry.sources.wrappers import WRAPPED_CHILD_NAMES

StateDict = dict[str, torch.Tensor]

#: Buffers of batch norm, of weight averaging and of the profiler thop, which only count. Either side may lack them.
_COUNTERS = ("num_batches_tracked", "n_averaged", "total_ops", "total_params")
#: How many levels of containers are searched for entries.
_MAX_DEPTH = 4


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
    keys_without_prefix: list[str]
    misfit: Misfit

    @property
    def key(self) -> str:
        """The value of --weights-key that selects these weights."""
        parts = [part for part in (self.entry, self.prefix.removesuffix(".")) if part]
        return ".".join(parts) or "."


def load_weights(model: torch.nn.Module, path: Path, diagnostics: Diagnostics, key: str | None, trust: bool) -> None:
    """Loads the weights in the file that fit the model best. `key` is the user's --weights-key."""
    content = pickles.load(path, trust).content
    model_state = model.state_dict()
    options: list[FoundWeights] = []
    for entry, saved_state in _entries(content):
        options += _ways_to_read(entry, saved_state, model_state)
    if not options:
        hint = "If it needs its own code to load, add --trust-pickle."
        raise UsageError(f"{path} holds no named tensors.", hint=hint)
    if key is not None:
        options = _select_by_key(options, key, path)
    best = min(options, key=lambda option: option.misfit)
    _load_into(model, model_state, best, path)
    _report_choice(best, options, path, diagnostics)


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


def _entries(content: Any, name: str = "", depth: int = _MAX_DEPTH) -> Iterator[tuple[str, StateDict]]:
    """Yields each container that holds named tensors: its dotted path, and those tensors."""
    items = _as_mapping(content)
    if items is None or not depth:
        return
    state = {key: value for key, value in items.items() if isinstance(key, str) and torch.is_tensor(value)}
    if state:
        yield name, state
    for key, value in items.items():
        child_name = f"{name}.{key}" if name else str(key)
        yield from _entries(value, child_name, depth - 1)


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


def _ways_to_read(entry: str, saved_state: StateDict, model_state: StateDict) -> Iterator[FoundWeights]:
    """Yields the entry as it is, and then without each prefix that hides one of the model's keys."""
    # Wrappers' names are ignored on both sides, unless that would make two keys the same. A model may really have
    # both `module.weight` and `weight`.
    ignore_wrappers = _is_distinct_without_wrappers(saved_state) and _is_distinct_without_wrappers(model_state)
    normalize = _without_wrappers if ignore_wrappers else str
    model_keys = {normalize(key): key for key in model_state}
    normalized = {key: normalize(key) for key in saved_state}

    for prefix in _possible_prefixes(list(normalized.values()), model_keys):
        stripped = {key: name.removeprefix(prefix) for key, name in normalized.items() if name.startswith(prefix)}
        state = {model_keys.get(name, name): saved_state[key] for key, name in stripped.items()}
        first_key, first_name = next(iter(stripped.items()))
        saved_prefix = first_key.removesuffix(first_name) if first_key.endswith(first_name) else prefix
        yield FoundWeights(
            entry=entry,
            prefix=prefix,
            saved_prefix=saved_prefix,
            state=state,
            keys_without_prefix=[key for key in saved_state if key not in stripped],
            misfit=_measure_misfit(state, model_state),
        )


def _without_wrappers(key: str) -> str:
    """Turns `module.body.module.weight` into `body.weight`."""
    *module_names, tensor_name = key.split(".")
    kept = [name for name in module_names if name not in WRAPPED_CHILD_NAMES]
    return ".".join([*kept, tensor_name])


def _is_distinct_without_wrappers(state: StateDict) -> bool:
    return len({_without_wrappers(key) for key in state}) == len(state)


def _possible_prefixes(saved_keys: Sequence[str], model_keys: Mapping[str, str]) -> list[str]:
    """The empty prefix, and each start of a saved key, up to a dot, that leaves a key of the model."""
    prefixes = [""]
    for key in saved_keys:
        for end, character in enumerate(key, 1):
            if character == "." and key[end:] in model_keys:
                prefixes.append(key[:end])
    return list(dict.fromkeys(prefixes))


def _measure_misfit(state: StateDict, model_state: StateDict) -> Misfit:
    needed = [key for key, value in model_state.items() if torch.is_tensor(value) and not _is_counter(key)]
    return Misfit(
        missing_or_misshapen=sum(key not in state or state[key].shape != model_state[key].shape for key in needed),
        left_over=sum(key not in model_state and not _is_counter(key) for key in state),
    )


def _is_counter(key: str) -> bool:
    return key.endswith(_COUNTERS)


def _select_by_key(options: Sequence[FoundWeights], key: str, path: Path) -> list[FoundWeights]:
    """The key names an entry with its prefix, or failing that an entry with any prefix."""
    selected = [option for option in options if option.key == key]
    if not selected:
        selected = [option for option in options if option.entry == key]
    if not selected:
        known = dict.fromkeys(option.key for option in options)
        raise UsageError(f"{path} has no weights under '{key}'.", hint=suggest(key, known))
    return selected


def _load_into(model: torch.nn.Module, model_state: StateDict, weights: FoundWeights, path: Path) -> None:
    """Loads the weights, and raises unless they are exactly those that the model needs."""
    state = collections.OrderedDict(
        (key, tensor) for key, tensor in weights.state.items() if key in model_state or not _is_counter(key)
    )
    torch_private.copy_layer_versions(model_state, state)
    common_keys = [key for key in state if key in model_state and not torch.nn.parameter.is_lazy(model_state[key])]

    misshapen = [
        f"{key} has shape {describe_shape(state[key].shape)}, not {describe_shape(model_state[key].shape)}"
        for key in common_keys
        if not _shapes_fit(state[key], model_state[key])
    ]
    if misshapen:
        raise _does_not_fit(path, weights, list_briefly(misshapen, 3))
    try:
        unloaded, extra = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise _does_not_fit(path, weights, describe_exception(error)) from error

    # safetensors stores tied weights under only one of their names, so the others are not missing.
    loaded_memory = {model_state[key].data_ptr() for key in common_keys}

    def is_tied_to_loaded(key: str) -> bool:
        return key in model_state and model_state[key].data_ptr() in loaded_memory

    missing = [key for key in unloaded if not _is_counter(key) and not is_tied_to_loaded(key)]
    causes = []
    if missing:
        causes.append(f"{len(missing)} missing ({list_briefly(missing)})")
    if extra:
        causes.append(f"{len(extra)} extra ({list_briefly(extra)})")
    if causes:
        raise _does_not_fit(path, weights, "of its weights, " + " and ".join(causes))


def _shapes_fit(saved: torch.Tensor, wanted: torch.Tensor) -> bool:
    """Two single numbers pass whatever their ranks, as old releases of torch saved a scalar with the shape [1]."""
    return saved.shape == wanted.shape or saved.numel() == wanted.numel() == 1


def _does_not_fit(path: Path, weights: FoundWeights, cause: str) -> UsageError:
    where = f" (entry '{weights.entry}')" if weights.entry else ""
    hint = "Check that the constructor's arguments (--arg) are those that the checkpoint was trained with."
    return UsageError(f"{path}{where} does not fit the model: {cause}.", hint=hint)


def _report_choice(best: FoundWeights, options: Sequence[FoundWeights], path: Path, diagnostics: Diagnostics) -> None:
    place = f"entry '{best.entry}'" if best.entry else "top level"
    if best.saved_prefix:
        place += f", prefix '{best.saved_prefix}'"
    diagnostics.note(f"Weights: {path.name}, {place}.")
    if best.keys_without_prefix:
        diagnostics.note(f"Left out, as they lack that prefix: {list_briefly(best.keys_without_prefix)}.")
    equally_good = [option for option in options if option is not best and option.misfit == best.misfit]
    if equally_good:
        choices = " or ".join(f"--weights-key {option.key}" for option in equally_good)
        diagnostics.warn(
            f"More than one set of weights in {path.name} fits. Used '{best.key}'; to choose, pass {choices}."
        )
