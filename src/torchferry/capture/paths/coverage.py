"""Finds which sizes the traces cover, without running the model.

All the points of the domain are sent down the path tree together, as a mask. A shape constraint removes the points that
break it, and a branch on a size splits the rest by the guard's value at each point. With one trace, at h=32, of

    y = conv(x)        # requires h >= 3
    if h > 64: ...

the points with h < 3 are invalid, those with 3 <= h <= 64 are covered, and those with h > 64 are an `UnexploredPath`.

Invariant: where all branches are on sizes, each point ends up in exactly one of these three classes. A branch on data
cannot be decided from sizes, so all the points that reach it go down each of its sides.

Where no point goes some way, the walk leaves an `Obligation` to prove that no size does. `proofs` takes those up.

The walk also reduces the path tree to a `DecisionTree` for the merger.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torchferry.capture.paths.decision_tree import Decision, DecisionTree, Facts, graft
from torchferry.capture.paths.path_tree import Branch, ModuleCall, PathSegment, RaisesHere
from torchferry.capture.paths.region import Region
from torchferry.capture.symbolic import feasibility
from torchferry.capture.symbolic.guards import CallExit
from torchferry.core.origin import Origin
from torchferry.shapes import algebra as sym
from torchferry.shapes.domain import Domain, Mask
from torchferry.shapes.expr import Expr, Sym


@dataclass
class Obligation:
    """The claim that no sizes which meet `facts` also meet `condition`. No point of the domain does."""

    condition: Sym
    facts: Facts
    #: The last branch on the way there, if there is any.
    branch: Branch | None


@dataclass(eq=False)
class UnexploredPath:
    """A path that some input takes, but no trace has followed to its end.

    It is either a side of `branch` that has no trace yet, or a side on which every trace so far has failed.
    """

    #: The last branch on the path.
    branch: Branch
    #: The points that take the path.
    mask: Mask
    #: The outcomes that tests on data must be forced to have, for a trace to get there.
    forced_outcomes: dict[Expr, bool]
    #: The condition on sizes under which the path is taken.
    condition: Sym
    #: The same, together with the shape constraints on the way.
    facts: Facts
    #: Those of the forced outcomes that matter, which leaves out the calls whose paths have joined again.
    known_outcomes: feasibility.Outcomes = ()


@dataclass
class _Flow:
    """The inputs that arrive at some place in the tree."""

    mask: Mask
    #: The conjunction of the tests on sizes that split them from other inputs.
    condition: Sym
    last_branch: Branch | None = None
    #: Each test and shape constraint on the way that has turned some point away.
    facts: Facts = ()
    #: What a trace must force to get here. That includes the tests on data inside calls that have returned.
    forced_outcomes: dict[Expr, bool] = field(default_factory=dict)
    #: The outcomes of tests on data that all these inputs are known to share, and that it takes to get here.
    known_outcomes: feasibility.Outcomes = ()
    #: The same, with the tests inside calls that return on one side only. The next layer may repeat such a test.
    settled_outcomes: frozenset[tuple[Expr, bool]] = frozenset()


#: The inputs that reach the end of a call, by the signature with which it returns.
_Exits = dict[Hashable, _Flow]


class _Side(NamedTuple):
    """A side of a branch, with the test that selects it and the inputs that take it."""

    test: Sym
    segment: PathSegment
    flow: _Flow


class _Requirement(NamedTuple):
    """Sizes that meet `path_condition` must pass `test`, or PyTorch raises at `origin`."""

    path_condition: Sym
    test: Sym
    origin: Origin | None


class Coverage:
    """The result of sending every point of the domain down a path tree.

    It is a snapshot. Its masks index the points that the domain had when it was made, and each new trace may add some.
    """

    def __init__(self, root: PathSegment, domain: Domain) -> None:
        self.domain = domain
        self.unexplored: list[UnexploredPath] = []
        #: The decisions inside each module call that has branches, inner and earlier calls first.
        self.call_trees: list[DecisionTree] = []
        #: The branches on data that have a side on which the model raises.
        self.data_rejections: list[Origin | None] = []
        self.obligations: list[Obligation] = []
        #: For each branch that was met: `proved` if it has one side only, `merged` if several sides return, and
        #: `limit` if the others raise. That holds once there is no unexplored path and no open obligation.
        self.outcomes: list[tuple[Branch, str]] = []
        #: The paths on which every trace failed for no known reason, so that other sizes on them may be valid.
        self.presumed_invalid: list[Obligation] = []
        self._requirements: list[_Requirement] = []

        exits: _Exits = {}
        #: The decisions of the model's outermost call.
        self.tree = self._walk(root, _Flow(domain.everywhere(), condition=True), exits)
        #: The points for which some traced path runs to the end of the model.
        self.covered: Mask = ~domain.everywhere()
        for flow in exits.values():
            self.covered |= flow.mask
        #: What the sizes meet for which some traced path runs to the end.
        self.covered_facts = _either([flow.facts for flow in exits.values()])
        for tree in (*self.call_trees, self.tree):
            self._note_sides_that_fail_later(tree)

    def region(self) -> Region:
        """The sizes at which the model runs."""
        return Region(self.domain, self.covered, self.covered_facts)

    def regions(self, decision: Decision) -> list[Region]:
        """The sizes at which the model runs, on each side of a decision."""
        return [
            Region(self.domain, mask & self.covered, (*facts, *self.covered_facts))
            for mask, facts in zip(decision.masks, decision.facts)
        ]

    def _note_sides_that_fail_later(self, tree: DecisionTree) -> None:
        """The merger leaves out a side of a call whose points all fail after the call has returned."""
        if not isinstance(tree, Decision):
            return
        for mask, facts, subtree in zip(tree.masks, tree.facts, tree.subtrees):
            if (mask & self.covered).any():
                self._note_sides_that_fail_later(subtree)
            else:
                self.obligations.append(Obligation(sym.all_of(*facts), self.covered_facts, tree.branch))

    def possibly_valid(self) -> Mask:
        """The points at which the model is not known to raise: the covered ones and the unexplored ones."""
        possible = self.covered.copy()
        for path in self.unexplored:
            possible |= path.mask
        return possible

    def conditions(self) -> dict[Sym, Origin | None]:
        """What sizes must meet for PyTorch to run, each with the line that requires it.

        A test that all valid sizes pass is stated alone. Any other is stated as "not on its path, or the test".
        """
        possible = self.possibly_valid()
        found: dict[Sym, Origin | None] = {}
        for requirement in self._requirements:
            condition = requirement.test
            if not self.domain.values(condition)[possible].all():
                condition = sym.any_of(sym.negate(requirement.path_condition), requirement.test)
            if isinstance(condition, Expr) and self.domain.values(condition)[possible].all():
                found.setdefault(condition, requirement.origin)
        return found

    def _walk(self, segment: PathSegment, flow: _Flow, exits: _Exits) -> DecisionTree:
        """Sends a flow from `segment` to the end of the current call, and adds what arrives there to `exits`.

        It recurses only where the flow splits, so that a long row of calls or one-sided branches needs no deep stack.
        """
        while True:
            flow = self._apply_constraints(segment, flow)
            if not flow.mask.any():
                return None
            end = segment.end
            if isinstance(end, Branch):
                sides = self._split(end, flow)
                if len(sides) != 1:
                    subtrees = [self._walk(side.segment, side.flow, exits) for side in sides]
                    returning = sum(subtree is not None for subtree in subtrees)
                    self.outcomes.append((end, "merged" if returning > 1 else "limit"))
                    return _chain_decisions(end, sides, subtrees)
                self.outcomes.append((end, "proved"))
                segment = sides[0].segment
                flow = sides[0].flow
            elif isinstance(end, ModuleCall):
                returns: _Exits = {}
                inside = self._walk(end.inside, flow, returns)
                self.call_trees.append(inside)
                if len(returns) != 1:
                    return graft(inside, self._walk_after_call(end, flow, returns, exits))
                [(signature, returned)] = returns.items()
                segment = end.after[signature]
                flow = replace(flow, mask=returned.mask, last_branch=returned.last_branch, facts=returned.facts)
                flow.settled_outcomes = returned.settled_outcomes
            elif isinstance(end, CallExit):
                _add_exit(exits, end.signature, flow)
                return end
            else:
                self._note_dead_end(end, flow)
                return None

    def _walk_after_call(
        self, call: ModuleCall, entering: _Flow, returns: _Exits, exits: _Exits
    ) -> dict[Hashable, DecisionTree]:
        """Walks the rest of the caller once for each signature with which the call returns."""
        continuations = {}
        for signature, returned in returns.items():
            flow = replace(returned, forced_outcomes=entering.forced_outcomes)
            continuations[signature] = self._walk(call.after[signature], flow, exits)
        return continuations

    def _apply_constraints(self, segment: PathSegment, flow: _Flow) -> _Flow:
        """Removes the points that break a shape constraint of the segment, and notes each such constraint."""
        for test, where in segment.constraints.items():
            holds = self.domain.values(test)
            if not holds[flow.mask].all():
                self._requirements.append(_Requirement(flow.condition, test, where))
                if not holds[flow.mask].any():
                    self.obligations.append(Obligation(test, flow.facts, flow.last_branch))
                flow = replace(flow, mask=flow.mask & holds, facts=(*flow.facts, test))
        return flow

    def _split(self, branch: Branch, flow: _Flow) -> list[_Side]:
        """The traced sides of a branch that the flow takes. What takes none of them is noted as unexplored."""
        tests = {outcome: condition_for(branch.guard.expression, outcome) for outcome in branch.sides}
        flow = replace(flow, last_branch=branch)
        if branch.guard.expression.data_dependent:
            return self._split_on_data(branch, tests, flow)
        return self._split_on_sizes(branch, tests, flow)

    def _split_on_sizes(self, branch: Branch, tests: Mapping[Any, Sym], flow: _Flow) -> list[_Side]:
        outcome_at_point = self.domain.values(branch.guard.expression)
        remaining = flow.mask
        sides = []
        for outcome, segment in branch.sides.items():
            mask = flow.mask & (outcome_at_point == outcome)
            if not mask.any():
                continue
            condition = flow.condition
            facts = flow.facts
            if mask.sum() != flow.mask.sum():  # a test that turns no point away would only clutter the condition
                condition = sym.all_of(condition, tests[outcome])
                facts = (*facts, tests[outcome])
            sides.append(_Side(tests[outcome], segment, replace(flow, mask=mask, condition=condition, facts=facts)))
            remaining = remaining & ~mask
        takes_no_side = sym.all_of(*(sym.negate(side.test) for side in sides))
        if not remaining.any():
            self.obligations.append(Obligation(takes_no_side, flow.facts, branch))
        else:
            forced_outcomes = flow.forced_outcomes | branch.guard.prior_outcomes
            condition = sym.all_of(flow.condition, *map(sym.negate, tests.values()))
            self.unexplored.append(
                UnexploredPath(branch, remaining, forced_outcomes, condition, (*flow.facts, takes_no_side))
            )
        return sides

    def _split_on_data(self, branch: Branch, tests: Mapping[Any, Sym], flow: _Flow) -> list[_Side]:
        expression = branch.guard.expression
        forced_outcomes = flow.forced_outcomes | branch.guard.prior_outcomes
        if _has_untraced_outcome(branch, flow):
            to_other_side = forced_outcomes | {expression: not branch.guard.value}
            path = UnexploredPath(branch, flow.mask, to_other_side, flow.condition, flow.facts, flow.known_outcomes)
            self.unexplored.append(path)
        sides = []
        for outcome, segment in branch.sides.items():
            onward = replace(
                flow,
                forced_outcomes=forced_outcomes | {expression: outcome},
                known_outcomes=(*flow.known_outcomes, (expression, outcome)),
                settled_outcomes=flow.settled_outcomes | {(expression, outcome)},
            )
            sides.append(_Side(tests[outcome], segment, onward))
        return sides

    def _note_dead_end(self, end: RaisesHere | None, flow: _Flow) -> None:
        """Accounts for a flow that arrives in a segment which no trace has got through."""
        branch = flow.last_branch
        assert branch is not None, "the example itself gets through"
        if end is None:
            self.unexplored.append(UnexploredPath(branch, flow.mask, flow.forced_outcomes, flow.condition, flow.facts))
        elif branch.guard.expression.data_dependent:
            self.data_rejections.append(branch.guard.origin)
        else:
            if not end.is_certain:
                self.presumed_invalid.append(Obligation(sym.all_of(*flow.facts), (), branch))
            # "a and b raises" is the same as "where a holds, b must not".
            *earlier, last = _conjuncts(flow.condition)
            self._requirements.append(_Requirement(sym.all_of(*earlier), sym.negate(last), end.origin))


def condition_for(expression: Expr, outcome: Any) -> Sym:
    """The test that the expression has this outcome."""
    if expression.kind is not bool:
        return sym.eq(expression, outcome)
    return expression if outcome else sym.negate(expression)


def _conjuncts(condition: Sym) -> Sequence[Sym]:
    if isinstance(condition, Expr) and condition.op == "and":
        return condition.args
    return [condition]


def _has_untraced_outcome(branch: Branch, flow: _Flow) -> bool:
    """Whether some data might give a branch on data an outcome that no trace has had."""
    guard = branch.guard
    if guard.expression.kind is not bool:
        return True  # a specialized number can always have yet another value
    if len(branch.sides) != 1 or (guard.expression, guard.value) in flow.settled_outcomes:
        return False
    return feasibility.are_possible((*flow.known_outcomes, (guard.expression, not guard.value)))


def _add_exit(exits: _Exits, signature: Hashable, flow: _Flow) -> None:
    """Joins a flow with those that have already left the call with the same signature."""
    joined = replace(flow, forced_outcomes={})
    earlier = exits.get(signature)
    if earlier is not None:
        joined.mask = flow.mask | earlier.mask
        joined.condition = sym.any_of(flow.condition, earlier.condition)
        joined.facts = _either([earlier.facts, flow.facts])
        joined.known_outcomes = tuple(known for known in flow.known_outcomes if known in earlier.known_outcomes)
        joined.settled_outcomes = flow.settled_outcomes & earlier.settled_outcomes
    exits[signature] = joined


def _either(alternatives: Sequence[Facts]) -> Facts:
    """Returns the facts that hold if those of any one alternative do: what they share, and an "or" of the rest."""
    if not alternatives:
        return (False,)
    shared = set(alternatives[0]).intersection(*alternatives)
    rests = [sym.all_of(*(fact for fact in facts if fact not in shared)) for facts in alternatives]
    either = sym.any_of(*rests)
    common = tuple(fact for fact in alternatives[0] if fact in shared)
    return common if either is True else (*common, either)


def _chain_decisions(branch: Branch, sides: Sequence[_Side], subtrees: Sequence[DecisionTree]) -> DecisionTree:
    """Chains the sides that return as if, elif, ..., else. With only one such side there is nothing to decide."""
    returning = [(side, subtree) for side, subtree in zip(sides, subtrees) if subtree is not None]
    if not returning:
        return None
    last_side, tree = returning.pop()
    else_mask = last_side.flow.mask
    else_facts = last_side.flow.facts
    for side, subtree in reversed(returning):
        tree = Decision(side.test, branch, (side.flow.mask, else_mask), (side.flow.facts, else_facts), (subtree, tree))
        else_facts = _either([else_facts, side.flow.facts])
        else_mask = else_mask | side.flow.mask
    return tree
