"""The job of `torchferry run`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from torchferry.core import arrays, staging
from torchferry.core.arrays import Outputs
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, UsageError, suggest
from torchferry.core.interface import Port
from torchferry.core.job_results import Run, Runs, Summary
from torchferry.jobs.load import Loaded
from torchferry.options.groups import Arguments, Request
from torchferry.sources.inputs import feeding

_BEST, _MOST_ROWS = 5, 8
_WRITTEN = {".npz", ".npy", *(suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.SAVE)}


@dataclass
class Saving:
    path: Path | None
    #: The one output to save, and the suffix of the files in a folder.
    name: str | None
    suffix: str | None


def run(path: Path, request: Request, saving: Saving, diagnostics: Diagnostics) -> Runs:
    def track(files: Sequence[Path]) -> Iterable[Path]:
        for done, file in enumerate(files):
            diagnostics.stage("Running", done, len(files))
            yield file

    with Loaded(path, request.target.provider, request.inputs.image) as loaded:
        return _run(loaded, request.inputs.inputs or Arguments((), {}), saving, track)


def _run(loaded: Loaded, inputs: Arguments, saving: Saving, track: Callable[[Sequence[Path]], Iterable[Path]]) -> Runs:
    ports, outputs = {port["name"]: port for port in loaded.inputs}, [port["name"] for port in loaded.outputs]
    if saving.name is not None and saving.name not in outputs:
        raise UsageError(f"The file has no output '{saving.name}'.", hint=suggest(saving.name, outputs))
    if len(inputs.args) > len(ports) or dict(zip(ports, inputs.args)).keys() & inputs.kwargs:
        raise UsageError(f"The file takes each of these inputs once: {', '.join(ports)}.")
    given = {
        name: _lenient(value, ports.get(name))
        for name, value in (dict(zip(ports, inputs.args)) | inputs.kwargs).items()
    }
    folders = {
        name: feeding.files_in(value) for name, value in given.items() if isinstance(value, Path) and value.is_dir()
    }
    notes = [*loaded._runner.notes, *filter(None, [loaded._interface.caveat])]
    if not folders:
        return Runs([_once(loaded, given, None, saving.path, saving)], notes)
    if saving.path is not None and saving.path.is_file():
        raise UsageError(f"A folder of inputs needs a folder of outputs, and {saving.path} is a file.")
    if (suffix := f".{(saving.suffix or 'npz').lstrip('.').lower()}") not in _WRITTEN:
        raise UsageError(
            f"Cannot write {suffix} files.", hint="--format is npz, npy, or an image's suffix such as png."
        )
    files, runs = next(iter(folders.values())), []
    are_distinct = len({file.stem.casefold() for file in files}) == len(files)
    for file in track(files):
        try:
            own = {name: _partner(file, listed, given[name]) for name, listed in folders.items()}
            place = saving.path and saving.path / (file.stem if are_distinct else file.name)
            runs.append(_once(loaded, given | own, file, place, saving))
        except ConversionError as error:
            runs.append(Run(input=str(file), outputs=[], files=[], error=" ".join(str(error).splitlines())))
    return Runs(runs, notes)


def _lenient(value: Any, port: Port | None) -> Any:
    """A literal has no type of its own, and one number stands for a tensor of one element."""
    if port is None or isinstance(value, Path):
        return value
    array = np.asarray(value)
    if (
        array.dtype.kind in "if"
        and np.dtype(port["dtype"]).kind in "iub"
        and (array == array.astype(port["dtype"])).all()
    ):
        array = array.astype(port["dtype"])
    return array.reshape([1] * len(port["shape"])) if array.size == 1 and port["shape"] else array


def _partner(file: Path, listed: Sequence[Path], folder: Path) -> Path:
    """Files in several folders go together by name."""
    if found := [each for each in listed if each.name == file.name] or [
        each for each in listed if each.stem == file.stem
    ]:
        return found[0]
    raise UsageError(f"{folder} has no file called {file.stem}.")


def _once(loaded: Loaded, given: Mapping[str, Any], source: Path | None, place: Path | None, saving: Saving) -> Run:
    """For a `source` from a folder, `place` still lacks its suffix."""
    outputs = loaded(**given)
    chosen = {saving.name: outputs[saving.name]} if saving.name else outputs
    pictures = (
        loaded._preparation.to_picture(array)
        for array in chosen.values()
        if array.ndim > 2 or saving.name or array.dtype == np.uint8
    )
    picture = next(filter(None, pictures), None) if place else None
    if place is not None and source is not None:
        place = place.with_name(f"{place.name}.{(saving.suffix or ('png' if picture else 'npz')).lstrip('.')}")
    if place is not None:
        if place.exists() and any(isinstance(value, Path) and place.samefile(value) for value in given.values()):
            raise UsageError(f"{place} is an input, and is not overwritten.")
        _save(place, chosen, picture)
    summaries = [
        _summary(name, array, loaded._interface.labels, index == 0)
        for index, (name, array) in enumerate(outputs.items())
    ]
    return Run(
        input=str(source) if source else None, outputs=summaries, files=[str(place)] if place else [], error=None
    )


def _save(path: Path, outputs: Outputs, picture: Image.Image | None) -> None:
    suffix = path.suffix.lower()
    if suffix not in _WRITTEN:
        raise UsageError(f"Cannot write {path}: name a .npz, a .npy or an image.")
    with staging.staged_file(path) as stage, staging.writing(path):
        if suffix == ".npz":
            arrays.write(stage, outputs)
        elif suffix == ".npy":
            with stage.open("wb") as file:
                np.save(file, next(iter(outputs.values())))
        elif picture is None:
            hint = "An image has one, three or four channels. Save a .npz instead."
            raise UsageError(f"Cannot write {path}: no output is like an image.", hint=hint)
        else:
            picture.save(stage)


def _summary(name: str, array: np.ndarray, labels: Sequence[str], is_first: bool) -> Summary:
    finite = array[np.isfinite(array)]
    lowest, highest = (float(finite.min()), float(finite.max())) if finite.size else (None, None)
    scores = array.reshape(array.shape[:2]) if array.shape[2:] == (1, 1) else np.atleast_2d(array)
    is_scores = (
        is_first and scores.ndim == 2 and scores.shape[1] > 1 and array.dtype.kind == "f" and finite.size == array.size
    )
    rows = [_best(row, labels) for row in scores[:_MOST_ROWS]] if is_scores and (labels or len(scores) == 1) else []
    return Summary(
        name=name, shape=list(array.shape), dtype=array.dtype.name, lowest=lowest, highest=highest, classes=rows
    )


def _best(row: np.ndarray, labels: Sequence[str]) -> list[dict[str, Any]]:
    """Logits go through a softmax."""
    if row.min() < 0 or abs(row.sum() - 1) > 1e-3:
        row = np.exp(row - row.max()) / np.exp(row - row.max()).sum()
    names = labels if len(labels) == len(row) else [None] * len(row)
    return [
        {"index": int(i), "label": names[i], "score": float(row[i])} for i in np.argsort(-row, kind="stable")[:_BEST]
    ]
