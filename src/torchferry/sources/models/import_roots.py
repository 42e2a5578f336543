"""Imports a user's file by its dotted name, from the folder where its imports resolve."""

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

from torchferry.core import origin
from torchferry.core.errors import ConversionError, UsageError, describe_exception

_HEIGHT = 8  # how many folders above a file are considered


def find_root(file: Path) -> Path:
    """The nearest folder above the file that leaves the fewest of its imports unresolved."""
    folders = [file.parent]
    while len(folders) < _HEIGHT and "." not in folders[-1].name and folders[-1].parent != folders[-1]:
        folders.append(folders[-1].parent)
    found = {root: _resolve(file, root) for root in folders}
    # An import that resolves nowhere is a package that is not installed, and says nothing about the root.
    local = {name for outcomes in found.values() for name, resolves in outcomes.items() if resolves}
    return min(folders, key=lambda root: sum(not resolves for name, resolves in found[root].items() if name in local))


def _resolve(file: Path, root: Path) -> dict[str, bool]:
    """For each import of the file, and of the local files that it reaches, whether it is under the root."""
    outcomes, seen, pending = {}, set(), [file]
    while pending:
        if (current := pending.pop()) in seen:
            continue
        seen.add(current)
        package = current.parent.relative_to(root).parts
        for level, parts, names in _imports(current):
            if not level and _is_installed(parts[0]):
                continue
            target = root.joinpath(*(package[: len(package) - level + 1] if level else ()), *parts)
            options = [Path(f"{target}.py"), target / "__init__.py", *(target / f"{name}.py" for name in names)]
            files = [
                option
                for option in options
                if level <= len(package) and option.is_file() and option.is_relative_to(root)
            ]
            outcomes[f"{current if level else ''}{'.' * level}{'.'.join(parts)}"] = bool(files)
            pending += files
    return outcomes


def _is_installed(name: str) -> bool:
    return name in sys.stdlib_module_names or any(map(origin.is_installed, _locations(sys.modules.get(name, sys))))


def _imports(file: Path) -> Iterator[tuple[int, list[str], list[str]]]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, OSError):  # the import itself will say what is wrong
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split("."), []) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.level, node.module.split(".") if node.module else [], [alias.name for alias in node.names]


@contextlib.contextmanager
def importable(folders: Sequence[Path]) -> Iterator[None]:
    """Puts the folders first on the path. Afterwards their modules are gone, as the next repo has a `models` too."""
    path, before = list(sys.path), dict(sys.modules)
    entries = list(dict.fromkeys(map(str, folders)))
    foreign = {name for name in before if "." not in name and _is_shadowed(name, before[name], entries)}
    hidden = {name: sys.modules.pop(name) for name in before if name.partition(".")[0] in foreign}
    sys.path[:0] = entries
    importlib.invalidate_caches()
    try:
        yield
    finally:
        added = [Path(entry).absolute() for entry in sys.path if entry not in path and isinstance(entry, str)]
        local = [
            name
            for name, module in sys.modules.copy().items()
            if name not in before and _lies_in(module, [*folders, *added])
        ]
        for name in local:
            del sys.modules[name]
        sys.modules.update(hidden)
        sys.path[:] = path


def _locations(module: ModuleType) -> list[str]:
    own = getattr(module, "__dict__", {})
    return (
        [own["__file__"]] if isinstance(own.get("__file__"), str) else list(getattr(own.get("__path__"), "_path", []))
    )


def _lies_in(module: ModuleType, folders: Sequence[Path]) -> bool:
    files = [file for file in _locations(module) if not origin.is_installed(file) and not origin.is_own_code(file)]
    return any(Path(file).is_relative_to(folder) for file in files for folder in folders)


def _is_shadowed(name: str, module: ModuleType, entries: list[str]) -> bool:
    """Whether a module from another checkout holds a name that these folders have too."""
    files = _locations(module)
    if name in ("__main__", "torchferry") or not files or any(map(origin.is_installed, files)):
        return False
    spec = importlib.machinery.PathFinder.find_spec(name, entries)
    return spec is not None and spec.origin not in files


def dotted_name(file: Path, roots: Sequence[Path]) -> str:
    for root in roots:
        if file.is_relative_to(root):
            return ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    return file.stem


def import_file(file: Path, name: str) -> ModuleType:
    """Falls back on the file's path where its name is taken, or is not one that `import` could spell."""
    if not _is_installed(name.partition(".")[0]) and "." not in file.stem and file.suffix == ".py":
        module = import_module(name)
        if Path(module.__file__ or "") == file:
            return module
    loader = importlib.machinery.SourceFileLoader(f"{file.stem.replace('.', '_')}_of_{file.parent.name}", str(file))
    spec = importlib.util.spec_from_file_location(loader.name, file, loader=loader)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with running_users_code(f"import {file}"):
        spec.loader.exec_module(module)
    return module


def import_module(name: str) -> ModuleType:
    with running_users_code(f"import {name}"):
        return importlib.import_module(name)


@contextlib.contextmanager
def running_users_code(action: str) -> Iterator[None]:
    """Turns what it raises into a message. Old files parse the command line on import, so they get an empty one."""
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    except ConversionError:
        raise
    except (Exception, SystemExit) as error:
        hint = (
            "If its import root is another folder, name that with --path." if isinstance(error, ImportError) else None
        )
        raise UsageError(f"Cannot {action}. {describe_exception(error)}", origin.of_exception(error), hint) from error
    finally:
        sys.argv = arguments
