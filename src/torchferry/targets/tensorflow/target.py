"""The registry's entries for TensorFlow: a SavedModel, and a frozen graph."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import TYPE_CHECKING

from torchferry.core.packages import require_package
from torchferry.core.staging import size_of
from torchferry.options.groups import TargetOptions
from torchferry.runtimes.runtime import Runtime, worker_command
from torchferry.targets.listing import Listing
from torchferry.targets.target import Package, Target, memory_mapped

if TYPE_CHECKING:
    from torchferry.targets.backend import Backend

_RUNTIME = Runtime(
    name="TensorFlow",
    command=worker_command(Path(__file__).with_name("worker.py")),
    # oneDNN and GPUs run graphs that plain TensorFlow rejects, so both are switched off.
    environment={"TF_ENABLE_ONEDNN_OPTS": "0", "CUDA_VISIBLE_DEVICES": "-1", "TF_CPP_MIN_LOG_LEVEL": "2"},
    require=functools.partial(require_package, "tensorflow", "tensorflow", extra="tensorflow"),
)
_GRAPH_FILE = "saved_model.pb"
#: A GraphDef starts with field 1 (a node), the length of that, and the node's own field 1 (its name).
_GRAPH_DEF_START = re.compile(rb"\n[\x80-\xff]*[\x00-\x7f]\n")


class _TensorFlowTarget(Target):
    """What a SavedModel and a frozen graph share: their options and their runtime."""

    options = ("channels_last",)
    package = Package("tensorflow", "tensorflow")

    def runtime(self, provider: str | None = None) -> Runtime:
        return _RUNTIME


class SavedModelTarget(_TensorFlowTarget):
    """A folder, which may also be named by the saved_model.pb in it."""

    name = "tf"

    def backend(self, options: TargetOptions) -> Backend:
        from torchferry.targets.tensorflow.backend import SavedModelBackend

        return SavedModelBackend(_RUNTIME, options.channels_last)

    def read_listing(self, path: Path, with_shapes: bool) -> Listing:
        from torchferry.targets.tensorflow import reader

        return reader.read_saved(memory_mapped(_graph_file(path)))

    def recognizes(self, path: Path, head: bytes) -> bool:
        graph_file = _graph_file(path)
        return graph_file.name == _GRAPH_FILE and graph_file.is_file()

    def graph_files(self, path: Path) -> list[Path]:
        return [_graph_file(path)]

    def size(self, path: Path) -> int:
        return size_of(_graph_file(path).parent)


class FrozenGraphTarget(_TensorFlowTarget):
    """`--to tf-frozen`: a GraphDef in one `.pb` file."""

    name = "tf-frozen"
    output_endings = (".pb",)

    def backend(self, options: TargetOptions) -> Backend:
        from torchferry.targets.tensorflow.backend import FrozenGraphBackend

        return FrozenGraphBackend(_RUNTIME, options.channels_last)

    def read_listing(self, path: Path, with_shapes: bool) -> Listing:
        from torchferry.targets.tensorflow import reader

        return reader.read_frozen(memory_mapped(path))

    def recognizes(self, path: Path, head: bytes) -> bool:
        return _GRAPH_DEF_START.match(head) is not None


def _graph_file(path: Path) -> Path:
    if path.is_dir():
        return path / _GRAPH_FILE
    return path
