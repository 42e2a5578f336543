"""Custom operators that stay in the file as they are, for a plugin of the user's runtime."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch

from torchferry.capture.ir.dtypes import DTYPES
from torchferry.capture.ir.values import INPUT, JOIN, Node, Value
from torchferry.capture.symbolic.sym_node import is_symbolic
from torchferry.capture.tracer.dispatch_mode import Recorder
from torchferry.compat import torch_private
from torchferry.compat.kernels import Kernel
from torchferry.core.errors import ConversionError, describe_exception
from torchferry.graph.operators import hashable_attributes
from torchferry.shapes.expr import Expr, Sym
from torchferry.verification.kept_ops import argument_name, result_name

DOMAIN = "custom"


@dataclass
class KeptCall:
    """One call. Each of `joins` stands for a result of the custom node in the file, and for an input in its twin."""

    name: str
    arguments: dict[str, Value]
    joins: list[Value]
    results: list[Value]
    inputs: list[Value]


def record_kept_call(
    recorder: Recorder, kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any], number: int
) -> tuple[Any, KeptCall]:
    op = recorder.builder
    args, kwargs = torch_private.tree_map(
        lambda value: value.node.guard() if is_symbolic(value) else value, (list(args), kwargs)
    )
    with recorder.untraced():
        tensors = [leaf for leaf in torch_private.tree_leaves((kernel.operands(args), kwargs)) if torch.is_tensor(leaf)]
        given = torch_private.tree_map(
            lambda x: recorder.aliases.value_of(x) if torch.is_tensor(x) else x, (list(kernel.operands(args)), kwargs)
        )
        terms = [recorder.aliases.value_of(tensor) for tensor in tensors]
        result = kernel.run(args, kwargs)
        outputs = [leaf for leaf in torch_private.tree_leaves(result) if torch.is_tensor(leaf)]
        if not outputs:
            hint = "Name the autograd.Function around it, or the function that returns its result."
            raise ConversionError(
                f"{kernel.name} returns no tensor, so it cannot be a node.", recorder.guards.here(), hint
            )
        types = [(DTYPES[output.dtype], _guess_dims(output, tensors, terms)) for output in outputs]
        joins = op.intern_node(("kept", number, *terms), Node(JOIN), types)
        results = _nodes(
            _Graph(recorder, terms[0].dtype if terms else types[0][0]), kernel, given[0], given[1], len(outputs)
        )
        inputs = []
        for index, (output, join, made) in enumerate(zip(outputs, joins, results, strict=True)):
            made.dtype, made.dims, made.node.has_static_rank = join.dtype, join.dims, True
            [fed] = op.intern_node(("fed", join), Node(INPUT), [(join.dtype, [None] * join.rank)])
            fed.name, join.target = result_name(number, index), made
            inputs.append(fed)
            recorder.aliases.bind(output, recorder.fitted(join, output))
    arguments = {argument_name(number, index): term for index, term in enumerate(terms) if term.const_value is None}
    return result, KeptCall(kernel.name, arguments, joins, results, inputs)


def _guess_dims(output: torch.Tensor, tensors: Sequence[torch.Tensor], terms: Sequence[Value]) -> list[Sym]:
    """A size that an argument has on the same axis is taken to be that one. The probes test the guess."""
    dynamic = any(isinstance(size, Expr) for term in terms for size in term.dims)
    fixed = {size for term in terms for size in term.dims if not isinstance(size, Expr)}

    def guess(axis: int, size: int) -> Sym:
        alike = [
            term.dims[axis] for x, term in zip(tensors, terms) if x.dim() == output.dim() and x.shape[axis] == size
        ]
        return alike[0] if alike else size if size in fixed or not dynamic else None

    return [guess(axis, size) for axis, size in enumerate(output.shape)]


def _nodes(g: _Graph, kernel: Kernel, args: list[Any], kwargs: dict[str, Any], count: int) -> list[Value]:
    if (symbolic := getattr(kernel.function, "symbolic", None)) is not None:
        try:
            made = symbolic(g, *(_Value(arg) if isinstance(arg, Value) else arg for arg in args), **kwargs)
        except Exception as error:
            raise ConversionError(
                f"The symbolic method of {kernel.name} fails. {describe_exception(error)}", g.recorder.guards.here()
            ) from error
    else:
        values = dict(zip(_parameter_names(kernel, len(args)), args)) | kwargs
        inputs = [_Value(leaf) for leaf in torch_private.tree_leaves(values) if isinstance(leaf, Value)]
        attrs = {
            f"{name}_a": value
            for name, value in values.items()
            if all(isinstance(leaf, int | float | str) for leaf in torch_private.tree_leaves(value))
        }
        made = g.op(
            kernel.name if "::" in kernel.name else f"{DOMAIN}::{kernel.name.rpartition('.')[2]}",
            *inputs,
            outputs=count,
            **attrs,
        )
    results = [value.value_of for value in torch_private.tree_leaves(made)]
    if len(results) != count:
        raise ConversionError(
            f"The symbolic method of {kernel.name} gives {len(results)} results, and its forward {count}."
        )
    return results


def _parameter_names(kernel: Kernel, count: int) -> list[str]:
    names = []
    if inspect.isfunction(function := kernel.equivalent or kernel.original):
        names = list(inspect.signature(function).parameters)[kernel.function is not None and not kernel.equivalent :]
    return [*names, *(f"arg{index}" for index in range(len(names), count))]


class _Value:
    """What a `symbolic` method gets for a tensor. We know the types of its results, and ignore those that it sets."""

    def __init__(self, term: Value) -> None:
        self.value_of = term

    def type(self, *_: Any) -> _Value:
        return self

    setType = with_sizes = with_dtype = type

    def sizes(self) -> list[int | None]:
        return [None if isinstance(size, Expr) else size for size in self.value_of.dims]


class _Graph:
    """The `g` of a `symbolic` method."""

    def __init__(self, recorder: Recorder, dtype: ir.DataType) -> None:
        self.recorder, self.dtype = recorder, dtype

    def op(self, name: str, *inputs: Any, outputs: int = 1, **attrs: Any) -> Any:
        builder = self.recorder.builder
        domain, _, op_type = name.rpartition("::")
        plain = {key[:-2]: _attribute(key[-1], value) for key, value in attrs.items() if value is not None}
        if name in ("Constant", "onnx::Constant"):
            return _Value(builder.constant(plain["value"]))
        terms = tuple(
            x.value_of if isinstance(x, _Value) else None if x is None else builder.literal(_attribute("t", x))
            for x in inputs
        )
        node = Node(
            op_type,
            terms,
            plain,
            self.recorder.guards.here(),
            "" if domain == "onnx" else domain,
            has_static_rank=False,
        )
        made = builder.intern_node(
            (name, terms, hashable_attributes(plain)), node, [(ir.DataType.UNDEFINED, ())] * outputs
        )
        return _Value(made[0]) if outputs == 1 else [_Value(term) for term in made]


def _attribute(kind: str, value: Any) -> Any:
    """`kind` is the letter after the underscore in `name_s`."""
    if torch.is_tensor(value):
        return value.numpy(force=True)
    if isinstance(value, list | tuple):
        return [_attribute(kind, item) for item in value]
    return float(value) if kind == "f" else int(value) if kind == "i" or isinstance(value, bool) else value
