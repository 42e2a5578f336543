"""Writes a new file from an existing one. That imports no torch, unless a PyTorch model is the reference."""

from __future__ import annotations

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

from torchferry import pipeline
from torchferry.api import original
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import MismatchError, UsageError, list_briefly
from torchferry.core.request import InputOptions, ModelOptions
from torchferry.core.result import Result
from torchferry.delivery.order import Order, prepared
from torchferry.graph import files
from torchferry.graph.edited_model import EditedModel
from torchferry.lower import custom_nodes
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.shapes import axes
from torchferry.shapes.axes import Axes
from torchferry.shapes.domain import Domain
from torchferry.sources.inputs import feeding, images
from torchferry.sources.inputs.images import ImagePreprocessing
from torchferry.verification.captured_graph import CapturedGraph
from torchferry.verification.probes import ProbePlan


def convert(
    source: ModelOptions,
    example: InputOptions,
    order: Order,
    diagnostics: Diagnostics,
    reference: object,
    dcn_mask: str | None,
) -> Result:
    if reference is None and (source.weights is not None or source.paths):
        raise UsageError("With an ONNX file, --weights and --path are for the model that --reference names.")
    if reference is None and (source.pre or source.post):
        raise UsageError("--pre and --post are recorded with a PyTorch model, and cannot be added to an ONNX file.")
    diagnostics.stage("Loading")
    draft = EditedModel(Path(source.model))
    if order.precision and draft.original.precision:
        raise UsageError(f"{draft.path} is {draft.original.precision['kind']} already. Narrow the float file.")
    if order.precision and not (order.precision.files or example.samples) and example.inputs is None:
        diagnostics.warn("The inputs were made up, and larger ones may overflow fp16. Give a real one with --input.")
    for ports, names in (files.inputs, example.input_names), (files.outputs, example.output_names):
        if len(names or ()) > len(ports(draft.model)):
            raise UsageError(f"{len(names or ())} names were given for {len(ports(draft.model))} tensors.")
        draft.rename({port["name"]: name for port, name in zip(ports(draft.model), names or ())})
    for name, labels in (example.dynamic or {}).items():
        draft.set_axes(next((new for new, old in draft.aliases.items() if old == name), name), labels)
    if any(map(custom_nodes.is_dcn, draft.model.graph.all_nodes())):
        diagnostics.repair("Wrote each DCNv2 plugin node in standard operators.")
        if dcn_mask is None and reference is None:
            diagnostics.warn(
                "DCNv2's mask was taken to need its sigmoid still. If it has it, pass --dcn-mask probabilities."
            )
    with custom_nodes.expansions(source.plugins, dcn_mask):
        if reference is None:
            return deliver(draft, example, order, diagnostics)
        from torchferry.api import model_jobs

        draft.finish()
        model, given = (
            dataclasses.replace(source, model=reference),
            InputOptions(example.inputs, None, example.ranges, example.samples, image=example.image),
        )
        with (
            prepared(order, diagnostics) as delivery,
            model_jobs.held_against(files.interface(draft.model, draft.path), model, given, diagnostics) as baseline,
        ):
            return pipeline.deliver(
                delivery,
                lambda: CapturedGraph(**vars(baseline), model=draft.model, imported=True, **_hints(draft, example)),
            )


def _hints(draft: EditedModel, example: InputOptions) -> dict[str, Any]:
    """What the original says of its images and classes holds as long as it keeps its inputs and its outputs."""
    stored, now = draft.original, files.interface(draft.model, draft.path)
    same_inputs, same_outputs = (
        {draft.aliases.get(port["name"], port["name"]) for port in new} >= {port["name"] for port in old}
        for old, new in ((stored.inputs, now.inputs), (stored.outputs, now.outputs))
    )
    image = ImagePreprocessing.of(stored.image if same_inputs else None, example.image).settings()
    return {"image": image, "labels": stored.labels if same_outputs else ()}


def deliver(draft: EditedModel, example: InputOptions, order: Order, diagnostics: Diagnostics) -> Result:
    draft.finish()
    if draft.defaults:
        diagnostics.repair(f"Inputs that have a stored value became constants: {list_briefly(draft.defaults)}.")
    hints, ports = _hints(draft, example), list(draft.original_inputs.values())
    by_key = dict(enumerate(ports)) | draft.original_inputs

    def read(key: Any, path: Path) -> Any:
        port = by_key.get(key, ports[0])
        return feeding.image(path, ImagePreprocessing.of(hints["image"]).for_port(port), port, draft.limits)[0]

    example = dataclasses.replace(example, inputs=images.read_files(example.inputs, read))
    with (
        prepared(order, diagnostics) as delivery,
        Runner() as second,
        tempfile.TemporaryDirectory() as folder,
    ):
        reference = original.as_reference(draft, example, second, Path(folder), diagnostics)
        shapes = {name: array.shape for name, array in reference.example.items()} if reference else {}
        plan = ProbePlan(Domain(reference.axes if reference else Axes(), shapes), list(draft.limits), [], learns=False)
        if reference is not None:
            plan.limits += [limit for limit in axes.range_limits(reference.axes) if limit not in plan.limits]
            plan.learns = original.check_freed_axes(draft, reference, diagnostics)
            if draft.may_change_values and original.report_changes(
                draft, reference, delivery.stage, delivery.runner, diagnostics
            ):
                reference = None
        candidate = CapturedGraph(plan, reference, aliases=draft.aliases, model=draft.model, imported=True, **hints)

        def as_changed(error: MismatchError) -> list[pipeline.Attempt]:
            if not draft.may_change_values or isinstance(error.__cause__, RuntimeFailure):
                return []
            diagnostics.warn(f"The edits change the values. {error.message}")
            return [lambda: dataclasses.replace(candidate, reference=None)]

        return pipeline.deliver(delivery, lambda: candidate, as_changed)
