"""What the user asks for, before any of it has been looked at."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

FilePath = str | os.PathLike[str]


@dataclass
class ModelOptions:
    """A model, and all that is needed to build it."""

    model: Any
    #: A callable is called once the model's repo can be imported.
    args: Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None = None
    weights: FilePath | None = None
    weights_key: str | None = None
    load_with: str | None = None
    trust_pickle: bool = False
    paths: Sequence[FilePath] = field(default_factory=list)
    plugins: Sequence[FilePath] = field(default_factory=list)
    #: Each is a callable, or FILE.py:name.
    pre: Any = None
    post: Any = None


@dataclass
class Arguments:
    """Positional and keyword arguments together, for callers that have both."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class InputOptions:
    """The user's inputs, and what they say about them."""

    inputs: Any = None
    dynamic: Mapping[str, Any] | None = None
    ranges: Mapping[str, tuple[int, int]] | None = None
    samples: Sequence[Any] | None = None
    input_names: Sequence[str] | None = None
    output_names: Sequence[str] | None = None
    #: How an input that is the path of an image is prepared.
    image: Mapping[str, Any] | None = None
