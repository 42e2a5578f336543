"""Every tensor in a run of a PyTorch model, with its module and its source line."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from torchferry.core import origin
from torchferry.core.arrays import Feed
from torchferry.core.evidence import Activation
from torchferry.sources import pytree
from torchferry.sources.bound_model import BoundModel, to_numpy


class _Watch(TorchFunctionMode):
    def __init__(self, inputs: list[torch.Tensor]) -> None:
        super().__init__()
        self.steps: list[Activation] = []
        self.modules = [""]
        #: The step that last wrote each tensor; none for an input. The tensor is kept, so that its id stays its own.
        self.written: dict[int, tuple[torch.Tensor, list[int]]] = {id(x): (x, []) for x in inputs}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        read = [self.written[id(x)][1] for x in tree_leaves((args, kwargs)) if id(x) in self.written]
        for tensor in tree_leaves(args[0] if name == "__setitem__" else result) if read else ():
            if torch.is_tensor(tensor) and tensor.layout == torch.strided and not tensor.is_complex():
                place, array = (
                    origin.of_caller(),
                    to_numpy(tensor.float() if tensor.dtype == torch.bfloat16 else tensor),
                )
                parents = [index for indices in read for index in indices]
                self.steps.append(
                    Activation(array, self.modules[-1], name.strip("_"), str(place) if place else None, parents)
                )
                is_write = tensor is args[0] if args else False
                for each in [tensor, tensor._base] if is_write and tensor._base is not None else [tensor]:
                    earlier = self.written.get(id(each), (each, []))[1] if each is not tensor else []
                    self.written[id(each)] = each, [*earlier, len(self.steps) - 1]
        return result


def record_activations(bound_model: BoundModel, feed: Feed) -> list[Activation]:
    paths = {id(module): path for path, module in bound_model.model.named_modules()}
    with bound_model.fresh(), contextlib.ExitStack() as stack:
        watch = _Watch(inputs := bound_model.tensors(feed))

        def enter(module: torch.nn.Module, _: Any) -> None:
            watch.modules.append(paths.get(id(module), watch.modules[-1]))

        def leave(*_: Any) -> None:
            watch.modules.pop()

        stack.enter_context(register_module_forward_pre_hook(enter))
        stack.enter_context(register_module_forward_hook(leave, always_call=True))
        with watch:
            result = bound_model.invoke(inputs)
    for name, (_, tensor) in zip(bound_model.output_names, pytree.results(result)):
        for index in watch.written.get(id(tensor), (tensor, []))[1]:
            watch.steps[index].outputs.append(name)
    return watch.steps
