"""Reads files written by `torch.save` without running their code.

A pickle can name any function, and loading it calls that function. `torch.load(weights_only=True)` is safe, but it
refuses a whole checkpoint for one foreign object, such as the `argparse.Namespace` saved beside the weights. Here, only
what builds tensors and plain containers is real. Every other name becomes `Inert`, so the tensors can still be read.
"""

from __future__ import annotations

import collections
import pickle
import re
import types
import warnings
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch

from torchferry.compat import torch_private
from torchferry.core.errors import UsageError, describe_exception
from torchferry.core.staging import head_of
from torchferry.sources import mapped_weights

_SAFE_CONTAINERS = {
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("builtins", "set"): set,
    ("__builtin__", "set"): set,  # as Python 2 spelled it
    ("torch", "Size"): torch.Size,
}
#: Enough of a file's start to tell what kind it is.
_HEAD_BYTES = 512
_UTF8_BOM = b"\xef\xbb\xbf"
_ZIP_MAGIC = b"PK\x03\x04"


class LoadedFile(NamedTuple):
    """What a file held, with its tensors on the CPU."""

    content: Any
    #: The dotted names of the classes and functions that `Inert` replaced.
    refused: list[str]


class Inert:
    """A placeholder for any class or function that a file names. It keeps what is put in it, and does nothing."""

    #: The object's attributes, and its items if it was a dict or a list.
    contents: dict[Any, Any]

    def __new__(cls, *_: Any, **__: Any) -> Inert:
        # Unpickling may skip `__init__`.
        self = super().__new__(cls)
        self.contents = {}
        return self

    def __init__(self, *_: Any, **__: Any) -> None:
        """Ignores the arguments."""

    def __call__(self, *_: Any, **__: Any) -> Inert:
        return Inert()

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.contents.update(state)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.contents[key] = value

    def append(self, item: Any) -> None:
        self.contents[len(self.contents)] = item


def is_inert_module(value: Any) -> bool:
    """Whether it was saved as a `torch.nn.Module`, and read without its class."""
    return isinstance(value, Inert) and torch_private.are_module_attributes(value.contents)


def holds_inert(value: Any) -> bool:
    """Whether any part of it was replaced by a placeholder."""
    if isinstance(value, dict):
        return any(map(holds_inert, [*value, *value.values()]))
    if isinstance(value, list | tuple | set | frozenset):
        return any(map(holds_inert, value))
    return value is Inert or isinstance(value, Inert)


def load(path: Path, trust: bool, allow_layers: bool = False, may_map: bool = False) -> LoadedFile:
    """Reads a pickle or a safetensors file.

    With `trust`, the pickle's code runs. With `allow_layers`, the classes of `torch.nn` are real even without trust.
    With `may_map`, the tensors of a large pickle are read only when they are used, as those of safetensors always are.
    """
    head = check_file(path)
    if is_torchscript(path) and not trust:
        raise UsageError(
            f"{path} is a TorchScript program, and loading it runs its code.",
            hint="Pass it as MODEL, or add --trust-pickle.",
        )
    try:
        if head[8:9] == b"{":  # safetensors starts with a length of 8 bytes, and then JSON
            return LoadedFile(safetensors.torch.load_file(path), [])
        return _unpickle(path, trust, allow_layers, is_mapped=may_map and _is_worth_mapping(path))
    except UsageError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        if trust and isinstance(error, ImportError | AttributeError):
            message = f"{path} needs code that is not here. {describe_exception(error)}"
            raise UsageError(message, hint="Add its folder with --path.") from error
        message = f"{path} is truncated, damaged or no PyTorch checkpoint. {describe_exception(error)}"
        hint = "Download it again. If it is in the model's own format, name the method that reads it with --load-with."
        raise UsageError(message, hint=hint) from error


def _is_worth_mapping(path: Path) -> bool:
    """torch would map an archive that someone has compressed, too, and take the compressed bytes for the weights."""
    if path.stat().st_size < mapped_weights.LARGE_BYTES or head_of(path, 2) != b"PK" or is_torchscript(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())


def _unpickle(path: Path, trust: bool, allow_layers: bool, is_mapped: bool) -> LoadedFile:
    refused: list[str] = []
    pickle_module = pickle if trust else _restricted_pickle_module(allow_layers, refused)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"), path.open("rb") as file:
        # latin1 reads the strings of Python 2.
        source = path if is_mapped else file
        content = torch.load(source, "cpu", pickle_module, weights_only=False, mmap=is_mapped, encoding="latin1")
    return LoadedFile(content, refused)


def _restricted_pickle_module(allow_layers: bool, refused: list[str]) -> types.ModuleType:
    """A replacement for `pickle` in `torch.load`. It appends to `refused` each name that it makes `Inert`."""

    class Unpickler(pickle.Unpickler):
        """Gives an inert object for each global that is not known to be safe, and notes its name."""

        def find_class(self, module: str, name: str) -> Any:
            found = _find_safe_global(module, name, allow_layers)
            if found is not None:
                return found
            refused.append(f"{module}.{name}")
            return Inert

    def load(file: Any, **options: Any) -> Any:
        return Unpickler(file, **options).load()

    pickle_module = types.ModuleType("restricted_pickle")
    vars(pickle_module).update(Unpickler=Unpickler, load=load)
    return pickle_module


def _find_safe_global(module: str, name: str, allow_layers: bool) -> Any:
    """The object for a name in a pickle, or None if the file may not use it."""
    if module == "torch":
        if isinstance(vars(torch).get(name), torch.dtype | torch.qscheme) or re.fullmatch(r"[A-Z]\w+Storage", name):
            return getattr(torch, name)
    elif allow_layers and re.fullmatch(r"torch\.nn\.modules\.\w+", module):
        return _find_layer(name)
    return torch_private.tensor_rebuilder(module, name) or _SAFE_CONTAINERS.get((module, name))


def _find_layer(name: str) -> type | None:
    # MultiheadAttention holds a subclass of Linear that `torch.nn` does not export.
    layer = getattr(torch.nn, name, None) or getattr(torch.nn.modules.linear, name, None)
    if isinstance(layer, type) and issubclass(layer, torch.nn.Module):
        return layer
    return None


def is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def check_file(path: Path) -> bytes:
    """Raises a clear error for what a failed download leaves in place of a checkpoint. Returns the first bytes."""
    head = head_of(path, _HEAD_BYTES)
    text = head.removeprefix(_UTF8_BOM).lstrip().lower()
    if not head:
        raise UsageError(f"{path} is empty.", hint="Download it again.")
    if text.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the weights.", hint="Run `git lfs pull` in its repository.")
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"<!--")):
        raise UsageError(
            f"{path} is an HTML download page, not the weights.", hint="Download the file itself in a browser."
        )
    if head.startswith(_ZIP_MAGIC) and not zipfile.is_zipfile(path):
        raise UsageError(f"{path} is truncated: its archive has no end.", hint="Download it again.")
    return head
