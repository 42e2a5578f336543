"""Finds the names that a function uses, from its bytecode, so that no source file is needed."""

from __future__ import annotations

import dis
import itertools
import types
import weakref
from dataclasses import dataclass, field

_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF")
#: The methods of a list, deque or set that tell their caller nothing of what it holds.
_BLIND_METHODS = ("append", "appendleft", "extend", "add", "clear")


@dataclass
class CodeNames:
    """The names in one code object, and in those nested in it."""

    #: The globals that it reads, assigns or deletes, in order.
    globals: dict[str, None] = field(default_factory=dict)
    #: The modules that it imports.
    imports: dict[str, None] = field(default_factory=dict)
    #: Every attribute and global, and every string that could be given to `getattr`.
    mentioned: set[str] = field(default_factory=set)
    #: The attributes, variables and strings that it loads, other than just to append to them.
    read: set[str] = field(default_factory=set)
    #: Those of them that it loads other than to update them in place, as `self.calls += 1` does.
    used: set[str] = field(default_factory=set)


_known: weakref.WeakKeyDictionary[types.CodeType, CodeNames] = weakref.WeakKeyDictionary()


def names_in(code: types.CodeType) -> CodeNames:
    if code not in _known:
        names = CodeNames()
        _collect(code, names)
        _known[code] = names
    return _known[code]


def _collect(code: types.CodeType, names: CodeNames) -> None:
    names.mentioned.update(code.co_names)
    previous = ""
    for instruction, following in itertools.pairwise(dis.get_instructions(code)):
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"):
            names.globals[instruction.argval] = None
        elif instruction.opname == "IMPORT_NAME":
            names.imports[instruction.argval] = None
        is_blind = following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval in _BLIND_METHODS
        if instruction.opname in _LOADS and not is_blind:
            names.read.add(instruction.argval)
            if previous != "COPY":  # An augmented assignment copies the object, to store into it afterwards.
                names.used.add(instruction.argval)
        previous = instruction.opname
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            _collect(constant, names)
        elif isinstance(constant, str) and constant.isidentifier():
            names.mentioned.add(constant)
            names.read.add(constant)
            names.used.add(constant)
