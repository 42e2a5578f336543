"""Turns what the user gave as MODEL into a module with its weights. `open_model` is the entry point.

A MODEL is a module, a class, a method or a function (see `functions`), or a string in one of these forms:

    models/net.py:Net       a class, function or instance in a file
    package.module:Net      the same in an importable module
    torchvision:resnet18    a model of a hub (also timm: and hf:)
    model.pt, model.pt2     a pickled module, a TorchScript program or an exported program
"""

from __future__ import annotations

import contextlib
import functools
import os
import reprlib
import runpy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import Parameter
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from torchferry.compat.scope import Compat
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import MissingArgumentsError, UsageError, list_briefly, suggest
from torchferry.options.declaration import FilePath
from torchferry.options.inputs import Arguments
from torchferry.options.model import ModelOptions
from torchferry.sources import dtypes, methods, signatures
from torchferry.sources.models import checkpoints, functions, import_roots, pickles, saved_models, text_encoders
from torchferry.sources.models.built_model import BuiltModel, HubRequest
from torchferry.sources.models.hubs import HUBS, preprocessing_and_labels
from torchferry.sources.models.processing import Processed
from torchferry.sources.wrappers import unwrapped

_MODEL_FORMS = (
    "A MODEL is FILE.py:Name, package.module:Name, torchvision:NAME, timm:NAME, hf:REPO, or a .pt, .pt2 or .onnx file."
)
#: The files of other frameworks that people try as MODEL.
_FOREIGN_SUFFIXES = (".tflite", ".h5", ".keras", ".engine")


@dataclass
class LoadedModel:
    """A module with its weights, and what came with it."""

    model: torch.nn.Module
    #: An example input, or None.
    example: Any
    #: How its library preprocesses an image, as settings for `ImagePreprocessing`.
    image: dict[str, Any]
    #: The names of its classes.
    labels: list[str]
    #: Whether it was read from a file with weights in half precision, as training scripts save them to halve the file.
    is_stored_in_half: bool
    #: The arguments that are known to have one shape, where they are given.
    aligned_arguments: Sequence[str] = ()
    #: As in `BuiltModel`.
    release: Any = None
    #: For a function that is taken as the model itself: why it could not be called as a factory.
    factory_error: UsageError | None = None


class _ModelSpec(NamedTuple):
    """The two halves of a MODEL string. Both are empty for a MODEL that is a Python object."""

    #: A hub, a file or a dotted module name.
    location: str
    #: What follows the colon. It is empty if there is none.
    name: str

    @property
    def is_python_file(self) -> bool:
        return self.location.lower().endswith(".py")

    @property
    def is_saved_model(self) -> bool:
        return bool(self.location) and not (self.location in HUBS or self.is_python_file or self.name)


@contextlib.contextmanager
def open_model(source: ModelOptions, compat: Compat, extra_ports: Collection[str] = ()) -> Iterator[LoadedModel]:
    """Builds the model and loads its weights. Its repo stays importable inside the block.

    `extra_ports` says which of `text_encoders.EXTRA_PORTS` a text model of Hugging Face may get.
    """
    _check_weights_options(source)
    if len(source.method_names) > 1:
        raise UsageError("Give one --method here.", hint="Only `convert` and `record` take several.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(import_roots.importable(import_folders(source)))
        with compat.loading():
            load_plugins(source.plugins, compat)
            entry, example, release, has_checkpoint, factory_error = _build(source, compat.diagnostics)
            model = methods.owner_of(entry)
            is_callers = model is source.model or model is not entry
            if (source.weights is not None and is_callers) or source.dtype is not None:
                stack.enter_context(dtypes.restored_afterwards(model))  # the caller may hold this very module
            prepare_weights(model, source, compat.diagnostics, has_checkpoint)
            aligned_arguments: Sequence[str] = ()
            if _split(source.model).location == "hf" and not source.method_names:
                aligned_arguments = text_encoders.TOKENIZER_OUTPUTS
                model, example = text_encoders.with_extra_ports(
                    model, example, release, extra_ports, compat.diagnostics
                )
            pre = _processing_function(source.pre, stack)
            post = _processing_function(source.post, stack)
            image, labels = preprocessing_and_labels(model, source.model, release)
            if labels and not _has_original_classes(source):
                labels = []
        if example is None:
            example = getattr(model, "example_input_array", None)  # Lightning's convention
        is_stored_in_half = _split(source.model).is_saved_model and dtypes.has_half_weights(model)
        loaded = LoadedModel(model, example, image, labels or [], is_stored_in_half, aligned_arguments, release)
        loaded.factory_error = factory_error
        if isinstance(entry, methods.Method):
            loaded = _with_entry(loaded, entry)
        for name in source.method_names:
            loaded = with_method(loaded, name)
        if pre or post:
            loaded.model = Processed(unwrapped(loaded.model), pre, post)
        if pre:  # the example and the image settings are for the model's input, not for that of `pre`
            loaded.example = None
            loaded.image = {}
        if loaded.image.get("approximate"):
            compat.diagnostics.warn(
                "The image settings cannot express the model's own preprocessing. Feed the file with arrays that the "
                "model's own processor made, or choose a sizing with --resize or --letterbox."
            )
        yield loaded


def with_method(loaded: LoadedModel, name: str) -> LoadedModel:
    """The method or the submodule that `--method` names, in place of the model."""
    return _with_entry(loaded, methods.select(loaded.model, name))


def _with_entry(loaded: LoadedModel, entry: torch.nn.Module) -> LoadedModel:
    """What came with a model is about its `forward`. The example also suits a method that takes the same input."""
    if unwrapped(entry) is unwrapped(loaded.model):
        return loaded
    if methods.shares_first_input(entry, loaded.model):
        return replace(loaded, model=entry, labels=[])
    return replace(loaded, model=entry, example=None, image={}, labels=[])


def _check_weights_options(source: ModelOptions) -> None:
    """Fails early, before a model that may be slow to build."""
    if source.weights is None:
        if source.load_with or (source.weights_key and not _split(source.model).is_saved_model):
            raise UsageError("--load-with and --weights-key need --weights.")
        if source.ignore_keys:
            raise UsageError("--ignore-key needs --weights.")
        return
    if not isinstance(source.weights, str | os.PathLike):
        raise UsageError("`weights` must be the path of a file.", hint="Load a state dict into the module yourself.")
    if not os.path.isdir(source.weights):
        pickles.check_file(Path(source.weights))


def _has_original_classes(source: ModelOptions) -> bool:
    """A library's names for the classes hold only for its own weights, and for outputs that are not post-processed."""
    if source.weights is not None or source.post is not None:
        return False
    args = constructor_arguments(source)
    if args.get("checkpoint_path"):  # timm's own way to load a file
        return False
    return bool(args.get("weights", args.get("pretrained", True)))


def prepare_weights(
    model: torch.nn.Module, source: ModelOptions, diagnostics: Diagnostics, has_checkpoint: bool = False
) -> None:
    """Loads the checkpoint that the options name, unless the model has it, and casts to the dtype that they name."""
    if source.weights is not None and not has_checkpoint:
        dtypes.cast_model(model, source.dtype_name)  # Otherwise loading could round the weights to the old dtype.
        _load_weights(model, Path(source.weights), source, diagnostics)
    dtypes.cast_model(model, source.dtype_name)


def _load_weights(model: torch.nn.Module, path: Path, source: ModelOptions, diagnostics: Diagnostics) -> None:
    if source.load_with:
        checkpoints.load_with(model, path, source.load_with, diagnostics)
    else:
        ignored = [source.ignore_keys] if isinstance(source.ignore_keys, str) else source.ignore_keys
        checkpoints.load_weights(model, path, diagnostics, source.weights_key, source.trust_pickle, ignored)


def load_plugins(files: Sequence[FilePath], compat: Compat) -> None:
    """Runs each plugin file. The equivalents that it declares hold for this job."""
    for file in files:
        with import_roots.running_users_code(f"load the plugin {file}"), compat.kernels.collecting():
            runpy.run_path(str(file))


def _split(model: Any) -> _ModelSpec:
    """Splits a MODEL at its colon. The colon of a drive letter, or one in an existing file's name, does not count."""
    if not isinstance(model, str | os.PathLike):
        return _ModelSpec("", "")
    text = os.fspath(model)
    hub, _, name = text.partition(":")
    if hub in HUBS:
        return _ModelSpec(hub, name)
    location, _, name = text.rpartition(":")
    is_dotted_name = all(part.isidentifier() for part in name.split("."))
    if location and is_dotted_name and not os.path.isfile(text):
        return _ModelSpec(location, name)
    return _ModelSpec(text, "")


def import_folders(source: ModelOptions) -> list[Path]:
    """The folders that must be on `sys.path` for the model: those of --path, or else the ones that it seems to need."""
    folders = [Path(path).resolve() for path in source.paths]
    for folder in folders:
        if not folder.is_dir():
            raise UsageError(f"--path names {folder}, which is not a folder.")
    spec = _split(source.model)
    if spec.is_python_file:
        return _folders_for_file(_existing_python_file(spec.location), folders)
    if folders or not spec.location or spec.location in HUBS:
        return folders
    return [Path.cwd()]


def _existing_python_file(location: str) -> Path:
    file = Path(location)
    if os.path.isfile(location):
        return file.resolve()
    neighbors = []
    if os.path.isdir(file.parent):
        neighbors = [neighbor.name for neighbor in file.parent.glob("*.py")]
    raise UsageError(f"There is no file {location}.", hint=suggest(file.name, neighbors))


def _folders_for_file(file: Path, given_roots: list[Path]) -> list[Path]:
    """The file's import roots, and then its own folder, for code that imports its neighbors as a script would."""
    roots = given_roots or [import_roots.find_root(file)]
    package, _, name_in_package = import_roots.dotted_name(file, roots).partition(".")
    if name_in_package and (file.parent / f"{package}.py").exists():
        # That module has the name of the file's package, and would win against it if it has no __init__.py.
        return roots
    return [*roots, file.parent]


def _build(source: ModelOptions, diagnostics: Diagnostics) -> BuiltModel:
    spec = _split(source.model)
    if not spec.location:
        return _instantiate(source.model, getattr(source.model, "__name__", "The model"), source, diagnostics)
    if spec.location in HUBS:
        return _build_from_hub(spec, source, diagnostics)
    if not spec.is_saved_model:
        return _instantiate(import_object(source, "model"), spec.name, source, diagnostics)
    saved_model = saved_models.read(_existing_model_file(spec.location), source, diagnostics)
    return _instantiate(saved_model, spec.location, source, diagnostics)


def _build_from_hub(spec: _ModelSpec, source: ModelOptions, diagnostics: Diagnostics) -> BuiltModel:
    args = constructor_arguments(source)
    pretrained = bool(args.pop("pretrained", source.weights is None))
    shown = {name: value for name, value in args.items() if name != "token"}  # a secret, and notes get into reports
    diagnostics.note(f"Model: {source.model}({_describe_arguments({'pretrained': pretrained} | shown)}).")
    checkpoint = None if source.weights is None else Path(source.weights)
    with import_roots.running_users_code(f"load {source.model}"):
        return HUBS[spec.location](HubRequest(spec.name, pretrained, args, checkpoint, diagnostics))


def import_object(source: ModelOptions, kind: str) -> Any:
    """The object that `FILE.py:Name` or `module:Name` refers to. `kind` is "model" or "function", for messages."""
    spec = _split(source.model)
    if spec.is_python_file:
        file = Path(spec.location).resolve()
        module = import_roots.import_file(file, import_roots.dotted_name(file, import_folders(source)))
    else:
        module = import_roots.import_module(spec.location)
    try:
        return functools.reduce(getattr, spec.name.split("."), module)
    except AttributeError:
        if spec.name:
            message = f"{spec.location} has no '{spec.name}'."
        else:
            message = f"Say which {kind} in {spec.location} you mean, as {spec.location}:Name."
        raise UsageError(message, hint=suggest(spec.name, _public_callables(module))) from None


def _public_callables(module: ModuleType) -> list[str]:
    """The names worth suggesting: those that the module defines itself, or else those that it imports."""
    callables = {name: value for name, value in vars(module).items() if callable(value) and not name.startswith("_")}
    defined_here = [name for name, value in callables.items() if getattr(value, "__module__", None) == module.__name__]
    return defined_here or list(callables)


def _processing_function(given: Any, stack: contextlib.ExitStack) -> Any:
    """Imports a --pre or --post that is given as `FILE.py:name`. Its folder stays importable until `stack` closes."""
    if not isinstance(given, str):
        return given
    source = ModelOptions(model=given)
    stack.enter_context(import_roots.importable(import_folders(source)))
    return import_object(source, "function")


def _existing_model_file(location: str) -> Path:
    path = Path(location)
    suffix = path.suffix.lower()
    if os.path.isdir(path) or suffix in _FOREIGN_SUFFIXES:
        message = f"{path} is neither a PyTorch model nor an ONNX file, and only those convert."
        raise UsageError(message, hint=_MODEL_FORMS)
    if not os.path.isfile(path):
        raise UsageError(f"There is no file {path}.", hint=_MODEL_FORMS)
    if suffix == ".onnx":
        raise UsageError(f"{path} is an ONNX file, and a PyTorch model is needed here.", hint=_MODEL_FORMS)
    pickles.check_file(path)
    return path


def _instantiate(found: Any, name: str, source: ModelOptions, diagnostics: Diagnostics) -> BuiltModel:
    """Makes a module of what MODEL refers to: an exported program, a module, a class or a function."""
    args = constructor_arguments(source)
    example = None
    if isinstance(found, torch.export.ExportedProgram):
        if found.example_inputs:
            example_args, example_kwargs = found.example_inputs
            example = Arguments(args=example_args, kwargs=example_kwargs)
        found = found.module()
    if isinstance(found, torch.nn.Module):
        if args:
            raise UsageError(f"{name} is already built, so it takes no constructor arguments ({list_briefly(args)}).")
        return BuiltModel(found, example)
    if not callable(found):
        raise UsageError(f"{name} is {type(found).__name__}, not a module, a class or a function.", hint=_MODEL_FORMS)
    try:
        model = _construct(found, name, args, diagnostics)
    except UsageError as error:
        if not functions.may_take_tensors(found, args):
            raise
        return functions.as_model(found, name, args, error, has_weights=source.weights is not None)
    if source.weights is None and next(model.parameters(), None) is not None:
        # A class most likely leaves them random, whereas a function often loads its own.
        report = diagnostics.warn if isinstance(found, type) else diagnostics.note
        report("No --weights were given, so the model has those that it was built with.")
    return BuiltModel(model)


def _construct(
    constructor: Callable[..., Any], name: str, args: dict[str, Any], diagnostics: Diagnostics
) -> torch.nn.Module:
    """Calls a class or a function, and notes all the arguments that it got, defaults included."""
    parameters = list(methods.signature_of(constructor).parameters.values())
    _check_arguments(name, parameters, args, diagnostics, signatures.inherited_names(constructor))
    with import_roots.running_users_code(f"build {name}"):
        model = constructor(**args)
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"{name} gives {type(model).__name__}, not a torch.nn.Module.")
    defaults = {parameter.name: parameter.default for parameter in signatures.named(parameters)}
    diagnostics.note(f"Model: {name}({_describe_arguments(defaults | args)}).")
    return model


def _check_arguments(
    name: str, parameters: Sequence[Parameter], args: Mapping[str, Any], diagnostics: Diagnostics, inherited: set[str]
) -> None:
    known = [parameter.name for parameter in signatures.named(parameters)]
    for key in args:
        if key in known or key in inherited:
            continue
        if not signatures.takes_any_keyword(parameters):
            raise UsageError(f"{name} has no argument '{key}'.", hint=suggest(key, known))
        diagnostics.warn(
            f"{name} has no argument '{key}' of its own; only its **kwargs took it. Check that it had an effect."
        )
    missing = [key for key in signatures.required_names(parameters) if key not in args]
    if missing:
        flags = signatures.flags_for("--arg", missing, "VALUE")
        message = f"{signatures.describe(name, parameters)} needs a value for {signatures.quote_names(missing)}."
        raise MissingArgumentsError(message, f"Add {' '.join(flags)}.", flags)


def constructor_arguments(source: ModelOptions) -> dict[str, Any]:
    """The user's --arg values. They may be given as a function, which needs the model's repo to be importable."""
    args = source.args() if callable(source.args) else source.args
    return dict(args or {})


def _describe_arguments(args: Mapping[str, Any]) -> str:
    """Lists the arguments for a note. A path or a list of layer widths stays whole, and a long value is cut."""
    brief = reprlib.Repr()
    brief.maxstring = 200
    brief.maxother = 120
    brief.maxlist = 12
    brief.maxtuple = 12
    return ", ".join(f"{name}={brief.repr(value)}" for name, value in args.items())
