"""The nodes of TorchScript that work on numbers, lists and text. They are done in Python, where sizes stay symbolic."""

from __future__ import annotations

import math
import operator
import types
from collections.abc import Callable
from typing import Any

import torch

from torchferry.capture.ir.builder import Untranslatable
from torchferry.capture.loops import lists
from torchferry.capture.symbolic import python_data
from torchferry.capture.symbolic.guards import ScriptedError
from torchferry.capture.symbolic.lazy_lists import LazyRange
from torchferry.capture.symbolic.python_builtins import SUBSTITUTES
from torchferry.capture.symbolic.sym_node import compute, is_symbolic

#: TorchScript represents a dtype by its index in this list.
_SCALAR_TYPES = [
    torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64,
    torch.complex32, torch.complex64, torch.complex128, torch.bool, torch.qint8, torch.quint8, torch.qint32,
    torch.bfloat16,
]  # fmt: skip


def format_text(node: Any, template: str, *values: Any) -> str:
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
    raise ScriptedError(message)


def _append(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


def _reverse(items: Any) -> None:
    if isinstance(items, lists.LoopList) and items.is_lazy:
        items.segments = items[::-1].segments
    else:
        items.reverse()


def create_object(node: Any) -> Any:
    """An instance of a scripted class. Its methods are inlined, but for those that a `with` calls."""
    if node.output().type().qualified_name() == "__torch__.torch.autograd.grad_mode.no_grad":
        return torch.no_grad()
    return types.SimpleNamespace()


def _enter(manager: Any) -> None:
    if not isinstance(manager, torch.no_grad):
        raise Untranslatable("a `with` in TorchScript on anything but `no_grad`")
    manager.__enter__()


def _gradients(outputs: Any, *args: Any) -> Any:
    """`prim::grad` reads the attribute. `aten::grad` is `torch.autograd.grad`, without its `only_inputs`."""
    if not args:
        return outputs.grad
    *leading, allow_unused = args
    return list(torch.autograd.grad(outputs, *leading, allow_unused=allow_unused))


#: The nodes that are done in Python whatever their arguments, by their names in `prim` or `aten`.
IN_PYTHON: dict[str, Callable[..., Any]] = {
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
    "__contains__": operator.contains,
    "_set_item": operator.setitem,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__not__": operator.not_,
    "__derive_index": lambda index, start, step: start + index * step,
    "__range_length": lambda *bounds: LazyRange(*bounds).length(),
    "append": _append,
    "insert": lambda items, index, item: items.insert(index, item),
    "pop": lambda items, *key: items.pop(*key),
    "clear": lambda items: items.clear(),
    "Delete": operator.delitem,
    "keys": lambda items: list(items.keys()),
    "items": lambda items: list(items.items()),
    "get": lambda items, *key: items.get(*key),
    "item": lambda x: x.item(),
    "requires_grad_": lambda x, flag: x.requires_grad_(flag),
    "set_grad_enabled": torch.set_grad_enabled,
    "Enter": _enter,
    "Exit": lambda manager: manager.__exit__(None, None, None),
    "wait": lambda result: result,
    "grad": _gradients,
    "backward": torch.autograd.backward,
    "list": lists.SUBSTITUTES[list],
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
IN_PYTHON_WITHOUT_TENSORS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "floordiv", "neg", "eq", "ne", "lt", "le", "gt", "ge")
    },
    **{name: getattr(operator, name) for name in ("abs", "__and__", "__or__", "__xor__", "__lshift__", "__rshift__")},
    **{
        name: SUBSTITUTES[getattr(math, name)]
        for name in ("sqrt", "exp", "log", "log10", "sin", "cos", "fabs", "floor", "ceil", "isnan", "isinf", "isfinite")
    },
    "divmod": divmod,
    "sum": lists.SUBSTITUTES[sum],
    "as_tensor": _tensor,
    "values": lambda items: list(items.values()),
    "cat": SUBSTITUTES[torch.cat],
    "stack": SUBSTITUTES[torch.stack],
    "reverse": _reverse,
    "add_": operator.iadd,
    "extend": lambda items, more: items.extend(more),
    "div": operator.truediv,
    "pow": lambda base, exponent: SUBSTITUTES[float](base) ** exponent,  # a float, even for two ints
    "remainder": operator.mod,
    "min": lists.SUBSTITUTES[min],
    "max": lists.SUBSTITUTES[max],
    "round": lambda x: compute("sym_float", round(x)),
    "slice": lambda items, *bounds: items[slice(*bounds)],
}
