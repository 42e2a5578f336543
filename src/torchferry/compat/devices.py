"""Lets code that was written for a GPU run on a machine without one."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchferry.core import origin
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.patching import patched

TENSOR_TYPES = [f"{kind}Tensor" for kind in ("Float", "Double", "Half", "Long", "Int", "Short", "Char", "Byte", "Bool")]
_REPAIR = "There is no GPU here, so what the code puts on one stays on the CPU."
_IDLE = {
    "set_device": None,
    "synchronize": None,
    "current_device": 0,
    "get_device_name": "CPU",
    "reset_peak_memory_stats": None,
    "memory_allocated": 0,
    "max_memory_allocated": 0,
}


def is_about_gpu(error: BaseException) -> bool:
    return not torch.cuda.is_available() and bool(re.search("cuda|nvidia|gpu", str(error), re.IGNORECASE))


def _is_gpu(value: Any) -> bool:
    if isinstance(value, torch.device):
        return bool(value.type == "cuda")
    return isinstance(value, str) and bool(re.fullmatch(r"cuda(:\d+)?", value))


class _Redirect(TorchFunctionMode):
    def __init__(self, diagnostics: Diagnostics) -> None:
        super().__init__()
        self.diagnostics = diagnostics

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        moves = name in ("to", "_parse_to")
        if name in ("cuda", "pin_memory"):
            self.diagnostics.repair(_REPAIR)
            return args[0]
        if _is_gpu(kwargs.get("device")) or type(kwargs.get("device")) is int:
            self.diagnostics.repair(_REPAIR)
            kwargs["device"] = "cpu"
        if moves and any(_is_gpu(arg) or type(arg) is int for arg in args):
            self.diagnostics.repair(_REPAIR)
            args = ["cpu" if _is_gpu(arg) or type(arg) is int else arg for arg in args]
        if name == "type" and args[1:] and isinstance(args[1], str | type) and "torch.cuda." in str(args[1]):
            self.diagnostics.repair(_REPAIR)
            args = [args[0], "torch." + re.findall(r"\w+Tensor", str(args[1]))[0], *args[2:]]
        return function(*args, **kwargs)


def redirected(diagnostics: Diagnostics) -> contextlib.AbstractContextManager[Any]:
    """Inside the block, tensors that are sent to a GPU stay on the CPU."""
    return contextlib.nullcontext() if torch.cuda.is_available() else _Redirect(diagnostics)


@contextlib.contextmanager
def without_gpu(diagnostics: Diagnostics) -> Iterator[None]:
    """The parts of `torch.cuda` that old code uses without asking whether there is a GPU."""
    if torch.cuda.is_available():
        yield
        return

    def idle(original: Callable[..., Any], answer: Any) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not origin.called_by_user():
                return original(*args, **kwargs)
            diagnostics.repair(_REPAIR)
            return answer

        return call

    def tensor_type(name: str) -> Any:
        if name not in TENSOR_TYPES:
            raise AttributeError(f"module 'torch.cuda' has no attribute '{name}'")
        if not origin.called_by_user():
            return on_gpu[name]
        diagnostics.repair(_REPAIR)
        return getattr(torch, name)

    def restore_location(storage: Any, location: str) -> Any:
        return storage if location.startswith("cuda") else default_location(storage, location)

    default_location = torch.serialization.default_restore_location
    on_gpu = {name: vars(torch.cuda).pop(name) for name in TENSOR_TYPES if name in vars(torch.cuda)}
    with contextlib.ExitStack() as stack:
        stack.callback(vars(torch.cuda).update, on_gpu)
        stack.enter_context(patched(torch.cuda, "__getattr__", tensor_type))
        stack.enter_context(patched(torch.serialization, "default_restore_location", restore_location))
        stack.enter_context(patched(torch.cuda.Event, "record", idle(torch.cuda.Event.record, None)))
        stack.enter_context(patched(torch.cuda.Event, "synchronize", idle(torch.cuda.Event.synchronize, None)))
        stack.enter_context(patched(torch.cuda.Event, "elapsed_time", idle(torch.cuda.Event.elapsed_time, 1.0)))
        for name, answer in _IDLE.items():
            stack.enter_context(patched(torch.cuda, name, idle(getattr(torch.cuda, name), answer)))
        yield


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """With TF32, a convolution on a GPU is a thousand times further from the truth."""
    backends, cudnn = torch.backends, torch.backends.cudnn
    kinds = [backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn]
    reduced = {kind: kind.fp32_precision for kind in kinds if kind.fp32_precision in ("tf32", "bf16")}
    try:
        for kind in reduced:
            kind.fp32_precision = "ieee"
        if cudnn.conv in reduced:  # the older switch, which torch refuses to read while the two disagree
            torch._C._set_cudnn_allow_tf32(False)
        yield
    finally:
        if cudnn.conv in reduced:
            torch._C._set_cudnn_allow_tf32(True)
        for kind, precision in reduced.items():
            kind.fp32_precision = precision
