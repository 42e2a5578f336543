"""Turns a MODEL into a module."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import reprlib
import runpy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchferry.compat import moved_names
from torchferry.compat.scope import Compat
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError, list_briefly, suggest
from torchferry.core.request import Arguments, FilePath, ModelOptions
from torchferry.sources.bound_model import unwrapped
from torchferry.sources.models import checkpoints, import_roots, pickles
from torchferry.sources.models.hubs import HUBS, Built, preprocessing_and_labels
from torchferry.sources.models.processing import Processed
from torchferry.sources.snapshot import Snapshot

_FORMS = (
    "A MODEL is FILE.py:Name, package.module:Name, torchvision:NAME, timm:NAME, hf:REPO, or a .pt, .pt2 or .onnx file."
)


@dataclass
class LoadedModel:
    """A module with its weights, and what it brings: an example, its way with images, the names of its classes."""

    model: torch.nn.Module
    example: Any
    image: dict[str, Any]
    labels: list[str]


@contextlib.contextmanager
def open_model(source: ModelOptions, compat: Compat) -> Iterator[LoadedModel]:
    """Its code is importable inside the block."""
    if source.weights is None and (source.load_with or source.weights_key):
        raise UsageError("--load-with and --weights-key need --weights.")
    if not isinstance(source.weights, str | os.PathLike | None):
        raise UsageError("`weights` must be the path of a file.", hint="Load a state dict into the module yourself.")
    if source.weights is not None:
        pickles.check_file(Path(source.weights))
    with contextlib.ExitStack() as stack:
        stack.enter_context(import_roots.importable(import_folders(source)))
        with compat.loading():
            load_plugins(source.plugins, compat)
            model, example = _build(source, compat.diagnostics)
            if source.weights is not None and model is source.model:
                stack.callback(Snapshot(model).restore)
            load_weights(model, source, compat.diagnostics)
            pre, post = (_function(each, stack) for each in (source.pre, source.post))
            image, labels = preprocessing_and_labels(model, source.model)
            labels = labels if labels and _has_own_classes(source) else []
        example = getattr(model, "example_input_array", None) if example is None else example
        model = Processed(unwrapped(model), pre, post) if pre or post else model
        yield LoadedModel(model, None if pre else example, {} if pre else image, labels)


def _has_own_classes(source: ModelOptions) -> bool:
    """A library's names for the classes go with its weights."""
    return source.weights is None and source.post is None and _arguments(source).get("pretrained", True)


def load_weights(model: torch.nn.Module, source: ModelOptions, diagnostics: Diagnostics) -> None:
    if source.weights is not None and source.load_with:
        checkpoints.load_with(model, Path(source.weights), source.load_with, diagnostics)
    elif source.weights is not None:
        checkpoints.load_weights(model, Path(source.weights), diagnostics, source.weights_key, source.trust_pickle)


def load_plugins(files: Sequence[FilePath], compat: Compat) -> None:
    for file in files:
        with import_roots.running_users_code(f"load the plugin {file}"), compat.kernels.collecting():
            runpy.run_path(str(file))


def _split(model: Any) -> tuple[str, str]:
    """What precedes the last colon and what follows it; a drive letter's colon does not count."""
    text = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
    if text.partition(":")[0] in HUBS:
        hub, _, name = text.partition(":")
        return hub, name
    home, _, name = text.rpartition(":")
    return (
        (home, name)
        if home and all(part.isidentifier() for part in name.split(".")) and not os.path.isfile(text)
        else (text, "")
    )


def import_folders(source: ModelOptions) -> list[Path]:
    folders = [Path(path).resolve() for path in source.paths]
    if absent := [folder for folder in folders if not folder.is_dir()]:
        raise UsageError(f"--path names {absent[0]}, which is not a folder.")
    home, _ = _split(source.model)
    if not home.lower().endswith(".py"):
        return folders if folders or not home or home in HUBS else [Path.cwd()]
    if not os.path.isfile(home):
        others = [each.name for each in Path(home).parent.glob("*.py")] if os.path.isdir(Path(home).parent) else []
        raise UsageError(f"There is no file {home}.", hint=suggest(Path(home).name, others))
    file = Path(home).resolve()
    folders = folders or [import_roots.find_root(file)]
    # The file's own folder comes last, for code that imports its neighbours as a script would; unless a module there
    # has the name of the file's package, which it would win against if that has no __init__.py.
    package, _, inside = import_roots.dotted_name(file, folders).partition(".")
    return folders if inside and (file.parent / f"{package}.py").exists() else [*folders, file.parent]


def _build(source: ModelOptions, diagnostics: Diagnostics) -> Built:
    home, name = _split(source.model)
    if not home:
        return _instantiate(source.model, getattr(source.model, "__name__", "The model"), source, diagnostics)
    if home in HUBS:
        args = _arguments(source)
        pretrained = bool(args.pop("pretrained", source.weights is None))
        with import_roots.running_users_code(f"load {source.model}"):
            built = HUBS[home](name, pretrained, args)
        diagnostics.note(f"Model: {source.model}({_listed({'pretrained': pretrained} | args)}).")
        return built
    if home.lower().endswith(".py") or name:
        return _instantiate(_find(source, "model"), name, source, diagnostics)
    return _instantiate(_read(Path(home), source.trust_pickle), home, source, diagnostics)


def _find(source: ModelOptions, kind: str) -> Any:
    home, name = _split(source.model)
    if home.lower().endswith(".py"):
        file = Path(home).resolve()
        module = import_roots.import_file(file, import_roots.dotted_name(file, import_folders(source)))
    else:
        module = import_roots.import_module(home)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        known = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        local = [key for key in known if getattr(vars(module)[key], "__module__", None) == module.__name__]
        message = f"{home} has no '{name}'." if name else f"Say which {kind} in {home} you mean, as {home}:Name."
        raise UsageError(message, hint=suggest(name, local or known)) from None


def _function(given: Any, stack: contextlib.ExitStack) -> Any:
    if not isinstance(given, str):
        return given
    stack.enter_context(import_roots.importable(import_folders(ModelOptions(given))))
    return _find(ModelOptions(given), "function")


def _read(path: Path, trust: bool) -> Any:
    if os.path.isdir(path) or path.suffix.lower() in (".tflite", ".h5", ".keras", ".engine"):
        raise UsageError(f"{path} is neither a PyTorch model nor an ONNX file, and only those convert.", hint=_FORMS)
    if not os.path.isfile(path):
        raise UsageError(f"There is no file {path}.", hint=_FORMS)
    if path.suffix.lower() == ".onnx":
        raise UsageError(f"{path} is an ONNX file, and a PyTorch model is needed here.", hint=_FORMS)
    pickles.check_file(path)
    with import_roots.running_users_code(f"read {path}"):
        if path.suffix.lower() == ".pt2":
            return torch.export.load(path)
        if pickles.is_torchscript(path):
            return moved_names.lookup("torch.jit", "load")(path, map_location="cpu")
    content, refused = pickles.load(path, trust, layers=True)
    held = [content, *(content.values() if isinstance(content, Mapping) else ())]
    whole = [item for item in held if isinstance(item, torch.nn.Module) or "_modules" in getattr(item, "contents", ())]
    if not whole:
        raise UsageError(
            f"{path} holds weights, but no model.", hint=f"Name the model's class, and pass --weights {path}."
        )
    if refused:
        hint = "If you trust the file, add --trust-pickle."
        raise UsageError(
            f"{path} is a pickled model, and loading it runs code: {list_briefly(dict.fromkeys(refused), 3)}.",
            hint=hint,
        )
    return whole[0]


def _arguments(source: ModelOptions) -> dict[str, Any]:
    return dict((source.args() if callable(source.args) else source.args) or {})


def _listed(args: Mapping[str, Any]) -> str:
    brief = reprlib.Repr()
    brief.maxstring, brief.maxother, brief.maxlist, brief.maxtuple = 200, 120, 12, 12
    return ", ".join(f"{name}={brief.repr(value)}" for name, value in args.items())


def _instantiate(found: Any, name: str, source: ModelOptions, diagnostics: Diagnostics) -> Built:
    args, example = _arguments(source), None
    if isinstance(found, torch.export.ExportedProgram):
        example, found = found.example_inputs and Arguments(*found.example_inputs), found.module()
    if isinstance(found, torch.nn.Module):
        if args:
            raise UsageError(f"{name} is already built, so it takes no constructor arguments ({list_briefly(args)}).")
        return found, example
    if not callable(found):
        raise UsageError(f"{name} is {type(found).__name__}, not a module, a class or a function.", hint=_FORMS)
    parameters = inspect.signature(found).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    for key in args.keys() - named.keys():
        if all(p.kind != p.VAR_KEYWORD for p in parameters):
            raise UsageError(f"{name} has no argument '{key}'.", hint=suggest(key, named))
        diagnostics.warn(
            f"{name} has no argument '{key}' of its own; only its **kwargs took it. Check that it had an effect."
        )
    if missing := [key for key, p in named.items() if p.default is p.empty and key not in args]:
        raise UsageError(f"{name} needs a value for {list_briefly(missing)}.", hint=f"Pass --arg {missing[0]}=VALUE.")
    with import_roots.running_users_code(f"build {name}"):
        model = found(**args)
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"{name} gives {type(model).__name__}, not a torch.nn.Module.")
    diagnostics.note(f"Model: {name}({_listed({key: p.default for key, p in named.items()} | args)}).")
    if source.weights is None and next(model.parameters(), None) is not None:
        diagnostics.note("No --weights were given, so the file holds those that the model was built with.")
    return model, None
