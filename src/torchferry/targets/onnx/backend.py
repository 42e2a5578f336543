"""The ONNX target."""

from __future__ import annotations

from pathlib import Path

import onnx
import onnx_ir as ir

from torchferry.core.errors import ConversionError, UsageError, describe_exception
from torchferry.core.interface import METADATA_KEY, Interface, write_metadata
from torchferry.graph import files, streaming
from torchferry.graph.operators import CANONICAL_OPSET
from torchferry.graph.origins import source_line
from torchferry.lower import OpsetTarget
from torchferry.runtimes.runner import Runner
from torchferry.runtimes.runtime import ONNX_RUNTIME, Runtime
from torchferry.targets.backend import Backend

LOWEST_OPSET = 9


class Onnx(Backend):
    suffix = ".onnx"

    def __init__(self, target: OpsetTarget | None, runtime: Runtime = ONNX_RUNTIME) -> None:
        self.target, self.runtime = target, runtime

    def write(self, model: ir.Model, path: Path, interface: Interface, runner: Runner) -> None:
        self.save(model, path, interface)

    def final(self, model: ir.Model) -> ir.Model:
        return model.clone()

    def save(self, final: ir.Model, path: Path, interface: Interface) -> None:
        final.metadata_props[METADATA_KEY] = write_metadata(interface)
        write(final, path)

    def check(self, path: Path, model: ir.Model) -> None:
        check(path, model)


def at_opset(opset: int | None) -> OpsetTarget:
    newest = onnx.defs.onnx_opset_version()
    if opset is not None and not (isinstance(opset, int) and LOWEST_OPSET <= opset <= newest):
        raise UsageError(f"The opset must be from {LOWEST_OPSET} to {newest}, not {opset!r}.")
    return OpsetTarget(opset or CANONICAL_OPSET)


def write(model: ir.Model, path: Path) -> None:
    """Stamps the IR version of the opset's time, as runtimes reject one that is newer than they are."""
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", model.opset_imports[""])])
    model.ir_version = max(model.ir_version, 4)  # before that, every weight had to be an input
    model.producer_name, model.producer_version = "torchferry", None
    ir.external_data.load_to_model(model)
    if model.ir_version < 10:  # which has no metadata below the model's
        for node in model.graph.all_nodes():
            node.doc_string = (node.metadata_props and source_line(node)) or node.doc_string
            node.metadata_props.clear()
            for value in filter(None, (*node.inputs, *node.outputs)):
                value.metadata_props.clear()
        model.graph.metadata_props.clear()
    _unname_inner_sizes(model)
    if files.weight_bytes(model) > files.LARGEST_FILE:
        ir.save(model, path, format="protobuf", external_data=f"{path.name}.data")
    else:
        streaming.save(model, path)


def _unname_inner_sizes(model: ir.Model) -> None:
    """Told which tensors have one size, ONNX Runtime plans to reuse buffers that have left the cache, and is slower.

    At opset 10, shape inference gives a sliced axis the name that it had before, unless the file states another.
    """
    for node in model.graph.all_nodes():
        needs_names = node.op_type == "Slice" and model.opset_imports[""] == 10
        for value in node.outputs:
            if value.shape is not None and not value.is_graph_output():
                names = [f"{value.name}_{axis}" if needs_names else None for axis in range(len(value.shape))]
                value.shape = ir.Shape([x if isinstance(x, int) else name for x, name in zip(value.shape, names)])


def check(path: Path, model: ir.Model | None = None) -> None:
    """The checker rejects a custom node that has no domain of its own, so a `model` with one is let through."""
    if model and any(not node.domain and not onnx.defs.has(node.op_type) for node in model.graph.all_nodes()):
        return
    try:
        onnx.checker.check_model(streaming.without_weights(model) if model else path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ConversionError(f"The graph is not valid ONNX. {describe_exception(error)}") from error
