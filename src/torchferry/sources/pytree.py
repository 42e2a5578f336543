"""Finds the tensors inside nested containers, names them, and puts others in their place.

A model takes and returns any nesting of containers, and a file has a flat list of named tensors. In
`{"boxes": [a, b], "score": c}` the tensors have the paths `("boxes", 0)`, `("boxes", 1)` and `("score",)`, and the
names `boxes_0`, `boxes_1` and `score`. Unlike torch's pytree, this one also opens objects of the user's own classes.
"""

from __future__ import annotations

import argparse
import collections
import copy
import dataclasses
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchferry.core.errors import UsageError
from torchferry.core.origin import file_of_module, is_user_code
from torchferry.core.resource_limits import NESTING

#: The keys, indices and attribute names that lead from the root to a leaf.
Path = tuple[Any, ...]
#: The contents of a container: each item with its key, index or attribute name.
Items = list[tuple[Any, Any]]
#: Returns the contents of a value, or None for a leaf.
Opener = Callable[[Any], Items | None]


def children(value: Any) -> Items | None:
    """The contents of a list, tuple, mapping or dataclass. None for anything else."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        # A named tuple has `_fields`, and torch's own, such as the result of `max`, have `__match_args__`.
        keys = getattr(value, "_fields", None) or getattr(value, "__match_args__", range(len(value)))
        return list(zip(keys, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type | torch.nn.Module):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return None


def attributes(value: Any) -> Items | None:
    """Like `children`, but it also opens plain objects."""
    items = children(value)
    if items is None and is_plain_object(value):
        return list(vars(value).items())
    return items


def is_plain_object(value: Any) -> bool:
    """Whether it is a namespace, a distribution, or an object of the model's own code that is no tensor or module."""
    if isinstance(value, torch.Tensor | torch.nn.Module | type) or not hasattr(value, "__dict__"):
        return False
    if isinstance(value, types.SimpleNamespace | argparse.Namespace | torch.distributions.Distribution):
        return True
    module_name = type(value).__module__
    if module_name == "builtins":  # it has no file to judge by
        return False
    return is_user_code(file_of_module(module_name))


def is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def is_array(value: Any) -> bool:
    """Whether it is a tensor, or a NumPy array of bools, integers or floats."""
    return isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")


def is_number(value: Any) -> bool:
    """Whether it is a real number or a bool, of Python or of NumPy."""
    return isinstance(value, int | float | np.bool_ | np.integer | np.floating)


def leaves(
    value: Any, opener: Opener = children, path: Path = (), ancestors: tuple[int, ...] = ()
) -> Iterator[tuple[Path, Any]]:
    """Yields each leaf with its path, depth first. A container counts as a leaf where it is inside itself."""
    items = None if id(value) in ancestors else opener(value)
    if len(path) > NESTING:
        raise UsageError(f"The model's arguments or results are nested more than {NESTING} deep.")
    if items is None:
        yield path, value
        return
    for key, item in items:
        yield from leaves(item, opener, (*path, key), (*ancestors, id(value)))


def arrays(value: Any) -> list[tuple[Path, Any]]:
    """Every tensor or NumPy array, including those in plain objects."""
    return [(path, leaf) for path, leaf in leaves(value, attributes) if is_array(leaf)]


def output_tensors(value: Any) -> list[tuple[Path, Any]]:
    """The outputs in what a model returned: the tensors in its containers.

    NumPy arrays, and the tensors in plain objects such as a cache, count only when there is nothing else.
    """
    tensors = [(path, leaf) for path, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]
    return tensors or arrays(value)


def map_arrays(value: Any, function: Callable[[Any], Any], ancestors: tuple[int, ...] = ()) -> Any:
    """Copies the containers, and applies `function` to each array, in the order of `arrays`.

    A plain object that holds no array is shared with the original.
    """
    if is_array(value):
        return function(value)
    if id(value) in ancestors or (children(value) is None and not arrays(value)):
        return value
    ancestors = (*ancestors, id(value))
    items = [(key, map_arrays(item, function, ancestors)) for key, item in attributes(value) or ()]
    return _with_items(value, items)


def with_leaves(value: Any, new_leaves: Mapping[Path, Any]) -> Any:
    """Puts other leaves at these paths. Only the containers on the way to them are copied."""
    if not new_leaves:
        return value
    if () in new_leaves:
        return new_leaves[()]
    items = []
    for key, item in attributes(value) or ():
        inside = {path[1:]: leaf for path, leaf in new_leaves.items() if path[0] == key}
        items.append((key, with_leaves(item, inside)))
    return _with_items(value, items)


def _with_items(container: Any, items: Items) -> Any:
    """A container like this one, with other contents. A mapping that cannot be written to becomes a dict."""
    if isinstance(container, tuple):
        parts = [item for _, item in items]
        if is_named_tuple(container):
            return type(container)(*parts)
        return type(container)(parts)
    if isinstance(container, Mapping) and not hasattr(container, "__setitem__"):
        return dict(items)
    result = copy.copy(container)
    for key, item in items:
        if isinstance(container, Mapping | list):
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # this works on a frozen dataclass too
    return result


def dotted_prefixes(path: Path) -> list[str]:
    """The names by which an option can mean a leaf or a container around it: `data`, `data.left`, `data.left.0`."""
    return [".".join(map(str, path[:length])) for length in range(1, len(path) + 1)]


def unique_names(paths: Sequence[Path], default: str, taken: Sequence[str] = ()) -> list[str]:
    """Gives each path a name of its own, which is not among `taken`.

    The name is the path's last string key with the indices after it, or the whole path where that would not be unique.
    A path of indices alone is named after `default`: `output_0`, or just `output` if it is the only one.
    """

    def name_of(path: Path, whole: bool) -> str:
        key_positions = [position for position, key in enumerate(path) if isinstance(key, str)]
        if key_positions:
            parts = path if whole else path[key_positions[-1] :]
        elif len(paths) > 1:
            parts = (default, *path)
        else:
            parts = (default,)
        return re.sub(r"[^\w.\-/]+", "_", "_".join(map(str, parts))) or default

    short_names = [name_of(path, whole=False) for path in paths]
    counts = collections.Counter(short_names)
    suffix = "_out" if taken else "_"
    used = list(taken)
    for path, name in zip(paths, short_names):
        if counts[name] > 1:
            name = name_of(path, whole=True)
        while name in used:
            name += suffix
        used.append(name)
    return used[len(taken) :]
