"""Imports a user's file by its dotted name, from the folder where its imports resolve.

A model's file is seldom importable on its own. If `repo/models/net.py` says `from utils.ops import crop`, then `repo`
must be on `sys.path`, and the file is the module `models.net`. That folder is the file's import root. `find_root`
finds it by reading the import statements, without running them.

Many repos use the same names, such as `models` and `utils`. `importable` keeps them apart within one process.
"""

from __future__ import annotations

import ast
import contextlib
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from torchferry.core import origin
from torchferry.core.errors import ConversionError, UsageError, describe_exception

#: How many folders above a file are considered as its root.
_MAX_ROOTS = 8


class _Import(NamedTuple):
    """One import in a file. `from ..a.b import c, d` is `_Import(2, ["a", "b"], ["c", "d"])`."""

    #: The number of leading dots, which is 0 for an absolute import.
    level: int
    module_parts: list[str]
    names: list[str]


def find_root(file: Path) -> Path:
    """The nearest folder above the file that leaves the fewest of its imports unresolved."""
    outcomes = {root: _resolve_imports(file, root) for root in _possible_roots(file)}
    # An import that resolves nowhere is a package that is not installed, and says nothing about the root.
    resolvable = {name for outcome in outcomes.values() for name, resolves in outcome.items() if resolves}

    def count_unresolved(root: Path) -> int:
        return sum(not resolves for name, resolves in outcomes[root].items() if name in resolvable)

    return min(outcomes, key=count_unresolved)


def _possible_roots(file: Path) -> list[Path]:
    """The folders above the file, nearest first. One with a dot in its name cannot be a package, so it is the last."""
    folder = file.parent
    roots = [folder]
    while len(roots) < _MAX_ROOTS and "." not in folder.name and folder.parent != folder:
        folder = folder.parent
        roots.append(folder)
    return roots


def _resolve_imports(file: Path, root: Path) -> dict[str, bool]:
    """For each import of the file, and of the local files that it reaches, whether it is found under the root."""
    outcome = {}
    visited = set()
    pending = [file]
    while pending:
        importer = pending.pop()
        if importer in visited:
            continue
        visited.add(importer)
        for statement in _imports_in(importer):
            if not statement.level and _is_installed(statement.module_parts[0]):
                continue
            name = ".".join(statement.module_parts)
            if statement.level:  # a relative import means something else in each file
                name = f"{importer}{'.' * statement.level}{name}"
            files = _imported_files(statement, importer, root)
            outcome[name] = bool(files)
            pending += files
    return outcome


def _imported_files(statement: _Import, importer: Path, root: Path) -> list[Path]:
    """The files under the root that the statement could load."""
    start = root
    if statement.level:
        package = importer.parent.relative_to(root).parts
        if statement.level > len(package):
            return []
        start = root.joinpath(*package[: len(package) - statement.level + 1])
    target = start.joinpath(*statement.module_parts)
    possible = [Path(f"{target}.py"), target / "__init__.py"]
    possible += [target / f"{name}.py" for name in statement.names]
    return [file for file in possible if file.is_file() and file.is_relative_to(root)]


def _imports_in(file: Path) -> Iterator[_Import]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, OSError):  # the import itself will say what is wrong
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield _Import(0, alias.name.split("."), [])
        elif isinstance(node, ast.ImportFrom):
            module_parts = node.module.split(".") if node.module else []
            yield _Import(node.level, module_parts, [alias.name for alias in node.names])


def _is_installed(name: str) -> bool:
    """Whether a top-level name belongs to the standard library, or to an installed package that has been imported."""
    if name in sys.stdlib_module_names:
        return True
    return name in sys.modules and any(map(origin.is_installed, _locations(sys.modules[name])))


@contextlib.contextmanager
def importable(folders: Sequence[Path]) -> Iterator[None]:
    """Puts the folders first on `sys.path` for the block.

    Modules of other checkouts that have the same names are hidden meanwhile. Afterwards the folders' own modules are
    forgotten, as the next repo has a `models` too.
    """
    original_path = list(sys.path)
    original_modules = dict(sys.modules)
    entries = list(dict.fromkeys(map(str, folders)))
    clashing = {
        name for name, module in original_modules.items() if "." not in name and _clashes(name, module, entries)
    }
    hidden = {name: sys.modules.pop(name) for name in original_modules if name.partition(".")[0] in clashing}
    sys.path[:0] = entries
    importlib.invalidate_caches()
    try:
        yield
    finally:
        # The user's code may have added folders of its own to the path.
        added = [Path(entry).absolute() for entry in sys.path if entry not in original_path and isinstance(entry, str)]
        for name, module in sys.modules.copy().items():
            if name not in original_modules and _lies_in(module, [*folders, *added]):
                del sys.modules[name]
        sys.modules.update(hidden)
        sys.path[:] = original_path


def _locations(module: ModuleType) -> list[str]:
    """A module's file, or the folders of a namespace package.

    It reads `__dict__` and the stored folders directly, so that no lazy module loads and no path is searched again.
    """
    attributes = getattr(module, "__dict__", {})
    file = attributes.get("__file__")
    if isinstance(file, str):
        return [file]
    return list(getattr(attributes.get("__path__"), "_path", []))


def _lies_in(module: ModuleType, folders: Sequence[Path]) -> bool:
    """Whether it is a module of the user's in one of the folders. A virtual environment there does not count."""
    files = [file for file in _locations(module) if not origin.is_installed(file) and not origin.is_own_code(file)]
    return any(Path(file).is_relative_to(folder) for file in files for folder in folders)


def _clashes(name: str, module: ModuleType, path_entries: list[str]) -> bool:
    """Whether the module is from another checkout, and holds a name that these folders have too."""
    files = _locations(module)
    if name in ("__main__", "torchferry") or not files or any(map(origin.is_installed, files)):
        return False
    spec = importlib.machinery.PathFinder.find_spec(name, path_entries)
    return spec is not None and spec.origin not in files


def dotted_name(file: Path, roots: Sequence[Path]) -> str:
    """The file's module name under the first of the roots that holds it."""
    for root in roots:
        if file.is_relative_to(root):
            parts = file.relative_to(root).with_suffix("").parts
            return ".".join(parts).removesuffix(".__init__")
    return file.stem


def import_file(file: Path, name: str) -> ModuleType:
    """Imports a file as the module `name`, or by its path if that name is taken or is not one that `import` takes."""
    is_importable = "." not in file.stem and file.suffix == ".py"
    if is_importable and not _is_installed(name.partition(".")[0]):
        module = import_module(name)
        if Path(module.__file__ or "") == file:
            return module
    return _import_by_path(file)


def _import_by_path(file: Path) -> ModuleType:
    name = f"{file.stem.replace('.', '_')}_of_{file.parent.name}"
    loader = importlib.machinery.SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    with running_users_code(f"import {file}"):
        loader.exec_module(module)
    return module


def import_module(name: str) -> ModuleType:
    with running_users_code(f"import {name}"):
        return importlib.import_module(name)


@contextlib.contextmanager
def running_users_code(action: str) -> Iterator[None]:
    """Turns an exception in the block into a `UsageError` that begins "Cannot {action}."

    Old files parse the command line on import, so the block sees an empty one.
    """
    original_argv = sys.argv
    sys.argv = sys.argv[:1]
    try:
        yield
    except ConversionError:
        raise
    except (Exception, SystemExit) as error:
        hint = None
        if isinstance(error, ImportError):
            hint = "If its import root is another folder, name that with --path."
        raise UsageError(f"Cannot {action}. {describe_exception(error)}", origin.of_exception(error), hint) from error
    finally:
        sys.argv = original_argv
