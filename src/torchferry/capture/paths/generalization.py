"""Ends an exploration early, when the graph of one trace is right for all the others.

Branches in a row within one function multiply the paths, since only the return of a module joins them:

    for level in range(5):
        if h % 2: x = pad(x, h % 2)
        if w % 2: x = pad(x, w % 2)
        ...

That is 1,024 paths, too many to trace. But the trace that pads everywhere is right on all of them, because it pads by
zero wherever a size is even. That trace is accepted for every path, and its guards are dropped, once

- its graph covers that of every other trace so far (see `equivalence`), and
- each branch that still has an unexplored side is a test on sizes, and has been seen with both outcomes on some paths.

The remaining combinations of outcomes are not traced, so no later code may be able to tell them apart. A flag or a
count would let it, as in `if all([h % 2, w % 2, ...]):`. So only the guards of an `if` statement whose every assignment
has the form `x = f(x, ...)` or `x = x[...]` are dropped.
"""

from __future__ import annotations

import ast
import collections
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torchferry.capture.paths import path_tree
from torchferry.capture.paths.coverage import Coverage, UnexploredPath, condition_for
from torchferry.capture.paths.equivalence import covers
from torchferry.capture.paths.path_tree import Branch, PathSegment
from torchferry.capture.paths.region import Region
from torchferry.capture.symbolic.guards import CallFrame, Guard, ShapeConstraint
from torchferry.capture.symbolic.source_analysis import SourceFile, source_in
from torchferry.capture.trace import Trace
from torchferry.core.origin import Origin
from torchferry.shapes.domain import Domain


class Generalization(NamedTuple):
    """The trace that stands for all others, and a new path tree that holds only that trace."""

    trace: Trace
    root: PathSegment
    dropped_guards: list[Guard]


class _GuardSite(NamedTuple):
    """Identifies a guard across traces, whose expressions for it may differ: the nth guard at a line."""

    origin: Origin | None
    occurrence: int


def generalize(
    root: PathSegment, traces: Sequence[Trace], open_paths: Iterable[UnexploredPath], domain: Domain
) -> Generalization | None:
    """Finds the trace that can stand for all others, and removes from it the guards that then no longer matter.

    Only the trace with the most nodes is tried. If that does not qualify, nothing is changed and the result is None.
    """
    two_sided = {site for site in _sites_with_several_outcomes(traces) if _only_transforms(site.origin)}
    if not all(_can_be_skipped(path.branch, two_sided) for path in open_paths):
        return None
    general = max(traces, key=lambda trace: len(trace.nodes()))
    if not all(_covers_trace(general, other, domain) for other in traces if other is not general):
        return None
    dropped = [guard for site, guard in _guard_sites(general) if site in two_sided]
    _drop_guards(general, two_sided)
    return Generalization(general, _tree_of(general, root, domain), dropped)


def _guard_sites(trace: Trace) -> Iterator[tuple[_GuardSite, Guard]]:
    occurrences: collections.Counter[Origin | None] = collections.Counter()
    for guard in trace.guards():
        occurrences[guard.origin] += 1
        yield _GuardSite(guard.origin, occurrences[guard.origin]), guard


def _sites_with_several_outcomes(traces: Sequence[Trace]) -> set[_GuardSite]:
    seen = collections.defaultdict(set)
    for trace in traces:
        for site, guard in _guard_sites(trace):
            seen[site].add(guard.value)
    return {site for site, outcomes in seen.items() if len(outcomes) > 1}


def _only_transforms(where: Origin | None) -> bool:
    """Whether the line is in the test of an `if` statement that does nothing but pass variables through functions."""
    if where is None:
        return False
    return where.line in _lines_of_transforming_tests(source_in(where.file))


@functools.lru_cache(16)
def _lines_of_transforming_tests(source: SourceFile) -> set[int]:
    lines: set[int] = set()
    for node in source.nodes:
        if isinstance(node, ast.If) and _is_transform(node):
            lines.update(range(node.test.lineno, (node.test.end_lineno or node.test.lineno) + 1))
    return lines


def _is_transform(statement: ast.stmt) -> bool:
    match statement:
        case ast.If(test=test, body=body, orelse=orelse):
            assigns_in_test = any(isinstance(node, ast.NamedExpr) for node in ast.walk(test))
            return not assigns_in_test and all(map(_is_transform, body + orelse))
        case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call() | ast.Subscript() as value):
            return any(isinstance(node, ast.Name) and node.id == name for node in ast.walk(value))
    return False


def _can_be_skipped(branch: Branch, two_sided: set[_GuardSite]) -> bool:
    """Whether the branch is a test on sizes whose two sides have both been traced, if on other paths."""
    site = next(site for site, guard in _guard_sites(branch.first_trace) if guard is branch.guard)
    expression = branch.guard.expression
    return site in two_sided and expression.kind is bool and not expression.data_dependent


def _covers_trace(general: Trace, special: Trace, domain: Domain) -> bool:
    """Whether `general` computes the outputs of `special` at all the points that take the path of `special`."""
    if any(guard.expression.data_dependent for guard in special.guards()):
        return False
    mask = domain.everywhere()
    facts = []
    for check in special.checks():
        fact = check.test if isinstance(check, ShapeConstraint) else condition_for(check.expression, check.value)
        holds = domain.values(fact).astype(bool)
        if not holds[mask].all():
            facts.append(fact)
            mask &= holds
    return covers(general.outputs, special.outputs, Region(domain, mask, facts), general.resolver(), special.resolver())


def _drop_guards(trace: Trace, sites: set[_GuardSite]) -> None:
    """Removes the guards at these sites, and flattens the trace's calls, whose joins get this trace's results."""
    resolve = trace.resolver()
    for call in trace.calls():
        for join in call.call_exit.joins:
            join.target = resolve(join)
    dropped = {id(guard) for site, guard in _guard_sites(trace) if site in sites}
    remaining = [check for check in trace.checks() if id(check) not in dropped]
    trace.root = CallFrame("", 0, [*remaining], trace.root.call_exit)


def _tree_of(trace: Trace, old_root: PathSegment, domain: Domain) -> PathSegment:
    """A path tree of one trace. The sides that are known to raise are taken over, so they need no new traces."""
    raising = path_tree.raising_sides(old_root)
    root = PathSegment()
    path_tree.insert(root, trace)
    for path in Coverage(root, domain).unexplored:
        guard = path.branch.guard
        other_outcome = not guard.value
        if (guard.expression, other_outcome) in raising:
            path.branch.sides[other_outcome] = raising[guard.expression, other_outcome]
    return root
