"""What a target accepts, and what it has against a node."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from torchferry.graph import operators
from torchferry.graph.builder import Value, constant_value

Inputs = Sequence[Value | None]
T = ir.DataType

#: Types that a signature allows, but for which ONNX Runtime has no kernel before the given opset.
_WITHOUT_KERNEL: dict[str, tuple[int, set[ir.DataType]]] = {
    "Clip": (12, {T.DOUBLE}),
    "Relu": (1000, {T.INT16, T.INT64}),
    "Trilu": (1000, {T.INT8, T.UINT8, T.INT16}),
    "Gemm": (1000, {T.INT32, T.INT64}),
    "Where": (1000, {T.BOOL, T.INT8, T.INT16, T.UINT16, T.UINT32, T.UINT64}),
    **dict.fromkeys(["Greater", "Less"], (13, {T.INT8, T.INT16, T.UINT8, T.UINT16, T.UINT32, T.UINT64})),
    **dict.fromkeys(["Equal"], (13, {T.INT8, T.INT16, T.UINT8, T.UINT16, T.UINT32, T.UINT64})),
    **dict.fromkeys(["Add", "Sub", "Mul", "Div"], (14, {T.UINT32, T.UINT64})),
}

#: At any opset. bfloat16 has kernels for moving elements only.
_WITHOUT_DOUBLE = frozenset(
    """Acos Acosh Asin Asinh Atan Atanh AveragePool Celu Col2Im Conv ConvTranspose Cosh Det Elu Erf Gelu GRU LRN
    GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample HardSigmoid HardSwish InstanceNormalization LeakyRelu LpPool
    LSTM MaxUnpool Mish PRelu Resize RNN Selu Sinh Softplus Softsign Tan ThresholdedRelu""".split()  # noqa: SIM905
)
_WITH_BFLOAT = frozenset(
    """Cast CastLike Concat Flatten Gather GatherElements GatherND Identity If Loop Reshape Shape Slice Split Squeeze
    Transpose Unsqueeze""".split()  # noqa: SIM905
)

#: For a type that an operator does not take, those that hold all its values, the cheapest first.
_CARRIERS = {
    **dict.fromkeys([T.BOOL, T.INT8, T.UINT8, T.INT16, T.UINT16], (T.INT32, T.INT64, T.FLOAT)),
    **dict.fromkeys([T.INT32, T.UINT32], (T.INT64, T.DOUBLE)),
    T.INT64: (T.DOUBLE,),  # exact up to 2**53, which sizes and indices stay below
    T.UINT64: (T.INT64, T.DOUBLE),
    # Doubles lose digits in float32. Verification says whether that will do.
    **dict.fromkeys([T.FLOAT16, T.BFLOAT16, T.DOUBLE], (T.FLOAT,)),
}


@dataclass
class PendingNode:
    """A node that is about to be written."""

    op_type: str
    inputs: Inputs
    attrs: Mapping[str, Any]
    count: int

    @property
    def x(self) -> Value:
        assert self.inputs[0] is not None
        return self.inputs[0]

    @property
    def rank(self) -> int:
        """The highest among its inputs."""
        return max((len(x.shape) for x in self.inputs if x and x.shape is not None), default=0)

    def input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def varies(self, *indices: int) -> bool:
        """Whether any of these inputs is given, and is no constant."""
        return any((x := self.input(index)) is not None and x.const_value is None for index in indices)

    def above_one(self, attribute: str) -> bool:
        return bool(np.max(self.attrs.get(attribute, 1)) > 1)


@dataclass(frozen=True)
class Restriction:
    """Nodes that the opset allows and an engine does not. Without a `remedy`, the operator is decomposed."""

    op_types: Collection[str]
    reason: str
    applies: Callable[[PendingNode], Any]
    remedy: Callable[..., Any] | None = None
    #: False where such a node may well be fine: it is remedied to be safe, but `check` holds nothing against it.
    is_certain: bool = True


@dataclass(frozen=True)
class OpsetTarget:
    """All of one opset."""

    opset: int

    def __str__(self) -> str:
        return f"opset {self.opset}"

    def has(self, op_type: str) -> bool:
        return onnx.defs.has(op_type, self.opset) and not operators.schema(op_type, self.opset).deprecated

    def types(self, op_type: str, index: int) -> frozenset[ir.DataType]:
        """The element types that one input may have."""
        until, lacking = _WITHOUT_KERNEL.get(op_type, (0, set()))
        is_data = index > 0 or op_type != "Where"
        floats = [T.DOUBLE] * (op_type in _WITHOUT_DOUBLE) + [T.BFLOAT16] * (op_type not in _WITH_BFLOAT)
        allowed = operators.input_type(op_type, index, self.opset)[1].difference(floats)
        return allowed - lacking if self.opset < until and is_data else allowed

    def floats_without_kernels(self, model: ir.Model) -> list[str]:
        """The floats of a model that some of its operators have no kernel for."""
        lacking = {
            x.dtype
            for node in model.graph.all_nodes()
            if not node.domain and self.has(node.op_type)
            for x in node.inputs[:1]
            if x and x.dtype not in self.types(node.op_type, 0)
        }
        return [each.numpy().name for each in (T.DOUBLE, T.BFLOAT16) if each in lacking]

    def wider_types(self, dtype: ir.DataType) -> Sequence[ir.DataType]:
        return _CARRIERS.get(dtype, ())

    def restriction(self, call: PendingNode) -> Restriction | None:
        return None

    def why_illegal(self, op_type: str, inputs: Inputs, attrs: Mapping[str, Any], count: int) -> str | None:
        """Why the target's signature of the operator does not fit a node; None if it does."""
        if not self.has(op_type):
            if OpsetTarget(self.opset).has(op_type):
                return "there is no such operator"
            later = [
                opset
                for opset in range(self.opset, onnx.defs.onnx_opset_version() + 1)
                if OpsetTarget(opset).has(op_type)
            ]
            return f"it arrives with opset {later[0]}" if later else "there is no such operator"
        schema = operators.schema(op_type, self.opset)
        if unknown := sorted(attrs.keys() - schema.attributes.keys()):
            return f"it has no attribute '{unknown[0]}'"
        if needed := [name for name, each in schema.attributes.items() if each.required and name not in attrs]:
            return f"it takes '{needed[0]}' as an attribute"
        if len(inputs) > schema.max_input or count > schema.max_output:
            return (
                f"it takes {schema.max_input} of its {len(inputs)} inputs"
                if count <= schema.max_output
                else "it has fewer outputs"
            )
        for index, formal in enumerate(schema.inputs):
            if formal.option == formal.option.Single and (index >= len(inputs) or inputs[index] is None):
                return f"it needs the input '{formal.name}'"
        for index, value in enumerate(inputs):
            if value is not None and value.type is not None and not self._takes(op_type, index, value):
                kind = (
                    value.dtype.name.lower()
                    if isinstance(value.type, ir.TensorType) and value.dtype
                    else "sequence or optional"
                )
                return f"it takes no {kind}"
        return self._counts_backwards(op_type, inputs, attrs)

    def _takes(self, op_type: str, index: int, value: Value) -> bool:
        if isinstance(value.type, ir.TensorType):
            return value.dtype in self.types(op_type, index)
        formal = operators.schema(op_type, self.opset).inputs
        prefix = "seq" if isinstance(value.type, ir.SequenceType) else "optional"
        return any(name.startswith(prefix) for name in formal[min(index, len(formal) - 1)].types)

    def _counts_backwards(self, op_type: str, inputs: Inputs, attrs: Mapping[str, Any]) -> str | None:
        if self.opset >= 11 or op_type in ("TopK", "OneHot", "LpNormalization"):
            return None
        if any(axis < 0 for axis in [attrs.get("axis", 0), *attrs.get("axes", [])]):
            return "it takes no negative axis"
        indices = constant_value(inputs[1]) if op_type == "Gather" else None
        return "it takes no negative index" if indices is not None and (indices < 0).any() else None


@dataclass(frozen=True)
class EngineTarget(OpsetTarget):
    """A runtime that takes only a part of an opset."""

    name: str
    #: Its operators, each with the types that its data may have.
    kernels: Mapping[str, Collection[ir.DataType]]
    restrictions: Sequence[Restriction]

    def __str__(self) -> str:
        return self.name

    def has(self, op_type: str) -> bool:
        return op_type in self.kernels and super().has(op_type)

    def types(self, op_type: str, index: int) -> frozenset[ir.DataType]:
        variable, data = (operators.input_type(op_type, i, self.opset)[0] for i in (index, int(op_type == "Where")))
        allowed = super().types(op_type, index)
        return allowed.intersection(self.kernels[op_type]) if variable == data else allowed

    def floats_without_kernels(self, model: ir.Model) -> list[str]:
        """The floats of a model's inputs and weights that it has no arithmetic for."""
        given = {
            x.dtype for x in (*model.graph.inputs, *model.graph.initializers.values()) if x.shape not in ((), (1,))
        }
        return [
            each.numpy().name for each in (T.DOUBLE, T.FLOAT16, T.BFLOAT16) if each in given - {*self.kernels["MatMul"]}
        ]

    def restriction(self, call: PendingNode) -> Restriction | None:
        for restriction in self.restrictions:
            if call.op_type in restriction.op_types and restriction.applies(call):
                return restriction
        return None


def kernels(*groups: tuple[str, Collection[ir.DataType]]) -> dict[str, Collection[ir.DataType]]:
    """From names with spaces between, and their types. A later group goes before an earlier one."""
    return {op_type: types for names, types in groups for op_type in names.split()}
