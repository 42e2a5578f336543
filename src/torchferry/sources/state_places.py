"""Finds a stateful file's state again in the model of another process, and takes a digest of it.

A file stores where its model keeps the state, as in `["self", ".cell", ".history"]`. `replay` compares digests of
those places between calls, to see when the script has reset the model.
"""

from __future__ import annotations

import collections
import hashlib
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchferry.sources import access_paths, fingerprint, pytree
from torchferry.sources.access_paths import AccessPath, Attribute

#: The name of `self` or of an argument, and then steps: `.name` for an attribute, or a key or an index in a list.
StoredPath = list[Any]


def to_json(paths: Iterable[AccessPath]) -> list[StoredPath]:
    """Leaves out the places that are reached through a global or a closure."""
    stored = []
    for root, *steps in paths:
        if type(root) is str and all(isinstance(step, Attribute) or type(step) in (str, int) for step in steps):
            stored.append([root, *(f".{step.name}" if isinstance(step, Attribute) else [step] for step in steps)])
    return stored


def digest(paths: Sequence[StoredPath], model: torch.nn.Module, arguments: Mapping[str, Any]) -> str:
    """Is equal for equal contents of the places, whichever objects hold them."""
    roots = {**arguments, "self": model}
    leaves = []
    for root, *steps in paths:
        value = _follow(roots.get(root), steps)
        leaves.append([(path, _summary(leaf)) for path, leaf in pytree.leaves(value, _contents)])
    return hashlib.sha256(repr(leaves).encode(errors="backslashreplace")).hexdigest()[:16]


def _follow(value: Any, steps: Sequence[Any]) -> Any:
    try:
        for step in steps:
            if isinstance(step, str):
                for name in step.split(".")[1:]:
                    value = getattr(value, name)
            else:
                value = value[step[0]]
    except (AttributeError, LookupError, TypeError):  # A place that the first call has yet to make.
        return access_paths.ABSENT
    return value


def _contents(value: Any) -> pytree.Items | None:
    if isinstance(value, collections.deque):
        return list(enumerate(value))
    return pytree.attributes(value)


def _summary(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return tuple(leaf.shape), fingerprint.checksum([leaf])
    if isinstance(leaf, np.ndarray):
        return leaf.shape, zlib.crc32(leaf.tobytes())
    if type(leaf) in access_paths.ATOM_TYPES or isinstance(leaf, np.generic):
        return leaf
    return type(leaf).__name__
