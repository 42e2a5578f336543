"""Thousands of sizes for the dynamic axes, on which conditions are tried with no run of the model."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchferry.core.interface import Sizes
from torchferry.shapes import expr
from torchferry.shapes.axes import Axes
from torchferry.shapes.expr import Evaluator, Expr, Sym

Mask = NDArray[np.bool_]
Rows = NDArray[np.int64]

DENSE = 1100  # every size up to this is tried along each axis
LARGEST = 2**24
CHEAP = 2**15  # numbers in the inputs
RANDOM = 1500  # points from each of the random families


class Domain:
    """A growing set of points. It follows the example, the runs made, and the constants in conditions."""

    def __init__(self, axes: Axes, shapes: Mapping[str, Sequence[int]]) -> None:
        self.axes, self.shapes, self.names = axes, shapes, list(axes.example)
        self.lowest = np.array([axes.bounds(name)[0] for name in self.names], np.int64)
        self.highest = np.array([min(axes.bounds(name)[1], LARGEST) for name in self.names], np.int64)
        self.rows: Rows = self._row(axes.example)[None]
        self._random = np.random.default_rng(0)
        self._studied: set[Expr] = set()
        self._constants: set[int] = set()
        self._add([self._scatter(), self._lines(self.rows[0], _sweep())])

    def __len__(self) -> int:
        return len(self.rows)

    def everywhere(self) -> Mask:
        return np.ones(len(self), bool)

    def values(self, value: Sym) -> NDArray[Any]:
        return np.broadcast_to(self._evaluate(value), len(self))

    def column(self, name: str) -> Rows:
        return self.rows[:, self.names.index(name)]

    def point(self, index: int) -> Sizes:
        return dict(zip(self.names, self.rows[index].tolist()))

    def at(self, sizes: Sizes) -> Mask:
        return np.asarray((self.rows == self._row(sizes)).all(1))

    def affordable(self) -> Mask:
        """Where a run of the model is of a size that we are willing to wait for."""
        return np.asarray(self.elements <= max(8 * self.elements[0], self._budget()))

    def modest(self) -> Sizes:
        """Sizes at which a run costs a small part of the example's, unless that is cheap as it is."""
        is_dear = self.elements[0] > CHEAP
        return {name: size // 3 | 1 if is_dear and size > 48 else size for name, size in self.axes.example.items()}

    def nearest(self, mask: Mask, target: Sizes) -> Sizes | None:
        """The point in the mask that is most like the target; of two, the cheaper."""
        if not mask.any():
            return None
        distance = np.abs(np.log((self.rows + 0.5) / (self._row(target) + 0.5))).sum(1)
        return self.point(int(np.where(mask, distance + 0.01 * np.log(self.elements + 1), np.inf).argmin()))

    def visit(self, sizes: Sizes, neighbours: bool = True) -> None:
        """Adds a point, and its neighbours along each axis."""
        row = self._row(sizes)
        near = np.concatenate([np.arange(1, 34), *(size + np.arange(-4, 5) for size in row), _around(self._constants)])
        self._add([row[None], self._lines(row, near if neighbours else near[:0])])

    def study(self, tests: Iterable[Sym], anchor: Sizes) -> None:
        """Adds points at the constants of these conditions, and on both sides of where each one flips."""
        fresh = [
            test for test in tests if isinstance(test, Expr) and not test.data_dependent and test not in self._studied
        ]
        self._studied.update(fresh)
        numbers = {
            abs(int(part)) for part in expr.subexpressions(*fresh) if type(part) in (int, float) and abs(part) < LARGEST
        }
        row, numbers = self._row(anchor), numbers - self._constants
        self._constants |= numbers
        diagonal = np.repeat(_around(numbers)[:, None], len(self.names), 1)
        found = [self._lines(row, _around(numbers)), diagonal]
        for test in fresh:
            for part in expr.subexpressions(test):
                if isinstance(part, Expr) and part.op in ("eq", "lt", "le") and not self._is_easy(part):
                    found.append(self._crossings(part, np.concatenate([row[None], self.rows[1:25]])))
        self._add(found)

    def _is_easy(self, comparison: Expr) -> bool:
        """Whether the points already hold many of each outcome."""
        share = self.values(comparison).mean()
        return bool(0.2 < share < 0.8) or (comparison.op == "eq" and share == 1)

    def _crossings(self, comparison: Expr, starts: Rows) -> Rows:
        """From each start and along each axis, bisects for the size at which the two sides cross."""

        def sign(rows: Rows) -> NDArray[Any]:
            evaluate = Evaluator(dict(zip(self.names, rows.T)))
            return np.broadcast_to(np.sign(evaluate(comparison.args[0]) - evaluate(comparison.args[1])), len(rows))

        involved = [self.names.index(name) for name in sorted(expr.axis_names(comparison))]
        moving = np.repeat(np.eye(len(self.names), dtype=bool)[involved], len(starts), 0)
        starts = np.tile(starts, (len(involved), 1))
        low, high = np.where(moving, self.lowest, starts), np.where(moving, self.highest, starts)
        first = sign(low)
        crosses = sign(high) != first
        low, high, first = low[crosses], high[crosses], first[crosses]
        while (high - low > 1).any():
            middle = (low + high) // 2
            before = (sign(middle) == first)[:, None]
            low, high = np.where(before, middle, low), np.where(before, high, middle)
        return np.concatenate([low, high, high + moving[crosses]])

    def _row(self, sizes: Sizes) -> Rows:
        return np.array([sizes[name] for name in self.names], np.int64)

    def _lines(self, row: Rows, sizes: Rows) -> Rows:
        lines = np.tile(row, (len(row), len(sizes), 1))
        for index in range(len(row)):
            lines[index, :, index] = sizes
        return lines.reshape(len(row) * len(sizes), len(row))

    def _scatter(self) -> Rows:
        """Random points, from families that meet the conditions that models really have."""
        example, draw, shape = self.rows[0], self._random, (RANDOM, len(self.names))
        near = np.rint(example * 2.0 ** draw.uniform(-2, 1.5, shape)).astype(np.int64) + draw.integers(0, 3, shape)
        step = 2 ** draw.integers(1, 8, (RANDOM, 1))
        families = [
            draw.integers(1, 9, shape),
            near,
            np.rint(2.0 ** draw.uniform(0, 12, shape)).astype(np.int64),
            np.maximum(near // step, 1) * step,
            step * draw.integers(1, 7, shape) + draw.choice([-1, 0, 0, 0, 1], (RANDOM, 1)),
            example * draw.integers(1, 7, shape) // 2 ** draw.integers(0, 3, shape),
            np.repeat(draw.integers(1, 300, (RANDOM, 1)), len(self.names), 1),
        ]
        pure = np.concatenate(families)
        others = np.where(draw.random(pure.shape) < 0.5, example, draw.integers(1, 4, pure.shape))
        mixed = np.where(draw.random(pure.shape) < 0.4, others, pure)
        corners = list(itertools.islice(itertools.product(*zip(self.lowest, example, self.highest)), 729))
        return np.concatenate([pure, mixed, np.array(corners, np.int64).reshape(len(corners), len(self.names))])

    def _add(self, blocks: list[Rows]) -> None:
        fresh = np.concatenate(blocks)
        fresh = fresh[((fresh >= self.lowest) & (fresh <= self.highest)).all(1)]
        rows = np.concatenate([self.rows, fresh[self._elements(fresh) < 2.0**40]])
        keys = rows @ np.random.default_rng(1).integers(1, 2**62, len(self.names))
        self.rows = rows[np.sort(np.unique(keys, return_index=True)[1])]
        self.elements = self._elements(self.rows)
        self._evaluate = Evaluator(dict(zip(self.names, self.rows.T.copy())))

    def _elements(self, rows: Rows) -> NDArray[np.float64]:
        """How many numbers the inputs hold at each point."""
        sizes = dict(zip(self.names, rows.T.astype(np.float64)))
        counts = [math.prod(self.axes.shape(name, shape, sizes)) for name, shape in self.shapes.items()]
        return np.asarray(sum(counts, np.zeros(len(rows))))

    def _budget(self) -> int:
        """An image may be large. A sequence may not: attention is quadratic in its length."""
        widest = max((len(labels) for labels in self.axes.labels.values()), default=0)
        return 2**22 if widest > 2 else 2**17


def _sweep() -> Rows:
    large = np.rint(2.0 ** np.arange(10, 24.1, 0.25)).astype(np.int64)
    return np.concatenate([np.arange(DENSE), large, large + 1])


def _around(numbers: Iterable[int]) -> Rows:
    return (np.array(sorted(numbers), np.int64)[:, None] + np.arange(-1, 2)).ravel()
