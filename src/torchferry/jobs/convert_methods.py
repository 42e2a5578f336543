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
from torchferry.pipeline.ahead import Opened, captured
from torchferry.pipeline.file_set import FileSet, share_ranges
from torchferry.pipeline.model_source import ModelSource, bind_loaded_model, model_scope
from torchferry.pipeline.source import GraphSource
from torchferry.sources import binding
from torchferry.sources.bound_model import BoundModel
from torchferry.sources.models import loading
from torchferry.sources.models.loading import LoadedModel
from torchferry.verification import shared_state


def run(request: Request, diagnostics: Diagnostics, opened: Opened[Methods] | None) -> Results:
    _check_options(request.model.method_names, request)
    with Transaction() as transaction:
        files = FileSet(request, transaction, diagnostics)
        with opened or open_methods(request, diagnostics) as methods:
            methods.build_all(files)
        return files.publish()


@contextlib.contextmanager
def open_methods(request: Request, diagnostics: Diagnostics) -> Iterator[Methods]:
    with model_scope(diagnostics, request.output.keep_ops) as compat:
        diagnostics.stage("Loading")
        with opening.open_model(replace(request.model, method=None), None, compat, loading.open_model) as loaded:
            yield Methods(loaded, request, compat)


def _check_options(names: Sequence[str], request: Request) -> None:
    if request.model.pre or request.model.post:
        raise UsageError("--pre and --post are for one file.", hint="Convert each --method by itself.")
    if len({name.casefold() for name in names}) < len(names):
        raise UsageError(f"Two files cannot have one name, as in --method {' --method '.join(names)}.")


class Methods:
    """The methods that a request names, of one loaded model. It is usable only within `open_methods`."""

    def __init__(self, loaded: LoadedModel, request: Request, compat: Compat) -> None:
        self._request = request
        self._compat = compat
        self._entries = {name: loading.with_method(loaded, name) for name in request.model.method_names}
        parameters = {name: binding.parameters(entry.model) for name, entry in self._entries.items()}
        scopes = Scopes({name: [each.name for each in own] for name, own in parameters.items()})
        self._options = {name: scopes.options_of(name, request.inputs) for name in self._entries}
        share_ranges(scopes, self._options, request.inputs.ranges)
        self._bound_models: dict[str, BoundModel] = {}
        #: The methods that were captured ahead, each with what was said meanwhile.
        self._captured: dict[str, tuple[Opened[GraphSource], Diagnostics]] = {}

    def capture_ahead(self) -> None:
        for name in self._entries:
            with self._compat.diagnostics.set_apart(name) as messages:
                opened = Opened(captured(self._bind(name)))
            self._captured[name] = (opened, messages)
            if opened.error is not None:
                return
            # The next method must find the model as it would after this one's file was built.
            self._bound_models[name].close()

    def build_all(self, files: FileSet) -> None:
        for name, options in self._options.items():
            try:
                files.build(name, files.request_for(name, options), functools.partial(self._open, name))
            except ConversionError as error:
                _name_file_in_flags(error, name)
                raise
        try:
            shared_state.check(self._bound_models)
        finally:
            for bound_model in self._bound_models.values():
                bound_model.close()

    def _open(self, name: str, *_: object) -> contextlib.AbstractContextManager[GraphSource]:
        if name not in self._captured:
            return self._bind(name)
        opened, messages = self._captured[name]
        self._compat.diagnostics.merge(messages)
        if opened.error is None:
            self._bound_models[name].snapshot.restore()
        return opened

    @contextlib.contextmanager
    def _bind(self, name: str) -> Iterator[GraphSource]:
        model = self._request.model
        with bind_loaded_model(
            self._entries[name], model, self._options[name], self._compat, scope=f"{name}."
        ) as bound:
            self._bound_models[name] = bound
            yield ModelSource(bound, self._request.output.accept_limits)


def _name_file_in_flags(error: ConversionError, name: str) -> None:
    """Turns the advice `--input z=SHAPE` into `--input decode.z=SHAPE`."""
    if isinstance(error, MissingArgumentsError):
        error.flags = [f"{name}.{word}" if "=" in word else word for word in error.flags]
        error.hint = (error.hint or "").replace("--input ", f"--input {name}.")
