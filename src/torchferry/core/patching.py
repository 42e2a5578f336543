"""Temporary patches of what the whole process shares. They are made by one thread at a time, and always undone."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

#: Held for a whole job, as torch's modules, its random state and `sys.path` belong to the whole process.
LOCK = threading.RLock()

_ABSENT = object()


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of a module, class or object for the duration of the block.

    The old value is read from the owner's own `__dict__`. So a descriptor such as a staticmethod is put back as it
    was, and an attribute that was only inherited is inherited again.
    """
    with LOCK:
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        try:
            yield
        finally:
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
