"""Finds out whether a model takes derivatives in `forward`, and what it needs in order to do so.

Most models do not, and are traced with autograd switched off, which is quicker. So every run is watched for a
derivative. A model that takes one may switch autograd on by itself, or leave that to its caller:

    with torch.enable_grad():                       # runs under `no_grad`, like any other model
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(f(x), x)

    (slope,) = torch.autograd.grad(f(x), x)         # needs autograd to be on, and an input that requires a gradient
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from torchferry.compat import autograd_private

#: What torch says when it is asked for the gradient of a tensor that autograd did not follow. The last is about the
#: quicker backward operators that it picks under `no_grad`, some of which have no derivative.
_NOT_FOLLOWED = ("does not require grad", "doesn't require gradient", "requires_grad=False", "use forward AD with")


class GradientUse:
    """How one model uses autograd. The `BoundModel` owns it. `example` holds the user's own tensors, by name."""

    def __init__(self, example: Mapping[str, Any]) -> None:
        #: 1 once some run has taken a derivative. 2 once one was taken with `create_graph`, which allows for another.
        self.order = 0
        #: Whether the model is called with autograd on.
        self.is_enabled = False
        #: The names of the inputs that are to require a gradient.
        self.tracked_inputs: list[str] = []
        tensors = {name: array for name, array in example.items() if isinstance(array, torch.Tensor)}
        as_given = [name for name, tensor in tensors.items() if tensor.requires_grad]
        floating = [name for name, tensor in tensors.items() if tensor.is_floating_point()]
        self._inputs_as_given = as_given
        self._inputs_to_try = [as_given, floating]

    @property
    def is_seen(self) -> bool:
        """Whether some run has taken a derivative."""
        return self.order > 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Notes whether a derivative is taken inside the block."""
        with contextlib.ExitStack() as stack:
            for entry in autograd_private.DIFFERENTIATION:
                stack.enter_context(autograd_private.intercepted(entry, self._note_and_call))
            yield

    def _note_and_call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.order = max(self.order, 1 + autograd_private.creates_graph(args, kwargs))
        return function(*args, **kwargs)

    def repair_after(self, error: BaseException) -> bool:
        """Has autograd follow more, if that may cure the error of a run. Returns whether the run is worth repeating."""
        is_grad_missing = self.is_seen and "NoneType" in str(error)  # `.grad` of an input that required none
        if not self._inputs_to_try or not (is_grad_missing or any(words in str(error) for words in _NOT_FOLLOWED)):
            return False
        self.order = max(self.order, 1)
        self.is_enabled = True
        self.tracked_inputs = self._inputs_to_try.pop(0)
        return True

    def follow_given_inputs(self) -> bool:
        """Has inputs require a gradient where the user's do, once that can matter. Returns whether that is new."""
        if not self.is_seen or self.tracked_inputs or not self._inputs_as_given:
            return False
        self.tracked_inputs = self._inputs_as_given
        return True

    @contextlib.contextmanager
    def calling(self, inputs: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """Sets autograd up for a call of the model on these tensors, which the block makes."""
        for name in self.tracked_inputs:
            inputs[name].requires_grad_()
        with torch.set_grad_enabled(self.is_enabled):
            yield
