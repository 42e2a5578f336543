"""Lets a symbolic integer be the `scale_factor` of `F.interpolate`.

torch's upsampling functions declare a list of floats. Their argument parser takes a plain int there, or a symbolic
float, but it rejects a symbolic int before any mode sees the call. So each is made a float on the way in.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torchferry.capture import ops
from torchferry.capture.symbolic.sym_node import compute, is_symbolic
from torchferry.compat import torch_private
from torchferry.core.patching import patched


@contextlib.contextmanager
def as_floats() -> Iterator[None]:
    functions = torch_private.functional
    with contextlib.ExitStack() as stack:
        for name in ops.RULES:
            if "upsample" in name:
                stack.enter_context(patched(functions, name, with_float_factors(getattr(functions, name))))
        yield


@functools.cache
def with_float_factors(upsample: Callable[..., Any]) -> Callable[..., Any]:
    """torch looks a function up by its name, so it is this wrapper that the function mode is told of."""

    def call(x: Any, *args: Any, **kwargs: Any) -> Any:
        # The factors come last, and only where no output size is given.
        if len(args) > 1 and args[0] is None and isinstance(args[-1], list | tuple):
            factors = [compute("sym_float", factor) if is_symbolic(factor) else factor for factor in args[-1]]
            args = (*args[:-1], factors)
        return upsample(x, *args, **kwargs)

    return call
