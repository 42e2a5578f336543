"""Walks a protobuf message in place. The libraries can only parse all of one, weights included."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_WIDTHS = {1: 8, 5: 4}
_DELIMITED = 2


def _varint(view: memoryview, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        number, at = number | (view[at] & 0x7F) << shift, at + 1
        if view[at - 1] < 0x80:
            return number, at
    raise ValueError("a number is too long")


def _spans(view: memoryview) -> Iterator[tuple[int, Any, memoryview]]:
    """Each field's number, its value, and all its bytes."""
    at = 0
    while (start := at) < len(view):
        key, at = _varint(view, at)
        value: Any
        if key & 7 not in (0, _DELIMITED, *_WIDTHS):
            raise ValueError("a field is of no known kind")
        value, at = (_WIDTHS[key & 7], at) if key & 7 in _WIDTHS else _varint(view, at)
        if key & 7:
            value, at = view[at : at + value], at + value
        if at > len(view):
            raise ValueError("a field runs past the end")
        yield key >> 3, value, view[start:at]


def fields(view: memoryview) -> Iterator[tuple[int, Any]]:
    """A number, or a view of bytes that nothing has touched yet."""
    return ((number, value) for number, value, _ in _spans(view))


def message(view: memoryview | None = None) -> dict[int, list[Any]]:
    found = collections.defaultdict(list)
    for number, value in fields(view or memoryview(b"")):
        found[number].append(value)
    return found


def text(values: list[memoryview]) -> str:
    return str(values[0], "utf-8", "replace") if values else ""


def signed(number: int) -> int:
    return number - (number >> 63 << 64)


def rewritten(view: memoryview, changes: Mapping[int, Callable[[memoryview], bytes] | None]) -> bytes:
    """The message with some fields changed by a function, or dropped."""
    parts: list[Any] = []
    for number, value, whole in _spans(view):
        if number not in changes:
            parts.append(whole)
        elif change := changes[number]:
            parts += [_encoded(number << 3 | _DELIMITED), _encoded(len(content := change(value))), content]
    return b"".join(parts)


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _encoded(number >> 7)
