"""Compares an edited or converted graph with the ONNX file that it came from.

With no PyTorch model at hand, the original file is the reference. After an edit, the two need not have the same
inputs and outputs, so the original is adapted:

- If the graph was cut to `features -> logits`, those two tensors become outputs of the original. The edited graph
  is fed the original's `features`, and must give its `logits`.
- If a fixed batch size was changed, the original runs in chunks of its own batch size.
- If another fixed axis was changed, the original gets that change too. At the new sizes it shows only that its graph
  runs, and the user is warned of that.

The nodes of the original are never edited. Where it cannot be the reference, the result is marked as not verified.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from torchferry.core import staging
from torchferry.core.arrays import Feed, Outputs
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError
from torchferry.core.interface import Port, Sizes, describe_shape
from torchferry.graph import files, surgery
from torchferry.graph.edited_model import EditedModel
from torchferry.options.inputs import InputOptions
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.targets.onnx import backend as onnx_backend
from torchferry.verification.file_reference import FileReference
from torchferry.verification.tolerance import differing_outputs


def as_reference(
    edited: EditedModel, inputs: InputOptions, runner: Runner, folder: Path, diagnostics: Diagnostics
) -> FileReference | None:
    """Opens the original as the reference, or warns and returns None. Adapted copies of it are written to `folder`."""
    graph = edited.model.graph
    boundary = [*graph.inputs, *graph.outputs]
    boundary_names = [_original_name(edited, str(value.name)) for value in boundary]
    if not all(_is_plain_tensor(value) for value in boundary):
        _warn_cannot_run("Its inputs or outputs are not plain tensors of numbers.", diagnostics)
        return None

    batch = None
    rebatched = _rebatched_inputs(edited)
    if rebatched:
        batch = (_original_size(edited, rebatched[0], 0), rebatched)
    write = functools.partial(_write_original, edited, boundary_names, folder)
    ports = _ports_with_new_axes(edited)
    try:
        reference = FileReference(runner, write, ports, edited.limits, inputs, batch, _sizes_of_freed_axes(edited))
    except RuntimeFailure as failure:
        _warn_cannot_run(failure.message, diagnostics)
        return None

    for name in boundary_names:
        if name not in reference.example and name not in reference.expected:
            diagnostics.warn(f"NOT VERIFIED, as the original has no tensor '{name}' to compare with.")
            return None
    return reference


def _warn_cannot_run(reason: str, diagnostics: Diagnostics) -> None:
    diagnostics.warn(
        "NOT VERIFIED, as the original cannot be run here; `convert --reference MODEL` verifies it "
        f"against PyTorch. {reason}"
    )


def _is_plain_tensor(value: ir.Value) -> bool:
    """Whether it can be sent to a worker: it is no sequence or string, and NumPy itself has its dtype."""
    if not isinstance(value.type, ir.TensorType):
        return False
    dtype = value.type.dtype
    return dtype.numpy().isbuiltin == 1 and not dtype.is_string()


def _original_name(edited: EditedModel, name: str) -> str:
    return edited.aliases.get(name, name)


def _original_size(edited: EditedModel, name: str, axis: int) -> int:
    """Returns the size of an input's axis that was fixed in the original."""
    size = edited.original_inputs[name]["shape"][axis]
    assert isinstance(size, int)
    return size


def _rebatched_inputs(edited: EditedModel) -> list[str]:
    """Returns the inputs whose batch size was fixed in the original, and has been changed."""
    return [name for name, axes in edited.axes.items() if 0 in axes and edited.was_fixed(name, 0)]


def _ports_with_new_axes(edited: EditedModel) -> list[Port]:
    """Returns the original's inputs, with the sizes and the names of axes that the edits gave them."""
    ports = []
    for name, port in edited.original_inputs.items():
        new_sizes = edited.axes.get(name, {})
        shape = [new_sizes.get(axis, size) for axis, size in enumerate(port["shape"])]
        ports.append(port | {"shape": shape})
    return ports


def _sizes_of_freed_axes(edited: EditedModel) -> Sizes:
    """Returns the original size of each axis that has been made dynamic, by its new name."""
    sizes = {}
    for name, axes in edited.axes.items():
        for axis, label in axes.items():
            if isinstance(label, str) and edited.was_fixed(name, axis):
                sizes[label] = _original_size(edited, name, axis)
    return sizes


def _write_original(
    edited: EditedModel,
    boundary_names: Sequence[str],
    folder: Path,
    perturb: Callable[[np.ndarray], np.ndarray] | None,
) -> Path:
    """Returns the path of the adapted original, with `perturb` applied to each weight if it is given."""
    original = files.read(edited.path)
    declared = {value.name for value in (*original.graph.inputs, *original.graph.outputs)}
    if perturb is None and not edited.axes and declared.issuperset(boundary_names):
        return edited.path

    original = files.normalize(original)
    computed = {value.name for node in original.graph for value in node.outputs}
    surgery.add_outputs(original.graph, [name for name in boundary_names if name in computed])
    _set_new_axes(original.graph, edited)
    files.infer_shapes(original, outputs_too=True)

    path = folder / "original.onnx"
    if perturb is not None:
        path = folder / "perturbed.onnx"
        for weight in original.graph.initializers.values():
            assert weight.const_value is not None
            weight.const_value = ir.tensor(perturb(weight.const_value.numpy()))
    onnx_backend.write(original, path)
    return path


def _set_new_axes(original: ir.Graph, edited: EditedModel) -> None:
    """Gives the original the edited sizes. A fixed batch size stays, since the reference runs it in chunks."""
    rebatched = _rebatched_inputs(edited)
    for name, axes in edited.axes.items():
        if name not in edited.original_inputs:
            continue
        sizes = dict(axes)
        if name in rebatched:
            del sizes[0]
        surgery.set_axes(original, name, sizes)


def check_changed_axes(edited: EditedModel, reference: FileReference, diagnostics: Diagnostics) -> bool:
    """Warns of each fixed axis beside the batch that was freed or resized, and returns whether there is one.

    A graph may have a size built in, and then fails on others. Freeing such an axis raises ConversionError.
    """
    has_changed_axes = False
    for name, axes in edited.axes.items():
        for axis, new_size in axes.items():
            if axis == 0 or not edited.was_fixed(name, axis):
                continue
            has_changed_axes = True
            old_size = _original_size(edited, name, axis)
            is_freed = isinstance(new_size, str)
            if is_freed and not reference.accepts_other_size(reference.axes.labels[name][axis], old_size):
                raise ConversionError(
                    f"Axis {axis} of '{name}' cannot be freed: its size is built into the graph. "
                    f"{reference.last_rejection}"
                )
            diagnostics.warn(
                f"The original takes only {old_size} on axis {axis} of '{name}'. At other sizes its graph runs, "
                "but nothing says what it should give."
            )
    return has_changed_axes


def report_changes(
    edited: EditedModel, reference: FileReference, staged_path: Path, runner: Runner, diagnostics: Diagnostics
) -> bool:
    """Warns of each output that the edits change, and returns whether there is one.

    The graph is written to `staged_path`, and run on the example, on the samples and on much larger values.
    """
    with staging.writing(staged_path):
        onnx_backend.write(edited.model, staged_path)
    onnx_backend.check(staged_path, edited.model)

    changes: dict[str, str] = {}
    for feed, expected, tolerance in reference.runs_to_compare_edits():
        new = _run_edited(edited, expected | feed, staged_path, runner)
        old = {name: expected[_original_name(edited, name)] for name in new}
        for name in differing_outputs(new, old):
            change = _describe_change(old[name], new[name], tolerance)
            if change is not None:
                changes.setdefault(name, change)
    for name, change in changes.items():
        diagnostics.warn(f"The edits change the output '{name}' {change}.")
    return bool(changes)


def _run_edited(edited: EditedModel, tensors: Feed, path: Path, runner: Runner) -> Outputs:
    """Runs the edited file. Its inputs are among `tensors`, the inputs and outputs of a run of the original."""
    try:
        runner.open(path)
        names = [port["name"] for port in files.inputs(edited.model)]
        return runner.run({name: tensors[_original_name(edited, name)] for name in names})
    except RuntimeFailure as failure:
        raise ConversionError(f"The edited graph does not run. {failure.message}") from failure


def _describe_change(old: np.ndarray, new: np.ndarray, tolerance: float) -> str | None:
    """Returns None if the difference may be rounding. `tolerance` is a share of the old output's largest magnitude."""
    if old.shape != new.shape or old.dtype != new.dtype:
        return f"from {describe_shape(old.shape)} {old.dtype} to {describe_shape(new.shape)} {new.dtype}"
    scale = np.abs(old.astype(float)).max()
    if np.allclose(new, old, rtol=0, atol=tolerance * scale, equal_nan=True):
        return None
    difference = np.abs(new.astype(float) - old).max()
    return f"by up to {difference:.3g}, where its values reach {scale:.3g}"
