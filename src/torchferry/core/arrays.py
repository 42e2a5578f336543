"""Arrays by name: the inputs and outputs of one call, in memory and in a .npz file."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from torchferry.core.errors import UsageError, describe_exception

#: The inputs of one call, by name.
Feed = dict[str, np.ndarray]
#: The outputs of one call, by name.
Outputs = dict[str, np.ndarray]


def read(path: Path, hint: str | None = None) -> dict[str, np.ndarray]:
    """Reads a .npz. `hint` is the way out, for the error that an unreadable file gets."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(f"Cannot read {path} as a .npz. {describe_exception(error)}", hint=hint) from error


def write(path: Path, arrays: Mapping[str, np.ndarray], compressed: bool = False) -> None:
    """Writes a .npz. `np.savez` does not serve, as it cannot take an array that is called `file`."""
    compression = zipfile.ZIP_DEFLATED if compressed else zipfile.ZIP_STORED
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
