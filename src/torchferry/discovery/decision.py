"""Chooses among the recipes that fit, or refuses to, and says where each argument of the choice came from.

Fitting every key and shape is not enough: an activation, a residual connection or the number of heads leaves no trace
in the weights. Three things narrow the fits down, in this order:

1. The paths of the layers without weights, if the checkpoint has kept them.
2. The repo's word. Within one class, the calls and configs that the weights contradict least are the ones that count.
3. A run of each. If those that are left give other outputs, the user has to choose.
"""

from __future__ import annotations

import inspect
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from torchferry.core.errors import list_briefly
from torchferry.core.result import DiscoveredArgument
from torchferry.discovery.fits import Fit
from torchferry.discovery.recipes import ArgumentPath, Recipe, Value, distinct, is_literal
from torchferry.discovery.solver import neighbors, numbers_in
from torchferry.discovery.trials import Trial, Trials

#: If the weights contradict every call, none made this checkpoint, and one more contradiction is no reason to drop one.
_CONTRADICTION_MARGIN = 1
#: The CPU seconds for seeing which arguments change the outputs. Those that are left are reported as if they did.
_REVIEW_SECONDS = 4
#: How many other values of one argument are run.
_MAX_RUNS_PER_ARGUMENT = 3


@dataclass
class Choice:
    """A model as the options of a command."""

    model: str
    arguments: list[str]
    #: The place in the repo that it is from, with the arguments that are not from there.
    where: str | None


class Undecided(Exception):
    """The weights fit several models that compute different things."""

    def __init__(self, message: str, choices: list[Choice]) -> None:
        super().__init__(message)
        self.choices = choices


@dataclass
class Decision:
    """The model that the search settled on, with where each argument came from, and what is still in doubt."""

    choice: Choice
    arguments: list[DiscoveredArgument]
    warnings: list[str]


def decide(fits: Sequence[Fit], trials: Trials) -> Decision:
    """Raises `Undecided`."""
    exact = [fit for fit in fits if fit.build.distance == (0, 0)]
    fits = sorted(exact or fits, key=_preference)
    by_kind: dict[str, list[Fit]] = {}
    for fit in fits:
        by_kind.setdefault(fit.build.kind, []).append(fit)
    contenders = _contenders(by_kind, trials)
    chosen = contenders[0]
    _check_agreement(contenders, trials)

    review = _Review(chosen, fits, trials)
    arguments = review.arguments()
    warnings = list(_warnings(chosen, contenders, by_kind, trials))
    open_arguments = [_describe(each) for each in arguments if review.is_open(each)]
    if open_arguments:
        warnings.append(
            f"The weights do not show {', '.join(open_arguments)}. Other values may change the outputs, so set any "
            "that was different in training with --arg."
        )
    return Decision(_as_choice(chosen, chosen.build.recipe, _run(chosen, trials)), arguments, warnings)


def _preference(fit: Fit) -> tuple[int, bool, int]:
    """Among equals the first stays first, which is the candidate that looked likeliest."""
    return fit.contradictions, fit.where is None, fit.build.distance[1]


def _run(fit: Fit, trials: Trials) -> Trial:
    return trials.run(fit.build.recipe, fit.solver.builder)


def _contenders(by_kind: dict[str, list[Fit]], trials: Trials) -> list[Fit]:
    """The fits that may be the model, the likeliest first. One that cannot be run counts only if none can."""
    vouched = [fit for fits in by_kind.values() for fit in _best_vouched(_distinct_fits(fits), trials)]
    vouched.sort(key=lambda fit: (fit.build.base_count, _preference(fit)))  # a class goes before its subclass
    if vouched:
        return vouched
    return [fit for fits in by_kind.values() for fit in _best_vouched(_distinct_fits(fits), None)]


def _distinct_fits(fits: Sequence[Fit]) -> list[Fit]:
    by_values: dict[tuple[object, ...], Fit] = {}
    for fit in fits:
        by_values.setdefault((fit.where is None, fit.build.recipe.model, *fit.build.texts().items()), fit)
    return list(by_values.values())


def _best_vouched(fits: Sequence[Fit], trials: Trials | None) -> list[Fit]:
    """`fits` are of one class, in order. The defaults count if the weights suit them better than any call."""

    def first_that_runs(group: list[Fit]) -> Fit | None:
        return next((fit for fit in group if trials is None or not _run(fit, trials).error), None)

    vouched = [fit for fit in fits if fit.where is not None]
    defaults = [fit for fit in fits if fit.where is None]
    best = first_that_runs(vouched)
    if best is None:
        best = first_that_runs(defaults)
        vouched = defaults
    if best is None:
        return []
    most = best.contradictions + (_CONTRADICTION_MARGIN if best.contradictions else 0)
    close = [fit for fit in vouched[vouched.index(best) :] if fit.contradictions <= most]
    better = [fit for fit in defaults if fit.contradictions < best.contradictions]
    return close + [fit for fit in better if first_that_runs([fit])]


def _check_agreement(contenders: Sequence[Fit], trials: Trials) -> None:
    first = contenders[0]
    reference = _run(first, trials)
    rivals: list[Fit] = []
    for fit in contenders[1:]:
        if _is_same_call(fit, first):
            continue
        if rivals:  # The answer is known, and a run of each of the rest would only shorten the list.
            rivals.append(fit)
            continue
        trial = _run(fit, trials)
        if trial.error and not reference.error:  # another stride may need another size of input
            if trials.has_own_input(fit.build.recipe, fit.solver.builder):
                rivals.append(fit)
        elif reference.error or not trial.agrees_with(reference):
            rivals.append(fit)
    if not rivals:
        return
    fits = [first, *rivals]
    message = "The weights fit several models, which compute different things."
    if rivals[0].build.recipe.model == first.build.recipe.model:
        differing = first.build.texts().items() ^ rivals[0].build.texts().items()
        names = list_briefly(sorted({".".join(path) for path, _ in differing}))
        message = f"The weights do not show {names}, and the repo's own calls and configs do not settle that."
    if reference.error:
        message += f" They could not be compared, as none ran. {reference.error} Pass --input."
    raise Undecided(message, [_as_choice(fit, fit.build.recipe, reference) for fit in fits])


def _is_same_call(first: Fit, second: Fit) -> bool:
    return first.build.recipe.model == second.build.recipe.model and first.build.texts() == second.build.texts()


def _warnings(chosen: Fit, contenders: Sequence[Fit], by_kind: dict[str, list[Fit]], trials: Trials) -> Iterator[str]:
    kinds = {fit.build.kind for fit in contenders}
    twins = {fit.build.recipe.model: None for fit in contenders if fit.build.kind != chosen.build.kind}
    if twins:
        yield f"The weights also fit {list_briefly(twins)}, with the same outputs on the one input that was compared."
    for kind, (fit, *_) in by_kind.items():
        if kind not in kinds:
            yield f"The weights also fit {fit.build.recipe.model}, which could not be run. {_run(fit, trials).error}"
    assert chosen.build.misfit is not None
    if chosen.build.misfit.other_layers:
        yield (
            "The model that was saved differs from this one in layers that have no weights: "
            f"{list_briefly(chosen.build.misfit.other_layers)}. The code may have changed since."
        )


def _describe(argument: DiscoveredArgument) -> str:
    return f"{argument['name']}={argument['value']} ({argument['where'] or 'a ' + argument['source']})"


def _as_choice(fit: Fit, recipe: Recipe, trial: Trial) -> Choice:
    """Leaves out the arguments that equal their defaults, and the fields of a config that the model has no use for."""
    parameters = inspect.signature(fit.solver.builder.constructor).parameters
    defaults: dict[ArgumentPath, str] = {
        (name,): repr(each.default) for name, each in parameters.items() if is_literal(each.default)
    }
    used = {*fit.build.arguments, *trial.read}
    values = {path: value for path, value in recipe.values.items() if path in used and defaults.get(path) != value.text}
    return Choice(recipe.model, replace(recipe, values=values).argument_texts(), _citation(fit, recipe, used))


def _citation(fit: Fit, recipe: Recipe, used: Collection[ArgumentPath]) -> str | None:
    """Says where the arguments are from, as in `train.py:8, with act from small.yaml, except for width, depth`."""
    if fit.where is None:
        return None
    from_settings = []
    from_elsewhere = []
    for path, value in recipe.values.items():
        if path not in used:
            continue
        stated = [each for each in fit.seed.options.get(path, []) if each.source != "guess" and each.text == value.text]
        if not stated:
            from_elsewhere.append(".".join(path))
        elif stated[0].where == fit.where:
            from_settings.append(".".join(path))

    place = fit.seed.call or fit.where
    parts = [place]
    if from_settings and place != fit.where:
        parts.append(f"with {list_briefly(from_settings)} from {fit.where}")
    if from_elsewhere:
        parts.append(f"except for {list_briefly(from_elsewhere)}")
    return ", ".join(parts)


class _Review:
    """Tries other values for each argument of the chosen fit, to see what the weights show and what matters."""

    def __init__(self, chosen: Fit, fits: Sequence[Fit], trials: Trials) -> None:
        self._chosen = chosen
        self._recipe = chosen.build.recipe
        self._builder = chosen.solver.builder
        self._siblings = [fit.build.recipe for fit in fits if fit.build.recipe.model == self._recipe.model]
        self._trials = trials
        self._reference = _run(chosen, trials)
        #: The names of the arguments for which the constructor rejected every other value that was tried.
        self._forced: set[str] = set()
        self._seconds_left = float(_REVIEW_SECONDS)
        trials.activate(self._recipe.model)

    def arguments(self) -> list[DiscoveredArgument]:
        read = self._chosen.build.read | self._reference.read
        paths = [path for path in self._recipe.values if path in read or not self._recipe.is_in_config(path)]
        return [self._argument(path) for path in paths]

    def is_open(self, argument: DiscoveredArgument) -> bool:
        """Whether training may have had another value, which gives other outputs."""
        if argument["changes_outputs"] is False or argument["name"] in self._forced:
            return False
        if argument["source"] == "checkpoint":
            return any(
                value.is_by_name for path, value in self._recipe.values.items() if ".".join(path) == argument["name"]
            )
        return argument["source"] in ("repo", "default", "guess")

    def _argument(self, path: ArgumentPath) -> DiscoveredArgument:
        value = self._recipe.values[path]
        argument = DiscoveredArgument(
            name=".".join(path), value=value.text, source=value.source, where=value.where, changes_outputs=None
        )
        if value.source == "user":
            return argument
        allowed, is_tested = self._allowed_values(path, value)
        if is_tested and not allowed:
            argument.update({"source": "weights", "where": None})
        elif value.source == "guess":
            argument["changes_outputs"] = self._check_guess(path, allowed)
        elif (value.source != "checkpoint" or value.is_by_name) and self._seconds_left > 0:
            start = time.process_time()
            argument["changes_outputs"] = self._changes_outputs(allowed)
            self._seconds_left -= time.process_time() - start
        return argument

    def _allowed_values(self, path: ArgumentPath, value: Value) -> tuple[list[Recipe], bool]:
        """The recipes with another value that fit as well, and whether any other value could be built at all."""
        stated = [recipe.values[path] for recipe in self._siblings if path in recipe.values]
        others = distinct([value, *stated, *self._chosen.solver.choices(path, value)])[1:]
        groups = [[self._recipe.with_value(path, other)] for other in others]
        numbers = numbers_in(path, value.data)
        if not numbers and type(value.data) in (list, tuple):
            groups.append([self._recipe.with_guess(path, value.data[::-1] + value.data[:1])])
        for number in numbers:  # in a list of (width, stride), the weights show the first number and not the second
            groups.append([number.set(self._recipe, other) for other in neighbors(number.of(self._recipe))])
        allowed = []
        is_tested = False
        for group in groups:
            builds = (self._builder.build(recipe, set(self._chosen.build.made)) for recipe in group)
            build = next((build for build in builds if not build.error), None)
            is_tested |= build is not None
            if build is not None and build.distance <= self._chosen.build.distance:
                allowed.append(build.recipe)
            if len(allowed) >= _MAX_RUNS_PER_ARGUMENT:
                break
        if groups and not is_tested:
            self._forced.add(".".join(path))
        return allowed, is_tested

    def _changes_outputs(self, recipes: Sequence[Recipe]) -> bool | None:
        """None if no other value could be run."""
        verdict = None
        for recipe in recipes[:_MAX_RUNS_PER_ARGUMENT]:
            trial = self._trials.run(recipe, self._builder, may_infer=False)
            if trial.error or self._reference.error:
                continue
            if not trial.agrees_with(self._reference):
                return True
            verdict = False
        return verdict

    def _check_guess(self, path: ArgumentPath, allowed: Sequence[Recipe]) -> bool | None:
        """A value that nobody stated, and that the weights do not show, must not matter."""
        verdict = self._changes_outputs(allowed)
        if verdict or (allowed and self._reference.error):
            name = ".".join(path)
            message = (
                f"The weights fit {self._recipe.model}, but neither they nor the repo say what {name} was, and it "
                f"changes the outputs. Add --arg {name}=VALUE. These are only examples."
            )
            recipes = [self._recipe, *allowed[:_MAX_RUNS_PER_ARGUMENT]]
            choices = [replace(_as_choice(self._chosen, recipe, self._reference), where=None) for recipe in recipes]
            raise Undecided(message, choices)
        return verdict
