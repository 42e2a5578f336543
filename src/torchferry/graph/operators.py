"""What the canonical graph's operators take and give."""

from __future__ import annotations

import functools
import string
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

CANONICAL_OPSET = 18

#: Operators that later stages want whole, though opset 18 lacks them. `lower/` removes them all.
OWN_DOMAIN = "torchferry"
OWN_OPERATORS = frozenset({"Attention", "DeformConv", "Gelu", "GroupNorm", "RMSNorm", "Roll"})

Shape = Sequence[int | str | None]
#: An input as inference sees it: its type, its shape, and its value where that is known.
Operand = tuple[ir.DataType | None, Shape | None, np.ndarray | None]


def domain_of(op_type: str) -> str:
    return OWN_DOMAIN if op_type in OWN_OPERATORS else ""


@functools.cache
def schema(op_type: str, opset: int = CANONICAL_OPSET) -> onnx.defs.OpSchema:
    return onnx.defs.get_schema(op_type, opset)


@functools.cache
def input_type(op_type: str, index: int, opset: int = CANONICAL_OPSET) -> tuple[str, frozenset[ir.DataType]]:
    """The name of an input's type variable, and the element types that it allows."""
    formal = schema(op_type, opset).inputs
    parameter = formal[min(index, len(formal) - 1)]
    spelled = {f"tensor({dtype.name.lower()})": dtype for dtype in ir.DataType}
    return parameter.type_str, frozenset(spelled[name] for name in parameter.types if name in spelled)


def literal_type(op_type: str, index: int, dtypes: Sequence[ir.DataType | None], opset: int) -> ir.DataType | None:
    """The type for a Python number given as an input: that of the inputs which share its type variable."""
    if op_type in OWN_OPERATORS or not onnx.defs.has(op_type, opset):
        return None
    variable, allowed = input_type(op_type, index, opset)
    for other, dtype in enumerate(dtypes):
        if dtype is not None and input_type(op_type, other, opset)[0] == variable:
            return dtype
    return next(iter(allowed)) if len(allowed) == 1 else None


def literal(value: Any, dtype: ir.DataType | None) -> np.ndarray:
    """Without a type, Python's floats are float32 and its integers int64."""
    array = np.asarray(value)
    if dtype is not None:
        with np.errstate(over="ignore"):
            return array.astype(dtype.numpy())
    if isinstance(value, np.ndarray | np.generic) or array.dtype.kind == "b":
        return array
    return array.astype(np.float32 if array.dtype.kind == "f" and array.size else np.int64)


def attributes(values: Mapping[str, Any]) -> list[ir.Attr]:
    plain = {name: ir.tensor(value) if isinstance(value, np.ndarray) else value for name, value in values.items()}
    return list(ir.convenience.convert_attributes({name: value for name, value in plain.items() if value is not None}))


def attribute_values(node: ir.Node) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        return list(value) if isinstance(value, tuple) else value

    return {
        name: attribute.value.numpy() if attribute.type == ir.AttributeType.TENSOR else plain(attribute.value)
        for name, attribute in node.attributes.items()
        if not attribute.is_ref()
    }


def hashable_attributes(value: Any) -> Hashable:
    if isinstance(value, dict):
        return tuple((name, hashable_attributes(item)) for name, item in sorted(value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(hashable_attributes, value))
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value


def given_inputs(node: ir.Node) -> list[ir.Value | None]:
    inputs = list(node.inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    return inputs


@functools.cache
def default_attributes(op_type: str, opset: int) -> dict[str, Any]:
    protos = [each.default_value for each in schema(op_type, opset).attributes.values() if each.default_value.name]
    return attribute_values(ir.Node("", op_type, [], map(ir.serde.deserialize_attribute, protos)))


def function_body(op_type: str, types: Sequence[Any], attrs: Mapping[str, Any], count: int) -> ir.Function | None:
    """ONNX's definition of an operator by others. `types` has the dtype and shape of each input, or None."""
    if not onnx.defs.has(op_type):
        return None
    definition: Any = schema(op_type, defining_opset(op_type, attrs))
    if definition.has_context_dependent_function:
        node = node_proto(op_type, [each is not None for each in types], attrs, count).SerializeToString()
        protos = [
            ir.serde.serialize_value(ir.Value(name="x", type=ir.TensorType(each[0]), shape=each[1])).type
            if each
            else onnx.TypeProto()
            for each in types
        ]
        version = definition.context_dependent_function_opset_versions[0]
        body = definition.get_context_dependent_function_with_opset_version(
            version, node, [proto.SerializeToString() for proto in protos]
        )
    else:
        body = (
            definition.get_function_with_opset_version(definition.function_opset_versions[0])
            if definition.has_function
            else b""
        )
    if not body:
        return None
    function = onnx.FunctionProto.FromString(body)
    del function.output[count:]
    return ir.serde.deserialize_function(function)


def defining_opset(op_type: str, attrs: Mapping[str, Any]) -> int:
    """The first opset, from the canonical one on, that has the operator with all these attributes."""
    opsets = range(CANONICAL_OPSET, onnx.defs.onnx_opset_version() + 1)
    fitting = (n for n in opsets if onnx.defs.has(op_type, n) and attrs.keys() <= schema(op_type, n).attributes.keys())
    return next(fitting, opsets[-1])


def einsum_subscripts(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with no ellipsis and nothing left implicit."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    specs = left.split(",")
    widths = [rank - len(spec) + 3 if "..." in spec else 0 for spec, rank in zip(specs, ranks)]
    batch = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(widths)]
    lone = "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    result = right.replace("...", batch) if arrow else batch + lone
    return [spec.replace("...", batch[len(batch) - width :]) for spec, width in zip(specs, widths)], result


def node_proto(op_type: str, present: Sequence[bool], attrs: Mapping[str, Any], count: int) -> onnx.NodeProto:
    """A node on its own, with inputs `in0`, `in1`, ... and outputs `out0`, ..."""
    names = [f"in{index}" if given else "" for index, given in enumerate(present)]
    node = onnx.helper.make_node(op_type, names, [f"out{index}" for index in range(count)])
    node.attribute.extend(map(ir.serde.serialize_attribute, attributes(attrs)))
    return node


def infer(
    op_type: str, operands: Sequence[Operand | None], attrs: Mapping[str, Any], count: int, opset: int = CANONICAL_OPSET
) -> list[tuple[ir.DataType | None, Shape | None]]:
    """ONNX's own inference for one node. Raises InferenceError or ValidationError for an invalid one."""
    inputs = {f"in{index}": operand for index, operand in enumerate(operands) if operand is not None}
    node = node_proto(op_type, [operand is not None for operand in operands], attrs, count)
    types = {name: onnx.helper.make_tensor_type_proto(dtype or 0, shape) for name, (dtype, shape, _) in inputs.items()}
    data = {
        name: onnx.numpy_helper.from_array(value)
        for name, (_, _, value) in inputs.items()
        if value is not None and value.size <= 16
    }
    imports = [onnx.helper.make_opsetid("", opset)]
    found = onnx.shape_inference.infer_node_outputs(schema(op_type, opset), node, types, data, opset_imports=imports)
    return [_tensor_type(found[name].tensor_type) if name in found else (None, None) for name in node.output]


def _tensor_type(proto: onnx.TypeProto.Tensor) -> tuple[ir.DataType | None, Shape | None]:
    dims = [dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in proto.shape.dim]
    return ir.DataType(proto.elem_type) if proto.elem_type else None, dims if proto.HasField("shape") else None
