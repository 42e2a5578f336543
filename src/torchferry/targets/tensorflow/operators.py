"""TensorFlow's operators for a graph that has been laid out. They are those of 1.15, with its defaults left unsaid."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.graph import operators
from torchferry.graph.builder import Value, constant, constant_value
from torchferry.lower import OpsetTarget
from torchferry.targets.int32 import fits_int32
from torchferry.targets.tensorflow.layout import dims
from torchferry.targets.tensorflow.layout_rules import FAR
from torchferry.targets.translation import Rules, T, Writer, int32, listed, translate

rules = Rules()
_SAME_NAME = """Abs Acos Acosh Add Asin Asinh Atan Atanh BitwiseAnd BitwiseOr BitwiseXor Ceil Cos Cosh DepthToSpace
Equal Erf Exp Floor Greater Less Log LogSoftmax Mul Neg Relu Round Sigmoid Sign Sin Sinh Softmax Softplus SpaceToDepth
Sqrt Sub Tan Tanh"""
rules.rename(**{name: name for name in _SAME_NAME.split()})
rules.rename(And="LogicalAnd", Or="LogicalOr", Not="LogicalNot", BitwiseNot="Invert", IsNaN="IsNan", Where="SelectV2")
rules.rename(LessOrEqual="LessEqual", GreaterOrEqual="GreaterEqual")
rules("Elu")(lambda tf, x, **_: tf.Elu(x))
rules("Mod")(lambda tf, a, b, **_: tf.FloorMod(a, b))
rules("LeakyRelu")(lambda tf, x, alpha=0.01: tf.LeakyRelu(x, alpha=alpha))
rules("Max", "Min")(lambda tf, *inputs: functools.reduce(getattr(tf, f"{tf.op_type}imum"), inputs))
rules("Cast")(lambda tf, x, to, **_: tf.cast(x, T(to)))
rules("Shape")(lambda tf, x: tf.Shape(x, dtype=T.INT32))
rules("Reshape")(lambda tf, x, shape, **_: tf.Reshape(x, tf.cast(shape, T.INT32)))
rules("Expand")(lambda tf, x, shape: tf.BroadcastTo(x, tf.cast(shape, T.INT32)))
rules("Tile")(lambda tf, x, repeats: tf.Tile(x, tf.cast(repeats, T.INT32)))
rules("Transpose")(lambda tf, x, perm: tf.Transpose(x, int32(perm)))
rules("Squeeze")(lambda tf, x, axes: tf.Squeeze(x, squeeze_dims=listed(axes)))
rules("Concat")(lambda tf, *parts, axis: tf.ConcatV2(*parts, int32(axis)) if len(parts) > 1 else parts[0])
rules("CumSum")(lambda tf, x, axis, **flags: tf.Cumsum(x, tf.cast(axis, T.INT32), **flags))
rules("Range")(lambda tf, *bounds: tf.Range(*bounds))
rules("ArgMax", "ArgMin")(lambda tf, x, axis, keepdims: tf.call(tf.op_type, x, int32(axis), dtype=T.INT64))

_NARROW = "narrow"
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")


def to_engine(model: ir.Model, target: OpsetTarget, table: Rules) -> None:
    """Arithmetic on sizes and indices is done in int32. Any other node gets those values as int64 again."""

    def is_narrow(node: ir.Node) -> bool:
        if node.op_type in _COMPARISONS:
            return all(x and fits_int32(x) for x in node.inputs)
        is_source = node.op_type in ("ArgMax", "ArgMin", "NonZero")
        return node.outputs[0].dtype == T.INT64 and not is_source and fits_int32(node.outputs[0])

    narrow = set(filter(is_narrow, model.graph.all_nodes()))

    def rule(tf: Writer, node: ir.Node) -> Any:
        inputs = operators.given_inputs(node)
        if node not in narrow:
            inputs = [tf.cast(x, T.INT64) if x and x.meta.get(_NARROW) else x for x in inputs]
        elif node.op_type != "Shape":
            inputs = [tf.cast(x, T.INT32) if x and x.dtype == T.INT64 else x for x in inputs]
        if node.op_type in ("Identity", "If", "While"):
            for index, x in enumerate(inputs):
                node.replace_input_with(index, x)
            return None
        results = table[node.op_type](tf, *inputs, **operators.attribute_values(node))
        if node in narrow and tf.result.dtype == T.INT64:
            tf.result.type, results.meta[_NARROW] = ir.TensorType(T.INT32), True
        return results

    translate(model, target, rule)


def _is(x: Value | None, number: float) -> bool:
    return (fixed := constant_value(x)) is not None and fixed.shape in ((), (1,)) and bool(fixed == number)


@rules("Div")
def divide(tf: Writer, a: Value, b: Value) -> Value:
    root = b.producer()
    if root is not None and root.op_type == "Sqrt":
        inverse = tf.Rsqrt(root.inputs[0])
        return inverse if _is(a, 1) and len(dims(a)) <= len(dims(b)) else tf.Mul(a, inverse)
    if a.dtype == T.DOUBLE and (fixed := constant_value(b)) is not None and fixed.all():
        return tf.DivNoNan(a, b)  # TensorFlow turns any other into a product, which rounds a size differently
    return tf.Div(a, b) if a.dtype and a.dtype.is_integer() else tf.RealDiv(a, b)


@rules("Pow")
def power(tf: Writer, x: Value, exponent: Value) -> Value:
    if len(dims(exponent)) <= len(dims(x)) and (_is(exponent, 2) or _is(exponent, 3)):
        return tf.Square(x) if _is(exponent, 2) else tf.Mul(tf.Square(x), x)
    return tf.Pow(x, tf.cast(exponent, x.dtype or T.FLOAT))


@rules("Clip")
def clip(tf: Writer, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if _is(low, 0) and _is(high, 6):
        return tf.Relu6(x)
    x = x if low is None else tf.Relu(x) if _is(low, 0) else tf.Maximum(x, low)
    return x if high is None else tf.Minimum(x, high)


@rules("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")
def reduce(tf: Writer, x: Value, axes: Value, *, keepdims: int = 1) -> Value:
    return tf.call(tf.op_type.removeprefix("Reduce"), x, int32(listed(axes)), keep_dims=keepdims)


@rules("Unsqueeze")
def unsqueeze(tf: Writer, x: Value, axes: Value) -> Value:
    for axis in listed(axes):
        x = tf.ExpandDims(x, int32(axis), shape=[*dims(x)[:axis], 1, *dims(x)[axis:]])
    return x


@rules("Split")
def split(tf: Writer, x: Value, *, axis: int) -> Any:
    count = len(tf.anchor.outputs)
    return tf.Split(int32(axis), x, num_split=count, outputs=count)


@rules("ConstantOfShape")
def fill(tf: Writer, shape: Value, *, value: np.ndarray | None = None) -> Value:
    return tf.Fill(tf.cast(shape, T.INT32), np.zeros((), np.float32) if value is None else value.reshape(()))


@rules("Slice")
def slice_(tf: Writer, x: Value, starts: Value, ends: Value, _: Value | None, steps: Value) -> Value:
    """Constant bounds are spelled as delegates take them: inside a fixed axis, and by a mask on any other."""
    bounds, masks = [tf.cast(each, T.INT32) for each in (starts, ends, steps)], {}
    if all(constant_value(each) is not None for each in bounds):
        rows = [
            slice(*row).indices(size) if isinstance(size, int) and row[2] > 0 else row
            for size, *row in zip(dims(x), *map(listed, bounds))
        ]
        masks["end_mask"] = sum(
            1 << axis for axis, (_, end, step) in enumerate(rows) if end == (FAR if step > 0 else -FAR)
        )
        bounds = [constant(int32(column)) for column in zip(*rows)]
    return tf.StridedSlice(x, *bounds, **masks)


@rules("Gather")
def gather(tf: Writer, x: Value, indices: Value, *, axis: int = 0) -> Value:
    if (fixed := constant_value(indices)) is not None and fixed.shape == (1,) and len(dims(x)) == 1:
        return tf.StridedSlice(x, int32(fixed), int32(fixed + 1), int32([1]))
    source = indices.producer()
    is_narrow = fixed is not None or (
        source and source.op_type == "Cast" and source.inputs[0] and source.inputs[0].dtype == T.INT32
    )
    return tf.GatherV2(x, tf.cast(indices, T.INT32) if is_narrow else indices, int32(axis))


@rules("Pad")
def pad(tf: Writer, x: Value, amounts: Value, value: Value | None = None, *, mode: str = "constant") -> Value:
    if mode == "reflect":
        return tf.MirrorPad(x, tf.cast(amounts, T.INT32), mode="REFLECT")
    return (
        tf.Pad(x, tf.cast(amounts, T.INT32))
        if value is None or _is(value, 0)
        else tf.PadV2(x, tf.cast(amounts, T.INT32), value)
    )


@rules("TopK")
def top_k(tf: Writer, x: Value, k: Value) -> list[Value]:
    count = (
        int32(listed(k)[0]) if constant_value(k) is not None else tf.Reshape(tf.cast(k, T.INT32), int32([]), shape=[])
    )
    values, places = tf.TopKV2(x, count, outputs=2, shape=tf.result.shape)
    places.dtype = T.INT32
    return [values, tf.cast(places, T.INT64)]


@rules("NonZero")
def non_zero(tf: Writer, x: Value) -> Value:
    return tf.Transpose(tf.Where(x, dtype=T.INT64, shape=[None, len(dims(x))]), int32([1, 0]))


@rules("Resize")
def resize(tf: Writer, x: Value, size: Value, *, mode: str, **flags: int) -> Value:
    return tf.call(
        "ResizeBilinear" if mode == "linear" else "ResizeNearestNeighbor", x, tf.cast(size, T.INT32), **flags
    )


@rules("MatMul")
def matmul(tf: Writer, a: Value, b: Value, *, adj_x: int = 0, adj_y: int = 0) -> Value:
    if len(dims(a)) == len(dims(b)) == 2:
        return tf.MatMul(a, b, transpose_a=adj_x, transpose_b=adj_y)
    return tf.BatchMatMulV2(a, b, adj_x=adj_x, adj_y=adj_y)


@rules("MaxPool", "AveragePool")
def pool(tf: Writer, x: Value, *, kernel: Sequence[int], strides: Sequence[int], padding: str, **_: Any) -> Value:
    name = tf.op_type.replace("Average", "Avg")
    return tf.call(name, x, ksize=[1, *kernel, 1], strides=[1, *strides, 1], padding=padding)


@rules("Conv")
def conv(
    tf: Writer, x: Value, w: Value, bias: Value | None = None, *, depthwise: int, kernel: Sequence[int], **window: Any
) -> Value:
    steps = {"strides": [1, *window["strides"], 1], "padding": window["padding"]}
    if not depthwise:
        y = tf.call(f"Conv{len(kernel)}D", x, w, dilations=[1, *window["dilations"], 1], **steps)
        # TensorFlow fuses a BiasAdd into a kernel that has no groups.
        return (tf.BiasAdd if dims(x)[-1] == dims(w)[-2] else tf.Add)(y, bias) if bias else y
    shape = int32([*kernel, depthwise, -1])
    w = tf.Reshape(w, shape) if (fixed := constant_value(w)) is None else constant(fixed.reshape(shape))
    if max(window["dilations"]) == 1:
        y = tf.DepthwiseConv2dNative(x, w, **steps)
    else:  # which the CPU's kernel ignores or rejects, so each phase becomes an image of its own
        block = int32(window["dilations"])
        total = (int32(kernel) - 1) * block * (window["padding"] == "SAME")
        sizes = tf.StridedSlice(tf.Shape(x, dtype=T.INT32), int32([1]), int32([3]), int32([1]))
        crops = tf.Pad(tf.ExpandDims(tf.FloorMod(tf.Neg(sizes), block), int32(1)), int32([[0, 0], [1, 0]]))
        phases = tf.SpaceToBatchND(x, block, tf.Add(crops, np.stack([total // 2, total - total // 2], 1)))
        y = tf.BatchToSpaceND(tf.DepthwiseConv2dNative(phases, w, **steps | {"padding": "VALID"}), block, crops)
    return tf.BiasAdd(y, bias) if bias else y


@rules("ConvTranspose")
def conv_transpose(
    tf: Writer, x: Value, w: Value, bias: Value | None, shape: Value, *, strides: Sequence[int], padding: str, **_: Any
) -> Value:
    y = tf.Conv2DBackpropInput(tf.cast(shape, T.INT32), w, x, strides=[1, *strides, 1], padding=padding, dtype=x.dtype)
    return tf.BiasAdd(y, bias) if bias else y


def _length(tf: Writer, x: Value) -> Value:
    """Of its first axis, as a scalar."""
    shape = tf.Shape(x, dtype=T.INT32, shape=[len(dims(x))])
    return tf.StridedSlice(shape, int32([0]), int32([1]), int32([1]), shrink_axis_mask=1, shape=[])


@rules("ScatterND")
def scatter(tf: Writer, x: Value, places: Value, updates: Value, *, reduction: str = "none") -> Value:
    """Of several updates for one row, the last wins, as in PyTorch. TensorFlow's own scatter leaves that open."""
    rows, places = _length(tf, x), tf.Reshape(tf.cast(places, T.INT32), int32([-1]), shape=[None])
    if reduction != "none":
        combine, reduce = {"add": ("Add", "Sum"), "mul": ("Mul", "Prod")}.get(reduction) or (
            f"{reduction.title()}imum",
            reduction.title(),
        )
        gathered = tf.call(f"UnsortedSegment{reduce}", updates, places, rows, shape=x.shape)
        if reduce in ("Max", "Min") and x.dtype and x.dtype.is_floating_point():  # an empty segment is finite
            is_empty = tf.Equal(gathered, float(x.dtype.min if reduce == "Max" else x.dtype.max), dtype=T.BOOL)
            gathered = tf.SelectV2(is_empty, x, gathered, dtype=x.dtype)
        return tf.call(combine, x, gathered)
    turns = tf.Range(int32(0), _length(tf, places), int32(1), shape=[None])
    winners = tf.UnsortedSegmentMax(turns, places, rows)
    own = tf.Range(int32(0), rows, int32(1), shape=[None])
    source = tf.SelectV2(tf.Less(winners, 0, dtype=T.BOOL), own, tf.Add(tf.Maximum(winners, 0), rows), dtype=T.INT32)
    return tf.GatherV2(tf.ConcatV2(x, updates, int32(0), shape=[None, dims(x)[1]]), source, int32(0))


@rules("NonMaxSuppression")
def suppression(tf: Writer, boxes: Value, scores: Value, *given: Value | None, **_: Any) -> Value:
    most, overlap, lowest = (
        constant(np.asarray(default)) if x is None else tf.Reshape(x, int32([]), shape=[])
        for x, default in zip([*given, None, None, None], (np.array(0), np.float32(0), np.float32(-np.inf)))
    )
    boxes, scores = tf.Reshape(boxes, int32([-1, 4]), shape=[None, 4]), tf.Reshape(scores, int32([-1]), shape=[None])
    count = tf.cast(tf.Minimum(tf.cast(_length(tf, scores), T.INT64), most), T.INT32)
    kept, found = tf.NonMaxSuppressionV4(boxes, scores, count, overlap, lowest, outputs=2, dtype=T.INT32, shape=[None])
    found.shape = ir.Shape([])
    kept = tf.StridedSlice(kept, int32([0]), tf.Reshape(found, int32([1]), shape=[1]), int32([1]))
    return tf.Pad(tf.ExpandDims(tf.cast(kept, T.INT64), int32(1), shape=[None, 1]), int32([[0, 0], [2, 0]]))
