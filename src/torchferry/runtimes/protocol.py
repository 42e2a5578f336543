"""The messages between a runner and its worker. Workers of old runtimes import this, so keep it valid Python 3.8.

A message is one line of JSON, followed by arrays in the .npy format. The line holds a header, and the name and the
length in bytes of each array:

    [{"time": 0.05}, {"x": 152}]
    <152 bytes>

Nothing is pickled, so the two sides may have different versions of Python and NumPy. `serving.py` lists the headers.

The arrays are always of the format's version 1, in row-major order. `np.save` and `np.load` handle any other too, but
would add over a millisecond to each token of a language model.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import IO, Any, Dict, NamedTuple  # noqa: UP035

import numpy as np

Arrays = Dict[str, np.ndarray]  # noqa: UP006  An alias is evaluated, and `dict[...]` needs Python 3.9.

#: An array starts with this mark and version. The length of its description follows, in two bytes.
_NPY_MARK = b"\x93NUMPY\x01\x00"
_DTYPE_AND_SHAPE = re.compile(r"'descr': '(.*?)'.*\((.*)\)")


class Message(NamedTuple):
    """A request or a reply."""

    header: dict[str, Any]
    arrays: Arrays


def send(pipe: IO[bytes], header: Mapping[str, Any], arrays: Mapping[str, np.ndarray] | None = None) -> None:
    """Writes one message. All is encoded first, so an array that cannot be sent leaves no half message behind."""
    encoded = {name: _encode(np.asarray(array)) for name, array in (arrays or {}).items()}
    lengths = {name: len(start) + elements.nbytes for name, (start, elements) in encoded.items()}

    pipe.write(json.dumps([header, lengths]).encode() + b"\n")
    for start, elements in encoded.values():
        pipe.write(start)
        pipe.write(elements)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Message | None:
    """Waits for one message. Returns None once the other side has gone, even in the middle of a message."""
    try:
        header, lengths = json.loads(pipe.readline())
        arrays = {name: _read_array(pipe) for name in lengths}
    except (ValueError, EOFError, OSError):
        return None
    return Message(header, arrays)


def _encode(array: np.ndarray) -> tuple[bytes, memoryview]:
    """Returns the bytes that come before the elements, and those of the elements."""
    if array.dtype.hasobject:
        raise ValueError("An array of Python objects cannot be sent.")
    description = f"{{'descr': '{array.dtype.str}', 'fortran_order': False, 'shape': {array.shape}}}\n".encode()
    return _NPY_MARK + len(description).to_bytes(2, "little") + description, _bytes_of(np.ascontiguousarray(array))


def _read_array(pipe: Any) -> np.ndarray:
    description_length = int.from_bytes(pipe.read(len(_NPY_MARK) + 2)[len(_NPY_MARK) :], "little")
    description = _DTYPE_AND_SHAPE.search(pipe.read(description_length).decode())
    if description is None:
        raise EOFError
    dtype, sizes = description.groups()
    array = np.empty([int(size) for size in sizes.split(",") if size], dtype)
    if pipe.readinto(_bytes_of(array)) != array.nbytes:
        raise EOFError
    return array


def _bytes_of(contiguous: np.ndarray) -> memoryview:
    return contiguous.reshape(-1).view(np.uint8).data
