"""Tensors inside nested containers: finding them, naming them, and putting others in their place."""

from __future__ import annotations

import argparse
import collections
import copy
import dataclasses
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchferry.core.errors import UsageError
from torchferry.core.origin import is_user_code
from torchferry.core.resource_limits import NESTING

Path = tuple[Any, ...]


def children(value: Any) -> list[tuple[Any, Any]] | None:
    """The keys and items of a list, tuple, mapping or dataclass."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(zip(getattr(value, "_fields", None) or getattr(value, "__match_args__", range(len(value))), value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type | torch.nn.Module):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return None


def attributes(value: Any) -> list[tuple[Any, Any]] | None:
    """Like `children`, but it also opens the plain objects of the user's own classes."""
    if (found := children(value)) is not None:
        return found
    return list(vars(value).items()) if is_plain_object(value) else None


def is_plain_object(value: Any) -> bool:
    if isinstance(value, torch.Tensor | torch.nn.Module | type) or not hasattr(value, "__dict__"):
        return False
    if isinstance(value, types.SimpleNamespace | argparse.Namespace | torch.distributions.Distribution):
        return True
    home = type(value).__module__
    return home != "builtins" and is_user_code(getattr(sys.modules.get(home), "__file__", None) or home)


Opener = Callable[[Any], list[tuple[Any, Any]] | None]


def leaves(value: Any, opener: Opener = children, path: Path = (), within: Path = ()) -> Iterator[tuple[Path, Any]]:
    items = None if id(value) in within else opener(value)
    if len(path) > NESTING:
        raise UsageError(f"The model's arguments or results are nested more than {NESTING} deep.")
    if items is None:
        yield path, value
    for key, item in items or ():
        yield from leaves(item, opener, (*path, key), (*within, id(value)))


def is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")


def arrays(value: Any) -> list[tuple[Path, Any]]:
    """Every tensor or NumPy array, wherever it is."""
    return [(path, leaf) for path, leaf in leaves(value, attributes) if is_array(leaf)]


def results(value: Any) -> list[tuple[Path, Any]]:
    """The outputs in what a model returned. Other objects, such as a cache, count only when there is nothing else."""
    return [(path, leaf) for path, leaf in leaves(value) if isinstance(leaf, torch.Tensor)] or arrays(value)


def rebuilt(value: Any, change: Callable[[Any], Any], within: Path = ()) -> Any:
    """A copy of the containers, with `change` applied to each array in the order of `arrays`."""
    if is_array(value):
        return change(value)
    if id(value) in within or (children(value) is None and not arrays(value)):
        return value
    items = [(key, rebuilt(item, change, (*within, id(value)))) for key, item in attributes(value) or ()]
    if isinstance(value, tuple):
        parts = [item for _, item in items]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if isinstance(value, Mapping) and not hasattr(value, "__setitem__"):
        return dict(items)
    result = copy.copy(value)
    for key, item in items:
        if isinstance(value, Mapping | list):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result


def names(paths: Sequence[Path], default: str, taken: Sequence[str] = ()) -> list[str]:
    """The last key of each path, with the indices after it; more of the path where that is not unique."""

    def name(path: Path, whole: bool) -> str:
        keys = [index for index, key in enumerate(path) if isinstance(key, str)]
        parts = path if whole else path[keys[-1] :] if keys else path
        if not keys:
            parts = (default, *parts) if len(paths) > 1 else (default,)
        return re.sub(r"[^\w.\-/]+", "_", "_".join(map(str, parts))) or default

    short = [name(path, whole=False) for path in paths]
    counts, chosen = collections.Counter(short), list(taken)
    for path, candidate in zip(paths, short):
        candidate = candidate if counts[candidate] == 1 else name(path, whole=True)
        while candidate in chosen:
            candidate += "_out" if taken else "_"
        chosen.append(candidate)
    return chosen[len(taken) :]
