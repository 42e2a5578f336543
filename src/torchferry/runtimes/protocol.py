"""The messages between a runner and its worker. Workers of old runtimes import this, so keep it valid Python 3.8.

A message is one line of JSON, followed by arrays in the .npy format. The line holds a header, and the name and the
length in bytes of each array:

    [{"time": 0.05}, {"x": 152}]
    <152 bytes>

Nothing is pickled, so the two sides may have different versions of Python and NumPy. `serving.py` lists the headers.
"""

from __future__ import annotations

import io
import json
from collections.abc import Mapping
from typing import IO, Any, Dict, NamedTuple  # noqa: UP035

import numpy as np

Arrays = Dict[str, np.ndarray]  # noqa: UP006  An alias is evaluated, and `dict[...]` needs Python 3.9.


class Message(NamedTuple):
    """A request or a reply."""

    header: dict[str, Any]
    arrays: Arrays


def send(pipe: IO[bytes], header: Mapping[str, Any], arrays: Mapping[str, np.ndarray] | None = None) -> None:
    """Writes one message. All is encoded first, so an array that cannot be sent leaves no half message behind."""
    buffers = {}
    for name, array in (arrays or {}).items():
        buffers[name] = io.BytesIO()
        np.save(buffers[name], array, allow_pickle=False)
    lengths = {name: buffer.tell() for name, buffer in buffers.items()}

    pipe.write(json.dumps([header, lengths]).encode() + b"\n")
    for buffer in buffers.values():
        pipe.write(buffer.getbuffer())
    pipe.flush()


def receive(pipe: IO[bytes]) -> Message | None:
    """Waits for one message. Returns None once the other side has gone, even in the middle of a message."""
    try:
        header, lengths = json.loads(pipe.readline())
        arrays = {name: np.load(io.BytesIO(pipe.read(length))) for name, length in lengths.items()}
    except (ValueError, EOFError, OSError):
        return None
    return Message(header, arrays)
