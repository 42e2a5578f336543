"""Reads a checkpoint that is split over several files, as Hugging Face saves large ones.

An index such as `model.safetensors.index.json` says which shard holds each tensor. The user may name the index, any
shard beside it, or their folder.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchferry.core.errors import UsageError, list_briefly
from torchferry.sources.models import pickles

_INDEX_PATTERN = "*.index*.json"
_CHECKPOINT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")


def load(path: Path, trust: bool) -> Any:
    """The content of a checkpoint, whether it is sharded or not."""
    if path.is_dir():
        path = _only_checkpoint_in(path)
    if path.suffix.lower() == ".json":
        return _load_shards(path, trust)
    for index in sorted(path.parent.glob(_INDEX_PATTERN)):
        with contextlib.suppress(_NoIndexError):
            if path.name in _read_index(index).values():
                return _load_shards(index, trust)
    return pickles.load(path, trust, may_map=True).content


class _NoIndexError(UsageError):
    """A JSON file is something else than an index of shards."""


def _only_checkpoint_in(folder: Path) -> Path:
    indexes = sorted(folder.glob(_INDEX_PATTERN))
    shards = {name for index in indexes for name in _read_index(index).values()}
    others = [file for file in folder.iterdir() if file.suffix in _CHECKPOINT_SUFFIXES and file.name not in shards]
    found = [*indexes, *sorted(others)]
    if not found:
        raise UsageError(f"{folder} is a folder, and holds no checkpoint.", hint="Name the file with --weights.")
    if len(found) > 1:
        names = list_briefly([file.name for file in found])
        raise UsageError(f"{folder} holds several checkpoints: {names}.", hint=f"Name one, as in --weights {found[0]}.")
    return found[0]


def _read_index(index: Path) -> dict[str, str]:
    """The name of the shard for each key."""
    try:
        return {key: str(name) for key, name in json.loads(index.read_bytes())["weight_map"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _NoIndexError(f"{index} is neither a checkpoint nor an index of shards with a weight_map.") from error


def _load_shards(index: Path, trust: bool) -> dict[str, Any]:
    shard_names = _read_index(index)
    shards = {}
    for name in dict.fromkeys(shard_names.values()):
        if not (index.parent / name).is_file():
            raise UsageError(f"{index} lists the shard {name}, which is not there.", hint="Download it too.")
        shards[name] = pickles.load(index.parent / name, trust, may_map=True).content
    for key, name in shard_names.items():
        if not isinstance(shards[name], Mapping) or key not in shards[name]:
            raise UsageError(f"{index} says that {name} holds {key}, and it does not.", hint="Download both again.")
    return {key: shards[name][key] for key, name in shard_names.items()}
