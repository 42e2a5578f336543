"""Arithmetic on size expressions that simplifies as it goes. Most modules import it as `sym`.

A model computes the same size in many ways, and the tracer has to see that two sizes are equal, or it would emit
needless guards and nodes. So each function here returns its result in a canonical form:

    add(floordiv(sub(add(h, 2), 3), 1), 1)       # h: a padded 3x3 convolution keeps the height
    ceildiv(ceildiv(h, 2), 2)                    # (h + 3) // 4, the same object as ceildiv(h, 4)
    floordiv(product([6, h, w]), mul(2, h))      # 3 * w: the -1 of a reshape cancels
    floor(mul(h, 0.5))                           # h // 2
    gt(h, 0)                                     # True, if the axis is at least 1

Every function accepts plain numbers as well as expressions, and keeps these things true:

- The result has the value that Python gives, for all sizes within the bounds of the axes at which Python gives one.
- Constants give a constant.
- Integer sums and products are polynomials in canonical form (see `polynomial`).
- Float arithmetic is not reordered, since that would change how it rounds. It is turned into integer arithmetic
  only where no step but the last can round (see `arithmetic.as_ratio`).

The form is not complete: two expressions can be equal at every size and still be different objects.

`arithmetic.py` has the functions that compute numbers, and `conditions.py` those that compare and choose.
"""

from torchferry.shapes.algebra.arithmetic import (
    add,
    ceil,
    ceildiv,
    div,
    floor,
    floordiv,
    function,
    mod,
    mul,
    neg,
    power,
    product,
    rounded,
    sub,
    to_float,
    total,
    trunc,
)
from torchferry.shapes.algebra.conditions import (
    absolute,
    all_of,
    any_of,
    eq,
    ge,
    gt,
    le,
    lt,
    maximum,
    minimum,
    ne,
    negate,
    where,
)
from torchferry.shapes.intervals import bounds

__all__ = [
    "absolute", "add", "all_of", "any_of", "bounds", "ceil", "ceildiv", "div", "eq", "floor", "floordiv", "function",
    "ge", "gt", "le", "lt", "maximum", "minimum", "mod", "mul", "ne", "neg", "negate", "power", "product", "rounded",
    "sub", "to_float", "total", "trunc", "where",
]  # fmt: skip
