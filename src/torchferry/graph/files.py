"""Reads ONNX files from any tool, and describes their inputs and outputs."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common

from torchferry.core import mapped_files, resource_limits
from torchferry.core.errors import ConversionError, UsageError, describe_exception
from torchferry.core.interface import METADATA_KEY, Interface, Port, read_interface
from torchferry.graph import stored_weights
from torchferry.graph.builder import shape_of
from torchferry.graph.operators import schema

#: The limit of protobuf and of flatbuffers in bytes, less room for the graph itself.
LARGEST_FILE = 2**31 - 2**26
#: From this many bytes on, a second copy of the weights would be more than Python, torch and a runtime take together.
LARGE_MODEL_BYTES = 2**29
#: Before this opset, broadcasting was an attribute. ONNX's own converter upgrades such a file.
_OLDEST_OPSET = 7
#: From this IR version on, an initializer need not be an input.
_OLDEST_IR_VERSION = 4
_UNQUANTIZED_TYPES = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)


def is_onnx(model: object) -> bool:
    return isinstance(model, str | Path) and str(model).lower().endswith((".onnx", ".pb"))


def weight_bytes(model: ir.Model) -> int:
    return sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)


def is_large_float_model(model: ir.Model) -> bool:
    """Whether a runtime should leave the weights on disk. For quantized ones, it would then take other kernels."""
    tensors = [value.const_value for value in model.graph.initializers.values() if value.const_value is not None]
    is_quantized = any(tensor.dtype not in _UNQUANTIZED_TYPES for tensor in tensors)
    return not is_quantized and weight_bytes(model) >= LARGE_MODEL_BYTES


def interface(model: ir.Model, path: Path) -> Interface:
    return read_interface(inputs(model), outputs(model), model.metadata_props.get(METADATA_KEY), path)


def read(path: Path) -> ir.Model:
    """Loads and checks a file, and sorts its nodes. Weights in a file of their own are not read until they are used."""
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)
    try:
        model = load(path.absolute())
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (DecodeError, ir.serde.SerdeError, ValueError) as error:
        raise UsageError(f"{path} is not an ONNX file, or it is truncated.") from error
    if not model.graph.outputs or not model.opset_imports:
        raise UsageError(f"{path} is not an ONNX file, or it is truncated: it holds no graph with outputs.")
    resource_limits.check_nodes(len(model.graph), path)
    for tensor in _tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            _check_weights_file(tensor, path)
        elif _is_truncated(tensor):
            raise UsageError(f"In {path}, the weights '{tensor.name}' are truncated.")
    try:
        model.graph.sort()
    except ValueError as error:
        raise UsageError(f"The graph in {path} has a cycle: some node depends on its own result.") from error
    for node in model.graph.all_nodes():
        _check_inputs(node, model.opset_imports.get(node.domain, 0), path)
    return model


def load(path: Path) -> ir.Model:
    """Parses a file, and checks nothing. The weights of a large one are mapped from it."""
    if path.stat().st_size < LARGE_MODEL_BYTES or not mapped_files.CAN_DROP_PAGES:
        return ir.load(path, format="protobuf")
    with path.open("rb") as file:
        content = mapped_files.map_transiently(file)
    graph = stored_weights.cut_out_weights(path, content)
    model = ir.from_proto(onnx.ModelProto.FromString(graph.serialized))
    for name, offset in graph.offsets.items():
        weight = model.graph.initializers[name]
        tensor = weight.const_value
        assert tensor is not None
        elements = np.frombuffer(content, tensor.dtype.numpy(), tensor.size, offset)
        weight.const_value = ir.Tensor(elements.reshape(tensor.shape.numpy()), name=name, doc_string=tensor.doc_string)
    return model


def _tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """The initializers and the tensor attributes of all graphs and functions."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for each in (graph, *graph.subgraphs()):
            yield from (value.const_value for value in each.initializers.values() if value.const_value is not None)
        attributes = [attribute for node in graph.all_nodes() for attribute in node.attributes.values()]
        for attribute in attributes:
            if attribute.is_ref():
                continue
            if attribute.type == ir.AttributeType.TENSOR:
                yield attribute.value
            elif attribute.type == ir.AttributeType.TENSORS:
                yield from attribute.value


def _is_truncated(tensor: ir.TensorProtocol) -> bool:
    if not isinstance(tensor, ir.serde.TensorProtoTensor) or not tensor.raw.HasField("raw_data"):
        return False
    return len(tensor.raw.raw_data) != tensor.nbytes


def _check_weights_file(tensor: ir.ExternalTensor, path: Path) -> None:
    folder = path.absolute().parent
    tensor.base_dir = folder
    file = (folder / tensor.location).resolve()
    if not file.is_relative_to(folder.resolve()):
        raise UsageError(f"{path} keeps weights in '{tensor.location}', which is outside its folder and is not read.")
    if not file.is_file():
        raise UsageError(f"{path} lacks its weights file, {tensor.location}.", hint="Put that beside it.")
    if file.stat().st_size < (tensor.offset or 0) + (tensor.length or tensor.nbytes):
        raise UsageError(f"The weights file of {path}, {tensor.location}, is truncated.")


def _check_inputs(node: ir.Node, opset: int, path: Path) -> None:
    is_standard = not node.domain and onnx.defs.has(node.op_type, opset)
    if is_standard and len(node.inputs) < schema(node.op_type, opset).min_input:
        raise UsageError(f"In {path}, the {node.op_type} node '{node.name}' lacks an input.")
    for value in filter(None, node.inputs):
        if value.producer() is None and not value.is_graph_input() and not value.is_initializer():
            raise UsageError(f"In {path}, the node '{node.name}' reads '{value.name}', which nothing produces.")


def normalize(model: ir.Model) -> ir.Model:
    """Prepares a model for rewriting: inlines its functions, takes weights off its inputs, and infers its shapes."""
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    common.RemoveInitializersFromInputsPass()(model)
    if model.opset_imports.setdefault("", _OLDEST_OPSET) < _OLDEST_OPSET:
        ir.external_data.load_to_model(model)
        model.ir_version = max(model.ir_version, _OLDEST_IR_VERSION)
        try:
            model = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), _OLDEST_OPSET))
        except RuntimeError as error:
            raise ConversionError(f"This file's opset is too old to be read. {describe_exception(error)}") from error
    if model.functions:
        common.InlinePass()(model)
    common.RemoveUnusedNodesPass()(model)
    for value in model.graph.inputs:
        forget_negative_sizes(value)
    infer_shapes(model)
    return model


def forget_negative_sizes(value: ir.Value) -> None:
    """Some exporters write -1 for a dynamic size, which ONNX's inference and our builders would take for a number."""
    if value.shape is not None:
        value.shape = ir.Shape([None if isinstance(size, int) and size < 0 else size for size in value.shape])


def infer_shapes(model: ir.Model, outputs_too: bool = False) -> None:
    """Forgets the stored shapes first, as they are often stale. Those of custom nodes cannot be found again."""
    for node in model.graph.all_nodes():
        if node.domain == "" and onnx.defs.has(node.op_type):
            for value in node.outputs:
                if outputs_too or not value.is_graph_output():
                    value.shape = None
    model.ir_version = max(model.ir_version, _OLDEST_IR_VERSION)
    common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)
    for node in model.graph.all_nodes():
        for value in node.outputs:
            _forget_invented_sizes(value)


def _forget_invented_sizes(value: ir.Value) -> None:
    """ONNX's inference calls an unknown size `unk__7`, and some exporters write -1."""
    dims = shape_of(value)
    if dims is not None:
        value.shape = ir.Shape([None if str(size).startswith("unk__") or size == -1 else size for size in dims])


def inputs(model: ir.Model) -> list[Port]:
    """What must be fed. Old files list their weights as inputs too."""
    return ports(value for value in model.graph.inputs if not value.is_initializer())


def outputs(model: ir.Model) -> list[Port]:
    return ports(model.graph.outputs)


def ports(values: Iterable[ir.Value]) -> list[Port]:
    return [
        Port(
            name=value.name or "",
            shape=list(shape_of(value) or []),
            dtype=str(value.dtype.numpy()) if value.dtype else "",
        )
        for value in values
    ]
