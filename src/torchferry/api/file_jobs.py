"""Jobs on an existing file. They import no torch, unless a PyTorch model is given as the reference."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from torchferry import pipeline
from torchferry.core import contract, staging
from torchferry.core.contract import Axes, describe_shape
from torchferry.core.domain import Domain
from torchferry.core.errors import ConversionError, MismatchError, UsageError, shorten
from torchferry.core.request import Example, Source
from torchferry.core.result import Journal, Result, Review
from torchferry.graph import editing, files, surgery
from torchferry.graph.builder import shape_of
from torchferry.lower import Target, custom, objections
from torchferry.runners.runner import Runner, RuntimeFailure
from torchferry.targets import onnx
from torchferry.verification.candidate import Candidate
from torchferry.verification.file_reference import FileReference
from torchferry.verification.probes import Plan
from torchferry.verification.tolerance import differing


class Draft:
    """A file's graph while it is edited, and how it relates to the original."""

    def __init__(self, path: Path) -> None:
        original = files.read(path)
        #: Inputs that have a stored value, which they now always have.
        self.defaults = [
            str(value.name) for value in original.graph.inputs if value.is_initializer() and original.ir_version > 3
        ]
        self.path, self.model = path, files.prepared(original)
        self.original_inputs = {port["name"]: port for port in files.inputs(self.model)}
        self.limits = contract.read_valid_for(self.model.metadata_props, path)
        self.may_change_values = False
        #: The original's name for each input and output that has another now.
        self.aliases: dict[str, str] = {}
        #: By the original's names.
        self.axes: dict[str, dict[int, int | str]] = {}

    def rename(self, names: Mapping[str, str]) -> None:
        surgery.rename(self.model.graph, names)
        self.aliases = {name: old for name, old in self.aliases.items() if name not in names} | {
            new: self.aliases.get(old, old) for old, new in names.items()
        }

    def set_axes(self, name: str, sizes: Mapping[int, int | str]) -> None:
        before = {value: list(shape_of(value) or []) for value in self.model.graph.inputs}
        surgery.set_axes(self.model.graph, name, sizes)
        for value, old in before.items():
            for axis, (was, now) in enumerate(zip(old, shape_of(value) or [])):
                if was != now:
                    self.axes.setdefault(self.aliases.get(str(value.name), str(value.name)), {})[axis] = now or ""
                    self.limits = contract.with_axis(self.limits, was, now) if isinstance(was, str) else self.limits
                    if axis == 0 and isinstance(was, int):
                        surgery.free_reshapes(self.model.graph, [value])

    def was_fixed(self, name: str, axis: int) -> bool:
        shape = self.original_inputs[name]["shape"] if name in self.original_inputs else []
        return axis < len(shape) and isinstance(size := shape[axis], int) and size >= 0


def convert(
    source: Source, example: Example, order: pipeline.Order, journal: Journal, reference: object, dcn_mask: str | None
) -> Result:
    if reference is None and (source.weights is not None or source.paths):
        raise UsageError("With an ONNX file, --weights and --path are for the model that --reference names.")
    journal.stage("Loading")
    draft = Draft(Path(source.model))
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
        from torchferry.api import jobs

        _finish(draft)
        model, given = (
            dataclasses.replace(source, model=reference),
            Example(example.inputs, None, example.ranges, example.samples),
        )
        with (
            staging.staged(order.path) as stage,
            Runner() as runner,
            jobs.held_against(draft.model, draft.path, model, given, journal) as candidate,
        ):
            return pipeline.deliver(lambda: candidate, order, stage, runner, journal)


def deliver(draft: Draft, example: Example, order: pipeline.Order, journal: Journal) -> Result:
    _finish(draft)
    if draft.defaults:
        journal.repair(f"Inputs that have a stored value became constants: {shorten(draft.defaults)}.")
    with (
        staging.staged(order.path) as stage,
        Runner() as runner,
        Runner() as original,
        tempfile.TemporaryDirectory() as folder,
    ):
        reference = _reference(draft, example, original, Path(folder), journal)
        shapes = {name: array.shape for name, array in reference.example.items()} if reference else {}
        plan = Plan(Domain(reference.axes if reference else Axes(), shapes), list(draft.limits), [], learns=False)
        if reference is not None:
            plan.limits += [limit for limit in contract.range_limits(reference.axes) if limit not in plan.limits]
            plan.learns = _check_freed_axes(draft, reference, journal)
            if draft.may_change_values and _report_changes(draft, reference, stage, runner, journal):
                reference = None
        candidate = Candidate(draft.model, plan, reference, aliases=draft.aliases, imported=True)

        def as_changed(error: MismatchError) -> list[pipeline.Attempt]:
            if not draft.may_change_values or isinstance(error.__cause__, RuntimeFailure):
                return []
            journal.warn(f"The edits change the values. {error.message}")
            return [lambda: dataclasses.replace(candidate, reference=None)]

        return pipeline.deliver(lambda: candidate, order, stage, runner, journal, as_changed)


def _finish(draft: Draft) -> None:
    editing.tidy(draft.model)
    stored = {value: value.shape for value in draft.model.graph.outputs}
    files.infer_shapes(draft.model, outputs_too=bool(draft.axes) or draft.may_change_values)
    for value, shape in stored.items():
        if value.shape is None and shape is not None:
            value.shape = ir.Shape([None] * len(shape))


def _reference(draft: Draft, example: Example, runner: Runner, folder: Path, journal: Journal) -> FileReference | None:
    """The original, with the tensors at which the draft starts and ends as its outputs."""
    graph = draft.model.graph
    wanted = [draft.aliases.get(str(value.name), str(value.name)) for value in (*graph.inputs, *graph.outputs)]
    rebatched = [name for name, axes in draft.axes.items() if 0 in axes and draft.was_fixed(name, 0)]
    ports = [
        port | {"shape": [draft.axes.get(name, {}).get(i, n) for i, n in enumerate(port["shape"])]}
        for name, port in draft.original_inputs.items()
    ]

    freed = {
        size: int(str(draft.original_inputs[name]["shape"][axis]))
        for name, axes in draft.axes.items()
        for axis, size in axes.items()
        if isinstance(size, str) and draft.was_fixed(name, axis)
    }

    def write(change: Callable[[np.ndarray], np.ndarray] | None) -> Path:
        original = files.read(draft.path)
        if (
            change is None
            and not draft.axes
            and {*wanted} <= {value.name for value in (*original.graph.inputs, *original.graph.outputs)}
        ):
            return draft.path
        original = files.prepared(original)
        inside = {value.name for node in original.graph for value in node.outputs}
        surgery.add_outputs(original.graph, [name for name in wanted if name in inside])
        for name, axes in draft.axes.items():
            if name in draft.original_inputs:
                surgery.set_axes(
                    original.graph, name, {i: size for i, size in axes.items() if i or name not in rebatched}
                )
        files.infer_shapes(original, outputs_too=True)
        for value in original.graph.initializers.values() if change else ():
            value.const_value = ir.tensor(change(value.const_value.numpy()))  # type: ignore[misc, union-attr]
        onnx.write(original, path := folder / ("nudged.onnx" if change else "original.onnx"))
        return path

    plain = all(
        isinstance(value.type, ir.TensorType)
        and value.type.dtype.numpy().isbuiltin == 1
        and not value.type.dtype.is_string()
        for value in (*graph.inputs, *graph.outputs)
    )
    try:
        if not plain:
            raise RuntimeFailure("Its inputs or outputs are not plain tensors of numbers.")
        batch = (int(str(draft.original_inputs[rebatched[0]]["shape"][0])), rebatched) if rebatched else None
        reference = FileReference(runner, write, ports, draft.limits, example, batch, freed)
    except RuntimeFailure as failure:
        journal.warn(
            "NOT VERIFIED, as the original cannot be run here; `convert --reference MODEL` verifies it "
            f"against PyTorch. {failure.message}"
        )
        return None
    if strangers := [name for name in wanted if name not in reference.example | reference.expected]:
        journal.warn(f"NOT VERIFIED, as the original has no tensor '{strangers[0]}' to compare with.")
        return None
    return reference


def _check_freed_axes(draft: Draft, reference: FileReference, journal: Journal) -> bool:
    """Whether there are any, beside the batch. A graph may have a size built in, and then fails on others."""
    found = False
    for name, axes in draft.axes.items():
        for axis, size in axes.items():
            if not axis or not draft.was_fixed(name, axis):
                continue
            old, found = draft.original_inputs[name]["shape"][axis], True
            if isinstance(size, str) and not reference.takes_another(reference.axes.labels[name][axis], int(str(old))):
                raise ConversionError(
                    f"Axis {axis} of '{name}' cannot be freed: its size is built into the graph. {reference.complaint}"
                )
            journal.warn(
                f"The original takes only {old} on axis {axis} of '{name}'. At other sizes its graph runs, "
                "but nothing says what it should give."
            )
    return found


def _report_changes(draft: Draft, reference: FileReference, stage: Path, runner: Runner, journal: Journal) -> bool:
    """Whether the edits change any output on the example, or on much larger values."""
    with staging.writing(stage):
        onnx.write(draft.model, stage)
    onnx.check(stage, draft.model)
    changed: dict[str, str] = {}
    for feed, expected, slack in reference.trials():
        try:
            runner.open(stage)
            got = runner.run(
                {
                    port["name"]: (expected | feed)[draft.aliases.get(port["name"], port["name"])]
                    for port in files.inputs(draft.model)
                }
            )
        except RuntimeFailure as failure:
            raise ConversionError(f"The edited graph does not run. {failure.message}") from failure
        before = {name: expected[draft.aliases.get(name, name)] for name in got}
        for name in differing(got, before):
            old, new = before[name], got[name]
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                changed.setdefault(
                    name, f"from {describe_shape(old.shape)} {old.dtype} to {describe_shape(new.shape)} {new.dtype}"
                )
            elif not np.allclose(new, old, rtol=0, atol=slack * np.abs(old.astype(float)).max(), equal_nan=True):
                changed.setdefault(
                    name,
                    f"by up to {np.abs(new.astype(float) - old).max():.3g}, where its values reach "
                    f"{np.abs(old.astype(float)).max():.3g}",
                )
    for name, how in changed.items():
        journal.warn(f"The edits change the output '{name}' {how}.")
    return bool(changed)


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
