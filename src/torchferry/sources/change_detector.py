"""Finds the containers of a snapshot that may have changed, without a loop in Python."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from itertools import chain, compress
from typing import Any

import torch

from torchferry.sources.saved_state import SavedContainer, differs


class ChangeDetector:
    """Tells quickly which containers may have changed.

    It is asked again and again, and the usual answer is none. To give that answer without a loop in Python, this
    class holds views that follow the containers, such as `dict.values()`, and one flat list of the objects that those
    views are expected to show.
    """

    def __init__(self, containers: dict[int, SavedContainer]) -> None:
        # These three run in parallel: a container's `id`, a view of it, and what that view should show.
        self._identities: list[int] = []
        self._views: list[Any] = []
        self._expected: list[list[Any]] = []
        #: The attributes of the modules that were saved in training mode. A switch to eval mode makes no suspect.
        self.saved_in_training: list[SavedContainer] = []
        for identity, saved in containers.items():
            self._watch(identity, saved.container, list(saved.contents))
            if isinstance(saved.owner, torch.nn.Module):
                # The model runs in eval mode, whichever mode it was saved in.
                values = [False if key == "training" else value for key, value in saved.contents.items()]
                self._watch(identity, saved.container.values(), values)
                if saved.contents.get("training"):
                    self.saved_in_training.append(saved)
            elif saved.contents and isinstance(saved.contents, dict):
                in_storage_order = [saved.contents.get(key) for key in dict.keys(saved.container)]
                self._watch(identity, dict.values(saved.container), in_storage_order)
        self._expected_lengths = list(map(len, self._expected))
        self._expected_items = list(chain.from_iterable(self._expected))

    def _watch(self, identity: int, view: Any, expected: list[Any]) -> None:
        self._identities.append(identity)
        self._views.append(view)
        self._expected.append(expected)

    def suspects(self) -> Iterable[int]:
        """The `id` of each container that does not show what is expected."""
        if list(map(len, self._views)) == self._expected_lengths:
            nonempty_views = compress(self._views, self._expected_lengths)
            if all(map(operator.is_, chain.from_iterable(nonempty_views), self._expected_items)):
                return ()
        # Most views are of empty dicts of hooks, which need no closer look.
        needs_look = list(map(operator.or_, map(len, self._views), self._expected_lengths))
        differences = map(differs, compress(self._views, needs_look), compress(self._expected, needs_look))
        return dict.fromkeys(compress(compress(self._identities, needs_look), differences))
