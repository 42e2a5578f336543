"""Answers questions about size expressions on a part of the domain.

The expressions `h % 2` and `0` differ, but they are equal on the side of a branch where h is even. A `Region` finds
that out in two steps. It evaluates both at each of its points, which rules out most pairs at once, and then has the
solver prove them equal at all its sizes. Where there is no proof, the answer is no. Of a data-dependent expression it
knows only that it equals itself.
"""

from __future__ import annotations

from collections.abc import Sequence

from torchferry.shapes import algebra as sym
from torchferry.shapes.domain import Domain, Mask
from torchferry.shapes.expr import Sym, axis_names, is_data_dependent


class Region:
    """Some points of the domain, such as those on one side of a branch, or all those at which the model is valid."""

    def __init__(self, domain: Domain, mask: Mask, facts: Sequence[Sym]) -> None:
        """`mask` holds its points, and all its sizes meet the `facts`."""
        self.domain = domain
        self.mask = mask
        self.facts = facts
        self._equal_cache: dict[tuple[Sym, Sym], bool] = {}
        self._positive_cache: dict[Sym, bool] = {}

    def equal(self, first: Sym, second: Sym) -> bool:
        """Whether two expressions have the same value throughout."""
        if first == second:
            return True
        if is_data_dependent(first) or is_data_dependent(second):
            return False
        if (first, second) not in self._equal_cache:
            self._equal_cache[first, second] = self._agree_at_points(first, second) and self._proves_equal(
                first, second
            )
        return self._equal_cache[first, second]

    def _agree_at_points(self, first: Sym, second: Sym) -> bool:
        agree = self.domain.values(first) == self.domain.values(second)
        return bool(agree[self.mask].all())

    def _proves_equal(self, first: Sym, second: Sym) -> bool:
        claim = first if second is True else sym.eq(first, second)
        return self.domain.solver.proves(claim, self.facts)

    def all_equal(self, first: Sequence[Sym], second: Sequence[Sym]) -> bool:
        """Whether two sequences, such as two shapes, are equal element by element."""
        return len(first) == len(second) and all(map(self.equal, first, second))

    def all_hold(self, conditions: Sequence[Sym]) -> bool:
        return all(self.equal(condition, True) for condition in conditions)

    def is_positive(self, size: Sym) -> bool:
        if is_data_dependent(size):
            return False
        if size not in self._positive_cache:
            self._positive_cache[size] = self.equal(sym.gt(size, 0), True)
        return self._positive_cache[size]

    def reaches_zero(self, size: Sym) -> bool:
        """Whether a size that follows from the axes is 0 at one of the points, as `length % 5` is."""
        if is_data_dependent(size) or sym.bounds(size)[0] >= 1:
            return False
        return bool((self.domain.values(size)[self.mask] == 0).any())

    def constant(self, expression: Sym) -> Sym | None:
        """The value of the expression if that is the same at every point, or else None."""
        if is_data_dependent(expression):
            return None
        value = self.domain.values(expression)[self.mask][0].item()
        return value if self.equal(expression, value) else None

    def simplify(self, size: Sym) -> Sym:
        """The size as `axis * k` or `axis // k` if it is that at every point, or else as it is.

        For example, `(h - 1) // 2 + 1` is `h // 2` where only even heights are valid. This only names an output's
        axis, and nothing is computed from it, so it is not proved.
        """
        if is_data_dependent(size):
            return size
        for name in sorted(axis_names(size)):
            candidate = self._scaled_axis(name, size)
            if self._agree_at_points(size, candidate):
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
