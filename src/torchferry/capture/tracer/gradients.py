"""Sets a trace up for a model that takes derivatives, or that calls `vmap`.

torch's own autograd engine runs, so hooks, custom functions and the gradient at a kink are exactly PyTorch's. The
recorder sees the backward pass as more operators, which `ops/backward.py` translates, and `symbolic_shapes.py` keeps
their sizes symbolic. `vmap` needs only the latter, and gets it for the duration of its call, in any model.

Autograd saves tensors from inside a module call or a loop's iteration, and reads them long after that has ended. So
paths are not joined at a module's return here, and a loop through which a gradient can flow is not made a Loop.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchferry.capture import ops
from torchferry.capture.symbolic.sym_node import is_symbolic
from torchferry.capture.tracer import batching_rules, jacobians
from torchferry.capture.tracer.dispatch_mode import Recorder
from torchferry.capture.tracer.symbolic_shapes import SymbolicShapes, real_tensors
from torchferry.compat import autograd_private
from torchferry.compat.autograd_private import intercepted
from torchferry.core.origin import Origin
from torchferry.core.patching import copy_of, patched, redirected

#: The backward operators whose own gradient takes plain sizes, with the decompositions that are differentiated instead.
_DIFFERENTIABLE_STEPS = {
    getattr(torch.ops.aten, name).default: ops.DECOMPOSITIONS[name]
    for name in ("convolution_backward", "max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")
}


class GradientTracer:
    """What one trace does about autograd and `vmap`."""

    def __init__(self, recorder: Recorder, derivative_order: int, has_dynamic_axes: bool) -> None:
        self.recorder = recorder
        self.shapes = SymbolicShapes(recorder, is_higher_order=derivative_order > 1)
        self._has_dynamic_axes = has_dynamic_axes
        self._is_mapping = False
        self._own_jacobian = copy_of(torch.autograd.functional.jacobian)

    def autograd_mode(self) -> contextlib.AbstractContextManager[Any]:
        """Inference mode, unless the model takes derivatives. The inputs must be made inside it."""
        return contextlib.nullcontext() if self.recorder.uses_autograd else torch.inference_mode()

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """For use inside the tracer's two modes."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(intercepted(autograd_private.VMAP, self._vmap))
            stack.enter_context(intercepted(autograd_private.VMAP_CHUNKS, _chunks))
            if self.recorder.uses_autograd:
                stack.enter_context(redirected(torch.autograd.functional.jacobian, self._jacobian))
                stack.enter_context(intercepted(autograd_private.BACKWARD_PASS, self._backward_pass))
                for entry in autograd_private.LEGACY_VMAP:
                    stack.enter_context(intercepted(entry, _as_current_vmap))
                # A function mode would be off while it handles `grad`, and so in hooks and in a custom `backward`.
                stack.enter_context(intercepted((torch.autograd, "has_torch_function"), lambda *_: False))
                # On a GPU, the backward pass would run in a thread of its own.
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                stack.enter_context(autograd_private.replaying_views(True))
                stack.enter_context(self.shapes.shown())
            if self.shapes.is_higher_order and self._has_dynamic_axes:
                stack.enter_context(autograd_private.decomposed_before_autograd(_DIFFERENTIABLE_STEPS))
            yield

    def inputs_for_model(self, tensors: list[Tensor]) -> list[Tensor]:
        return self.shapes.wrap_arguments(tensors) if self.recorder.uses_autograd else tensors

    def _backward_pass(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.recorder.accumulating_passes += kwargs["accumulate_grad"]
        if self.recorder.is_paused:
            return run(*args, **kwargs)
        with self.shapes.refusing_plain_sizes(), self._naming_forward_lines():
            return run(*self.shapes.wrap_arguments(args), **kwargs)

    @contextlib.contextmanager
    def _naming_forward_lines(self) -> Iterator[None]:
        """Gives each step of a backward pass the line of its forward step, which is the one that a user can change."""
        guards = self.recorder.guards
        running_line = guards.current_origin
        start = running_line()

        def line() -> Origin | None:
            running = running_line()
            forward = self.shapes.forward_lines.get(autograd_private.running_node_number())
            if forward is None or running is None or running != start:  # A hook has lines of its own.
                return running
            return dataclasses.replace(forward, module=running.module)

        with patched(guards, "current_origin", line), patched(self.recorder.builder, "origin", line):
            yield

    def _jacobian(self, *args: Any, **kwargs: Any) -> Any:
        if self.recorder.is_paused:
            return self._own_jacobian(*args, **kwargs)
        return jacobians.jacobian(*args, **kwargs)

    def _vmap(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.recorder.is_paused:
            return run(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            if self._has_dynamic_axes and not self._is_mapping:
                stack.enter_context(patched(self, "_is_mapping", True))
                stack.enter_context(batching_rules.installed())
            if self.shapes.are_shown:
                return run(*self.shapes.wrap_arguments(args), **kwargs)
            with self.shapes.shown():
                return real_tensors(run(*self.shapes.wrap_arguments(args), **kwargs))


def _chunks(split: Callable[..., Any], arguments: list[Any], axes: Any, count: Any, chunk_size: int) -> Any:
    """Chunks only save memory, so an axis of dynamic size is mapped whole."""
    if is_symbolic(count):
        return [arguments]
    return split(arguments, axes, count, chunk_size)


def _as_current_vmap(_legacy_vmap: Any, function: Callable[..., Any], *_: Any, **_options: Any) -> Callable[..., Any]:
    """Maps over the first axes with `torch.vmap`, as the older `vmap` takes no symbolic size. A result may be None."""

    def mapped(*args: Any) -> tuple[Tensor | None, ...]:
        is_present: list[bool] = []

        def present_results(*row: Any) -> list[Tensor]:
            results = function(*row)
            is_present.extend(result is not None for result in results)
            return [result for result in results if result is not None]

        batches = iter(torch.vmap(present_results)(*args))
        return tuple(next(batches) if present else None for present in is_present)

    return mapped
