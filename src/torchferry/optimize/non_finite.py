"""Carries NaN and infinities through maxima, as PyTorch does.

In PyTorch a NaN beats every number. A runtime's maximum keeps it or drops it, depending on where it lies:

    max_pool([1, NaN, 3, 2], 2)    [NaN, 3] in PyTorch, and [1, 3] in ONNX Runtime

The exact form takes the maximum a second time, of flags that mark the NaNs. It is written only if NaN is *expected*:
the graph tests for it or writes it, or the example or a sample holds one.

ONNX Runtime's elementwise maxima treat NaN as PyTorch does, so those are rewritten only for other engines. So are Exp
and AveragePool, whose kernels in TFLite clamp their results. Its TopK does so only in recent releases.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.core.arrays import Feed
from torchferry.core.diagnostics import Diagnostics
from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value, constant_value
from torchferry.graph.operators import attribute_values
from torchferry.graph.origins import source_line
from torchferry.optimize import dataflow
from torchferry.optimize.patterns import made_by, nodes_of, number, rebuilt

#: Gives the exact results of a node, or None to leave the node as it is.
Rule = Callable[[Builder, Any], Sequence[Value] | None]


def carry_non_finite(model: ir.Model, feeds: Sequence[Feed], is_for_engine: bool, diagnostics: Diagnostics) -> None:
    is_expected = _holds(np.isnan, feeds) or any(map(_shows_nan, model.graph.all_nodes()))
    _restore_minus_infinity(model, is_expected or _holds(np.isneginf, feeds))
    if not is_for_engine:
        _open_clips(model)
    if not is_expected:
        return
    _warn_of_window_products(model, diagnostics)
    rules = _RULES | _ENGINE_RULES if is_for_engine else _RULES
    for node in nodes_of(model, *rules):
        if not dataflow.is_float(node.inputs[0]):
            continue
        results = rules[node.op_type](Builder(node), node)
        if results is not None:
            editing.replace(node, results)


def _holds(is_wanted: Callable[[np.ndarray], np.ndarray], feeds: Sequence[Feed]) -> bool:
    arrays = [array for feed in feeds for array in feed.values()]
    return any(array.dtype.kind == "f" and is_wanted(array).any() for array in arrays)


def _shows_nan(node: ir.Node) -> bool:
    """Whether the node tests for NaN, as `isnan` and `x != x` do, or fills a tensor with it."""
    if node.op_type == "Equal":
        return node.inputs[0] is node.inputs[1] and dataflow.is_float(node.inputs[0])
    if node.op_type in dataflow.MOVES:
        return any(math.isnan(number(x) or 0) for x in node.inputs if _is_float_scalar(x))
    return node.op_type == "IsNaN"


def _is_float_scalar(x: Value | None) -> bool:
    return x is not None and x.const_value is not None and x.const_value.size == 1 and dataflow.is_float(x)


def _warn_of_window_products(model: ir.Model, diagnostics: Diagnostics) -> None:
    """Capture writes uneven windows as a matrix, with zeros outside each window. But zero times NaN is NaN."""
    control_flow = dataflow.ControlFlow(model)
    for node in nodes_of(model, "MatMul"):
        if _may_be_window_weights(node.inputs[1], control_flow):
            diagnostics.warn(
                "Adaptive average pooling and antialiased resizing are written as a MatMul, in which a NaN or an "
                f"infinity reaches the whole row, and not only its windows. Replace those before {source_line(node)}."
            )


def _may_be_window_weights(matrix: Value, control_flow: dataflow.ControlFlow) -> bool:
    """Whether it has zeros and columns that sum to 1, or else is normalized by a Div and follows from sizes alone."""
    if matrix.shape is None or len(matrix.shape) != 2 or not dataflow.is_float(matrix):
        return False
    array = constant_value(matrix)
    if array is not None:
        return bool(np.allclose(array.sum(0), 1) and not array.all())
    transpose = made_by(matrix, "Transpose")
    if not made_by(transpose.inputs[0] if transpose else matrix, "Div"):
        return False
    sources = dataflow.upstream([matrix], lambda node: node.inputs, control_flow)
    return all(source.producer() or _is_float_scalar(source) for source in sources)


def _open_clips(model: ir.Model) -> None:
    """In ONNX, a bound that is left out is the largest finite number, and so would clip an infinity."""
    for node in nodes_of(model, "Clip"):
        x, low, high = [*node.inputs, None, None][:3]
        if dataflow.is_float(x) and (low is None or high is None):
            editing.replace(node, [Builder(node).Clip(x, low or -math.inf, high or math.inf)])


def _restore_minus_infinity(model: ir.Model, is_expected: bool) -> None:
    """A pooling starts from the lowest finite number, which is what it gives for a window that is all masked out."""
    pools = nodes_of(model, "MaxPool", "GlobalMaxPool")
    if not pools:
        return
    control_flow = dataflow.ControlFlow(model)
    for node in pools:
        x = node.inputs[0]
        sources = dataflow.upstream([x], _inputs_unless_layer, control_flow)
        if not dataflow.is_float(x) or not (is_expected or any(map(_makes_minus_infinity, sources))):
            continue
        op = Builder(node)
        pooled, *indices = _results(op, node, x)
        restored = op.Where(op.LessOrEqual(pooled, float(x.dtype.min)), -math.inf, pooled)
        editing.replace(node, [restored, *indices])


def _inputs_unless_layer(node: ir.Node) -> Sequence[Value | None]:
    # A Pad of minus infinity is how a pooling is given uneven padding, and leaves a number in each window.
    if node.op_type == "Pad":
        return node.inputs[:1]
    return [] if node.op_type in dataflow.LAYERS else node.inputs


def _makes_minus_infinity(value: Value) -> bool:
    array = constant_value(value)
    if array is None:
        return bool(made_by(value, "Log"))
    return bool((array == -math.inf).any())


def _results(op: Builder, node: ir.Node, *inputs: Value) -> Sequence[Value]:
    results = rebuilt(op, node, *inputs)
    return [results] if isinstance(results, Value) else results


def _nan_flags(op: Builder, x: Value) -> Value:
    return op.cast(op.IsNaN(x), x.dtype)


def _nan_where_flagged(op: Builder, flags: Value, values: Value) -> Value:
    return op.Where(op.Greater(flags, 0.0), math.nan, values)


def _reduction(op: Builder, node: Any) -> list[Value]:
    x, *axes = node.inputs
    op_type = "ReduceMax" if node.op_type == "ReduceMin" else node.op_type
    flags = op.call(op_type, _nan_flags(op, x), *axes, **attribute_values(node))
    return [_nan_where_flagged(op, flags, rebuilt(op, node, x))]


def _max_pool(op: Builder, node: Any) -> list[Value]:
    """The index is that of the last NaN in the window, so for indices the flags grow with the position."""
    x = node.inputs[0]
    flags = _nan_flags(op, x)
    values, *indices = _results(op, node, x)
    if not indices:
        return [_nan_where_flagged(op, rebuilt(op, node, flags), values)]
    counts = op.CumSum(op.Reshape(flags, [0, 0, -1]), np.array(2))
    last_flags, last_indices = rebuilt(op, node, op.Mul(flags, op.Reshape(counts, op.Shape(x))))
    return [_nan_where_flagged(op, last_flags, values), op.Where(op.Greater(last_flags, 0.0), last_indices, *indices)]


def _index_of_extreme(op: Builder, node: Any) -> list[Value]:
    """The index is that of the first NaN."""
    x = node.inputs[0]
    flags = _nan_flags(op, x)
    axis = node.attributes.get_int("axis", 0)
    keepdims = node.attributes.get_int("keepdims", 1)
    has_nan = op.Greater(op.ReduceMax(flags, [axis], keepdims=keepdims), 0.0)
    return [op.Where(has_nan, op.ArgMax(flags, axis=axis, keepdims=keepdims), rebuilt(op, node, x))]


def _scatter(op: Builder, node: Any) -> list[Value] | None:
    if node.attributes.get_string("reduction") not in ("max", "min"):
        return None
    x, indices, updates = node.inputs
    attrs: dict[str, Any] = attribute_values(node) | {"reduction": "max"}
    flags = op.call(node.op_type, _nan_flags(op, x), indices, _nan_flags(op, updates), **attrs)
    return [_nan_where_flagged(op, flags, rebuilt(op, node, x))]


def _sign(op: Builder, node: Any) -> list[Value]:
    """This goes the other way: in PyTorch, the sign of NaN is 0."""
    x = node.inputs[0]
    return [op.Where(op.IsNaN(x), 0.0, op.Sign(x))]


def _grid_sample(op: Builder, node: Any) -> list[Value]:
    """PyTorch takes a NaN coordinate as before the first pixel. Unless it is clamped there, its weights are NaN."""
    x, grid = node.inputs
    mode = node.attributes.get_string("mode")
    pads_zeros = node.attributes.get_string("padding_mode") == "zeros"
    samples = rebuilt(op, node, x, op.Where(op.IsNaN(grid), -math.inf, grid))
    if mode == "nearest" or (mode == "bilinear" and not pads_zeros):
        return [samples]
    is_finite = op.cast(op.Less(op.Abs(grid), math.inf), grid.dtype)
    flags = op.Sub(1.0, op.ReduceMin(is_finite, [3], keepdims=0))
    return [_nan_where_flagged(op, op.Unsqueeze(flags, [1]), samples)]


def _elementwise(op: Builder, node: Any) -> list[Value]:
    result = rebuilt(op, node)
    for x in node.inputs:
        if x is not None and x.const_value is None:
            result = op.Where(op.IsNaN(x), math.nan, result)
    return [result]


def _top_k(op: Builder, node: Any) -> list[Value]:
    """In a row that holds NaN, that is sorted as infinity, and infinity as the largest finite number."""
    x = node.inputs[0]
    axis = node.attributes.get_int("axis", -1)
    has_nan = op.Greater(op.ReduceSum(_nan_flags(op, x), [axis]), 0.0)
    numbers = op.Where(has_nan, op.Min(x, float(x.dtype.max)), x)
    _, indices = rebuilt(op, node, op.Where(op.IsNaN(x), math.inf, numbers))
    return [op.GatherElements(x, indices, axis=axis), indices]


_RULES: dict[str, Rule] = {
    **dict.fromkeys(("ReduceMax", "ReduceMin", "GlobalMaxPool"), _reduction),
    **dict.fromkeys(("ArgMax", "ArgMin"), _index_of_extreme),
    **dict.fromkeys(("ScatterElements", "ScatterND"), _scatter),
    "GridSample": _grid_sample,
    "MaxPool": _max_pool,
    "Sign": _sign,
    "TopK": _top_k,
}
_ENGINE_RULES: dict[str, Rule] = {
    **dict.fromkeys(("Clip", "Exp", "HardSigmoid", "Max", "Min", "Relu"), _elementwise),
    "AveragePool": _reduction,
}
