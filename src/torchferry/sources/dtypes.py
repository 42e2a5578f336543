"""Converts a model and its example to the floating-point type that `--dtype` names."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from torchferry.sources import pytree
from torchferry.sources.snapshot import Snapshot

#: `Module.to(dtype)` would also cast complex weights, and drop their imaginary parts. These methods leave them alone.
_CAST_METHODS = {"float32": "float", "float64": "double", "float16": "half", "bfloat16": "bfloat16"}
_HALF_TYPES = (torch.float16, torch.bfloat16)


def cast_model(model: torch.nn.Module, dtype: str | None) -> None:
    if dtype is not None:
        getattr(model, _CAST_METHODS[dtype])()


@contextlib.contextmanager
def restored_afterwards(model: torch.nn.Module) -> Iterator[None]:
    """Undoes a cast after the block. That stands in for a copy, since `deepcopy` fails on many real models."""
    gradients = [(parameter, parameter.grad) for parameter in model.parameters() if parameter.grad is not None]
    for parameter, _ in gradients:
        parameter.grad = None  # A cast would change it too.
    snapshot = Snapshot(model)
    try:
        yield
    finally:
        snapshot.restore()
        for parameter, gradient in gradients:
            parameter.grad = gradient


def cast_input(tensor: torch.Tensor, dtype: str | None) -> torch.Tensor:
    if dtype is None or not tensor.is_floating_point():
        return tensor
    return tensor.to(getattr(torch, dtype))


def has_half_weights(model: torch.nn.Module) -> bool:
    return any(parameter.dtype in _HALF_TYPES for parameter in model.parameters())


def has_half_inputs(example: Any) -> bool:
    return any(str(array.dtype).endswith("float16") for _, array in pytree.arrays(example))
