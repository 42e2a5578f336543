"""Signatures that changed after opset 18."""

from __future__ import annotations

from typing import Any

from torchferry.graph.builder import Value
from torchferry.lower.legaliser import Lowering, lowers


@lowers("GridSample", since=20)
def grid_sample(op: Lowering, x: Value, grid: Value, *, mode: str = "bilinear", **attrs: Any) -> Value:
    return op.native("GridSample", x, grid, mode=mode.removeprefix("bi"), **attrs)


@lowers("DFT", since=20)
def dft(op: Lowering, x: Value, length: Value | None = None, *, axis: int = 1, **attrs: Any) -> Value:
    return op.native("DFT", x, length, axis, **attrs)
