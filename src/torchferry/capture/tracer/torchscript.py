"""Interprets TorchScript graphs in Python, so that scripted functions and modules are traced like any other code.

TorchScript's own interpreter reads sizes and takes branches in C++, where no guard would see them. This one walks the
function's inlined graph. It does a node on plain values, such as `aten::size` or `aten::add` of two ints, in Python,
where the numbers stay symbolic. It calls any other node's operator through `torch.ops`, where the tracer sees it.
"""

from __future__ import annotations

import contextlib
import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torchferry.capture.ir.builder import Untranslatable
from torchferry.capture.symbolic import python_data
from torchferry.capture.symbolic.lazy_lists import LazyRange
from torchferry.capture.symbolic.python_builtins import SUBSTITUTES
from torchferry.capture.symbolic.sym_node import compute, is_symbolic
from torchferry.capture.tracer import subscripts
from torchferry.compat import torch_private
from torchferry.core.patching import patched

#: The Python object that each value of a graph holds, by the value's unique number.
Environment = dict[int, Any]

#: TorchScript represents a dtype by its index in this list. The gaps are the quantized types.
_SCALAR_TYPES = [
    torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64,
    torch.complex32, torch.complex64, torch.complex128, torch.bool, None, None, None, torch.bfloat16,
]  # fmt: skip


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    """Inside the block, scripted functions and methods that this thread calls are run by this interpreter."""
    tracing_thread = threading.get_ident()

    def replacement_for(original_call: Callable[..., Any]) -> Callable[..., Any]:
        def call(function: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != tracing_thread:
                return original_call(function, *args, **kwargs)
            return _run_function(function, args, kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for script_class in torch_private.SCRIPT_CALLABLES:
            stack.enter_context(patched(script_class, "__call__", replacement_for(script_class.__call__)))
        yield


def _run_function(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    inputs = list(args)
    if hasattr(function, "owner"):  # A method's graph takes the module first.
        inputs.insert(0, function.owner)
    for parameter in function.schema.arguments[len(inputs) :]:
        inputs.append(kwargs.get(parameter.name, parameter.default_value))
    [result] = _run_block(function.inlined_graph, inputs, {})
    return result


def _run_block(block: Any, inputs: Sequence[Any], environment: Environment) -> list[Any]:
    """Runs a graph, or the block of an If or a Loop, and returns its outputs."""
    environment.update(zip((value.unique() for value in block.inputs()), inputs))
    for node in block.nodes():
        node_inputs = [environment[value.unique()] for value in node.inputs()]
        results = _run_node(node, node_inputs, environment)
        environment.update(zip((value.unique() for value in node.outputs()), results))
    return [environment[value.unique()] for value in block.outputs()]


def _run_node(node: Any, inputs: list[Any], environment: Environment) -> Sequence[Any]:
    """Runs one node, and returns one object for each of its outputs."""
    namespace, _, name = node.kind().partition("::")
    if namespace not in ("prim", "aten"):  # A custom operator may have the name of one of TorchScript's own.
        return _run_operator(node, namespace, name, inputs)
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
            then_block, else_block = node.blocks()
            return _run_block(then_block if inputs[0] else else_block, [], environment)
        case "Loop":
            return _run_loop(node, inputs, environment)
        case "format":
            return [_format(node, *inputs)]
        case "str":
            return [_format(node, "{}", *inputs)]

    if name in _IN_PYTHON:
        return [_IN_PYTHON[name](*inputs)]
    if name in _IN_PYTHON_WITHOUT_TENSORS and not any(map(torch.is_tensor, inputs)):
        return [_IN_PYTHON_WITHOUT_TENSORS[name](*inputs)]
    if name == "index" and isinstance(inputs[1], list):
        index = tuple(slice(None) if entry is None else entry for entry in inputs[1])
        return [subscripts.read(inputs[0], index)]
    if name == "index_put_" and isinstance(inputs[1], list):
        return [torch.ops.aten.index_put_(*inputs)]
    return _run_operator(node, namespace, name, inputs)


def _run_loop(node: Any, inputs: list[Any], environment: Environment) -> list[Any]:
    """Runs a `prim::Loop`, which unrolls it in the trace. A symbolic trip count is specialized."""
    max_trip_count, keep_going, *carried = inputs
    iteration = 0
    while keep_going and iteration < int(max_trip_count):
        keep_going, *carried = _run_block(next(node.blocks()), [iteration, *carried], environment)
        iteration += 1
    return carried


def _run_operator(node: Any, namespace: str, name: str, inputs: list[Any]) -> Sequence[Any]:
    """Calls the overload that the node names. A node lists keyword-only arguments by position, after the others."""
    schema = torch_private.parse_schema(node.schema())
    overloads = getattr(getattr(torch.ops, namespace), name)
    overload = getattr(overloads, schema.overload_name or "default")
    keywords = {parameter.name: value for parameter, value in zip(schema.arguments, inputs) if parameter.kwarg_only}
    positional = inputs[: len(inputs) - len(keywords)]
    result = overload(*positional, **keywords)
    if node.outputsSize() == 1:
        return [result]
    return result or []


def _format(node: Any, template: str, *values: Any) -> str:
    """Fills in a template, which specializes the sizes in it. A message is left as it is, since nothing reads it."""
    if _is_message(node.output()):
        return template
    pieces = template.split("{}")
    texts = [_as_text(value) for value in values]
    return pieces[0] + "".join(text + piece for text, piece in zip(texts, pieces[1:]))


def _is_message(value: Any) -> bool:
    """Whether a value of the graph goes only into errors, warnings and `print`, by itself or in longer text."""
    for use in value.uses():
        kind = use.user.kind()
        if kind in ("aten::format", "aten::add"):
            if not _is_message(use.user.output()):
                return False
        elif kind not in ("prim::RaiseException", "prim::Print", "aten::warn"):
            return False
    return True


def _as_text(value: Any) -> str:
    """The text that TorchScript gives a value, for the types where that is the same as Python's."""
    if isinstance(value, list) and all(isinstance(item, int) for item in value):
        return f"[{', '.join(map(_as_text, value))}]"
    if is_symbolic(value):
        value = value.node.guard()
    if not isinstance(value, int | str | None):
        raise Untranslatable(f"TorchScript's text for a {type(value).__name__}")
    return str(value)


def _size(x: torch.Tensor, dim: int | None = None) -> Any:
    return list(x.shape) if dim is None else x.shape[dim]


def _number_to_tensor(number: Any) -> torch.Tensor:
    dtype = torch.float64 if isinstance(number, float) else torch.int64
    return python_data.tensor(number, dtype)


def _tensor(data: Any, scalar_type: int | None, *_: Any) -> torch.Tensor:
    if scalar_type is None:
        return python_data.tensor(data)
    return python_data.tensor(data, _SCALAR_TYPES[scalar_type])


def _device(tensor_or_name: Any) -> torch.device:
    if torch.is_tensor(tensor_or_name):
        return tensor_or_name.device
    return torch.device(tensor_or_name)


def _raise(message: str, *_: Any) -> None:
    raise RuntimeError(message)


def _append(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


#: The nodes that are done in Python whatever their arguments, by their names in `prim` or `aten`.
_IN_PYTHON: dict[str, Callable[..., Any]] = {
    "size": _size,
    "numel": lambda x: x.numel(),
    "len": SUBSTITUTES[len],
    "Int": SUBSTITUTES[int],
    "Float": SUBSTITUTES[float],
    "Bool": bool,
    "ScalarImplicit": python_data.number,
    "IntImplicit": python_data.number,
    "FloatImplicit": python_data.number,
    "NumToTensor": _number_to_tensor,
    "tensor": _tensor,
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
    "__range_length": lambda *bounds: LazyRange(*bounds).length(),
    "append": _append,
    "list": list,
    "unchecked_cast": lambda value: value,
    "Uninitialized": lambda: None,
    "RaiseException": _raise,
    "warn": lambda *_: None,
    "Print": lambda *_: None,
    "dtype": lambda x: _SCALAR_TYPES.index(x.dtype),
    "device": _device,
    "data": lambda x: x.detach(),
}

#: The nodes that are done in Python if no argument is a tensor. Otherwise they are ordinary operators.
_IN_PYTHON_WITHOUT_TENSORS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "floordiv", "neg", "pow", "eq", "ne", "lt", "le", "gt", "ge")
    },
    **{name: SUBSTITUTES[getattr(math, name)] for name in ("sqrt", "log", "floor", "ceil")},
    "div": operator.truediv,
    "remainder": operator.mod,
    "min": SUBSTITUTES[min],
    "max": SUBSTITUTES[max],
    "round": lambda x: compute("sym_float", round(x)),
    "slice": lambda items, *bounds: items[slice(*bounds)],
}
