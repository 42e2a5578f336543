"""What the canonical graph's operators take and give: their schemas, attributes, definitions and result types.

The *canonical graph* is what capture writes and every target starts from. It is ONNX opset 18, and `OWN_OPERATORS`.
"""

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

#: A key in the `meta` of an imported node that has no canonical form: the opset whose signature it has.
SOURCE_OPSET = "source_opset"
#: A key in the `meta` of an imported node that the optimizer has seen, so that lowering has nothing left to fold in it.
IS_OPTIMIZED = "is_optimized"

#: Shape inference looks at the values of constants up to this many elements, such as a Reshape's shape or Pad's pads.
LONGEST_SHAPE_OPERAND = 16

Shape = Sequence[int | str | None]
#: An input as inference sees it: its type, its shape, and its value where that is known.
Operand = tuple[ir.DataType | None, Shape | None, np.ndarray | None]


def domain_of(op_type: str) -> str:
    return OWN_DOMAIN if op_type in OWN_OPERATORS else ""


def is_canonical(node: ir.Node) -> bool:
    """For a node of an imported graph that has been upgraded: whether it is the operator that we know by its name."""
    if node.domain != domain_of(node.op_type) or SOURCE_OPSET in node.meta:
        return False
    return node.op_type in OWN_OPERATORS or onnx.defs.has(node.op_type)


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
    is_float = array.dtype.kind == "f" and array.size > 0  # NumPy takes `[]` for floats, and it is a list of axes.
    return array.astype(np.float32 if is_float else np.int64)


def attributes(values: Mapping[str, Any]) -> list[ir.Attr]:
    """Makes attributes of Python values and arrays. None is left out."""
    given: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, np.ndarray):
            given[name] = ir.tensor(value)
        elif type(value) is list and set(map(type, value)) == {int}:  # onnx_ir is slow to infer this common type
            given[name] = ir.AttrInt64s(name, value)
        elif value is not None:
            given[name] = value
    return list(ir.convenience.convert_attributes(given))


def attribute_values(node: ir.Node) -> dict[str, Any]:
    """The inverse of `attributes`."""
    values = {}
    for name, attribute in node.attributes.items():
        if attribute.is_ref():
            continue
        if attribute.type == ir.AttributeType.TENSOR:
            values[name] = attribute.value.numpy()
        elif isinstance(attribute.value, tuple):
            values[name] = list(attribute.value)
        else:
            values[name] = attribute.value
    return values


def hashable_attributes(value: Any) -> Hashable:
    if isinstance(value, dict):
        return tuple((name, hashable_attributes(item)) for name, item in sorted(value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(hashable_attributes, value))
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return value


def given_inputs(node: ir.Node) -> list[ir.Value | None]:
    """The inputs, without the absent ones at the end."""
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
        type_protos = [_serialized_type(each) for each in types]
        version = definition.context_dependent_function_opset_versions[0]
        body = definition.get_context_dependent_function_with_opset_version(version, node, type_protos)
    elif definition.has_function:
        body = definition.get_function_with_opset_version(definition.function_opset_versions[0])
    else:
        return None
    if not body:
        return None
    function = onnx.FunctionProto.FromString(body)
    del function.output[count:]
    return ir.serde.deserialize_function(function)


def _serialized_type(dtype_and_shape: Any) -> bytes:
    if dtype_and_shape is None:
        return onnx.TypeProto().SerializeToString()
    dtype, shape = dtype_and_shape
    value = ir.Value(name="x", type=ir.TensorType(dtype), shape=shape)
    return ir.serde.serialize_value(value).type.SerializeToString()


def defining_opset(op_type: str, attrs: Mapping[str, Any]) -> int:
    """The first opset, from the canonical one on, that has the operator with all these attributes."""
    opsets = range(CANONICAL_OPSET, onnx.defs.onnx_opset_version() + 1)
    fitting = (n for n in opsets if onnx.defs.has(op_type, n) and attrs.keys() <= schema(op_type, n).attributes.keys())
    return next(fitting, opsets[-1])


def einsum_subscripts(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with no ellipsis and nothing left implicit.

    For ranks 3 and 2, `...ij,jk` gives `["aij", "jk"]` and `"aik"`.
    """
    left, arrow, right = equation.replace(" ", "").partition("->")
    operands = left.split(",")
    ellipsis_ranks = [
        rank - len(letters.replace("...", "")) if "..." in letters else 0 for letters, rank in zip(operands, ranks)
    ]
    unused = "".join(letter for letter in string.ascii_letters if letter not in equation)
    batch = unused[: max(ellipsis_ranks)]
    explicit = [letters.replace("...", batch[len(batch) - rank :]) for letters, rank in zip(operands, ellipsis_ranks)]
    if arrow:
        return explicit, right.replace("...", batch)
    used_once = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
    return explicit, batch + "".join(used_once)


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
        if value is not None and value.size <= LONGEST_SHAPE_OPERAND
    }
    imports = [onnx.helper.make_opsetid("", opset)]
    found = onnx.shape_inference.infer_node_outputs(schema(op_type, opset), node, types, data, opset_imports=imports)
    return [_tensor_type(found[name].tensor_type) if name in found else (None, None) for name in node.output]


def _tensor_type(proto: onnx.TypeProto.Tensor) -> tuple[ir.DataType | None, Shape | None]:
    dtype = ir.DataType(proto.elem_type) if proto.elem_type else None
    if not proto.HasField("shape"):
        return dtype, None
    return dtype, [dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in proto.shape.dim]
