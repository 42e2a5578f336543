"""The check for a package that only an extra installs."""

from __future__ import annotations

import importlib.util

from torchferry.core.errors import UsageError


def require_package(module: str, package: str, extra: str) -> None:
    """Raises UsageError if a package from one of our extras is not installed."""
    if importlib.util.find_spec(module) is None:
        raise UsageError(
            f"This needs the package {package}, a part of the extra '{extra}'.",
            hint=f"Install it: pip install {package}",
        )
