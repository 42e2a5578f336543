"""Integer expressions as polynomials, which is how `algebra` adds, multiplies and divides them.

The variables, here called factors, are all integer expressions other than sums and products. For example,
`2 * h * w + (h // 3) - 1` is `{(h, w): 2, (h // 3,): 1, (): -1}`.

`to_expression` writes the terms in one fixed order, so equal polynomials become the same `Expr`. `from_expression`
relies on every integer sum and product having been written that way.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from torchferry.shapes.expr import Expr, Sym, make

#: A product of factors, sorted by their serial numbers. A square holds its factor twice.
Monomial = tuple[Expr, ...]
#: The coefficient of each monomial.
Polynomial = dict[Monomial, int]

#: The monomial of the constant term.
CONSTANT: Monomial = ()


def from_expression(value: Sym) -> Polynomial:
    """Returns a new polynomial for an integer or a bool. As in Python, a bool counts as 1 or 0."""
    if not isinstance(value, Expr):
        return {CONSTANT: int(value)} if value else {}
    if value.op == "add":
        terms: Polynomial = {}
        for term in value.args:
            terms.update(from_expression(term))
        return terms
    if value.op == "mul":
        if isinstance(value.args[0], Expr):
            return {value.args: 1}
        return {value.args[1:]: value.args[0]}
    if value.kind is bool:
        return {(make("where", int, value, 1, 0),): 1}
    return {(value,): 1}


def to_expression(polynomial: Polynomial) -> Sym:
    """Returns the canonical expression, or a plain int if only the constant term is left."""
    terms = []
    for monomial in sorted(polynomial, key=_term_order):
        coefficient = polynomial[monomial]
        if coefficient:
            terms.append(_term(coefficient, monomial))
    if not terms:
        return 0
    if len(terms) == 1:
        return terms[0]
    return make("add", int, *terms)


def add(left: Polynomial, right: Polynomial) -> Polynomial:
    result = dict(left)
    for monomial, coefficient in right.items():
        result[monomial] = result.get(monomial, 0) + coefficient
    return result


def multiply(left: Polynomial, right: Polynomial) -> Polynomial:
    result: Polynomial = {}
    for left_monomial, left_coefficient in left.items():
        for right_monomial, right_coefficient in right.items():
            monomial = _monomial(left_monomial + right_monomial)
            result[monomial] = result.get(monomial, 0) + left_coefficient * right_coefficient
    return result


def divide_leading_terms(dividend: Polynomial, divisor: Polynomial) -> Polynomial | None:
    """Does one step of long division. Returns None if the leading terms do not divide exactly."""
    top = min(dividend, key=_term_order)
    bottom = min(divisor, key=_term_order)
    missing_factors = Counter(bottom) - Counter(top)
    if missing_factors or dividend[top] % divisor[bottom]:
        return None
    remaining_factors = Counter(top) - Counter(bottom)
    return {_monomial(remaining_factors.elements()): dividend[top] // divisor[bottom]}


def _term(coefficient: int, monomial: Monomial) -> Sym:
    if monomial == CONSTANT:
        return coefficient
    if coefficient != 1:
        return make("mul", int, coefficient, *monomial)
    if len(monomial) == 1:
        return monomial[0]
    return make("mul", int, *monomial)


def _term_order(monomial: Monomial) -> tuple[int, list[int]]:
    """Sorts terms by falling degree, and then by their factors."""
    return -len(monomial), [factor.serial for factor in monomial]


def _monomial(factors: Iterable[Expr]) -> Monomial:
    return tuple(sorted(factors, key=lambda factor: factor.serial))
