"""Lets code that was written for a GPU run on a machine without one.

`redirected` rewrites the device in calls such as `x.cuda()` and `torch.zeros(3, device="cuda")`. `without_gpu` patches
the rest of `torch.cuda`, such as `synchronize()`. Neither does anything where there is a GPU.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchferry.compat import torch_private
from torchferry.core import origin
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.patching import patched

_REPAIR = "There is no GPU here, so what the code puts on one stays on the CPU."

#: The classes that exist both in `torch.cuda` and in `torch`.
_TENSOR_TYPES = [
    f"{kind}Tensor" for kind in ("Float", "Double", "Half", "Long", "Int", "Short", "Char", "Byte", "Bool")
]
#: What the functions of `torch.cuda` return to the user's code when there is no GPU.
_CUDA_ANSWERS = {
    "set_device": None,
    "synchronize": None,
    "current_device": 0,
    "get_device_name": "CPU",
    "reset_peak_memory_stats": None,
    "memory_allocated": 0,
    "max_memory_allocated": 0,
}
#: The same for the methods of `torch.cuda.Event`. The time is not zero, as code may divide by it.
_EVENT_ANSWERS = {"record": None, "synchronize": None, "elapsed_time": 1.0}


def is_about_gpu(error: BaseException) -> bool:
    """Whether the error's text mentions a GPU, on a machine that has none.

    A wrong yes costs one more run, with the devices redirected. A wrong no reports the model's own error.
    """
    return not torch.cuda.is_available() and bool(re.search("cuda|nvidia|gpu", str(error), re.IGNORECASE))


def redirected(diagnostics: Diagnostics) -> contextlib.AbstractContextManager[Any]:
    """Inside the block, tensors that are sent to an absent GPU stay on the CPU."""
    if torch.cuda.is_available():
        return contextlib.nullcontext()
    return _RedirectToCpu(diagnostics)


class _RedirectToCpu(TorchFunctionMode):
    """Replaces a GPU with the CPU in the arguments of torch's functions."""

    def __init__(self, diagnostics: Diagnostics) -> None:
        super().__init__()
        self.diagnostics = diagnostics

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name in ("cuda", "pin_memory"):
            self.diagnostics.repair(_REPAIR)
            return args[0]
        if _names_gpu(kwargs.get("device")):
            self.diagnostics.repair(_REPAIR)
            kwargs["device"] = "cpu"
        if name in ("to", torch_private.PARSE_TO) and any(map(_names_gpu, args)):
            self.diagnostics.repair(_REPAIR)
            args = ["cpu" if _names_gpu(argument) else argument for argument in args]
        if name == "type" and _casts_to_gpu_type(args):
            self.diagnostics.repair(_REPAIR)
            type_name = re.findall(r"\w+Tensor", str(args[1]))[0]
            args = [args[0], f"torch.{type_name}", *args[2:]]
        return function(*args, **kwargs)


def _names_gpu(device: Any) -> bool:
    """Whether it is a GPU in one of torch's spellings: a `torch.device`, "cuda:0", or the bare index."""
    if isinstance(device, torch.device):
        return bool(device.type == "cuda")
    if isinstance(device, str):
        return bool(re.fullmatch(r"cuda(:\d+)?", device))
    return type(device) is int


def _casts_to_gpu_type(args: Sequence[Any]) -> bool:
    """Whether these are the arguments of `x.type(torch.cuda.FloatTensor)`, with the class or its name."""
    return len(args) > 1 and isinstance(args[1], str | type) and "torch.cuda." in str(args[1])


@contextlib.contextmanager
def without_gpu(diagnostics: Diagnostics) -> Iterator[None]:
    """Patches the parts of `torch.cuda` that old code uses without asking whether there is a GPU."""
    if torch.cuda.is_available():
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(_cpu_tensor_types(diagnostics))
        stack.enter_context(_checkpoints_on_cpu())
        for owner, answers in ((torch.cuda.Event, _EVENT_ANSWERS), (torch.cuda, _CUDA_ANSWERS)):
            for name, answer in answers.items():
                replacement = _with_fixed_answer(getattr(owner, name), answer, diagnostics)
                stack.enter_context(patched(owner, name, replacement))
        yield


def _with_fixed_answer(original: Callable[..., Any], answer: Any, diagnostics: Diagnostics) -> Callable[..., Any]:
    """Wraps a function so that the user's code gets `answer`. Torch's own calls still reach the original."""

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not origin.called_by_user():
            return original(*args, **kwargs)
        diagnostics.repair(_REPAIR)
        return answer

    return call


@contextlib.contextmanager
def _cpu_tensor_types(diagnostics: Diagnostics) -> Iterator[None]:
    """Gives `torch.FloatTensor` to the user's code when it asks for `torch.cuda.FloatTensor`, and so on."""

    def tensor_type(name: str) -> Any:
        if name not in _TENSOR_TYPES:
            raise AttributeError(f"module 'torch.cuda' has no attribute '{name}'")
        if not origin.called_by_user():
            return gpu_types[name]
        diagnostics.repair(_REPAIR)
        return getattr(torch, name)

    # A module's `__getattr__` is asked only for names that the module lacks.
    namespace = vars(torch.cuda)
    gpu_types = {name: namespace.pop(name) for name in _TENSOR_TYPES if name in namespace}
    try:
        with patched(torch.cuda, "__getattr__", tensor_type):
            yield
    finally:
        namespace.update(gpu_types)


def _checkpoints_on_cpu() -> contextlib.AbstractContextManager[None]:
    """Makes `torch.load` leave on the CPU what was saved from a GPU."""
    original = torch.serialization.default_restore_location

    def restore_location(storage: Any, location: str) -> Any:
        if location.startswith("cuda"):
            return storage
        return original(storage, location)

    return patched(torch.serialization, "default_restore_location", restore_location)


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Turns TF32 and bfloat16 shortcuts off. With TF32, a convolution on a GPU is a thousand times less accurate."""
    cudnn = torch.backends.cudnn
    backends = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul, cudnn.conv, cudnn.rnn]
    reduced = {backend: backend.fp32_precision for backend in backends if backend.fp32_precision in ("tf32", "bf16")}
    try:
        for backend in reduced:
            backend.fp32_precision = "ieee"
        if cudnn.conv in reduced:  # cuDNN also has an older switch, which torch refuses to read while the two disagree
            torch_private.set_cudnn_allow_tf32(False)
        yield
    finally:
        if cudnn.conv in reduced:
            torch_private.set_cudnn_allow_tf32(True)
        for backend, precision in reduced.items():
            backend.fp32_precision = precision
