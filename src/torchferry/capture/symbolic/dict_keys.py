"""Keys of the model's caches that hold sizes."""

from __future__ import annotations

from typing import Any


class SymbolicKey:
    """A key that holds sizes. Its hash would fix them, so it is found by comparing instead."""

    def __init__(self, value: Any) -> None:
        self.value = value
