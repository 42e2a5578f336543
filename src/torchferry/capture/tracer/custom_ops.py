"""Records a custom operator that stays in the file as a custom node (`--keep-op`), for a plugin of the user's runtime.

The operator runs untraced. Its node comes from the `symbolic` method of its `autograd.Function`, if there is one, as in
the TorchScript exporter. Otherwise it is one node whose inputs are the tensor arguments, and whose attributes are the
numbers and strings.

No runtime here can run such a node, so the file is verified through a stand-in graph, in which the node's results are
inputs and its arguments are outputs. The model goes on with a placeholder for each result, so that one trace can be
written out as either graph.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from torchferry.capture.ir.dtypes import DTYPES
from torchferry.capture.ir.values import INPUT, JOIN, Node, Value
from torchferry.capture.symbolic.sym_node import is_symbolic
from torchferry.capture.tracer.dispatch_mode import Recorder
from torchferry.compat.kernels import Kernel
from torchferry.compat.tensor_trees import tensors_in
from torchferry.compat.torch_private import tree_leaves, tree_map
from torchferry.core.errors import ConversionError, describe_exception
from torchferry.graph.operators import hashable_attributes
from torchferry.shapes.expr import Expr, Sym
from torchferry.verification.kept_ops import argument_name, result_name

#: The ONNX domain of a custom node whose operator belongs to no library.
_DEFAULT_DOMAIN = "custom"


@dataclass
class KeptCall:
    """One call of a kept operator, with what is needed to write the stand-in graph. The `Trace` holds these."""

    name: str
    #: The tensor arguments that are not constants, by the names that they have as outputs of the stand-in graph.
    arguments: dict[str, Value]
    #: A placeholder for each result. Its target is the custom node's result, until it is pointed at one of
    #: `stand_in_inputs`.
    joins: list[Value]
    #: For each result, the input that replaces it in the stand-in graph.
    stand_in_inputs: list[Value]


def record_kept_call(
    recorder: Recorder, kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any], number: int
) -> tuple[Any, KeptCall]:
    """Runs the kernel and records it as a custom node. `number` counts the kept calls before this one in the trace."""
    args, kwargs = tree_map(_specialized, (list(args), kwargs))  # An attribute cannot be symbolic.
    with recorder.untraced():
        operands = (list(kernel.operands(args)), kwargs)
        tensors = tensors_in(operands)
        node_args, node_kwargs = tree_map(recorder.translator.operand, operands)
        values = [recorder.aliases.value_of(tensor) for tensor in tensors]

        result = kernel.run(args, kwargs)
        outputs = tensors_in(result)
        if not outputs:
            message = f"{kernel.name} returns no tensor, so it cannot be a node."
            hint = "Name the autograd.Function around it, or the function that returns its result."
            raise ConversionError(message, recorder.guards.current_origin(), hint)

        types = [(DTYPES[output.dtype], _guess_dims(output, tensors, values)) for output in outputs]
        joins = recorder.builder.intern_node(("kept", number, *values), Node(JOIN), types)
        node_results = _build_nodes(_SymbolicGraph(recorder), kernel, node_args, node_kwargs, len(outputs))
        inputs = []
        for index, (output, join, node_result) in enumerate(zip(outputs, joins, node_results, strict=True)):
            _point_join_at(join, node_result)
            inputs.append(_stand_in_input(recorder, join, result_name(number, index)))
            recorder.aliases.bind(output, recorder.translator.fit_to_real(join, output))

    arguments = {argument_name(number, index): value for index, value in enumerate(values) if value.const_value is None}
    return result, KeptCall(kernel.name, arguments, joins, inputs)


def _specialized(arg: Any) -> Any:
    return arg.node.guard() if is_symbolic(arg) else arg


def _point_join_at(join: Value, node_result: Value) -> None:
    """Makes the node's result the join's target. The result was built without a type, and takes the join's."""
    node_result.dtype = join.dtype
    node_result.dims = join.dims
    node_result.node.has_static_rank = True
    join.target = node_result


def _stand_in_input(recorder: Recorder, join: Value, name: str) -> Value:
    [value] = recorder.builder.intern_node(("fed", join), Node(INPUT), [(join.dtype, [None] * join.rank)])
    value.name = name
    return value


def _guess_dims(output: Tensor, tensors: Sequence[Tensor], values: Sequence[Value]) -> list[Sym]:
    """Guesses the sizes of a result from those of the arguments, with None for an unknown one.

    A size that an argument of the same rank has on the same axis is taken to be that one. Any other size is taken
    to be static if it is also a static size of an argument, or if no argument has a dynamic size.

    A kernel cannot be read, so only the probes test this. A size that follows an argument's at every probe, and not
    beyond them, would go unnoticed.
    """
    argument_sizes = [size for value in values for size in value.dims]
    has_dynamic_size = any(isinstance(size, Expr) for size in argument_sizes)
    static_sizes = {size for size in argument_sizes if not isinstance(size, Expr)}

    def guess(axis: int, size: int) -> Sym:
        for tensor, value in zip(tensors, values):
            if tensor.dim() == output.dim() and tensor.shape[axis] == size:
                return value.dims[axis]
        if size in static_sizes or not has_dynamic_size:
            return size
        return None

    return [guess(axis, size) for axis, size in enumerate(output.shape)]


def _build_nodes(
    graph: _SymbolicGraph, kernel: Kernel, args: list[Any], kwargs: dict[str, Any], result_count: int
) -> list[Value]:
    """Builds the nodes that stand for the kernel in the file, and returns their results."""
    symbolic = getattr(kernel.autograd_function, "symbolic", None)
    if symbolic is None:
        built = _build_default_node(graph, kernel, args, kwargs, result_count)
    else:
        wrapped_args = [_SymbolicValue(arg) if isinstance(arg, Value) else arg for arg in args]
        try:
            built = symbolic(graph, *wrapped_args, **kwargs)
        except Exception as error:
            message = f"The symbolic method of {kernel.name} fails. {describe_exception(error)}"
            raise ConversionError(message, graph.recorder.guards.current_origin()) from error

    results = [wrapper.value for wrapper in tree_leaves(built)]
    if len(results) != result_count:
        raise ConversionError(
            f"The symbolic method of {kernel.name} gives {len(results)} results, and its forward {result_count}."
        )
    return results


def _build_default_node(
    graph: _SymbolicGraph, kernel: Kernel, args: list[Any], kwargs: dict[str, Any], result_count: int
) -> Any:
    """Builds the one node of a kernel that has no `symbolic` method."""
    arguments = dict(zip(_parameter_names(kernel, len(args)), args)) | kwargs
    inputs = [_SymbolicValue(leaf) for leaf in tree_leaves(arguments) if isinstance(leaf, Value)]
    # The suffix `_a` is none that `_attribute` knows, so each attribute keeps the type that it has.
    attributes = {
        f"{name}_a": argument
        for name, argument in arguments.items()
        if all(isinstance(leaf, int | float | str) for leaf in tree_leaves(argument))
    }
    qualified_name = kernel.name
    if "::" not in qualified_name:
        qualified_name = f"{_DEFAULT_DOMAIN}::{kernel.name.rpartition('.')[2]}"
    return graph.op(qualified_name, *inputs, outputs=result_count, **attributes)


def _parameter_names(kernel: Kernel, count: int) -> list[str]:
    """Returns at least `count` names. Those that no Python signature gives are "arg0", "arg1" and so on."""
    names = []
    function = kernel.equivalent or kernel.original
    if inspect.isfunction(function):
        names = list(inspect.signature(function).parameters)
        is_autograd_forward = kernel.autograd_function is not None and not kernel.equivalent
        if is_autograd_forward:
            names = names[1:]  # The first parameter is `ctx`.
    return [*names, *(f"arg{index}" for index in range(len(names), count))]


class _SymbolicValue:
    """What a `symbolic` method gets for a tensor. It acts both as TorchScript's value and as that value's type.

    The types that the method sets on its results are ignored, since the real results give them.
    """

    def __init__(self, value: Value) -> None:
        self.value = value

    def type(self, *_: Any) -> _SymbolicValue:
        return self

    setType = with_sizes = with_dtype = type

    def sizes(self) -> list[int | None]:
        return [None if isinstance(size, Expr) else size for size in self.value.dims]


class _SymbolicGraph:
    """What a `symbolic` method gets as its first argument, `g`."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def op(self, name: str, *inputs: Any, outputs: int = 1, **attrs: Any) -> Any:
        """Adds a node, as in `g.op("domain::Name", x, alpha_f=0.5)`. An attribute's suffix gives its type."""
        builder = self.recorder.builder
        attributes = {key[:-2]: _attribute(key[-1], value) for key, value in attrs.items() if value is not None}
        if name in ("Constant", "onnx::Constant"):
            return _SymbolicValue(builder.constant(attributes["value"]))

        domain, _, op_type = name.rpartition("::")
        if domain == "onnx":
            domain = ""
        values = tuple(map(self._input_value, inputs))
        node = Node(op_type, values, attributes, self.recorder.guards.current_origin(), domain, has_static_rank=False)
        key = (name, values, hashable_attributes(attributes))
        results = builder.intern_node(key, node, [(ir.DataType.UNDEFINED, ())] * outputs)
        if outputs == 1:
            return _SymbolicValue(results[0])
        return [_SymbolicValue(result) for result in results]

    def _input_value(self, operand: Any) -> Value | None:
        if operand is None:
            return None
        if isinstance(operand, _SymbolicValue):
            return operand.value
        return self.recorder.builder.literal(_attribute("t", operand))


def _attribute(suffix: str, value: Any) -> Any:
    """Converts an attribute to the type that its suffix names, such as the "f" of `alpha_f`."""
    if torch.is_tensor(value):
        return value.numpy(force=True)
    if isinstance(value, list | tuple):
        return [_attribute(suffix, item) for item in value]
    if suffix == "f":
        return float(value)
    if suffix == "i" or isinstance(value, bool):
        return int(value)
    return value
