"""Convert a PyTorch model as its author wrote it, and get a file that was run and shown to match."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from torchferry.core.config import Config
from torchferry.core.errors import ConversionError
from torchferry.core.result import Result

if TYPE_CHECKING:
    from torchferry.compat.kernels import replaces
    from torchferry.jobs.convert import convert
    from torchferry.jobs.edit import edit
    from torchferry.jobs.export import export
    from torchferry.jobs.load import load
    from torchferry.jobs.verify import verify
    from torchferry.lower.custom_nodes import expands

__all__ = ["Config", "ConversionError", "Result", "convert", "edit", "expands", "export", "load", "replaces", "verify"]

#: Each function is imported on first use, so that `--help` and work on existing files never wait for torch.
_MODULES = {
    "convert": "jobs.convert",
    "edit": "jobs.edit",
    "expands": "lower.custom_nodes",
    "export": "jobs.export",
    "load": "jobs.load",
    "replaces": "compat.kernels",
    "verify": "jobs.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'torchferry' has no attribute '{name}'")
    module = importlib.import_module(f"torchferry.{_MODULES[name]}")
    return getattr(module, name)


def __dir__() -> list[str]:
    return __all__
