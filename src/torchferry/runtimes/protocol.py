"""Messages between a runner and its worker: a JSON header, then the arrays that it names."""

from __future__ import annotations

import io
import json
from collections.abc import Mapping
from typing import IO, Any, Dict, Tuple  # noqa: UP035  Old runtimes read this file in Python 3.8.

import numpy as np

Arrays = Dict[str, np.ndarray]  # noqa: UP006
Message = Tuple[Dict[str, Any], Arrays]  # noqa: UP006


def send(pipe: IO[bytes], header: Mapping[str, Any], arrays: Mapping[str, np.ndarray] | None = None) -> None:
    blobs = {name: io.BytesIO() for name in arrays or {}}
    for name, array in (arrays or {}).items():
        np.save(blobs[name], array, allow_pickle=False)
    pipe.write(json.dumps([header, {name: blob.tell() for name, blob in blobs.items()}]).encode() + b"\n")
    for blob in blobs.values():
        pipe.write(blob.getbuffer())
    pipe.flush()


def receive(pipe: IO[bytes]) -> Message | None:
    """None once the other side has gone, even in the middle of a message."""
    try:
        header, lengths = json.loads(pipe.readline())
        return header, {name: np.load(io.BytesIO(pipe.read(length))) for name, length in lengths.items()}
    except (ValueError, EOFError, OSError):
        return None
