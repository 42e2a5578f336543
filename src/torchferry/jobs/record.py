"""The job of `torchferry record`: from what a script did to a conversion."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence

import torch

from torchferry.compat.scope import Compat
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, UsageError, list_briefly, suggest
from torchferry.core.result import Result
from torchferry.jobs import export
from torchferry.lower import OpsetTarget
from torchferry.options.groups import Arguments, InputOptions, ModelOptions, Request, ScriptOptions
from torchferry.pipeline import conversion
from torchferry.pipeline.context import ConversionContext
from torchferry.pipeline.model_source import ModelSource, model_scope
from torchferry.pipeline.source import GraphSource
from torchferry.sources import binding, pytree
from torchferry.sources.bound_model import BoundModel, to_numpy
from torchferry.sources.inputs import images
from torchferry.sources.models import import_roots, loading
from torchferry.sources.script import execution
from torchferry.sources.script.watcher import WatchedModel, Watcher
from torchferry.targets.backend import Backend
from torchferry.targets.onnx import backend as onnx_backend
from torchferry.verification.tolerance import differing_outputs


def run(words: Sequence[str], request: Request, diagnostics: Diagnostics) -> Result:
    """`words` are what the user would give to python. The user's options go before what the script shows."""
    script = execution.Script.parse(words)
    return conversion.convert(request, functools.partial(_open_script_source, script), diagnostics)


@contextlib.contextmanager
def _open_script_source(
    script: execution.Script, request: Request, context: ConversionContext
) -> Iterator[GraphSource]:
    """Runs the script, and takes the model that it exports, or else the one that it calls."""
    diagnostics = context.diagnostics
    watcher = Watcher(request.script.module, request.script.calls)
    folders = [*loading.import_folders(request.model), script.folder]
    with model_scope(diagnostics, request.output.keep_ops) as compat, import_roots.importable(folders):
        diagnostics.stage("Running the script")
        loading.load_plugins(request.model.plugins, compat)
        export_call = execution.run(script, watcher, compat, request.model.trust_pickle)
        diagnostics.stage("Loading")
        if export_call is not None and request.script.module is None:
            bound_model = _from_export(export_call, request, context.backend, compat)
        else:
            bound_model = _from_calls(
                _chosen(watcher, diagnostics), request.script, request.model, request.inputs, compat
            )
        yield ModelSource(bound_model, request.output.accept_limits)


def _subject(
    model: torch.nn.Module, seen: InputOptions, source: ModelOptions, given: InputOptions, compat: Compat
) -> BoundModel:
    loading.load_weights(model, source, compat.diagnostics)
    options = {name: value or getattr(seen, name) for name, value in vars(given).items() if name != "inputs"}
    inputs = images.read_files(given.inputs, lambda _, path: images.ImagePreprocessing().read(path))
    return BoundModel(model, InputOptions(inputs=seen.inputs if inputs is None else inputs, **options), compat)


def _from_export(call: Arguments, request: Request, backend: Backend, compat: Compat) -> BoundModel:
    source, given = request.model, request.inputs
    takes_opset = (
        isinstance(backend, onnx_backend.OnnxBackend) and request.target.opset is None and request.target.for_ is None
    )
    try:
        # Past these, the positions differ from one old release to the next.
        options = inspect.signature(export.export).bind(*call.args[:12], **call.kwargs).arguments
    except TypeError as error:
        raise UsageError(f"The script's call of torch.onnx.export is not one that we know: {error}.") from error
    names = ("model", "args", "kwargs", "input_names", "output_names", "dynamic_axes", "dynamic_shapes")
    seen = export.example_of(*map(options.get, names))
    if given.input_names and seen.input_names:
        renamed = dict(zip(seen.input_names, given.input_names))
        seen.dynamic = {renamed.get(name, name): axes for name, axes in (seen.dynamic or {}).items()}
    if takes_opset and isinstance(asked := options.get("opset_version"), int):
        backend.lowering_target = OpsetTarget(max(asked, onnx_backend.LOWEST_OPSET))
        if asked < onnx_backend.LOWEST_OPSET:
            compat.diagnostics.warn(
                f"The script asks for opset {asked}; the file has {onnx_backend.LOWEST_OPSET}, the lowest "
                f"that can be written."
            )
    compat.diagnostics.note(
        f"Took {type(options['model']).__name__} and its options from the script's call of torch.onnx.export."
    )
    return _subject(options["model"], seen, source, given, compat)


def _chosen(watcher: Watcher, diagnostics: Diagnostics) -> WatchedModel:
    called = sorted((each for each in watcher.models.values() if each.calls), key=lambda each: -each.work)
    if not called and watcher.wanted is not None and watcher.names:
        raise UsageError(f"The script calls no module '{watcher.wanted}'.", hint=suggest(watcher.wanted, watcher.names))
    if not called:
        raise UsageError(
            "The script ended without calling a torch.nn.Module.",
            hint="Give it the arguments that make it run inference.",
        )
    name, others = type(called[0].model).__name__, dict.fromkeys(type(each.model).__name__ for each in called[1:])
    diagnostics.note(f"Model: {name}, from {len(called[0].calls)} of the script's calls.")
    if others:
        diagnostics.note(
            f"{name} did the most work. The script also called {list_briefly(others)}; --module NAME picks another."
        )
    return called[0]


def _from_calls(
    watched: WatchedModel, choices: ScriptOptions, source: ModelOptions, given: InputOptions, compat: Compat
) -> BoundModel:
    model, diagnostics = watched.model, compat.diagnostics
    if watched.snapshot is not None:
        watched.snapshot.restore()
    groups = collections.defaultdict(list)
    for arguments, outputs in watched.calls:
        call = binding.bind(model, arguments)
        groups[_form(call)].append((call, arguments, outputs))
    alike = max(groups.values(), key=len)
    if len(groups) > 1:
        held = list_briefly(f"{path[0]}={value!r}" for path, value in alike[0][0].constants())
        diagnostics.warn(
            f"The calls differ in more than their tensors' values and sizes. The file is for {len(alike)} of "
            f"{len(watched.calls)}" + (f", and holds {held}." if held else ".")
        )
    if choices.norm_stats == "input":
        for norm in watched.training_norms:
            norm.track_running_stats, norm.running_mean, norm.running_var = False, None, None
    tensors = [[tensor for _, tensor in call.tensors()] for call, _, _ in alike]
    names = binding.choose_names(
        pytree.unique_names([path for path, _ in alike[0][0].tensors()], "input"), given.input_names, "input"
    )
    bound_model = _subject(model, InputOptions(alike[0][1], _varied_axes(names, tensors)), source, given, compat)

    observed_calls = [
        (dict(zip(names, map(to_numpy, each))), dict(zip(bound_model.output_names, call[2])))
        for each, call in zip(tensors, alike)
    ]
    observed_calls = [pair for pair in observed_calls if bound_model.accepts_feed(pair[0])]
    if (
        watched.training_norms
        and choices.norm_stats != "input"
        and observed_calls
        and differing_outputs(bound_model.run(observed_calls[0][0]), observed_calls[0][1])
    ):
        if choices.norm_stats is None:
            raise ConversionError(
                f"The script runs {type(model).__name__} in train mode, where its normalisation layers use each "
                "input's own statistics. In eval mode they use their running ones, and the outputs differ.",
                hint="Choose: --norm-stats input gives what the script gives; --norm-stats running gives eval mode.",
            )
        diagnostics.warn("With the running statistics, the file gives other outputs than the script got.")
    elif source.weights is None:
        bound_model.observed_calls = observed_calls
        return bound_model
    bound_model.samples += [feed for feed, _ in observed_calls]
    return bound_model


def _form(call: binding.Call) -> str:
    constants = [
        (path, value if isinstance(value, int | float | str | None) else type(value))
        for path, value in call.constants()
    ]
    return repr([constants, [(path, tensor.dtype, tensor.dim()) for path, tensor in call.tensors()]])


def _varied_axes(names: Sequence[str], calls: Sequence[Sequence[torch.Tensor]]) -> dict[str, dict[int, str]]:
    """The same axis of two inputs gets one name if their sizes agreed in every call."""
    labels: dict[tuple[int, tuple[int, ...]], str] = {}
    dynamic: dict[str, dict[int, str]] = {}
    for name, tensors in zip(names, zip(*calls)):
        for index, sizes in enumerate(zip(*(tensor.shape for tensor in tensors))):
            if len(set(sizes)) > 1:
                usual = (
                    "batch" if index == 0 else {2: "height", 3: "width"}.get(index) if tensors[0].dim() == 4 else None
                )
                label = usual if usual and usual not in labels.values() else f"{name}_axis_{index}"
                dynamic.setdefault(name, {})[index] = labels.setdefault((index, sizes), label)
    return dynamic
