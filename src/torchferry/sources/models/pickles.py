"""Reads files written by `torch.save` without running their code."""

from __future__ import annotations

import collections
import pickle
import re
import types
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from torchferry.core.errors import UsageError, describe_exception
from torchferry.core.staging import head_of

_REBUILDERS = {
    "_rebuild_tensor",
    "_rebuild_tensor_v2",
    "_rebuild_tensor_v3",
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
}


class Inert:
    """Takes the place of any class or function that a file names. It keeps what it is given, and does nothing."""

    def __new__(cls, *_: Any, **__: Any) -> Inert:
        self = super().__new__(cls)
        self.contents = {}
        return self

    def __init__(self, *_: Any, **__: Any) -> None:
        self.contents: dict[Any, Any]

    def __call__(self, *_: Any, **__: Any) -> Inert:
        return Inert()

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.contents.update(state)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.contents[key] = value

    def append(self, item: Any) -> None:
        self.contents[len(self.contents)] = item


def _harmless(module: str, name: str, layers: bool) -> Any:
    """What a file may use: only what builds tensors and plain containers, and torch's own layers if asked."""
    if module == "torch._utils" and name in _REBUILDERS:
        return getattr(torch._utils, name)
    if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
        return dtype
    if layers and re.fullmatch(r"torch\.nn\.modules\.\w+", module):
        layer = getattr(torch.nn, name, None) or getattr(torch.nn.modules.linear, name, None)
        return layer if isinstance(layer, type) and issubclass(layer, torch.nn.Module) else None
    return {
        ("collections", "OrderedDict"): collections.OrderedDict,
        ("builtins", "set"): set,
        ("__builtin__", "set"): set,
        ("torch", "Size"): torch.Size,
        ("torch._tensor", "_rebuild_from_type_v2"): lambda rebuild, _, args, __: rebuild(*args),
    }.get((module, name))


def _restricted(layers: bool, refused: list[str]) -> types.ModuleType:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (found := _harmless(module, name, layers)) is not None:
                return found
            if module == "torch" and re.fullmatch(r"[A-Z]\w+Storage", name):
                return getattr(torch, name)
            refused.append(f"{module}.{name}")
            return Inert

    module = types.ModuleType("restricted_pickle")
    vars(module).update(Unpickler=Unpickler, load=lambda file, **options: Unpickler(file, **options).load())
    return module


def is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def check_file(path: Path) -> bytes:
    """Names what people often have in place of a checkpoint. Returns the first bytes."""
    head = head_of(path, 512)
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        raise UsageError(f"{path} is empty.", hint="Download it again.")
    if text.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the weights.", hint="Run `git lfs pull` in its repository.")
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"<!--")):
        raise UsageError(
            f"{path} is an HTML download page, not the weights.", hint="Download the file itself in a browser."
        )
    if head.startswith(b"PK\x03\x04") and not zipfile.is_zipfile(path):
        raise UsageError(f"{path} is truncated: its archive has no end.", hint="Download it again.")
    return head


def load(path: Path, trust: bool, layers: bool = False) -> tuple[Any, list[str]]:
    """The file's content on the CPU, and the names of the classes that `Inert` replaced."""
    head, refused = check_file(path), list[str]()
    if is_torchscript(path) and not trust:
        raise UsageError(
            f"{path} is a TorchScript program, and loading it runs its code.",
            hint="Pass it as MODEL, or add --trust-pickle.",
        )
    try:
        if head[8:9] == b"{":
            return safetensors.torch.load_file(path), []
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"), path.open("rb") as file:
            pickler = pickle if trust else _restricted(layers, refused)
            return torch.load(file, "cpu", pickler, weights_only=False, encoding="latin1"), refused
    except UsageError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        if isinstance(error, ImportError | AttributeError) and trust:
            raise UsageError(
                f"{path} needs code that is not here. {describe_exception(error)}", hint="Add its folder with --path."
            ) from error
        hint = "Download it again. If it is in the model's own format, name the method that reads it with --load-with."
        raise UsageError(
            f"{path} is truncated, damaged or no PyTorch checkpoint. {describe_exception(error)}", hint=hint
        ) from error
