"""Finds every way in which one constructor fits the checkpoint, and how well the repo vouches for each.

The solver gives one fit, but the weights do not show every argument. So each seed gets a variant of that fit, with all
of the seed's values that the weights allow. The rest of its values are its contradictions:

    the fit       width=48  act="relu"
    train.py:8    width=48  act="gelu"      the variant has act="gelu", and no contradiction
    small.yaml    width=16  act="tanh"      the variant has act="tanh", and one

`decision.py` then takes train.py's word, as that call may have made this very checkpoint.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torchferry.discovery.building import Build, Builder
from torchferry.discovery.recipes import ArgumentPath, Recipe, Value, distinct
from torchferry.discovery.seeds import Seed
from torchferry.discovery.solver import Solver, numbers_in

#: If no seed fits as it is: how many are built in full in each step, and how many the solver starts from.
_SCREENING_BUILDS = 2
_MAX_FULL_BUILDS = 6
_MAX_STARTS = 3
#: The builds for a function, once something fits. It is most likely just another way to the same class.
_RIVAL_FACTORY_BUILDS = 30


@dataclass
class Fit:
    """A recipe that has every key and shape of the checkpoint."""

    build: Build
    solver: Solver
    seed: Seed
    #: The place in the repo whose values it has as far as the weights allow, or None for the defaults.
    where: str | None
    contradictions: int


@dataclass
class Outcome:
    """What came of comparing one constructor with the checkpoint."""

    fits: list[Fit]
    #: The build that came nearest, or one that failed.
    nearest: Build


class Fitter:
    """The search for one constructor, in two steps. The first is cheap, and ranks it among the other candidates."""

    def __init__(self, model: str, seeds: Sequence[Seed], solver: Solver) -> None:
        self._model = model
        self._seeds = seeds
        self._solver = solver
        self._builds: list[Build] = []

    def screen(self) -> Outcome:
        """Builds the seeds as they are."""
        builder = self._solver.builder
        recipes = [seed.recipe(self._model) for seed in self._seeds]
        recipes.sort(key=lambda recipe: -_affinity(recipe, builder))
        expected = set(builder.saved.shapes.values())
        self._builds = [builder.build(recipe, expected) for recipe in recipes]
        solutions = [build for build in self._builds if build.distance == (0, 0)]
        if not solutions:
            self._build_in_full(_SCREENING_BUILDS)
        return self._outcome(solutions)

    def solve(self, known: Fit | None) -> Outcome:
        """`known` is another constructor's fit. This one then gets less effort, but may borrow its values."""
        builder = self._solver.builder
        is_rival = known is not None
        if known is not None:
            nearest = min(self._builds, key=lambda build: build.distance)
            self._builds.append(builder.build(_with_borrowed_values(nearest.recipe, known.build)))
        if not is_rival:
            self._build_in_full(_MAX_FULL_BUILDS)
        elif not isinstance(builder.constructor, type):
            self._solver.max_builds = builder.count + _RIVAL_FACTORY_BUILDS
        starts: dict[tuple[object, ...], Build] = {}
        for build in sorted(self._builds, key=lambda build: build.distance):
            if build.misfit or build.error:
                starts.setdefault((build.distance, build.error), build)
        for start in list(starts.values())[: 1 if is_rival else _MAX_STARTS]:
            end = self._solver.solve(start, needs_all_names=is_rival)
            self._builds.append(end)
            if end.fits:
                return self._outcome([end, *self._solver.other_solutions(start, end)])
        return self._outcome([])

    def _build_in_full(self, count: int) -> None:
        given_up = [index for index, build in enumerate(self._builds) if not build.misfit and not build.error]
        for index in given_up[:count]:
            self._builds[index] = self._solver.builder.build(self._builds[index].recipe)

    def _outcome(self, solutions: Sequence[Build]) -> Outcome:
        fits: list[Fit] = []
        for solution in solutions:
            if not any(fit.build.texts() == solution.texts() for fit in fits):
                fits += [fit for seed in self._seeds for fit in _variants(solution, seed, self._solver)]
        return Outcome(fits, min(self._builds, key=lambda build: (build.distance, build.error is None)))


def find_in_zoo(model: str, seed: Seed, solver: Solver) -> Outcome:
    """A zoo has a model for each depth and width, so only one that has the right keys is solved for."""
    build = solver.builder.build(seed.recipe(model), set(solver.builder.saved.shapes.values()))
    if build.misfit is not None and build.misfit.has_same_keys:
        build = solver.solve(build, needs_all_names=True)
    return Outcome([Fit(build, solver, seed, None, 0)] if build.fits else [], build)


def _with_borrowed_values(recipe: Recipe, lender: Build) -> Recipe:
    """A subclass or a factory mostly has the same names for the same arguments."""
    by_name = {path[-1].lower(): lender.recipe.values[path] for path in lender.arguments}
    for path, value in list(recipe.values.items()):
        lent = by_name.get(path[-1].lower(), value)
        if lent.text != value.text and value.source != "user" and lent.source != "default":
            recipe = recipe.with_guess(path, lent.data)
    return recipe


def _affinity(recipe: Recipe, builder: Builder) -> int:
    """How many of its whole numbers occur in the checkpoint, less those that do not."""
    sizes = set(builder.saved.features.values())
    numbers = [number.of(recipe) for path, value in recipe.values.items() for number in numbers_in(path, value.data)]
    return sum(1 if number in sizes else -1 for number in numbers if type(number) is int)


def _keeps_fit(solution: Build, recipe: Recipe, builder: Builder) -> Build | None:
    """The build of a recipe, if it fits as well as the solution does."""
    build = builder.build(recipe, set(solution.made))
    return build if build.distance <= solution.distance else None


def _variants(solution: Build, seed: Seed, solver: Solver) -> Iterator[Fit]:
    builder = solver.builder
    if seed.makers != solution.recipe.makers:
        return
    contradictions = 0
    allowed: dict[ArgumentPath, list[Value]] = {}
    for path in dict.fromkeys([*solution.arguments, *solution.read]):
        stated = distinct([value for value in seed.options.get(path, []) if value.source != "guess"])
        values = [value for value in stated if _keeps_fit(solution, solution.recipe.with_value(path, value), builder)]
        if values:
            allowed[path] = values
        elif stated or (seed.where is None and path in seed.options):  # having no default is no merit
            contradictions += 1

    # Each value was allowed alone. Two of them together may not be.
    first = solution
    for path, values in allowed.items():
        build = _keeps_fit(solution, first.recipe.with_value(path, values[0]), builder)
        contradictions += build is None
        first = build or first
    # The seed's fields that only `forward` reads come along too.
    unread = {path: values[0] for path, values in seed.options.items() if path not in first.arguments}
    unread = {path: value for path, value in unread.items() if path not in first.read}
    recipe = Recipe(first.recipe.model, {**first.recipe.values, **unread}, first.recipe.makers)
    first = _keeps_fit(solution, recipe, builder) or first

    yield Fit(first, solver, seed, seed.where, contradictions)
    for path, values in allowed.items():
        for value in values[1:]:
            build = _keeps_fit(solution, first.recipe.with_value(path, value), builder)
            if build is not None:
                yield Fit(build, solver, seed, value.where or seed.where, contradictions)
