"""Interprets TorchScript graphs in Python, so that scripted functions and modules are traced like any other code.

TorchScript's own interpreter reads sizes and takes branches in C++, where no guard would see them. This one walks the
function's inlined graph. It does a node on plain values, such as `aten::size` or `aten::add` of two ints, in Python,
where the numbers stay symbolic. It calls any other node's operator through `torch.ops`, where the tracer sees it.

A `prim::Loop` lists the variables that it assigns, but not the lists and tensors that it changes in place. Those are
found as for a Python loop, among the values that its body takes from outside.
"""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torchferry.capture.higher_order.script_builtins import (
    IN_PYTHON,
    IN_PYTHON_WITHOUT_TENSORS,
    create_object,
    format_text,
)
from torchferry.capture.ir.builder import Untranslatable
from torchferry.capture.loops import iterables
from torchferry.capture.loops.functional import FunctionalLoop, site_at
from torchferry.capture.loops.plans import LoopSite
from torchferry.capture.rewrite.interceptors import Interceptors
from torchferry.capture.symbolic.python_data import materialized
from torchferry.capture.tracer import subscripts
from torchferry.capture.tracer.dispatch_mode import Recorder
from torchferry.compat import higher_order_private, packed_weights, torch_private
from torchferry.compat.higher_order import Iteration
from torchferry.core.patching import patched

#: The Python object that each value of a graph holds, by the value's name.
Environment = dict[str, Any]

#: The trip count that TorchScript gives a `while` loop.
_ENDLESS = 2**63 - 1
#: What a node gives as its schema if it is no operator.
_NO_SCHEMA = "(no schema)"
_REMEDY = "A Python loop may do more than a scripted one, so convert the source with PYTORCH_JIT=0 in the environment."


@contextlib.contextmanager
def interpreted(recorder: Recorder, interceptors: Interceptors) -> Iterator[None]:
    """Inside the block, scripted functions and methods that this thread calls are run by this interpreter."""
    tracing_thread = threading.get_ident()
    interpreter = _Interpreter(recorder, interceptors)

    def replacement_for(original_call: Callable[..., Any]) -> Callable[..., Any]:
        def call(function: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != tracing_thread or packed_weights.is_own_method(function):
                return original_call(function, *args, **kwargs)
            return interpreter.run_function(function, args, kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for script_class in torch_private.SCRIPT_CALLABLES:
            stack.enter_context(patched(script_class, "__call__", replacement_for(script_class.__call__)))
        yield


class _Interpreter:
    """Runs the graphs of one trace."""

    def __init__(self, recorder: Recorder, interceptors: Interceptors) -> None:
        self.recorder = recorder
        self.interceptors = interceptors

    def run_function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inputs = list(args)
        if hasattr(function, "owner"):  # A method's graph takes the module first.
            inputs.insert(0, function.owner)
        for parameter in function.schema.arguments[len(inputs) :]:
            inputs.append(kwargs.get(parameter.name, parameter.default_value))
        [result] = self._run_block(function.inlined_graph, inputs, {})
        return result

    def _run_block(self, block: Any, inputs: Sequence[Any], environment: Environment) -> list[Any]:
        """Runs a graph, or the block of an If or a Loop, and returns its outputs."""
        environment.update(zip(_names(block.inputs()), inputs))
        for node in block.nodes():
            node_inputs = [environment[name] for name in _names(node.inputs())]
            results = self._run_node(node, node_inputs, environment)
            environment.update(zip(_names(node.outputs()), results))
        return [environment[name] for name in _names(block.outputs())]

    def _run_node(self, node: Any, inputs: list[Any], environment: Environment) -> Sequence[Any]:
        """Runs one node, and returns one object for each of its outputs."""
        namespace, _, name = node.kind().partition("::")
        if namespace not in ("prim", "aten"):  # A custom operator may have the name of one of TorchScript's own.
            return _run_operator(node, inputs)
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
            case "__getitem__" | "TupleIndex":
                container, key = inputs
                if isinstance(container, list | tuple):
                    container = self.interceptors.container(container)
                return [container[key]]
            case "If":
                then_block, else_block = node.blocks()
                return self._run_block(then_block if inputs[0] else else_block, [], environment)
            case "Loop":
                return self._run_loop(node, inputs, environment)
            case "fork":  # The task runs at once, and its result stands for the future.
                return self._run_block(higher_order_private.forked_graph(node), inputs, {})
            case "CreateObject":
                return [create_object(node)]
        return _run_builtin(node, name, inputs)

    def _run_loop(self, node: Any, inputs: list[Any], environment: Environment) -> list[Any]:
        max_trip_count, enters, *carried = inputs
        if not enters:
            return carried
        [body] = node.blocks()
        site = _site_of(node)
        plans = self.interceptors.plans
        if node.findAllNodes("prim::SetAttr"):
            plans.unrolled_reasons[site] = "it assigns an attribute of a scripted module"
        outer = {name: environment[name] for name in _free_values(body)}

        def step(index: Any, carried: list[Any]) -> Iteration:
            inner = dict(outer)
            continues, *carried = self._run_block(body, [index, *carried], inner)
            outer.update({name: inner[name] for name in outer})  # an inner loop may have replaced a list
            return Iteration(carried, continues=continues)

        is_while = type(max_trip_count) is int and max_trip_count == _ENDLESS
        loop = FunctionalLoop(self.recorder, plans, site, None if is_while else max_trip_count, step)
        carried, _ = loop.run(carried, reads=outer)
        _replace_lists(environment, outer)
        return carried


def _run_builtin(node: Any, name: str, inputs: list[Any]) -> Sequence[Any]:
    """Runs a node of `prim` or `aten` that needs only its inputs."""
    if name == "format":
        return [format_text(node, *inputs)]
    if name == "str":
        return [format_text(node, "{}", *inputs)]
    if name in IN_PYTHON:
        return [IN_PYTHON[name](*inputs)]
    if name in IN_PYTHON_WITHOUT_TENSORS and not any(map(torch.is_tensor, inputs)):
        result = IN_PYTHON_WITHOUT_TENSORS[name](*inputs)
        return result if node.outputsSize() > 1 else [result]
    if name == "tolist":  # The other inputs only repeat the annotated type.
        return [iterables.lazy_version(inputs[0].tolist, inputs[0].tolist)()]
    if name in ("unbind", "split"):
        return [iterables.lazy_version(getattr(torch, name), lambda *_: _run_operator(node, inputs)[0])(*inputs)]
    if name == "index" and isinstance(inputs[1], list):
        index = tuple(slice(None) if entry is None else entry for entry in inputs[1])
        return [subscripts.read(inputs[0], index)]
    if name == "index_put_" and isinstance(inputs[1], list):
        return [torch.ops.aten.index_put_(*inputs)]
    return _run_operator(node, inputs)


def _run_operator(node: Any, inputs: list[Any]) -> Sequence[Any]:
    """Calls the overload that the node names. A node lists keyword-only arguments by position, after the others."""
    namespace, _, name = node.kind().partition("::")
    inputs = [materialized(value) for value in inputs]
    if node.schema() == _NO_SCHEMA:
        raise Untranslatable(f"TorchScript's {node.kind()}")
    schema = torch_private.parse_schema(node.schema())
    overloads = getattr(getattr(torch.ops, namespace), name)
    overload = getattr(overloads, schema.overload_name or "default")
    keywords = {parameter.name: value for parameter, value in zip(schema.arguments, inputs) if parameter.kwarg_only}
    positional = inputs[: len(inputs) - len(keywords)]
    result = overload(*positional, **keywords)
    if node.outputsSize() == 1:
        return [result]
    return result or []


def _names(values: Any) -> list[str]:
    return [value.debugName() for value in values]


def _free_values(block: Any) -> list[str]:
    """The names of the values that a block takes from outside itself."""
    defined = set(_names(block.inputs()))
    used = _names(block.outputs())
    for node in block.nodes():
        defined.update(_names(node.outputs()))
        used += _names(node.inputs())
        for inner in node.blocks():
            used += _free_values(inner)
    return [name for name in dict.fromkeys(used) if name not in defined]


def _replace_lists(environment: Environment, after_loop: Environment) -> None:
    """A captured loop replaces each list that it appends to. Here all the values that held that list follow."""
    replacements = {id(environment[name]): new for name, new in after_loop.items() if new is not environment[name]}
    for name, old in environment.items():
        environment[name] = replacements.get(id(old), old)


def _site_of(loop: Any) -> LoopSite:
    """A saved module may have no record of its source. The loop's number in its graph still tells it from others."""
    [body] = loop.blocks()
    place = re.search(r'File "(.*)", line (\d+)', loop.sourceRange())
    file, line = (place[1], int(place[2])) if place else ("", 0)
    continues = next(body.outputs())
    can_exit_early = continues.node().kind() != "prim::Constant" or not continues.toIValue()
    return site_at(file, line, next(body.inputs()).unique(), can_exit_early, _REMEDY)
