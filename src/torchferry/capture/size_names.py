"""Names the dynamic sizes in a graph, so that the shape of an output says what it is.

    height // 8                             height/8
    (height + 7) // 8                       ceil(height/8)
    the number of boxes that NMS keeps      detections
    the number of rows of x[mask]           selected
    int(height * ratio.item())              computed

Invariant: runtimes take equal names for equal sizes, so different expressions never get the same name.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable

from torchferry.capture.ir.values import topological_order
from torchferry.graph import builder
from torchferry.shapes import expr, intervals
from torchferry.shapes.expr import Expr

_LENGTH_LIMIT = 60  # characters; an expression of this length or more is no help to a reader of the file
_OUTER_LEVELS = 4
_SELECTING_OPS = {"NonZero", "Compress", "Unique"}
_SUM_DIVIDED = re.compile(r"(?<!\w)\((\w+) \+ (\d+)\) // (\d+)")
_CEILING_IN_PARENTHESES = re.compile(r"(?<!\w)\((ceil\(\w+/\d+\))\)")


class SizeNames:
    """The names in one model."""

    def __init__(self, axis_names: Iterable[str], reaches_zero: Callable[[Expr], bool]) -> None:
        """`reaches_zero` tells whether some valid input is known to make a size 0."""
        self._reaches_zero = reaches_zero
        self._names: dict[Expr, str] = {}
        self._inner_names: dict[Expr, str] = {}
        self._taken = set(axis_names)

    def inside_graph(self, size: Expr) -> str:
        """Returns the name on a tensor that is no output. If the size can be 0, lowering must see that from it."""
        if size not in self._inner_names:
            if size.op != "axis" and self._reaches_zero(size):
                self._inner_names[size] = self._take(f"{builder.COMPUTED}_{len(self._taken)}")
            else:
                self._inner_names[size] = self.of(size)
        return self._inner_names[size]

    def of(self, size: Expr) -> str:
        """Returns the name of any size. One that has no readable formula gets a number."""
        if size.op == "axis":
            return str(size.args[0])
        if size not in self._names:
            stem = builder.SELECTED if _may_be_zero(size) else "size"
            self._assign(size, _formula(size) or f"{stem}_{len(self._names)}")
        return self._names[size]

    def describe(self, size: Expr, output: str, axis: int) -> None:
        """Gives a size of an output a name that users can read. This must come before any other use of that size."""
        if size.op == "axis" or size in self._names or _formula(size):
            return
        name = _what_is_counted(size)
        self._assign(size, name or f"{output}_axis_{axis}")

    def formulas(self) -> dict[str, Expr]:
        """Returns the expression behind each name, for the sizes that follow from the input axes alone."""
        named = [*self._names.items(), *self._inner_names.items()]
        return {name: size for size, name in named if not size.data_dependent}

    def _assign(self, size: Expr, wanted: str) -> None:
        self._names[size] = self._take(wanted)

    def _take(self, wanted: str) -> str:
        numbered = (f"{wanted}_{number}" for number in itertools.count(2))
        name = next(name for name in itertools.chain([wanted], numbered) if name not in self._taken)
        self._taken.add(name)
        return name


def _may_be_zero(size: Expr) -> bool:
    """Lowering gives such sizes a path for no rows, and knows them by their names (`builder.may_be_empty`)."""
    return size.data_dependent and intervals.bounds(size)[0] < 1


def _formula(size: Expr) -> str | None:
    """Writes the expression compactly, or returns None if its text is long or ambiguous. `/` rounds down."""
    # The whole text can be exponentially longer than the expression, so its outermost levels are looked at first.
    if size.data_dependent or len(expr.to_text(size, depth=_OUTER_LEVELS)) >= _LENGTH_LIMIT:
        return None
    text = expr.to_text(size)
    if len(text) >= _LENGTH_LIMIT or "..." in text:
        return None
    text = _SUM_DIVIDED.sub(_as_ceiling, text)
    text = _CEILING_IN_PARENTHESES.sub(r"\1", text)
    return text.replace(" // ", "/").replace(" * ", "*")


def _as_ceiling(match: re.Match[str]) -> str:
    dividend, addend, divisor = match.groups()
    if int(addend) != int(divisor) - 1:
        return match[0]
    return f"ceil({dividend}/{divisor})"


def _what_is_counted(size: Expr) -> str | None:
    """Names a size that the data decides after the operators that decide it."""
    if not _may_be_zero(size):
        return None
    atoms = [part for part in expr.subexpressions(size) if isinstance(part, Expr) and part.op in ("dim", "item")]
    tensors = [atom.args[0] for atom in atoms]
    op_types = {node.op for node in topological_order(tensors)}
    # Boxes are often filtered again after NMS, and they are still detections.
    if "NonMaxSuppression" in op_types:
        return builder.DETECTIONS
    if op_types & _SELECTING_OPS:
        return builder.SELECTED
    return builder.COMPUTED
