"""Lets a convolution or a max pooling do TensorFlow's "same" padding itself.

Models that were ported from TensorFlow compute their padding from the input's size, and then copy the input:

    total = (ceil(height / stride) - 1) * stride + kernel - height
    Conv(Pad(x, total // 2, total - total // 2))    is    Conv(x, auto_pad="SAME_UPPER")

However the model spells that arithmetic, the solver must prove that it gives these widths at every size.
"""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.graph.builder import Builder, entries
from torchferry.graph.operators import attribute_values, given_inputs
from torchferry.optimize import convolutions
from torchferry.optimize.patterns import nodes_of, number
from torchferry.optimize.tuning.size_expressions import SizeExpressions
from torchferry.shapes import algebra, expr, solver
from torchferry.shapes.expr import Sym

#: The value that each operator pads with.
_FILL = {"Conv": 0, "MaxPool": -math.inf}


def fuse_same_padding(model: ir.Model) -> None:
    sizes = SizeExpressions(model.graph)
    for pad in nodes_of(model, "Pad"):
        layer = convolutions.only_reader(pad.outputs[0])
        if layer is None or layer.op_type not in _FILL or layer.inputs[0] is not pad.outputs[0]:
            continue
        widths = _computed_widths(pad, _FILL[layer.op_type], sizes)
        same_widths = _same_widths(pad.inputs[0], layer, sizes)
        if widths is None or same_widths is None or not _are_always_equal(widths, same_widths):
            continue
        attrs: dict[str, Any] = attribute_values(layer) | {"auto_pad": "SAME_UPPER", "pads": None}
        editing.replace(layer, [Builder(layer).call(layer.op_type, pad.inputs[0], *layer.inputs[1:], **attrs)])


def _computed_widths(pad: Any, fill: float, sizes: SizeExpressions) -> list[Sym] | None:
    """The widths by which a Pad adds this value. None for constant widths, which ONNX Runtime fuses itself."""
    inputs: list[Any] = given_inputs(pad)
    if pad.attributes.get_string("mode", "constant") != "constant" or len(inputs) not in (2, 3):
        return None
    value = number(inputs[2]) if len(inputs) == 3 else 0
    if value != fill or inputs[1].const_value is not None:
        return None
    widths = [sizes.of_entry(entry) for entry in entries(inputs[1]) or [None]]
    return None if None in widths else widths


def _same_widths(x: Any, layer: Any, sizes: SizeExpressions) -> list[Sym] | None:
    """The widths that `auto_pad` would give, in the order of a Pad's. None if the layer cannot take it."""
    attrs = attribute_values(layer)
    kernel = attrs.get("kernel_shape")
    if kernel is None and layer.op_type == "Conv" and layer.inputs[1].shape is not None:
        kernel = layer.inputs[1].shape[2:]
    if kernel is None or x.shape is None or len(layer.outputs) > 1 or attrs.get("ceil_mode"):
        return None
    is_padded = any(attrs.get("pads", [])) or attrs.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID")
    if is_padded or max(attrs.get("dilations", [1])) > 1:  # ONNX Runtime has no dilation with `auto_pad`.
        return None
    before: list[Sym] = [0, 0]
    after: list[Sym] = [0, 0]
    for axis, (window, stride) in enumerate(zip(kernel, attrs.get("strides", [1] * len(kernel))), 2):
        if not isinstance(window, int) or window < stride:  # Runtimes differ on a total that is negative.
            return None
        size = sizes.of_axis(x, axis)
        last_start = algebra.mul(algebra.sub(algebra.ceildiv(size, stride), 1), stride)
        total = algebra.sub(algebra.add(last_start, window), size)
        before.append(algebra.floordiv(total, 2))
        after.append(algebra.sub(total, before[-1]))
    return before + after


def _are_always_equal(widths: list[Sym], others: list[Sym]) -> bool:
    if len(widths) != len(others):
        return False
    differ = algebra.any_of(*map(algebra.ne, widths, others))
    if not isinstance(differ, expr.Expr):
        return not differ
    return solver.refutes([differ])
