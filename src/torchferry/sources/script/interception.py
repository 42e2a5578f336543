"""Sends a running script's calls of some methods to a handler, without touching the script's source.

The classes do not exist until the script defines them. So `Module`'s constructor is patched, and when it first sees an
instance of a wanted class, that class's methods are wrapped. For `forward`, `__call__` is wrapped too: a file holds
what the module's hooks compute, so they must not run around it a second time.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module

from torchferry.compat import moved_names, torch_private
from torchferry.core.patching import patched
from torchferry.options.inputs import Arguments
from torchferry.sources import methods
from torchferry.sources.script.frames import is_under_construction
from torchferry.sources.wrappers import unwrapped

#: Gets the module, the method's name, the arguments, and a function that makes the call in PyTorch. It returns the
#: result, or `NotImplemented` to let the call go ahead, with the calls inside it still intercepted.
Handler = Callable[[Module, str, Arguments, Callable[[], Any]], Any]

_INHERITED = object()


class Interceptor:
    """Owns the patches of one replay. They hold for every thread."""

    def __init__(self, wanted: Mapping[str, Collection[str]], handler: Handler) -> None:
        """`wanted` has the names of the methods, by the name of their class."""
        #: By its `id`, a name for each layer with parameters that ran outside any call that the handler answered.
        self.unserved_layers: dict[int, str] = {}
        self._layer_names: dict[int, str] = {}
        self._wanted = wanted
        self._handler = handler
        #: Every module that the script has built or loaded, by its `id`. A module need not be hashable.
        self._modules: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        #: For each class and attribute that is wrapped: what the class itself had there, and the wrapper.
        self._patches: dict[tuple[type, str], tuple[Any, Any]] = {}
        self._thread = threading.local()

    def instances_of(self, class_name: str) -> list[Module]:
        return [module for module in list(self._modules.values()) if methods.class_name(module) == class_name]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._remove_wrappers)
            stack.enter_context(patched(Module, "__call__", self._noting_unserved_layer(Module.__call__)))
            self._wrap(torch.jit.ScriptModule, "__call__", "forward")
            for name in ("__init__", "__setstate__"):
                stack.enter_context(patched(Module, name, self._noting_module(getattr(Module, name))))
            for owner, name, function in _tracing_functions():
                stack.enter_context(patched(owner, name, self._without_wrappers(function)))
            stack.enter_context(patched(torch, "compile", _compiling_nothing(torch.compile, stack)))
            yield

    def _noting_module(self, original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def note(module: Module, /, *args: Any, **kwargs: Any) -> None:
            original(module, *args, **kwargs)
            self._modules[id(module)] = module
            cls = type(module)
            for method in self._wanted.get(cls.__name__, ()):
                for attribute in _attributes_for(cls, method):
                    self._wrap(cls, attribute, method)

        return note

    def _noting_unserved_layer(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if not getattr(self._thread, "is_in_pytorch", False) and id(module) not in self.unserved_layers:
                # The layers of a scripted module are not called through Python.
                parameters = module.parameters(recurse=isinstance(module, torch.jit.ScriptModule))
                is_layer = next(parameters, None) is not None
                if is_layer and not is_under_construction(sys._getframe()):
                    self.unserved_layers[id(module)] = self._name_of(module)
            return original(module, *args, **kwargs)

        return call

    def _name_of(self, layer: Module) -> str:
        """The class of the outermost module that has the layer, and that one's child which does, as in `Net.head`."""
        if id(layer) not in self._layer_names:
            modules = list(self._modules.values())
            children = {id(child) for module in modules for child in module.children()}
            for root in (unwrapped(module) for module in modules if id(module) not in children):
                for name, child in root.named_children():
                    self._layer_names |= dict.fromkeys(map(id, child.modules()), f"{methods.class_name(root)}.{name}")
        return self._layer_names.get(id(layer), methods.class_name(layer))

    def _wrap(self, cls: type, attribute: str, method: str) -> None:
        if (cls, attribute) in self._patches:
            return
        original = getattr(cls, attribute)

        @functools.wraps(original)
        def intercepted(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if self._is_intercepted(module, method):
                in_pytorch = functools.partial(self._unintercepted, original, module, *args, **kwargs)
                result = self._handler(module, method, Arguments(args, kwargs), in_pytorch)
                if result is not NotImplemented:
                    return result
            return original(module, *args, **kwargs)

        self._patches[cls, attribute] = (vars(cls).get(attribute, _INHERITED), intercepted)
        setattr(cls, attribute, intercepted)

    def _is_intercepted(self, module: Module, method: str) -> bool:
        """A subclass inherits the wrappers, but is another model."""
        if getattr(self._thread, "is_in_pytorch", False):
            return False
        is_wanted = method in self._wanted.get(methods.class_name(module), ())
        return is_wanted and not is_under_construction(sys._getframe())

    def _unintercepted(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        was_in_pytorch = getattr(self._thread, "is_in_pytorch", False)
        self._thread.is_in_pytorch = True
        try:
            return function(*args, **kwargs)
        finally:
            self._thread.is_in_pytorch = was_in_pytorch

    def _without_wrappers(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A tracer would take the file's outputs for constants, and TorchScript cannot compile a wrapper."""

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not any(isinstance(argument, Module) for argument in (*args, *kwargs.values())):
                return self._unintercepted(function, *args, **kwargs)
            self._remove_wrappers()
            try:
                return self._unintercepted(function, *args, **kwargs)
            finally:
                for (cls, attribute), (_, wrapper) in self._patches.items():
                    setattr(cls, attribute, wrapper)

        return call

    def _remove_wrappers(self) -> None:
        for (cls, attribute), (original, wrapper) in self._patches.items():
            if vars(cls).get(attribute) is not wrapper:
                continue
            if original is _INHERITED:
                delattr(cls, attribute)
            else:
                setattr(cls, attribute, original)


def _attributes_for(cls: type, method: str) -> list[str]:
    """The attributes of a class through which a script can call one method. `predict = forward` makes two."""
    function = inspect.getattr_static(cls, method, None)
    names = []
    if inspect.isfunction(function):
        names = [name for name in dir(cls) if inspect.getattr_static(cls, name, None) is function]
    if method == "forward":
        names.append("__call__")
    return names


def _tracing_functions() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    for name in ("script", "trace", "trace_module"):
        # torch 2.16 has these only in its private modules.
        yield torch.jit, name, vars(torch.jit).get(name) or moved_names.lookup("torch.jit", name)
    for name in torch_private.ONNX_EXPORT_FUNCTIONS:
        if hasattr(torch.onnx, name):
            yield torch.onnx, name, getattr(torch.onnx, name)


def _compiling_nothing(compile_model: Callable[..., Any], stack: contextlib.ExitStack) -> Callable[..., Any]:
    """`torch.compile` still wraps the model, as its checkpoint's keys may show that, but runs it as plain Python."""

    @functools.wraps(compile_model)
    def compile_nothing(*args: Any, **kwargs: Any) -> Any:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        return compile_model(*args, **kwargs)

    return compile_nothing
