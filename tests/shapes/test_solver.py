"""The solver's verdicts agree with trying every size."""

import random

import numpy as np

from torchferry.shapes import algebra as sym
from torchferry.shapes import expr, valid_for
from torchferry.shapes.axes import Axes
from torchferry.shapes.domain import Domain
from torchferry.shapes.expr import Evaluator
from torchferry.shapes.solver import Solver, Verdict

AXES = Axes({"x": {0: "h", 1: "w"}}, example={"h": 4, "w": 6})
H = AXES.symbol("h")
W = AXES.symbol("w")
LARGEST = 40
EVERY_SIZE = dict(zip("hw", np.indices((LARGEST, LARGEST)).reshape(2, -1) + 1))


def new_solver():
    return Solver(AXES, {"x": (4, 6)}, affordable_elements=2**20)


def random_size(rng, depth):
    if depth == 0:
        return rng.choice([H, W, rng.randint(-5, 9)])
    left = random_size(rng, depth - 1)
    kind = rng.randrange(3)
    if kind == 0:
        return rng.choice([sym.floordiv, sym.mod])(left, rng.choice([-3, 2, 3, 7]))
    if kind == 1:
        return sym.floor(sym.mul(left, rng.choice([0.1, 0.7, 1.5])))
    return rng.choice([sym.add, sym.sub, sym.mul, sym.minimum])(left, random_size(rng, depth - 1))


def test_random_equalities():
    rng = random.Random(0)
    facts = [sym.le(H, LARGEST), sym.le(W, LARGEST)]
    proofs = 0
    solutions = 0
    for _ in range(60):
        condition = sym.eq(random_size(rng, 3), rng.randint(-3, 30))
        if isinstance(condition, bool):
            continue
        answer = new_solver().find(condition, facts)
        if answer is Verdict.IMPOSSIBLE:
            assert not np.any(Evaluator(EVERY_SIZE)(condition)), condition
            proofs += 1
        elif answer is not Verdict.UNDECIDED:
            assert Evaluator(answer)(sym.all_of(condition, *facts)), condition
            solutions += 1
    assert proofs >= 5
    assert solutions >= 5


def test_one_area_among_all_is_found():
    sizes = new_solver().find(sym.eq(sym.mul(H, W), 211 * 173), [sym.gt(H, 1), sym.gt(W, 1)])
    assert sorted(sizes.values()) == [173, 211]


def test_a_float_is_not_taken_for_the_exact_fraction():
    # In Python, int(90 * 0.7) is 62.
    claim = sym.eq(sym.floor(sym.mul(H, 0.7)), sym.floordiv(sym.mul(H, 7), 10))
    assert not new_solver().proves(claim, [])


def test_a_limit_is_kept_that_the_others_imply_only_on_the_sample():
    domain = Domain(AXES, {"x": (4, 6)})
    domain.add_counterexample({"h": 1, "w": 1201 * 1213})
    conditions = [sym.ge(H, 2), sym.ne(sym.mul(H, W), 1201 * 1213)]
    limits = valid_for.summarize(domain, dict.fromkeys(conditions))
    assert not all(expr.evaluate_json(limit["condition"], {"h": 1201, "w": 1213}) for limit in limits)
