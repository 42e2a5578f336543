"""Steps in where an `import` statement of old code fails.

While a job runs, `builtins.__import__` is ours. An import is tried as it is written, unless `slow_imports.py` puts it
off. If the user's code then lacks a module, it gets the first of these that applies:

    import cPickle               the module under its present name (`moved_names.MODULES`)
    from torch._six import inf   the names of a removed module (`moved_names.NAMES`)
    from third_party.x import y  an error that says that the folder is an empty git submodule
    import wandb                 a stand-in, which fails only if something is computed with it (`stubs.py`)

Code that catches the ImportError has a fallback of its own, so it gets no stand-in, unless we have an equivalent for a
kernel that it wants from the module. Nothing that is supplied here enters `sys.modules`, so other libraries still find
the package absent.
"""

from __future__ import annotations

import builtins
import contextlib
import importlib
import importlib.util
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

from torchferry.compat import importer_source, moved_names, slow_imports
from torchferry.compat.kernels import Kernels
from torchferry.compat.stubs import StandIn
from torchferry.core import origin
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, MismatchError, UsageError, list_briefly
from torchferry.core.patching import patched

#: Patches a module that has been imported. What it enters on the stack is undone when the job ends.
ModulePatch = Callable[[ModuleType, contextlib.ExitStack], None]


class ImportRepairs:
    """Intercepts the imports of one job, and remembers what it found missing. `Compat` owns it."""

    def __init__(self, diagnostics: Diagnostics, kernels: Kernels) -> None:
        self.diagnostics = diagnostics
        self.kernels = kernels
        #: The patches that wait for their module to be imported, by its name.
        self.pending_patches: dict[str, ModulePatch] = dict.fromkeys(moved_names.NAMES, self._restore_moved_names)
        self.pending_patches["torch.utils.cpp_extension"] = self._survive_failed_builds
        self.pending_patches["transformers.utils.import_utils"] = slow_imports.scan_models_once
        # These two are ordered sets, for `likely_causes`.
        self._missing_modules: dict[str, None] = {}
        self._empty_submodules: dict[Path, None] = {}
        self._patches = contextlib.ExitStack()
        self._original_import = builtins.__import__
        self._original_import_module = importlib.import_module
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        # Another thread's job may have had its own patches in force when this object was made.
        self._original_import = builtins.__import__
        self._original_import_module = importlib.import_module
        with (
            self._patches,
            patched(builtins, "__import__", self._import),
            patched(importlib, "import_module", self._import_module),
        ):
            self.patch_loaded_modules()
            yield

    def likely_causes(self, error: ConversionError) -> list[str]:
        """Hints about the missing modules that may be behind an exception in the user's code."""
        if isinstance(error, MismatchError) or error.__cause__ is None:
            return []
        hints = [f"A likely cause: {_submodule_advice(folder)}" for folder in self._empty_submodules]
        if self._missing_modules:
            hints.append(f"These are not installed, which may be the cause: {list_briefly(self._missing_modules)}.")
        return hints

    def patch_loaded_modules(self) -> None:
        """Applies each pending patch whose module has finished importing."""
        loaded = [name for name in self.pending_patches if name in sys.modules]
        for name in loaded:
            module = sys.modules[name]
            if not getattr(module.__spec__, "_initializing", False):
                patch = self.pending_patches.pop(name)
                patch(module, self._patches)

    def _restore_moved_names(self, module: ModuleType, patches: contextlib.ExitStack) -> None:
        """Makes attributes such as `np.float` work again, for the user's code only."""
        own_getattr = vars(module).get("__getattr__")

        def module_getattr(name: str) -> Any:
            if name in moved_names.NAMES[module.__name__] and origin.called_by_user():
                return self._supply_moved_name(module.__name__, name)
            if own_getattr is None:
                raise AttributeError(f"module '{module.__name__}' has no attribute '{name}'")
            return own_getattr(name)

        patches.enter_context(patched(module, "__getattr__", module_getattr))

    def _survive_failed_builds(self, cpp_extension: ModuleType, patches: contextlib.ExitStack) -> None:
        """Gives a stand-in to code that compiles an extension on import, if the build fails."""

        def with_stand_in(build: Callable[..., Any]) -> Callable[..., Any]:
            def load(name: str, *args: Any, **kwargs: Any) -> Any:
                try:
                    return build(name, *args, **kwargs)
                except Exception:  # there is no compiler or no CUDA, which shows in many ways
                    if _user_handles_import_error(sys._getframe(1)):
                        raise
                self.diagnostics.repair(f"Stood in for the extension '{name}', which cannot be built here.")
                return self._stand_in(name, name)

            return load

        for name in ("load", "load_inline"):
            patches.enter_context(patched(cpp_extension, name, with_stand_in(getattr(cpp_extension, name))))

    def _supply_moved_name(self, module: str, name: str) -> Any:
        value = moved_names.lookup(module, name)
        self.diagnostics.repair(f"Supplied {module}.{name}, which its library has moved or removed.")
        return value

    def _import_module(self, name: str, package: str | None = None) -> Any:
        """Replaces `importlib.import_module`. It only stands in for an extension whose kernels we can supply."""
        try:
            return self._original_import_module(name, package)
        except ModuleNotFoundError as error:
            if error.name != name or not self.kernels.is_extension(name):
                raise
            return self._stand_in(name, name)

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        """Replaces `builtins.__import__`, which every import statement calls."""
        importer = sys._getframe(1)
        if threading.get_ident() != self._thread or not origin.is_user_code(importer.f_code.co_filename):
            return self._original_import(name, globals, locals, fromlist, level)
        late_module = slow_imports.put_off(importer.f_globals.get("__name__") or "", name, fromlist)
        if late_module is not None:
            return late_module
        try:
            module = self._original_import(name, globals, locals, fromlist, level)
        except ModuleNotFoundError as error:
            requested = importlib.util.resolve_name("." * level + name, (globals or {}).get("__package__"))
            if not error.name or not f"{requested}.".startswith(f"{error.name}."):
                raise  # something that the module itself imports is missing, and that import has had its chance
            replacement = self._replace_module(requested, error.name, importer)
            if replacement is None:
                raise
            return self._import_result(replacement, requested, error.name, fromlist or (), importer)
        self.patch_loaded_modules()
        if origin.is_installed(importer.f_code.co_filename) or not isinstance(module, ModuleType):
            return module
        self.kernels.install()
        return self._with_missing_names(module, fromlist or (), importer)

    def _replace_module(self, requested: str, missing: str, importer: FrameType) -> Any:
        """What takes the place of a module that was not found, or None if the import is to fail.

        `missing` is the part of the name that Python could not find. For `import a.b.c` it is `a`, `a.b` or `a.b.c`.
        """
        new_name = moved_names.new_name(requested)
        if new_name:
            module = self._original_import_module(new_name)
            self.diagnostics.repair(f"Imported {new_name} for {requested}, its old name.")
            return module
        library_is_installed = missing != requested.partition(".")[0]
        if requested in moved_names.NAMES and library_is_installed:
            contents = {name: moved_names.lookup(requested, name) for name in moved_names.NAMES[requested]}
            self.diagnostics.repair(f"Supplied {requested}, which its library has removed.")
            return SimpleNamespace(**contents)
        folder = _empty_submodule(missing)
        if folder:
            self._report_empty_submodule(folder, requested, importer)
            return None
        return self._stand_in_if_needed(requested, missing, importer)

    def _import_result(
        self, replacement: Any, requested: str, missing: str, fromlist: Sequence[str], importer: FrameType
    ) -> Any:
        """What `__import__` must return: the module for `from a.b import c`, but the package `a` for `import a.b`."""
        if "*" in fromlist and isinstance(replacement, StandIn):
            vars(replacement)["__all__"] = importer_source.unbound_names(importer)
        if fromlist or "." not in requested:
            return replacement
        top_package = requested.partition(".")[0]
        if top_package == missing:
            return self._stand_in(top_package, missing)
        # The package is real, so the missing module becomes an attribute of its parent.
        parent, _, child_name = missing.rpartition(".")
        child = replacement if missing == requested else self._stand_in(missing, missing)
        self._patches.enter_context(patched(sys.modules[parent], child_name, child))
        return sys.modules[top_package]

    def _with_missing_names(self, module: ModuleType, fromlist: Sequence[str], importer: FrameType) -> Any:
        """Completes `from module import name`, where the name was removed, or is an extension that was never built."""
        if not fromlist or "*" in fromlist:
            return module
        moved = moved_names.NAMES.get(module.__name__, {})
        # A name that a plain file of the user's lacks is a mistake in the code, and gets no stand-in.
        may_stand_in = hasattr(module, "__path__") or origin.is_installed(getattr(module, "__file__", None) or "")
        supplied = {}
        for name in fromlist:
            dotted_name = f"{module.__name__}.{name}"
            if hasattr(module, name) or dotted_name in sys.modules:
                continue
            if name in moved:
                supplied[name] = self._supply_moved_name(module.__name__, name)
            elif folder := _empty_submodule(dotted_name):
                self._report_empty_submodule(folder, dotted_name, importer)
            elif may_stand_in:
                stand_in = self._stand_in_if_needed(dotted_name, dotted_name, importer)
                if stand_in is not None:
                    supplied[name] = self.kernels.supply(dotted_name) or stand_in
        if not supplied:
            return module
        present = {name: getattr(module, name) for name in fromlist if hasattr(module, name)}
        return SimpleNamespace(__name__=module.__name__, **present, **supplied)

    def _report_empty_submodule(self, folder: Path, requested: str, importer: FrameType) -> None:
        """Raises, unless the user's code handles the failed import. Then the folder is kept for `likely_causes`."""
        if not _user_handles_import_error(importer):
            raise UsageError(f"Cannot import {requested}: {_submodule_advice(folder)}", origin.of_caller())
        self._empty_submodules[folder] = None

    def _stand_in_if_needed(self, requested: str, missing: str, importer: FrameType) -> StandIn | None:
        """Returns None where the import should fail: in an installed library, or where the user's code handles that."""
        if origin.is_installed(importer.f_code.co_filename):
            return None
        if self.kernels.can_supply_any(importer_source.names_used_from(importer, requested)):
            return self._stand_in(requested, missing)
        if _user_handles_import_error(importer):
            return None
        self._missing_modules[missing] = None
        self.diagnostics.repair(f"Stood in for '{missing}', which is not installed and which inference does not use.")
        return self._stand_in(requested, missing)

    def _stand_in(self, dotted_name: str, missing: str) -> StandIn:
        return StandIn(dotted_name, missing, self.kernels.supply, self.diagnostics.warn)


def _user_handles_import_error(importer: FrameType) -> bool:
    """Whether the user's code would swallow an ImportError from this frame, before it reached torchferry."""
    frame: FrameType | None = importer
    while frame is not None:
        file = frame.f_code.co_filename
        # The frames of this file lie between those of nested imports, so they do not end the search.
        if origin.is_own_code(file) and file != __file__:
            return False
        if origin.is_user_code(file) and importer_source.handles_import_error(frame):
            return True
        frame = frame.f_back
    return False


def _empty_submodule(module: str) -> Path | None:
    """The folder that explains why a module is missing, if it looks like a git submodule that was not checked out.

    In a clone such a folder is empty, and imports as a package with nothing in it. An archive of the repo may lack the
    folder altogether, and then only `.gitmodules` tells of it.
    """
    parent, _, child_name = module.rpartition(".")
    for folder in map(Path, getattr(sys.modules.get(parent), "__path__", [])):
        if folder.is_dir() and not any(folder.iterdir()):
            return folder
        child = folder / child_name
        for root in (folder, *folder.parents):
            if child in _declared_submodules(root) and not child.exists():
                return child
    return None


def _declared_submodules(root: Path) -> list[Path]:
    listing = root / ".gitmodules"
    if not listing.is_file():
        return []
    return [root / path for path in re.findall(r"path\s*=\s*(.*\S)", listing.read_text("utf-8", "replace"))]


def _submodule_advice(folder: Path) -> str:
    return f"{folder} holds nothing, like an empty git submodule. Run `git submodule update --init`."
