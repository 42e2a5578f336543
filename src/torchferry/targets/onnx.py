"""The ONNX target."""

from __future__ import annotations

import re
from pathlib import Path

import onnx
import onnx_ir as ir

from torchferry.core.errors import ConversionError, UsageError, describe
from torchferry.graph.operators import CANONICAL_OPSET
from torchferry.lower import Target
from torchferry.lower.legaliser import source_line

LOWEST_OPSET = 9
LARGEST_FILE = 2**31 - 2**26  # protobuf's limit, less room for the graph itself
_OTHER_SUFFIXES = {".pb": "tf-frozen", ".tflite": "tflite"}


def choose(path: Path, to: str | None, opset: int | None) -> Target:
    """Checks the user's choice before any work is done."""
    if to is None and not path.name.lower().endswith(".onnx.pb"):
        to = _OTHER_SUFFIXES.get(path.suffix.lower())
    if to not in (None, "onnx"):
        raise UsageError(f"This release cannot write the target '{to}'.", hint="Write ONNX: name a .onnx file.")
    newest = onnx.defs.onnx_opset_version()
    if opset is not None and not (isinstance(opset, int) and LOWEST_OPSET <= opset <= newest):
        raise UsageError(f"The opset must be from {LOWEST_OPSET} to {newest}, not {opset!r}.")
    return Target(opset or CANONICAL_OPSET)


def named(text: str) -> Target:
    """The target of `--for`."""
    if not (match := re.fullmatch(r"opset:(\d{1,4})", text.strip())):
        raise UsageError(f"--for takes opset:N, such as opset:11, not '{text}'.")
    return choose(Path(), "onnx", int(match[1]))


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
    weights = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    ir.save(model, path, format="protobuf", external_data=f"{path.name}.data" if weights > LARGEST_FILE else None)


def check(path: Path, model: ir.Model | None = None) -> None:
    """The checker rejects a custom node that has no domain of its own, so a `model` with one is let through."""
    if model and any(not node.domain and not onnx.defs.has(node.op_type) for node in model.graph.all_nodes()):
        return
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ConversionError(f"The graph is not valid ONNX. {describe(error)}") from error
