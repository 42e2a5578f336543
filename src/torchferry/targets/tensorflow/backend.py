"""SavedModel, frozen graph and TFLite: lower, lay out, translate, write."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path

import onnx_ir as ir

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import MismatchError
from torchferry.core.interface import Interface, write_metadata
from torchferry.graph import editing, surgery
from torchferry.graph.origins import source_line
from torchferry.runtimes import runtime as runtimes
from torchferry.runtimes.runner import Runner
from torchferry.targets.backend import Translating
from torchferry.targets.tensorflow import layout_rules, operators, supported_ops
from torchferry.targets.tensorflow.layout import Layout
from torchferry.targets.tflite import operators as tflite_operators
from torchferry.targets.translation import Rules


class _TensorFlow(Translating):
    def __init__(self, channels_last: bool) -> None:
        self.channels_last = channels_last

    def translated(self, model: ir.Model, rules: Rules) -> ir.Model:
        model = model.clone()
        Layout(self.target, layout_rules.RULES).arrange(model.graph, self.channels_last)
        editing.clean_up(model)
        operators.to_engine(model, self.target, rules)
        return model


class SavedModel(_TensorFlow):
    target, runtime, is_folder = supported_ops.TENSORFLOW, runtimes.TENSORFLOW, True

    def write(self, model: ir.Model, path: Path, interface: Interface, runner: Runner) -> None:
        """TensorFlow itself builds the graph, in the process that will run it."""
        with tempfile.TemporaryDirectory() as folder:
            ir.save(self.translated(model, operators.rules), graph := Path(folder, "graph.onnx"))
            metadata = write_metadata(interface, with_ports=True)
            runner.write(graph=str(graph), path=str(path.absolute()), metadata=metadata, frozen=not self.is_folder)


class Frozen(SavedModel):
    target, is_folder = supported_ops.FROZEN, False

    def lower(self, model: ir.Model, imported: bool, diagnostics: Diagnostics) -> None:
        """Inputs and outputs are nodes here, and a node's name has few kinds of characters."""
        super().lower(model, imported, diagnostics)
        taken = [str(port.name) for port in (*model.graph.inputs, *model.graph.outputs)]
        for name in list(taken):
            new = re.sub(r"[^A-Za-z0-9_./-]", "_", name).strip("_/-") or "tensor"
            if not re.fullmatch(r"[A-Za-z0-9.]([A-Za-z0-9_./-]*[A-Za-z0-9_.-])?", name):
                while new in taken:
                    new += "_"
                taken.append(new)
                surgery.rename(model.graph, {name: new})
                diagnostics.repair(f"'{name}' is called '{new}', as a frozen graph allows no such name.")


class Lite(_TensorFlow):
    suffix = ".tflite"
    target, runtime = supported_ops.LITE, runtimes.LITERT

    def write(self, model: ir.Model, path: Path, interface: Interface, runner: Runner) -> None:
        self.save(self.final(model), path, interface)

    def final(self, model: ir.Model) -> ir.Model:
        tflite_operators.fuse(model := self.translated(model, tflite_operators.rules))
        return model

    def save(self, final: ir.Model, path: Path, interface: Interface) -> None:
        from torchferry.targets.tflite import flatbuffer

        file = flatbuffer.File(final.graph, interface.example)
        file.save(path, write_metadata(interface, with_ports=True))
        self._nodes = file.main.nodes

    def locate(self, error: MismatchError) -> None:
        """LiteRT gives a node's number. A delegate's own node comes after all of ours."""
        numbers = [int(number) for number in re.findall(r"Node number (\d+)", error.message)]
        if numbers and numbers[-1] < len(self._nodes):
            node = self._nodes[numbers[-1]]
            error.where = f"{source_line(node) or ''} (node '{node.name}')".strip()
        if numbers and error.changed_axes:
            axes = " and ".join(map(repr, error.changed_axes))
            error.hint = f"TFLite cannot follow {axes} there. Leave that out of --dynamic, to fix its size."
