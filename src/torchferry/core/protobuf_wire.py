"""Reads protobuf's wire format in place, without a schema.

`torchferry inspect` wants the structure of a model, but protobuf's libraries can only parse a whole message, with its
gigabytes of weights. They also need the schema, which for TensorFlow and Caffe2 comes only with the framework.

On the wire, a message is a sequence of fields. Each starts with a key, `number << 3 | wire type`. A varint follows, or
a length and that many bytes, which may be a string or another message:

    08 96 01        field 1, a varint: 150
    12 02 68 69     field 2, two bytes: "hi"

For these seven bytes, `parse` gives `{1: [150], 2: [<memoryview of b"hi">]}`. The caller knows from the .proto file
what each number means, and parses a nested message only if it needs it.

What stays true:

- Reading copies nothing. Bytes are returned as views, so weights in a memory-mapped file are never loaded.
- Bytes that break the wire format raise ValueError, or IndexError if they end inside a varint.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

#: The values of each field, by its number. A field that is absent gives an empty list.
Message = dict[int, list[Any]]

# The wire types.
_VARINT = 0
_FIXED_64 = 1
_LENGTH_DELIMITED = 2
_FIXED_32 = 5
_FIXED_LENGTHS = {_FIXED_64: 8, _FIXED_32: 4}

#: A varint has seven bits in each byte, so 64 bits take ten. A byte's high bit says that another byte follows.
_LONGEST_VARINT = 10


class Field(NamedTuple):
    """One field of a message, as it lies in the file."""

    number: int
    #: An int for a varint, and otherwise a view of the payload.
    value: Any
    #: All of the field's bytes, with its key.
    encoded: memoryview


def fields(view: memoryview) -> Iterator[Field]:
    """Yields the fields of a message in order. It reads no further than the caller asks."""
    position = 0
    while position < len(view):
        start = position
        key, position = _read_varint(view, position)
        value, position = _read_value(view, position, wire_type=key & 0b111)
        yield Field(key >> 3, value, view[start:position])


def _read_value(view: memoryview, position: int, wire_type: int) -> tuple[int | memoryview, int]:
    """Returns the value and the position after it."""
    if wire_type == _VARINT:
        return _read_varint(view, position)
    if wire_type == _LENGTH_DELIMITED:
        length, position = _read_varint(view, position)
    elif wire_type in _FIXED_LENGTHS:
        length = _FIXED_LENGTHS[wire_type]
    else:
        raise ValueError("a field has an unknown wire type")
    end = position + length
    if end > len(view):
        raise ValueError("a field runs past the end")
    return view[position:end], end


def _read_varint(view: memoryview, position: int) -> tuple[int, int]:
    """Returns the number and the position after it."""
    number = 0
    for index in range(_LONGEST_VARINT):
        byte = view[position + index]
        number |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return number, position + index + 1
    raise ValueError("a varint is too long")


def _encode_varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def parse(view: memoryview | None) -> Message:
    """Parses one level of a message. None is an empty message."""
    message: Message = collections.defaultdict(list)
    if view:
        for field in fields(view):
            message[field.number].append(field.value)
    return message


def submessage(values: list[memoryview]) -> Message:
    """Reads an optional message field, which is empty if it is absent."""
    return parse(values[0] if values else None)


def texts(values: list[memoryview]) -> list[str]:
    """Reads a repeated string field."""
    return [str(value, "utf-8", "replace") for value in values]


def text(values: list[memoryview]) -> str:
    """Reads an optional string field, which is empty if it is absent."""
    return texts(values[:1])[0] if values else ""


def integer(values: list[int]) -> int:
    """Reads an optional integer field, which is 0 if it is absent. Negative numbers are in 64-bit two's complement."""
    unsigned = sum(values)  # there is one value or none
    sign_bit = unsigned >> 63
    return unsigned - (sign_bit << 64)


def rewrite(view: memoryview, changes: Mapping[int, Callable[[memoryview], bytes] | None]) -> bytes:
    """Returns a copy of a message in which some fields are changed.

    `changes` maps a field's number to None, which drops the field, or to a function from its old payload to the new.
    """
    parts: list[bytes | memoryview] = []
    for field in fields(view):
        if field.number not in changes:
            parts.append(field.encoded)
            continue
        change = changes[field.number]
        if change is not None:
            payload = change(field.value)
            key = field.number << 3 | _LENGTH_DELIMITED
            parts += [_encode_varint(key), _encode_varint(len(payload)), payload]
    return b"".join(parts)
