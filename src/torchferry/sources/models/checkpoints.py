"""Finds a model's weights in a checkpoint, however they were wrapped when it was saved."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchferry.core import origin
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError, describe_exception, list_briefly, suggest
from torchferry.core.interface import describe_shape
from torchferry.sources.models import pickles

State = dict[str, torch.Tensor]

_WRAPPERS = ("module", "_orig_mod")
_COUNTERS = ("num_batches_tracked", "n_averaged", "total_ops", "total_params")


@dataclass
class FoundWeights:
    """One way to read the checkpoint: an entry, and a prefix to take off its keys."""

    entry: str
    prefix: str
    state: State  # under the model's own keys, where it has them
    outside: list[str]
    faults: tuple[int, int]  # weights that are absent or misshapen; weights left over
    saved_prefix: str

    @property
    def key(self) -> str:
        return ".".join(filter(None, [self.entry, self.prefix.removesuffix(".")])) or "."


def load_weights(model: torch.nn.Module, path: Path, diagnostics: Diagnostics, key: str | None, trust: bool) -> None:
    content, _ = pickles.load(path, trust)
    own = model.state_dict()
    candidates = [each for entry, state in _entries(content) for each in _readings(entry, state, own)]
    if not candidates:
        raise UsageError(
            f"{path} holds no named tensors.", hint="If it needs its own code to load, add --trust-pickle."
        )
    if key is not None:
        keys = list(dict.fromkeys(each.key for each in candidates))
        candidates = [each for each in candidates if each.key == key] or [
            each for each in candidates if each.entry == key
        ]
        if not candidates:
            raise UsageError(f"{path} has no weights under '{key}'.", hint=suggest(key, keys))
    best = min(candidates, key=lambda each: each.faults)
    _apply(model, best, path, own)

    place = f"entry '{best.entry}'" if best.entry else "top level"
    diagnostics.note(
        f"Weights: {path.name}, {place}" + (f", prefix '{best.saved_prefix}'." if best.saved_prefix else ".")
    )
    if best.outside:
        diagnostics.note(f"Left out, as they lack that prefix: {list_briefly(best.outside)}.")
    if rivals := [each.key for each in candidates if each is not best and each.faults == best.faults]:
        choices = " or ".join(f"--weights-key {rival}" for rival in rivals)
        diagnostics.warn(
            f"More than one set of weights in {path.name} fits. Used '{best.key}'; to choose, pass {choices}."
        )


def load_with(model: torch.nn.Module, path: Path, method: str, diagnostics: Diagnostics) -> None:
    """Lets the model read a format of its own."""
    if not callable(getattr(model, method, None)):
        loaders = [name for name in dir(type(model)) if not name.startswith("_") and "load" in name]
        raise UsageError(f"{type(model).__name__} has no method '{method}'.", hint=suggest(method, loaders))
    pickles.check_file(path)
    try:
        getattr(model, method)(str(path))
    except Exception as error:
        raise UsageError(
            f"{method} cannot read {path}. {describe_exception(error)}", origin.of_exception(error)
        ) from error
    diagnostics.note(f"Weights: {path.name}, read by {method}.")


def _entries(content: Any, name: str = "", depth: int = 4) -> Iterator[tuple[str, State]]:
    if isinstance(content, torch.nn.Module):
        content = content.state_dict()
    elif isinstance(content, pickles.Inert):
        content = dict(_module_state(content)) if "_modules" in content.contents else content.contents
    elif isinstance(content, list | tuple):
        content = dict(enumerate(content))
    if not isinstance(content, Mapping) or not depth:
        return
    if state := {key: value for key, value in content.items() if isinstance(key, str) and torch.is_tensor(value)}:
        yield name, state
    for key, value in content.items():
        yield from _entries(value, f"{name}.{key}" if name else str(key), depth - 1)


def _module_state(module: pickles.Inert, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The state dict of a whole module that was read without its classes."""
    own, skipped = module.contents, module.contents.get("_non_persistent_buffers_set", ())
    for name, tensor in (*own.get("_parameters", {}).items(), *own.get("_buffers", {}).items()):
        if name not in skipped:
            yield prefix + name, tensor
    for name, child in own.get("_modules", {}).items():
        if isinstance(child, pickles.Inert):
            yield from _module_state(child, f"{prefix}{name}.")


def _bare(key: str) -> str:
    *modules, name = key.split(".")
    return ".".join([*(part for part in modules if part not in _WRAPPERS), name])


def _readings(entry: str, saved: State, own: State) -> Iterator[FoundWeights]:
    # Wrappers are ignored on both sides, unless a model really has a child of such a name beside its twin.
    plain = _bare if all(len(set(map(_bare, state))) == len(state) for state in (saved, own)) else str
    targets = {plain(key): key for key in own}
    prefixes = {"": None}
    for key in map(plain, saved):
        prefixes |= {
            key[: cut + 1]: None for cut, letter in enumerate(key) if letter == "." and key[cut + 1 :] in targets
        }
    for prefix in prefixes:
        inside = {key: plain(key).removeprefix(prefix) for key in saved if plain(key).startswith(prefix)}
        state = {targets.get(name, name): saved[key] for key, name in inside.items()}
        needed = [key for key in own if torch.is_tensor(own[key]) and not key.endswith(_COUNTERS)]
        absent = sum(key not in state or state[key].shape != own[key].shape for key in needed)
        extra = sum(key not in own and not key.endswith(_COUNTERS) for key in state)
        first = next(iter(inside))
        shown = first.removesuffix(inside[first]) if first.endswith(inside[first]) else prefix
        yield FoundWeights(entry, prefix, state, [key for key in saved if key not in inside], (absent, extra), shown)


def _apply(model: torch.nn.Module, chosen: FoundWeights, path: Path, own: Any) -> None:
    def refuse(cause: str) -> UsageError:
        where = f" (entry '{chosen.entry}')" if chosen.entry else ""
        hint = "Check that the constructor's arguments (--arg) are those that the checkpoint was trained with."
        return UsageError(f"{path}{where} does not fit the model: {cause}.", hint=hint)

    state: Any = collections.OrderedDict(
        (key, value) for key, value in chosen.state.items() if key in own or not key.endswith(_COUNTERS)
    )
    state._metadata = getattr(own, "_metadata", None)
    shared = [key for key in state if key in own and not torch.nn.parameter.is_lazy(own[key])]
    if misshapen := [
        key for key in shared if state[key].shape != own[key].shape and (state[key].numel(), own[key].numel()) != (1, 1)
    ]:
        shapes = [
            f"{key} has shape {describe_shape(state[key].shape)}, not {describe_shape(own[key].shape)}"
            for key in misshapen
        ]
        raise refuse(list_briefly(shapes, 3))
    try:
        missing, extra = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise refuse(describe_exception(error)) from error
    # safetensors stores tied weights under one of their names only.
    loaded = {own[key].data_ptr() for key in shared}
    missing = [
        key for key in missing if not key.endswith(_COUNTERS) and not (key in own and own[key].data_ptr() in loaded)
    ]
    causes = [
        f"{len(keys)} {kind} ({list_briefly(keys)})" for kind, keys in (("missing", missing), ("extra", extra)) if keys
    ]
    if causes:
        raise refuse("of its weights, " + " and ".join(causes))
