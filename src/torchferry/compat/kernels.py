"""Custom operators: those that we know, those that a plugin replaces, and those that are kept as they are."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.utils import _pytree as pytree

from torchferry.compat import deformable
from torchferry.core import origin
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, UsageError, describe_exception
from torchferry.core.patching import patched

Equivalent = TypeVar("Equivalent", bound=Callable[..., Any])

_AGREEMENT = 1e-3  # of the scale. It only gives a gross error a clear message; verification is the strict check.
_registered: dict[str, Callable[..., Any]] = {}


def replaces(target: Any) -> Callable[[Equivalent], Equivalent]:
    """Declares the decorated function to be the plain PyTorch equivalent of a custom operator.

    `target` is a compiled function or an `autograd.Function`, either itself or by name (`"my_ext.forward"`),
    or a registered operator (`"my_library::my_op"`). The equivalent takes the same arguments, less `ctx`.
    """
    if isinstance(target, str):
        name = target
    elif operator := getattr(target, "_qualified_op_name", None) or getattr(target, "_qualname", None):
        name = operator
    elif hasattr(target, "__name__"):
        name = f"{getattr(target, '__module__', None) or ''}.{target.__name__}".lstrip(".")
    else:
        raise UsageError(f"torchferry.replaces takes a function, an autograd.Function or a name, not {target!r}.")

    def register(equivalent: Equivalent) -> Equivalent:
        _registered[name] = equivalent
        return equivalent

    return register


class Kernel:
    """Takes the place of a custom operator while a job runs. For an `autograd.Function`, that is its `forward`."""

    def __init__(self, owner: Kernels, name: str, original: Any, function: type | None = None) -> None:
        self.owner, self.name, self.original, self.function = owner, name, original, function
        self.equivalent = owner.equivalent(name)
        self.keep = any(_matches(name, wanted) for wanted in owner.keep_ops)
        self._checked = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.owner.interceptor or Kernel.run)(self, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def operands(self, args: Sequence[Any]) -> Sequence[Any]:
        takes_ctx = self.function is not None and args and isinstance(args[0], torch.autograd.function.FunctionCtx)
        return args[1:] if takes_ctx else args

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The original where it runs, as that is the truth."""
        if self.equivalent is None:
            return self.original(*args, **kwargs)
        if self.original is None:
            return self.run_equivalent(args, kwargs)
        if self._checked:
            return self.original(*args, **kwargs)
        copies = pytree.tree_map_only(torch.Tensor, torch.clone, (list(args), kwargs))
        try:
            result = self.original(*args, **kwargs)
        except Exception as error:  # most often it was built for a GPU only, or not at all
            self.original = None
            self.owner.diagnostics.warn(
                f"{self.name} does not run here, so its equivalent is unchecked. {describe_exception(error)}"
            )
            return self.run_equivalent(args, kwargs)
        self._checked = True
        self._compare((result, list(args), kwargs), (self.run_equivalent(*copies), *copies))
        return result

    def run_equivalent(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        assert self.equivalent is not None
        if self.original is None:
            self.owner.diagnostics.repair(f"Supplied {self.name} in plain PyTorch, as no build of it runs here.")
        else:
            self.owner.diagnostics.repair(f"Replaced {self.name} with its PyTorch equivalent.")
        return self.equivalent(*self.operands(args), **kwargs)

    def _compare(self, truth: Any, ours: Any) -> None:
        returned = [[leaf for leaf in pytree.tree_leaves(each[0]) if torch.is_tensor(leaf)] for each in (truth, ours)]
        fault = (
            None
            if len(returned[0]) == len(returned[1])
            else f"it gives {len(returned[1])} tensors, not {len(returned[0])}"
        )
        for expected, got in zip(*returned):
            if expected.shape != got.shape or expected.dtype != got.dtype:
                fault = f"it gives {got.dtype} {list(got.shape)}, not {expected.dtype} {list(expected.shape)}"
            elif expected.numel():
                error = (expected.double() - got.double()).nan_to_num().abs().max().item()
                if error > max(_AGREEMENT, 8 * _epsilon(expected)) * max(
                    1.0, expected.double().nan_to_num().abs().max().item()
                ):
                    fault = f"they differ by {error:.3g}"
        if fault:
            message = f"The equivalent of {self.name} does not match the original: {fault}."
            raise ConversionError(message, origin.of_caller(), "Correct the function in the plugin.")


def _epsilon(tensor: torch.Tensor) -> float:
    return float(torch.finfo(tensor.dtype).eps) if tensor.is_floating_point() else 0.0


def _matches(name: str, wanted: str) -> bool:
    """Either may be the end of the other, as a repo's modules have more than one dotted name."""
    name, wanted = (f".{each.replace('::', '.')}" for each in (name, wanted))
    return name.endswith(wanted) or (wanted.endswith(name) and name.count(".") > 1)


class Kernels:
    """The kernels of one job."""

    def __init__(self, diagnostics: Diagnostics, keep_ops: Sequence[str]) -> None:
        self.diagnostics, self.keep_ops = diagnostics, list(keep_ops)
        #: Set while a recording or a check wants to see each call.
        self.interceptor: Callable[[Kernel, Sequence[Any], dict[str, Any]], Any] | None = None
        self._plugins = dict(_registered)
        self._made: dict[str, Kernel] = {}
        self._stack = contextlib.ExitStack()
        self._scanned: set[tuple[str, int]] = set()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self._stack:
            self.install()
            yield

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """What a plugin file registers inside the block holds for this job alone."""
        before = dict(_registered)
        try:
            yield
        finally:
            self._plugins |= _registered
            _registered.clear()
            _registered.update(before)
            self._scanned.clear()

    def equivalent(self, name: str) -> Callable[..., Any] | None:
        given = [function for wanted, function in (_registered | self._plugins).items() if _matches(name, wanted)]
        return given[-1] if given else deformable.KERNELS.get(name.rpartition(".")[2])

    def is_extension(self, module: str) -> bool:
        """Whether a module that code loads by name holds a kernel that we can supply."""
        return module == "mmcv._ext" or any(name.rpartition(".")[0] == module for name in self._plugins)

    def offers(self, paths: Iterable[str]) -> bool:
        return any(self.equivalent(path) or _mmcv_op(path) for path in paths)

    def supply(self, path: str) -> Any:
        """What we have for a name in a module that is missing."""
        if found := _mmcv_op(path):
            self.diagnostics.repair(f"Supplied {path} in plain PyTorch, as mmcv is not installed.")
            return found
        return self._kernel(path, None) if self.equivalent(path) else None

    def for_operator(self, name: str, operator: Any) -> Kernel | None:
        return self._kernel(name, operator) if self._is_wanted(name) else None

    def check_kept(self, kept: Iterable[str]) -> None:
        for wanted in self.keep_ops:
            if not any(_matches(name, wanted) for name in kept):
                hint = "Name an autograd.Function, a compiled function (my_ext.forward) or an operator (library::op)."
                raise UsageError(f"--keep-op names '{wanted}', which the model does not call.", hint=hint)

    def install(self) -> None:
        """Puts a `Kernel` wherever loaded code holds one of the wanted operators."""
        names = [*deformable.KERNELS, *self._plugins, *_registered, *self.keep_ops]
        leaves = {name.replace("::", ".").rpartition(".")[2] for name in names}
        custom = len(names) > len(deformable.KERNELS)
        for module_name, module in list(sys.modules.items()):
            if not isinstance(module, types.ModuleType) or (key := (module_name, len(vars(module)))) in self._scanned:
                continue
            self._scanned.add(key)
            local = custom and not origin.is_installed(str(vars(module).get("__file__") or "<frozen"))
            if not local and leaves.isdisjoint(vars(module)):
                continue
            for name, value in list(vars(module).items()):
                if name in leaves or (
                    local and isinstance(value, types.BuiltinFunctionType) and value.__name__ in leaves
                ):
                    self._replace(module, name, value)
                elif local and isinstance(value, types.ModuleType) and value.__name__ not in sys.modules:
                    for leaf in leaves & vars(value).keys():  # an extension that was built on import
                        self._replace(value, leaf, getattr(value, leaf))
        for function in _subclasses(torch.autograd.Function) if custom else ():
            name = f"{function.__module__}.{function.__name__}"
            if self._is_wanted(name) and not isinstance(function.forward, Kernel):
                kernel = Kernel(self, name, function.forward, function)
                self._stack.enter_context(patched(function, "forward", staticmethod(kernel)))
        for name in names:
            library, _, operator = name.partition("::")
            if (
                operator
                and name not in self._made
                and not hasattr(getattr(torch.ops, library), operator)
                and self.equivalent(name)
            ):
                self._stack.enter_context(patched(getattr(torch.ops, library), operator, self._kernel(name, None)))

    def _replace(self, module: types.ModuleType, name: str, value: Any) -> None:
        compiled = isinstance(value, types.BuiltinFunctionType)
        if not compiled and not (
            isinstance(value, types.FunctionType | functools.partial) and name not in deformable.KERNELS
        ):
            return
        home = getattr(value, "__module__", None) or module.__name__
        path = f"{home}.{getattr(value, '__name__', name)}"
        is_framework = home.partition(".")[0] in ("torch", "numpy", *sys.stdlib_module_names)
        if self._is_wanted(path) and not is_framework and value not in (*self._plugins.values(), *_registered.values()):
            self._stack.enter_context(patched(module, name, self._kernel(path, value)))

    def _is_wanted(self, name: str) -> bool:
        return self.equivalent(name) is not None or any(_matches(name, wanted) for wanted in self.keep_ops)

    def _kernel(self, name: str, original: Any) -> Kernel:
        if name not in self._made:
            self._made[name] = Kernel(self, name, original)
        return self._made[name]


def _mmcv_op(path: str) -> Any:
    return deformable.MMCV_OPS.get(path.rpartition(".")[2]) if path.startswith("mmcv.ops.") else None


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
