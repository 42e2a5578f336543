"""Follows a value that Python made of a size through the model's source, to tell whether it needs a guard.

Python insists on a real `str` from `f"{h}"`, and nothing sees where that goes once it is made. So its way is worked
out beforehand, from the expression that is running, through variables, into the functions that it is passed to, and
out to the callers that it is returned to:

    message = f"height {h}"         # Only a message. It cannot change what the model computes, and needs no guard.
    logger.info(message)

    key = f"{h}x{w}"                # Only looked up or compared. The interceptors can do that on the sizes
    table = self.tables[key]        # themselves, so the text gets a mark in place of each. See `dict_keys`.

    digits = len(str(h))            # Anything else. The size is specialized.

This module keeps this true: a value counts as harmless only if every way that it can take is known. Whatever is not
listed here, such as a store to an attribute or a function without source, lets it escape.
"""

from __future__ import annotations

import ast
import dis
import types
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from torchferry.capture.symbolic import known_functions, source_analysis
from torchferry.capture.symbolic.source_analysis import UNKNOWN, Function, Scope
from torchferry.compat import torch_private
from torchferry.core import origin

#: The methods whose first argument the interceptors treat as a key.
LOOKUP_METHODS = ("get", "setdefault", "pop")

#: How many calls deep an argument is followed.
_MAX_CALL_DEPTH = 4
_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow)
_FORMAT_INSTRUCTIONS = ("FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE")
#: These read variables without naming them.
_REFLECTION = frozenset({"locals", "vars", "eval", "exec"})


class RewriteMarker:
    """The base class of the interceptors. A function has been rewritten if one of these is among its constants."""


@dataclass
class Flow:
    """Where a value goes, besides into messages."""

    #: Whether it may go somewhere that is neither a message nor a lookup.
    escapes: bool = False
    #: Whether anything is done to it on the way but to copy it into longer text or into a tuple.
    is_altered: bool = False
    #: The functions that look it up or compare it.
    lookups: set[CodeType] = field(default_factory=set)

    @property
    def is_message(self) -> bool:
        return not self.escapes and not self.lookups

    @property
    def is_intercepted_key(self) -> bool:
        """Whether it reaches its lookups as it was made, and all of those go through the interceptors."""
        return not self.escapes and not self.is_altered and all(map(_is_rewritten, self.lookups))


def _is_rewritten(code: CodeType) -> bool:
    return any(
        isinstance(constant, RewriteMarker) or (isinstance(constant, CodeType) and _is_rewritten(constant))
        for constant in code.co_consts
    )


def follow(frame: FrameType, as_text: bool) -> Flow:
    """Follows the plain value that the frame is taking from a symbolic number. `as_text` says that it formats it."""
    if known_functions.is_writing_a_message(frame):
        return Flow()
    if as_text and _is_message_of_a_library(frame):
        return Flow()
    return _Follower().start_in_model(frame)


def _is_message_of_a_library(frame: FrameType | None) -> bool:
    """Whether Python, torch or we are writing a message of our own. Otherwise the model's call of them decides.

    The text may be made some calls below the message, as by the `repr(self)` in a distribution's ValueError.
    """
    while frame is not None and not _is_model_frame(frame):
        if torch_private.is_choosing_overload(frame) or _Follower().start(frame).is_message:
            return True
        frame = frame.f_back
    return False


def _is_model_frame(frame: FrameType) -> bool:
    code = frame.f_code
    is_dataclass_repr = code.co_filename == "<string>" and code.co_name == "__repr__"
    return origin.is_user_code(code.co_filename) and not is_dataclass_repr


class _Follower:
    """Follows one value. Each method that takes a node says that this node's value is made of the size."""

    def __init__(self) -> None:
        self._flow = Flow()
        self._seen: set[tuple[ast.AST, int]] = set()
        #: For each scope that has no frame yet, the call that will make it, and that call's scope.
        self._call_sites: dict[int, tuple[Scope, ast.Call]] = {}
        #: Keeps the scopes alive, so that no `id` is used twice.
        self._scopes: list[Scope] = []

    def start_in_model(self, frame: FrameType | None, returning: CodeType | None = None) -> Flow:
        """As `start`, for the innermost frame of the model's code from this one outwards."""
        while frame is not None and not _is_model_frame(frame):
            if returning is not None and known_functions.is_writing_a_message(frame):
                return self._flow
            frame = frame.f_back
        if frame is None:
            self._flow.escapes = True
            return self._flow
        return self.start(frame, returning)

    def start(self, frame: FrameType, returning: CodeType | None = None) -> Flow:
        """Follows the expression that the frame is running. `returning` is the function that gives it the value."""
        nodes = source_analysis.source_of(frame.f_code).running_expressions(frame)
        scope = Scope.of_frame(frame, nodes[0]) if nodes else None
        if scope is None:
            self._flow.escapes = True
            return self._flow
        self._scopes.append(scope)
        is_formatting = dis.opname[frame.f_code.co_code[frame.f_lasti]] in _FORMAT_INSTRUCTIONS
        fields = [node for node in nodes if isinstance(node, ast.FormattedValue)]
        for node in fields or nodes:
            if isinstance(node, ast.FormattedValue):
                self._flow.is_altered |= node.conversion != -1 and node.format_spec is not None
            if is_formatting:
                self._value(scope, node)
            elif isinstance(node, ast.BinOp):
                self._operand(scope, node, node.right)
            elif isinstance(node, ast.Call):
                self._running_call(scope, node, returning)
            else:
                self._flow.escapes = True
        return self._flow

    def _running_call(self, scope: Scope, call: ast.Call, returning: CodeType | None) -> None:
        function = scope.value_of(call.func)
        if returning is not None and getattr(function, "__code__", None) is returning:
            self._value(scope, call)
        elif returning is None and isinstance(call.func, ast.Attribute) and call.func.attr == "tolist":
            self._altered(scope, call)  # None of the model's code is running, so this is torch's or NumPy's method.
        elif not self._known_call(scope, call, function):
            self._flow.escapes = True

    def _altered(self, scope: Scope, node: ast.AST) -> None:
        self._flow.is_altered = True
        self._value(scope, node)

    def _value(self, scope: Scope, node: ast.AST) -> None:
        """Follows the value into the node around it."""
        if self._flow.escapes or (node, id(scope)) in self._seen:
            return
        self._seen.add((node, id(scope)))
        parent = scope.source.parents[node]
        match parent:
            case ast.Expr() | ast.Raise():
                pass
            case ast.Assert() if node is parent.msg:
                pass
            case ast.JoinedStr() | ast.Tuple():
                self._value(scope, parent)
            case ast.FormattedValue():
                self._flow.is_altered |= parent.format_spec is not None
                self._value(scope, parent)
            case ast.IfExp() if node is not parent.test:
                self._value(scope, parent)
            case ast.List() | ast.ListComp() | ast.GeneratorExp():
                self._flow.is_altered |= not _is_joined(scope, parent)
                self._value(scope, parent)
            case ast.Lambda() if parent is scope.function:
                self._returned(scope)
            case ast.Dict() | ast.Starred() | ast.Lambda():
                self._altered(scope, parent)
            case ast.comprehension() if node is parent.iter and _calls_only_pure(scope, parent):
                self._altered(scope, scope.source.parents[parent])
            case ast.BinOp():
                self._operand(scope, parent, node)
            case ast.Compare(ops=[ast.Eq() | ast.NotEq()]):
                self._lookup(scope, parent)
            case ast.Compare(ops=[ast.In() | ast.NotIn()]) if node is parent.left:
                self._lookup(scope, parent)
            case ast.Subscript() if node is parent.slice:
                self._lookup(scope, parent)
            case ast.Subscript(ctx=ast.Load()):
                self._altered(scope, parent)
            case ast.Attribute() if hasattr(str, parent.attr) and _is_called(scope, parent):
                self._altered(scope, scope.source.parents[parent])
            case ast.Call() if node is not parent.func:
                self._argument(scope, parent, node)
            case ast.keyword() if isinstance(scope.source.parents[parent], ast.Call):
                self._argument(scope, scope.source.parents[parent], parent)  # type: ignore[arg-type]
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                self._variable(scope, name, scope.source.function_around(parent))
            case ast.AugAssign(target=ast.Name(id=name), op=ast.Add()) if _holds_text(scope, name):
                self._variable(scope, name, scope.source.function_around(parent))
            case ast.Return():
                self._return_statement(scope, parent)
            case _:
                self._flow.escapes = True

    def _operand(self, scope: Scope, operation: ast.BinOp, operand: ast.AST) -> None:
        if not isinstance(operation.op, _ARITHMETIC):
            self._flow.escapes = True
            return
        fills_template = isinstance(operation.op, ast.Mod) and operand is operation.right
        is_copied = fills_template and known_functions.is_plain_percent_template(scope.value_of(operation.left))
        self._flow.is_altered |= not is_copied and not isinstance(operation.op, ast.Add)
        self._value(scope, operation)

    def _lookup(self, scope: Scope, node: ast.AST) -> None:
        # A nested function may run after the trace, when a mark would mean nothing.
        self._flow.is_altered |= scope.source.function_around(node) is not scope.function
        self._flow.lookups.add(scope.code)

    def _variable(self, scope: Scope, name: str, function: Function | None) -> None:
        """Follows every read of a variable, wherever in its function that is."""
        if function is None or not _REFLECTION.isdisjoint(scope.code.co_names):
            self._flow.escapes = True
            return
        for node in ast.walk(function):
            if isinstance(node, ast.Global | ast.Nonlocal) and name in node.names:
                self._flow.escapes = True
            elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name) and node.target.id == name:
                self._flow.is_altered |= not isinstance(node.op, ast.Add)
            elif isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load):
                self._value(scope, node)

    def _return_statement(self, scope: Scope, statement: ast.Return) -> None:
        function = scope.source.function_around(statement)
        if function is scope.function:
            self._returned(scope)
        elif isinstance(function, ast.FunctionDef) and not function.decorator_list:
            # A nested function that gives the value is followed as if it were the value.
            self._flow.is_altered = True
            self._variable(scope, function.name, scope.source.function_around(function))
        else:
            self._flow.escapes = True

    def _returned(self, scope: Scope) -> None:
        if any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(scope.function)):
            self._flow.escapes = True
        elif scope.frame is None:
            self._value(*self._call_sites[id(scope)])
        elif not _is_model_frame(scope.frame):
            self._flow.escapes = True
        else:
            self.start_in_model(scope.frame.f_back, scope.code)

    def _argument(self, scope: Scope, call: ast.Call, argument: ast.AST) -> None:
        """Follows an argument, which is one of the call's `args` or `keywords`."""
        function = scope.value_of(call.func)
        position = call.args.index(argument) if argument in call.args else None
        keyword = getattr(argument, "arg", None)
        message_position = known_functions.message_position(function)
        if message_position is not None:
            self._flow.escapes |= position != message_position and keyword != "message"
        elif function is callable or function is isinstance:
            pass  # The answer is the same at every size.
        elif position == 0 and isinstance(call.func, ast.Attribute) and call.func.attr in LOOKUP_METHODS:
            self._lookup(scope, call)
        elif not self._known_call(scope, call, function):
            self._parameter(scope, call, function, position, keyword)

    def _known_call(self, scope: Scope, call: ast.Call, function: Any) -> bool:
        """Follows a value that goes into the call, if its function is one of `known_functions`."""
        if known_functions.is_message_sink(function) or isinstance(scope.source.parents[call], ast.Raise):
            return True
        if known_functions.is_printer(function):
            streams = [keyword.value for keyword in call.keywords if keyword.arg in ("file", "stream")]
            return all(known_functions.is_output_stream(scope.value_of(stream)) for stream in streams)
        if not known_functions.is_pure(function):
            return False
        self._flow.is_altered |= not known_functions.copies_text(function)
        self._value(scope, call)
        return True

    def _parameter(
        self, scope: Scope, call: ast.Call, function: Any, position: int | None, keyword: str | None
    ) -> None:
        """Follows an argument into a function that is written in Python."""
        callee = _scope_of_call(function)
        if callee is None or self._call_depth(scope) == _MAX_CALL_DEPTH:
            self._flow.escapes = True
            return
        self._scopes.append(callee)
        self._call_sites[id(callee)] = (scope, call)
        parameters = callee.function.args
        positional = [parameter.arg for parameter in [*parameters.posonlyargs, *parameters.args]]
        if isinstance(function, types.MethodType):
            positional = positional[1:]
        named = [*positional, *(parameter.arg for parameter in parameters.kwonlyargs)]
        is_unpacked = any(isinstance(argument, ast.Starred) for argument in call.args)

        if keyword in named:
            receivers = [keyword]
        elif position is not None and position < len(positional) and not is_unpacked:
            receivers = [positional[position]]
        else:
            self._flow.is_altered = True
            receivers = [parameter.arg for parameter in (parameters.vararg, parameters.kwarg) if parameter]
            if is_unpacked or (position is None and keyword is None):
                receivers += named
        for name in receivers:
            self._variable(callee, name, callee.function)

    def _call_depth(self, scope: Scope) -> int:
        if id(scope) not in self._call_sites:
            return 0
        return 1 + self._call_depth(self._call_sites[id(scope)][0])


def _scope_of_call(function: Any) -> Scope | None:
    """The scope that a call of a Python function or method will have. None if there is no source to follow."""
    plain = function.__func__ if isinstance(function, types.MethodType) else function
    if not isinstance(plain, types.FunctionType):
        return None
    code = plain.__code__
    source = source_analysis.source_of(code)
    definition = source.definition_of(code)
    if definition is None:
        return None
    variables = dict(zip(code.co_freevars, map(_cell_contents, plain.__closure__ or ())))
    if plain is not function and code.co_argcount:
        variables[code.co_varnames[0]] = function.__self__
    return Scope(code, source, definition, variables, plain.__globals__)


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNKNOWN


def _is_called(scope: Scope, node: ast.AST) -> bool:
    parent = scope.source.parents[node]
    return isinstance(parent, ast.Call) and parent.func is node


def _is_joined(scope: Scope, node: ast.AST) -> bool:
    """Whether the node is the argument of a function such as a string's `join`."""
    parent = scope.source.parents[node]
    return isinstance(parent, ast.Call) and known_functions.copies_text(scope.value_of(parent.func))


def _calls_only_pure(scope: Scope, clause: ast.comprehension) -> bool:
    """Whether the comprehension does nothing with the items of this clause but to compute its result from them."""
    parts = set(ast.walk(scope.source.parents[clause])) - set(ast.walk(clause.iter))
    calls = [part for part in parts if isinstance(part, ast.Call)]
    if any(isinstance(part, ast.NamedExpr) for part in parts):
        return False
    return all(known_functions.is_pure(scope.value_of(call.func)) for call in calls)


def _holds_text(scope: Scope, name: str) -> bool:
    """Whether `name += ...` makes a new string, and does not extend a list that others may see."""
    return isinstance(scope.variables.get(name), str)
