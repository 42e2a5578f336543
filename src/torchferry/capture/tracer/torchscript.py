"""Runs TorchScript's graphs in Python. Its own interpreter reads sizes in C++, where no guard would see them."""

from __future__ import annotations

import contextlib
import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torchferry.capture.symbolic import python_builtins
from torchferry.capture.symbolic.sym_node import compute
from torchferry.capture.tracer import subscripts
from torchferry.compat import torch_private
from torchferry.core.patching import patched

_DTYPES = [
    torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64,
    torch.complex32, torch.complex64, torch.complex128, torch.bool, None, None, None, torch.bfloat16,
]  # fmt: skip
_SUBSTITUTE = python_builtins.SUBSTITUTES


def _fail(message: str, *_: Any) -> None:
    raise RuntimeError(message)


def _append(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


#: By name, whatever the arguments.
_ALWAYS: dict[str, Callable[..., Any]] = {
    "size": lambda x, dim=None: list(x.shape) if dim is None else x.shape[dim],
    "numel": lambda x: x.numel(),
    "len": _SUBSTITUTE[len],
    "Int": _SUBSTITUTE[int],
    "Float": _SUBSTITUTE[float],
    "Bool": bool,
    "ScalarImplicit": python_builtins.number,
    "IntImplicit": python_builtins.number,
    "FloatImplicit": python_builtins.number,
    "NumToTensor": lambda number: python_builtins.tensor(
        number, torch.float64 if isinstance(number, float) else torch.int64
    ),
    "tensor": lambda data, dtype, *_: python_builtins.tensor(data, None if dtype is None else _DTYPES[dtype]),
    "ListConstruct": lambda *items: list(items),
    "TupleConstruct": lambda *items: items,
    "DictConstruct": lambda *items: dict(zip(items[::2], items[1::2])),
    "TupleIndex": operator.getitem,
    "__getitem__": operator.getitem,
    "__contains__": operator.contains,
    "_set_item": operator.setitem,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__not__": operator.not_,
    "__derive_index": lambda index, start, step: start + index * step,
    "__range_length": lambda *bounds: python_builtins.LazyRange(*bounds).length(),
    "append": _append,
    "list": list,
    "unchecked_cast": lambda value: value,
    "Uninitialized": lambda: None,
    "RaiseException": _fail,
    "format": lambda template, *_: template,
    "warn": lambda *_: None,
    "Print": lambda *_: None,
    "dtype": lambda x: _DTYPES.index(x.dtype),
    "device": lambda x: x.device if torch.is_tensor(x) else torch.device(x),
    "data": lambda x: x.detach(),
}
#: By name, where no argument is a tensor.
_ON_PLAIN_VALUES: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "floordiv", "neg", "pow", "eq", "ne", "lt", "le", "gt", "ge")
    },
    **{name: _SUBSTITUTE[getattr(math, name)] for name in ("sqrt", "log", "floor", "ceil")},
    "div": operator.truediv,
    "remainder": operator.mod,
    "min": _SUBSTITUTE[min],
    "max": _SUBSTITUTE[max],
    "round": lambda x: compute("sym_float", round(x)),
    "slice": lambda items, *bounds: items[slice(*bounds)],
}


def _block(block: Any, inputs: Sequence[Any], values: dict[int, Any]) -> list[Any]:
    values.update(zip((value.unique() for value in block.inputs()), inputs))
    for node in block.nodes():
        results = _node(node, [values[value.unique()] for value in node.inputs()], values)
        values.update(zip((value.unique() for value in node.outputs()), results))
    return [values[value.unique()] for value in block.outputs()]


def _node(node: Any, inputs: list[Any], values: dict[int, Any]) -> Sequence[Any]:
    library, _, name = node.kind().partition("::")
    match name:
        case "Constant":
            return [node.output().toIValue()]
        case "GetAttr":
            return [getattr(inputs[0], node.s("name"))]
        case "SetAttr":
            setattr(inputs[0], node.s("name"), inputs[1])
            return []
        case "ListUnpack" | "TupleUnpack":
            if len(inputs[0]) != node.outputsSize():
                raise ValueError(f"Expected {node.outputsSize()} values to unpack, and got {len(inputs[0])}.")
            return list(inputs[0])
        case "If":
            return _block(list(node.blocks())[0 if inputs[0] else 1], [], values)
        case "Loop":
            (most, going, *carried), turn = inputs, 0
            while going and turn < int(most):
                (going, *carried), turn = _block(next(node.blocks()), [turn, *carried], values), turn + 1
            return carried
    if name in _ALWAYS:
        return [_ALWAYS[name](*inputs)]
    if name in _ON_PLAIN_VALUES and not any(map(torch.is_tensor, inputs)):
        return [_ON_PLAIN_VALUES[name](*inputs)]
    if name in ("index_put_", "index") and isinstance(inputs[1], list):
        return [_indexed(name, *inputs)]
    schema = torch_private.parse_schema(node.schema())
    function = getattr(getattr(getattr(torch.ops, library), name), schema.overload_name or "default")
    keywords = {arg.name: value for arg, value in zip(schema.arguments, inputs) if arg.kwarg_only}
    result = function(*inputs[: len(inputs) - len(keywords)], **keywords)
    return [result] if node.outputsSize() == 1 else result or []


def _indexed(name: str, x: torch.Tensor, indices: list[Any], *rest: Any) -> Any:
    if name == "index":
        return subscripts.read(x, tuple(slice(None) if index is None else index for index in indices))
    return torch.ops.aten.index_put_(x, indices, *rest)


def _interpret(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    owner = [function.owner] if hasattr(function, "owner") else []
    rest = function.schema.arguments[len(owner) + len(args) :]
    inputs = [*owner, *args, *(kwargs.get(arg.name, arg.default_value) for arg in rest)]
    [result] = _block(function.inlined_graph, inputs, {})
    return result


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    thread = threading.get_ident()

    def replacement(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(function: Any, *args: Any, **kwargs: Any) -> Any:
            return (
                _interpret(function, args, kwargs)
                if threading.get_ident() == thread
                else original(function, *args, **kwargs)
            )

        return call

    with contextlib.ExitStack() as stack:
        for kind in torch_private.SCRIPT_CALLABLES:
            stack.enter_context(patched(kind, "__call__", replacement(kind.__call__)))
        yield
