"""What the recorder uses of torch's private API. Look here first when a new release of torch breaks it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.onnx._internal.exporter import _flags
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from torchferry.core.patching import patched

__all__ = ["tree_leaves", "tree_map"]

no_dispatch_modes = _disable_current_modes
no_function_modes = torch._C.DisableTorchFunction
parse_schema = torch._C.parse_schema
shares_memory = torch._C._is_alias_of
SCRIPT_CALLABLES = (torch._C.ScriptFunction, torch._C.ScriptMethod)
functional = torch._C._nn


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first operator imports all of dynamo, which takes seconds."""
        return False


def tensor_identity(tensor: torch.Tensor) -> int:
    """Stays the same when C++ hands the tensor back in a new Python object."""
    return int(tensor._cdata)


def storage_identity(tensor: torch.Tensor) -> int | None:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else None


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that a view was taken of. None for a tensor that is no view."""
    return tensor._base


def is_held_by_torch(tensor: torch.Tensor) -> bool:
    return bool(tensor._use_count() > 1)


def name_of(operator: Any) -> str:
    """`add` for aten's, `library::name` for any other."""
    return str(operator._schema.name).removeprefix("aten::")


@functools.cache
def parameters_of(operator: Any) -> list[tuple[str, bool, bool, Any]]:
    """The name of each, whether it is keyword-only, whether it is written to, and its default."""
    return [
        (arg.name, arg.kwarg_only, bool(arg.alias_info and arg.alias_info.is_write), arg.default_value)
        for arg in operator._schema.arguments
    ]


def composite_of(operator: Any) -> Callable[..., Any] | None:
    """The operator's definition in terms of others, in C++."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    exists = torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)
    return functools.partial(operator._op_dk, key) if exists else None


def decomposition_of(operator: Any) -> Callable[..., Any] | None:
    """The same, in Python."""
    if custom := torch._library.custom_ops.OPDEFS.get(operator._schema.name):
        return custom._backend_fns.get("cpu", custom._init_fn)
    found: Callable[..., Any] | None = importlib.import_module("torch._decomp").decomposition_table.get(operator)
    return found


@functools.cache
def _torch_lib() -> Any:
    return importlib.import_module("torch.onnx._internal.exporter._registration").ONNXRegistry.from_torchlib()


def torch_lib_function(operator: Any) -> Callable[..., Any] | None:
    return next((meta.onnx_function for meta in _torch_lib().get_decomps(operator) if not meta.is_complex), None)


def torch_lib_builders() -> tuple[Any, Any]:
    """The recorder of nodes that torch_lib's functions write to, and the class of their values."""
    from torch.onnx._internal.exporter import _building, _tensors

    return _building.OpRecorder, _tensors.SymbolicTensor


def numpy_on_torch() -> Any:
    return importlib.import_module("torch._numpy")


def is_numpy_on_torch_array(value: Any) -> bool:
    """Whether it is an array of `torch._numpy`. If that was never imported, no such array exists."""
    module = sys.modules.get("torch._numpy._ndarray")
    return module is not None and type(value) is module.ndarray


def numpy_dtypes_on_torch() -> Any:
    return importlib.import_module("torch._numpy._dtypes")


def numpy_defaults() -> contextlib.AbstractContextManager[None]:
    """`torch._numpy` would otherwise import dynamo to look them up, in the middle of a recording."""
    module = importlib.import_module("torch._numpy._dtypes_impl")
    return patched(module, "_default_dtypes", module.DefaultDTypes(torch.float64, torch.complex128, torch.int64))


class SymbolicShapeTensor(torch.Tensor):
    """A tensor with symbolic sizes, shown to C++ only. That keeps them symbolic or throws; it cannot bake one."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, real: torch.Tensor, sizes: Sequence[Any], strides: Sequence[Any]) -> Any:
        self = torch.Tensor._make_wrapper_subclass(cls, sizes, strides, 0, dtype=real.dtype, device=real.device)
        vars(self)["behind"] = real
        return self

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise AssertionError("The recorder takes the disguise off before an operator runs.")


@contextlib.contextmanager
def function_modes_enabled() -> Iterator[None]:
    with torch._C._EnableTorchFunction():
        yield


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """Libraries skip their branches on data when they believe that they are being exported."""
    compiler: Any = torch.compiler
    with contextlib.ExitStack() as stack:
        if hasattr(compiler, "_session_flags"):  # newer releases keep these for each thread
            stack.enter_context(compiler._session_flags(compiler._IS_COMPILING, compiler._IS_EXPORTING))
        else:
            stack.enter_context(patched(compiler, "_is_compiling_flag", True))
            stack.enter_context(patched(compiler, "_is_exporting_flag", True))
        stack.enter_context(patched(_flags, "_is_onnx_exporting", True))
        yield


@contextlib.contextmanager
def python_functions_entered() -> Iterator[None]:
    """`F.interpolate` and its like then run on with the function mode active, and see symbolic sizes."""
    thread = threading.get_ident()

    def elsewhere_only(original: Callable[..., bool]) -> Callable[..., bool]:
        return lambda *args: threading.get_ident() != thread and original(*args)

    with contextlib.ExitStack() as stack:
        for module in (torch.nn.functional, torch.functional, torch._tensor, torch):
            for name in ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"):
                if name in vars(module):
                    stack.enter_context(patched(module, name, elsewhere_only(vars(module)[name])))
        yield


pad_packed_sequence = torch._pad_packed_sequence
