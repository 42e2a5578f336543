"""Dictionary keys that contain symbolic sizes, as in a model's `self.cache[height, width]` or `self.cache[f"{h}x{w}"]`.

Text cannot be symbolic, since Python joins and copies it in C. So where `value_flow` shows that a text is only looked
up or compared, each size in it is written as a *mark*, and the interceptors compare the sizes in its place:

    key = f"{h}x{w}"        # "<size#3:>x<size#4:>"
    key == "24x32"          # the branches `h == 24` and `w == 32`
    key == "small"          # False at every size, with no guard

This module keeps this true: `are_equal` gives what `==` would give on the real keys, and leaves guards under which
that holds.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from torchferry.shapes.expr import Expr

#: A mark holds the serial number of an expression, and a format. It is plain ASCII, which `repr` leaves as it is.
_MARK = re.compile(r"<size#\d+:([^>]*)>")
#: A run of digits and marks. Two texts can be equal only if they have the same characters between their runs.
_NUMERAL = re.compile(r"((?:<size#\d+:[^>]*>|[0-9])+)")
#: With these formats, the text of a natural number is all digits, and no other number has it.
_DIGITS_FORMAT = re.compile(r"(0[0-9]+)?d?")


class SymbolicKey:
    """Wraps a key that contains symbolic sizes, because hashing the key itself would specialize them.

    The wrapper is hashed by identity. The interceptors find an entry by comparing `value` with the key that is wanted.
    """

    def __init__(self, value: Any) -> None:
        self.value = value


class Comparand:
    """Takes the place of a key with marks on one side of `==` or `!=`."""

    def __init__(self, key: Any, numbers: Mapping[str, Any]) -> None:
        self.key = key
        self._numbers = numbers

    def __eq__(self, other: object) -> bool:
        return are_equal(self.key, other.key if isinstance(other, Comparand) else other, self._numbers)

    __hash__ = None  # type: ignore[assignment]


def format_number(number: Any, spec: str) -> str:
    """Formats a symbolic number. That specializes it, unless the text is only a message or a key."""
    node = number.node
    if not isinstance(node.expr, Expr):
        return _real_text(number, spec)
    flow = node.guards.flow(as_text=True)
    if flow.is_message:
        return _real_text(number, spec)
    if flow.is_intercepted_key and ">" not in spec:
        mark = f"<size#{node.expr.serial}:{spec}>"
        node.guards.marked_numbers[mark] = number
        return mark
    node.guards.specializing_functions |= flow.lookups
    return _specialized_text(number, spec)


def text_by(function: Callable[[Any], str], number: Any) -> str:
    """Applies `str` or `repr` to a symbolic number whose text no format gives, as for a NumPy scalar."""
    node = number.node
    if isinstance(node.expr, Expr) and not node.guards.flow(as_text=True).is_message:
        node.guards.specialize_always(node.expr, node.hint)
    return function(number.plain_hint())


def _real_text(number: Any, spec: str) -> str:
    return format(number.plain_hint(), spec)


def _specialized_text(number: Any, spec: str) -> str:
    number.node.guards.specialize_always(number.node.expr, number.node.hint)
    return _real_text(number, spec)


def has_marks(key: Any) -> bool:
    """Whether it is text with a mark in it, or a tuple that holds such text."""
    if type(key) is tuple:
        return any(map(has_marks, key))
    return type(key) is str and _MARK.search(key) is not None


def filled_in(key: Any, numbers: Mapping[str, Any]) -> Any:
    """Returns the real key, which specializes its marked sizes. `numbers` gives the number for each mark."""
    if not has_marks(key):
        return key
    if isinstance(key, tuple):
        return tuple(filled_in(part, numbers) for part in key)
    return _MARK.sub(lambda mark: _specialized_text(numbers[mark[0]], mark[1]), key)


def are_equal(left: Any, right: Any, numbers: Mapping[str, Any]) -> bool:
    """Compares two keys, of which either may have marks or symbolic numbers in it."""
    if not has_marks(left) and not has_marks(right):
        return bool(left == right)
    if isinstance(left, tuple) and isinstance(right, tuple):
        return len(left) == len(right) and all(are_equal(x, y, numbers) for x, y in zip(left, right))
    if isinstance(left, str) and isinstance(right, str):
        return _texts_are_equal(left, right, numbers)
    if any(isinstance(key, int | float | bytes | None) for key in (left, right)):
        return False
    if all(isinstance(key, str | tuple) for key in (left, right)):
        return False
    return bool(filled_in(left, numbers) == filled_in(right, numbers))


def _texts_are_equal(left: str, right: str, numbers: Mapping[str, Any]) -> bool:
    if left == right:
        return True
    # The numerals are at the odd positions.
    left_parts = _NUMERAL.split(_with_marks_for_digits_only(left, numbers))
    right_parts = _NUMERAL.split(_with_marks_for_digits_only(right, numbers))
    if left_parts[::2] != right_parts[::2]:
        return False
    pairs = list(zip(left_parts[1::2], right_parts[1::2]))
    # Plain numerals go first, since they can decide the matter without a guard.
    pairs.sort(key=has_marks)
    return all(_numerals_are_equal(x, y, numbers) for x, y in pairs)


def _with_marks_for_digits_only(text: str, numbers: Mapping[str, Any]) -> str:
    """Fills in each mark whose text may hold more than digits: a sign, a point, or padding."""

    def replacement(mark: re.Match[str]) -> str:
        number = numbers[mark[0]]
        if isinstance(number, int) and _DIGITS_FORMAT.fullmatch(mark[1]) and number >= 0:
            return mark[0]
        return _specialized_text(number, mark[1])

    return _MARK.sub(replacement, text)


def _numerals_are_equal(left: str, right: str, numbers: Mapping[str, Any]) -> bool:
    if left == right:
        return True
    if not has_marks(left):
        left, right = right, left
    mark = _MARK.fullmatch(left)
    if mark is not None and not has_marks(right):
        return format(int(right), mark[1]) == right and bool(numbers[left] == int(right))
    other_mark = _MARK.fullmatch(right)
    if mark is not None and other_mark is not None and mark[1] == other_mark[1]:
        return bool(numbers[left] == numbers[right])
    return bool(filled_in(left, numbers) == filled_in(right, numbers))
