"""NumPy's rules for arithmetic on scalars, as size expressions.

A symbolic number that stands for a NumPy scalar remembers that scalar's type, since the type decides how it rounds:

    int(90 * 0.7)                   # 62: the product is 62.99999999999999 in float64
    int(np.float32(90) * 0.7)       # 63: the 0.7 becomes a float32, and so does the product

Expressions compute in float64 and int64. For `+`, `-`, `*`, `/` and `sqrt`, rounding such a result to a narrower float
gives exactly what computing in that type gives.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from torchferry.shapes import algebra as sym
from torchferry.shapes import float_functions
from torchferry.shapes.expr import Sym

#: With integer operands, these operations give a float.
_FLOAT_OPERATIONS = ("truediv", "sqrt", "exp", "log", "log2", "sin", "cos")
#: These operations leave NumPy: `math.floor`, `round`, `int` and `float` give Python's own numbers.
PYTHON_CONVERSIONS = ("floor", "ceil", "trunc", "round", "sym_float")
#: The result of these fits any integer type that their operands fit.
CANNOT_OVERFLOW = ("floordiv", "mod", "sym_min", "sym_max")


def common_type(operation: str, operands: list[Any]) -> np.dtype[Any]:
    """The type in which NumPy carries out an operation on these plain scalars."""
    # Adding scalars follows the installed NumPy's rules. Zeros fit every type.
    zeros = [type(operand)(0) for operand in operands]
    total = np.asarray(sum(zeros[1:], zeros[0]))
    if operation == "truediv":
        return np.true_divide(total, total + total.dtype.type(1)).dtype
    if operation in _FLOAT_OPERATIONS:
        return np.sqrt(total).dtype
    return total.dtype


def converted(value: Sym, dtype: np.dtype[Any]) -> Sym:
    """The value after a cast to `dtype`. An integer that does not fit wraps around."""
    if dtype.kind == "f":
        return float_functions.narrowed(value, dtype.name) if dtype.itemsize < 8 else sym.to_float(value)
    value = sym.trunc(value)
    limits = np.iinfo(dtype)
    low, high = sym.bounds(value)
    if dtype.itemsize == 8 or limits.min <= low <= high <= limits.max:
        return value
    return sym.add(sym.mod(sym.sub(value, limits.min), 2**limits.bits), limits.min)
