"""An ONNX file that is held against the parser's table, with the command that builds an engine from it."""

from __future__ import annotations

import shlex
from pathlib import Path

import onnx_ir as ir

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.interface import Interface, Sizes
from torchferry.lower import EngineTarget, legality
from torchferry.lower.legaliser import no_equivalent_error
from torchferry.quantize.quantizer import Quantization
from torchferry.shapes.axes import broken_limit
from torchferry.targets.backend import Backend
from torchferry.targets.onnx.backend import OnnxBackend


class TensorRtBackend(OnnxBackend):
    lowering_target: EngineTarget
    can_fail = False

    def lower(self, model: ir.Model, imported: bool, diagnostics: Diagnostics) -> None:
        """Rules for old opsets write nodes past the restrictions, so the result is looked at once more."""
        super().lower(model, imported, diagnostics)
        for node in model.graph.all_nodes():
            if reason := legality.why_illegal(node, self.lowering_target.opset, self.lowering_target):
                raise no_equivalent_error(node, self.lowering_target, reason)

    def quantization(self, precision: str) -> Quantization:
        """TensorRT needs other forms of fp16 and int8 than those that we write for ONNX Runtime."""
        return Backend.quantization(self, precision)

    def advice(self, path: Path, interface: Interface) -> list[str]:
        words = ["trtexec", f"--onnx={path}", f"--saveEngine={path.with_suffix('.engine')}"]
        words += ["--explicitBatch"] * self.lowering_target.name.startswith("TensorRT 7")
        profile = {"min": _end(interface, 0), "opt": interface.example, "max": _end(interface, 1)}
        dynamic = [port for port in interface.inputs if any(isinstance(size, str) for size in port["shape"])]
        for name, sizes in profile.items() if dynamic else ():
            shapes = (
                _quoted(port["name"]) + ":" + "x".join(str(sizes.get(str(size), size)) for size in port["shape"])
                for port in dynamic
            )
            words.append(f"--{name}Shapes={','.join(shapes)}")
        notes = [
            f"Its nodes fit the table of {self.lowering_target}, but no engine was built. "
            f"To build one: {shlex.join(words)}"
        ]
        if unbounded := [name for name in interface.example if name not in interface.ranges]:
            notes.append(f"That profile keeps {' and '.join(unbounded)} at the example's size; --range widens it.")
        return notes


def _quoted(name: str) -> str:
    return f"'{name}'" if ":" in name else name


def _end(interface: Interface, side: int) -> Sizes:
    """The sizes nearest to one end of the ranges for which the file is valid."""
    sizes = dict(interface.example)
    for name, bounds in interface.ranges.items():
        inwards = range(bounds[side], sizes[name], -1 if side else 1)
        sizes[name] = next(
            (n for n in inwards if not broken_limit(interface.valid_for, sizes | {name: n})), sizes[name]
        )
    return sizes
