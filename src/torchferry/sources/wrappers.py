"""Looks through the wrappers that torch puts around a model for training or for speed."""

from __future__ import annotations

import torch

from torchferry.compat import torch_private

#: The names under which DataParallel and torch.compile hold the real model. They show in the keys of a checkpoint.
WRAPPED_CHILD_NAMES = ("module", torch_private.COMPILED_CHILD)


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """The model inside any number of DataParallel, DistributedDataParallel and torch.compile wrappers."""
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    original = dict(model.named_children()).get(torch_private.COMPILED_CHILD)
    if original is not None:
        return unwrapped(original)
    return model
