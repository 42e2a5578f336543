"""`convert` with several `--method`s: one file for each, in one folder.

The model is built once, so that all the files hold the same weights even where those are drawn at random.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchferry.compat.scope import Compat
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, MissingArgumentsError, UsageError
from torchferry.core.result import Results
from torchferry.core.staging import Transaction
from torchferry.discovery import opening
from torchferry.options.groups import Request
from torchferry.options.scoping import Scopes
from torchferry.pipeline.context import ConversionContext
from torchferry.pipeline.file_set import FileSet, share_ranges
from torchferry.pipeline.model_source import ModelSource, bind_loaded_model, model_scope
from torchferry.pipeline.source import GraphSource
from torchferry.sources import binding
from torchferry.sources.bound_model import BoundModel
from torchferry.sources.models import loading
from torchferry.sources.models.loading import LoadedModel
from torchferry.verification import shared_state


def run(request: Request, diagnostics: Diagnostics) -> Results:
    names = request.model.method_names
    _check_options(names, request)
    with Transaction() as transaction:
        files = FileSet(request, transaction, diagnostics)
        with model_scope(diagnostics, request.output.keep_ops) as compat:
            diagnostics.stage("Loading")
            with opening.open_model(replace(request.model, method=None), None, compat, loading.open_model) as loaded:
                entries = {name: loading.with_method(loaded, name) for name in names}
                _build_all(entries, request, files, compat)
        return files.publish()


def _check_options(names: Sequence[str], request: Request) -> None:
    if request.model.pre or request.model.post:
        raise UsageError("--pre and --post are for one file.", hint="Convert each --method by itself.")
    if len({name.casefold() for name in names}) < len(names):
        raise UsageError(f"Two files cannot have one name, as in --method {' --method '.join(names)}.")


def _build_all(entries: dict[str, LoadedModel], request: Request, files: FileSet, compat: Compat) -> None:
    scopes = Scopes({name: [each.name for each in binding.parameters(entry.model)] for name, entry in entries.items()})
    options = {name: scopes.options_of(name, request.inputs) for name in entries}
    share_ranges(scopes, options, request.inputs.ranges)
    bound_models: dict[str, BoundModel] = {}

    @contextlib.contextmanager
    def open_source(name: str, request: Request, context: ConversionContext) -> Iterator[GraphSource]:
        with bind_loaded_model(entries[name], request.model, request.inputs, compat, scope=f"{name}.") as bound_model:
            bound_models[name] = bound_model
            yield ModelSource(bound_model, request.output.accept_limits)

    for name in entries:
        try:
            files.build(name, files.request_for(name, options[name]), functools.partial(open_source, name))
        except ConversionError as error:
            _name_file_in_flags(error, name)
            raise
    try:
        shared_state.check(bound_models)
    finally:
        for bound_model in bound_models.values():
            bound_model.close()


def _name_file_in_flags(error: ConversionError, name: str) -> None:
    """Turns the advice `--input z=SHAPE` into `--input decode.z=SHAPE`."""
    if isinstance(error, MissingArgumentsError):
        error.flags = [f"{name}.{word}" if "=" in word else word for word in error.flags]
        error.hint = (error.hint or "").replace("--input ", f"--input {name}.")
