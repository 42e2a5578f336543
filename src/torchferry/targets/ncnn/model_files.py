"""Where the two files of an ncnn model lie, and where our metadata is kept. The worker imports this too.

Tools that read a `.param` take every line for a layer, so it has no place for metadata. But ncnn reads only as much of
the `.bin` as the layers ask for. So the JSON follows the weights:

    weights | JSON | the length of the JSON in 8 bytes, little-endian | b"torchferry"
"""

from __future__ import annotations

import os
from pathlib import Path

#: The first line of every `.param`.
MAGIC = "7767517"

_MARK = b"torchferry"
_LENGTH_BYTES = 8
_FOOTER_BYTES = _LENGTH_BYTES + len(_MARK)


def weights_file(param_file: Path) -> Path:
    return param_file.with_suffix(".bin")


def metadata_trailer(metadata: str) -> bytes:
    """Returns what to append to the weights."""
    encoded = metadata.encode()
    return encoded + len(encoded).to_bytes(_LENGTH_BYTES, "little") + _MARK


def read_metadata(param_file: Path) -> str | None:
    """Returns None for a model from another tool. Raises ValueError if the trailer is damaged."""
    with weights_file(param_file).open("rb") as file:
        footer_start = file.seek(0, os.SEEK_END) - _FOOTER_BYTES
        file.seek(max(footer_start, 0))
        footer = file.read()
        if not footer.endswith(_MARK):
            return None
        length = int.from_bytes(footer[:_LENGTH_BYTES], "little")
        if length > footer_start:
            raise ValueError("The metadata after the weights is damaged.")
        file.seek(footer_start - length)
        return file.read(length).decode()
