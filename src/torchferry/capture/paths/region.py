"""Answers questions about size expressions on a part of the domain.

The expressions `h % 2` and `0` differ, but they are equal on the side of a branch where h is even. A `Region` finds
that out by evaluating both at each of its points. Of a data-dependent expression it knows only that it equals itself.
"""

from __future__ import annotations

from collections.abc import Sequence

from torchferry.shapes import algebra as sym
from torchferry.shapes.domain import Domain, Mask
from torchferry.shapes.expr import Sym, axis_names, is_data_dependent


class Region:
    """Some points of the domain, such as those on one side of a branch, or all those at which the model is valid."""

    def __init__(self, domain: Domain, mask: Mask) -> None:
        self.domain = domain
        self.mask = mask
        self._equal_cache: dict[tuple[Sym, Sym], bool] = {}
        self._positive_cache: dict[Sym, bool] = {}

    def equal(self, first: Sym, second: Sym) -> bool:
        """Whether two expressions have the same value at every point."""
        if first == second:
            return True
        if is_data_dependent(first) or is_data_dependent(second):
            return False
        if (first, second) not in self._equal_cache:
            agree = self.domain.values(first) == self.domain.values(second)
            self._equal_cache[first, second] = bool(agree[self.mask].all())
        return self._equal_cache[first, second]

    def all_equal(self, first: Sequence[Sym], second: Sequence[Sym]) -> bool:
        """Whether two sequences, such as two shapes, are equal element by element."""
        return len(first) == len(second) and all(map(self.equal, first, second))

    def all_hold(self, conditions: Sequence[Sym]) -> bool:
        return all(self.equal(condition, True) for condition in conditions)

    def is_positive(self, size: Sym) -> bool:
        if is_data_dependent(size):
            return False
        if size not in self._positive_cache:
            self._positive_cache[size] = bool((self.domain.values(size)[self.mask] > 0).all())
        return self._positive_cache[size]

    def constant(self, expression: Sym) -> Sym | None:
        """The value of the expression if that is the same at every point, or else None."""
        if is_data_dependent(expression):
            return None
        value = self.domain.values(expression)[self.mask][0].item()
        return value if self.equal(expression, value) else None

    def simplify(self, size: Sym) -> Sym:
        """The size as `axis * k` or `axis // k` if it is that at every point, or else as it is.

        For example, `(h - 1) // 2 + 1` is `h // 2` where only even heights are valid.
        """
        if is_data_dependent(size):
            return size
        for name in sorted(axis_names(size)):
            candidate = self._scaled_axis(name, size)
            if self.equal(size, candidate):
                return candidate
        return size

    def _scaled_axis(self, name: str, size: Sym) -> Sym:
        """The multiple or fraction of an axis that the size suggests at the region's first point."""
        axis = self.domain.axes.symbol(name)
        point = int(self.mask.argmax())
        size_value = int(self.domain.values(size)[point])
        axis_value = int(self.domain.column(name)[point])
        if size_value >= axis_value > 0:
            return sym.mul(axis, size_value // axis_value)
        divisor = axis_value // max(size_value, 1)
        return sym.floordiv(axis, max(divisor, 1))
