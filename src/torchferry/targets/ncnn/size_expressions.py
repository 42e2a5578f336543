"""Writes dynamic sizes in the little language that ncnn's Reshape, Crop and Interp take.

ncnn has no shapes as values. A layer evaluates an expression on the sizes of its own inputs instead, in which `1h` is
the height of its second input. To reshape a blob to half the height and width of the image, it also reads the image:

    Reshape 2 1 features image out 6="//(1w,2),//(1h,2),64"

Each size is read from a blob that has it, or else computed from its parts. The expressions follow Python's arithmetic
where ncnn's differs: its `//` rounds toward zero, and it has no comparisons. A parameter is short and the language has
no variables, so a long formula gets a *carrier*: a column of that height, from which later layers read the size.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym, kind_of
from torchferry.targets.ncnn.layer_types import AXIS_NAMES, NEAREST
from torchferry.targets.ncnn.refusals import MixesBatch, NeedsFixedSizes

if TYPE_CHECKING:
    from torchferry.targets.ncnn.network import Blob, Network

#: An expression names a blob by one digit.
_MAX_BLOBS = 10
#: ncnn reads at most this many characters of a parameter, whatever comes before its first comma.
_MAX_LENGTH = 240
#: A formula that is longer than this gets a carrier.
_LONG_FORMULA = 50

_FUNCTIONS = {
    **{"add": "+", "mul": "*", "div": "/", "and": "*", "or": "max"},
    **{name: name for name in ("min", "max", "floor", "ceil", "trunc", "sqrt")},
}


class SizeExpressions:
    """Writes the expressions of one layer, and collects in `blobs` the inputs that the layer then needs."""

    def __init__(self, net: Network, data: Blob) -> None:
        """`data` is the layer's first input."""
        self.blobs = [data]
        self._net = net

    def of(self, sizes: Sequence[Sym]) -> str:
        return _within_length(",".join(map(self._text, sizes)))

    def _text(self, size: Sym) -> str:
        if not isinstance(size, Expr):
            return repr(size) if isinstance(size, float) else str(int(size))
        return self._read(size) or self._carried(size) or self._computed(size)

    def _read(self, size: Expr) -> str | None:
        blob = next((blob for blob in self.blobs if size in blob.shape), self._net.size_sources.get(size))
        if blob is None or size not in blob.shape:
            return None
        if blob not in self.blobs:
            self.blobs.append(blob)
        if len(self.blobs) > _MAX_BLOBS:
            raise NeedsFixedSizes("its sizes come from too many tensors")
        return f"{self.blobs.index(blob)}{AXIS_NAMES[len(blob.shape)][blob.shape.index(size)]}"

    def _carried(self, size: Expr) -> str | None:
        """Returns None for a size that needs no carrier or cannot have one. An offset keeps the carrier's above 0."""
        lowest, _ = sym.bounds(size)
        if not math.isfinite(lowest):
            return None
        offset = max(1 - int(lowest), 0)
        height = sym.add(size, offset)
        if height not in self._net.size_sources:
            own = SizeExpressions(self._net, self._net.single_pixel)
            formula = own._computed(size)
            if len(formula) <= _LONG_FORMULA:
                return None
            text = _within_length(f"1,+({formula},{offset})")
            self._net.add("Interp", own.blobs, (1, height, 1), resize_type=NEAREST, size_expr=text)
        reference = self._read(height)
        return f"-({reference},{offset})" if offset else reference

    def _computed(self, size: Expr) -> str:
        if size.op == "axis":  # Each of the others can be read from an input.
            raise MixesBatch("it depends on the size of the batch")
        if size.op in _FUNCTIONS:
            return self._call(_FUNCTIONS[size.op], *size.args)
        x, *others = size.args
        has_float = float in map(kind_of, size.args)
        match size.op:
            case "float":
                return self._text(x)
            case "not":
                return self._call("-", 1, x)
            case "floordiv" if not has_float:
                return self._quotient(x, others[0])
            case "mod" if not has_float:
                return f"-({self._text(x)},*({self._text(others[0])},{self._quotient(x, others[0])}))"
            case "lt":
                return f"max(0,{self._sign_of_difference(others[0], x)})"
            case "le":
                return f"min(1,+(1,{self._sign_of_difference(others[0], x)}))"
            case "eq":
                return f"-(1,abs({self._sign_of_difference(x, others[0])}))"
            case "where":
                chosen, otherwise = others
                return f"+({self._call('*', x, chosen)},{self._call('*', sym.negate(x), otherwise)})"
        raise NeedsFixedSizes(f"it computes a size with '{size.op}'")

    def _call(self, function: str, *operands: Sym) -> str:
        """More than two operands are taken in pairs."""
        first, *others = map(self._text, operands)
        if not others:
            return f"{function}({first})"
        return _within_length(functools.reduce(lambda left, right: f"{function}({left},{right})", others, first))

    def _sign_of_difference(self, x: Sym, y: Sym) -> str:
        return f"trunc(sign({self._call('-', x, y)}))"

    def _quotient(self, dividend: Sym, divisor: Sym) -> str:
        if sym.bounds(dividend)[0] < 0 or sym.bounds(divisor)[0] < 0:
            return f"floor({self._call('/', dividend, divisor)})"
        if isinstance(divisor, Expr):  # ncnn evaluates this once on loading, with sizes of 0.
            return f"//({self._text(dividend)},max(1,{self._text(divisor)}))"
        return self._call("//", dividend, divisor)


def _within_length(text: str) -> str:
    if len(text) > _MAX_LENGTH:
        raise NeedsFixedSizes("the formula of its sizes is longer than a parameter may be")
    return text
