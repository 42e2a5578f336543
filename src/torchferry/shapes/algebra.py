"""Arithmetic on size expressions, with Python's semantics and in a canonical form.

Integers are kept as polynomials, so that `(h + 2 - 3) // 1 + 1` is `h` and a reshape's -1 cancels.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable
from fractions import Fraction

from torchferry.shapes.expr import OPERATIONS, Expr, Sym, kind_of, make

Monomial = tuple[Expr, ...]
Polynomial = dict[Monomial, int]
UNBOUNDED = (-math.inf, math.inf)


def _known(*values: Sym) -> bool:
    return not any(isinstance(value, Expr) for value in values)


def _is(value: Sym, op: str) -> bool:
    return isinstance(value, Expr) and value.op == op


def _any_float(*values: Sym) -> bool:
    return float in map(kind_of, values)


def _polynomial(value: Sym) -> Polynomial:
    if not isinstance(value, Expr):
        return {(): int(value)} if value else {}
    if value.op == "add":
        return {monomial: c for term in value.args for monomial, c in _polynomial(term).items()}
    if value.op == "mul":
        scaled = not isinstance(value.args[0], Expr)
        return {value.args[scaled:]: value.args[0] if scaled else 1}
    return {(where(value, 1, 0) if value.kind is bool else value,): 1}


def _order(monomial: Monomial) -> tuple[int, list[int]]:
    return -len(monomial), [atom.serial for atom in monomial]


def _monomial(atoms: Iterable[Expr]) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: atom.serial))


def _expression(polynomial: Polynomial) -> Sym:
    terms = []
    for monomial in sorted(polynomial, key=_order):
        if c := polynomial[monomial]:
            factors = monomial if c == 1 and monomial else (c, *monomial)
            terms.append(factors[0] if len(factors) == 1 else make("mul", int, *factors))
    return make("add", int, *terms) if len(terms) > 1 else terms[0] if terms else 0


def add(a: Sym, b: Sym) -> Sym:
    if _known(a, b):
        return a + b
    if _any_float(a, b):
        return make("add", float, to_float(a), to_float(b))
    result = _polynomial(a)
    for monomial, c in _polynomial(b).items():
        result[monomial] = result.get(monomial, 0) + c
    return _expression(result)


def mul(a: Sym, b: Sym) -> Sym:
    if _known(a, b):
        return a * b
    if _any_float(a, b):
        return to_float(a if b == 1 else b) if 1 in (a, b) else make("mul", float, to_float(a), to_float(b))
    result: Polynomial = {}
    for left, c in _polynomial(a).items():
        for right, d in _polynomial(b).items():
            monomial = _monomial(left + right)
            result[monomial] = result.get(monomial, 0) + c * d
    return _expression(result)


def neg(a: Sym) -> Sym:
    return mul(-1, a)


def sub(a: Sym, b: Sym) -> Sym:
    return add(a, neg(b))


def total(*values: Sym) -> Sym:
    return functools.reduce(add, values, 0)


def product(values: Iterable[Sym]) -> Sym:
    return functools.reduce(mul, values, 1)


def _exact_quotient(a: Sym, b: Sym) -> Sym | None:
    """Polynomial long division; None where it leaves a remainder."""
    divisor, quotient = _polynomial(b), 0
    lead = min(divisor, key=_order)
    while rest := _polynomial(a):
        top = min(rest, key=_order)
        if rest[top] % divisor[lead] or Counter(lead) - Counter(top):
            return None
        step = _expression({_monomial((Counter(top) - Counter(lead)).elements()): rest[top] // divisor[lead]})
        quotient, a = add(quotient, step), sub(a, mul(step, b))
    return quotient


def floordiv(a: Sym, b: Sym) -> Sym:
    if _known(a, b):
        return a // b
    if _any_float(a, b):
        exact = _ratio(div(a, b))
        return to_float(floordiv(*exact)) if exact else make("floordiv", float, to_float(a), to_float(b))
    if isinstance(b, Expr):
        exact = _exact_quotient(a, b)
        return make("floordiv", int, a, b) if exact is None else exact
    if b < 0:
        return floordiv(neg(a), -b)
    terms = _polynomial(a)
    whole = {monomial: c // b for monomial, c in terms.items() if c % b == 0 or not monomial}
    rest = {monomial: c - b * whole.get(monomial, 0) for monomial, c in terms.items()}
    offset = rest.pop((), 0)
    common = math.gcd(b, *rest.values())
    inner, offset, b = _expression({m: c // common for m, c in rest.items()}), offset // common, b // common
    if inner == 0:
        return _expression(whole)
    if _is(inner, "floordiv") and _known(step := inner.args[1]):
        return add(_expression(whole), floordiv(add(inner.args[0], offset * step), b * step))
    return add(_expression(whole), make("floordiv", int, add(inner, offset), b))


def ceildiv(a: Sym, b: Sym) -> Sym:
    """For a positive divisor."""
    return floordiv(total(a, b, -1), b)


def mod(a: Sym, b: Sym) -> Sym:
    if _known(a, b):
        return a % b
    if _any_float(a, b):
        return make("mod", float, to_float(a), to_float(b))
    if _exact_quotient(a, b) is not None:
        return 0
    if _known(b) and _known(a := _expression({m: c for m, c in _polynomial(a).items() if c % b})):
        return a % b
    return make("mod", int, a, b)


def to_float(a: Sym) -> Sym:
    if _known(a):
        return float(a)
    return a if a.kind is float else make("float", float, add(a, 0))


def div(a: Sym, b: Sym) -> Sym:
    return a / b if _known(a, b) else to_float(a) if b == 1 else make("div", float, to_float(a), to_float(b))


def power(a: Sym, b: Sym) -> Sym:
    if _known(a, b):
        return a**b
    if kind_of(a) is int and type(b) is int and 0 <= b <= 4:
        return product([a] * b)
    result = function("sqrt", a) if b == 0.5 else make("pow", float, to_float(a), to_float(b))
    return result if _any_float(a, b) or bounds(b)[0] < 0 else rounded(result)


def function(name: str, a: Sym) -> Sym:
    """One of the float functions in `OPERATIONS`."""
    return float(OPERATIONS[name](a)) if _known(a) else make(name, float, to_float(a))


def _ratio(a: Sym, last: bool = True) -> tuple[Sym, Sym] | None:
    """Integers whose quotient is the float `a`, if no step before the last one can round."""
    if _known(a):
        exact = Fraction(a) if math.isfinite(a) else None
        return (exact.numerator, exact.denominator) if exact is not None and exact.denominator <= 1024 else None
    if a.op == "float":
        return a.args[0], 1
    if a.op not in ("add", "mul", "div"):
        return None
    left, right = (_ratio(arg, last=False) for arg in a.args)
    if left is None or right is None:
        return None
    if a.op == "add":
        return add(mul(left[0], right[1]), mul(right[0], left[1])), mul(left[1], right[1])
    if a.op == "mul":
        return mul(left[0], right[0]), mul(left[1], right[1])
    below = mul(left[1], right[0])
    power_of_two = _known(below) and below > 0 and below.bit_count() == 1
    return (mul(left[0], right[1]), below) if power_of_two or (last and bounds(below)[0] > 0) else None


def floor(a: Sym) -> Sym:
    if _known(a) or a.kind is not float:
        return math.floor(a) if _known(a) else add(a, 0)
    return floordiv(*ratio) if (ratio := _ratio(a)) else make("floor", int, a)


def ceil(a: Sym) -> Sym:
    if _known(a) or a.kind is not float:
        return math.ceil(a) if _known(a) else add(a, 0)
    return ceildiv(*ratio) if (ratio := _ratio(a)) else make("ceil", int, a)


def trunc(a: Sym) -> Sym:
    if _known(a) or a.kind is not float:
        return math.trunc(a) if _known(a) else add(a, 0)
    if ratio := _ratio(a):
        exact = _exact_quotient(*ratio)
        if exact is not None or bounds(ratio[0])[0] >= 0:
            return floordiv(*ratio)
    return make("trunc", int, a)


def rounded(a: Sym) -> Sym:
    if _known(a):
        return round(a)
    return floor(a) if a.kind is not float or a.op == "float" else make("round", int, a)


def _extreme(op: str, a: Sym, b: Sym) -> Sym:
    if _any_float(a, b):
        a, b = to_float(a), to_float(b)
    if a == b or le(a, b) is True:
        return a if op == "min" else b
    if le(b, a) is True:
        return b if op == "min" else a
    for outer, other in (a, b), (b, a):
        if _is(outer, op) and other in outer.args:
            return outer
    return make(op, kind_of(a), *_sorted(a, b))


minimum = functools.partial(_extreme, "min")
maximum = functools.partial(_extreme, "max")


def absolute(a: Sym) -> Sym:
    return maximum(a, neg(a))


def _sorted(a: Sym, b: Sym) -> list[Sym]:
    return sorted([a, b], key=lambda value: value.serial if isinstance(value, Expr) else math.inf)


def _compare(op: str, a: Sym, b: Sym) -> Sym:
    if _known(a, b):
        return bool(OPERATIONS[op](a, b))
    if _any_float(a, b):
        return make(op, bool, to_float(a), to_float(b))
    low, high = bounds(sub(a, b))
    always, never = {"eq": (low == high == 0, low > 0 or high < 0), "lt": (high < 0, low >= 0)}[op]
    return always if always or never else make(op, bool, add(a, 0), add(b, 0))


def eq(a: Sym, b: Sym) -> Sym:
    return _compare("eq", *_sorted(a, b))


def lt(a: Sym, b: Sym) -> Sym:
    return _compare("lt", a, b)


def le(a: Sym, b: Sym) -> Sym:
    return _compare("le", a, b) if _any_float(a, b) else negate(lt(b, a))


def ge(a: Sym, b: Sym) -> Sym:
    return le(b, a) if _any_float(a, b) else negate(lt(a, b))


def gt(a: Sym, b: Sym) -> Sym:
    return lt(b, a)


def ne(a: Sym, b: Sym) -> Sym:
    return negate(eq(a, b))


def negate(a: Sym) -> Sym:
    return not a if _known(a) else a.args[0] if a.op == "not" else make("not", bool, a)


def _connect(op: str, neutral: bool, *values: Sym) -> Sym:
    flat = [part for value in values for part in (value.args if _is(value, op) else [value])]
    open_ = list(dict.fromkeys(part for part in flat if isinstance(part, Expr)))
    if any(_known(part) and bool(part) != neutral for part in flat) or not set(open_).isdisjoint(map(negate, open_)):
        return not neutral
    return make(op, bool, *open_) if len(open_) > 1 else open_[0] if open_ else neutral


all_of = functools.partial(_connect, "and", True)
any_of = functools.partial(_connect, "or", False)


def where(test: Sym, a: Sym, b: Sym) -> Sym:
    if _known(test) or a == b:
        return a if test else b
    if kind_of(a) is kind_of(b) is bool:
        return any_of(all_of(test, a), all_of(negate(test), b))
    return make("where", float, test, to_float(a), to_float(b)) if _any_float(a, b) else make("where", int, test, a, b)


def bounds(value: Sym) -> tuple[float, float]:
    """An interval that holds the integer for every input. It need not be tight."""
    if not isinstance(value, Expr):
        return value, value
    if value.bounds is None:
        value.bounds = _bounds(value) if value.kind is int else UNBOUNDED
    return value.bounds


def _bounds(value: Expr) -> tuple[float, float]:
    if value.op == "axis":
        return value.args[1], value.args[2]
    if value.op in ("dim", "item"):
        return (0, math.inf) if value.op == "dim" else UNBOUNDED
    lows, highs = zip(*map(bounds, value.args))
    match value.op:
        case "add":
            return sum(lows), sum(highs)
        case "mul":
            ends = [1.0]
            for low, high in zip(lows, highs):
                corners = [a * b if a and b else 0 for a in ends for b in (low, high)]
                ends = [min(corners), max(corners)]
            return ends[0], ends[1]
        case "floordiv" if lows[1] == highs[1] > 0:
            low, high = (end // lows[1] if math.isfinite(end) else end for end in (lows[0], highs[0]))
            return low, high
        case "floordiv" if min(lows) >= 0:
            return 0, highs[0]
        case "mod" if lows[1] >= 0:
            return 0, highs[1] - 1
        case "min":
            return min(lows), min(highs)
        case "max":
            return max(lows), max(highs)
        case "where":
            return min(lows[1:]), max(highs[1:])
    return UNBOUNDED
