"""Intercepts custom operators, to replace them with PyTorch equivalents or to keep them as custom nodes.

A trace cannot see inside a compiled function such as `my_ext.forward(x)`. The user has two ways out:

- A plugin gives an equivalent, with `@torchferry.replaces("my_ext.forward")`. A few come built in (`deformable.py`).
- `--keep-op my_ext.forward` keeps the call as one custom node.

Either way, `Kernels.install` puts a `Kernel` wherever loaded code holds the operator, until the job ends. A trace
then runs the equivalent. A plain run still calls the original if that works here, so the file is verified against it.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from torchferry.compat import deformable, torch_private
from torchferry.compat.tensor_trees import tensors_in
from torchferry.core import origin
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, UsageError, describe_exception
from torchferry.core.patching import patched

Equivalent = TypeVar("Equivalent", bound=Callable[..., Any])

#: How far an equivalent may be from the original, relative to the largest value. It is loose, as it only serves to
#: give a gross error a clear message; verification is the strict check.
_TOLERANCE = 1e-3
#: In a narrow type such as float16, the tolerance is at least this many machine epsilons.
_TOLERANCE_IN_EPSILONS = 8

#: The equivalents that `replaces` has declared in this process, by the name of their operator.
_registered: dict[str, Callable[..., Any]] = {}


def replaces(target: Any) -> Callable[[Equivalent], Equivalent]:
    """Declares the decorated function to be the plain PyTorch equivalent of a custom operator.

    `target` is a compiled function or an `autograd.Function`, either itself or by name (`"my_ext.forward"`),
    or a registered operator (`"my_library::my_op"`). The equivalent takes the same arguments, less `ctx`.
    """
    name = _target_name(target)

    def register(equivalent: Equivalent) -> Equivalent:
        _registered[name] = equivalent
        return equivalent

    return register


def _target_name(target: Any) -> str:
    if isinstance(target, str):
        return target
    operator_name = torch_private.qualified_name_of(target)
    if operator_name:
        return operator_name
    if hasattr(target, "__name__"):
        module_name = getattr(target, "__module__", None) or ""
        return f"{module_name}.{target.__name__}".lstrip(".")
    raise UsageError(f"torchferry.replaces takes a function, an autograd.Function or a name, not {target!r}.")


class Kernel:
    """Takes the place of one custom operator while a job runs. For an `autograd.Function`, it replaces `forward`."""

    def __init__(self, owner: Kernels, name: str, original: Any, function: type | None = None) -> None:
        self.owner = owner
        self.name = name
        #: The operator itself. None if it is not installed, or has failed to run here.
        self.original = original
        #: The `autograd.Function` whose `forward` this is, if any.
        self.autograd_function = function
        self.equivalent = owner.equivalent(name)
        #: Whether the user asked for it to become a custom node.
        self.is_kept_op = owner.is_kept(name)
        self._is_checked = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.owner.interceptor is not None:
            return self.owner.interceptor(self, args, kwargs)
        return self.run(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def operands(self, args: Sequence[Any]) -> Sequence[Any]:
        """The positional arguments, without the `ctx` of an `autograd.Function`."""
        if self.autograd_function is not None and args and isinstance(args[0], torch.autograd.function.FunctionCtx):
            return args[1:]
        return args

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Calls the original if it works here, as that is the reference, and else the equivalent."""
        if self.equivalent is None:
            return self.original(*args, **kwargs)
        if self.original is None:
            return self.run_equivalent(args, kwargs)
        if self._is_checked:
            return self.original(*args, **kwargs)
        return self._run_and_check(args, kwargs)

    def run_equivalent(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        assert self.equivalent is not None
        if self.original is None:
            self.owner.diagnostics.repair(f"Supplied {self.name} in plain PyTorch, as no build of it runs here.")
        else:
            self.owner.diagnostics.repair(f"Replaced {self.name} with its PyTorch equivalent.")
        return self.equivalent(*self.operands(args), **kwargs)

    def _run_and_check(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The first call finds out whether the original works here, and if so compares the equivalent with it."""
        # The original may write to its arguments.
        copied_args, copied_kwargs = torch_private.tree_map_only(torch.Tensor, torch.clone, (list(args), kwargs))
        try:
            result = self.original(*args, **kwargs)
        except Exception as error:  # most often it was built for a GPU only, or not at all
            self.original = None
            self.owner.diagnostics.warn(
                f"{self.name} does not run here, so its equivalent is unchecked. {describe_exception(error)}"
            )
            return self.run_equivalent(args, kwargs)
        self._is_checked = True
        mismatch = _describe_mismatch(result, self.run_equivalent(copied_args, copied_kwargs))
        if mismatch:
            message = f"The equivalent of {self.name} does not match the original: {mismatch}."
            raise ConversionError(message, origin.of_caller(), "Correct the function in the plugin.")
        return result


def _describe_mismatch(original_result: Any, equivalent_result: Any) -> str | None:
    """Says how the returned tensors differ, or returns None if they agree. Of several differences it gives the last."""
    expected_tensors = tensors_in(original_result)
    actual_tensors = tensors_in(equivalent_result)
    mismatch = None
    if len(actual_tensors) != len(expected_tensors):
        mismatch = f"it gives {len(actual_tensors)} tensors, not {len(expected_tensors)}"
    for expected, actual in zip(expected_tensors, actual_tensors):
        if expected.shape != actual.shape or expected.dtype != actual.dtype:
            mismatch = f"it gives {actual.dtype} {list(actual.shape)}, not {expected.dtype} {list(expected.shape)}"
        elif expected.numel():
            error = _largest_magnitude(expected.double() - actual.double())
            if error > _tolerance_for(expected):
                mismatch = f"they differ by {error:.3g}"
    return mismatch


def _largest_magnitude(tensor: torch.Tensor) -> float:
    return tensor.nan_to_num().abs().max().item()


def _tolerance_for(expected: torch.Tensor) -> float:
    relative = _TOLERANCE
    if expected.is_floating_point():
        relative = max(relative, _TOLERANCE_IN_EPSILONS * float(torch.finfo(expected.dtype).eps))
    return relative * max(1.0, _largest_magnitude(expected.double()))


class Kernels:
    """The custom operators of one job, and the patches that intercept them. `Compat` owns it."""

    def __init__(self, diagnostics: Diagnostics, keep_ops: Sequence[str]) -> None:
        self.diagnostics = diagnostics
        self.keep_ops = list(keep_ops)
        #: While this is set, it gets every call of a kernel. A trace sets it, and so does the check of kept operators.
        self.interceptor: Callable[[Kernel, Sequence[Any], dict[str, Any]], Any] | None = None
        #: The equivalents that were declared before the job, and those that its plugins declare.
        self._equivalents = dict(_registered)
        self._kernels: dict[str, Kernel] = {}
        self._patches = contextlib.ExitStack()
        #: Each module that was searched, with its number of globals then. One that has grown is searched again.
        self._searched: set[tuple[str, int]] = set()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Wraps the job. At its end every original operator is put back."""
        with self._patches:
            self.install()
            yield

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """What a plugin file registers inside the block holds for this job alone."""
        before = dict(_registered)
        try:
            yield
        finally:
            self._equivalents |= _registered
            _registered.clear()
            _registered.update(before)
            self._searched.clear()

    def equivalent(self, name: str) -> Callable[..., Any] | None:
        """The last equivalent that the user declared for the operator, or else the built-in one."""
        for declared_name, function in reversed((_registered | self._equivalents).items()):
            if _names_match(name, declared_name):
                return function
        return deformable.KERNELS.get(name.rpartition(".")[2])

    def is_kept(self, name: str) -> bool:
        return any(_names_match(name, wanted) for wanted in self.keep_ops)

    def is_extension(self, module: str) -> bool:
        """Whether a module that code loads by name holds a kernel that we can supply."""
        return module == "mmcv._ext" or any(name.rpartition(".")[0] == module for name in self._equivalents)

    def can_supply_any(self, dotted_names: Iterable[str]) -> bool:
        return any(self.equivalent(name) or _mmcv_op(name) for name in dotted_names)

    def supply(self, dotted_name: str) -> Any:
        """The replacement for a name in a module that is missing, or None if we have none."""
        mmcv_op = _mmcv_op(dotted_name)
        if mmcv_op:
            self.diagnostics.repair(f"Supplied {dotted_name} in plain PyTorch, as mmcv is not installed.")
            return mmcv_op
        if self.equivalent(dotted_name):
            return self._kernel(dotted_name, None)
        return None

    def for_operator(self, name: str, operator: Any) -> Kernel | None:
        """The kernel for a registered operator, `library::name`, if it has an equivalent or is kept."""
        if not self._needs_kernel(name):
            return None
        return self._kernel(name, operator)

    def check_kept(self, kept: Iterable[str]) -> None:
        """Raises if a --keep-op names none of the operators that the trace kept."""
        for wanted in self.keep_ops:
            if not any(_names_match(name, wanted) for name in kept):
                hint = "Name an autograd.Function, a compiled function (my_ext.forward) or an operator (library::op)."
                raise UsageError(f"--keep-op names '{wanted}', which the model does not call.", hint=hint)

    def install(self) -> None:
        """Puts a `Kernel` wherever loaded code holds an operator that has an equivalent or is kept.

        It is called again whenever the user's code has imported something.
        """
        users_names = [*self._equivalents, *_registered, *self.keep_ops]
        names = [*deformable.KERNELS, *users_names]
        self._install_in_modules(names, search_checkout=bool(users_names))
        if users_names:
            self._install_in_autograd_functions()
        self._install_missing_operators(names)

    def _install_in_modules(self, names: Sequence[str], search_checkout: bool) -> None:
        """Looks for globals that are named like an operator. In the user's own modules it can look harder."""
        short_names = {name.replace("::", ".").rpartition(".")[2] for name in names}
        for module_name, module in list(sys.modules.items()):
            if not isinstance(module, types.ModuleType):
                continue
            key = (module_name, len(vars(module)))
            if key in self._searched:
                continue
            self._searched.add(key)
            if search_checkout and _is_from_checkout(module):
                self._install_in_users_module(module, short_names)
            elif not vars(module).keys().isdisjoint(short_names):
                for name, value in list(vars(module).items()):
                    if name in short_names:
                        self._replace_global(module, name, value)

    def _install_in_users_module(self, module: types.ModuleType, short_names: set[str]) -> None:
        """Also finds a function that was imported under another name, or is in an extension built on import."""
        for name, value in list(vars(module).items()):
            if name in short_names or (isinstance(value, types.BuiltinFunctionType) and value.__name__ in short_names):
                self._replace_global(module, name, value)
            elif isinstance(value, types.ModuleType) and value.__name__ not in sys.modules:
                for short_name in short_names & vars(value).keys():
                    self._replace_global(value, short_name, getattr(value, short_name))

    def _install_in_autograd_functions(self) -> None:
        for function in _subclasses(torch.autograd.Function):
            name = f"{function.__module__}.{function.__name__}"
            if self._needs_kernel(name) and not isinstance(function.forward, Kernel):
                kernel = Kernel(self, name, function.forward, function)
                self._patches.enter_context(patched(function, "forward", staticmethod(kernel)))

    def _install_missing_operators(self, names: Sequence[str]) -> None:
        """Supplies `torch.ops.library.name` where it has an equivalent and its library was never loaded."""
        for name in names:
            library_name, _, operator_name = name.partition("::")
            if not operator_name or name in self._kernels:
                continue
            library = getattr(torch.ops, library_name)
            if not hasattr(library, operator_name) and self.equivalent(name):
                self._patches.enter_context(patched(library, operator_name, self._kernel(name, None)))

    def _replace_global(self, module: types.ModuleType, name: str, value: Any) -> None:
        """Puts a `Kernel` in the place of a module's global, if that really is one of the operators."""
        is_compiled = isinstance(value, types.BuiltinFunctionType)
        # The built-in equivalents are for compiled functions only, not for Python functions of the same name.
        is_python = isinstance(value, types.FunctionType | functools.partial) and name not in deformable.KERNELS
        if not is_compiled and not is_python:
            return
        defining_module = getattr(value, "__module__", None) or module.__name__
        if defining_module.partition(".")[0] in ("torch", "numpy", *sys.stdlib_module_names):
            return
        dotted_name = f"{defining_module}.{getattr(value, '__name__', name)}"
        is_an_equivalent = value in (*self._equivalents.values(), *_registered.values())
        if self._needs_kernel(dotted_name) and not is_an_equivalent:
            self._patches.enter_context(patched(module, name, self._kernel(dotted_name, value)))

    def _needs_kernel(self, name: str) -> bool:
        return self.equivalent(name) is not None or self.is_kept(name)

    def _kernel(self, name: str, original: Any) -> Kernel:
        if name not in self._kernels:
            self._kernels[name] = Kernel(self, name, original)
        return self._kernels[name]


def _names_match(name: str, wanted: str) -> bool:
    """Whether an operator's name is the one that the user wrote.

    Either may be the end of the other, as a repo's modules have more than one dotted name: `ops.my_ext.forward`
    matches `my_ext.forward`, both ways round. The user's name may be a single word, but an operator's name that is
    a single word must match exactly.
    """
    name = "." + name.replace("::", ".")
    wanted = "." + wanted.replace("::", ".")
    return name.endswith(wanted) or (wanted.endswith(name) and name.count(".") > 1)


def _is_from_checkout(module: types.ModuleType) -> bool:
    file = vars(module).get("__file__")
    return bool(file) and not origin.is_installed(str(file))


def _mmcv_op(dotted_name: str) -> Any:
    """Our version of a function or layer in `mmcv.ops`, or None."""
    if not dotted_name.startswith("mmcv.ops."):
        return None
    return deformable.MMCV_OPS.get(dotted_name.rpartition(".")[2])


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
