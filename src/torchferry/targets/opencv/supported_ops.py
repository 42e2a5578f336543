"""The ONNX that `cv2.dnn` computes rightly. It was found by running OpenCV 4.14 and 5.1, whose engines differ.

OpenCV 4 holds every tensor as float32 with at least two axes, and works out all shapes when it reads the file. So a
graph that must compute a shape, or branch, is for OpenCV 5 alone, and is spared the detours that OpenCV 4 needs.
"""

from __future__ import annotations

from onnx_ir import DataType as T

from torchferry.graph.builder import constant_value
from torchferry.lower import engine_forms
from torchferry.lower import restrictions as shared
from torchferry.lower.target import EngineTarget, PendingNode, Restriction, kernel_table
from torchferry.targets.opencv import remedies

#: From opset 18 on, many attributes are inputs, which only the latest releases of OpenCV 4 read.
_OPSET = 17

_NUMBERS = {T.FLOAT, T.INT32, T.INT64}
_STORED = {*_NUMBERS, T.BOOL}

_KERNELS_OF_BOTH = kernel_table(
    (
        """Acos Acosh Asin Atan AveragePool BatchNormalization Ceil Celu Clip Conv ConvTranspose Cos DepthToSpace Elu
        Erf Exp Floor Gemm GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish InstanceNormalization
        LayerNormalization LeakyRelu Log LSTM MatMul MaxPool Pow PRelu Reciprocal ReduceL1 ReduceL2 ReduceLogSum
        ReduceMean ReduceSumSquare Relu Resize Round Selu Sigmoid Sin Sinh Softmax Softplus Softsign SpaceToDepth
        Sqrt Tan Tanh""",
        {T.FLOAT},
    ),
    (
        """Abs Add ArgMax ArgMin CumSum Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mul Neg Pad ReduceMax
        ReduceMin ReduceProd ReduceSum ScatterElements ScatterND Sign Sub TopK Where""",
        _NUMBERS,
    ),
    ("Not", {T.BOOL}),
    ("Concat Expand Flatten Gather GatherElements Reshape Slice Split Squeeze Tile Transpose Unsqueeze", _STORED),
    ("Cast Constant Identity", set(T) - {T.BFLOAT16}),
)

#: The operators that OpenCV 4 lacks, and that cannot be written with those that it has.
KERNELS_OF_5_ALONE = kernel_table(
    ("ConstantOfShape If Loop Shape", set(T)),
    ("NonMaxSuppression", {T.FLOAT}),
    ("NonZero Range", _STORED),
)

#: Operators that OpenCV 4 lacks, and gets in another form.
_SHORTCUTS_OF_5 = kernel_table(("And Or Xor", {T.BOOL}), ("GridSample IsInf IsNaN", {T.FLOAT}), ("Mod", _NUMBERS))

#: The most axes that Pad takes.
_HIGHEST_PADDED_RANK = 5


def _is_unsupported_conv_transpose(node: PendingNode) -> bool:
    return node.rank != 4 or node.exceeds_one("dilations") or node.has_non_constant(1, 2)


def _is_unsupported_pad(node: PendingNode) -> bool:
    mode = node.attrs.get("mode", "constant")
    if mode == "wrap" or node.rank > _HIGHEST_PADDED_RANK or node.has_non_constant(2):
        return True
    return mode != "constant" and node.rank != 4


def _steps_backward(node: PendingNode) -> bool:
    steps = constant_value(node.input(4))
    return steps is not None and bool((steps < 0).any())


def _counts_padding(node: PendingNode) -> bool:
    return bool(node.attrs.get("count_include_pad")) and any(node.attrs.get("pads", ()))


def _may_have_longer_indices(node: PendingNode) -> bool:
    axis = node.attrs.get("axis", 0)
    data, indices = (x.shape[axis] if x and x.shape else None for x in node.inputs[:2])
    return not isinstance(data, int) or not isinstance(indices, int) or indices > data


def _is_unsupported_lstm(node: PendingNode) -> bool:
    return node.output_count > 2 or node.has_non_constant(1, 2, 3) or bool(node.input(4) or node.input(7))


_RESTRICTIONS_OF_5 = [
    shared.ROUNDED_SIZE,
    *shared.CONSTANT_AXES,
    shared.IMPLICIT_WINDOW,
    shared.VECTOR_PRODUCT,
    shared.MIXED_POWER,
    shared.NON_CONSTANT_CLIP,
    shared.INTEGER_RELU,
    shared.NEGATIVE_PADS,
    engine_forms.WINDOW_IN_PADDING,
    engine_forms.SATURATING_CAST,
    Restriction(["Softplus"], "it overflows beyond 88", lambda node: True, remedies.softplus, is_certain=False),
    Restriction(["Mish"], "it arrives with opset 18", lambda node: True, remedies.mish),
    Restriction(["Pad"], "it has other modes, and takes up to five axes", _is_unsupported_pad),
    Restriction(["Resize"], "it has other modes", remedies.is_unsupported_resize),
    Restriction(["ScatterElements"], "its indices are no longer than its data", _may_have_longer_indices),
    Restriction(
        ["GlobalAveragePool", "ReduceMean"],
        "its long sums lose digits",
        remedies.averages_large_image,
        remedies.mean_of_row_means,
        is_certain=False,
    ),
    Restriction(["MaxPool"], "it gives no indices", lambda node: node.output_count > 1),
    Restriction(["GridSample"], "it takes four axes", lambda node: node.rank != 4),
    Restriction(["BatchNormalization"], "it does not train", lambda node: node.attrs.get("training_mode")),
    Restriction(["LayerNormalization"], "it has one output", lambda node: node.output_count > 1),
    Restriction(
        ["LSTM"], "it takes fixed weights, no lengths and no peepholes, and gives no cell", _is_unsupported_lstm
    ),
]

_RESTRICTIONS_OF_4 = [
    Restriction(
        ["ConvTranspose"], "it has two spatial axes", lambda node: node.rank == 3, shared.ONE_SPATIAL_AXIS.remedy
    ),
    Restriction(["ConvTranspose"], "it takes fixed 2-D kernels, without dilation", _is_unsupported_conv_transpose),
    Restriction(["MaxPool", "AveragePool"], "it takes no dilations", lambda node: node.exceeds_one("dilations")),
    Restriction(["AveragePool"], "its padding does not count", _counts_padding),
    Restriction(["Gemm"], "its weights must be constants", lambda node: node.has_non_constant(1, 2)),
    Restriction(["PRelu"], "its slope must be a constant", lambda node: node.has_non_constant(1)),
    Restriction(
        ["BatchNormalization", "InstanceNormalization"],
        "its weights must be constants",
        lambda node: node.has_non_constant(1, 2, 3, 4),
    ),
    Restriction(
        ["Resize"],
        "its coordinate transformation has no default",
        lambda node: "coordinate_transformation_mode" not in node.attrs,
        remedies.with_explicit_transform,
    ),
    Restriction(["Expand"], "it fails on the last axis", remedies.has_fixed_sizes, remedies.expand_as_tile, False),
    Restriction(["Slice"], "it does not step backward", _steps_backward),
    Restriction(["Unsqueeze"], "it adds one axis", remedies.adds_several_axes, remedies.unsqueeze_by_axes),
    Restriction(["And", "Or", "Xor"], "there is no such operator", lambda node: True, remedies.logic_as_arithmetic),
    Restriction(["IsNaN"], "there is no such operator", lambda node: True, remedies.is_nan),
    Restriction(["Cast"], "it leaves the values as they are", remedies.changes_values, remedies.explicit_cast, False),
    Restriction(["Div"], "it does not round integers", remedies.is_integer, remedies.integer_division, False),
    Restriction(
        shared.BROADCASTING,
        "it takes a vector for a column",
        remedies.has_lower_rank_operand,
        remedies.broadcast_explicitly,
        is_certain=False,
    ),
]

OPENCV_5 = EngineTarget(_OPSET, "OpenCV 5", _KERNELS_OF_BOTH | KERNELS_OF_5_ALONE | _SHORTCUTS_OF_5, _RESTRICTIONS_OF_5)
#: For both releases, as far as the graph allows.
OPENCV = EngineTarget(
    _OPSET,
    "OpenCV",
    _KERNELS_OF_BOTH | KERNELS_OF_5_ALONE,
    _RESTRICTIONS_OF_5 + _RESTRICTIONS_OF_4,
    non_finite_faults={"Relu": "gives NaN for -inf before release 5"},
)
