"""A repo's Python files, parsed and never run: what each defines, what a name refers to, and who calls what."""

from __future__ import annotations

import ast
import collections
import functools
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from torchferry.core.errors import describe_exception

#: A folder with more files than this is more likely a home folder or a data set than a repo.
_MAX_FILES = 50_000
_MAX_PYTHON_FILES = 3000
#: A larger source or config file is data.
MAX_FILE_BYTES = 500_000
_SKIPPED_FOLDERS = {"__pycache__", "node_modules", "site-packages"}
#: A repo's own `utils/torch.py` is not what `import torch` finds.
_FRAMEWORKS = {"torch", "torchvision", "timm", "numpy", "functools", "math"}

Function = ast.FunctionDef | ast.AsyncFunctionDef


class _Import(NamedTuple):
    """`from ..a.b import c` is `_Import(2, "a.b", "c", line)`. A plain `import a` has no name."""

    level: int
    module: str
    name: str | None
    line: int


@dataclass(eq=False)
class SourceFile:
    """One parsed Python file of the repo. The `SourceTree` owns it."""

    path: Path
    #: The path within the repo, for messages.
    label: str
    tree: ast.Module
    definitions: dict[str, ast.ClassDef | Function] = field(default_factory=dict)
    #: By the name that they bind. Those of `import *` are under "*".
    imports: dict[str, list[_Import]] = field(default_factory=dict)
    #: Every node, with the scope that it is in.
    nodes: list[tuple[ast.AST, Scope]] = field(default_factory=list)


class Scope(NamedTuple):
    """Where an expression stands."""

    file: SourceFile
    function: Function | None = None
    cls: ast.ClassDef | None = None

    def where(self, node: ast.AST) -> str:
        return f"{self.file.label}:{getattr(node, 'lineno', 1)}"


class Definition(NamedTuple):
    """A class or a function at the top level of a file."""

    file: SourceFile
    node: ast.ClassDef | Function


class CallSite(NamedTuple):
    """A call in the repo's source, with the scope in which its arguments are to be evaluated."""

    call: ast.Call
    scope: Scope


#: What a name refers to: something in the repo, the dotted name of something outside it, or nothing known.
Referent = Definition | SourceFile | str | None


class SourceTree:
    """The files under one folder. With no folder, it is empty."""

    def __init__(self, root: Path | None) -> None:
        #: As the user wrote it, for the paths in a command.
        self.root = root or Path()
        self._folder = self.root.resolve()
        self.paths = list(_files_under(self._folder)) if root else []
        self.files: dict[Path, SourceFile] = {}
        #: The Python files that could not be parsed, each with the reason.
        self.unreadable: dict[str, str] = {}
        self._calls: dict[str, list[CallSite]] = collections.defaultdict(list)
        #: The calls that look their callee up in a module, each with that module's name.
        self._lookups: list[tuple[ast.expr, CallSite]] = []
        python_paths = [path for path in self.paths if path.suffix == ".py"]
        for path in python_paths[:_MAX_PYTHON_FILES]:
            self._read(path)
        self.is_complete = len(python_paths) <= _MAX_PYTHON_FILES and len(self.paths) < _MAX_FILES
        self._find_module = functools.cache(self._search_for_module)
        self.calls_of = functools.cache(self._search_for_calls)

    def label(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()

    def as_typed(self, path: Path) -> str:
        """A file's path as the user would write it."""
        return str(self.root / self.label(path))

    def definitions(self) -> Iterator[Definition]:
        for file in self.files.values():
            for node in file.definitions.values():
                yield Definition(file, node)

    def resolve(self, node: ast.expr, file: SourceFile) -> Referent:
        """What a name or a dotted name in the file refers to."""
        if isinstance(node, ast.Name):
            return self._resolve_name(node.id, file, node.lineno, set())
        if not isinstance(node, ast.Attribute):
            return None
        owner = self.resolve(node.value, file)
        if isinstance(owner, str):
            return f"{owner}.{node.attr}"
        if isinstance(owner, SourceFile):
            return self._member(owner, node.attr, set())
        return None

    def exporters(self, name: str, file: SourceFile) -> Iterator[tuple[SourceFile, str]]:
        """The files of the repo from which this one may have imported a variable, each with its name there."""
        for statement in (*file.imports.get(name, []), *file.imports.get("*", [])):
            module = self._find_module(file.path.parent, statement.level, statement.module)
            if module is not None and statement.name is not None:
                yield module, name if statement.name == "*" else statement.name

    def _read(self, path: Path) -> None:
        try:
            if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
                return
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(path.read_bytes(), path.name)
        except (SyntaxError, ValueError, OSError, RecursionError) as error:  # it could not be imported either
            self.unreadable[self.as_typed(path)] = describe_exception(error)
            return
        file = self.files[path] = SourceFile(path, self.label(path), tree)
        file.nodes = list(_walk(tree, Scope(file)))
        for node, scope in file.nodes:
            if isinstance(node, ast.ClassDef | Function) and scope == Scope(file):
                file.definitions[node.name] = node
            elif isinstance(node, ast.Import | ast.ImportFrom):
                _add_imports(file, node)
        assigned = collections.defaultdict(list)
        for node, _ in file.nodes:
            for target, value in assignments(node):
                if isinstance(target, ast.Name):
                    assigned[target.id].append(value)
        for node, scope in file.nodes:
            if isinstance(node, ast.Call):
                self._add_call(node, scope, assigned)

    def _add_call(self, call: ast.Call, scope: Scope, assigned: Mapping[str, list[ast.expr]]) -> None:
        """Files a call under each name that its callee may have."""
        if last_name(call.func) == "partial" and call.args:
            rest = ast.keyword(None, call.func)  # the other arguments come later, and are unknown
            call = ast.copy_location(ast.Call(call.args[0], call.args[1:], [*call.keywords, rest]), call)
        for callee in _callees(call.func, assigned):
            site = CallSite(call, scope)
            if callee is not call.func:
                site = CallSite(ast.copy_location(ast.Call(callee, call.args, call.keywords), call), scope)
            name = last_name(callee)
            if name == "__dict__" and isinstance(callee, ast.Attribute):
                self._lookups.append((callee.value, site))
            elif isinstance(callee, ast.Call) and last_name(callee.func) == "getattr" and callee.args:
                self._lookups.append((callee.args[0], site))
            for original in {name, *(statement.name for statement in scope.file.imports.get(name, []))}:
                self._calls[original or name].append(site)

    def _search_for_calls(self, definition: Definition) -> list[CallSite]:
        """A call whose target cannot be resolved counts if the name is right, as in `module.Net(...)`."""
        sites = []
        for site in self._calls.get(definition.node.name, []):
            target = self.resolve(site.call.func, site.scope.file)
            if target == definition or (target is None and last_name(site.call.func) == definition.node.name):
                sites.append(site)
        if sites and isinstance(definition.node, ast.ClassDef):  # a lookup then means the functions that call it
            return sites
        for name, site in self._lookups:
            module = self.resolve(name, site.scope.file)
            if isinstance(module, SourceFile) and self._member(module, definition.node.name, set()) == definition:
                sites.append(site)
        return sites

    def _resolve_name(self, name: str, file: SourceFile, line: int, seen: set[tuple[SourceFile, str]]) -> Referent:
        if (file, name) in seen:
            return None
        seen.add((file, name))
        if name in file.definitions:
            return Definition(file, file.definitions[name])
        if name in file.imports:
            # Each branch of an `if` may import another class under the same name.
            earlier = [statement for statement in file.imports[name] if statement.line <= line]
            return self._imported((earlier or file.imports[name])[-1], file, seen)
        for statement in file.imports.get("*", []):
            module = self._find_module(file.path.parent, statement.level, statement.module)
            found = module and self._resolve_name(name, module, 0, seen)
            if found:
                return found
        return None

    def _imported(self, statement: _Import, file: SourceFile, seen: set[tuple[SourceFile, str]]) -> Referent:
        module = self._find_module(file.path.parent, statement.level, statement.module)
        if statement.name is None:
            return module or statement.module
        if module is not None:
            return self._member(module, statement.name, seen)
        return None if statement.level else f"{statement.module}.{statement.name}"

    def _member(self, module: SourceFile, name: str, seen: set[tuple[SourceFile, str]]) -> Referent:
        found = self._resolve_name(name, module, 0, seen)
        if found is None and module.path.name == "__init__.py":
            return self._module_at(module.path.parent / name)
        return found

    def _search_for_module(self, folder: Path, level: int, module: str) -> SourceFile | None:
        parts = [part for part in module.split(".") if part]
        if level:
            return self._module_at(Path(os.path.normpath(folder.joinpath(*[".."] * (level - 1), *parts))))
        if parts[0] in _FRAMEWORKS:
            return None
        # A script may put any folder on the path, so after the ancestors come all others.
        ancestors = [each for each in (folder, *folder.parents) if each.is_relative_to(self._folder.parent)]
        for root in (*ancestors, *self._packages):
            found = self._module_at(root.joinpath(*parts))
            if found is not None:
                return found
        return None

    @functools.cached_property
    def _packages(self) -> dict[Path, SourceFile]:
        """Each folder with Python in it. One without an `__init__.py` gets an empty one."""
        packages = {}
        for folder in sorted({folder for path in self.files for folder in path.parents}):
            if folder.is_relative_to(self._folder):
                path = folder / "__init__.py"
                packages[folder] = self.files.get(path) or SourceFile(path, self.label(path), ast.Module([], []))
        return packages

    def _module_at(self, stem: Path) -> SourceFile | None:
        return self.files.get(Path(f"{stem}.py")) or self._packages.get(stem)


def last_name(node: ast.AST) -> str:
    """`c` for `c`, `a.b.c` or `a["c"]`, and empty for anything else."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return node.attr
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str):
        return node.slice.value
    return ""


def assignments(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """The targets of a statement, each with its value. `a, b = 1, 2` has two."""
    if isinstance(node, ast.AnnAssign) and node.value is not None:
        yield node.target, node.value
    if not isinstance(node, ast.Assign):
        return
    for target in node.targets:
        if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
            yield from zip(target.elts, node.value.elts)
        else:
            yield target, node.value


def _callees(callee: ast.expr, assigned: Mapping[str, list[ast.expr]]) -> list[ast.expr]:
    """The callee, and what it may stand for: `Net` for `cls` after `cls = Net`, or for `{"a": Net}[name]`."""
    found = [callee]
    for node in found:
        meanings: list[ast.expr] = []
        if isinstance(node, ast.Name):
            meanings = assigned.get(node.id, [])
        elif isinstance(node, ast.Subscript):
            meanings = [node.value]
        elif isinstance(node, ast.Dict):
            meanings = node.values
        elif isinstance(node, ast.IfExp):
            meanings = [node.body, node.orelse]
        found += [meaning for meaning in meanings if meaning not in found]
    return found


def _files_under(folder: Path) -> Iterator[Path]:
    count = 0
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in _SKIPPED_FOLDERS)
        for name in sorted(names):
            yield Path(parent, name)
            count += 1
            if count == _MAX_FILES:
                return


def _walk(tree: ast.AST, scope: Scope) -> Iterator[tuple[ast.AST, Scope]]:
    """In the order of the source. Constants and bare names are left out, as they are most of the nodes."""
    pending = [(tree, scope)]
    while pending:
        node, scope = pending.pop()
        if isinstance(node, ast.Constant | ast.Name | ast.expr_context):
            continue
        yield node, scope
        if isinstance(node, Function):
            scope = scope._replace(function=node)
        elif isinstance(node, ast.ClassDef):
            scope = Scope(scope.file, None, node)
        pending += [(child, scope) for child in ast.iter_child_nodes(node)][::-1]


def _add_imports(file: SourceFile, node: ast.Import | ast.ImportFrom) -> None:
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            statement = _Import(node.level, node.module or "", alias.name, node.lineno)
        else:
            statement = _Import(0, alias.name if alias.asname else alias.name.partition(".")[0], None, node.lineno)
        file.imports.setdefault(alias.asname or statement.name or statement.module, []).append(statement)
