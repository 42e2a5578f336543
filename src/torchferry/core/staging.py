"""Files are written beside their destination, and take its name only once they have passed."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from torchferry.core.errors import UsageError


@contextlib.contextmanager
def staged(destination: Path, is_folder: bool = False) -> Iterator[Path]:
    """A path of the same name in a scratch folder on the same disk. The folder is removed afterwards."""
    with writing(destination):  # `tempfile` would make it private, and on Windows its files would stay so
        (folder := _home(destination, is_folder) / f".torchferry-{uuid.uuid4().hex[:12]}").mkdir()
    try:
        yield folder / ("folder" if is_folder else destination.name)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _home(destination: Path, is_folder: bool) -> Path:
    """The nearest folder that is there already."""
    if destination.is_dir() and not is_folder:
        raise UsageError(f"Cannot write {destination}: it is a folder.", hint="Name a file, such as model.onnx.")
    if destination.is_file() and is_folder:
        raise UsageError(f"Cannot write the folder {destination}: it is a file.")
    inside = destination.absolute() / "file" if is_folder else destination.absolute()
    return next(folder for folder in inside.parents if folder.exists())


def publish(stage: Path, destination: Path) -> list[str]:
    """Renames all that is staged. The main file goes last, so that it never lacks its weights.

    A folder that is there already keeps its other files.
    """
    source, folder = (stage, destination) if stage.is_dir() else (stage.parent, destination.parent)
    files = sorted(source.iterdir(), key=lambda file: (file != stage, file))
    with writing(destination):
        folder.mkdir(parents=True, exist_ok=True)
        for file in reversed(files):
            os.replace(file, folder / file.name)
    return [str(destination)] if stage.is_dir() else [str(folder / file.name) for file in files]


@contextlib.contextmanager
def writing(destination: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {destination}: {error.strerror or error}.") from error


def head_of(path: Path, count: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from error


def size_of(path: Path) -> int:
    """Of a file, or of all that is in a folder."""
    return sum(file.stat().st_size for file in (path, *path.glob("**/*")) if file.is_file())
