"""Torch's private API, as far as torchferry uses it. Look at `*_private.py` first when a new torch breaks something."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.nn.modules.utils import _pair
from torch.onnx._internal.exporter import _flags
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from torchferry.compat.dispatch_private import no_dispatch_modes
from torchferry.compat.pytree_private import tree_leaves, tree_map
from torchferry.compat.wrapper_tensors import wrapper_handles_functions
from torchferry.core.patching import patched

__all__ = ["no_dispatch_modes", "tree_leaves", "tree_map", "tree_map_only"]

# Modes

no_function_modes = torch._C.DisableTorchFunction

#: The function that `Module.to` parses its arguments with, by the name under which a function mode sees it.
PARSE_TO = "_parse_to"


class DispatchMode(TorchDispatchMode):
    """The base class for a dispatch mode that leaves dynamo alone."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """With torch's own answer, the first operator imports all of dynamo, which takes seconds."""
        return False


@contextlib.contextmanager
def function_modes_enabled() -> Iterator[None]:
    """Undoes an enclosing `no_function_modes` for the block."""
    with torch._C._EnableTorchFunction():
        yield


@contextlib.contextmanager
def python_functions_entered() -> Iterator[None]:
    """Makes torch's Python functions, such as `F.interpolate`, run their bodies with the function mode still active.

    Such a function normally hands the whole call to the mode, which is switched off while it runs the body. In this
    thread `has_torch_function` answers False instead, so the body sees symbolic sizes. Only a wrapper subclass
    that handles functions itself still gets the call.
    """
    thread = threading.get_ident()

    def in_other_threads_only(original: Callable[..., bool]) -> Callable[..., bool]:
        def has_torch_function(*args: Any) -> bool:
            if threading.get_ident() != thread:
                return original(*args)
            return any(wrapper_handles_functions(type(x)) for x in args)

        return has_torch_function

    with contextlib.ExitStack() as stack:
        for module in (torch.nn.functional, torch.functional, torch._tensor, torch):
            for name in ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"):
                if name in vars(module):
                    stack.enter_context(patched(module, name, in_other_threads_only(vars(module)[name])))
        yield


# Tensors

shares_memory = torch._C._is_alias_of


def tensor_identity(tensor: torch.Tensor) -> int:
    """Like `id`, but it stays the same when C++ hands the tensor back in a new Python object."""
    return int(tensor._cdata)


def storage_identity(tensor: torch.Tensor) -> int | None:
    """A number that all views of one storage share. A sparse tensor has none."""
    if tensor.layout != torch.strided:
        return None
    return int(tensor.untyped_storage()._cdata)


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that a view was taken of. None for a tensor that is no view."""
    return tensor._base


def is_held_by_torch(tensor: torch.Tensor) -> bool:
    """Whether C++ holds a reference to the tensor, beside that of its Python object."""
    return bool(tensor._use_count() > 1)


def lazy_clone(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that shares the tensor's memory until either of the two is written to."""
    return torch._lazy_clone(tensor)


def is_copy_on_write(tensor: torch.Tensor) -> bool:
    """Whether the tensor has taken part in a `lazy_clone`, and has not been written to since."""
    return bool(torch._C._is_cow_tensor(tensor))


class SymbolicShapeTensor(torch.Tensor):
    """A placeholder for a real tensor, with symbolic sizes. It is meant for torch's C++ code.

    That code either keeps the sizes symbolic or throws, so it cannot specialize one unnoticed.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, real: torch.Tensor, sizes: Sequence[Any], strides: Sequence[Any]) -> Any:
        self = torch.Tensor._make_wrapper_subclass(cls, sizes, strides, 0, dtype=real.dtype, device=real.device)
        vars(self)["_real"] = real
        return self

    def real_tensor(self) -> torch.Tensor:
        return vars(self)["_real"]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Runs an operator on the real tensors, where no dispatch mode is on to do that."""
        real_args, real_kwargs = tree_map_only(cls, cls.real_tensor, (args, kwargs or {}))
        return operator(*real_args, **real_kwargs)


# Sparse tensors

entry_count = torch.Tensor._nnz
rows_to_offsets = torch._convert_indices_from_coo_to_csr
#: The constructors that take symbolic sizes.
unchecked_coo_tensor = torch.ops.aten._sparse_coo_tensor_unsafe
unchecked_compressed_tensor = torch.ops.aten._sparse_compressed_tensor_unsafe


def uncoalesced_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The indices and the values of a COO tensor, as it stores them."""
    return [tensor._indices(), tensor._values()]


# Operators

parse_schema = torch._C.parse_schema
#: The compiled functions behind `torch.nn.functional`.
functional = torch._C._nn
pad_packed_sequence = torch._pad_packed_sequence
#: Repeats a number, as a 2-D layer does with its `stride`. A sequence becomes a tuple.
as_pair = _pair


class OperatorParameter(NamedTuple):
    """One parameter in an operator's schema."""

    name: str
    is_keyword_only: bool
    is_written_to: bool
    default: Any


def name_of(operator: Any) -> str:
    """The name without its overload: `add` for an aten operator, and `library::name` for any other."""
    return str(operator._schema.name).removeprefix("aten::")


def is_choosing_overload(frame: FrameType) -> bool:
    """Whether the frame calls `torch.ops`, which puts the arguments into a message for each overload that misfits."""
    return frame.f_globals.get("__name__") == "torch._ops"


def qualified_name_of(target: Any) -> str | None:
    """`library::name` for `torch.ops.library.name` or a `torch.library.custom_op`. None for any other object."""
    return getattr(target, "_qualified_op_name", None) or getattr(target, "_qualname", None)


@functools.cache
def parameters_of(operator: Any) -> list[OperatorParameter]:
    parameters = []
    for argument in operator._schema.arguments:
        is_written_to = bool(argument.alias_info and argument.alias_info.is_write)
        parameters.append(OperatorParameter(argument.name, argument.kwarg_only, is_written_to, argument.default_value))
    return parameters


def composite_of(operator: Any) -> Callable[..., Any] | None:
    """The C++ kernel that defines the operator in terms of others, if it has one."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if not torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
        return None
    return functools.partial(operator._op_dk, key)


def custom_op_body(operator: Any) -> Callable[..., Any] | None:
    """What runs the Python function that was registered with `custom_op` or `Library.impl`. None if there is none."""
    custom_op = torch._library.custom_ops.OPDEFS.get(operator._schema.name)
    if custom_op:
        return custom_op._backend_fns.get("cpu", custom_op._init_fn)
    if operator.namespace in ("aten", "prims"):
        return None
    name = operator.name().replace("::", "/")
    if torch.library._impls.isdisjoint([f"{name}/CPU", f"{name}/CompositeExplicitAutograd"]):
        return None
    return functools.partial(operator.redispatch, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU))


def decomposition_of(operator: Any) -> Callable[..., Any] | None:
    """The Python function that defines the operator: a `custom_op`'s own body, or else torch's decomposition."""
    return custom_op_body(operator) or importlib.import_module("torch._decomp").decomposition_table.get(operator)


def set_cudnn_allow_tf32(allowed: bool) -> None:
    torch._C._set_cudnn_allow_tf32(allowed)


# Modules, compiled and scripted code

#: The child of a `torch.compile` wrapper that is the original module. It also shows in the keys of a state dict.
COMPILED_CHILD = "_orig_mod"
#: The dicts in which a module keeps what its code reaches as plain attributes.
MODULE_REGISTRIES = ("_modules", "_parameters", "_buffers")
#: The code that every `module(...)` goes through. It runs torch's hooks and `forward`.
MODULE_CALL_CODE = torch.nn.Module._call_impl.__code__
SCRIPT_CALLABLES = (torch._C.ScriptFunction, torch._C.ScriptMethod)
#: The functions of `torch.jit`, by the private module that defines them.
TORCHSCRIPT_FUNCTIONS = {
    "torch.jit._script": ["script", "script_method", "interface"],
    "torch.jit._trace": ["trace", "trace_module"],
    "torch.jit._freeze": ["freeze"],
    "torch.jit._serialization": ["load", "save"],
    "torch.jit._async": ["fork", "wait"],
}


def module_call_arguments(frame: FrameType) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword arguments in a frame that runs `MODULE_CALL_CODE`."""
    return frame.f_locals["args"], frame.f_locals["kwargs"]


def scripted_attributes(module: torch.nn.Module) -> list[str]:
    """The names of the attributes, parameters and buffers that a scripted module keeps in C++. Others have none."""
    if not isinstance(module, torch.jit.ScriptModule):
        return []
    concrete_type = torch._C.ConcreteModuleType.from_jit_type(module._c._type())
    return list(concrete_type.get_attributes())


def is_dynamo_imported() -> bool:
    """Until it is, nothing can have gone through `torch.compile`."""
    return "torch._dynamo" in sys.modules


def are_module_attributes(attributes: Mapping[Any, Any]) -> bool:
    """Whether this is the `__dict__` of a module on which `Module.__init__` has run."""
    return "_modules" in attributes


def children_in(attributes: Mapping[Any, Any]) -> Mapping[str, Any]:
    """The child modules in a module's `__dict__`."""
    return attributes.get("_modules", {})


def saved_tensors_in(attributes: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    """The parameters and persistent buffers in a module's `__dict__`, with their names."""
    tensors = [*attributes.get("_parameters", {}).items(), *attributes.get("_buffers", {}).items()]
    unsaved = attributes.get("_non_persistent_buffers_set", ())
    return [(name, tensor) for name, tensor in tensors if name not in unsaved]


# Checkpoints

_TENSOR_REBUILDERS = {
    "_rebuild_tensor",
    "_rebuild_tensor_v2",
    "_rebuild_tensor_v3",
    "_rebuild_qtensor",
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
}


def tensor_rebuilder(module: str, name: str) -> Callable[..., Any] | None:
    """The function for a name in a pickle, if it is one with which `torch.save` describes a tensor."""
    if module == "torch._utils" and name in _TENSOR_REBUILDERS:
        return getattr(torch._utils, name)
    if module == "torch._tensor" and name == "_rebuild_from_type_v2":
        return _rebuild_as_plain_tensor
    return None


def _rebuild_as_plain_tensor(rebuild: Callable[..., Any], subclass: Any, args: Sequence[Any], state: Any) -> Any:
    """Rebuilds an instance of a tensor subclass without its class and attributes, whose code must not run."""
    return rebuild(*args)


#: The last name in the key under which a state dict holds the result of `get_extra_state`.
EXTRA_STATE_NAME = "_extra_state"


def layer_versions(state: Any) -> Mapping[str, Any]:
    """What a state dict stores about each layer, by its path. `load_state_dict` reads the layers' versions there."""
    return getattr(state, "_metadata", None) or {}


def set_layer_versions(state: Any, versions: Mapping[str, Any]) -> None:
    state._metadata = versions


# The ONNX exporter

#: The names under which scripts call the exporter, in `torch.onnx` and in `torch.onnx.utils`.
ONNX_EXPORT_FUNCTIONS = ("export", "_export")


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """Sets torch's flags for an export. Libraries that see them skip their data-dependent branches."""
    compiler: Any = torch.compiler
    with contextlib.ExitStack() as stack:
        if hasattr(compiler, "_session_flags"):  # newer releases keep these for each thread
            stack.enter_context(compiler._session_flags(compiler._IS_COMPILING, compiler._IS_EXPORTING))
        else:
            stack.enter_context(patched(compiler, "_is_compiling_flag", True))
            stack.enter_context(patched(compiler, "_is_exporting_flag", True))
        stack.enter_context(patched(_flags, "_is_onnx_exporting", True))
        yield


@functools.cache
def _torch_lib_registry() -> Any:
    return importlib.import_module("torch.onnx._internal.exporter._registration").ONNXRegistry.from_torchlib()


def torch_lib_function(operator: Any) -> Callable[..., Any] | None:
    """torch_lib's translation of the operator to ONNX, for tensors that are not complex."""
    for entry in _torch_lib_registry().get_decomps(operator):
        if not entry.is_complex:
            return entry.onnx_function
    return None


def torch_lib_builders() -> tuple[Any, Any]:
    """Two classes: that which collects the nodes that torch_lib's functions make, and that of their values."""
    from torch.onnx._internal.exporter import _building, _tensors

    return _building.OpRecorder, _tensors.SymbolicTensor


# NumPy's API on tensors


def numpy_on_torch() -> Any:
    """The module that implements NumPy's functions with torch's operators."""
    return importlib.import_module("torch._numpy")


def is_numpy_on_torch_array(value: Any) -> bool:
    """Whether it is an array of `torch._numpy`. If that was never imported, no such array exists."""
    module = sys.modules.get("torch._numpy._ndarray")
    return module is not None and type(value) is module.ndarray


def numpy_dtypes_on_torch() -> Any:
    return importlib.import_module("torch._numpy._dtypes")


def numpy_defaults() -> contextlib.AbstractContextManager[None]:
    """Sets NumPy's default dtypes in `torch._numpy`, which would otherwise import dynamo for them during a trace."""
    module = importlib.import_module("torch._numpy._dtypes_impl")
    return patched(module, "_default_dtypes", module.DefaultDTypes(torch.float64, torch.complex128, torch.int64))


#: The names in `torch` of the functions with which TransformerEncoder tests its padding mask, and drops the padding.
IS_LEFT_ALIGNED = "_nested_tensor_from_mask_left_aligned"
NESTED_TENSOR_FROM_MASK = "_nested_tensor_from_mask"


#: torch's assertions, each with the position of its message.
ASSERTIONS: list[tuple[Any, int]] = [
    (torch._assert, 1),
    (torch._check, 1),
    (torch._check_index, 1),
    (torch._check_value, 1),
    (torch._check_type, 1),
    (torch._check_tensor_all, 1),
    (torch._check_with, 2),
    (torch._check_tensor_all_with, 2),
]
#: The code in which a failed `torch._check` and its like call the function that gives their message.
CHECK_CODE = torch._check_with.__code__
