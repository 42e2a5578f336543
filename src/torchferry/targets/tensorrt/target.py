"""The registry's entry for `--for tensorrt:VERSION`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchferry.runtimes.runtime import Runtime
from torchferry.targets.target import OnnxProfile

if TYPE_CHECKING:
    from torchferry.targets.backend import Backend


class TensorRtProfile(OnnxProfile):
    name = "tensorrt"
    argument = "VERSION"

    def backend(self, argument: str, runtime: Runtime) -> Backend:
        from torchferry.targets.tensorrt import supported_ops
        from torchferry.targets.tensorrt.backend import TensorRtBackend

        return TensorRtBackend(supported_ops.target_for_version(argument), runtime)
