"""The job of `torchferry check`."""

from __future__ import annotations

from pathlib import Path

from torchferry.core.errors import ConversionError, UsageError
from torchferry.core.outcomes import Review
from torchferry.core.result import Journal
from torchferry.graph import files
from torchferry.lower import custom, objections
from torchferry.runners import opening
from torchferry.runners.runner import Runner, RuntimeFailure
from torchferry.targets import choosing, onnx


def check(path: Path, wanted: str | None, plugins: list[Path], provider: str | None, journal: Journal) -> Review:
    journal.stage("Checking")
    kind, target = opening.target_of(path), None if wanted is None else choosing.named(wanted)
    review = Review(str(path), None, [], str(target) if target else None)
    if kind == "onnx":
        model = files.read(path)
        review.opset = model.opset_imports.get("")
        try:
            onnx.check(path)
        except ConversionError as error:
            review.problems.append(error.message)
        if target is not None:
            with custom.expansions(plugins, None):
                review.findings = objections.findings(model, target, as_it_stands=wanted not in choosing.NAMES)
    elif wanted not in (None, kind):
        raise UsageError(f"{path} is a {kind} file, and only ONNX can be checked for another target.")
    with Runner(opening.runtime_of(path, provider)) as runner:
        try:
            runner.open(path)
            review.notes = runner.notes
        except RuntimeFailure as failure:
            review.problems.append(failure.message)
    return review
