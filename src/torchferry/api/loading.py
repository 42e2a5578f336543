"""`load`: run a converted file, with no torch."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Self

import numpy as np

from torchferry.core import contract
from torchferry.core.contract import Port, describe_shape, describe_sizes
from torchferry.core.errors import UsageError, suggest
from torchferry.runners import opening
from torchferry.runners.runner import Runner


class Loaded:
    """Call it with arrays, by name or in order. It returns a dict from each output's name to its array."""

    def __init__(self, path: Path) -> None:
        self._runner = Runner(opening.runtime_of(path))
        self._interface = interface = opening.describe(path, self._runner)
        self.inputs, self.outputs, self.valid_for = interface.inputs, interface.outputs, interface.valid_for
        self._runner.open(path)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[str, np.ndarray]:
        names = [port["name"] for port in self.inputs]
        given = dict(zip(names, args)) | kwargs
        if unknown := [name for name in kwargs if name not in names]:
            raise UsageError(f"The file has no input '{unknown[0]}'.", hint=suggest(unknown[0], names))
        if len(args) + len(kwargs) != len(names) or len(given) != len(names):
            raise UsageError(f"The file takes each of these inputs once: {', '.join(names)}.")
        sizes: dict[str, int] = {}
        feeds = {port["name"]: _array(port, given[port["name"]], sizes) for port in self.inputs}
        if limit := contract.broken_limit(self.valid_for, sizes):
            raise UsageError(
                f"The file is valid only where {limit['text']}, and these inputs have {describe_sizes(sizes)}."
            )
        results = self._runner.run(feeds)
        return {port["name"]: results[port["name"]] for port in self.outputs}

    def close(self) -> None:
        """Ends the runtime's process. That also happens when the object is no longer used."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _array(port: Port, value: Any, sizes: dict[str, int]) -> np.ndarray:
    array, name, shape = (
        np.asarray(value.detach().cpu() if hasattr(value, "detach") else value),
        port["name"],
        port["shape"],
    )
    if not np.can_cast(array.dtype, port["dtype"], "same_kind"):
        raise UsageError(f"The input '{name}' must be {port['dtype']}, not {array.dtype}.")
    fixed = [(size, real) for size, real in zip(shape, array.shape) if isinstance(size, int) and size >= 0]
    if (shape and len(shape) != array.ndim) or any(size != real for size, real in fixed):
        raise UsageError(
            f"The input '{name}' must have the shape {describe_shape(shape)}, not {describe_shape(array.shape)}."
        )
    for label, real in zip(shape, array.shape):
        if isinstance(label, str) and label != "?" and sizes.setdefault(label, real) != real:
            raise UsageError(f"The axis '{label}' has the size {real} in '{name}', but {sizes[label]} elsewhere.")
    return array.astype(port["dtype"], copy=False)


def load(path: str | os.PathLike[str]) -> Loaded:
    """Opens a file in its real runtime. Inputs outside the file's `valid_for` are refused."""
    return Loaded(Path(path))
