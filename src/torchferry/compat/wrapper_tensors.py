"""Recognizes the tensor subclasses that wrap other tensors. This takes some of torch's private API."""

from __future__ import annotations

from typing import Any

import torch


def is_wrapper(value: Any) -> bool:
    """Whether it is a tensor of a subclass that computes each operator itself, from other tensors that it holds."""
    return _is_wrapper_class(type(value))


def wrapper_handles_functions(kind: Any) -> bool:
    """Whether this is the class of such tensors, and takes calls of torch's Python API as well."""
    if not _is_wrapper_class(kind) or kind.__torch_function__ is torch._C._disabled_torch_function_impl:
        return False
    return torch._C._is_torch_function_enabled()  # A class switches that off to pass a call on.


def _is_wrapper_class(kind: Any) -> bool:
    """Nested tensors and our own placeholders are left out, as they have a tracing of their own."""
    if kind is torch.Tensor or not issubclass(kind, torch.Tensor):
        return False
    has_own_dispatch = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return has_own_dispatch and not kind.__module__.startswith(("torch.nested", "torchferry."))
