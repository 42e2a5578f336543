"""Files are written beside their destination, and take its name only once they have passed."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torchferry.core.errors import UsageError


@contextlib.contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """A path of the same name in a scratch folder on the same disk. The folder is removed afterwards."""
    if destination.is_dir():
        raise UsageError(f"Cannot write {destination}: it is a folder.", hint="Name a file, such as model.onnx.")
    existing = next(folder for folder in destination.absolute().parents if folder.exists())
    with writing(destination):
        scratch = tempfile.TemporaryDirectory(prefix=".torchferry-", dir=existing, ignore_cleanup_errors=True)
    with scratch as folder:
        yield Path(folder) / destination.name


def publish(stage: Path, destination: Path) -> list[str]:
    """Renames all that is staged. The main file goes last, so that it never lacks its weights."""
    companions = [file for file in stage.parent.iterdir() if file != stage]
    with writing(destination):
        destination.parent.mkdir(parents=True, exist_ok=True)
        for file in [*companions, stage]:
            os.replace(file, destination.with_name(file.name))
    return [str(destination.with_name(file.name)) for file in [stage, *companions]]


@contextlib.contextmanager
def writing(destination: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {destination}: {error.strerror or error}.") from error
