"""Runs a large file in ONNX Runtime, with no copy of its weights in the worker's memory.

By default a session holds all the weights: it parses those inside the file, and packs each matrix into the layout of
its kernel. Beside the model that is being converted, that is a second copy. A mapped session differs in three ways:

- Weights inside the file are mapped from it, as those in a data file are (see `graph/stored_weights.py`).
- Prepacking is off, so a matrix product packs its weight piece by piece as it runs. For float32 the kernel is the same.
  It sums in blocks of another length, which changes how the result is rounded.
- While the session runs, a thread drops the mapped pages (see `core/mapped_files.py`).

The graph, the weights' bytes and every optimization of the graph are those of a default session. A weight that such an
optimization computes, as for the layout of a convolution, is still in memory.
"""

from __future__ import annotations

import contextlib
import gc
import mmap
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnxruntime

from torchferry.core import mapped_files
from torchferry.graph import stored_weights

NOTE = (
    "To hold the weights only once, ONNX Runtime ran this file with session.disable_prepacking. "
    "That changes only how matrix products are rounded. `torchferry verify` runs it with the defaults."
)


class MappedSession:
    """A session on the CPU, with the ranges of memory at which it has mapped its weights."""

    def __init__(self, path: Path, options: onnxruntime.SessionOptions) -> None:
        with path.open("rb") as file:
            graph = stored_weights.cut_out_weights(path, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        options.add_session_config_entry("session.disable_prepacking", "1")
        source: str | bytes = str(path)
        weight_files = {str((path.parent / name).resolve()) for name in graph.data_files}
        if not weight_files:
            folder = str(path.resolve().parent)
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
            source = graph.serialized
            weight_files = {str(path.resolve())}
        self.session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        gc.collect()  # Any other map of these files must be gone, as its addresses could be given out again later.
        self._ranges = [mapped for mapped in mapped_files.unwritten_ranges() if mapped.path in weight_files]

    @contextlib.contextmanager
    def dropping_pages(self) -> Iterator[None]:
        """For a block that runs the session. No kernel writes to a weight, and the session keeps them all mapped."""
        is_done = threading.Event()
        thread = threading.Thread(target=_drop_until, args=(is_done, self._ranges))
        thread.start()
        try:
            yield
        finally:
            is_done.set()
            thread.join()


def _drop_until(is_done: threading.Event, ranges: Sequence[mapped_files.MappedRange]) -> None:
    while not is_done.wait(mapped_files.SECONDS_BETWEEN_DROPS):
        mapped_files.drop_pages(ranges)
    mapped_files.drop_pages(ranges)
