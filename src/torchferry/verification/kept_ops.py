"""The reference's side of verifying a graph that keeps custom operators as custom nodes.

Our runtimes cannot run such nodes, so a stand-in graph is verified in which each is cut out: its arguments become
outputs, and its results become inputs. This module collects those tensors from a run of the model, under the names
that the stand-in graph gives them. Everything around the custom nodes is then checked, but not the nodes themselves.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

from torchferry.compat import torch_private
from torchferry.compat.kernels import Kernel, Kernels
from torchferry.compat.tensor_trees import tensors_in
from torchferry.core.arrays import Outputs
from torchferry.core.patching import patched
from torchferry.sources.file_tensors import to_numpy


def argument_name(call: int, index: int) -> str:
    """Names an output of the stand-in graph. `call` counts the calls of kept operators in one run."""
    return f"argument {index} of custom node {call}"


def result_name(call: int, index: int) -> str:
    """Names an input of the stand-in graph."""
    return f"result {index} of custom node {call}"


@contextlib.contextmanager
def watching(kernels: Kernels) -> Iterator[Outputs]:
    """Yields a dict that fills with the arguments and results of each kept kernel, as the model runs in the block."""
    collected: Outputs = {}
    call_numbers = itertools.count()

    def intercept(kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not kernel.is_kept_op:
            return kernel.run(args, kwargs)
        call = next(call_numbers)
        for index, tensor in enumerate(tensors_in((list(kernel.operands(args)), kwargs))):
            collected[argument_name(call, index)] = to_numpy(tensor)
        with patched(kernels, "interceptor", None):  # kernels that it calls are a part of the same node
            result = kernel.run(args, kwargs)
        for index, tensor in enumerate(tensors_in(result)):
            collected[result_name(call, index)] = to_numpy(tensor)
        return result

    with patched(kernels, "interceptor", intercept), _RegisteredOperatorMode(kernels):
        yield collected


class _RegisteredOperatorMode(TorchFunctionMode):
    """Sends calls of registered operators to their kernels. They go through torch, so no Python name can be patched."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        packet = getattr(function, "overloadpacket", function)
        name = torch_private.qualified_name_of(packet)
        if name:
            function = self._kernels.for_operator(name, function) or function
        return function(*args, **(kwargs or {}))
