"""An ONNX file that is held against the parser's table, with the command that builds an engine from it."""

from __future__ import annotations

import shlex
from pathlib import Path

import onnx_ir as ir

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.interface import Interface, Sizes
from torchferry.lower import EngineTarget, legality
from torchferry.lower.legaliser import refusal
from torchferry.shapes.axes import broken_limit
from torchferry.targets.onnx.backend import Onnx


class TensorRt(Onnx):
    target: EngineTarget

    def lower(self, model: ir.Model, imported: bool, diagnostics: Diagnostics) -> None:
        """Rules for old opsets write nodes past the restrictions, so the result is looked at once more."""
        super().lower(model, imported, diagnostics)
        for node in model.graph.all_nodes():
            if reason := legality.why_illegal(node, self.target.opset, self.target):
                raise refusal(node, self.target, reason)

    def advice(self, path: Path, interface: Interface) -> list[str]:
        words = ["trtexec", f"--onnx={path}", f"--saveEngine={path.with_suffix('.engine')}"]
        words += ["--explicitBatch"] * self.target.name.startswith("TensorRT 7")
        profile = {"min": _end(interface, 0), "opt": interface.example, "max": _end(interface, 1)}
        dynamic = [port for port in interface.inputs if any(isinstance(size, str) for size in port["shape"])]
        for name, sizes in profile.items() if dynamic else ():
            shapes = (
                _quoted(port["name"]) + ":" + "x".join(str(sizes.get(str(size), size)) for size in port["shape"])
                for port in dynamic
            )
            words.append(f"--{name}Shapes={','.join(shapes)}")
        notes = [
            f"Its nodes fit the table of {self.target}, but no engine was built. To build one: {shlex.join(words)}"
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
