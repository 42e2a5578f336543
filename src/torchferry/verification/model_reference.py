"""A PyTorch model as the reference, with the runs that are as right as its plain one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchferry.core.arrays import Feed, Outputs
from torchferry.core.errors import InputRejected
from torchferry.core.evidence import Activation
from torchferry.sources.bound_model import BoundModel
from torchferry.verification import activations, kept_ops, probe_values
from torchferry.verification.tolerance import ABSOLUTE, RELATIVE

_LARGE_MODEL = 2**29  # bytes of weights, of which a second copy would weigh
_LAYERS = (torch.nn.Linear, torch.nn.Embedding, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
_RANKINGS = {"topk", "sort", "argsort", "argmax", "argmin", "max", "min", "kthvalue", "median", "nms"}


class ModelReference:
    """With `kept`, its outputs include what goes into and comes out of the kept custom operators."""

    def __init__(self, bound_model: BoundModel, kept: bool = False) -> None:
        self.bound_model, self._kept = bound_model, kept
        self.example, self.axes, self.samples = bound_model.example, bound_model.axes, bound_model.samples
        self.observed_calls = [] if kept else bound_model.observed_calls
        self.expected = self.run(self.example) if kept else bound_model.expected
        self._generator, self._random = torch.Generator().manual_seed(3), np.random.default_rng(3)

    def evaluate(self, feed: Feed) -> Outputs:
        if not self._kept:
            return self.bound_model.evaluate(feed)
        with kept_ops.watching(self.bound_model.compat.kernels) as seen:
            return self.bound_model.evaluate(feed) | seen

    def run(self, feed: Feed) -> Outputs:
        with self.bound_model.fresh():
            return self.evaluate(feed)

    def ulp_perturbed(self, feed: Feed) -> Iterator[Outputs]:
        """The cheapest first, as most comparisons are settled by one or two."""
        cheap = [self._inputs_nudged] * 2 if any(array.dtype.kind == "f" for array in feed.values()) else []
        cheap += [self._outputs_nudged] if self.bound_model.bfloats else []
        for run in (*cheap, self._all_nudged, self._in_double, *[self._all_nudged] * 6):
            try:
                with self.bound_model.fresh():
                    outputs = run(feed)
            except InputRejected:  # many models cannot run in float64
                continue
            yield outputs

    def with_ties_broken(self, feed: Feed) -> Iterator[Outputs]:
        """None at all for a model that ranks nothing."""
        for slope in (1, -1, *[0] * 8):
            with self.bound_model.fresh(), _Shaken(slope, self._generator) as mode:
                outputs = self.evaluate(feed)
            if not mode.used:
                return
            yield outputs

    def activations(self, feed: Feed) -> list[Activation]:
        return activations.record_activations(self.bound_model, feed)

    def _nudge(self, x: Tensor) -> Tensor:
        return (
            x
            if x.dtype == torch.bfloat16
            else torch.from_numpy(probe_values.ulp_perturbed(x.clone().numpy(force=True), self._random)).to(x.device)
        )

    def _inputs_nudged(self, feed: Feed) -> Outputs:
        return self.evaluate({name: probe_values.ulp_perturbed(array, self._random) for name, array in feed.items()})

    def _outputs_nudged(self, feed: Feed) -> Outputs:
        """By the rounding to bfloat16, which the float32 that holds them does not show."""
        return {
            name: x * (1 + 2**-9) if name in self.bound_model.bfloats else x for name, x in self.evaluate(feed).items()
        }

    def _all_nudged(self, feed: Feed) -> Outputs:
        with self._weights_changed(self._nudge):
            return self._inputs_nudged(feed)

    def _in_double(self, feed: Feed) -> Outputs:
        before = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            with self._weights_changed(Tensor.double), _Doubled():
                return self.evaluate(
                    {name: x.astype(np.float64) if x.dtype.kind == "f" else x for name, x in feed.items()}
                )
        finally:
            torch.set_default_dtype(before)

    @contextlib.contextmanager
    def _weights_changed(self, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """For use inside `fresh`. In a large model, a layer's large weights are changed only while that layer runs."""
        weights = self.bound_model.snapshot.weights()
        is_large, waiting = sum(x.nbytes for x in weights) > _LARGE_MODEL, dict[int, Tensor]()

        def swap(tensor: Tensor, data: Tensor, new: Callable[[Tensor], Tensor]) -> None:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.data = new(data)

        def swapping(new: Callable[[Tensor], Tensor]) -> Callable[..., None]:
            def hook(module: torch.nn.Module, *_: Any) -> None:
                for tensor in (x for x in module.parameters(recurse=False) if id(x) in waiting):
                    swap(tensor, waiting[id(tensor)], new)

            return hook

        with contextlib.ExitStack() as hooks:
            for layer in self.bound_model.model.modules() if is_large else ():
                if type(layer) in _LAYERS and layer.weight.nbytes > _LARGE_MODEL // 1024:
                    waiting[id(layer.weight)] = layer.weight.detach()
                    hooks.enter_context(layer.register_forward_pre_hook(swapping(change)))
                    hooks.enter_context(layer.register_forward_hook(swapping(Tensor.detach)))
            for tensor in (x for x in weights if id(x) not in waiting):
                swap(tensor, tensor.detach(), change)
            yield


class _Doubled(TorchFunctionMode):
    """Where the model asks for float32 by name, it gets float64."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def doubled(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        function = Tensor.double if function is Tensor.float else function
        return function(*map(doubled, args), **{name: doubled(value) for name, value in (kwargs or {}).items()})


class _Shaken(TorchFunctionMode):
    """Moves the scores of each ranking by no more than the limit: along a slope, or at random."""

    def __init__(self, slope: int, generator: torch.Generator) -> None:
        super().__init__()
        self.slope, self.generator, self.used = slope, generator, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", "").partition(".")[0], kwargs or {}
        place = int(name == "nms")
        pairwise = (
            name in ("max", "min", "median") and "dim" not in kwargs and not (args[1:] and isinstance(args[1], int))
        )
        if name not in _RANKINGS or pairwise or len(args) <= place or not torch.is_tensor(scores := args[place]):
            return function(*args, **kwargs)
        self.used = True
        steps = (
            torch.linspace(-1, 1, scores.numel()) * self.slope
            if self.slope
            else torch.rand(scores.numel(), generator=self.generator) * 2 - 1
        )
        wide = scores if name == "nms" else scores.double()
        reach = (wide.abs().nan_to_num(posinf=0) * RELATIVE).clamp(min=ABSOLUTE) if scores.is_floating_point() else 0.25
        result = function(
            *args[:place], wide + reach / 2 * steps.view(scores.shape).to(wide), *args[place + 1 :], **kwargs
        )
        if not isinstance(result, tuple):
            return result
        top = result[0] if scores.is_floating_point() else result[0].round()
        return type(result)((top.to(scores.dtype), result[1]))
