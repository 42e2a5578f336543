"""The job of `torchferry record`: runs the user's own script, and converts the model that it uses.

A script already knows how to build its model and what to feed it. If it calls `torch.onnx.export`, that call gives
the model, the example and the options. Otherwise the module that did the most work is taken, with its calls:

    model(torch.rand(1, 3, 32, 32))      the example
    model(torch.rand(4, 3, 32, 32))      shows that the batch is dynamic, and is verified on too

The user's options always go before what the script shows. `sources/script/` runs and watches the script.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchferry.compat.scope import Compat
from torchferry.core.arrays import Feed, Outputs
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, UsageError, list_briefly, suggest
from torchferry.core.result import Result
from torchferry.jobs import export
from torchferry.lower import OpsetTarget
from torchferry.options.groups import Request
from torchferry.options.inputs import Arguments, InputOptions
from torchferry.pipeline import conversion
from torchferry.pipeline.context import ConversionContext
from torchferry.pipeline.model_source import ModelSource, model_scope
from torchferry.pipeline.source import GraphSource
from torchferry.sources import binding, methods, pytree, variables
from torchferry.sources.bound_model import BoundModel
from torchferry.sources.file_tensors import to_numpy
from torchferry.sources.inputs import images
from torchferry.sources.models import import_roots, loading
from torchferry.sources.script import execution
from torchferry.sources.script.watcher import DEFAULT_CALLS, WatchedModel, Watcher
from torchferry.targets.backend import Backend
from torchferry.targets.onnx.backend import LOWEST_OPSET, OnnxBackend
from torchferry.verification.tolerance import differing_outputs

#: Past this many arguments of `torch.onnx.export`, the positions differ from one old release to the next.
_STABLE_POSITIONS = 12
#: The usual names of the axes of a tensor of four axes.
_IMAGE_AXES = {2: "height", 3: "width"}


def run(words: Sequence[str], request: Request, diagnostics: Diagnostics) -> Result:
    """`words` are what the user would give to python: a script or `-m module`, and its arguments."""
    script = execution.Script.parse(words)
    return conversion.convert(request, functools.partial(_open_script_source, script), diagnostics)


@contextlib.contextmanager
def _open_script_source(
    script: execution.Script, request: Request, context: ConversionContext
) -> Iterator[GraphSource]:
    """Runs the script, and takes the model that it exports, or else the one that it calls."""
    diagnostics = context.diagnostics
    watcher = Watcher(request.script.module, request.script.calls or DEFAULT_CALLS)
    folders = [*loading.import_folders(request.model), script.folder]
    with model_scope(diagnostics, request.output.keep_ops) as compat, import_roots.importable(folders):
        diagnostics.stage("Running the script")
        loading.load_plugins(request.model.plugins, compat)
        export_call = execution.run(script, watcher, compat, request.model.trust_pickle)
        diagnostics.stage("Loading")
        if export_call is not None and request.script.module is None:
            bound_model = _bind_exported_model(export_call, request, context.backend, compat)
            if context.quantization is not None:
                _add_calls_as_samples(bound_model, watcher, request.inputs)
        else:
            bound_model = bind_called_model(_busiest_model(watcher, diagnostics), request, compat)
        yield ModelSource(bound_model, request.output.accept_limits)


def _bind(model: torch.nn.Module, from_script: InputOptions, request: Request, compat: Compat) -> BoundModel:
    """Loads the user's weights, if any, and binds the model. The script supplies each option that the user left out."""
    loading.prepare_weights(methods.owner_of(model), request.model, compat.diagnostics)
    inputs = images.read_files(request.inputs.inputs, lambda _, path: images.ImagePreprocessing().read(path))
    options = replace(request.inputs, inputs=inputs)
    from_script_only = {name: value for name, value in vars(from_script).items() if getattr(options, name) is None}
    return BoundModel(model, replace(options, **from_script_only), compat, request.model.dtype_name)


# A script that calls torch.onnx.export


def _bind_exported_model(call: Arguments, request: Request, backend: Backend, compat: Compat) -> BoundModel:
    arguments = _export_arguments(call)
    from_script = export.input_options(
        model=arguments["model"],
        args=arguments.get("args"),
        kwargs=arguments.get("kwargs"),
        input_names=arguments.get("input_names"),
        output_names=arguments.get("output_names"),
        dynamic_axes=arguments.get("dynamic_axes"),
        dynamic_shapes=arguments.get("dynamic_shapes"),
    )
    if request.inputs.input_names and from_script.input_names and isinstance(from_script.dynamic, Mapping):
        # The script's dynamic axes follow their inputs to the user's names.
        new_names = dict(zip(from_script.input_names, request.inputs.input_names))
        from_script.dynamic = {new_names.get(name, name): axes for name, axes in from_script.dynamic.items()}

    if request.inputs.keep_outputs is not None:
        from_script.model_output_names = from_script.output_names
        from_script.output_names = None

    opset = arguments.get("opset_version")
    user_chose_opset = request.target.opset is not None or request.target.for_ is not None
    if isinstance(opset, int) and isinstance(backend, OnnxBackend) and not user_chose_opset:
        backend.lowering_target = OpsetTarget(max(opset, LOWEST_OPSET))
        if opset < LOWEST_OPSET:
            compat.diagnostics.warn(
                f"The script asks for opset {opset}; the file has {LOWEST_OPSET}, the lowest that can be written."
            )

    model = arguments["model"]
    compat.diagnostics.note(f"Took {type(model).__name__} and its options from the script's call of torch.onnx.export.")
    return _bind(model, from_script, request, compat)


def _add_calls_as_samples(bound_model: BoundModel, watcher: Watcher, options: InputOptions) -> None:
    """A script may have run its model on real inputs before it exported it. Those that the file takes calibrate it."""
    for watched in watcher.models.values():
        if watched.model is not bound_model.model:
            continue
        for arguments, _ in watched.calls:
            call = variables.bind(watched.model, arguments, options.variables)
            if _signature(call) != _signature(bound_model.call):
                continue
            feed = bound_model.as_feed([tensor for _, tensor in call.tensors()])
            if bound_model.accepts_feed(feed):
                bound_model.samples.append(feed)


def _export_arguments(call: Arguments) -> dict[str, Any]:
    """Returns the arguments that the script gave, by their parameters' names."""
    try:
        return inspect.signature(export.export).bind(*call.args[:_STABLE_POSITIONS], **call.kwargs).arguments
    except TypeError as error:
        raise UsageError(f"The script's call of torch.onnx.export is not one that we know: {error}.") from error


# A script that only calls its model


@dataclass
class _ScriptCall:
    """One of the script's calls of the model."""

    arguments: Arguments
    #: The same arguments, by the names of `forward`'s parameters.
    bound: binding.Call
    result: Any


def _busiest_model(watcher: Watcher, diagnostics: Diagnostics) -> WatchedModel:
    """Returns the module that did the most work, of those that the script called."""
    called = [watched for watched in watcher.models.values() if watched.calls]
    if not called:
        if watcher.wanted is not None and watcher.names:
            hint = suggest(watcher.wanted, watcher.names)
            raise UsageError(f"The script calls no module '{watcher.wanted}'.", hint=hint)
        raise UsageError(
            "The script ended without calling a torch.nn.Module.",
            hint="Give it the arguments that make it run inference.",
        )
    busiest, *others = sorted(called, key=lambda watched: -watched.work)
    name = type(busiest.model).__name__
    diagnostics.note(f"Model: {name}, from {len(busiest.calls)} of the script's calls.")
    if others:
        other_names = dict.fromkeys(type(other.model).__name__ for other in others)
        diagnostics.note(
            f"{name} did the most work. The script also called {list_briefly(other_names)}; "
            "--module NAME picks another."
        )
    return busiest


def bind_called_model(watched: WatchedModel, request: Request, compat: Compat) -> BoundModel:
    if watched.snapshot is not None:
        watched.snapshot.restore()
    calls = _most_common_calls(watched, request.inputs, compat.diagnostics)
    norm_stats = request.script.norm_stats
    if norm_stats == "input":
        _use_input_statistics(watched.training_norms)

    tensors_by_call = [[tensor for _, tensor in call.bound.tensors()] for call in calls]
    paths = [path for path, _ in calls[0].bound.tensors()]
    names = binding.choose_names(pytree.unique_names(paths, "input"), request.inputs.input_names, "input")
    from_script = InputOptions(inputs=calls[0].arguments, dynamic=varied_axes(names, tensors_by_call))
    bound_model = _bind(watched.model, from_script, request, compat)

    observed_calls: list[tuple[Feed, Outputs]] = []
    for call, tensors in zip(calls, tensors_by_call):
        feed = bound_model.as_feed(tensors)
        if bound_model.accepts_feed(feed):
            kept = pytree.output_tensors(bound_model.selection.apply(call.result))
            arrays = [to_numpy(tensor) for _, tensor in kept]
            observed_calls.append((feed, dict(zip(bound_model.output_names, arrays))))

    eval_mode_differs = False
    if watched.training_norms and norm_stats != "input" and observed_calls:
        feed, outputs = observed_calls[0]
        eval_mode_differs = bool(differing_outputs(bound_model.run(feed), outputs))
    if eval_mode_differs:
        _require_running_statistics(methods.owner_of(watched.model), norm_stats, compat.diagnostics)

    if eval_mode_differs or request.model.weights is not None or request.model.dtype is not None:
        # The file is not meant to give what the script got, so only the script's inputs are of use.
        bound_model.samples += [feed for feed, _ in observed_calls]
    else:
        bound_model.observed_calls = observed_calls
    return bound_model


def _most_common_calls(watched: WatchedModel, options: InputOptions, diagnostics: Diagnostics) -> list[_ScriptCall]:
    """Returns the largest group of calls that one file can serve."""
    groups = collections.defaultdict(list)
    first = variables.bind(watched.model, watched.calls[0].arguments, options.variables)
    for arguments, result in watched.calls:
        bound = variables.bind(watched.model, arguments, options.variables)
        if options.stateful:
            bound = _with_first_caches(bound, first)
        groups[_signature(bound)].append(_ScriptCall(arguments, bound, result))
    calls = max(groups.values(), key=len)

    if len(groups) > 1:
        constants = list_briefly(f"{path[0]}={value!r}" for path, value in calls[0].bound.constants())
        ending = f", and holds {constants}." if constants else "."
        diagnostics.warn(
            "The calls differ in more than their tensors' values and sizes. "
            f"The file is for {len(calls)} of {len(watched.calls)}{ending}"
        )
    return calls


def _with_first_caches(call: binding.Call, first: binding.Call) -> binding.Call:
    """Puts back each list, dict or object that has been filled since the first call. The file carries those itself."""
    values = dict(call.values)
    for name, value in first.values.items():
        is_mutable = isinstance(value, list | dict) or pytree.is_plain_object(value)
        signatures = [_signature(binding.Call({name: each}, 0)) for each in (value, values.get(name))]
        if is_mutable and type(values.get(name)) is type(value) and signatures[0] != signatures[1]:
            values[name] = value
    return replace(call, values=values)


def _signature(call: binding.Call) -> str:
    """Describes what a file would fix of a call: its constants, and the dtypes and ranks of its tensors.

    Of a constant that is no plain number or string, only the type counts.
    """
    constants = []
    for path, value in call.constants():
        is_plain = isinstance(value, int | float | str | None)
        constants.append((path, value if is_plain else type(value)))
    tensors = [(path, tensor.dtype, tensor.dim()) for path, tensor in call.tensors()]
    return repr([constants, tensors])


def _use_input_statistics(norms: Sequence[Any]) -> None:
    """Without running statistics, a normalization layer uses each input's own, in eval mode too."""
    for norm in norms:
        norm.track_running_stats = False
        norm.running_mean = None
        norm.running_var = None


def _require_running_statistics(model: torch.nn.Module, norm_stats: str | None, diagnostics: Diagnostics) -> None:
    """Where train mode and eval mode give different outputs, only the user can say which of them is meant."""
    if norm_stats is None:
        raise ConversionError(
            f"The script runs {type(model).__name__} in train mode, where its normalisation layers use each "
            "input's own statistics. In eval mode they use their running ones, and the outputs differ.",
            hint="Choose: --norm-stats input gives what the script gives; --norm-stats running gives eval mode.",
        )
    diagnostics.warn("With the running statistics, the file gives other outputs than the script got.")


def varied_axes(names: Sequence[str], tensors_by_call: Sequence[Sequence[torch.Tensor]]) -> dict[str, dict[int, str]]:
    """Returns the axes whose sizes differed between calls, as `InputOptions.dynamic` has them.

    The same axis of two inputs gets one name if their sizes agreed in every call.
    """
    labels: dict[tuple[int, tuple[int, ...]], str] = {}  # by the axis and its size in each call
    dynamic: dict[str, dict[int, str]] = {}
    for name, tensors in zip(names, zip(*tensors_by_call)):
        rank = tensors[0].dim()
        for axis in range(rank):
            sizes = tuple(tensor.shape[axis] for tensor in tensors)
            if len(set(sizes)) == 1:
                continue
            label = _usual_label(axis, rank)
            if label is None or label in labels.values():
                label = f"{name}_axis_{axis}"
            dynamic.setdefault(name, {})[axis] = labels.setdefault((axis, sizes), label)
    return dynamic


def _usual_label(axis: int, rank: int) -> str | None:
    if axis == 0:
        return "batch"
    if rank == 4:
        return _IMAGE_AXES.get(axis)
    return None
