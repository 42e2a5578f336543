"""Builds several files into one folder, and publishes all of them or none."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchferry.core.diagnostics import MESSAGE_KINDS, Diagnostics
from torchferry.core.errors import ConversionError, UsageError, suggest
from torchferry.core.evidence import Evidence
from torchferry.core.interface import Interface, Port, StatePair
from torchferry.core.result import Part, Result, Results
from torchferry.core.staging import Transaction
from torchferry.options.groups import Request
from torchferry.options.inputs import InputOptions
from torchferry.options.scoping import Scopes
from torchferry.pipeline import conversion
from torchferry.pipeline.publishing import BuiltFile, publish
from torchferry.pipeline.source import SourceOpener
from torchferry.targets import registry
from torchferry.targets.selection import choose_backend


class FileSet:
    """The files of one job, whose OUT is a folder. The constructor checks the options, before any work is done."""

    def __init__(self, request: Request, transaction: Transaction, diagnostics: Diagnostics) -> None:
        self.folder = Path(request.output.path)
        #: Where to write a side file, such as a manifest.
        self.staged_folder = transaction.stage(self.folder, is_folder=True)
        self.built: dict[str, BuiltFile] = {}
        self._transaction = transaction
        self._diagnostics = diagnostics
        self._seconds: dict[str, float] = {}
        self._request = request
        if request.target.to is None and request.target.for_ is None:
            self._request = replace(request, target=replace(request.target, to=registry.for_output(self.folder).name))
        backend = choose_backend(self._request.target, self.folder)
        backend.runtime.require()
        target = registry.by_name(self._request.target.to or _named_target(request.target.for_))
        self._suffix = backend.suffix or target.suffix or next(iter(target.output_endings), "")

    def request_for(self, name: str, inputs: InputOptions) -> Request:
        """The job's request, as it would be for this file alone."""
        output = replace(self._request.output, path=self.folder / f"{name}{self._suffix}")
        if output.save_cases is not None:
            output.save_cases = Path(output.save_cases, name)
        quantization = self._request.quantization
        if quantization.calibration is not None and Path(quantization.calibration, name).is_dir():
            quantization = replace(quantization, calibration=Path(quantization.calibration, name))
        return replace(self._request, inputs=inputs, output=output, quantization=quantization)

    def build(self, name: str, request: Request, open_source: SourceOpener) -> None:
        """Adds one file. After a refusal, which names the file, the set is as it was."""
        diagnostics = self._diagnostics
        diagnostics.evidence = Evidence(is_wanted=diagnostics.evidence.is_wanted)
        start = diagnostics.seconds
        try:
            with diagnostics.set_apart(name) as own, self._transaction.attempt():
                built = conversion.build(request, open_source, self._transaction, diagnostics)
        except ConversionError as error:
            error.message = f"{name}: {error.message}"
            raise
        own.evidence = diagnostics.evidence
        self.built[name] = replace(built, diagnostics=own)
        self._seconds[name] = diagnostics.seconds - start

    def publish(self) -> Results:
        results = publish(self._transaction, list(self.built.values()))
        parts = []
        for name, result in zip(self.built, results):
            result.seconds = self._seconds[name]
            parts.append(Part(name, result))
        combined = _combined(parts, self._diagnostics)
        self._diagnostics.evidence = Evidence(
            interface=Interface(combined.inputs, combined.outputs, combined.valid_for),
            runtime=self._diagnostics.evidence.runtime,
            checks=combined.checks,
            parts={name: built.diagnostics.evidence for name, built in self.built.items()},
        )
        return combined


def _named_target(for_: str | None) -> str:
    """`--for` names a target, or a profile of ONNX."""
    return str(for_) if for_ in registry.names() else registry.ONNX.name


def _combined(parts: list[Part], diagnostics: Diagnostics) -> Results:
    """A program that reads one file's fields finds them here for all the files, each entry under its file's name."""
    combined = Results(files=[], verified=True, inputs=[], outputs=[], seconds=diagnostics.seconds, parts=parts)
    for part in parts:
        result = part.result
        combined.files += result.files
        combined.verified &= result.verified
        combined.inputs += _renamed(result.inputs, part.name)
        combined.outputs += _renamed(result.outputs, part.name)
        combined.valid_for += [limit | {"text": f"{part.name}: {limit['text']}"} for limit in result.valid_for]
        combined.checks += [check | {"probe": f"{part.name}: {check['probe']}"} for check in result.checks]
        combined.state += [
            StatePair(input=f"{part.name}.{pair['input']}", output=f"{part.name}.{pair['output']}")
            for pair in result.state
        ]
        combined.guards += result.guards
        _add_messages(result, part.name, diagnostics)
    combined.discovered = diagnostics.discovered
    combined.repairs = diagnostics.repairs
    combined.warnings = diagnostics.warnings
    combined.notes = diagnostics.notes
    return combined


def _renamed(ports: list[Port], file: str) -> list[Port]:
    return [port | {"name": f"{file}.{port['name']}"} for port in ports]


def _add_messages(result: Result, file: str, diagnostics: Diagnostics) -> None:
    for kind in MESSAGE_KINDS:
        getattr(diagnostics, kind).extend(f"{file}: {text}" for text in getattr(result, kind))


def share_ranges(scopes: Scopes, options: Mapping[str, InputOptions], ranges: Mapping[str, Any] | None) -> None:
    """Gives each file the ranges of the axes that it has. A range that is for none of them is an error."""
    known: set[str] = set()
    for name, own in options.items():
        axes = _axis_names(own.dynamic)
        own.ranges = scopes.ranges_of(name, ranges, axes) or None
        known.update(axes or (), own.ranges or (), (f"{name}.{axis}" for axis in own.ranges or ()))
    for key in ranges or ():
        if key not in known:
            raise UsageError(f"--range names '{key}', which is no file's dynamic axis.", hint=suggest(key, known))


def _axis_names(dynamic: Any) -> list[str] | None:
    if isinstance(dynamic, str):
        return None
    return [label for axes in (dynamic or {}).values() if isinstance(axes, Mapping) for label in axes.values()]
