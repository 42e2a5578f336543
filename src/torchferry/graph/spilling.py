"""Moves the weights that a conversion computes to a scratch file, so that they are no second copy in memory.

Most constants of a graph are views of the model's own weights, and take no memory. But a pass that folds a batch norm
or merges two layers makes a new array, and in the end there may be one for each weight. Both graph builders pass their
constants through `stored`. Once the new arrays add up to `MOST_BYTES_IN_MEMORY`, it writes each further one to disk:

    with spilling.scratch_in(folder):
        weight = spilling.stored(weight * scale)    # a read-only array of the same numbers, mapped from a file

The file has no name, and is gone with the last of its arrays. It lies beside the output, as /tmp may be in memory.
"""

from __future__ import annotations

import contextlib
import contextvars
import mmap
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from torchferry.core import mapped_files

#: Most models compute less than this in all, and so never wait for the disk.
MOST_BYTES_IN_MEMORY = 2**28
SMALLEST_SPILLED_BYTES = 2**18
#: A map holds a file descriptor, so many arrays share one file. What is not written of it takes no room.
_FILE_BYTES = 2**29


class _Scratch:
    """The scratch files of one conversion. Only the latest one takes more arrays."""

    def __init__(self, folder: Path, files: contextlib.ExitStack) -> None:
        self._folder = folder
        self._files = files
        self._bytes_in_memory = 0
        self._latest: tuple[IO[bytes], mmap.mmap] | None = None

    def store(self, array: np.ndarray) -> np.ndarray:
        if self._bytes_in_memory + array.nbytes <= MOST_BYTES_IN_MEMORY:
            self._bytes_in_memory += array.nbytes
            return array
        try:
            return self._spill(array)
        except OSError:  # The disk may be full, and memory may not be.
            self._latest = None
            return array

    def _spill(self, array: np.ndarray) -> np.ndarray:
        """The elements keep their order in memory, as to transpose them takes several times as long."""
        file, mapping = self._file_with_room_for(array.nbytes)
        order = np.argsort([-abs(stride) for stride in array.strides], kind="stable")
        as_in_memory = np.ascontiguousarray(array.transpose(order))
        offset = file.tell()
        file.write(as_in_memory.reshape(-1).view(np.uint8).data)
        file.seek(-array.nbytes % mmap.PAGESIZE, 1)
        file.flush()
        mapped = np.frombuffer(mapping, array.dtype, array.size, offset)
        return mapped.reshape(as_in_memory.shape).transpose(np.argsort(order))

    def _file_with_room_for(self, byte_count: int) -> tuple[IO[bytes], mmap.mmap]:
        if self._latest is not None:
            file, mapping = self._latest
            if file.tell() + byte_count <= len(mapping):
                return self._latest
        file = self._files.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
        file.truncate(max(_FILE_BYTES, byte_count))
        self._latest = (file, mapped_files.map_transiently(file))
        return self._latest


_SCRATCH: contextvars.ContextVar[_Scratch | None] = contextvars.ContextVar("scratch", default=None)


@contextlib.contextmanager
def scratch_in(folder: Path | None) -> Iterator[None]:
    """Lets `stored` use this folder inside the block, or with None, no folder. Its arrays outlive the block."""
    with contextlib.ExitStack() as files:
        scratch = None
        if folder and mapped_files.CAN_DROP_PAGES:
            scratch = _Scratch(folder, files)
        token = _SCRATCH.set(scratch)
        try:
            yield
        finally:
            _SCRATCH.reset(token)


def stored(array: np.ndarray) -> np.ndarray:
    """Returns the array, or an equal one on disk. Nothing may write to either afterwards."""
    if array.nbytes < SMALLEST_SPILLED_BYTES or array.dtype.hasobject or not _is_new(array):
        return array
    scratch = _SCRATCH.get()
    return array if scratch is None else scratch.store(array)


def _is_new(array: np.ndarray) -> bool:
    """Whether it is all of an array that NumPy made. The model's weights and mapped files belong to other objects."""
    owner = array if array.base is None else array.base
    return isinstance(owner, np.ndarray) and owner.flags.owndata and owner.nbytes == array.nbytes
