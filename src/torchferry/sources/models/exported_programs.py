"""Reads a `.pt2` file, and runs none of its code unless it is trusted.

`torch.export.load` trusts a file in several ways. It unpickles the example and some weights, loads compiled libraries,
imports the modules that a pytree names, and evaluates the text of sizes and guards as Python. It also pastes names
into generated code. An ordinary program needs none of that power. So its pickles may hold only tensors and plain
containers, its expressions only arithmetic on sizes, and its graph only operators.
"""

from __future__ import annotations

import ast
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from torchferry.core.errors import UsageError
from torchferry.core.patching import patched

#: The folder of compiled libraries, and the constants that are pickled objects, which `torch.load` does not read.
_MEMBERS_WITH_CODE = re.compile(r"(^|/)(aotinductor/|custom_obj_|opaque_obj_)", re.IGNORECASE)
#: The programs, in the present layout and in that of torch 2.7, and the lists of weights and constants.
_JSON_MEMBERS = re.compile(r"^[^/]*/models/|(serialized_exported_program|_config)\.json$", re.IGNORECASE)
_OPERATOR = re.compile(r"torch\.ops\.[^\W_]\w*\.\w+(\.\w+)?|torch\._?sym_\w+|(_operator|math)\.[^\W_]\w*")
#: Text that cannot end a string or call a function, if it is pasted into code.
_PLAIN_TEXT = re.compile(r"""[^'"\\()\[\]=;\r\n]*""")
#: The fields that torch only stores, or quotes properly: stack traces and the like.
_INERT_FIELDS = ("metadata", "torch_version")
#: The keys with which a pytree has a module imported.
_IMPORTING_FIELDS = ("__enum__", "default_factory_module")
#: The functions in sizes and guards, beside the classes of sympy, whose names are capitalized.
_SIZE_FUNCTIONS = {"abs", "ceiling", "floor", "float", "int", "max", "min", "round"}
_SIZE_ATTRIBUTES = {"size", "stride", "storage_offset", "ceil", "floor", "trunc", "isnan", "inf", "sqrt"}
#: The classes of sympy that take text as a name or as digits. Any other would evaluate it.
_TAKING_TEXT = ("Symbol", "Float")
_ARITHMETIC = (
    ast.Expression, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Tuple, ast.Subscript, ast.keyword,
    ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.Load,
)  # fmt: skip


def load(path: Path, trust: bool) -> torch.export.ExportedProgram:
    if trust:
        return torch.export.load(path)
    for code in _code_in_archive(path):
        raise _needs_trust(path, code)
    original_load = torch.load

    def load_tensors_only(*args: Any, **kwargs: Any) -> Any:
        try:
            return original_load(*args, **(kwargs | {"weights_only": True}))
        except Exception as error:  # torch would try again with no restriction
            named = re.search(r"GLOBAL (\S+)", str(error))
            raise _needs_trust(path, named[1] if named else "a pickled object") from error

    with patched(torch, "load", load_tensors_only):
        return torch.export.load(path)


def _needs_trust(path: Path, code: str) -> UsageError:
    message = f"{path} holds more than a graph and its tensors, and loading it may run code: {code[:100]}."
    return UsageError(message, hint="If you trust the file, add --trust-pickle.")


def _code_in_archive(path: Path) -> Iterator[str]:
    """Yields each part of the file, outside its pickled tensors, that could run code."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if _MEMBERS_WITH_CODE.search(member.filename):
                yield member.filename
            elif _JSON_MEMBERS.search(member.filename) and not member.is_dir():
                yield from _code_in(json.loads(archive.read(member)))


def _code_in(value: Any, field: str = "", is_node_argument: bool = False) -> Iterator[str]:
    """Searches the JSON of a program. `field` is the key that the value is under."""
    if field in _INERT_FIELDS:
        return
    if isinstance(value, dict):
        for key, child in value.items():
            if key in _IMPORTING_FIELDS:
                yield "a pytree that imports a module"
            if not _PLAIN_TEXT.fullmatch(key):
                yield key
            is_inside_node = key == "nodes" or (is_node_argument and key != "graph")
            yield from _code_in(child, key, is_inside_node)
    elif isinstance(value, list):
        for child in value:
            yield from _code_in(child, field, is_node_argument)
    elif isinstance(value, str):
        yield from _code_in_text(value, field, is_node_argument)


def _code_in_text(text: str, field: str, is_node_argument: bool) -> Iterator[str]:
    if field in ("in_spec", "out_spec", "context") and text.startswith(("[", "{")):  # a pytree is JSON within JSON
        yield from _code_in(json.loads(text))
        return
    if field in ("expr_str", "guards_code"):
        is_harmless = _is_arithmetic(text, is_guard=field == "guards_code")
    elif field in ("target", "as_operator"):
        is_harmless = bool(_OPERATOR.fullmatch(text))
    elif field in ("as_string", "as_strings") and is_node_argument:  # fx quotes these
        is_harmless = True
    else:
        is_harmless = bool(_PLAIN_TEXT.fullmatch(text))
    if not is_harmless:
        yield text


def _is_arithmetic(text: str, is_guard: bool) -> bool:
    """Whether it is like `Mul(Integer(2), Symbol('s0'))`, or for a guard like `L['x'].size()[0] % 2 == 0`."""
    try:
        nodes = list(ast.walk(ast.parse(text, mode="eval")))
    except SyntaxError:
        return False
    allowed_texts = []
    for node in nodes:
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in _TAKING_TEXT:
            allowed_texts += node.args[:1]
    for node in nodes:
        if isinstance(node, ast.Constant):
            if isinstance(node.value, str | bytes):
                is_in_place = is_guard or node in allowed_texts
                if not is_in_place or not re.fullmatch(r"[\w .:/+-]*", str(node.value)):
                    return False
        elif isinstance(node, ast.Call):
            if not _is_size_function(node.func):
                return False
        elif isinstance(node, ast.Attribute):
            if node.attr.startswith("_") and not node.attr.startswith("_sym_"):
                return False
        elif not isinstance(node, (ast.Name, *_ARITHMETIC)):
            return False
    return True


def _is_size_function(function: ast.expr) -> bool:
    if isinstance(function, ast.Attribute):
        return function.attr in _SIZE_ATTRIBUTES or function.attr.startswith(("sym_", "_sym_"))
    return isinstance(function, ast.Name) and (function.id[0].isupper() or function.id in _SIZE_FUNCTIONS)
