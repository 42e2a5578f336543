"""Describes which nodes a target accepts, and says why it rejects the others.

There are two kinds of target. An `OpsetTarget` accepts what ONNX's schemas allow at one opset, less the types that
ONNX Runtime has no kernel for. An `EngineTarget`, such as TFLite or TensorRT, accepts a part of an opset:

    EngineTarget(
        opset=20,
        name="TFLite",
        kernels=kernels(("Add Mul", {FLOAT, INT32}), ("Elu", {FLOAT})),
        restrictions=[Restriction(["Elu"], "it takes no alpha", lambda node: node.attrs.get("alpha", 1) != 1)],
    )

A node is legal if `why_illegal` and `violated_restriction` both return None. The legaliser and `torchferry check` ask
the same target, so what one reports is what the other rewrites. Nothing here changes a graph.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import DataType

from torchferry.graph import operators
from torchferry.graph.builder import Value, constant_value

#: The inputs of a node. None is an optional input that is left out.
Inputs = Sequence[Value | None]

#: The upper end of a range of opsets that has none.
BEYOND_ANY_OPSET = 1000


class _MissingKernels(NamedTuple):
    """The types for which ONNX Runtime cannot run an operator, at the opsets below `before_opset`."""

    dtypes: set[DataType]
    before_opset: int = BEYOND_ANY_OPSET


_UNCOMMON_INTEGERS = {DataType.INT8, DataType.INT16, DataType.UINT8, DataType.UINT16, DataType.UINT32, DataType.UINT64}

#: Types that a schema allows, but for which ONNX Runtime has no kernel.
_MISSING_KERNELS = {
    "Clip": _MissingKernels({DataType.DOUBLE}, before_opset=12),
    "Relu": _MissingKernels({DataType.INT16, DataType.INT64}),
    "Trilu": _MissingKernels({DataType.INT8, DataType.UINT8, DataType.INT16}),
    "Gemm": _MissingKernels({DataType.INT32, DataType.INT64}),
    "Where": _MissingKernels(
        {DataType.BOOL, DataType.INT8, DataType.INT16, DataType.UINT16, DataType.UINT32, DataType.UINT64}
    ),
    **dict.fromkeys(["Greater", "Less", "Equal"], _MissingKernels(_UNCOMMON_INTEGERS, before_opset=13)),
    **dict.fromkeys(["Add", "Sub", "Mul", "Div"], _MissingKernels({DataType.UINT32, DataType.UINT64}, before_opset=14)),
}

#: Operators for which ONNX Runtime has no float64 kernel at any opset.
_WITHOUT_FLOAT64 = frozenset(
    """Acos Acosh Asin Asinh Atan Atanh AveragePool Celu Col2Im Conv ConvTranspose Cosh Det Elu Erf Gelu GRU LRN
    GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample HardSigmoid HardSwish InstanceNormalization LeakyRelu LpPool
    LSTM MaxUnpool Mish PRelu Resize RNN Selu Sinh Softplus Softsign Tan ThresholdedRelu""".split()  # noqa: SIM905
)

#: ONNX Runtime has bfloat16 kernels only for the operators that move elements.
_WITH_BFLOAT16 = frozenset(
    """Cast CastLike Concat Flatten Gather GatherElements GatherND Identity If Loop Reshape Shape Slice Split Squeeze
    Transpose Unsqueeze""".split()  # noqa: SIM905
)

#: For a type that an operator does not take, the types to compute in instead, the cheapest first.
_SUBSTITUTE_DTYPES = {
    **dict.fromkeys(
        [DataType.BOOL, DataType.INT8, DataType.UINT8, DataType.INT16, DataType.UINT16],
        (DataType.INT32, DataType.INT64, DataType.FLOAT),
    ),
    **dict.fromkeys([DataType.INT32, DataType.UINT32], (DataType.INT64, DataType.DOUBLE)),
    DataType.INT64: (DataType.DOUBLE,),  # This is exact up to 2**53, which sizes and indices stay below.
    DataType.UINT64: (DataType.INT64, DataType.DOUBLE),
    # float64 loses digits in float32. The user is warned of that.
    **dict.fromkeys([DataType.FLOAT16, DataType.BFLOAT16, DataType.DOUBLE], (DataType.FLOAT,)),
}

#: The operators that ONNX Runtime, or the form that every target gets them in, cannot run on a selection of no rows.
FAILS_ON_EMPTY = frozenset({"DeformConv", "Einsum", "GridSample", "GroupNorm", "GRU", "LSTM", "RNN"})

#: Operators whose `axis` may be negative even before opset 11.
_ALWAYS_TAKE_NEGATIVE_AXIS = ("TopK", "OneHot", "LpNormalization")


@dataclass
class PendingNode:
    """A node that is not in a graph yet, as a target is asked about it."""

    op_type: str
    inputs: Inputs
    attrs: Mapping[str, Any]
    #: The number of outputs.
    output_count: int

    @property
    def x(self) -> Value:
        """The first input."""
        assert self.inputs[0] is not None
        return self.inputs[0]

    @property
    def rank(self) -> int:
        """The highest known rank among the inputs, or 0 if none is known."""
        return max((len(x.shape) for x in self.inputs if x and x.shape is not None), default=0)

    def input(self, index: int) -> Value | None:
        """Returns an input, or None if it is left out."""
        return self.inputs[index] if index < len(self.inputs) else None

    def has_non_constant(self, *indices: int) -> bool:
        """Whether any of these inputs is given and is not a constant."""
        inputs = [self.input(index) for index in indices]
        return any(x is not None and x.const_value is None for x in inputs)

    def exceeds_one(self, attribute: str) -> bool:
        """Whether an attribute that defaults to 1, such as `group` or `dilations`, has a larger entry."""
        return bool(np.max(self.attrs.get(attribute, 1)) > 1)


@dataclass(frozen=True)
class Restriction:
    """Describes nodes that the opset allows and an engine rejects, although it has their operator."""

    op_types: Collection[str]
    #: What the engine's operator can or cannot do, as a clause for messages: "it takes no negative index".
    reason: str
    #: Returns a true value for a node that violates the restriction.
    applies: Callable[[PendingNode], Any]
    #: The rule that rewrites such a node. If there is none, the operator's `@decomposes` rules are used.
    remedy: Callable[..., Any] | None = None
    #: False if such a node may well be fine. It is rewritten to be safe, but `torchferry check` does not report it.
    is_certain: bool = True


@dataclass(frozen=True)
class OpsetTarget:
    """A target that accepts a whole ONNX opset, as far as ONNX Runtime has kernels for it."""

    opset: int
    #: The operators that fail, or give garbage, on a tensor with no elements. See `empty_tensors.py`.
    fails_on_empty: frozenset[str] = field(default=FAILS_ON_EMPTY, kw_only=True)
    #: What these operators do with an infinity or a NaN that PyTorch does not, as a clause. See `non_finite.py`.
    non_finite_faults: Mapping[str, str] = field(default_factory=dict, kw_only=True, compare=False)

    def __str__(self) -> str:
        return f"opset {self.opset}"

    def has(self, op_type: str) -> bool:
        """Whether the target has the operator in any form."""
        return _opset_has(op_type, self.opset)

    def allowed_dtypes(self, op_type: str, index: int) -> frozenset[DataType]:
        """Returns the element types that one input of an operator may have."""
        _, allowed = operators.input_type(op_type, index, self.opset)
        if op_type in _WITHOUT_FLOAT64:
            allowed -= {DataType.DOUBLE}
        if op_type not in _WITH_BFLOAT16:
            allowed -= {DataType.BFLOAT16}
        missing = _MISSING_KERNELS.get(op_type)
        if missing is not None and self.opset < missing.before_opset and index >= _first_data_input(op_type):
            allowed -= missing.dtypes
        return allowed

    def substitute_dtypes(self, dtype: DataType) -> Sequence[DataType]:
        """Returns the types in which to compute instead of this one, the cheapest first."""
        return _SUBSTITUTE_DTYPES.get(dtype, ())

    def floats_without_kernels(self, model: ir.Model) -> list[str]:
        """Names the 16-bit float types that some node of the model will have to compute in float32 instead."""
        unsupported = set()
        for node in model.graph.all_nodes():
            if node.domain or not self.has(node.op_type) or not node.inputs:
                continue
            x = node.inputs[0]
            if x is not None and x.dtype not in self.allowed_dtypes(node.op_type, 0):
                unsupported.add(x.dtype)
        return ["bfloat16"] if DataType.BFLOAT16 in unsupported else []

    def violated_restriction(self, node: PendingNode) -> Restriction | None:
        """Returns the first restriction that the node violates. Only engines have any."""
        return None

    def why_illegal(self, node: PendingNode) -> str | None:
        """Says why a node does not fit the target's signature of its operator, or returns None if it does."""
        if not self.has(node.op_type):
            return self._why_missing(node.op_type)
        schema = operators.schema(node.op_type, self.opset)
        return (
            _check_attributes(node, schema)
            or _check_arity(node, schema)
            or self._check_input_types(node)
            or self._check_negative_positions(node)
        )

    def _why_missing(self, op_type: str) -> str:
        if not _opset_has(op_type, self.opset):
            for opset in range(self.opset + 1, onnx.defs.onnx_opset_version() + 1):
                if _opset_has(op_type, opset):
                    return f"it arrives with opset {opset}"
        return "there is no such operator"

    def _check_input_types(self, node: PendingNode) -> str | None:
        for index, x in enumerate(node.inputs):
            if x is None or x.type is None:
                continue
            if isinstance(x.type, ir.TensorType):
                if x.dtype not in self.allowed_dtypes(node.op_type, index):
                    return f"it takes no {x.type.dtype.name.lower()}"
            elif not self._takes_container(node.op_type, index, x):
                return "it takes no sequence or optional"
        return None

    def _takes_container(self, op_type: str, index: int, x: Value) -> bool:
        """Whether an input may be a sequence or an optional, whichever x is."""
        formal_inputs = operators.schema(op_type, self.opset).inputs
        formal = formal_inputs[min(index, len(formal_inputs) - 1)]  # The last may be variadic.
        prefix = "seq" if isinstance(x.type, ir.SequenceType) else "optional"
        return any(name.startswith(prefix) for name in formal.types)

    def _check_negative_positions(self, node: PendingNode) -> str | None:
        """Axes and indices that count from the end came with opset 11, which the schemas do not show."""
        if self.opset >= 11 or node.op_type in _ALWAYS_TAKE_NEGATIVE_AXIS:
            return None
        if has_negative_axis(node.attrs):
            return "it takes no negative axis"
        if node.op_type == "Gather":
            indices = constant_value(node.inputs[1])
            if indices is not None and (indices < 0).any():
                return "it takes no negative index"
        return None


@dataclass(frozen=True)
class EngineTarget(OpsetTarget):
    """An inference engine, which accepts only a part of an opset. Each is defined in its folder under `targets/`."""

    name: str
    #: Its operators, each with the types that its data inputs may have.
    kernels: Mapping[str, Collection[DataType]]
    #: The first that a node violates is remedied. The nodes that the remedy writes are then checked afresh.
    restrictions: Sequence[Restriction]

    def __str__(self) -> str:
        return self.name

    def has(self, op_type: str) -> bool:
        return op_type in self.kernels and super().has(op_type)

    def allowed_dtypes(self, op_type: str, index: int) -> frozenset[DataType]:
        """The table of kernels limits the data inputs. Others, such as indices, are limited only by the opset."""
        allowed = super().allowed_dtypes(op_type, index)
        type_variable, _ = operators.input_type(op_type, index, self.opset)
        data_variable, _ = operators.input_type(op_type, _first_data_input(op_type), self.opset)
        if type_variable == data_variable:
            return allowed.intersection(self.kernels[op_type])
        return allowed

    def floats_without_kernels(self, model: ir.Model) -> list[str]:
        """Names the 16-bit floats of the model's inputs and weights, scalars aside, that the engine's MatMul lacks."""
        tensors = [*model.graph.inputs, *model.graph.initializers.values()]
        used = {x.dtype for x in tensors if x.shape not in ((), (1,))}
        unsupported = used.difference(self.kernels.get("MatMul", ()))
        floats = (DataType.FLOAT16, DataType.BFLOAT16)
        return [dtype.numpy().name for dtype in floats if dtype in unsupported]

    def violated_restriction(self, node: PendingNode) -> Restriction | None:
        for restriction in self.restrictions:
            if node.op_type in restriction.op_types and restriction.applies(node):
                return restriction
        return None


def kernel_table(*groups: tuple[str, Collection[DataType]]) -> dict[str, Collection[DataType]]:
    """Builds an engine's table of kernels from groups like `("Add Mul", {FLOAT})`. Later groups override earlier."""
    return {op_type: dtypes for names, dtypes in groups for op_type in names.split()}


def has_negative_axis(attrs: Mapping[str, Any]) -> bool:
    return attrs.get("axis", 0) < 0 or any(axis < 0 for axis in attrs.get("axes", []))


def _opset_has(op_type: str, opset: int) -> bool:
    return onnx.defs.has(op_type, opset) and not operators.schema(op_type, opset).deprecated


def _first_data_input(op_type: str) -> int:
    """Returns the index of the input whose type selects the kernel. Where has its condition in front of that."""
    return 1 if op_type == "Where" else 0


def _check_attributes(node: PendingNode, schema: onnx.defs.OpSchema) -> str | None:
    unknown = node.attrs.keys() - schema.attributes.keys()
    if unknown:
        return f"it has no attribute '{min(unknown)}'"
    for name, attribute in schema.attributes.items():
        if attribute.required and name not in node.attrs:
            return f"it takes '{name}' as an attribute"
    return None


def _describe_extra_inputs(node: PendingNode, schema: onnx.defs.OpSchema) -> str:
    """Most inputs that an operator has gained were attributes before, as Squeeze's axes were until opset 13."""
    newest = operators.schema(node.op_type, onnx.defs.onnx_opset_version())
    for formal in newest.inputs[schema.max_input : len(node.inputs)]:
        if formal.name in schema.attributes:
            return f"it takes '{formal.name}' as an attribute, and not as an input"
    return f"it has {len(node.inputs)} inputs, and may have at most {schema.max_input}"


def _check_arity(node: PendingNode, schema: onnx.defs.OpSchema) -> str | None:
    if node.output_count > schema.max_output:
        return "it has fewer outputs"
    if len(node.inputs) > schema.max_input:
        return _describe_extra_inputs(node, schema)
    for index, formal in enumerate(schema.inputs):
        if formal.option == formal.option.Single and node.input(index) is None:
            return f"it needs the input '{formal.name}'"
    return None
