"""Makes Python's garbage collector run less often while a job builds its graphs."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

#: New objects between two collections. Python's default is 700 or 2,000. Nearly all of a job's objects live to its end,
#: and at that rate they soon set off a search of the whole heap, in which torch has half a million.
_YOUNG_OBJECTS = 20_000


@contextlib.contextmanager
def fewer_collections() -> Iterator[None]:
    """A threshold that is higher already, or 0 for no collections, stays. The caller holds `patching.LOCK`."""
    youngest, *older = gc.get_threshold()
    if youngest:
        gc.set_threshold(max(youngest, _YOUNG_OBJECTS), *older)
    try:
        yield
    finally:
        gc.set_threshold(youngest, *older)
