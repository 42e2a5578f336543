"""A sample of thousands of sizes for the dynamic axes, on which conditions are evaluated with no run of the model.

Capture has many questions about sizes. Does any valid input take the other side of `if h > 64`? Are these two
formulas equal wherever this branch is taken? We evaluate them on many points at once, and a set of sizes is a mask
over those points:

    domain = Domain(axes, {"x": (1, 3, 32, 32)})            # the example has h=32 and w=32
    is_tall = domain.values(algebra.gt(h, 64))              # a bool for each point
    domain.nearest(is_tall, {"h": 32, "w": 32})             # {"h": 65, "w": 32}

A point that is found is a proof, but finding none is only evidence, which `solver` then turns into a proof or a
counterexample. The sample is what keeps the questions to the solver few: it holds the sizes that models tend to test
for, and it grows around each trace (`add_point`) and each guard (`add_points_around`).

This module keeps these things true:

- Point 0 is the example. No point occurs twice, and all lie within the bounds of the axes.
- Points are only ever appended. A mask is as long as the domain was when it was made, so it is stale after growth.
- The same calls give the same points, since all random numbers come from fixed seeds.
"""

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
from torchferry.shapes.solver import MAX_ELEMENTS, Solver

#: A set of points, as one bool for each point of a domain.
Mask = NDArray[np.bool_]
#: Sizes. Usually these are points, with a row for each point and a column for each axis.
Rows = NDArray[np.int64]

#: Every size below this is sampled along each axis. It is a little past 1024, where many models have a threshold.
_DENSE_SIZES = 1100
#: No larger size of one axis is sampled.
_MAX_SIZE = 2**24
#: An example with up to this many elements in its inputs runs so fast that smaller sizes would save little.
_CHEAP_ELEMENTS = 2**15
#: How many points are taken from each family of random sizes.
_POINTS_PER_FAMILY = 1500
#: Enough for every combination of the lowest, the example's and the highest size of six axes.
_MAX_CORNERS = 3**6
#: How many of the random points serve as further starts when a comparison is bisected.
_BISECTION_STARTS = 24


class Domain:
    """The growing sample of sizes. The explorer owns it during capture, and then passes it on to verification."""

    def __init__(self, axes: Axes, shapes: Mapping[str, Sequence[int]]) -> None:
        """`shapes` holds the shape of each input in the example."""
        self.axes = axes
        self.shapes = shapes
        #: The names of the axes, in the order of the columns.
        self.names = list(axes.example)
        self.rows: Rows = self._row(axes.example)[None]
        #: How many elements the inputs hold at each point, which stands for the cost of a run there.
        self.elements: NDArray[np.float64] = self._count_elements(self.rows)
        self._sorted_hashes = _hashes_of(self.rows)
        self._evaluate = self._evaluator_for(self.rows)
        self._lowest = np.array([axes.bounds(name)[0] for name in self.names], np.int64)
        self._highest = np.array([min(axes.bounds(name)[1], _MAX_SIZE) for name in self.names], np.int64)
        #: The conditions that `add_points_around` has seen, and the constants in them.
        self._studied: set[Expr] = set()
        self._constants: set[int] = set()

        example = self.rows[0]
        self._add([_random_points(example), self._corners(example), _vary_each_axis(example, _sweep_sizes())])
        self.solver = Solver(axes, shapes, self._affordable_elements())

    def __len__(self) -> int:
        return len(self.rows)

    def everywhere(self) -> Mask:
        return np.ones(len(self), bool)

    def values(self, value: Sym) -> NDArray[Any]:
        """Evaluates an expression at every point. It must not be data-dependent."""
        return np.broadcast_to(self._evaluate(value), len(self))

    def column(self, name: str) -> Rows:
        """Returns the size of one axis at every point."""
        return self.rows[:, self.names.index(name)]

    def at(self, sizes: Sizes) -> Mask:
        """Returns the mask of this one point. It is empty if the point is not in the domain."""
        return np.asarray((self.rows == self._row(sizes)).all(axis=1))

    def affordable(self) -> Mask:
        """Returns the points at which a run of the model is small enough to wait for."""
        return np.asarray(self.elements <= self.solver.affordable_elements)

    def limit_cost_below(self, sizes: Sizes) -> None:
        """A run at these sizes needs too much memory, so only much smaller points count as affordable.

        A run that only just fits would bring the machine to a halt, or have the process killed.
        """
        elements = self._count_elements(self._row(sizes)[None])[0]
        example_elements = self.elements[0]
        budget = int(max(elements // 16, example_elements))
        self.solver.affordable_elements = min(self.solver.affordable_elements, budget)

    def _affordable_elements(self) -> int:
        """An image may be large. A sequence may not, as attention is quadratic in its length."""
        has_image = any(
            len(labels) > 2 or (len(labels) == 2 and len(self.shapes[name]) > 2 and 0 not in labels)
            for name, labels in self.axes.labels.items()
        )
        budget = 2**22 if has_image else 2**17
        return max(8 * int(self.elements[0]), budget)

    def cheap_sizes(self) -> Sizes:
        """Returns sizes at which a run costs a small part of the example's, or the example's if that is cheap.

        Each long axis shrinks to about a third, and to an odd size.
        """
        sizes = dict(self.axes.example)
        if self.elements[0] > _CHEAP_ELEMENTS:
            for name, size in self.axes.example.items():
                if size > 48:
                    sizes[name] = (size // 3) | 1
        return sizes

    def nearest(self, mask: Mask, target: Sizes) -> Sizes | None:
        """Returns the point in the mask that is closest to the target by ratio. Near ties go to the cheaper point."""
        if not mask.any():
            return None
        rows = self.rows[mask]
        ratios = (rows + 0.5) / (self._row(target) + 0.5)  # the halves allow for sizes of 0
        distance = np.abs(np.log(ratios)).sum(axis=1)
        score = distance + 0.01 * np.log(self.elements[mask] + 1)
        return dict(zip(self.names, rows[score.argmin()].tolist()))

    def add_point(self, sizes: Sizes, neighbours: bool = True) -> None:
        """Adds a point and, with `neighbours`, points that differ from it in one axis.

        That axis takes the small sizes, those near any size of the point, and those near the constants seen so far.
        """
        row = self._row(sizes)
        blocks = [row[None]]
        if neighbours:
            small = np.arange(1, 34)
            nearby = [size + np.arange(-4, 5) for size in row]
            blocks.append(_vary_each_axis(row, np.concatenate([small, *nearby, _around(self._constants)])))
        self._add(blocks)

    def add_counterexample(self, sizes: Sizes) -> None:
        """Adds a point from the solver, which may be larger than any that is sampled."""
        self._append(self._row(sizes)[None])

    def add_points_around(self, tests: Iterable[Sym], anchor: Sizes) -> None:
        """Adds points that tell the outcomes of these conditions apart, starting from the sizes `anchor`.

        These are points around each constant in them, and on both sides of where each comparison changes its outcome.
        """
        conditions = [
            test for test in tests if isinstance(test, Expr) and not test.data_dependent and test not in self._studied
        ]
        self._studied.update(conditions)
        new_constants = _constants_in(conditions) - self._constants
        self._constants |= new_constants

        row = self._row(anchor)
        sizes = _around(new_constants)
        all_axes_equal = np.repeat(sizes[:, None], len(self.names), axis=1)
        blocks = [_vary_each_axis(row, sizes), all_axes_equal]

        starts = np.concatenate([row[None], self.rows[1 : 1 + _BISECTION_STARTS]])
        for condition in conditions:
            for part in expr.subexpressions(condition):
                is_comparison = isinstance(part, Expr) and part.op in ("eq", "lt", "le")
                if is_comparison and not self._is_well_sampled(part):
                    blocks.append(self._crossings(part, starts))
        self._add(blocks)

    def _is_well_sampled(self, comparison: Expr) -> bool:
        """Whether both outcomes are common among the points, or it is an equality that holds at all of them."""
        share_true = self.values(comparison).mean()
        return bool(0.2 < share_true < 0.8) or (comparison.op == "eq" and share_true == 1)

    def _crossings(self, comparison: Expr, starts: Rows) -> Rows:
        """Finds points around where the two sides of a comparison cross.

        There is one bisection for each start and each axis in the comparison, over the whole range of that axis.
        All of them run at once, each in a row of its own.
        """
        columns = [self.names.index(name) for name in sorted(expr.axis_names(comparison))]
        is_moving = np.repeat(np.eye(len(self.names), dtype=bool)[columns], len(starts), axis=0)
        starts = np.tile(starts, (len(columns), 1))
        low = np.where(is_moving, self._lowest, starts)
        high = np.where(is_moving, self._highest, starts)

        low_sign = self._sign_of_difference(comparison, low)
        crosses = self._sign_of_difference(comparison, high) != low_sign
        low = low[crosses]
        high = high[crosses]
        low_sign = low_sign[crosses]

        while (high - low > 1).any():
            middle = (low + high) // 2
            is_before_crossing = (self._sign_of_difference(comparison, middle) == low_sign)[:, None]
            low = np.where(is_before_crossing, middle, low)
            high = np.where(is_before_crossing, high, middle)
        # The two sides may be equal at `high`, so the next size is needed as well.
        return np.concatenate([low, high, high + is_moving[crosses]])

    def _sign_of_difference(self, comparison: Expr, rows: Rows) -> NDArray[Any]:
        evaluate = self._evaluator_for(rows)
        left, right = comparison.args
        return np.broadcast_to(np.sign(evaluate(left) - evaluate(right)), len(rows))

    def _row(self, sizes: Sizes) -> Rows:
        return np.array([sizes[name] for name in self.names], np.int64)

    def _corners(self, example: Rows) -> Rows:
        """Returns the points at which each axis has its lowest size, its highest, or the example's."""
        choices = zip(self._lowest, example, self._highest)
        corners = list(itertools.islice(itertools.product(*choices), _MAX_CORNERS))
        return np.array(corners, np.int64).reshape(len(corners), len(self.names))

    def _add(self, blocks: list[Rows]) -> None:
        """Appends those of the points that are new, within the bounds of the axes, and not absurdly large."""
        added = np.concatenate(blocks)
        added = added[((added >= self._lowest) & (added <= self._highest)).all(axis=1)]
        added = added[self._count_elements(added) < MAX_ELEMENTS]
        self._append(added)

    def _append(self, added: Rows) -> None:
        """Appends the first of each new point, in order. If there is none, all that has been evaluated is kept."""
        hashes, first_indices = np.unique(_hashes_of(added), return_index=True)
        positions = np.searchsorted(self._sorted_hashes, hashes)
        is_new = self._sorted_hashes.take(positions, mode="clip") != hashes
        if not is_new.any():
            return
        new_rows = added[np.sort(first_indices[is_new])]
        self.rows = np.concatenate([self.rows, new_rows])
        self.elements = np.concatenate([self.elements, self._count_elements(new_rows)])
        self._sorted_hashes = np.insert(self._sorted_hashes, positions[is_new], hashes[is_new])
        self._evaluate = self._evaluator_for(self.rows)

    def _evaluator_for(self, rows: Rows) -> Evaluator:
        columns = rows.T.copy()  # contiguous, for speed
        return Evaluator(dict(zip(self.names, columns)))

    def _count_elements(self, rows: Rows) -> NDArray[np.float64]:
        """Counts the elements of all inputs at each point, in floats, since integers could overflow."""
        sizes = dict(zip(self.names, rows.T.astype(np.float64)))
        counts = [math.prod(self.axes.shape(name, shape, sizes)) for name, shape in self.shapes.items()]
        return np.asarray(sum(counts, np.zeros(len(rows))))


def _random_points(example: Rows) -> Rows:
    """Returns random points, from families that meet the conditions which real models have."""
    random = np.random.default_rng(0)
    shape = (_POINTS_PER_FAMILY, len(example))
    one_per_point = (_POINTS_PER_FAMILY, 1)

    scaled_example = np.rint(example * 2.0 ** random.uniform(-2, 1.5, shape)).astype(np.int64)
    near_example = scaled_example + random.integers(0, 3, shape)
    stride = 2 ** random.integers(1, 8, one_per_point)
    tiny = random.integers(1, 9, shape)
    log_uniform = np.rint(2.0 ** random.uniform(0, 12, shape)).astype(np.int64)
    multiples = np.maximum(near_example // stride, 1) * stride
    around_multiples = stride * random.integers(1, 7, shape) + random.choice([-1, 0, 0, 0, 1], one_per_point)
    fractions_of_example = example * random.integers(1, 7, shape) // 2 ** random.integers(0, 3, shape)
    all_axes_equal = np.repeat(random.integers(1, 300, one_per_point), len(example), axis=1)
    pure = np.concatenate(
        [tiny, near_example, log_uniform, multiples, around_multiples, fractions_of_example, all_axes_equal]
    )

    # A condition often needs only some axes from a family, and the others tiny or as they are in the example.
    example_or_tiny = np.where(random.random(pure.shape) < 0.5, example, random.integers(1, 4, pure.shape))
    mixed = np.where(random.random(pure.shape) < 0.4, example_or_tiny, pure)
    return np.concatenate([pure, mixed])


def _vary_each_axis(row: Rows, sizes: Rows) -> Rows:
    """Returns the points that are `row` with one axis set to one of the sizes."""
    axis_count = len(row)
    points = np.tile(row, (axis_count, len(sizes), 1))
    for axis in range(axis_count):
        points[axis, :, axis] = sizes
    return points.reshape(axis_count * len(sizes), axis_count)


def _sweep_sizes() -> Rows:
    """Returns every small size, and then four large ones for each doubling, each with its successor."""
    large = np.rint(2.0 ** np.arange(10, 24.1, 0.25)).astype(np.int64)
    return np.concatenate([np.arange(_DENSE_SIZES), large, large + 1])


def _around(numbers: Iterable[int]) -> Rows:
    """Returns each number with the one before and the one after it."""
    return (np.array(sorted(numbers), np.int64)[:, None] + np.arange(-1, 2)).ravel()


def _constants_in(conditions: Iterable[Expr]) -> set[int]:
    """Returns the magnitudes of the constants in the conditions, where they could be sizes."""
    numbers = [part for part in expr.subexpressions(*conditions) if type(part) in (int, float)]
    return {abs(int(number)) for number in numbers if abs(number) < _MAX_SIZE}


def _hashes_of(rows: Rows) -> Rows:
    """Returns a 64-bit hash of each row. Comparing those is far faster than comparing rows."""
    multipliers = np.random.default_rng(1).integers(1, 2**62, rows.shape[1])
    return rows @ multipliers
