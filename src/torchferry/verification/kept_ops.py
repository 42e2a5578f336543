"""A file with custom nodes cannot run here. In its twin, their results are inputs and their arguments outputs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from torchferry.compat.kernels import Kernel, Kernels
from torchferry.core.arrays import Outputs
from torchferry.core.patching import patched
from torchferry.sources.bound_model import to_numpy


def argument_name(call: int, index: int) -> str:
    return f"argument {index} of custom node {call}"


def result_name(call: int, index: int) -> str:
    return f"result {index} of custom node {call}"


class _Operators(TorchFunctionMode):
    """Registered operators are called through torch, so there is no Python name to replace."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(getattr(function, "overloadpacket", function), "_qualified_op_name", None)
        return ((name and self.kernels.for_operator(name, function)) or function)(*args, **kwargs or {})


@contextlib.contextmanager
def watching(kernels: Kernels) -> Iterator[Outputs]:
    """Collects what goes into and comes out of each kept kernel during a plain run."""
    seen: Outputs = {}
    calls = itertools.count()

    def intercept(kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not kernel.keep:
            return kernel.run(args, kwargs)
        call = next(calls)
        tensors = filter(torch.is_tensor, tree_leaves((list(kernel.operands(args)), kwargs)))
        seen.update({argument_name(call, index): to_numpy(tensor) for index, tensor in enumerate(tensors)})
        with patched(kernels, "interceptor", None):
            result = kernel.run(args, kwargs)
        results = filter(torch.is_tensor, tree_leaves(result))
        seen.update({result_name(call, index): to_numpy(tensor) for index, tensor in enumerate(results)})
        return result

    with patched(kernels, "interceptor", intercept), _Operators(kernels):
        yield seen
