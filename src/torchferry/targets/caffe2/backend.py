"""Writes Caffe2's two nets: lower, translate, and serialize."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from torchferry.core.interface import Interface, write_metadata
from torchferry.lower import OpsetTarget
from torchferry.runtimes.runner import Runner
from torchferry.runtimes.runtime import Runtime
from torchferry.targets.backend import NativeBackend
from torchferry.targets.caffe2 import net_files, nets, operators, supported_ops


class Caffe2Backend(NativeBackend):
    """Writes a graph as Caffe2's init net and predict net, for the CPU or for CUDA."""

    def __init__(self, lowering_target: OpsetTarget, runtime: Runtime, on_cuda: bool) -> None:
        self.lowering_target = lowering_target
        self.runtime = runtime
        self._on_cuda = on_cuda

    def write(self, model: ir.Model, path: Path, interface: Interface, runner: Runner) -> None:
        translated = model.clone()
        operators.translate_model(translated, self.lowering_target)
        metadata = write_metadata(interface, with_ports=True)
        contents = nets.serialize(translated.graph, metadata, self._on_cuda)
        for file, content in zip(net_files.nets_of(path), contents):
            file.write_bytes(content)


def cpu_backend(runtime: Runtime) -> Caffe2Backend:
    return Caffe2Backend(supported_ops.CPU, runtime, on_cuda=False)


def cuda_backend(runtime: Runtime) -> Caffe2Backend:
    """Our Caffe2 has no CUDA, so what is verified is the same operators placed on the CPU."""
    backend = Caffe2Backend(supported_ops.CUDA, runtime, on_cuda=True)
    backend.stand_in = Caffe2Backend(supported_ops.CUDA, runtime, on_cuda=False)
    backend.caveat = net_files.ON_CPU
    return backend
