"""Records the activations of a PyTorch model, each with its module, its source line and what it was computed from.

`divergence` compares them with the tensors of a file. Only tensors that depend on the inputs are recorded.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from torchferry.compat import torch_private
from torchferry.core import origin
from torchferry.core.arrays import Feed
from torchferry.core.evidence import Activation
from torchferry.sources import pytree
from torchferry.sources.bound_model import BoundModel
from torchferry.sources.file_tensors import to_numpy
from torchferry.verification.time_limit import time_limit


def record_activations(bound_model: BoundModel, feed: Feed, seconds: float | None = None) -> list[Activation]:
    """Runs the model once, for at most `seconds`, and returns its activations in the order of computation."""
    with bound_model.isolated_run(), contextlib.ExitStack() as hooks:
        inputs = bound_model.tensors(feed)
        recorder = _ActivationRecorder(bound_model.model, inputs)
        hooks.enter_context(register_module_forward_pre_hook(recorder.enter_module))
        hooks.enter_context(register_module_forward_hook(recorder.leave_module, always_call=True))
        with time_limit(seconds), recorder:
            result = bound_model.invoke(inputs)

    for name, (_, tensor) in zip(bound_model.output_names, pytree.output_tensors(result)):
        for index in recorder.writers_of(tensor):
            recorder.activations[index].outputs.append(name)
    return recorder.activations


class _Tracked(NamedTuple):
    """A tensor that depends on the inputs."""

    #: It is kept alive, so that no other tensor can get its id.
    tensor: torch.Tensor
    #: The indices of the activations that make up its contents. An input has none, and a write to a view adds one.
    writers: list[int]


class _ActivationRecorder(TorchFunctionMode):
    """Copies the results of every torch function that reads a tensor which depends on the inputs."""

    def __init__(self, model: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.activations: list[Activation] = []
        self._module_paths = {id(module): path for path, module in model.named_modules()}
        self._module_stack = [""]
        self._tracked = {id(tensor): _Tracked(tensor, []) for tensor in inputs}

    def enter_module(self, module: torch.nn.Module, _: object) -> None:
        """A module that is not registered in the model counts as a part of its caller."""
        self._module_stack.append(self._module_paths.get(id(module), self._module_stack[-1]))

    def leave_module(self, *_: object) -> None:
        self._module_stack.pop()

    def writers_of(self, tensor: object) -> list[int]:
        tracked = self._tracked.get(id(tensor))
        return [] if tracked is None else tracked.writers

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        operands = [leaf for leaf in torch_private.tree_leaves((args, kwargs)) if id(leaf) in self._tracked]
        if not operands:
            return result

        parents = [index for operand in operands for index in self.writers_of(operand)]
        name = getattr(function, "__name__", "")
        written = args[0] if name == "__setitem__" else result
        for tensor in torch_private.tree_leaves(written):
            if torch.is_tensor(tensor) and tensor.layout == torch.strided and not tensor.is_complex():
                is_in_place = len(args) > 0 and tensor is args[0]
                self._record(tensor, name.strip("_"), parents, is_in_place)
        return result

    def _record(self, tensor: torch.Tensor, operation: str, parents: Sequence[int], is_in_place: bool) -> None:
        source_line = origin.of_caller()
        where = str(source_line) if source_line else None
        index = len(self.activations)
        self.activations.append(Activation(to_numpy(tensor), self._module_stack[-1], operation, where, list(parents)))
        self._tracked[id(tensor)] = _Tracked(tensor, [index])

        # A write to a view changes a part of its base, and the rest of the base keeps its earlier writers.
        if is_in_place:
            base = torch_private.view_base(tensor)
            if base is not None:
                self._tracked[id(base)] = _Tracked(base, [*self.writers_of(base), index])
