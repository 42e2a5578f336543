"""Translates a graph that has been through the layout pass into TensorFlow's operators.

Only operators of TensorFlow 1.15 are used, and attributes that have their default are left out of the file, so that old
runtimes can load it. The inputs and attributes that a rule gets are those that the layout rules wrote, which are not
always ONNX's. Further rules are in the files named `*_operators.py`. TFLite starts from the same table.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph import operators
from torchferry.graph.builder import Value, constant_value
from torchferry.lower import OpsetTarget
from torchferry.targets.int32 import fits_int32
from torchferry.targets.tensorflow import image_operators, index_operators, random_operators
from torchferry.targets.tensorflow.layout import dims
from torchferry.targets.translation import STRUCTURAL_OPS, EngineBuilder, Rules, T, constant_list, int32, translate

rules = Rules(image_operators.rules | index_operators.rules | random_operators.rules)
rules.keep(
    """Abs Acos Acosh Add Asin Asinh Atan Atanh BitwiseAnd BitwiseOr BitwiseXor Ceil Cos Cosh DepthToSpace Equal Erf Exp
    Floor Greater Less Log LogSoftmax Mul Neg Range Relu Round Sigmoid Sign Sin Sinh Softmax Softplus SpaceToDepth Sqrt
    Sub Tan Tanh"""
)
rules.rename(And="LogicalAnd", Or="LogicalOr", Not="LogicalNot", BitwiseNot="Invert", IsNaN="IsNan", Where="SelectV2")
rules.rename(LessOrEqual="LessEqual", GreaterOrEqual="GreaterEqual")

#: These give int64 whatever they compare, and in TFLite they cannot compare int64.
_INDEX_SEARCHES = ("ArgMax", "ArgMin")

#: A key in the `meta` of a value that is int64 in the lowered graph and int32 in the translated one.
_HELD_AS_INT32 = "held_as_int32"

_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")


def translate_model(model: ir.Model, target: OpsetTarget, table: Rules) -> None:
    """Translates the model in place by the rules in `table`.

    Arithmetic on sizes and indices is done in int32. Any other node gets those values cast back to int64.
    """
    int32_nodes = {node for node in model.graph.all_nodes() if _can_compute_in_int32(node)}

    def translate_node(tf: EngineBuilder, node: ir.Node) -> Any:
        inputs = operators.given_inputs(node)
        if node not in int32_nodes:
            inputs = [_back_to_int64(tf, x) for x in inputs]
        elif node.op_type != "Shape":  # whose input is data, not a size
            inputs = [_to_int32(tf, x) for x in inputs]
        if node.op_type in STRUCTURAL_OPS:
            for index, x in enumerate(inputs):
                node.replace_input_with(index, x)
            return None
        result = table[node.op_type](tf, *inputs, **operators.attribute_values(node))
        if node in int32_nodes and tf.result.dtype == T.INT64 and node.op_type not in _INDEX_SEARCHES:
            tf.result.type = ir.TensorType(T.INT32)  # `translate` gives the old output's type to the new one
            result.meta[_HELD_AS_INT32] = True
        return result

    translate(model, target, translate_node)


def _can_compute_in_int32(node: ir.Node) -> bool:
    if node.op_type in _COMPARISONS or node.op_type in _INDEX_SEARCHES:
        return all(x is not None and fits_int32(x) for x in node.inputs)
    if node.op_type == "NonZero":  # its result fits, but TensorFlow gives it as int64
        return False
    return node.outputs[0].dtype == T.INT64 and fits_int32(node.outputs[0])


def _to_int32(tf: EngineBuilder, x: Value | None) -> Value | None:
    if x is not None and x.dtype == T.INT64:
        return tf.cast(x, T.INT32)
    return x


def _back_to_int64(tf: EngineBuilder, x: Value | None) -> Value | None:
    if x is not None and x.meta.get(_HELD_AS_INT32):
        return tf.cast(x, T.INT64)
    return x


def _is_constant(x: Value | None, number: float) -> bool:
    """Whether `x` is this number, as a scalar or as a vector of one element."""
    array = constant_value(x)
    return array is not None and array.shape in ((), (1,)) and bool(array == number)


# Arithmetic


@rules("Elu")
def elu(tf: EngineBuilder, x: Value, **_: Any) -> Value:
    return tf.Elu(x)


@rules("LeakyRelu")
def leaky_relu(tf: EngineBuilder, x: Value, *, alpha: float = 0.01) -> Value:
    return tf.LeakyRelu(x, alpha=alpha)


@rules("Mod")
def mod(tf: EngineBuilder, a: Value, b: Value, **_: Any) -> Value:
    return tf.FloorMod(a, b)


@rules("Max")
def maximum(tf: EngineBuilder, *inputs: Value) -> Value:
    return functools.reduce(tf.Maximum, inputs)


@rules("Min")
def minimum(tf: EngineBuilder, *inputs: Value) -> Value:
    return functools.reduce(tf.Minimum, inputs)


@rules("Cast")
def cast(tf: EngineBuilder, x: Value, *, to: int, **_: Any) -> Value:
    return tf.cast(x, T(to))


def _has_epsilon(x: Value | None) -> bool:
    """Whether a positive constant keeps `x` from zero, as in a normalization. LiteRT's Rsqrt is wrong at zero."""
    producer = x.producer() if x is not None else None
    if producer is None or producer.op_type not in ("Add", "Maximum"):
        return False
    constants = map(constant_value, producer.inputs)
    return any(array is not None and (array > 0).all() for array in constants)


@rules("Div")
def divide(tf: EngineBuilder, a: Value, b: Value) -> Value:
    producer = b.producer()
    if producer is not None and producer.op_type == "Sqrt" and _has_epsilon(producer.inputs[0]):
        inverse_root = tf.Rsqrt(producer.inputs[0])
        if _is_constant(a, 1) and len(dims(a)) <= len(dims(b)):
            return inverse_root
        return tf.Mul(a, inverse_root)
    divisor = constant_value(b)
    if a.dtype == T.DOUBLE and divisor is not None and divisor.all():
        # TensorFlow turns any other division by a constant into a product, which rounds a size differently.
        return tf.DivNoNan(a, b)
    if a.dtype is not None and a.dtype.is_integer():
        return tf.Div(a, b)
    return tf.RealDiv(a, b)


@rules("Pow")
def power(tf: EngineBuilder, x: Value, exponent: Value) -> Value:
    keeps_rank = len(dims(exponent)) <= len(dims(x))
    if keeps_rank and _is_constant(exponent, 2):
        return tf.Square(x)
    if keeps_rank and _is_constant(exponent, 3):
        return tf.Mul(tf.Square(x), x)
    return tf.Pow(x, tf.cast(exponent, x.dtype or T.FLOAT))


@rules("Clip")
def clip(tf: EngineBuilder, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if _is_constant(low, 0) and _is_constant(high, 6):
        return tf.Relu6(x)
    if _is_constant(low, 0):
        x = tf.Relu(x)
    elif low is not None:
        x = tf.Maximum(x, low)
    if high is not None:
        x = tf.Minimum(x, high)
    return x


@rules("MatMul")
def matmul(tf: EngineBuilder, a: Value, b: Value, *, adj_x: int = 0, adj_y: int = 0) -> Value:
    if len(dims(a)) == len(dims(b)) == 2:
        return tf.MatMul(a, b, transpose_a=adj_x, transpose_b=adj_y)
    return tf.BatchMatMulV2(a, b, adj_x=adj_x, adj_y=adj_y)


# Reductions


@rules("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")
def reduce(tf: EngineBuilder, x: Value, axes: Value, *, keepdims: int = 1) -> Value:
    return tf.call(tf.op_type.removeprefix("Reduce"), x, int32(constant_list(axes)), keep_dims=keepdims)


@rules("ArgMax", "ArgMin")
def arg_extreme(tf: EngineBuilder, x: Value, *, axis: int, keepdims: int) -> Value:
    """The layout pass has made `keepdims` 0."""
    return tf.call(tf.op_type, x, int32(axis), dtype=T.INT64)


@rules("CumSum")
def cumsum(tf: EngineBuilder, x: Value, axis: Value, **flags: int) -> Value:
    return tf.Cumsum(x, tf.cast(axis, T.INT32), **flags)


# Shapes and data movement


@rules("Shape")
def shape_(tf: EngineBuilder, x: Value) -> Value:
    return tf.Shape(x, dtype=T.INT32)


@rules("Reshape")
def reshape(tf: EngineBuilder, x: Value, shape: Value, **_: Any) -> Value:
    return tf.Reshape(x, tf.cast(shape, T.INT32))


@rules("Expand")
def expand(tf: EngineBuilder, x: Value, shape: Value) -> Value:
    return tf.BroadcastTo(x, tf.cast(shape, T.INT32))


@rules("Tile")
def tile(tf: EngineBuilder, x: Value, repeats: Value) -> Value:
    return tf.Tile(x, tf.cast(repeats, T.INT32))


@rules("Transpose")
def transpose(tf: EngineBuilder, x: Value, *, perm: Sequence[int]) -> Value:
    return tf.Transpose(x, int32(perm))


@rules("Squeeze")
def squeeze(tf: EngineBuilder, x: Value, axes: Value) -> Value:
    return tf.Squeeze(x, squeeze_dims=constant_list(axes))


@rules("Unsqueeze")
def unsqueeze(tf: EngineBuilder, x: Value, axes: Value) -> Value:
    for axis in constant_list(axes):
        x = tf.ExpandDims(x, int32(axis), shape=[*dims(x)[:axis], 1, *dims(x)[axis:]])
    return x


@rules("Concat")
def concat(tf: EngineBuilder, *parts: Value, axis: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    return tf.ConcatV2(*parts, int32(axis))


@rules("Split")
def split(tf: EngineBuilder, x: Value, *, axis: int) -> Any:
    count = len(tf.anchor.outputs)
    return tf.Split(int32(axis), x, num_split=count, outputs=count)


@rules("ConstantOfShape")
def constant_of_shape(tf: EngineBuilder, shape: Value, *, value: np.ndarray | None = None) -> Value:
    scalar = np.zeros((), np.float32) if value is None else value.reshape(())
    return tf.Fill(tf.cast(shape, T.INT32), scalar)


@rules("Pad")
def pad(tf: EngineBuilder, x: Value, amounts: Value, value: Value | None = None, *, mode: str = "constant") -> Value:
    amounts = tf.cast(amounts, T.INT32)
    if mode == "reflect":
        return tf.MirrorPad(x, amounts, mode="REFLECT")
    if value is None or _is_constant(value, 0):
        return tf.Pad(x, amounts)
    return tf.PadV2(x, amounts, value)
