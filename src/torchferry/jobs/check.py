"""`check`: whether a file is valid and loads, and which of its nodes a target cannot take."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, UsageError
from torchferry.core.job_results import Review
from torchferry.graph import files
from torchferry.lower import custom_nodes
from torchferry.options.groups import Request, TargetOptions
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.runtimes.runtime import Runtime
from torchferry.targets import registry
from torchferry.targets.onnx import backend as onnx_backend
from torchferry.targets.selection import choose_backend, find_profile
from torchferry.targets.target import OnnxProfile


def run(path: Path, request: Request, diagnostics: Diagnostics) -> Review:
    diagnostics.stage("Checking")
    file_target = registry.of_file(path)
    for_ = request.target.for_
    review = Review(file=str(path), opset=None, problems=[])
    profile = None
    backend = None
    if for_ in registry.names():
        backend = choose_backend(TargetOptions(for_=for_))
        review.target = str(backend.lowering_target)
    elif for_ is not None:
        profile, argument = find_profile(for_)
    if file_target is not registry.ONNX and for_ not in (None, file_target.name):
        raise UsageError(f"{path} is a {file_target.name} file, and only ONNX can be checked for another target.")

    if file_target is registry.ONNX:
        model = _read_and_check(path, review)
        with custom_nodes.registered_expansions(request.model.plugins, None):
            # A profile's consumer reads the file as it stands. For a target, it is converted first.
            if profile is not None:
                profile.review(argument, model, review)
            elif backend is not None:
                review.findings = backend.findings(model)

    with Runner(_runtime_to_load_in(path, profile, request.target.provider, review)) as runner:
        try:
            runner.open(path)
            review.notes += runner.notes
        except RuntimeFailure as failure:
            review.problems.append(failure.message)
    return review


def _read_and_check(path: Path, review: Review) -> ir.Model:
    model = files.read(path)
    review.opset = model.opset_imports.get("")
    try:
        onnx_backend.check(path)
    except ConversionError as error:
        review.problems.append(error.message)
    return model


def _runtime_to_load_in(path: Path, profile: OnnxProfile | None, provider: str | None, review: Review) -> Runtime:
    """That is the profile's own, if it has one and that is installed. The nodes can be checked without it."""
    own_runtime = None if profile is None else profile.own_runtime()
    if own_runtime is None or provider is not None:
        return registry.runtime_of(path, provider)
    try:
        own_runtime.require()
    except ConversionError as error:
        review.notes.append(f"It was loaded in ONNX Runtime, not in {own_runtime.name}. {error.message} {error.hint}")
        return registry.ONNX.runtime()
    return own_runtime
