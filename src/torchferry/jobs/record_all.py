"""`record --all` and `record --method`: converts the models and the methods that a script calls.

Each group of calls (`sources/script/call_groups.py`) becomes a file, just as one model's calls do in `record.py`.
A number that varied between the calls becomes an input. If that is refused, each of its values gets a file.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchferry.compat.scope import Compat
from torchferry.core import manifest, origin, staging
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, UsageError, list_briefly, suggest
from torchferry.core.result import Result
from torchferry.core.staging import Transaction
from torchferry.jobs import record
from torchferry.options import scoping
from torchferry.options.groups import Request
from torchferry.options.inputs import InputOptions
from torchferry.pipeline import conversion
from torchferry.pipeline.context import ConversionContext
from torchferry.pipeline.file_set import FileSet, share_ranges
from torchferry.pipeline.model_source import ModelSource, model_scope
from torchferry.pipeline.publishing import BuiltFile
from torchferry.pipeline.source import GraphSource
from torchferry.sources import binding, methods, pytree
from torchferry.sources.bound_model import BoundModel
from torchferry.sources.call_form import CallForm
from torchferry.sources.models import import_roots, loading
from torchferry.sources.script import execution
from torchferry.sources.script.call_groups import CallGroup
from torchferry.sources.script.entry_watcher import EntryWatcher
from torchferry.sources.script.watcher import DEFAULT_CALLS
from torchferry.verification import shared_state, state_reads


def run(words: Sequence[str], request: Request, diagnostics: Diagnostics) -> Result:
    script = execution.Script.parse(words)
    wanted = [*request.model.method_names, *filter(None, [request.script.module])]
    if not request.script.all_models and len(wanted) == 1:
        watcher = EntryWatcher(wanted, request.script.calls or DEFAULT_CALLS, request.inputs.stateful)
        return conversion.convert(request, functools.partial(_open_one_method, script, watcher), diagnostics)
    if request.model.weights is not None:
        raise UsageError("--weights is for one model.", hint="With several files, the script loads the weights.")
    watcher = EntryWatcher(wanted, request.script.calls, request.inputs.stateful)
    with Transaction() as transaction:
        files = FileSet(request, transaction, diagnostics)
        with _after_script(script, watcher, request, diagnostics) as compat:
            _Recording(watcher, files, compat).build_all(request.inputs)
        with staging.writing(files.folder):
            manifest.write(files.staged_folder, [_manifest_entry(built) for built in files.built.values()])
        results = files.publish()
    results.files.append(str(files.folder / manifest.NAME))
    return results


@contextlib.contextmanager
def _after_script(
    script: execution.Script, watcher: EntryWatcher, request: Request, diagnostics: Diagnostics
) -> Iterator[Compat]:
    """Runs the script. Its models can be converted inside the block."""
    folders = [*loading.import_folders(request.model), script.folder]
    with model_scope(diagnostics, request.output.keep_ops) as compat, import_roots.importable(folders):
        diagnostics.stage("Running the script")
        loading.load_plugins(request.model.plugins, compat)
        if execution.run(script, watcher, compat, request.model.trust_pickle) is not None:
            diagnostics.note("The script's call of torch.onnx.export was skipped.")
        _check_calls_were_seen(watcher)
        yield compat


def _check_calls_were_seen(watcher: EntryWatcher) -> None:
    for name in watcher.wanted:
        if name not in watcher.names:
            raise UsageError(f"The script calls no module or method '{name}'.", hint=suggest(name, watcher.names))
    if not watcher.groups:
        raise UsageError(
            "The script ended without a call of a torch.nn.Module that takes tensors and returns some.",
            hint="Give it the arguments that make it run inference.",
        )


@contextlib.contextmanager
def _open_one_method(
    script: execution.Script, watcher: EntryWatcher, request: Request, context: ConversionContext
) -> Iterator[GraphSource]:
    with _after_script(script, watcher, request, context.diagnostics) as compat:
        group, *others = sorted(watcher.groups, key=lambda each: -each.count)
        if others:
            context.diagnostics.warn(
                f"One file cannot serve all these calls, so it is for {group.count} of them. --all writes the others."
            )
        request = replace(request, inputs=scoping.without_prefix(watcher.wanted[0], request.inputs))
        yield ModelSource(_bind(group, watcher, request, compat), request.output.accept_limits)


def _bind(group: CallGroup, watcher: EntryWatcher, request: Request, compat: Compat) -> BoundModel:
    bound_model = record.bind_called_model(replace(group.watched, calls=group.calls), request, compat)
    if watcher.assigned:
        modules = {id(module) for module in bound_model.model.modules()}
        read = state_reads.names_read_by_code(bound_model)
        for (module, attribute), setter in watcher.assigned.items():
            if module in modules and attribute in read:
                compat.diagnostics.warn(
                    f"{setter} leaves tensors in `{attribute}`. The file holds them as they were at its first call, "
                    "and is wrong for any others."
                )
    return bound_model


class _Recording:
    """Turns the groups of one script's calls into files."""

    def __init__(self, watcher: EntryWatcher, files: FileSet, compat: Compat) -> None:
        self._watcher = watcher
        self._files = files
        self._compat = compat
        self._bound_models: dict[str, BoundModel] = {}

    def build_all(self, given: InputOptions) -> None:
        groups = _named(self._groups_to_convert())
        scopes = scoping.Scopes({name: _argument_names(group) for name, group in groups.items()})
        options = {name: scopes.options_of(name, given) for name in groups}
        with_axes = {
            name: replace(own, dynamic=own.dynamic or _varied_axes(groups[name], own)) for name, own in options.items()
        }
        share_ranges(scopes, with_axes, given.ranges)
        for name, group in groups.items():
            try:
                self._build_group(name, group, replace(options[name], ranges=with_axes[name].ranges))
            except ConversionError as error:
                if id(methods.owner_of(group.watched.model)) in self._watcher.changed_modules:
                    cause = (
                        "The script changes this module's weights or attributes between its calls, and a file holds "
                        "those of the first. If that is the cause, --calls N counts only the first N."
                    )
                    error.hint = f"{error.hint or ''} {cause}".strip()
                if len(groups) > 1 or isinstance(group.watched.model, methods.Method):
                    way_out = "To convert only some calls, or those inside this one, name each with --method."
                    error.hint = f"{error.hint or ''} {way_out}".strip()
                raise
        shared_state.check({name: self._bound_models[name] for name in self._files.built})

    def _groups_to_convert(self) -> list[CallGroup]:
        """A library's module without weights is a transform or a loss, unless it was named or is all there is."""
        watcher = self._watcher
        diagnostics = self._compat.diagnostics
        if watcher.looked_through:
            diagnostics.note(
                f"No file stands for {list_briefly(watcher.looked_through)}, which took or returned no tensor."
            )
        helpers = [group for group in watcher.groups if _is_library_helper(group)]
        if watcher.wanted or len(helpers) in (0, len(watcher.groups)):
            return watcher.groups
        names = dict.fromkeys(map(_file_name, helpers))
        diagnostics.note(f"Left to PyTorch, as a library's modules without weights: {list_briefly(names)}.")
        return [group for group in watcher.groups if not _is_library_helper(group)]

    def _build_group(self, name: str, group: CallGroup, options: InputOptions) -> None:
        if options.keep_outputs is None:
            options = replace(options, keep_outputs=group.outputs_to_keep())
        chosen = options.variables or []
        varied = [path for path in group.varied_numbers() if not _is_among(path, chosen)]
        if not varied:
            self._build(name, group, options)
            return
        listed = list_briefly(varied)
        try:
            self._build(name, group, replace(options, variables=[*chosen, *varied]))
            self._files.built[name].diagnostics.note(f"Numbers that varied between the calls are inputs: {listed}.")
        except ConversionError as refusal:
            if not group.has_every_setting:
                refusal.message += f" The script passes too many values of {listed} for each to get a file."
                raise
            for number, part in enumerate(group.split_by(varied), 1):
                self._build(f"{name}-{number}", part, options)
            self._compat.diagnostics.warn(
                f"Each value of {listed} that the script gave {name} has a file of its own, as they cannot be inputs. "
                f"{refusal.message}"
            )

    def _build(self, name: str, group: CallGroup, options: InputOptions) -> None:
        @contextlib.contextmanager
        def open_source(request: Request, context: ConversionContext) -> Iterator[GraphSource]:
            with contextlib.closing(_bind(group, self._watcher, request, self._compat)) as bound_model:
                self._bound_models[name] = bound_model
                yield ModelSource(bound_model, request.output.accept_limits)

        self._files.build(name, self._files.request_for(name, options), open_source)


def _is_among(path: str, variables: Sequence[str]) -> bool:
    return any(path == name or path.startswith(f"{name}.") for name in variables)


def _is_library_helper(group: CallGroup) -> bool:
    owner = methods.owner_of(group.watched.model)
    files = {origin.file_of_module(type(layer).__module__) for layer in owner.modules()}
    return not owner.state_dict() and all(map(origin.is_installed, files))


def _file_name(group: CallGroup) -> str:
    entry = group.watched.model
    name = re.sub(r"\W", "_", methods.class_name(methods.owner_of(entry)))
    if isinstance(entry, methods.Method):
        return f"{name}.{entry.name}"
    return name


def _named(groups: Sequence[CallGroup]) -> dict[str, CallGroup]:
    """`Net`, `Net_2`, `Net.encode`. Some file systems do not tell upper from lower case."""
    named: dict[str, CallGroup] = {}
    for group in groups:
        name = _file_name(group)
        number = 1
        while name.casefold() in map(str.casefold, named):
            number += 1
            name = f"{_file_name(group)}_{number}"
        named[name] = group
    return named


def _bound_calls(group: CallGroup) -> list[binding.Call]:
    return [binding.bind(group.watched.model, call.arguments) for call in group.calls]


def _input_names(call: binding.Call) -> list[str]:
    return pytree.unique_names([path for path, _ in call.tensors()], "input")


def _argument_names(group: CallGroup) -> list[str]:
    parameters = [parameter.name for parameter in binding.parameters(group.watched.model)]
    return list(dict.fromkeys([*parameters, *_input_names(_bound_calls(group)[0])]))


def _varied_axes(group: CallGroup, options: InputOptions) -> dict[str, dict[int, str]]:
    calls = _bound_calls(group)
    names = _input_names(calls[0])
    names[: len(options.input_names or ())] = options.input_names or ()
    return record.varied_axes(names, [[tensor for _, tensor in call.tensors()] for call in calls])


def _manifest_entry(built: BuiltFile) -> manifest.Entry:
    interface = built.interface
    call = CallForm.from_json(interface.call or {}, built.path)
    return {
        "file": built.path.name,
        "class": call.class_name,
        "method": call.method,
        "arguments": {port["name"]: path for port, path in zip(interface.inputs, call.inputs)},
        "constants": call.constants,
        "inputs": interface.inputs,
        "outputs": interface.outputs,
        "valid_for": interface.valid_for,
        "state": interface.state,
    }
