"""Reads a MODEL that is a file: an exported program, a TorchScript program or a pickled module."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from torchferry.compat import moved_names
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import NoModelError, UsageError, list_briefly, suggest
from torchferry.options.model import ModelOptions
from torchferry.sources.models import checkpoints, exported_programs, import_roots, pickles

#: How many levels of containers are searched for modules.
_MAX_DEPTH = 3


def read(path: Path, source: ModelOptions, diagnostics: Diagnostics) -> Any:
    # With --weights, the key is that file's.
    key = source.weights_key if source.weights is None else None
    is_exported = path.suffix.lower() == ".pt2"
    if not is_exported and not pickles.is_torchscript(path):
        return _read_pickled_module(path, key, source.trust_pickle, diagnostics)
    if key is not None:
        raise UsageError(f"{path} holds one program, so --weights-key needs --weights.")
    with import_roots.running_users_code(f"read {path}"):
        if is_exported:
            return exported_programs.load(path, source.trust_pickle)
        return moved_names.lookup("torch.jit", "load")(path, map_location="cpu")


def _read_pickled_module(path: Path, key: str | None, trust_pickle: bool, diagnostics: Diagnostics) -> Any:
    """The module under `key`. With no key it is the first one, and the user is told of any other choice."""
    content, refused = pickles.load(path, trust_pickle, allow_layers=True)
    modules = dict(_modules_in(content))
    if not modules:
        hint = f"Name the model's class, and pass --weights {path}."
        raise NoModelError(f"{path} holds weights, but no model.", hint=hint)
    if refused:
        raise UsageError(
            f"{path} is a pickled model, and loading it runs code: {list_briefly(dict.fromkeys(refused), 3)}.",
            hint="If you trust the file, add --trust-pickle.",
        )
    if key is not None and key not in modules:
        raise UsageError(f"{path} has no model under '{key}'.", hint=suggest(key, modules))
    chosen = key or next(iter(modules))
    if not chosen:  # the file is the module itself
        return content

    diagnostics.note(f"Model: {path.name}, entry '{chosen}'.")
    if key is None:
        choices = [f"--weights-key {name}" for name, module in modules.items() if module is not modules[chosen]]
        for name in checkpoints.keys_that_fit(content, modules[chosen]):
            if not any(f"{name}.".startswith(f"{module_name}.") for module_name in modules):
                choices.append(f"--weights {path} --weights-key {name}")
        if choices:
            diagnostics.warn(
                f"{path.name} holds more than one model. Used '{chosen}'; to choose, pass {' or '.join(choices)}."
            )
    return modules[chosen]


def _modules_in(content: Any, name: str = "", depth: int = _MAX_DEPTH) -> Iterator[tuple[str, Any]]:
    """Yields the outermost modules with their dotted paths."""
    if isinstance(content, torch.nn.Module) or pickles.is_inert_module(content):
        yield name, content
        return
    if isinstance(content, list | tuple):
        content = dict(enumerate(content))
    if isinstance(content, Mapping) and depth:
        for key, value in content.items():
            yield from _modules_in(value, f"{name}.{key}" if name else str(key), depth - 1)
