"""`check`: whether a file is valid and loads, and which of its nodes a target cannot take."""

from __future__ import annotations

from pathlib import Path

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, UsageError
from torchferry.core.job_results import Review
from torchferry.graph import files
from torchferry.lower import OpsetTarget, custom_nodes, legality
from torchferry.options.groups import Request, TargetOptions
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.targets import registry
from torchferry.targets.onnx import backend as onnx_backend
from torchferry.targets.selection import choose_backend


def run(path: Path, request: Request, diagnostics: Diagnostics) -> Review:
    diagnostics.stage("Checking")
    file_target = registry.of_file(path)
    for_ = request.target.for_
    review = Review(file=str(path), opset=None, problems=[])
    lowering_target = None
    if for_ is not None:
        lowering_target = choose_backend(TargetOptions(for_=for_)).lowering_target
        review.target = str(lowering_target)
    if file_target is registry.ONNX:
        _check_onnx(path, lowering_target, request, review)
    elif for_ not in (None, file_target.name):
        raise UsageError(f"{path} is a {file_target.name} file, and only ONNX can be checked for another target.")
    with Runner(registry.runtime_of(path, request.target.provider)) as runner:
        try:
            runner.open(path)
            review.notes = runner.notes
        except RuntimeFailure as failure:
            review.problems.append(failure.message)
    return review


def _check_onnx(path: Path, lowering_target: OpsetTarget | None, request: Request, review: Review) -> None:
    model = files.read(path)
    review.opset = model.opset_imports.get("")
    try:
        onnx_backend.check(path)
    except ConversionError as error:
        review.problems.append(error.message)
    if lowering_target is None:
        return
    # A profile's consumer reads the file as it stands. For a target, it is converted first.
    is_profile = request.target.for_ not in registry.names()
    with custom_nodes.registered_expansions(request.model.plugins, None):
        review.findings = legality.find_illegal_nodes(model, lowering_target, is_profile)
