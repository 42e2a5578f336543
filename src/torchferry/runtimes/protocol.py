"""The messages between a runner and its worker. Workers of old runtimes import this, so keep it valid Python 3.8.

A message is one line of JSON, followed by the elements of its arrays in row-major order. The line holds a header, and
the name, NumPy's type code and the shape of each array:

    [{"time": 0.05}, [["x", "<f4", [2, 3]]]]
    <24 bytes>

Nothing is pickled, so the two sides may have different versions of Python and NumPy. `serving.py` lists the headers.
"""

from __future__ import annotations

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
    descriptions = []
    elements = []
    for name, value in (arrays or {}).items():
        array = np.asarray(value)
        if array.dtype.hasobject:
            raise ValueError("An array of Python objects cannot be sent.")
        descriptions.append([name, array.dtype.str, array.shape])
        elements.append(_bytes_of(np.ascontiguousarray(array)))

    pipe.write(json.dumps([header, descriptions]).encode() + b"\n")
    pipe.writelines(elements)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Message | None:
    """Waits for one message. Returns None once the other side has gone, even in the middle of a message."""
    try:
        header, descriptions = json.loads(pipe.readline())
        arrays = {name: _read_array(pipe, dtype, shape) for name, dtype, shape in descriptions}
    except (ValueError, EOFError, OSError):
        return None
    return Message(header, arrays)


def _read_array(pipe: Any, dtype: str, shape: list[int]) -> np.ndarray:
    array = np.empty(shape, dtype)
    if pipe.readinto(_bytes_of(array)) != array.nbytes:
        raise EOFError
    return array


def _bytes_of(contiguous: np.ndarray) -> memoryview:
    return contiguous.reshape(-1).view(np.uint8).data
