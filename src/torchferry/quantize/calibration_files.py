"""Finds the files that `--calibration` names, among whatever else people keep in their folders."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.sources.inputs import feeding
from torchferry.verification import cases

T = TypeVar("T")

ARRAY_SUFFIXES = (".npy", ".npz")
SOUND_SUFFIXES = (".wav", ".wave")
#: With fewer real inputs than this, int8 gets a warning.
ENOUGH_INPUTS = 6
#: Ranges hardly change after this many inputs, while time and memory keep growing.
_MOST_INPUTS = 300
#: What a zip file from a Mac leaves beside the real folders.
_MAC_FOLDER = "__MACOSX"


def find(path: Path) -> list[Path]:
    """Returns the inputs in a folder and below it. One file, or a folder of saved cases, stands for itself."""
    if path.is_file() or cases.holds_cases(path):
        return [path]
    if not path.is_dir():
        raise UsageError(f"There is no folder or file {path}.")
    files = list(_files_below(path, seen=set()))

    def with_suffix(*suffixes: str) -> list[Path]:
        return [file for file in files if file.suffix.lower() in suffixes]

    # A cover is no input among sounds, and neither are the labels or transcripts that lie beside the real ones.
    signals = max(with_suffix(*SOUND_SUFFIXES), with_suffix(*feeding.image_suffixes()), key=len)
    found = sorted(signals + with_suffix(*ARRAY_SUFFIXES)) or with_suffix(".txt")
    if not found:
        raise UsageError(f"{path} holds no image, and no .wav, .txt, .npy or .npz file.")
    return found


def choose(files: Sequence[Path], diagnostics: Diagnostics) -> list[Path]:
    """Returns the files to read. Those of different folders take turns, so that any part of them has every class."""
    depth = min(len(file.parts) for file in files)
    top = [file for file in files if len(file.parts) == depth]
    if ENOUGH_INPUTS <= len(top) < len(files) and len({file.parent for file in top}) == 1:
        diagnostics.note(f"{top[0].parent} holds inputs itself, so its subfolders were left out of calibration.")
        return top
    by_folder = collections.defaultdict(list)
    for file in files:
        by_folder[file.parent].append(file)
    return [file for turn in itertools.zip_longest(*by_folder.values()) for file in turn if file is not None]


def at_most_enough(inputs: Sequence[T], are_in_a_row: bool, diagnostics: Diagnostics) -> Sequence[T]:
    """Thins out a large data set evenly. Of calls in a row, it keeps the first."""
    if len(inputs) <= _MOST_INPUTS:
        return inputs
    diagnostics.note(f"Of the {len(inputs):,} inputs for calibration, {_MOST_INPUTS} were taken.")
    if are_in_a_row:
        return inputs[:_MOST_INPUTS]
    return [inputs[index * len(inputs) // _MOST_INPUTS] for index in range(_MOST_INPUTS)]


def _files_below(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links, but into no folder twice. Hidden files, and saved cases further down, are left out."""
    if folder.resolve() in seen or folder.name == _MAC_FOLDER or cases.holds_cases(folder):
        return
    seen.add(folder.resolve())
    try:
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        raise UsageError(f"Cannot read {folder}: {error.strerror or error}.") from error
    for entry in entries:
        if entry.is_dir():
            yield from _files_below(entry, seen)
        else:
            yield entry
