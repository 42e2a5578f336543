"""The job of `torchferry run`: runs a file on the user's inputs, summarizes the outputs, and saves them if asked.

An input may be a folder. The file then runs once for each file in it, and `--output` names a folder too. With
several such inputs, files go together by name: `left/7.png` runs with `right/7.png`, or else with `right/7.npy`.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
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
from torchferry.jobs.load import FileSession, bind_inputs
from torchferry.options.groups import Request
from torchferry.options.inputs import Arguments
from torchferry.sources.inputs import feeding

#: A classifier's summary has this many classes, for at most this many rows of the batch.
_TOP_CLASSES = 5
_MAX_ROWS = 8
#: Scores count as probabilities if none is negative, and their sum is this close to 1.
_PROBABILITY_TOLERANCE = 1e-3

_IMAGE_SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.SAVE}
_WRITABLE_SUFFIXES = {".npz", ".npy", *_IMAGE_SUFFIXES}


@dataclass
class SaveOptions:
    """Where and how the user wants the outputs saved."""

    #: A file, or a folder for a folder of inputs. With None, nothing is saved.
    path: Path | None
    #: The one output to save, in place of all.
    name: str | None
    #: The suffix of the files in a folder of outputs.
    suffix: str | None


def run(path: Path, request: Request, saving: SaveOptions, diagnostics: Diagnostics) -> Runs:
    with contextlib.closing(FileSession(path, request.target.provider, request.inputs.image)) as session:
        output_names = [port["name"] for port in session.interface.own_outputs]
        if saving.name is not None and saving.name not in output_names:
            raise UsageError(f"The file has no output '{saving.name}'.", hint=suggest(saving.name, output_names))
        inputs = _named_inputs(request.inputs.inputs or Arguments((), {}), session.input_ports)
        folder_listings = {
            name: feeding.files_in(value)
            for name, value in inputs.items()
            if isinstance(value, Path) and value.is_dir()
        }

        notes = list(session.runner.notes)
        if session.interface.caveat:
            notes.append(session.interface.caveat)
        if session.interface.state:
            folder_listings = {name: sorted(listing, key=_numeric_order) for name, listing in folder_listings.items()}
            notes.append("The file has state. It starts anew, and goes through a folder's files in their names' order.")
        if folder_listings:
            return Runs(_run_on_folders(session, inputs, folder_listings, saving, diagnostics), notes)
        return Runs([_run_once(session, inputs, saving, saving.path)], notes)


# Inputs


def _named_inputs(inputs: Arguments, ports: Mapping[str, Port]) -> dict[str, Any]:
    """Gives the positional inputs their names, and fits literals to their ports."""
    named = bind_inputs(list(ports), inputs.args, inputs.kwargs)
    for name, value in named.items():
        if name in ports and not isinstance(value, Path):
            named[name] = _fit_literal(value, ports[name])
    return named


def _fit_literal(value: Any, port: Port) -> np.ndarray:
    """A literal has no dtype of its own, so `[1, 2]` may be integers. One number stands for a tensor of one element."""
    array = np.asarray(value)
    if array.dtype.kind in "if" and np.dtype(port["dtype"]).kind in "iub":
        cast = array.astype(port["dtype"])
        if (array == cast).all():
            array = cast
    if array.size == 1 and port["shape"]:
        return array.reshape([1] * len(port["shape"]))
    return array


def _numeric_order(file: Path) -> list[int | str]:
    """Puts `frame2` before `frame10`."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", file.name)]


def _matching_file(file: Path, candidates: Sequence[Path], folder: Path) -> Path:
    """Returns the file in `folder` that has the same name, or else the same stem."""
    same_name = [candidate for candidate in candidates if candidate.name == file.name]
    same_stem = [candidate for candidate in candidates if candidate.stem == file.stem]
    matches = same_name or same_stem
    if not matches:
        raise UsageError(f"{folder} has no file called {file.stem}.")
    return matches[0]


# Running


def _run_on_folders(
    session: FileSession,
    inputs: dict[str, Any],
    folder_listings: Mapping[str, list[Path]],
    saving: SaveOptions,
    diagnostics: Diagnostics,
) -> list[Run]:
    """Runs once for each file in the first folder. A run that fails is reported, and the others go on."""
    _check_folder_saving(saving)
    files = next(iter(folder_listings.values()))
    # The outputs for `a.png` and `a.jpg` must not write over each other, even where the file system ignores case.
    has_distinct_stems = len({file.stem.casefold() for file in files}) == len(files)

    runs = []
    for done, file in enumerate(files):
        diagnostics.stage("Running", done, len(files))
        destination = None
        if saving.path is not None:
            destination = saving.path / (file.stem if has_distinct_stems else file.name)
        try:
            matched = {name: _matching_file(file, listing, inputs[name]) for name, listing in folder_listings.items()}
            runs.append(_run_once(session, inputs | matched, saving, destination, input_file=file))
        except ConversionError as error:
            runs.append(Run(input=str(file), outputs=[], files=[], error=" ".join(str(error).splitlines())))
    return runs


def _check_folder_saving(saving: SaveOptions) -> None:
    if saving.path is not None and saving.path.is_file():
        raise UsageError(f"A folder of inputs needs a folder of outputs, and {saving.path} is a file.")
    suffix = "." + (saving.suffix or "npz").lstrip(".").lower()
    if suffix not in _WRITABLE_SUFFIXES:
        hint = "--format is npz, npy, or an image's suffix such as png."
        raise UsageError(f"Cannot write {suffix} files.", hint=hint)


def _run_once(
    session: FileSession,
    inputs: Mapping[str, Any],
    saving: SaveOptions,
    destination: Path | None,
    input_file: Path | None = None,
) -> Run:
    """For an `input_file` from a folder, `destination` still lacks its suffix, which depends on the outputs."""
    outputs = session.run((), inputs)
    saved_files = []
    if destination is not None:
        selected = {saving.name: outputs[saving.name]} if saving.name else outputs
        picture = _first_picture(session, selected, is_named=bool(saving.name))
        if input_file is not None:
            default_suffix = "npz" if picture is None else "png"
            suffix = (saving.suffix or default_suffix).lstrip(".").lower()
            destination = destination.with_name(f"{destination.name}.{suffix}")
        _refuse_to_overwrite(destination, inputs)
        _save(destination, selected, picture)
        saved_files.append(str(destination))

    return Run(
        input=None if input_file is None else str(input_file),
        outputs=_summarize(outputs, session.interface.labels),
        files=saved_files,
        error=None,
    )


# Saving


def _first_picture(session: FileSession, outputs: Outputs, is_named: bool) -> Image.Image | None:
    """Returns the first output that is shaped like an image, as a picture.

    A matrix is more likely a batch of scores. It counts only if it is uint8, or if the user has named it.
    """
    for array in outputs.values():
        if array.ndim > 2 or is_named or array.dtype == np.uint8:
            picture = session.preprocessing.to_picture(array)
            if picture is not None:
                return picture
    return None


def _refuse_to_overwrite(destination: Path, inputs: Mapping[str, Any]) -> None:
    if not destination.exists():
        return
    for value in inputs.values():
        if isinstance(value, Path) and destination.samefile(value):
            raise UsageError(f"{destination} is an input, and is not overwritten.")


def _save(path: Path, outputs: Outputs, picture: Image.Image | None) -> None:
    """Writes all outputs to a .npz, the first to a .npy, or the picture to an image file."""
    suffix = path.suffix.lower()
    if suffix not in _WRITABLE_SUFFIXES:
        raise UsageError(f"Cannot write {path}: name a .npz, a .npy or an image.")
    with staging.staged_file(path) as staged_path, staging.writing(path):
        if suffix == ".npz":
            arrays.write(staged_path, outputs)
        elif suffix == ".npy":
            with staged_path.open("wb") as file:
                np.save(file, next(iter(outputs.values())))
        elif picture is None:
            hint = "An image has one, three or four channels. Save a .npz instead."
            raise UsageError(f"Cannot write {path}: no output is like an image.", hint=hint)
        else:
            picture.save(staged_path)


# Summaries


def _summarize(outputs: Outputs, labels: Sequence[str]) -> list[Summary]:
    """Only the first output is looked at as a classifier's scores."""
    summaries = []
    for index, (name, array) in enumerate(outputs.items()):
        summary = Summary(
            name=name, shape=list(array.shape), dtype=array.dtype.name, lowest=None, highest=None, classes=[]
        )
        finite = array[np.isfinite(array)]
        if finite.size:
            summary["lowest"] = float(finite.min())
            summary["highest"] = float(finite.max())
        if index == 0:
            summary["classes"] = [_top_classes(row, labels) for row in _score_rows(array, labels)]
        summaries.append(summary)
    return summaries


def _score_rows(array: np.ndarray, labels: Sequence[str]) -> list[np.ndarray]:
    """Returns the first rows of an output that looks like a classifier's, and else none.

    That is a vector or a matrix of finite floats, perhaps with a height and width of 1. Without the names of classes
    to show that it is one, it must have a single row.
    """
    if array.dtype.kind != "f" or not np.isfinite(array).all():
        return []
    scores = np.atleast_2d(array)
    if scores.shape[2:] == (1, 1):
        scores = scores.reshape(scores.shape[:2])
    if scores.ndim != 2 or scores.shape[1] < 2:
        return []
    if not labels and len(scores) != 1:
        return []
    return list(scores[:_MAX_ROWS])


def _top_classes(scores: np.ndarray, labels: Sequence[str]) -> list[dict[str, Any]]:
    """Scores that are not probabilities already are taken for logits, and go through a softmax."""
    if scores.min() < 0 or abs(scores.sum() - 1) > _PROBABILITY_TOLERANCE:
        exponentials = np.exp(scores - scores.max())
        scores = exponentials / exponentials.sum()
    has_labels = len(labels) == len(scores)
    classes = []
    for index in np.argsort(-scores, kind="stable")[:_TOP_CLASSES]:
        label = labels[index] if has_labels else None
        classes.append({"index": int(index), "label": label, "score": float(scores[index])})
    return classes
