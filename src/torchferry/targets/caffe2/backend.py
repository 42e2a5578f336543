"""The two nets: lower, translate, write."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from torchferry.core.interface import Interface, write_metadata
from torchferry.runtimes import runtime as runtimes
from torchferry.runtimes.runner import Runner
from torchferry.targets.backend import Translating
from torchferry.targets.caffe2 import net_files, nets, operators, supported_ops


class Caffe2(Translating):
    def __init__(self, for_cuda: bool, on_cuda: bool | None = None) -> None:
        """The twin of CUDA nets has their operators, on the CPU."""
        self.target, self._on_cuda = (
            supported_ops.CUDA if for_cuda else supported_ops.CPU,
            for_cuda if on_cuda is None else on_cuda,
        )
        self.runtime = runtimes.caffe2_runtime()
        if self._on_cuda:
            self.twin, self.caveat = Caffe2(for_cuda, on_cuda=False), net_files.ON_CPU

    def write(self, model: ir.Model, path: Path, interface: Interface, runner: Runner) -> None:
        operators.to_engine(model := model.clone(), self.target)
        contents = nets.serialised(model.graph, write_metadata(interface, with_ports=True), self._on_cuda)
        for file, content in zip(net_files.nets_of(path), contents):
            file.write_bytes(content)
