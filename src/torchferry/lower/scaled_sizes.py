"""Computes `int(h * 0.7)` in integers, exactly as Python does, for engines without float64.

The factor is next to a simple fraction, so the result is about `h * 7 // 10`. It can differ only where that division
leaves no remainder. The float 0.7 is a little less than 7/10, and the product may or may not round up to the integer:

    int(10 * 0.7) == 7        but        int(90 * 0.7) == 62

The shortfall grows with the integer, and the spacing of floats doubles at each power of two. So the integers that are
missed form one interval between each two powers of two. These are worked out here, and the graph tests for them.

The pass takes a product or a quotient of one size and one constant. `restrictions.ROUNDED_SIZE` refuses the rest.
"""

from __future__ import annotations

import math
from fractions import Fraction

import onnx_ir as ir
from onnx_ir import DataType

from torchferry.graph import editing
from torchferry.graph.builder import Builder, Value, constant_value, is_size
from torchferry.lower.indexing import is_never_negative

#: The bits of a float64's significand.
_PRECISION = 53
#: An engine's sizes have no more bits than this.
_SIZE_BITS = 31
#: With a numerator and a denominator up to this, a product that is no integer is too far from one to round to it.
_LARGEST_TERM = 2**16


def compute_in_integers(model: ir.Model) -> None:
    """Rewrites each scaled size that is rounded to an integer. The graph is canonical, before and after."""
    for node in list(model.graph.all_nodes()):
        if node.op_type == "Cast" and node.outputs[0].dtype == DataType.INT64:
            result = _rounded_in_integers(Builder(node), node.inputs[0])
            if result is not None:
                editing.replace(node, [result])
    editing.clean_up(model)


def _rounded_in_integers(op: Builder, x: Value | None) -> Value | None:
    if x is None or x.dtype != DataType.DOUBLE or x.shape != (1,) or not is_size(x):
        return None
    rounding = x.producer()
    rounds_up = rounding is not None and rounding.op_type == "Ceil"
    if rounding is not None and rounding.op_type in ("Floor", "Ceil"):
        x = rounding.inputs[0]
    scaled = _size_and_factor(x)
    if scaled is None:
        return None
    size, factor = scaled
    simple = factor.limit_denominator(_LARGEST_TERM)
    if not 0 < simple.numerator <= _LARGEST_TERM or abs(factor / simple - 1) > Fraction(4, 2**_PRECISION):
        return None

    multiple = op.Mul(size, simple.numerator)
    result = op.Div(op.Add(multiple, simple.denominator - 1) if rounds_up else multiple, simple.denominator)
    missed = _missed_integers(factor / simple, rounds_up)
    if not missed:
        return result
    is_whole = op.Equal(op.Mul(result, simple.denominator), multiple)
    is_within = op.And(
        op.Greater(result, [each.start - 1 for each in missed]), op.Less(result, [each.stop for each in missed])
    )
    correction = op.Mul(op.cast(is_whole, DataType.INT64), op.ReduceSum(op.cast(is_within, DataType.INT64), [0]))
    return op.Add(result, correction) if rounds_up else op.Sub(result, correction)


def _size_and_factor(x: Value | None) -> tuple[Value, Fraction] | None:
    """Returns n and the exact factor, if x is `n * constant` or `n / constant` for an integer that is not negative."""
    node = None if x is None else x.producer()
    if node is None or node.op_type not in ("Mul", "Div"):
        return None
    operand, number = node.inputs
    if node.op_type == "Mul" and constant_value(operand) is not None:
        number, operand = node.inputs
    known = constant_value(number)
    cast = None if operand is None else operand.producer()
    if known is None or not 0 < known.item() < math.inf or cast is None or cast.op_type != "Cast":
        return None
    size = cast.inputs[0]
    if size is None or size.dtype != DataType.INT64 or not is_never_negative(size):
        return None
    factor = Fraction(known.item())
    return size, factor if node.op_type == "Mul" else 1 / factor


def _missed_integers(ratio: Fraction, upward: bool) -> list[range]:
    """The integers n for which `n * ratio` rounds to a float above n, or else to one below n.

    That takes an error of more than half the spacing of the floats on that side of n. A tie goes to n, which is even
    as a float.
    """
    error = ratio - 1 if upward else 1 - ratio
    if error <= 0:
        return []
    intervals = []
    for exponent in range(-1, _SIZE_BITS):
        low = Fraction(2) ** exponent
        half_spacing = low / 2**_PRECISION
        first_missed = math.floor(half_spacing / error) + 1
        # A power of two has the wider spacing above it, and the narrower one below it.
        start = math.ceil(low) if upward else math.floor(low) + 1
        stop = math.ceil(2 * low) if upward else math.floor(2 * low) + 1
        intervals.append(range(max(start, first_missed), min(stop, 2**_SIZE_BITS - 1)))
    return [interval for interval in intervals if interval]
