"""Keeps a file's state in step with what the script does to its model.

The file is fed its own state, and never PyTorch's. But the script knows only the model, and may reset it between two
videos, or use two instances or two caches in turn. So PyTorch runs each call too, and before the next one the model's
state is looked at:

    as the last call left it       the file goes on from its own
    as it was before any call      the file starts anew
    anything else                  an error, as the file cannot follow
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch.nn import Module

from torchferry.core.arrays import Feed
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError
from torchferry.sources import state_places
from torchferry.sources.call_form import CallForm

#: A script may drop a model or a cache without our seeing it. Only this many of the latest are remembered.
_MOST_SEQUENCES = 64


class _Left(NamedTuple):
    """What the last call of a sequence left: a digest of the model's state, and the file's state."""

    digest: str
    state: Feed


class CarriedState:
    """The state of one file, for each module and each set of carried arguments that the script calls it with."""

    def __init__(self, path: Path, form: CallForm, first: Feed, diagnostics: Diagnostics) -> None:
        self._path = path
        self._form = form
        self._first = first
        self._diagnostics = diagnostics
        self._first_digests = {form.first_state}
        self._sequences: dict[tuple[int, ...], _Left] = {}

    def before_call(self, module: Module, arguments: Mapping[str, Any]) -> Feed:
        """Returns the state to feed the file."""
        digest = state_places.digest(self._form.state, module, arguments)
        left = self._sequences.get(self._key(module, arguments))
        if left is not None and left.digest == digest:
            return left.state
        if digest in self._first_digests:
            return self._first
        if self._sequences:
            raise ConversionError(
                f"Between two calls, the script has changed the state of {self._form.class_name} otherwise than by "
                f"a whole reset. {self._path} carries its own state, and cannot follow that.",
                hint="Make a new model or cache for each sequence, or reset every part of the state.",
            )
        self._first_digests.add(digest)
        self._diagnostics.warn(
            f"The script's {self._form.class_name} starts from another state than {self._path}, which used its own."
        )
        return self._first

    def after_call(self, module: Module, arguments: Mapping[str, Any], state: Feed) -> None:
        """PyTorch must have run the call too."""
        key = self._key(module, arguments)
        self._sequences.pop(key, None)
        self._sequences[key] = _Left(state_places.digest(self._form.state, module, arguments), state)
        if len(self._sequences) > _MOST_SEQUENCES:
            del self._sequences[next(iter(self._sequences))]

    def _key(self, module: Module, arguments: Mapping[str, Any]) -> tuple[int, ...]:
        return id(module), *(id(arguments.get(name)) for name in self._form.carried_arguments)
