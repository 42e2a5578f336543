"""The job of `torchferry check`."""

from __future__ import annotations

from pathlib import Path

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, UsageError
from torchferry.core.job_results import Review
from torchferry.graph import files
from torchferry.lower import custom_nodes, legality
from torchferry.runtimes import opening
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.targets import choosing
from torchferry.targets.onnx import backend as onnx_backend


def check(
    path: Path, wanted: str | None, plugins: list[Path], provider: str | None, diagnostics: Diagnostics
) -> Review:
    diagnostics.stage("Checking")
    kind, target = opening.target_of(path), None if wanted is None else choosing.named(wanted)
    review = Review(str(path), None, [], str(target) if target else None)
    if kind == "onnx":
        model = files.read(path)
        review.opset = model.opset_imports.get("")
        try:
            onnx_backend.check(path)
        except ConversionError as error:
            review.problems.append(error.message)
        if target is not None:
            with custom_nodes.expansions(plugins, None):
                review.findings = legality.findings(model, target, as_it_stands=wanted not in choosing.NAMES)
    elif wanted not in (None, kind):
        raise UsageError(f"{path} is a {kind} file, and only ONNX can be checked for another target.")
    with Runner(opening.runtime_of(path, provider)) as runner:
        try:
            runner.open(path)
            review.notes = runner.notes
        except RuntimeFailure as failure:
            review.problems.append(failure.message)
    return review
