"""Writes a new file from an existing one. That imports no torch, unless a PyTorch model is the reference."""

from __future__ import annotations

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

from torchferry import pipeline
from torchferry.api import original
from torchferry.core import contract
from torchferry.core.contract import Axes
from torchferry.core.domain import Domain
from torchferry.core.errors import MismatchError, UsageError, shorten
from torchferry.core.request import Example, Source
from torchferry.core.result import Journal, Result
from torchferry.delivery.order import Order, prepared
from torchferry.graph import files
from torchferry.graph.draft import Draft
from torchferry.lower import custom
from torchferry.runners.runner import Runner, RuntimeFailure
from torchferry.sources import feeding, images
from torchferry.sources.images import Preparation
from torchferry.verification.candidate import Candidate
from torchferry.verification.probes import ProbePlan


def convert(
    source: Source, example: Example, order: Order, journal: Journal, reference: object, dcn_mask: str | None
) -> Result:
    if reference is None and (source.weights is not None or source.paths):
        raise UsageError("With an ONNX file, --weights and --path are for the model that --reference names.")
    if reference is None and (source.pre or source.post):
        raise UsageError("--pre and --post are recorded with a PyTorch model, and cannot be added to an ONNX file.")
    journal.stage("Loading")
    draft = Draft(Path(source.model))
    if order.precision and draft.original.precision:
        raise UsageError(f"{draft.path} is {draft.original.precision['kind']} already. Narrow the float file.")
    if order.precision and not (order.precision.files or example.samples) and example.inputs is None:
        journal.warn("The inputs were made up, and larger ones may overflow fp16. Give a real one with --input.")
    for ports, names in (files.inputs, example.input_names), (files.outputs, example.output_names):
        if len(names or ()) > len(ports(draft.model)):
            raise UsageError(f"{len(names or ())} names were given for {len(ports(draft.model))} tensors.")
        draft.rename({port["name"]: name for port, name in zip(ports(draft.model), names or ())})
    for name, labels in (example.dynamic or {}).items():
        draft.set_axes(next((new for new, old in draft.aliases.items() if old == name), name), labels)
    if any(map(custom.is_dcn, draft.model.graph.all_nodes())):
        journal.repair("Wrote each DCNv2 plugin node in standard operators.")
        if dcn_mask is None and reference is None:
            journal.warn(
                "DCNv2's mask was taken to need its sigmoid still. If it has it, pass --dcn-mask probabilities."
            )
    with custom.expansions(source.plugins, dcn_mask):
        if reference is None:
            return deliver(draft, example, order, journal)
        from torchferry.api import model_jobs

        draft.finish()
        model, given = (
            dataclasses.replace(source, model=reference),
            Example(example.inputs, None, example.ranges, example.samples, image=example.image),
        )
        with (
            prepared(order, journal) as delivery,
            model_jobs.held_against(files.interface(draft.model, draft.path), model, given, journal) as baseline,
        ):
            return pipeline.deliver(
                delivery,
                lambda: Candidate(**vars(baseline), model=draft.model, imported=True, **_hints(draft, example)),
            )


def _hints(draft: Draft, example: Example) -> dict[str, Any]:
    """What the original says of its images and classes holds as long as it keeps its inputs and its outputs."""
    stored, now = draft.original, files.interface(draft.model, draft.path)
    same_inputs, same_outputs = (
        {draft.aliases.get(port["name"], port["name"]) for port in new} >= {port["name"] for port in old}
        for old, new in ((stored.inputs, now.inputs), (stored.outputs, now.outputs))
    )
    image = Preparation.of(stored.image if same_inputs else None, example.image).settings()
    return {"image": image, "labels": stored.labels if same_outputs else ()}


def deliver(draft: Draft, example: Example, order: Order, journal: Journal) -> Result:
    draft.finish()
    if draft.defaults:
        journal.repair(f"Inputs that have a stored value became constants: {shorten(draft.defaults)}.")
    hints, ports = _hints(draft, example), list(draft.original_inputs.values())
    by_key = dict(enumerate(ports)) | draft.original_inputs

    def read(key: Any, path: Path) -> Any:
        port = by_key.get(key, ports[0])
        return feeding.image(path, Preparation.of(hints["image"]).for_port(port), port, draft.limits)[0]

    example = dataclasses.replace(example, inputs=images.read_files(example.inputs, read))
    with (
        prepared(order, journal) as delivery,
        Runner() as second,
        tempfile.TemporaryDirectory() as folder,
    ):
        reference = original.as_reference(draft, example, second, Path(folder), journal)
        shapes = {name: array.shape for name, array in reference.example.items()} if reference else {}
        plan = ProbePlan(Domain(reference.axes if reference else Axes(), shapes), list(draft.limits), [], learns=False)
        if reference is not None:
            plan.limits += [limit for limit in contract.range_limits(reference.axes) if limit not in plan.limits]
            plan.learns = original.check_freed_axes(draft, reference, journal)
            if draft.may_change_values and original.report_changes(
                draft, reference, delivery.stage, delivery.runner, journal
            ):
                reference = None
        candidate = Candidate(plan, reference, aliases=draft.aliases, model=draft.model, imported=True, **hints)

        def as_changed(error: MismatchError) -> list[pipeline.Attempt]:
            if not draft.may_change_values or isinstance(error.__cause__, RuntimeFailure):
                return []
            journal.warn(f"The edits change the values. {error.message}")
            return [lambda: dataclasses.replace(candidate, reference=None)]

        return pipeline.deliver(delivery, lambda: candidate, as_changed)
