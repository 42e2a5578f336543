"""Spares a job the work in importing transformers that no conversion needs. Every name still does what it did."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from torchferry.core.patching import patched


def scan_models_once(import_utils: ModuleType, patches: contextlib.ExitStack) -> None:
    """transformers reads the source of all its models to list their classes, which takes a third of a second.

    It asks for that list by the folder and again by the folder's `__init__.py`, and its cache tells the two apart.
    """
    scan = getattr(import_utils, "create_import_structure_from_path", None)
    if scan is None:
        return

    def scan_by_folder(path: str | Path) -> Any:
        if os.path.basename(path) == "__init__.py":
            return scan(Path(path).parent)
        return scan(path)

    patches.enter_context(patched(import_utils, "create_import_structure_from_path", scan_by_folder))


def put_off(importer: str, module: str, names: Sequence[str] | None) -> SimpleNamespace | None:
    """Returns a result for `from module import names` that imports nothing until it is called, or None if none fits.

    Every model of transformers imports the losses of its detectors. Those import half of SciPy, for one function.
    """
    if module == "scipy.optimize" and names == ("linear_sum_assignment",) and importer.startswith("transformers.loss."):
        return SimpleNamespace(linear_sum_assignment=_linear_sum_assignment)
    return None


def _linear_sum_assignment(*args: Any, **kwargs: Any) -> Any:
    return importlib.import_module("scipy.optimize").linear_sum_assignment(*args, **kwargs)
