"""Accounts for every guard: by a proof, by merging its sides, as a limit of PyTorch's own, or by a check in the file.

`Coverage` works on a sample of sizes. Wherever it finds that no point goes some way, it leaves an `Obligation`: to
show that no size at all does. Take a model that was traced at h=20, w=24:

    if h * w == 105 * 181:      # No point of the sample takes this side.
        y = y - self.dark

The solver finds h=105, w=181. That point joins the sample, the side becomes an unexplored path, and the explorer
traces it. For `if h % 2 == 2:` the solver finds a proof instead. If it can do neither, the file tests the condition
when it runs, and fails where it does not hold.

Invariant: once `attempt_proofs` finds no counterexample, every valid size is covered by a trace, or makes PyTorch
raise, or breaks one of the conditions that the file checks.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from torchferry.capture.paths.coverage import Coverage, Obligation, UnexploredPath
from torchferry.capture.paths.path_tree import Branch
from torchferry.capture.symbolic.guards import Guard
from torchferry.core.interface import GuardOutcome, Sizes
from torchferry.shapes import algebra as sym
from torchferry.shapes import expr
from torchferry.shapes.domain import Domain
from torchferry.shapes.expr import Sym
from torchferry.shapes.solver import Verdict

#: A guard may be met on several paths. The one that says the most about the file is reported.
_OUTCOMES_BY_WEIGHT = ["proved", "limit", "merged", "checked"]


@dataclass
class ProofAttempt:
    """What came of the obligations of one coverage."""

    #: Valid sizes that go where no point of the sample does.
    counterexamples: list[Sizes] = field(default_factory=list)
    undecided: list[Obligation] = field(default_factory=list)


def other_sizes_on(paths: Iterable[UnexploredPath], failed_sizes: Iterable[Sizes], domain: Domain) -> list[Obligation]:
    """PyTorch has rejected every point of these paths, which says nothing about their other sizes."""
    failed = [_condition_for_point(domain, sizes) for sizes in failed_sizes]
    is_untried = sym.negate(sym.any_of(*failed))
    return [Obligation(sym.all_of(*path.facts, is_untried), (), path.branch) for path in paths]


def _condition_for_point(domain: Domain, sizes: Sizes) -> Sym:
    return sym.all_of(*(sym.eq(domain.axes.symbol(name), size) for name, size in sizes.items()))


def attempt_proofs(coverage: Coverage, obligations: Iterable[Obligation]) -> ProofAttempt:
    domain = coverage.domain
    attempt = ProofAttempt()
    for obligation in obligations:
        answer = domain.solver.find(obligation.condition, obligation.facts)
        if answer is Verdict.IMPOSSIBLE:
            continue
        # A point that the sample has already cannot change the coverage, so asking again would never end.
        if isinstance(answer, Verdict) or domain.at(answer).any():
            attempt.undecided.append(obligation)
        else:
            attempt.counterexamples.append(answer)
    return attempt


def add_affordable_point(domain: Domain, path: UnexploredPath) -> bool:
    """For a path whose points are all too large to run, adds a smaller one. Returns whether the solver found one."""
    answer = domain.solver.find(sym.all_of(*path.facts), ())
    if isinstance(answer, Verdict) or domain.at(answer).any():
        return False
    if not domain.solver.is_affordable(answer):
        return False
    domain.add_counterexample(answer)
    return True


def run_time_check(obligation: Obligation, coverage: Coverage) -> Sym:
    """Returns the condition that the file must test in place of an undecided obligation."""
    if not coverage.domain.values(obligation.condition)[coverage.covered].any():
        return sym.negate(obligation.condition)
    # Sizes on other paths meet the condition, and must not fail.
    return sym.negate(sym.all_of(*obligation.facts, obligation.condition))


def guard_outcomes(coverage: Coverage, checked: Iterable[Branch | None], merged: Iterable[Guard]) -> list[GuardOutcome]:
    """Lists each guard once. The file tests `checked` at run time, and `merged` were dropped from the path tree."""
    found = [(branch.guard, outcome) for branch, outcome in coverage.outcomes]
    found += [(branch.guard, "checked") for branch in checked if branch is not None]
    found += [(guard, "merged") for guard in merged]
    outcomes: dict[tuple[str, str], str] = {}
    for guard, outcome in found:
        key = (guard.origin.place if guard.origin else "", _condition_text(guard))
        outcomes[key] = max(outcome, outcomes.get(key, outcome), key=_OUTCOMES_BY_WEIGHT.index)
    return [
        GuardOutcome(where=where or None, condition=condition, outcome=outcome)
        for (where, condition), outcome in outcomes.items()
    ]


def _condition_text(guard: Guard) -> str:
    """The guard as it held in the trace that met it first."""
    if guard.expression.kind is not bool:
        return f"{expr.to_text(guard.expression)} == {guard.value}"
    return expr.to_text(guard.expression if guard.value else sym.negate(guard.expression))
