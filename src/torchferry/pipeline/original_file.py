"""Holds an edited or converted graph against the file that it came from."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx_ir as ir

from torchferry.core import staging
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError
from torchferry.core.interface import describe_shape
from torchferry.graph import files, surgery
from torchferry.graph.edited_model import EditedModel
from torchferry.options.groups import InputOptions
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.targets.onnx import backend as onnx_backend
from torchferry.verification.file_reference import FileReference
from torchferry.verification.tolerance import differing_outputs


def as_reference(
    draft: EditedModel, example: InputOptions, runner: Runner, folder: Path, diagnostics: Diagnostics
) -> FileReference | None:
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
        original = files.normalize(original)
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
        onnx_backend.write(original, path := folder / ("nudged.onnx" if change else "original.onnx"))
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
        diagnostics.warn(
            "NOT VERIFIED, as the original cannot be run here; `convert --reference MODEL` verifies it "
            f"against PyTorch. {failure.message}"
        )
        return None
    if strangers := [name for name in wanted if name not in reference.example | reference.expected]:
        diagnostics.warn(f"NOT VERIFIED, as the original has no tensor '{strangers[0]}' to compare with.")
        return None
    return reference


def check_freed_axes(draft: EditedModel, reference: FileReference, diagnostics: Diagnostics) -> bool:
    """Whether there are any, beside the batch. A graph may have a size built in, and then fails on others."""
    found = False
    for name, axes in draft.axes.items():
        for axis, size in axes.items():
            if not axis or not draft.was_fixed(name, axis):
                continue
            old, found = draft.original_inputs[name]["shape"][axis], True
            if isinstance(size, str) and not reference.accepts_other_size(
                reference.axes.labels[name][axis], int(str(old))
            ):
                raise ConversionError(
                    f"Axis {axis} of '{name}' cannot be freed: its size is built into the graph. "
                    f"{reference.last_rejection}"
                )
            diagnostics.warn(
                f"The original takes only {old} on axis {axis} of '{name}'. At other sizes its graph runs, "
                "but nothing says what it should give."
            )
    return found


def report_changes(
    draft: EditedModel, reference: FileReference, stage: Path, runner: Runner, diagnostics: Diagnostics
) -> bool:
    """Whether the edits change any output on the example, or on much larger values."""
    with staging.writing(stage):
        onnx_backend.write(draft.model, stage)
    onnx_backend.check(stage, draft.model)
    changed: dict[str, str] = {}
    for feed, expected, slack in reference.runs_to_compare_edits():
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
        for name in differing_outputs(got, before):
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
        diagnostics.warn(f"The edits change the output '{name}' {how}.")
    return bool(changed)
