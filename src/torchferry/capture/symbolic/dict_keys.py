"""Dictionary keys that contain symbolic sizes, as in a model's `self.cache[height, width]`."""

from __future__ import annotations

from typing import Any


class SymbolicKey:
    """Wraps a key that contains symbolic sizes, because hashing the key itself would specialize them.

    The wrapper is hashed by identity. The interceptors find an entry by comparing `value` with the key that is wanted.
    """

    def __init__(self, value: Any) -> None:
        self.value = value
