"""The ONNX that OpenVINO's front end translates, and that its CPU plugin then computes rightly."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
from onnx_ir import DataType as T

from torchferry.graph.builder import Value, constant_value, is_size
from torchferry.graph.operators import attribute_values
from torchferry.lower import engine_forms, pooling
from torchferry.lower import restrictions as shared
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.convolution import Window
from torchferry.lower.target import EngineTarget, PendingNode, Restriction, kernel_table
from torchferry.optimize.patterns import made_by, number

#: The first opset with Gelu.
_OPSET = 20
#: In a larger graph, the CPU plugin has given garbage for a tensor of eight axes that was broadcast and then moved.
_MOST_AXES = 6

#: The CPU plugin would compute float64 in float32 without a word. Left out here, it gets a warning.
_FLOATS = {T.FLOAT, T.FLOAT16}
#: Arithmetic on smaller integers saturates, where PyTorch's wraps around.
_NUMBERS = {*_FLOATS, T.INT32, T.INT64}
_SMALL_INTEGERS = {T.INT8, T.UINT8, T.INT16, T.UINT16}
_STORED = {*_NUMBERS, *_SMALL_INTEGERS, T.BOOL, T.UINT32, T.UINT64, T.BFLOAT16}

_KERNELS = kernel_table(
    (
        """Acos Acosh Asin Asinh Atan Atanh AveragePool BatchNormalization Ceil Celu Col2Im Conv ConvTranspose Cos Cosh
        Elu Erf Exp Floor Gelu Gemm GlobalAveragePool GlobalMaxPool GridSample GRU HardSigmoid HardSwish
        InstanceNormalization LayerNormalization LeakyRelu Log LogSoftmax LRN LSTM MaxPool Mish NonMaxSuppression PRelu
        Reciprocal ReduceL2 Relu Resize RNN RoiAlign Round Selu Sigmoid Sin Sinh Softmax Softplus Softsign Sqrt Tan
        Tanh IsInf IsNaN Einsum Pow""",
        _FLOATS,
    ),
    (
        """Abs Add ArgMax ArgMin Clip CumSum Div Greater GreaterOrEqual Less LessOrEqual MatMul Max Min Mod Mul Neg
        Range ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ScatterElements ScatterND Sign Sub TopK Unique""",
        _NUMBERS,
    ),
    ("BitwiseAnd BitwiseNot BitwiseOr BitwiseXor", {T.INT32, T.INT64}),
    ("And Not Or Xor", {T.BOOL}),
    ("Equal NonZero Where", {*_NUMBERS, T.BOOL}),
    (
        """Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Pad Reshape Slice SpaceToDepth Split
        Squeeze Tile Transpose Unsqueeze""",
        _STORED,
    ),
    ("ConvInteger DequantizeLinear MatMulInteger QLinearConv QLinearMatMul QuantizeLinear", _STORED),
    ("Cast", {*_STORED, T.DOUBLE}),
    ("Constant ConstantOfShape Identity If Loop Shape", set(T)),
    ("RandomNormal RandomNormalLike RandomUniform RandomUniformLike", set(T)),
)

_RESIZE_TRANSFORMS = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")


def _is_unsupported_resize(node: PendingNode) -> bool:
    return bool(
        node.attrs.get("coordinate_transformation_mode", "half_pixel") not in _RESIZE_TRANSFORMS
        or node.attrs.get("antialias")
        or node.attrs.get("exclude_outside")
        or node.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    )


def _may_be_shorter_than_window(node: PendingNode) -> bool:
    """In ceil mode, PyTorch pools an input that is a little shorter than the window."""
    if not node.attrs.get("ceil_mode"):
        return False
    if node.x.shape is None:
        return True
    window = Window.from_attributes(node.attrs)
    shortest = window.span - window.before - window.after
    return any(not isinstance(size, int) or size < least for size, least in zip(node.x.shape[2:], shortest))


def _pool_in_floor_mode(op: LoweringBuilder, x: Value, **attrs: Any) -> Any:
    """The pool's own padding can stand in for ceil mode, unless it is dilated or its padding counts."""
    window = Window.from_attributes(attrs)
    if (window.dilations > 1).any() or (attrs.get("count_include_pad") and window.is_padded):
        decomposition = pooling.max_pool if op.op_type == "MaxPool" else pooling.average_pool
        return decomposition(op, x, **attrs)
    attrs.pop("dilations", None)
    return pooling.ceil_mode_as_padding(op, x, **attrs)


def _tests_maximum_for_minus_infinity(node: PendingNode) -> bool:
    """That is how attention finds the rows that a mask hides entirely."""
    return made_by(node.x, "ReduceMax") is not None and number(node.input(1)) == -math.inf


def _all_are_minus_infinity(op: LoweringBuilder, maximum: Value, minus_infinity: Value) -> Value:
    reduction = made_by(maximum, "ReduceMax")
    is_higher = op.cast(op.Greater(reduction.inputs[0], minus_infinity), T.FLOAT)
    return op.Equal(op.ReduceMax(is_higher, *reduction.inputs[1:], **attribute_values(reduction)), 0.0)


def _divides_sizes(node: PendingNode) -> bool:
    """The last bit of such a ratio chooses a pixel, as in a nearest resize. A power of two has an exact reciprocal."""
    if node.x.dtype != T.FLOAT or not all(x is not None and is_size(x) for x in node.inputs):
        return False
    divisor = constant_value(node.input(1))
    return divisor is None or bool((np.frexp(divisor)[0] != 0.5).any())


def _corrected_quotient(op: LoweringBuilder, dividend: Value, divisor: Value) -> Value:
    """Adds what is left over. That is exact, as the products of the halves are (Dekker, 1971)."""
    quotient = op.native("Div", dividend, divisor)
    remainder = dividend
    for factors in itertools.product(_halves(op, quotient), _halves(op, divisor)):
        remainder = op.Sub(remainder, op.Mul(*factors))
    return op.Add(quotient, op.native("Div", remainder, divisor))


def _halves(op: LoweringBuilder, x: Value) -> tuple[Value, Value]:
    """Returns two numbers of 12 bits each, whose sum is x."""
    spread = op.Mul(x, 2.0**12 + 1)
    high = op.Sub(spread, op.Sub(spread, x))
    return high, op.Sub(x, high)


_RESTRICTIONS = [
    shared.ROUNDED_SIZE,
    shared.IMPLICIT_WINDOW,
    shared.MIXED_POWER,
    *shared.rank_limits(broadcast=_MOST_AXES, slice_=_MOST_AXES, pad=_MOST_AXES, transpose=_MOST_AXES),
    engine_forms.WINDOW_IN_PADDING,
    Restriction(
        ["MaxPool", "AveragePool"],
        "it takes no input that is shorter than its window",
        _may_be_shorter_than_window,
        _pool_in_floor_mode,
    ),
    engine_forms.SATURATING_CAST,
    Restriction(["Div"], "it multiplies by the reciprocal", _divides_sizes, _corrected_quotient, is_certain=False),
    Restriction(
        ["Equal"], "a ReduceMax before it never gives -inf", _tests_maximum_for_minus_infinity, _all_are_minus_infinity
    ),
    Restriction(["Resize"], "it has other modes", _is_unsupported_resize),
    Restriction(["Pad"], "it does not wrap", lambda node: node.attrs.get("mode") == "wrap"),
    Restriction(["Pad"], "its value must be a constant", lambda node: node.has_non_constant(2)),
    shared.NEGATIVE_PADS,
    Restriction(["GridSample"], "it takes four axes", lambda node: node.rank != 4),
    Restriction(["Col2Im"], "it writes images", lambda node: node.inputs[1] and node.inputs[1].shape != (2,)),
    Restriction(["RoiAlign"], "it takes the mean", lambda node: node.attrs.get("mode") == "max", shared.no_remedy),
    Restriction(["LSTM"], "it has no peepholes", lambda node: node.input(7)),
    Restriction(["Unique"], "it sorts", lambda node: not node.attrs.get("sorted", 1)),
    Restriction(["BatchNormalization"], "it does not train", lambda node: node.attrs.get("training_mode")),
]

OPENVINO = EngineTarget(
    _OPSET,
    "OpenVINO",
    _KERNELS,
    _RESTRICTIONS,
    non_finite_faults={
        "ReduceMax": "gives a finite number for -inf",
        "ReduceMin": "gives a finite number for infinity",
    },
)
