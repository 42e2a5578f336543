"""Atomic output: the files of a job appear at their destinations all together, or not at all.

A file is written and verified in a hidden scratch folder beside its destination. That is on the same disk, so
publishing it is a rename:

    with Transaction() as transaction:
        write(transaction.stage(Path("out/encoder.onnx")))    # writes out/.torchferry-1f3a/encoder.onnx
        write(transaction.stage(Path("out/decoder.onnx")))
        transaction.commit()

Until `commit`, nothing at a destination is touched. If `commit` fails half way, the old files are put back. Ctrl-C
and SIGTERM count as failures. SIGKILL in the middle of `commit` can leave some files missing, but never a new file
beside an old one: the old ones are then in the scratch folder, as `NAME.replaced`.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torchferry.core import termination
from torchferry.core.errors import UsageError

SCRATCH_PREFIX = ".torchferry-"
#: Stands in the names of this process's scratch folders, after the prefix.
_label = ""


@dataclass
class _Output:
    """One destination, and the scratch folder in which it is written."""

    destination: Path
    is_folder: bool
    scratch: Path

    @property
    def staged_path(self) -> Path:
        if self.is_folder:
            return self.scratch / "folder"
        return self.scratch / self.destination.name


@dataclass
class _Move:
    """One staged file, where it goes, and where the file that it replaces is kept meanwhile."""

    staged: Path
    destination: Path
    backup: Path


class Transaction:
    """The staged outputs of one job. Leaving the `with` block removes the scratch folders."""

    def __init__(self) -> None:
        self._outputs: list[_Output] = []
        self._signal_handling = contextlib.ExitStack()

    def stage(self, destination: Path, is_folder: bool = False) -> Path:
        """Returns the path to write in place of `destination`.

        Files that are written beside that path, such as a file of weights, are published beside the destination.
        A folder that exists at the destination keeps its other files.
        """
        # `tempfile` would make the folder private, and on Windows its files would stay so after the rename.
        with writing(destination):
            name = f"{SCRATCH_PREFIX}{_label}{uuid.uuid4().hex[:12]}"
            scratch = _nearest_existing_folder(destination, is_folder) / name
            output = _Output(destination, is_folder, scratch)
            self._outputs.append(output)
            scratch.mkdir()
        return output.staged_path

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """If the block fails, what it staged is dropped, and the transaction can go on without it."""
        count = len(self._outputs)
        try:
            yield
        except Exception:
            for output in self._outputs[count:]:
                shutil.rmtree(output.scratch, ignore_errors=True)
            del self._outputs[count:]
            raise

    def commit(self) -> dict[Path, list[str]]:
        """Publishes all that was staged. Returns the paths that each destination came to, its main file first."""
        termination.raise_if_terminated()
        moves = []
        published = {}
        for output in self._outputs:
            own_moves = _moves_of(output)
            moves += own_moves
            if output.is_folder:
                published[output.destination] = [str(output.destination)]
            else:
                published[output.destination] = [str(move.destination) for move in own_moves]
        with contextlib.ExitStack() as rollback:
            # One rename is atomic. With more, all the old files go first, so that even a kill cannot leave a new
            # file beside an old one that would load with it.
            if len(moves) > 1:
                for move in moves:
                    _set_old_file_aside(move, rollback)
            # A main file arrives last, so that it never lacks its weights.
            for move in reversed(moves):
                if len(moves) > 1:
                    rollback.callback(_undo_rename, move.staged, move.destination)
                with writing(move.destination):
                    move.destination.parent.mkdir(parents=True, exist_ok=True)
                    os.replace(move.staged, move.destination)
            rollback.pop_all()
        return published

    def __enter__(self) -> Self:
        self._signal_handling.enter_context(termination.unwinding_on_sigterm())
        return self

    def __exit__(self, *_: object) -> None:
        with self._signal_handling:
            try:
                self._remove_scratch_folders()
            except (KeyboardInterrupt, termination.Terminated):
                self._remove_scratch_folders()
                raise

    def _remove_scratch_folders(self) -> None:
        for output in self._outputs:
            shutil.rmtree(output.scratch, ignore_errors=True)


def label_scratch_folders(label: str) -> None:
    """Lets another process find this one's scratch folders with `remove_labeled`, should it be killed."""
    global _label
    _label = f"{label}-"


def remove_labeled(label: str, destination: Path) -> None:
    """Removes the scratch folders for a destination that have this label, whichever of its folders existed then."""
    for folder in (destination, *destination.parents):
        with contextlib.suppress(OSError):
            for scratch in folder.glob(f"{SCRATCH_PREFIX}{label}-*"):
                shutil.rmtree(scratch, ignore_errors=True)


def _nearest_existing_folder(destination: Path, is_folder: bool) -> Path:
    """Folders are made only when the job succeeds, so the scratch folder goes into one that is there already."""
    if destination.is_dir() and not is_folder:
        raise UsageError(f"Cannot write {destination}: it is a folder.", hint="Name a file, such as model.onnx.")
    if destination.is_file() and is_folder:
        raise UsageError(f"Cannot write the folder {destination}: it is a file.")
    folders = list(destination.absolute().parents)
    if is_folder:
        folders.insert(0, destination.absolute())
    return next(folder for folder in folders if folder.exists())


def _moves_of(output: _Output) -> list[_Move]:
    """Lists the files that were written for an output, its main file first."""
    if output.is_folder:
        staged_folder = output.staged_path
        final_folder = output.destination
    else:
        staged_folder = output.scratch
        final_folder = output.destination.parent
    files = [path for path in staged_folder.rglob("*") if path.is_file()]
    files.sort(key=lambda file: (file != output.staged_path, file))
    return [
        _Move(file, final_folder / file.relative_to(staged_folder), file.with_name(f"{file.name}.replaced"))
        for file in files
    ]


def _set_old_file_aside(move: _Move, rollback: contextlib.ExitStack) -> None:
    """A folder of that name is left alone: renaming a file onto it then fails, and nothing in it is lost."""
    if move.destination.is_file():
        rollback.callback(_undo_rename, move.destination, move.backup)
        with writing(move.destination):
            os.replace(move.destination, move.backup)


def _undo_rename(source: Path, target: Path) -> None:
    """Does nothing if the rename did not happen. It is arranged beforehand, as a signal can come right after one."""
    if not os.path.lexists(source):
        os.replace(target, source)


@contextlib.contextmanager
def staged_file(destination: Path) -> Iterator[Path]:
    """A transaction of one file, which is published if the block ends without an error."""
    with Transaction() as transaction:
        yield transaction.stage(destination)
        transaction.commit()


@contextlib.contextmanager
def writing(destination: Path) -> Iterator[None]:
    """Turns a failure to write, such as a full disk, into an error that names the user's own path."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {destination}: {error.strerror or error}.") from error


def head_of(path: Path, count: int) -> bytes:
    """Returns the first bytes of a file."""
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from error


def size_of(path: Path) -> int:
    """Returns the bytes in a file, or in all the files of a folder."""
    return sum(file.stat().st_size for file in (path, *path.glob("**/*")) if file.is_file())
