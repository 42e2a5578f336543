"""Convert a PyTorch model as its author wrote it, and get a file that was run and shown to match."""

import importlib
from typing import TYPE_CHECKING, Any

from torchferry.core.errors import ConversionError
from torchferry.core.result import Result

if TYPE_CHECKING:
    from torchferry.api.conversion import convert, verify
    from torchferry.api.editor import edit
    from torchferry.api.loading import load
    from torchferry.api.torch_style import export
    from torchferry.compat.kernels import replaces
    from torchferry.lower.custom_nodes import expands

__all__ = ["ConversionError", "Result", "convert", "edit", "expands", "export", "load", "replaces", "verify"]

# Imported on first use, so that `--help` and work on existing files never wait for torch.
_HOMES = {
    "convert": "api.conversion",
    "verify": "api.conversion",
    "edit": "api.editor",
    "expands": "lower.custom_nodes",
    "load": "api.loading",
    "export": "api.torch_style",
    "replaces": "compat.kernels",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'torchferry' has no attribute '{name}'")
    return getattr(importlib.import_module(f"torchferry.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
