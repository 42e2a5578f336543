"""Changes a recipe's arguments until the model has the checkpoint's keys and shapes.

It knows nothing of what an argument means. It doubles a number, sees which sizes follow, and solves for the saved ones:

    width=64      conv.weight is [256, 64]      the checkpoint has [192, 48]
    width=128     conv.weight is [512, 128]     so the sizes are linear in it
    width=48      fits

Other arguments get each of their other values in turn. A change is kept if it brings the layout nearer, and passes
over all the arguments are repeated until one changes nothing. The user's arguments are never changed.
"""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torchferry.discovery.building import Build, Builder
from torchferry.discovery.layouts import Layout, pattern_of
from torchferry.discovery.other_values import OTHER_GUESSES, first_guess
from torchferry.discovery.recipes import ArgumentPath, Recipe, Value

#: The most builds for one constructor, and the most seconds from one start.
_MAX_BUILDS = 1500
_MAX_SECONDS = 30
#: The most builds for getting a constructor to run at all.
_MAX_REPAIRS = 80
#: How many of the values that the sizes point to are tried for one number.
_MAX_ESTIMATES = 3
_ROUND_STEPS = (64, 32, 16, 8, 4, 2)
#: A longer list is data, such as anchors or a mean, or is taken whole from a config.
_MAX_LIST_NUMBERS = 24
#: With less than this share of the names in the keys in common, a class is not worth solving for.
_LEAST_SHARED_NAMES = 0.5
#: Nor is one that still has other names after a pass that left more than this share of the distance.
_MOST_DISTANCE_LEFT = 0.7


class Number(NamedTuple):
    """One number in a recipe: an argument, or an item of a list within one."""

    path: ArgumentPath
    indices: tuple[int, ...]

    def of(self, recipe: Recipe) -> Any:
        data = recipe.values[self.path].data
        for index in self.indices:
            data = data[index]
        return data

    def set(self, recipe: Recipe, number: float) -> Recipe:
        return recipe.with_guess(self.path, _replaced(recipe.values[self.path].data, self.indices, number))


def _replaced(data: Any, indices: tuple[int, ...], number: float) -> Any:
    if not indices:
        return number
    items = list(data)
    items[indices[0]] = _replaced(items[indices[0]], indices[1:], number)
    return type(data)(items)


def numbers_in(path: ArgumentPath, data: Any, indices: tuple[int, ...] = ()) -> list[Number]:
    if type(data) in (int, float):
        return [Number(path, indices)]
    if type(data) not in (list, tuple):
        return []
    found = [number for index, item in enumerate(data) for number in numbers_in(path, item, (*indices, index))]
    return found if len(found) <= _MAX_LIST_NUMBERS else []


def neighbors(number: float) -> list[float]:
    """Other values to try, in order. Doubling keeps a width divisible by whatever divided it."""
    if isinstance(number, float):
        return [2 * number, number / 2] if number else [0.1]
    return [other for other in dict.fromkeys([2 * number, number // 2, number + 1, 1]) if other > 0 and other != number]


class Solver:
    """The search for one constructor. `choices` gives the other values of an argument."""

    def __init__(self, builder: Builder, choices: Callable[[ArgumentPath, Value], Sequence[Value]]) -> None:
        self.builder = builder
        self.choices = choices
        self.max_builds = _MAX_BUILDS
        self._saved = builder.saved
        #: The patterns of the keys that each number was seen to change.
        self._effects: dict[Number, set[str]] = {}
        self._deadline = math.inf

    @property
    def is_exhausted(self) -> bool:
        return self.builder.count > self.max_builds or time.monotonic() > self._deadline

    def solve(self, start: Build, needs_all_names: bool) -> Build:
        """The nearest build that it finds. With `needs_all_names`, it gives up early on a class with other layers."""
        self._deadline = time.monotonic() + _MAX_SECONDS
        best = self._repaired(start) if start.error else start
        self._effects.clear()
        while best.layout is not None and best.distance != (0, 0) and not self.is_exhausted:
            before = best
            if self._has_enough_names(best, needs_all_names):
                best = self._copy_sizes(best)
            best = self._try_choices(best)
            if best.fits or not self._has_enough_names(best, needs_all_names):
                if best.fits and best is not before:
                    continue
                break
            best = self._try_lengths(best)
            best = self._solve_numbers(best)
            if best is before:
                best = self._try_pairs(best)
            is_slow = best.distance[0] > _MOST_DISTANCE_LEFT * before.distance[0]
            if best is before or (is_slow and best.layout and best.layout.names != self._saved.names):
                break
        return self._rounded(best) if best.fits else best

    def other_solutions(self, start: Build, solution: Build) -> Iterator[Build]:
        """Fits in which another number does the work of one that was changed: 48 is 3 * 4 ** 2, and 12 * 2 ** 2."""
        for changed in self._numbers(solution):
            if changed not in self._numbers(start) or changed.of(start.recipe) == changed.of(solution.recipe):
                continue
            undone = self.builder.build(changed.set(solution.recipe, changed.of(start.recipe)))
            if undone.layout is None or undone.fits:
                continue
            wrong = _changed_patterns(undone.layout, self._saved)
            for number in self._numbers(undone):
                if number != changed and wrong <= self._effects_of(number, solution) and not self.is_exhausted:
                    other = self._solve_number(number, undone)
                    if other.fits:
                        yield other

    def _has_enough_names(self, build: Build, needs_all: bool) -> bool:
        assert build.layout is not None
        names = build.layout.names
        if needs_all and self._saved.layers and build.layout.layer_names - names != self._saved.layer_names - names:
            return False
        share = len(names & self._saved.names) / len(names | self._saved.names)
        return share >= (1 if needs_all else _LEAST_SHARED_NAMES)

    def _free(self, build: Build) -> list[ArgumentPath]:
        return [path for path in build.arguments if build.recipe.values[path].source != "user"]

    def _numbers(self, build: Build) -> list[Number]:
        return [number for path in self._free(build) for number in numbers_in(path, build.recipe.values[path].data)]

    def _nearest(self, best: Build, recipes: Iterable[Recipe]) -> Build:
        for recipe in recipes:
            if best.distance == (0, 0) or self.is_exhausted:
                break
            build = self.builder.build(recipe)
            if build.distance < best.distance:
                best = build
        return best

    # Getting a constructor to run

    def _repaired(self, start: Build) -> Build:
        """Changes one argument at a time, and goes on from each change that leads to another error than before."""
        limit = self.builder.count + _MAX_REPAIRS
        errors = {start.error}
        pending = [start]
        while pending:
            failed = pending.pop(0)
            for recipe in self._repairs(failed):
                if self.builder.count > limit or self.is_exhausted:
                    return start
                build = self.builder.build(recipe)
                if build.misfit is not None:
                    return build
                if build.error not in errors:
                    errors.add(build.error)
                    pending.append(build)
                    if len(build.made) > len(failed.made) or len(build.read) > len(failed.read):
                        pending = [build, *pending[:-1], failed]
                        break
        return start

    def _repairs(self, failed: Build) -> Iterator[Recipe]:
        recipe = failed.recipe
        last_read = next(reversed(failed.read), None)
        if last_read and not any(path[: len(last_read)] == last_read for path in recipe.values):
            yield recipe.with_guess(last_read, first_guess(last_read[-1]))
        free = self._free(failed)
        for path in sorted(free, key=lambda path: recipe.values[path].source != "guess"):
            for value in self.choices(path, recipe.values[path]):
                yield recipe.with_value(path, value)
        for data in OTHER_GUESSES:
            for path in free:
                if recipe.values[path].source == "guess":
                    yield recipe.with_guess(path, data)

    # Arguments that are no numbers

    def _try_choices(self, best: Build) -> Build:
        for path in self._free(best):
            assert best.misfit is not None
            value = best.recipe.values[path]
            if best.misfit.has_same_keys and type(value.data) is not str and not best.fits:
                continue  # the numbers come first, and `_try_pairs` has these after all
            nearer = self._nearest(best, [best.recipe.with_value(path, other) for other in self.choices(path, value)])
            if nearer is not best:
                self._effects.clear()
            best = nearer
        return best

    def _try_lengths(self, best: Build) -> Build:
        """Lists of one length, such as depths and heads, have an item for each stage. They must change together."""
        assert best.layout is not None
        lists = collections.defaultdict(list)
        for path in self._free(best):
            data = best.recipe.values[path].data
            if type(data) in (list, tuple) and data:
                lists[len(data)].append(path)
        if best.misfit is None or best.misfit.has_same_keys:
            return best
        counts = {pair for feature, pair in best.layout.differences(self._saved).items() if feature.axis < 0}
        for length, paths in lists.items():
            lengths = {length + want - have for have, want in counts if abs(have - length) <= 1} | {
                length + 1,
                length - 1,
            }
            groups = [paths, *([path] for path in paths if len(paths) > 1)]
            recipes = [_resized(best.recipe, group, new) for new in sorted(lengths) if new > 0 for group in groups]
            nearer = self._nearest(best, recipes)
            if nearer is not best:
                self._effects.clear()
            best = nearer
        return best

    def _try_pairs(self, best: Build) -> Build:
        """The last resort: takes a choice even if it is no nearer, and sees whether the numbers then make up for it."""
        assert best.layout is not None
        for path in self._free(best):
            value = best.recipe.values[path]
            others = list(self.choices(path, value))
            if value.data is None:
                others += [Value(want, "guess") for _, want in _commonest_changes(best.layout, self._saved)]
            for other in others:
                build = self.builder.build(best.recipe.with_value(path, other))
                if self.is_exhausted:
                    return best
                if build.layout is not None and build.layout.shapes != best.layout.shapes:
                    build = self._copy_sizes(build)
                    if build.distance < best.distance:
                        return build
        return best

    # Numbers

    def _copy_sizes(self, best: Build) -> Build:
        """The cheap case: a number that equals a wrong size is set to the saved one."""
        for number in self._numbers(best):
            assert best.layout is not None
            current = number.of(best.recipe)
            if type(current) is int and not best.fits and self._may_help(number, best):
                wanted = [want for have, want in _commonest_changes(best.layout, self._saved, current)]
                best = self._set_number(number, best, wanted)
        return best

    def _solve_numbers(self, best: Build) -> Build:
        for number in self._numbers(best):
            if not best.fits and not self.is_exhausted and self._may_help(number, best):
                best = self._solve_number(number, best)
        return best

    def _rounded(self, solution: Build) -> Build:
        """Images of 96 to 111 pixels all make 6 patches of 16. The roundest number is the one that people choose."""
        for number in self._numbers(solution):
            current = number.of(solution.recipe)
            if type(current) is not int or solution.recipe.values[number.path].source != "guess":
                continue
            steps = [step for step in _ROUND_STEPS if current % step and step < current]
            rounder = [start for step in steps for start in (current - current % step, current + -current % step)]
            if rounder and any(self._keeps_fit(number, solution, current + change) for change in (-1, 1)):
                solution = next(filter(None, (self._keeps_fit(number, solution, new) for new in rounder)), solution)
        return solution

    def _keeps_fit(self, number: Number, solution: Build, new: int) -> Build | None:
        build = self.builder.build(number.set(solution.recipe, new), set(solution.made))
        return build if build.distance <= solution.distance else None

    def _may_help(self, number: Number, build: Build) -> bool:
        assert build.layout is not None
        effects = self._effects.get(number)
        return effects is None or not effects.isdisjoint(_changed_patterns(build.layout, self._saved))

    def _effects_of(self, number: Number, build: Build) -> set[str]:
        if number not in self._effects:
            self._probe(number, build)
        return self._effects[number]

    def _probe(self, number: Number, build: Build) -> Build | None:
        """Builds with another value of the number, and notes what that changes."""
        assert build.layout is not None
        self._effects[number] = set()
        for other in neighbors(number.of(build.recipe)):
            probe = self.builder.build(number.set(build.recipe, other))
            if probe.layout is not None:
                self._effects[number] = _changed_patterns(build.layout, probe.layout)
                return probe
        return None

    def _solve_number(self, number: Number, best: Build) -> Build:
        probe = self._probe(number, best)
        if probe is None or probe.layout is None or best.layout is None:
            return best
        current = number.of(best.recipe)
        wrong = best.layout.differences(self._saved)
        votes: collections.Counter[float] = collections.Counter()
        for feature, (have, probed) in best.layout.differences(probe.layout).items():
            if feature in wrong:
                votes.update(_estimates((current, have), (number.of(probe.recipe), probed), wrong[feature][1]))
        estimates = [estimate for estimate, _ in votes.most_common(_MAX_ESTIMATES)]
        if type(current) is int and best.layout.shapes.keys() != probe.layout.shapes.keys():
            estimates += [current - 1, current + 1]  # a count of layers need not be a smooth function of it
        solved = self._set_number(number, best, estimates)
        return min(solved, probe, key=lambda build: build.distance)

    def _set_number(self, number: Number, start: Build, wanted: Iterable[float]) -> Build:
        best = start
        for new in wanted:
            if best.fits or self.is_exhausted:
                break
            build = self.builder.build(number.set(start.recipe, new))
            if build.error:
                build = self._nearest(build, self._with_new_divisors(start, number, new))
            if build.distance < best.distance:
                best = build
        return best

    def _with_new_divisors(self, start: Build, number: Number, new: float) -> Iterator[Recipe]:
        """A constructor rejects a width that its heads or groups do not divide, so those change with it."""
        old = number.of(start.recipe)
        if type(old) is not int or type(new) is not int:
            return
        recipe = number.set(start.recipe, new)
        others = {other: other.of(recipe) for other in self._numbers(start) if other != number}
        divisors = {other: size for other, size in others.items() if type(size) is int and size > 1 and not old % size}
        divisors = {other: size for other, size in divisors.items() if new % size}
        together = recipe
        for other, size in divisors.items():
            together = other.set(together, math.gcd(size, new))
            yield other.set(recipe, math.gcd(size, new))
        yield together
        # Two arguments may also have to be equal.
        yield from (other.set(recipe, new) for other, size in others.items() if size == old)


def _resized(recipe: Recipe, paths: Sequence[ArgumentPath], length: int) -> Recipe:
    for path in paths:
        data = recipe.values[path].data
        recipe = recipe.with_guess(path, data[:length] + data[-1:] * (length - len(data)))
    return recipe


def _changed_patterns(first: Layout, second: Layout) -> set[str]:
    return {pattern_of(key) for key, _ in first.shapes.items() ^ second.shapes.items()}


def _commonest_changes(built: Layout, saved: Layout, size: int | None = None) -> list[tuple[int, int]]:
    """Pairs of a wrong size and the saved one, for all wrong sizes or for one."""
    changes = collections.Counter(pair for pair in built.differences(saved).values() if size in (None, pair[0]))
    return [pair for pair, _ in changes.most_common(_MAX_ESTIMATES - 1)]


def _estimates(first: tuple[float, int], second: tuple[float, int], wanted: int) -> set[float]:
    """The values that give the wanted size, if it is linear in the number, its square, or a power with it as exponent.

    `first` and `second` are each a value of the number, and the size that it gave.
    """
    estimates = set()
    scales: list[Callable[[float], float]] = [float, math.sqrt, math.log]
    for scale in scales:
        if min(first[1], second[1], wanted) < 1:
            continue
        slope = (second[0] - first[0]) / (scale(second[1]) - scale(first[1]))
        estimate = first[0] + slope * (scale(wanted) - scale(first[1]))
        if isinstance(first[0], float) and scale is float:
            estimates |= {round(estimate, 2), round(estimate, 6)}
        elif abs(estimate - round(estimate)) < 0.01 or scale is float:
            estimates.add(type(first[0])(round(estimate)))
    return {estimate for estimate in estimates if estimate > 0 and estimate != first[0]}
