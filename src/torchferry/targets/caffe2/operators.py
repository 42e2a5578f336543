"""Caffe2's operators for a lowered graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph import operators
from torchferry.graph.builder import Value, constant_value
from torchferry.lower.convolution import Window
from torchferry.lower.rules import NoEquivalent
from torchferry.lower.target import OpsetTarget, PendingNode
from torchferry.targets.caffe2.supported_ops import CUDA, has_scalar
from torchferry.targets.translation import Rules, T, Writer, listed, translate

rules = Rules()
_SAME_NAME = "Abs Acos And Asin Atan Ceil Cos Cosh Div Erf Exp Floor Log Mul Not Or Range Relu Sigmoid"
_SAME_NAME += " Sign Sin Sinh Sqrt Sub Tan Tanh Where Xor"
rules.rename(**{name: name for name in _SAME_NAME.split()})
rules.rename(Neg="Negative", Equal="EQ", Less="LT", LessOrEqual="LE", Greater="GT", GreaterOrEqual="GE")
rules("Elu")(lambda net, x, alpha=1.0: net.Elu(x, alpha=alpha))
rules("LeakyRelu")(lambda net, x, alpha=0.01: net.LeakyRelu(x, alpha=alpha))
rules("HardSigmoid")(lambda net, x, alpha=0.2, beta=0.5: net.HardSigmoid(x, alpha=alpha, beta=beta))
rules("Gelu")(lambda net, x, approximate="none": net.Gelu(x, fast_gelu=int(approximate == "tanh")))
rules("Softmax")(lambda net, x, **_: net.Softmax(x, axis=net.rank(x) - 1))
rules("Transpose")(lambda net, x, perm=None: net.Transpose(x, axes=perm or None))
rules("Gather")(lambda net, x, indices, axis=0: net.Gather(x, indices, axis=net.axis(x, axis)))
rules("Concat")(lambda net, *parts, axis: net.Concat(*parts, axis=net.axis(net.result, axis), outputs=2)[0])
rules("InstanceNormalization")(lambda net, *inputs, epsilon=1e-5: net.InstanceNorm(*inputs, epsilon=epsilon))
rules("BatchNormalization")(lambda net, *inputs, epsilon=1e-5, **_: net.SpatialBN(*inputs, epsilon=epsilon, is_test=1))


def to_engine(model: ir.Model, target: OpsetTarget) -> None:
    def rule(net: Writer, node: ir.Node) -> Any:
        if node.op_type in ("Identity", "If", "While"):
            return None
        return rules[node.op_type](net, *operators.given_inputs(node), **operators.attribute_values(node))

    translate(model, target, rule)


def _number(x: Value | None, default: float) -> float:
    return default if x is None else float(listed(x)[0])


@rules("Clip")
def clip(net: Writer, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    return net.Clip(x, min=_number(low, -np.inf), max=_number(high, np.inf))


@rules("Max", "Min")
def extreme(net: Writer, *inputs: Value) -> Value:
    if not has_scalar(PendingNode(net.op_type, inputs, {}, 1)):
        return net.call(net.op_type, *inputs)
    return clip(net, inputs[0], *((inputs[1], None) if net.op_type == "Max" else (None, inputs[1])))


@rules("Pow")
def power(net: Writer, x: Value, exponent: Value) -> Value:
    if not has_scalar(PendingNode("Pow", [x, exponent], {}, 1)):
        return net.Pow(x, net.cast(exponent, T.FLOAT))
    return net.Sqr(x) if listed(exponent) == [2] else net.Pow(x, exponent=_number(exponent, 1))


@rules("Shape")
def shape(net: Writer, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    if (start, end) == (0, None):
        return net.Shape(x, dtype=T.INT64)
    return net.Gather(net.Shape(x, dtype=T.INT64), np.arange(net.rank(x))[start:end])


@rules("Reshape")
def reshape(net: Writer, x: Value, shape: Value, **_: Any) -> Value:
    if (fixed := constant_value(shape)) is not None and fixed.size:
        return net.call("Reshape", x, outputs=2, sizes=listed(shape))[0]
    if fixed is not None:
        return net.Squeeze(net.Reshape(x, outputs=2, sizes=[1])[0], dims=[0])
    return net.Reshape(x, shape, outputs=2)[0]


@rules("Cast")
def cast(net: Writer, x: Value, *, to: int, **_: Any) -> Value:
    x = net.HalfToFloat(x, dtype=T.FLOAT) if x.dtype == T.FLOAT16 else x
    return net.FloatToHalf(net.cast(x, T.FLOAT), dtype=T.FLOAT16) if to == T.FLOAT16 else net.cast(x, T(to))


@rules("Expand")
def expand(net: Writer, x: Value, shape: Value) -> Value:
    """Its own Expand takes the larger of two sizes, even of 1 and 0. On CUDA, no other way takes a shape."""
    if net.target is CUDA or ((fixed := constant_value(shape)) is not None and fixed.all()):
        return net.Expand(x, shape)
    return net.Mul(x, net.cast(net.ConstantFill(shape, input_as_shape=1, value=1.0, dtype=T.FLOAT), x.dtype or T.FLOAT))


@rules("Squeeze", "Unsqueeze")
def squeeze(net: Writer, x: Value, axes: Value | None = None) -> Value:
    if axes is None and (x.shape is None or not x.shape.is_static()):
        raise NoEquivalent("the axes that it drops are not known")
    ranked = x if net.op_type == "Squeeze" else net.result
    dims = (
        [net.axis(ranked, axis) for axis in listed(axes)]
        if axes
        else [i for i, n in enumerate(x.shape or ()) if n == 1]
    )
    return net.call("Squeeze" if net.op_type == "Squeeze" else "ExpandDims", x, dims=sorted(dims)) if dims else x


@rules("Slice")
def slice_(net: Writer, x: Value, start: Value, end: Value, axis: Value) -> Value:
    starts, ends = (
        [listed(bound)[0] if [each] == listed(axis) else default for each in range(net.rank(x))]
        for bound, default in ((start, 0), (end, -1))
    )
    return net.Slice(x, starts=starts, ends=ends)


@rules("Pad")
def pad(
    net: Writer, x: Value, pads: Value, value: Value | None = None, axes: Value | None = None, *, mode: str = "constant"
) -> Value:
    widths = np.zeros((2, 4), np.int64)
    widths[:, listed(axes) if axes else slice(None)] = np.reshape(listed(pads), (2, -1))
    return net.PadImage(x, pads=widths[:, 2:].ravel().tolist(), mode=mode, value=_number(value, 0.0))


@rules("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
def reduce(net: Writer, x: Value, axes: Value, *, keepdims: int = 1, **_: Any) -> Value:
    return net.call(net.op_type, x, axes=sorted(net.axis(x, axis) for axis in listed(axes)), keepdims=keepdims)


@rules("ArgMax", "ArgMin")
def place_of_extreme(net: Writer, x: Value, *, axis: int = 0, keepdims: int = 1, **_: Any) -> Value:
    return net.call(net.op_type, x, axis=net.axis(x, axis), keepdims=keepdims)


@rules("TopK")
def top_k(net: Writer, x: Value, k: Value, *, axis: int = -1, **_: Any) -> Any:
    if constant_value(k) is None:
        return net.TopK(x, k, axis=net.axis(x, axis), outputs=2)
    return net.TopK(x, k=listed(k)[0], axis=net.axis(x, axis), outputs=2)


@rules("NonZero")
def non_zero(net: Writer, x: Value) -> Value:
    mask = net.cast(x, T.BOOL)
    return net.ExpandDims(net.BooleanMask(net.cast(x, T.FLOAT), mask, outputs=2)[1], dims=[0])


@rules("ScatterND")
def scatter(net: Writer, x: Value, places: Value, updates: Value, *, reduction: str = "none") -> Value:
    """Both write into their first input, which is therefore a copy."""
    places, one = net.Squeeze(places, dims=[1]), np.ones(1, np.float32)
    if reduction == "none":
        return net.Copy(net.ScatterAssign(net.Copy(x), places, updates))
    return net.Copy(net.ScatterWeightedSum(net.Copy(x), one, places, updates, one))


@rules("MatMul")
def matmul(net: Writer, a: Value, b: Value) -> Value:
    if (weights := constant_value(b)) is not None and weights.ndim == 2:
        return net.FC(a, weights.T, np.zeros(weights.shape[1], np.float32), axis=net.rank(a) - 1)
    return net.BatchMatMul(a, b, broadcast=1)


@rules("Add")
def add(net: Writer, a: Value, b: Value) -> Value:
    """A linear layer takes in its bias."""
    layer, bias = a.producer(), constant_value(b)
    if layer and layer.op_type == "FC" and bias is not None and len(a.uses()) == 1 and not a.is_graph_output():
        old = constant_value(layer.inputs[2])
        if old is not None and old.shape == bias.shape:
            return net.FC(*layer.inputs[:2], old + bias, **operators.attribute_values(layer))
    return net.Add(a, b)


@rules("Conv", "ConvTranspose", "MaxPool", "AveragePool")
def window(
    net: Writer, *inputs: Value, group: int = 1, output_padding: Sequence[int] | None = None, **attrs: Any
) -> Value:
    window = Window.of(attrs)
    arguments = {"kernels": window.kernel, "strides": window.strides, "pads": np.append(window.before, window.after)}
    arguments |= {"dilations": window.dilations} if window.dilations.max() > 1 else {}
    listed_arguments = {name: array.tolist() for name, array in arguments.items()}
    return net.call(net.op_type, *inputs, group=group if group > 1 else None, adjs=output_padding, **listed_arguments)


@rules("Resize")
def resize(net: Writer, x: Value, _: Value | None, scales: Value, *__: Value | None, **___: Any) -> Value:
    return net.ResizeNearest(x, height_scale=listed(scales)[2], width_scale=listed(scales)[3])
