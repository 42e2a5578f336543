"""Opens and captures a source ahead of its conversion, so that several conversions can share the work.

Nothing up to the first capture depends on the target. `batch` does that much once, and then forks a process for each
target, in which the ordinary conversion finds its source open and its first graph made:

    opened = Opened(captured(open_for_any_target(request, diagnostics)))
    ...                     # fork
    with opened as source:  # no work, and leaving the block closes the source as usual
        source.capture(Attempt())

An error is kept too, and raised where the conversion would have met it. So retries, messages and reports are those of a
conversion on its own. The stages change a graph in place, so each process can use what was opened only once.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

from torchferry.core.errors import MismatchError
from torchferry.pipeline.source import Attempt, GraphSource
from torchferry.verification.captured_graph import CapturedGraph

T = TypeVar("T")


class Opened(Generic[T]):
    """Enters a context manager at once. A later `with` block gets its value or its error, and leaves it."""

    def __init__(self, opening: AbstractContextManager[T]) -> None:
        self.error: Exception | None = None
        self._stack = contextlib.ExitStack()
        try:
            self._value = self._stack.enter_context(opening)
        except Exception as error:
            self.error = error

    def __enter__(self) -> T:
        if self.error is not None:
            raise self.error
        return self._value

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)


@contextlib.contextmanager
def captured(opening: AbstractContextManager[GraphSource]) -> Iterator[GraphSource]:
    """Opens a source, and makes the first attempt's graph before it is asked for."""
    with opening as source:
        yield _CapturedSource(source)


class _CapturedSource(GraphSource):
    """Has the outcome of the first attempt ready. A retry captures again."""

    def __init__(self, source: GraphSource) -> None:
        self._source = source
        self._first: CapturedGraph | MismatchError | None
        try:
            self._first = source.capture(Attempt())
        except MismatchError as error:
            self._first = error

    def capture(self, attempt: Attempt) -> CapturedGraph:
        outcome = self._first or self._source.capture(attempt)
        self._first = None
        self.traced_axes = self._source.traced_axes
        if isinstance(outcome, MismatchError):
            raise outcome
        return outcome
