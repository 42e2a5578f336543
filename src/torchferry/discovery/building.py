"""Builds a recipe quickly, only to see its keys and shapes.

Large tensors go to the meta device, and no weight is initialized. Small tensors stay real, as constructors compute
with them: `torch.linspace(0, rate, depth).tolist()` fails on the meta device.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import linecache
import math
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchferry.compat.scope import Compat
from torchferry.core import origin
from torchferry.core.config import Config
from torchferry.core.errors import ConversionError, ResourcesExhausted, describe_exception
from torchferry.core.patching import patched, redirected
from torchferry.discovery import sandbox
from torchferry.discovery.layouts import Layout, Misfit, Shape
from torchferry.discovery.recipes import ArgumentPath, Recipe
from torchferry.options import parsers
from torchferry.sources.wrappers import unwrapped

_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn}
#: A tensor with more elements is taken for a weight. A table of offsets or a filter has fewer.
_MOST_REAL_ELEMENTS = 20_000
#: These take the device from a tensor, which must stay where it is.
_MOVES = {"to", "cpu", "cuda", "type", "type_as"}
_INITIALIZERS = [name for name in dir(torch.nn.init) if name.endswith("_") and not name.startswith("_")]
#: A build is given up when it has this many times the checkpoint's parameters, and this many more.
_MAX_GROWTH = 6
_SPARE_PARAMETERS = 1500
#: The same for the elements of one parameter, if it takes real memory.
_SPARE_ELEMENTS = 5 * 10**7
#: A quick build is given up after this many shapes that it was not to have. A new head and a new stem make three.
#: It may have more as it goes on, since a backbone's own head is built and then dropped.
_MAX_FOREIGN_SHAPES = 3


class _GivenUp(BaseException):
    """It is no `Exception`, so that the constructor's own handlers let it through."""


@dataclass
class Build:
    """The outcome of building one recipe. One that was given up has neither a misfit nor an error."""

    recipe: Recipe
    layout: Layout | None = None
    misfit: Misfit | None = None
    error: str | None = None
    #: The class of the model with its file, and how many classes it derives from.
    kind: str = ""
    base_count: int = 0
    #: The fields that the constructor asked its config objects for, whether they have them or not.
    read: dict[ArgumentPath, None] = field(default_factory=dict)
    #: The fields of those that the model's source mentions. `forward` may read them, on some inputs or on all.
    mentioned: set[ArgumentPath] = field(default_factory=set)
    #: The shape of each parameter that was made, also of those that were then dropped.
    made: list[Shape] = field(default_factory=list)

    @property
    def distance(self) -> tuple[float, int]:
        return self.misfit.distance if self.misfit else (math.inf, 0)

    @property
    def fits(self) -> bool:
        return self.misfit is not None and self.misfit.fits

    @functools.cached_property
    def arguments(self) -> list[ArgumentPath]:
        """The paths that bear on the model. A config object's other fields are for training."""
        used = self.mentioned.union(self.read)
        return [path for path in self.recipe.values if path in used or not self.recipe.is_in_config(path)]

    def texts(self) -> dict[ArgumentPath, str]:
        return {path: self.recipe.values[path].text for path in self.arguments}


class Builder:
    """Builds the recipes of one constructor, each once, and compares them with the checkpoint."""

    def __init__(self, constructor: Callable[..., Any], saved: Layout, compat: Compat) -> None:
        self.saved = saved
        self.count = 0
        #: Whether it ran out of time before any build had ended. It is then not tried again.
        self._has_hung = False
        self.constructor = constructor
        self._compat = compat
        self._builds: list[Build] = []
        self._uses_meta = True

    def build(self, recipe: Recipe, expected: Collection[Shape] | None = None) -> Build:
        """With `expected`, it is given up as soon as it is plain that its parameters have other shapes."""
        for earlier in self._builds:
            if _is_same(earlier, recipe) and (expected is not None or earlier.misfit or earlier.error):
                return replace(earlier, recipe=recipe)
        if self._has_hung:
            return Build(recipe, error=self._builds[-1].error)
        self.count += 1
        build = self._build(recipe, expected)
        if build.error and self._uses_meta and "meta" in build.error.lower():
            self._uses_meta = False
            build = self._build(recipe, expected)
        self._builds.append(build)
        return build

    def construct(self, recipe: Recipe, read: dict[ArgumentPath, None]) -> torch.nn.Module:
        """A real model whose parameters are left as they were allocated. Reads of its configs are added to `read`."""
        arguments = parsers.arguments(recipe.argument_texts())
        arguments = {name: _watched(value, (name,), read) for name, value in arguments.items()}
        with _without_initializers(), without_downloads(), self._compat.loading():
            model = self.constructor(**arguments)
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"It gives {type(model).__name__}, not a torch.nn.Module.")
        return unwrapped(model)

    def _build(self, recipe: Recipe, expected: Collection[Shape] | None) -> Build:
        build = Build(recipe)
        device = _LargeTensorsOnMeta() if self._uses_meta else contextlib.nullcontext()
        try:
            with sandbox.step(sandbox.BUILD_SECONDS), self._counting(build.made, expected), device:
                model = self.construct(recipe, build.read)
            build.layout = Layout.of_model(model, self.saved)
        except _GivenUp:
            return build
        except (Exception, SystemExit) as error:
            build.error = describe_failure(error)
            self._has_hung |= isinstance(error, ResourcesExhausted) and not any(each.misfit for each in self._builds)
            return build
        build.misfit = Misfit(build.layout, self.saved)
        build.kind = f"{type(model).__qualname__} of {_file_of(type(model))}"
        build.base_count = len(type(model).__mro__)
        if recipe.makers:
            files = {_file_of(base) for cls in set(map(type, model.modules())) for base in cls.__mro__}
            names = set().union(*map(_fields_named_in, files))
            build.mentioned = {path for path in recipe.values if path[-1] in names}
        return build

    def _counting(self, made: list[Shape], expected: Collection[Shape] | None) -> Any:
        most = _MAX_GROWTH * len(self.saved.shapes) + _SPARE_PARAMETERS
        largest = _MAX_GROWTH * max(map(math.prod, self.saved.shapes.values())) + _SPARE_ELEMENTS
        familiar: set[Shape] = set()
        foreign: set[Shape] = set()

        def count(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter | None) -> None:
            if parameter is None or torch.nn.parameter.is_lazy(parameter):
                return
            shape = tuple(parameter.shape)
            made.append(shape)
            if expected is not None and len(shape) > 1:
                (familiar if shape in expected else foreign).add(shape)
            is_too_large = not parameter.is_meta and parameter.numel() > largest
            if is_too_large or len(made) > most or len(foreign) > _MAX_FOREIGN_SHAPES + len(familiar) // 4:
                raise _GivenUp

        return torch.nn.modules.module.register_module_parameter_registration_hook(count)


def _file_of(cls: type) -> str:
    return getattr(sys.modules.get(cls.__module__), "__file__", None) or ""


@functools.cache
def _fields_named_in(file: str) -> set[str]:
    """The names that the user's file reads as `something.name` or holds as `"name"`."""
    if not file or origin.is_installed(file) or not origin.is_user_code(file):
        return set()
    text = "".join(linecache.getlines(file))
    return set(re.findall(r"""(?:(?<!\bself)(?<!\btorch)\.|["'])(\w+)\b(?!\()""", text))


def describe_failure(error: BaseException) -> str:
    if isinstance(error, ConversionError):
        return error.message
    place = origin.of_exception(error)
    return describe_exception(error) + (f" ({place.place})" if place else "")


def _is_same(earlier: Build, recipe: Recipe) -> bool:
    """Whether the recipe agrees with an earlier one in all that its constructor looked at."""
    own = earlier.recipe
    if own.makers != recipe.makers:
        return False
    for path in itertools.chain(earlier.arguments, earlier.read):
        first = own.values.get(path)
        second = recipe.values.get(path)
        if first is not second and (first is None or second is None or first.text != second.text):
            return False
    added = recipe.values.keys() - own.values.keys()
    return not any(path[:end] in earlier.read for path in added for end in range(2, len(path))) and all(
        map(recipe.is_in_config, added)
    )


class _LargeTensorsOnMeta(TorchFunctionMode):
    """Makes large tensors on the meta device, and skips all writes to them or from them."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _FACTORIES:
            shape = args[0] if args and isinstance(args[0], tuple | list) else args
            if math.prod(shape) > _MOST_REAL_ELEMENTS:
                return torch.empty(shape, dtype=kwargs.get("dtype"), device="meta")
        elif any(isinstance(operand, torch.Tensor) and operand.is_meta for operand in args):
            name = getattr(function, "__name__", "")
            if name in _MOVES or _only_fills(name):
                return args[0]
            if not name.startswith("__"):
                args = [operand.to("meta") if isinstance(operand, torch.Tensor) else operand for operand in args]
        return function(*args, **kwargs)


def _only_fills(name: str) -> bool:
    """Whether it names an in-place method that leaves the shape alone."""
    changes_shape = name in ("unsqueeze_", "squeeze_", "resize_", "t_", "transpose_", "requires_grad_")
    if name.endswith("__"):
        return name in ("__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__")
    return name.endswith("_") and not changes_shape


@contextlib.contextmanager
def _without_initializers() -> Iterator[None]:
    """Parameters get their values from the checkpoint. Any other tensor is still initialized."""

    def skipping(initialize: Callable[..., Any]) -> Callable[..., Any]:
        def initialize_unless_parameter(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if isinstance(tensor, torch.nn.Parameter) or tensor.is_meta:
                return tensor
            return initialize(tensor, *args, **kwargs)

        return initialize_unless_parameter

    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for name in _INITIALIZERS:
            stack.enter_context(patched(torch.nn.init, name, skipping(getattr(torch.nn.init, name))))
        yield


@contextlib.contextmanager
def without_downloads() -> Iterator[None]:
    """Lets a constructor believe that it has fetched its pretrained backbone, which the checkpoint replaces anyway."""
    load_state_dict = torch.nn.Module.load_state_dict

    def load_unless_empty(module: torch.nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if not state_dict:
            return load_state_dict(module, module.state_dict())
        return load_state_dict(module, state_dict, *args, **kwargs)

    with (
        redirected(torch.hub.load_state_dict_from_url, lambda *_, **__: {}),
        patched(torch.nn.Module, "load_state_dict", load_unless_empty),
    ):
        yield


def _watched(value: Any, path: ArgumentPath, read: dict[ArgumentPath, None]) -> Any:
    """A `Config` becomes one that adds to `read` each field that is asked for, unless the code has set it before."""
    if not isinstance(value, Config):
        return value
    written = set()

    def note(name: Any) -> None:
        if isinstance(name, str) and name not in written and not name.startswith("__"):
            read[(*path, name)] = None

    class WatchedConfig(Config):
        """It is made anew for each config, so that it needs no attribute that could be taken for a setting."""

        def __getitem__(self, name: str) -> Any:
            note(name)
            return super().__getitem__(name)

        def __setitem__(self, name: str, item: Any) -> None:
            written.add(name)
            super().__setitem__(name, item)

        def __contains__(self, name: object) -> bool:
            note(name)
            return super().__contains__(name)

        def get(self, name: str, default: Any = None) -> Any:
            note(name)
            return super().get(name, default)

        def __iter__(self) -> Iterator[str]:
            """Whoever takes all the fields, as `**config` does, may depend on any."""
            for name in super().__iter__():
                note(name)
                yield name

        def items(self) -> Any:
            return [(name, self[name]) for name in self]

        def values(self) -> Any:
            return [self[name] for name in self]

    return WatchedConfig({name: _watched(item, (*path, name), read) for name, item in value.items()})
