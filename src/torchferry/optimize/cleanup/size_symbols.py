"""The symbols that stand for the sizes of an imported graph.

A file says little that can be relied on. Two axes that are both called `batch` may be fed 1 and 8, and any axis may be
empty. So each dynamic axis gets a symbol of its own, from 0 up, and two sizes are equal only if their formulas are.

Where there is no simple formula, a size gets a symbol that is keyed by how it came about. Adding a mask of `m` rows to
scores of `n` rows gives `broadcast{m, n}` rows, and doing so again in the next layer gives that same symbol.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

from torchferry.shapes import algebra as sym
from torchferry.shapes import expr
from torchferry.shapes.algebra.arithmetic import has_op
from torchferry.shapes.expr import Expr, Sym


class SizeSymbols:
    """Hands out the symbols for one sweep over a graph. `SymbolicShapes` owns it."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._by_key: dict[Hashable, Expr] = {}
        #: For each result of broadcasting, the sizes that went into it.
        self._members: dict[Expr, frozenset[Expr]] = {}

    def fresh(self, lowest: int = 0) -> Expr:
        """A size that equals no other."""
        return expr.axis(f"size_{next(self._numbers)}", lowest)

    def keyed(self, key: Hashable, lowest: int = 0) -> Expr:
        """A size that the key determines."""
        if key not in self._by_key:
            self._by_key[key] = self.fresh(lowest)
        return self._by_key[key]

    def unknown_integer(self) -> Expr:
        """An element of a tensor, which may be any number."""
        return expr.make("item", int, next(self._numbers))

    def as_size(self, size: Sym) -> Sym:
        """Returns a formula for a tensor's axis whose bounds show that it is not negative. None is an unknown size."""
        if size is None:
            return self.fresh()
        if expr.is_data_dependent(size) or sym.bounds(size)[0] < 0:
            return self.keyed(size)
        return size

    def broadcast(self, *shapes: Sequence[Sym]) -> list[Sym]:
        axes = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
        return [self.broadcast_sizes(sizes) for sizes in axes][::-1]

    def broadcast_sizes(self, sizes: Sequence[Sym]) -> Sym:
        """The size of one axis of a result, from those that its operands have there."""
        members: set[Expr] = set()
        for size in sizes:
            if isinstance(size, Expr):
                members |= self._members.get(size, {size})
            elif size != 1:
                return size
        # Where n and min(n, 512) can be broadcast at all, they give n.
        members -= {size for size in members if _before_capping(size) in members}
        if len(members) <= 1:
            return next(iter(members), 1)
        key = frozenset(members)
        result = self.keyed(key, lowest=int(all(map(is_positive, members))))
        self._members[result] = key
        return result

    def vanishes_with(self, size: Sym, other: Sym) -> bool:
        """Whether `size` is zero wherever `other` is. So `4 * n * h` vanishes with `n`."""
        return self._vanishing_factors(other) <= self._vanishing_factors(size)

    def _vanishing_factors(self, size: Sym) -> set[Sym]:
        """The size is zero exactly where one of these is."""
        if is_positive(size):
            return set()
        if has_op(size, "mul"):
            factors = size.args
        elif size in self._members:
            factors = self._members[size]
        elif _before_capping(size) is not None:
            factors = [_before_capping(size)]
        else:
            return {size}
        return set().union(*map(self._vanishing_factors, factors))


def is_positive(size: Sym) -> bool:
    return sym.bounds(size)[0] > 0


def _before_capping(size: Sym) -> Expr | None:
    """The `n` of `min(n, c)`, for a constant c above 1. That is the length of a table of positions, cut to n."""
    if has_op(size, "min") and not isinstance(size.args[1], Expr) and size.args[1] > 1:
        return size.args[0]
    return None
