"""Steps in where an `import` statement of old code fails."""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import importlib
import importlib.util
import linecache
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

from torchferry.compat import moved_names
from torchferry.compat.kernels import Kernels
from torchferry.compat.stubs import StandIn
from torchferry.core import origin
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, MismatchError, UsageError, list_briefly
from torchferry.core.patching import patched

_CATCH_ALL = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}


class Imports:
    """Nothing that it supplies enters `sys.modules`, so other libraries still find such a package absent."""

    def __init__(self, diagnostics: Diagnostics, kernels: Kernels) -> None:
        self.diagnostics, self.kernels = diagnostics, kernels
        #: Called with a module of that name as soon as it is loaded. Each may enter patches on the stack.
        self.on_load: dict[str, Callable[[ModuleType, contextlib.ExitStack], None]] = dict.fromkeys(
            moved_names.NAMES, self._keep_old_names
        )
        self.on_load["torch.utils.cpp_extension"] = self._survive_failed_builds
        self._stood_in: dict[str, None] = {}
        self._empty: dict[Path, None] = {}
        self._stack = contextlib.ExitStack()
        self._import, self._import_module = builtins.__import__, importlib.import_module
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self._import, self._import_module = builtins.__import__, importlib.import_module
        with (
            self._stack,
            patched(builtins, "__import__", self._statement),
            patched(importlib, "import_module", self._call),
        ):
            self.notice_loaded()
            yield

    def suspicions(self, error: ConversionError) -> Iterator[str]:
        """What may be behind an error in the user's code."""
        if isinstance(error, MismatchError) or error.__cause__ is None:
            return
        yield from (f"A likely cause: {_submodule_advice(folder)}" for folder in self._empty)
        if self._stood_in:
            yield f"These are not installed, which may be the cause: {list_briefly(self._stood_in)}."

    def notice_loaded(self) -> None:
        for name in [name for name in self.on_load if name in sys.modules]:
            if not getattr(sys.modules[name].__spec__, "_initializing", False):
                self.on_load.pop(name)(sys.modules[name], self._stack)

    def _keep_old_names(self, module: ModuleType, stack: contextlib.ExitStack) -> None:
        current = vars(module).get("__getattr__")

        def old_name(name: str) -> Any:
            if name in moved_names.NAMES[module.__name__] and origin.called_by_user():
                return self._moved(module.__name__, name)
            if current is None:
                raise AttributeError(f"module '{module.__name__}' has no attribute '{name}'")
            return current(name)

        stack.enter_context(patched(module, "__getattr__", old_name))

    def _survive_failed_builds(self, module: ModuleType, stack: contextlib.ExitStack) -> None:
        def tolerant(build: Callable[..., Any]) -> Callable[..., Any]:
            def load(name: str, *args: Any, **kwargs: Any) -> Any:
                try:
                    return build(name, *args, **kwargs)
                except Exception:  # there is no compiler or no CUDA, which shows in many ways
                    if not _escapes(sys._getframe(1)):
                        raise
                self.diagnostics.repair(f"Stood in for the extension '{name}', which cannot be built here.")
                return StandIn(name, name, self.kernels.supply)

            return load

        for name in ("load", "load_inline"):
            stack.enter_context(patched(module, name, tolerant(getattr(module, name))))

    def _moved(self, module: str, name: str) -> Any:
        value = moved_names.lookup(module, name)
        self.diagnostics.repair(f"Supplied {module}.{name}, which its library has moved or removed.")
        return value

    def _call(self, name: str, package: str | None = None) -> Any:
        try:
            return self._import_module(name, package)
        except ModuleNotFoundError as error:
            if error.name != name or not self.kernels.is_extension(name):
                raise
            return StandIn(name, name, self.kernels.supply)

    def _statement(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        frame = sys._getframe(1)
        if threading.get_ident() != self._thread or not origin.is_user_code(frame.f_code.co_filename):
            return self._import(name, globals, locals, fromlist, level)
        try:
            module = self._import(name, globals, locals, fromlist, level)
        except ModuleNotFoundError as error:
            full = importlib.util.resolve_name("." * level + name, (globals or {}).get("__package__"))
            if not error.name or not f"{full}.".startswith(f"{error.name}."):
                raise  # something that it imports is missing, and that import has had its chance
            if (found := self._missing_module(full, error.name, fromlist or (), frame)) is None:
                raise
            return found
        self.notice_loaded()
        if origin.is_installed(frame.f_code.co_filename) or not isinstance(module, ModuleType):
            return module
        self.kernels.install()
        return self._with_missing_names(module, fromlist or (), frame)

    def _missing_module(self, full: str, missing: str, fromlist: Sequence[str], frame: FrameType) -> Any:
        replacement: Any
        if new := moved_names.new_name(full):
            replacement = self._import_module(new)
            self.diagnostics.repair(f"Imported {new} for {full}, its old name.")
        elif full in moved_names.NAMES and missing != full.partition(".")[0]:
            replacement = SimpleNamespace(**{name: moved_names.lookup(full, name) for name in moved_names.NAMES[full]})
            self.diagnostics.repair(f"Supplied {full}, which its library has removed.")
        elif folder := _empty_folder(missing):
            if _escapes(frame):
                raise UsageError(f"Cannot import {full}: {_submodule_advice(folder)}", origin.of_caller())
            self._empty[folder] = None
            return None
        elif (replacement := self._stand_in(full, missing, frame)) is None:
            return None
        if "*" in fromlist and isinstance(replacement, StandIn):
            vars(replacement)["__all__"] = _unbound_names(frame)
        if fromlist or "." not in full:
            return replacement
        top = full.partition(".")[0]
        if top == missing:
            return StandIn(top, missing, self.kernels.supply)
        # `import package.gone` binds the package, which is real.
        parent, _, leaf = missing.rpartition(".")
        held = replacement if missing == full else StandIn(missing, missing, self.kernels.supply)
        self._stack.enter_context(patched(sys.modules[parent], leaf, held))
        return sys.modules[top]

    def _with_missing_names(self, module: ModuleType, fromlist: Sequence[str], frame: FrameType) -> Any:
        """For `from module import name`, where the name is a removed function or an extension that was never built."""
        if not fromlist or "*" in fromlist:
            return module
        old = moved_names.NAMES.get(module.__name__, {})
        supplied = {}
        may_lack = hasattr(module, "__path__") or origin.is_installed(getattr(module, "__file__", None) or "")
        for name in fromlist:
            full = f"{module.__name__}.{name}"
            if hasattr(module, name) or full in sys.modules:
                continue
            if name in old:
                supplied[name] = self._moved(module.__name__, name)
            elif folder := _empty_folder(full):
                if _escapes(frame):
                    raise UsageError(f"Cannot import {full}: {_submodule_advice(folder)}", origin.of_caller())
                self._empty[folder] = None
            elif may_lack and (stand_in := self._stand_in(full, full, frame)) is not None:
                supplied[name] = self.kernels.supply(full) or stand_in
        if not supplied:
            return module
        present = {name: getattr(module, name) for name in fromlist if hasattr(module, name)}
        return SimpleNamespace(__name__=module.__name__, **present, **supplied)

    def _stand_in(self, full: str, missing: str, frame: FrameType) -> StandIn | None:
        if origin.is_installed(frame.f_code.co_filename):
            return None
        if not self.kernels.offers(_used_paths(frame, full)):
            if not _escapes(frame):
                return None
            self._stood_in[missing] = None
            self.diagnostics.repair(
                f"Stood in for '{missing}', which is not installed and which inference does not use."
            )
        return StandIn(full, missing, self.kernels.supply)


def _empty_folder(module: str) -> Path | None:
    """An empty folder imports as a package with nothing in it. An archive of a repo may lack the folder altogether."""
    parent, _, leaf = module.rpartition(".")
    for folder in map(Path, getattr(sys.modules.get(parent), "__path__", [])):
        if folder.is_dir() and not any(folder.iterdir()):
            return folder
        for root in (folder, *folder.parents):
            listing = root / ".gitmodules"
            paths = re.findall(r"path\s*=\s*(.*\S)", listing.read_text("utf-8", "replace")) if listing.is_file() else []
            if folder / leaf in [root / path for path in paths] and not (folder / leaf).exists():
                return folder / leaf
    return None


def _submodule_advice(folder: Path) -> str:
    return f"{folder} holds nothing, like an empty git submodule. Run `git submodule update --init`."


@functools.lru_cache(64)
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:
        return ast.Module([], [])


def _tree(frame: FrameType) -> ast.Module:
    return _parsed("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))


def _spans(statements: Sequence[ast.AST], line: int) -> bool:
    return any(getattr(each, "lineno", 0) <= line <= (getattr(each, "end_lineno", 0) or 0) for each in statements)


def _escapes(importer: FrameType) -> bool:
    """Whether an ImportError here would reach us, with no handler in the user's code to swallow it."""
    frame: FrameType | None = importer
    while frame is not None and (
        frame.f_code.co_filename == __file__ or not origin.is_own_code(frame.f_code.co_filename)
    ):
        if origin.is_user_code(frame.f_code.co_filename):
            for node in ast.walk(_tree(frame)):
                if isinstance(node, ast.Try | ast.With) and _spans(node.body, frame.f_lineno) and _swallows(node):
                    return False
        frame = frame.f_back
    return True


def _swallows(node: ast.Try | ast.With) -> bool:
    def names(part: ast.AST) -> set[str]:
        return {each.id for each in ast.walk(part) if isinstance(each, ast.Name)}

    if isinstance(node, ast.With):
        return any(names(item.context_expr) & _CATCH_ALL for item in node.items)
    catching = [handler for handler in node.handlers if handler.type is None or names(handler.type) & _CATCH_ALL]
    return bool(catching) and not isinstance(catching[0].body[-1], ast.Raise)


def _unbound_names(frame: FrameType) -> list[str]:
    """What a file must expect of its `import *`: the names that it reads, and that nothing else gives it."""
    nodes = list(ast.walk(_tree(frame)))
    read = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    return sorted(read - frame.f_globals.keys() - vars(builtins).keys())


def _used_paths(frame: FrameType, full: str) -> set[str]:
    """The dotted names that this file takes from the module which it is importing."""
    tree, bound = _tree(frame), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom) and _spans([node], frame.f_lineno):
            for alias in node.names:
                is_module = isinstance(node, ast.Import) or full.rpartition(".")[2] == alias.name
                bound[alias.asname or alias.name] = full if is_module else f"{full}.{alias.name}"
    uses = [(ast.unparse(node.value), node.attr) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    return {*bound.values(), *(f"{bound[owner]}.{name}" for owner, name in uses if owner in bound)}
