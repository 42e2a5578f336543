"""The private API of autograd and of `torch.func`, as far as torchferry uses it. See also `torch_private.py`."""

from __future__ import annotations

import contextlib
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, _vmap_internals
from torch._functorch import eager_transforms, vmap
from torch.autograd import forward_ad, functional

from torchferry.compat.torch_private import SymbolicShapeTensor
from torchferry.core.patching import patched

#: A function of torch, as the module in which its callers look it up, and its name there.
Entry = tuple[Any, str]

#: Runs a backward pass. Its keyword `accumulate_grad` is true for `backward`, and false for `grad`.
BACKWARD_PASS: Entry = (torch.autograd, "_engine_run_backward")
#: Every way of taking a derivative goes through one of these, even where it then finds nothing to differentiate.
DIFFERENTIATION: list[Entry] = [
    BACKWARD_PASS,
    (functional, "_grad_preprocess"),
    (eager_transforms, "grad_increment_nesting"),
    (forward_ad, "enter_dual_level"),
]
#: Runs `vmap`. It takes the function, the batch size, the mapped axes and then the list of arguments.
VMAP: Entry = (vmap, "_flat_vmap")
#: Splits the list of arguments for a `vmap` with a `chunk_size`. It takes the mapped axes, then the batch size.
VMAP_CHUNKS: Entry = (vmap, "_get_chunked_inputs")
#: The older `vmap`, which is behind `vectorize=True` and `is_grads_batched=True`.
LEGACY_VMAP: list[Entry] = [(_vmap_internals, "_vmap"), (functional, "_vmap")]

#: Inside this block, operators skip autograd, and so are not split into those for which it has formulas.
below_autograd = torch._C._AutoDispatchBelowAutograd
#: With True, autograd carries a write through a view by taking the view again, and not by its strides.
replaying_views = torch.autograd._force_original_view_tracking
#: Whether a function is running under `vmap`, `grad` or another transform of `torch.func`.
is_inside_transform = torch._C._are_functorch_transforms_active
#: Runs a block as if no such transform were active.
outside_transforms = torch._C._DisableFuncTorch

_is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
_untransformed = torch._C._functorch.get_unwrapped


@contextlib.contextmanager
def intercepted(entry: Entry, interceptor: Callable[..., Any]) -> Iterator[None]:
    """Hands this thread's calls of a function to `interceptor`, which gets the function and then its arguments."""
    original = getattr(*entry)
    thread = threading.get_ident()

    def call(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        return interceptor(original, *args, **kwargs)

    with patched(*entry, call):
        yield


def creates_graph(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether these are the arguments of a `BACKWARD_PASS` with `create_graph`."""
    return "accumulate_grad" in kwargs and bool(args[3])


@contextlib.contextmanager
def decomposed_before_autograd(decompositions: Mapping[Any, Any]) -> Iterator[None]:
    """Inside the block, autograd differentiates each operator's decomposition, and does not use its own formula."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # torch warns that its own kernels are overridden
            for operator, decomposition in decompositions.items():
                library.impl(operator, decomposition, "Autograd")
        yield


@contextlib.contextmanager
def vmap_rules(rules: Mapping[Any, Any], decompositions: Mapping[Any, Any]) -> Iterator[None]:
    """Replaces torch's rules inside the block. A decomposition gets the batched tensors, and a rule the whole ones."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # torch warns that its own rules are overridden
            for operator, rule in rules.items():
                torch.library.register_vmap(operator, rule, lib=library)
            for operator, decomposition in decompositions.items():
                library.impl(operator, decomposition, "FuncTorchBatched", allow_override=True)
        yield


def is_mapping_or_pushing_forward() -> bool:
    """Whether a transform of `torch.func` or forward-mode autograd is active."""
    return is_inside_transform() or forward_ad._current_level >= 0


def newest_node_number() -> int:
    """The number of the node that autograd has made last. It makes an operator's node before the operator runs."""
    return torch.autograd._get_sequence_nr() - 1


def running_node_number() -> int | None:
    """The number of the node whose gradient the backward pass is computing."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def is_from_transform(error: BaseException) -> bool:
    """Whether the error was raised inside a backward pass, or inside a transform of `torch.func`."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(name.startswith(("torch._functorch.", "torch.autograd.graph")) for name in modules)


def is_batched(tensor: Tensor) -> bool:
    """Whether some `vmap` maps over the tensor."""
    while _is_transformed(tensor):
        if torch._C._functorch.is_batchedtensor(tensor):
            return True
        tensor = _untransformed(tensor)
    return False


def is_wrapper(tensor: Tensor) -> bool:
    """Whether the tensor has no memory, and stands for another one."""
    return isinstance(tensor, SymbolicShapeTensor) or _is_transformed(tensor)


def innermost(tensor: Tensor) -> Tensor:
    """The real tensor inside any wrappers. Under `vmap`, it has the whole batch."""
    while _is_transformed(tensor):
        tensor = _untransformed(tensor)
    if isinstance(tensor, SymbolicShapeTensor):
        return tensor.real_tensor()
    return tensor


def needs_plain_sizes(error: BaseException) -> bool:
    """Whether it is the error of C++ code that was given symbolic sizes, and cannot work with them."""
    return any(words in str(error) for words in ("with symbolic sizes", "only concrete integers", "symbolic shape"))
