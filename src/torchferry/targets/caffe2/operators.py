"""Translates a lowered graph into Caffe2's operators.

The rules take only the forms that `supported_ops.py` lets through. Caffe2 is channels-first like ONNX, so there is no
layout pass. Several of its operators have a second output that ONNX lacks, which is left unused.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph import operators
from torchferry.graph.builder import Value, constant_value, may_be_empty
from torchferry.lower.builder import NoEquivalent
from torchferry.lower.convolution import Window
from torchferry.lower.target import OpsetTarget
from torchferry.targets.caffe2.supported_ops import CUDA, has_scalar_operand
from torchferry.targets.translation import STRUCTURAL_OPS, EngineBuilder, Rules, T, constant_list, translate

rules = Rules()
rules.keep(
    """Abs Acos And Asin Atan Ceil Cos Cosh Div Erf Exp Floor Log Mul Not Or Range Relu Sigmoid Sign Sin Sinh Sqrt Sub
    Tan Tanh Where Xor"""
)
rules.rename(Neg="Negative", Equal="EQ", Less="LT", LessOrEqual="LE", Greater="GT", GreaterOrEqual="GE")


def translate_model(model: ir.Model, target: OpsetTarget) -> None:
    """Translates the model in place."""
    translate(model, target, _translate_node)


def _translate_node(net: EngineBuilder, node: ir.Node) -> Any:
    if node.op_type in STRUCTURAL_OPS:
        return None
    return rules[node.op_type](net, *operators.given_inputs(node), **operators.attribute_values(node))


def _float_argument(x: Value | None, default: float) -> float:
    """Returns an optional constant input as a number."""
    return default if x is None else float(constant_list(x)[0])


# Arithmetic


@rules("Elu")
def elu(net: EngineBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    return net.Elu(x, alpha=alpha)


@rules("LeakyRelu")
def leaky_relu(net: EngineBuilder, x: Value, *, alpha: float = 0.01) -> Value:
    return net.LeakyRelu(x, alpha=alpha)


@rules("HardSigmoid")
def hard_sigmoid(net: EngineBuilder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return net.HardSigmoid(x, alpha=alpha, beta=beta)


@rules("Gelu")
def gelu(net: EngineBuilder, x: Value, *, approximate: str = "none") -> Value:
    return net.Gelu(x, fast_gelu=int(approximate == "tanh"))


@rules("Softmax")
def softmax(net: EngineBuilder, x: Value, **_: Any) -> Value:
    return net.Softmax(x, axis=net.rank(x) - 1)


@rules("Clip")
def clip(net: EngineBuilder, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    return net.Clip(x, min=_float_argument(low, -np.inf), max=_float_argument(high, np.inf))


@rules("Max")
def maximum(net: EngineBuilder, *inputs: Value) -> Value:
    if has_scalar_operand(inputs):
        return clip(net, inputs[0], low=inputs[1])
    return net.Max(*inputs)


@rules("Min")
def minimum(net: EngineBuilder, *inputs: Value) -> Value:
    if has_scalar_operand(inputs):
        return clip(net, inputs[0], high=inputs[1])
    return net.Min(*inputs)


@rules("Pow")
def power(net: EngineBuilder, x: Value, exponent: Value) -> Value:
    if not has_scalar_operand([x, exponent]):
        return net.Pow(x, net.cast(exponent, T.FLOAT))
    number = float(constant_list(exponent)[0])
    if number == 2:
        return net.Sqr(x)
    return net.Pow(x, exponent=number)


@rules("Cast")
def cast(net: EngineBuilder, x: Value, *, to: int, **_: Any) -> Value:
    """Caffe2's Cast has no float16, which has two operators of its own."""
    if x.dtype == T.FLOAT16:
        x = net.HalfToFloat(x, dtype=T.FLOAT)
    if to == T.FLOAT16:
        return net.FloatToHalf(net.cast(x, T.FLOAT), dtype=T.FLOAT16)
    return net.cast(x, T(to))


@rules("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
def reduce(net: EngineBuilder, x: Value, axes: Value, *, keepdims: int = 1, **_: Any) -> Value:
    reduced = sorted(net.axis(x, axis) for axis in constant_list(axes))
    return net.call(net.op_type, x, axes=reduced, keepdims=keepdims)


# Shapes and data movement


@rules("Shape")
def shape_(net: EngineBuilder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    shape = net.Shape(x, dtype=T.INT64)
    if start == 0 and end is None:
        return shape
    return net.Gather(shape, np.arange(net.rank(x))[start:end])


@rules("Reshape")
def reshape(net: EngineBuilder, x: Value, shape: Value, **_: Any) -> Value:
    """A constant shape is an argument. It is called `sizes` here, and `nets.py` renames it to `shape`."""
    if constant_value(shape) is None:
        return net.Reshape(x, shape, outputs=2)[0]
    sizes = constant_list(shape)
    if sizes:
        return net.Reshape(x, outputs=2, sizes=sizes)[0]
    vector = net.Reshape(x, outputs=2, sizes=[1])[0]
    return net.Squeeze(vector, dims=[0])


@rules("Expand")
def expand(net: EngineBuilder, x: Value, shape: Value) -> Value:
    """Caffe2's Expand takes the larger of two sizes, even of 1 and 0.

    Where a size may be 0, a product with ones is written instead, except on CUDA, where only Expand takes a shape.
    """
    sizes = constant_value(shape)
    has_elements = sizes is not None and sizes.all() and not any(map(may_be_empty, x.shape or ()))
    if net.target is CUDA or has_elements:
        return net.Expand(x, shape)
    ones = net.ConstantFill(shape, input_as_shape=1, value=1.0, dtype=T.FLOAT)
    return net.Mul(x, net.cast(ones, x.dtype or T.FLOAT))


@rules("Squeeze")
def squeeze(net: EngineBuilder, x: Value, axes: Value | None = None) -> Value:
    if axes is not None:
        removed = sorted(net.axis(x, axis) for axis in constant_list(axes))
    elif x.shape is not None and x.shape.is_static():
        removed = [axis for axis, size in enumerate(x.shape) if size == 1]
    else:
        raise NoEquivalent("the axes that it drops are not known")
    return net.Squeeze(x, dims=removed) if removed else x


@rules("Unsqueeze")
def unsqueeze(net: EngineBuilder, x: Value, axes: Value) -> Value:
    inserted = sorted(net.axis(net.result, axis) for axis in constant_list(axes))
    return net.ExpandDims(x, dims=inserted) if inserted else x


@rules("Transpose")
def transpose(net: EngineBuilder, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return net.Transpose(x, axes=perm or None)


@rules("Concat")
def concat(net: EngineBuilder, *parts: Value, axis: int) -> Value:
    return net.Concat(*parts, axis=net.axis(net.result, axis), outputs=2)[0]


@rules("Slice")
def slice_(net: EngineBuilder, x: Value, start: Value, end: Value, axis: Value) -> Value:
    """Caffe2 wants bounds for every axis. An end of -1 means the whole axis."""
    starts = [0] * net.rank(x)
    ends = [-1] * net.rank(x)
    sliced_axis = constant_list(axis)[0]
    starts[sliced_axis] = constant_list(start)[0]
    ends[sliced_axis] = constant_list(end)[0]
    return net.Slice(x, starts=starts, ends=ends)


@rules("Pad")
def pad(
    net: EngineBuilder,
    x: Value,
    pads: Value,
    value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    padded_axes = [0, 1, 2, 3] if axes is None else constant_list(axes)
    amounts = np.zeros((2, 4), np.int64)  # before and after each axis
    amounts[:, padded_axes] = np.reshape(constant_list(pads), (2, -1))
    return net.PadImage(x, pads=amounts[:, 2:].ravel().tolist(), mode=mode, value=_float_argument(value, 0.0))


# Indices


@rules("Gather")
def gather(net: EngineBuilder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return net.Gather(x, indices, axis=net.axis(x, axis))


@rules("ArgMax", "ArgMin")
def arg_extreme(net: EngineBuilder, x: Value, *, axis: int = 0, keepdims: int = 1, **_: Any) -> Value:
    return net.call(net.op_type, x, axis=net.axis(x, axis), keepdims=keepdims)


@rules("TopK")
def top_k(net: EngineBuilder, x: Value, k: Value, *, axis: int = -1, **_: Any) -> Sequence[Value]:
    if constant_value(k) is None:
        return net.TopK(x, k, axis=net.axis(x, axis), outputs=2)
    return net.TopK(x, k=constant_list(k)[0], axis=net.axis(x, axis), outputs=2)


@rules("NonZero")
def non_zero(net: EngineBuilder, x: Value) -> Value:
    mask = net.cast(x, T.BOOL)
    _, indices = net.BooleanMask(net.cast(x, T.FLOAT), mask, outputs=2)
    return net.ExpandDims(indices, dims=[0])


@rules("ScatterND")
def scatter(net: EngineBuilder, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    """Both of Caffe2's scatters write into their first input, so that is a copy. A second copy names the result."""
    rows = net.Squeeze(indices, dims=[1])
    if reduction == "none":
        return net.Copy(net.ScatterAssign(net.Copy(x), rows, updates))
    weight = np.ones(1, np.float32)
    return net.Copy(net.ScatterWeightedSum(net.Copy(x), weight, rows, updates, weight))


# Layers


@rules("MatMul")
def matmul(net: EngineBuilder, a: Value, b: Value) -> Value:
    weights = constant_value(b)
    if weights is not None and weights.ndim == 2:
        zero_bias = np.zeros(weights.shape[1], np.float32)
        return net.FC(a, weights.T, zero_bias, axis=net.rank(a) - 1)
    return net.BatchMatMul(a, b, broadcast=1)


@rules("Add")
def add(net: EngineBuilder, a: Value, b: Value) -> Value:
    """A constant that is added to the result of a linear layer is folded into its bias."""
    layer = a.producer()
    addend = constant_value(b)
    is_only_use = len(a.uses()) == 1 and not a.is_graph_output()
    if layer is not None and layer.op_type == "FC" and addend is not None and is_only_use:
        bias = constant_value(layer.inputs[2])
        if bias is not None and bias.shape == addend.shape:
            return net.FC(*layer.inputs[:2], bias + addend, **operators.attribute_values(layer))
    return net.Add(a, b)


@rules("InstanceNormalization")
def instance_norm(net: EngineBuilder, *inputs: Value, epsilon: float = 1e-5) -> Value:
    return net.InstanceNorm(*inputs, epsilon=epsilon)


@rules("BatchNormalization")
def batch_norm(net: EngineBuilder, *inputs: Value, epsilon: float = 1e-5, **_: Any) -> Value:
    return net.SpatialBN(*inputs, epsilon=epsilon, is_test=1)


@rules("Conv", "ConvTranspose", "MaxPool", "AveragePool")
def conv_or_pool(
    net: EngineBuilder, *inputs: Value, group: int = 1, output_padding: Sequence[int] | None = None, **attrs: Any
) -> Value:
    """Arguments that are None are left out."""
    window = Window.from_attributes(attrs)
    return net.call(
        net.op_type,
        *inputs,
        group=group if group > 1 else None,
        adjs=output_padding,
        kernels=window.kernel.tolist(),
        strides=window.strides.tolist(),
        pads=np.append(window.before, window.after).tolist(),
        dilations=window.dilations.tolist() if window.dilations.max() > 1 else None,
    )


@rules("Resize")
def resize(net: EngineBuilder, x: Value, _roi: Value | None, scales: Value, *_sizes: Value | None, **_: Any) -> Value:
    height_scale, width_scale = constant_list(scales)[2:]
    return net.ResizeNearest(x, height_scale=height_scale, width_scale=width_scale)
