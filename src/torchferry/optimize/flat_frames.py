"""Keeps means from drifting on flat frames.

Runtimes add float32 numbers one after another. On varied data the rounding errors cancel, but on a flat frame they all
go one way: the mean of 1080 x 1920 pixels of 0.7 comes out as 0.7018. A standardization then divides that error by a
deviation that should be zero:

    (frame - mean) / (std + 1e-6)    all zeros in PyTorch, and all ones in ONNX Runtime

There are three remedies:

    a sum or a mean over a frame         goes one axis at a time, so that no run of additions is long
    a mean that is taken off its data    is corrected by the mean of what is left
    an instance norm or a group norm     gets data from which the mean has been taken off already

They are for *raw* data, which no layer has mixed with weights yet. Among the features of a network, only a long mean
that is taken off its data is corrected, so that its normalization layers and poolings keep their speed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value, constant_value, shape_of
from torchferry.optimize import dataflow
from torchferry.optimize.patterns import made_by, nodes_of

#: A sum of at most this many equal numbers is off by less than 1e-4. The widest layer norms are no longer.
_SHORT = 8192


def steady_means(model: ir.Model) -> None:
    control_flow = dataflow.ControlFlow(model)
    centering_means = _centering_means(model, control_flow)
    for node in nodes_of(model, "ReduceMean", "ReduceSum", "GlobalAveragePool", "InstanceNormalization", "GroupNorm"):
        x = node.inputs[0]
        if x.dtype != ir.DataType.FLOAT or x.shape is None or x.const_value is not None:
            continue
        if node.op_type in ("InstanceNormalization", "GroupNorm"):
            if _is_raw(x, control_flow):
                node.replace_input_with(0, _centered_for_norm(Builder(node), node, x))
            continue
        axes = _reduced_axes(node)
        if not axes:
            continue
        if node in centering_means:
            if _is_long(x, axes) or _is_raw(x, control_flow):
                _replace_reduction(node, _corrected_mean(Builder(node), x, axes), axes)
        elif len(_runs(x, axes)) > 1 and _is_raw(x, control_flow):
            op_type = "ReduceSum" if node.op_type == "ReduceSum" else "ReduceMean"
            _replace_reduction(node, _reduce_in_runs(Builder(node), op_type, x, axes), axes)


def _centering_means(model: ir.Model, control_flow: dataflow.ControlFlow) -> set[ir.Node]:
    """Finds the means that are subtracted from the data that they were taken of, however either is reshaped."""
    means = set()
    for subtraction in nodes_of(model, "Sub"):
        for subtracted in dataflow.upstream(subtraction.inputs[1:], _moved_inputs, control_flow):
            mean = made_by(subtracted, "ReduceMean", "GlobalAveragePool")
            if not mean:
                continue
            data = set(dataflow.upstream(subtraction.inputs[:1], _moved_inputs, control_flow))
            if not data.isdisjoint(dataflow.upstream(mean.inputs[:1], _moved_inputs, control_flow)):
                means.add(mean)
    return means


def _moved_inputs(node: ir.Node) -> Sequence[Value | None]:
    return node.inputs if node.op_type in dataflow.MOVES else []


def _is_raw(x: Value, control_flow: dataflow.ControlFlow) -> bool:
    for value in dataflow.upstream([x], lambda node: node.inputs, control_flow):
        lookup = made_by(value, "Gather")
        is_embedding = lookup and lookup.inputs[0].const_value is not None
        if is_embedding or made_by(value, *dataflow.LAYERS):
            return False
    return True


def _reduced_axes(node: Any) -> list[int] | None:
    rank = len(node.inputs[0].shape)
    if node.op_type == "GlobalAveragePool":
        return list(range(2, rank))
    axes = constant_value(node.inputs[1]) if len(node.inputs) > 1 else None
    if axes is None or rank == 0:
        return None
    return sorted(axis % rank for axis in axes.reshape(-1).tolist())


def _is_long(x: Value, axes: Sequence[int]) -> bool:
    """Whether a reduction over these axes can have more than `_SHORT` terms."""
    shape = shape_of(x) or []
    fixed_sizes = [size for axis, size in enumerate(shape) if axis in axes and isinstance(size, int)]
    return len(fixed_sizes) < len(axes) or math.prod(fixed_sizes) > _SHORT


def _runs(x: Value, axes: Sequence[int]) -> list[list[int]]:
    """Groups the axes, the last ones first, so that each group is short or is a single axis."""
    runs: list[list[int]] = []
    for axis in reversed(axes):
        if runs and not _is_long(x, [axis, *runs[-1]]):
            runs[-1].insert(0, axis)
        else:
            runs.append([axis])
    return runs


def _reduce_in_runs(op: Builder, op_type: str, x: Value, axes: Sequence[int]) -> Value:
    """The result keeps the reduced axes."""
    for run in _runs(x, axes):
        x = op.call(op_type, x, run, keepdims=1)
    return x


def _corrected_mean(op: Builder, x: Value, axes: Sequence[int]) -> Value:
    """Each correction has an error in proportion to its own size. A flattened frame needs two to become exact."""
    mean = _reduce_in_runs(op, "ReduceMean", x, axes)
    may_be_flattened = len(axes) == 1 and _is_long(x, axes)
    for _ in range(2 if may_be_flattened else 1):
        correction = _reduce_in_runs(op, "ReduceMean", op.Sub(x, mean), axes)
        is_finite = op.Less(op.Abs(correction), math.inf)  # An infinite mean must not become NaN.
        mean = op.Where(is_finite, op.Add(mean, correction), mean)
    return mean


def _replace_reduction(node: ir.Node, result: Value, axes: Sequence[int]) -> None:
    if not node.attributes.get_int("keepdims", 1):
        result = Builder(node).Squeeze(result, axes)
    editing.replace(node, [result])


def _centered_for_norm(op: Builder, norm: Any, x: Any) -> Value:
    """Takes the mean of each channel or group off, which does not change what the norm gives."""
    spatial_axes = list(range(2, len(x.shape)))
    mean = _reduce_in_runs(op, "ReduceMean", x, spatial_axes)
    if norm.op_type == "GroupNorm":
        channels = x.shape[1]
        if not isinstance(channels, int):
            return x
        groups = norm.attributes.get_int("num_groups")
        group_means = op.ReduceMean(op.Reshape(mean, [-1, groups, channels // groups]), [2], keepdims=1)
        channel_means = op.Tile(group_means, [1, 1, channels // groups])
        mean = op.Reshape(channel_means, [-1, channels] + [1] * len(spatial_axes))
    centered = op.Sub(x, mean)
    centered.shape = x.shape
    return centered
