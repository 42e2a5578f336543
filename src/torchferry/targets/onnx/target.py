"""The registry's entries for ONNX: the target, and `--for opset:N`."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING

from torchferry.core import protobuf_wire
from torchferry.core.errors import UsageError
from torchferry.core.interface import METADATA_KEY, Interface
from torchferry.options.groups import TargetOptions
from torchferry.runtimes.runtime import Runtime
from torchferry.targets.listing import Listing
from torchferry.targets.target import OnnxProfile, Package, Target, memory_mapped

if TYPE_CHECKING:
    from torchferry.runtimes.runner import Runner
    from torchferry.targets.backend import Backend

#: Protobuf's tag for field 1 as an integer. In an ONNX file that is the IR version, and it comes first.
IR_VERSION_TAG = 8
#: The field of a ModelProto that holds its metadata, and the fields of one entry.
_METADATA_FIELD = 14
_KEY_FIELD = 1
_VALUE_FIELD = 2


class OnnxTarget(Target):
    """`--to onnx`, the default: an ONNX file that is verified in ONNX Runtime."""

    name = "onnx"
    suffix = ".onnx"
    output_endings = (".onnx.pb",)
    options = ("opset", "provider")
    #: `doctor` tries this target on a PyTorch model, and the others on an ONNX file.
    package = Package("torch", "torch")

    def backend(self, options: TargetOptions) -> Backend:
        from torchferry.targets.onnx.backend import OnnxBackend, at_opset

        return OnnxBackend(at_opset(options.opset), self.runtime(options.provider), options.opset is not None)

    def runtime(self, provider: str | None = None) -> Runtime:
        from torchferry.targets.onnx.runtime import onnx_runtime

        return onnx_runtime(provider)

    def read_listing(self, path: Path, with_shapes: bool) -> Listing:
        from torchferry.targets.onnx import reader

        return reader.read(memory_mapped(path), with_shapes)

    def recognizes(self, path: Path, head: bytes) -> bool:
        """The other protobuf formats start with a name or a node. A flatbuffer may start with 8, but then has a 0."""
        return len(head) > 1 and head[0] == IR_VERSION_TAG and head[1] > 0

    def written_for(self, path: Path) -> str | None:
        """Returns the profile that a file's metadata names. What is wrong with a damaged file is left to its reader."""
        try:
            for encoded in protobuf_wire.parse(memory_mapped(path))[_METADATA_FIELD]:
                entry = protobuf_wire.parse(encoded)
                if bytes(entry[_KEY_FIELD][0]) == METADATA_KEY.encode():
                    return json.loads(bytes(entry[_VALUE_FIELD][0])).get("for")
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            pass
        return None

    def describe(self, path: Path, runner: Runner) -> Interface:
        from torchferry.graph import files

        return files.interface(files.read(path), path)

    def open(self, path: Path, runner: Runner) -> Interface:
        interface = self.describe(path, runner)
        runner.open(path)
        return interface


class OpsetProfile(OnnxProfile):
    """`--for opset:N`: any consumer that takes the whole of that opset."""

    name = "opset"
    argument = "N"

    def backend(self, argument: str, runtime: Runtime) -> Backend:
        from torchferry.targets.onnx.backend import OnnxBackend, at_opset

        if not re.fullmatch(r"\d{1,4}", argument):
            raise UsageError(f"--for takes opset:N with a number, not 'opset:{argument}'.")
        return OnnxBackend(at_opset(int(argument)), runtime, is_opset_given=True)
