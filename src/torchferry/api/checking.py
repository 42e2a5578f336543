"""The job of `torchferry check`."""

from __future__ import annotations

from pathlib import Path

from torchferry.core.errors import ConversionError
from torchferry.core.result import Journal, Review
from torchferry.graph import files
from torchferry.lower import Target, custom, objections
from torchferry.runners.runner import Runner, RuntimeFailure
from torchferry.targets import onnx


def check(path: Path, target: Target | None, plugins: list[Path], journal: Journal) -> Review:
    journal.stage("Checking")
    model = files.read(path)
    review = Review(str(path), model.opset_imports.get(""), [], str(target) if target else None)
    try:
        onnx.check(path)
    except ConversionError as error:
        review.problems.append(error.message)
    with Runner() as runner:
        try:
            runner.open(path)
        except RuntimeFailure as failure:
            review.problems.append(failure.message)
    if target is not None:
        with custom.expansions(plugins, None):
            review.findings = objections.findings(model, target)
    return review
