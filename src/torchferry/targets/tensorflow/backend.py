"""Writes SavedModels and frozen graphs: lower, lay out as NHWC, translate, and let TensorFlow build the graph."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path

import onnx_ir as ir

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.interface import Interface, write_metadata
from torchferry.graph import editing, files, streaming, surgery, tied_weights
from torchferry.graph.builder import Builder
from torchferry.runtimes.runner import Runner
from torchferry.runtimes.runtime import Runtime
from torchferry.targets.backend import NativeBackend
from torchferry.targets.tensorflow import layout_rules, operators, supported_ops
from torchferry.targets.tensorflow.layout import Layout
from torchferry.targets.translation import Rules

#: Up to this many bytes of weights, a SavedModel is one file. TensorFlow loads each MB of constants in about 0.06 s.
MOST_CONSTANT_BYTES = 2**26
#: The names that TensorFlow allows for a node.
_NODE_NAME = re.compile(r"[A-Za-z0-9.]([A-Za-z0-9_./-]*[A-Za-z0-9_.-])?")


class ChannelsLastBackend(NativeBackend):
    """What TensorFlow and TFLite share: both compute on NHWC, with much the same operators."""

    def __init__(self, runtime: Runtime, channels_last: bool) -> None:
        self.runtime = runtime
        self.channels_last = channels_last

    def translated(self, model: ir.Model, rules: Rules) -> ir.Model:
        """Returns a copy of a lowered graph, in the runtime's layout and its own operators."""
        model = model.clone()
        Layout(self.lowering_target, layout_rules.RULES).arrange(model.graph, self.channels_last)
        editing.clean_up(model)
        operators.translate_model(model, self.lowering_target, rules)
        return model


class SavedModelBackend(ChannelsLastBackend):
    """Writes a graph as a SavedModel, which is a folder."""

    lowering_target = supported_ops.TENSORFLOW
    is_folder = True

    def write(self, model: ir.Model, path: Path, interface: Interface, runner: Runner) -> None:
        """The worker builds the graph, so that this process never imports TensorFlow."""
        with tempfile.TemporaryDirectory() as folder:
            graph = Path(folder, "graph.onnx")
            streaming.save(self.translated(_with_tied_lookups(model), operators.rules), graph)
            runner.write(
                graph=str(graph),
                path=str(path.absolute()),
                metadata=write_metadata(interface, with_ports=True),
                frozen=not self.is_folder,
                with_variables=self.is_folder and files.weight_bytes(model) > MOST_CONSTANT_BYTES,
            )


class FrozenGraphBackend(SavedModelBackend):
    """Writes a graph as one GraphDef, with its weights as constants."""

    lowering_target = supported_ops.FROZEN
    is_folder = False

    def lower(self, model: ir.Model, imported: bool, diagnostics: Diagnostics) -> None:
        """Inputs and outputs are nodes in a frozen graph, so they get names that a node may have."""
        super().lower(model, imported, diagnostics)
        names = [str(port.name) for port in (*model.graph.inputs, *model.graph.outputs)]
        taken = set(names)
        for name in names:
            if _NODE_NAME.fullmatch(name):
                continue
            new_name = re.sub(r"[^A-Za-z0-9_./-]", "_", name).strip("_/-") or "tensor"
            while new_name in taken:
                new_name += "_"
            taken.add(new_name)
            surgery.rename(model.graph, {name: new_name})
            diagnostics.repair(f"'{name}' is called '{new_name}', as a frozen graph allows no such name.")


def _with_tied_lookups(model: ir.Model) -> ir.Model:
    """Returns a copy in which an embedding that is tied to a product's weight is read from that weight's columns.

    A product that transposes its weight as it reads it would be several times slower in TensorFlow.
    """
    model = model.clone()
    for gather, weight in tied_weights.transposed_operands(model.graph, "Gather", 0):
        indices = gather.inputs[1]
        if gather.attributes.get_int("axis", 0) != 0 or indices is None or indices.shape is None:
            continue
        op = Builder(gather)
        columns = op.Gather(weight, indices, axis=1)
        editing.replace(gather, [op.Transpose(columns, perm=[*range(1, len(indices.shape) + 1), 0])])
    editing.clean_up(model)
    return model
