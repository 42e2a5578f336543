"""int8, for ONNX and for TFLite."""

from __future__ import annotations

import abc
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import Value, constant
from torchferry.quantize.quantizer import Quantizer, T


class Int8(Quantizer):
    """Weights are scaled by channel, and activations by tensor. Pooling and sums between such layers follow."""

    WEIGHTED: ClassVar[set[str]]
    #: These keep their input's scale; those need one of their own.
    MOVING: ClassVar[set[str]]
    MIXING: ClassVar[set[str]]
    dtype: ClassVar[T]

    @abc.abstractmethod
    def axis(self, node: Any) -> int:
        """That of the weight which the result's channels follow."""

    @abc.abstractmethod
    def quantised(self, node: ir.Node, x: Value, scale: Any) -> Value: ...

    @abc.abstractmethod
    def read(self, node: ir.Node, x: Value) -> Value:
        """What a narrow layer takes for a narrow value."""

    @abc.abstractmethod
    def finish(self, node: Any, scale: Any) -> None:
        """Makes the result narrow: with this scale and zero point, or else with those of its range."""

    def can_narrow(self, node: Any) -> bool:
        if node.op_type not in self.WEIGHTED or node.inputs[0].dtype != T.FLOAT:
            return False
        x, weight, *bias = node.inputs
        is_fixed = all(each is None or each.const_value is not None for each in (weight, *bias))
        is_plain = is_fixed and len(weight.shape) > 1 and all(each is None or len(each.shape) == 1 for each in bias)
        return is_plain and None not in (self.range_of(x), self.range_of(node.outputs[0]))

    def scale_of(self, x: Value) -> tuple[Any, Any, int]:
        low, high = self.range_of(x) or (0, 0)
        step, limits = max(max(high, 0) - min(low, 0), 1e-6) / 255, np.iinfo(self.dtype.numpy())
        return np.float32(step), np.asarray(limits.min + round(-min(low, 0) / step), limits.dtype), 0

    def rewrite(self, node: Any, is_chosen: bool) -> None:
        data = [x for x in node.inputs if x and x.dtype == T.FLOAT]
        follows = node.op_type in self.MOVING | self.MIXING and data and all(x in self.narrow for x in data)
        if not (is_chosen or (follows and self.range_of(node.outputs[0]) and node.outputs[0].dtype == T.FLOAT)):
            return
        if data[0] not in self.narrow:
            self.narrow[data[0]] = self.quantised(node, data[0], self.scale_of(data[0]))
        given = self.narrow[data[0]].meta["scale"]
        twins = dict(zip(data[1:], self._weights(node, given[0], *data[1:]))) if is_chosen else {}
        for index, x in enumerate(node.inputs):
            if x in data:
                node.replace_input_with(index, self.read(node, twins.get(x) or self.narrow[x]))
        self.finish(node, given if node.op_type in self.MOVING else None)

    def _weights(self, node: Any, step: float, weight: Any, bias: Any = None) -> list[Value]:
        array, axis = weight.const_value.numpy(), self.axis(node)
        others = tuple(each for each in range(array.ndim) if each != axis)
        offsets = np.zeros(array.shape[axis]) if bias is None else bias.const_value.numpy()
        steps = np.maximum(np.abs(array).max(others) / 127, np.abs(offsets) / step / 2**30)  # so that the bias fits
        steps = np.maximum(steps, 1e-12).astype(np.float32)
        middle = np.iinfo(self.dtype.numpy()).min + 128
        wholes = [
            (np.rint(array / np.expand_dims(steps, others)) + middle).astype(self.dtype.numpy()),
            np.rint(offsets / (steps * step)).astype(np.int32),
        ]
        twins = list(map(constant, wholes))
        twins[0].meta["scale"] = steps, np.full(len(steps), middle, wholes[0].dtype), axis
        twins[1].meta["scale"] = steps * np.float32(step), np.zeros(len(steps), np.int32), 0
        twins[0].name = weight.name and f"{weight.name}_int8"
        return twins
