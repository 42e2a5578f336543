"""Writes ONNX that has only what TensorRT's parser supports, and gives the command that builds an engine from it.

No engine is built here. The file is verified in ONNX Runtime, and its nodes are checked against the supported ops.
"""

from __future__ import annotations

import shlex
from pathlib import Path

import onnx_ir as ir

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.interface import Interface, Port, Sizes
from torchferry.lower import EngineTarget, legality
from torchferry.lower.legaliser import no_equivalent_error
from torchferry.quantize.quantizer import Quantization
from torchferry.shapes.axes import LARGEST_SIZE, broken_limit
from torchferry.targets.backend import Backend
from torchferry.targets.onnx.backend import OnnxBackend


class TensorRtBackend(OnnxBackend):
    """The backend of `--for tensorrt`. Its lowering target is one release of TensorRT."""

    lowering_target: EngineTarget
    can_fail = False

    def lower(self, model: ir.Model, imported: bool, diagnostics: Diagnostics) -> None:
        """Checks every node again afterwards, as the rules for old opsets write nodes without asking the target."""
        super().lower(model, imported, diagnostics)
        target = self.lowering_target
        for node in model.graph.all_nodes():
            reason = legality.why_illegal(node, target.opset, target)
            if reason:
                raise no_equivalent_error(node, target, reason)

    def quantization(self, precision: str) -> Quantization:
        """Refuses, since TensorRT needs other forms of fp16 and int8 than those that we write for ONNX Runtime."""
        return Backend.quantization(self, precision)

    def advice(self, path: Path, interface: Interface) -> list[str]:
        command = ["trtexec", f"--onnx={path}", f"--saveEngine={path.with_suffix('.engine')}"]
        if self.lowering_target.name.startswith("TensorRT 7"):
            command.append("--explicitBatch")
        command += _profile_flags(interface)
        notes = [
            f"Its nodes fit the table of {self.lowering_target}, but no engine was built. "
            f"To build one: {shlex.join(command)}"
        ]
        unbounded = [name for name in interface.example if name not in _closed_ranges(interface)]
        if unbounded:
            notes.append(f"That profile keeps {' and '.join(unbounded)} at the example's size; --range widens it.")
        return notes


def _closed_ranges(interface: Interface) -> dict[str, tuple[int, int]]:
    """Returns the ranges that have an upper end. An engine reserves memory for its profile's largest shapes."""
    return {name: (low, high) for name, (low, high) in interface.ranges.items() if high != LARGEST_SIZE}


def _profile_flags(interface: Interface) -> list[str]:
    """Returns trtexec's flags for an optimization profile: the smallest, usual and largest shapes of dynamic inputs."""
    dynamic_ports = [port for port in interface.inputs if any(isinstance(size, str) for size in port["shape"])]
    if not dynamic_ports:
        return []
    profile = {
        "min": _extreme_sizes(interface, largest=False),
        "opt": interface.example,
        "max": _extreme_sizes(interface, largest=True),
    }
    flags = []
    for name, sizes in profile.items():
        shapes = ",".join(_shape_argument(port, sizes) for port in dynamic_ports)
        flags.append(f"--{name}Shapes={shapes}")
    return flags


def _shape_argument(port: Port, sizes: Sizes) -> str:
    """As in `image:1x3x224x224`. A name that has a colon of its own needs quotes."""
    name = port["name"]
    if ":" in name:
        name = f"'{name}'"
    shape = "x".join(str(sizes.get(str(size), size)) for size in port["shape"])
    return f"{name}:{shape}"


def _extreme_sizes(interface: Interface, largest: bool) -> Sizes:
    """Returns the sizes nearest to one end of the user's ranges for which the file is valid.

    Each axis in turn walks from the end of its range towards the example's size, which is valid.
    """
    sizes = dict(interface.example)
    for name, (low, high) in _closed_ranges(interface).items():
        candidates = range(high, sizes[name], -1) if largest else range(low, sizes[name])
        for size in candidates:
            if not broken_limit(interface.valid_for, sizes | {name: size}):
                sizes[name] = size
                break
    return sizes
