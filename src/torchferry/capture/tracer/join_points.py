"""Where the ways through a module call join again: at its return, if the caller can see no difference."""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from torchferry.capture.ir.values import JOIN, Node, unbacked_size
from torchferry.capture.symbolic.dict_keys import SymbolicKey
from torchferry.capture.symbolic.guards import CallExit, CallFrame, Guard
from torchferry.capture.symbolic.sym_node import expression, is_symbolic
from torchferry.capture.tracer.dispatch_mode import Recorder
from torchferry.shapes.expr import Sym, is_data_dependent
from torchferry.sources import pytree


def join_at_return(
    recorder: Recorder, frame: CallFrame, result: Any, arguments: Any, start: int, writes: int
) -> CallExit:
    """Gives the caller stand-ins for the new tensors that a call returns, whichever way it went inside.

    All else that the caller can see is the signature. Where that differs, the ways join further out.
    """
    aliases = recorder.aliases
    changes = aliases.snapshot.changes()
    returned, beside = (list(pytree.leaves(value, pytree.attributes)) for value in (result, [arguments, changes]))
    tensors = {id(leaf): leaf for _, leaf in (*returned, *beside) if isinstance(leaf, torch.Tensor)}
    sharers = collections.Counter(aliases.cell(tensor).root for tensor in tensors.values())
    joined = {
        id(leaf): leaf
        for _, leaf in returned
        if isinstance(leaf, torch.Tensor)
        and aliases.depends_on_inputs(leaf)
        and not leaf.is_complex()
        and aliases.read(aliases.cell(leaf)).content is None
        if (root := aliases.cell(leaf).root).born > start and sharers[root] == 1
    }

    given = {size for _, x in beside if isinstance(x, torch.Tensor) for size in aliases.dims(x)}
    is_on_data = any(isinstance(step, Guard) and step.expression.data_dependent for step in frame.flat())
    #: Each count that the data gave inside the call, with the first result and axis that has it.
    own: dict[Sym, tuple[int, int]] = {}
    for index, tensor in enumerate(joined.values() if is_on_data else ()):
        for axis, size in enumerate(aliases.dims(tensor)):
            if size not in given and (size == 0 or is_data_dependent(size)):
                own.setdefault(size, (index, axis))

    def described(leaf: Any) -> Hashable:
        if id(leaf) in joined:
            return (
                list(joined).index(id(leaf)),
                leaf.dtype,
                tuple(own.get(size, size) for size in aliases.dims(leaf)),
            )
        if isinstance(leaf, torch.Tensor):
            return (
                aliases.read(aliases.cell(leaf))
                if aliases.depends_on_inputs(leaf) or leaf.numel() < 2**16
                else (leaf.dtype, leaf.shape)
            )
        return _identity(leaf)

    written = {aliases.read(cell): None for cell in aliases.written[writes:] if cell.born < start and cell.term}
    signature = (*((_identity(path), described(leaf)) for path, leaf in (*returned, *beside)), *written)
    results = [aliases.value_of(tensor) for tensor in joined.values()]
    caller = recorder.guards.frames[-2]
    joins = recorder.builder.intern_node(
        (JOIN, caller.history, caller.calls, signature), Node(JOIN), [(x.dtype, x.dims) for x in results]
    )
    for tensor, join in zip(joined.values(), joins):
        sizes = zip(aliases.dims(tensor), join.dims)
        join.dims = tuple(unbacked_size(joins[own[old][0]], own[old][1]) if old in own else new for old, new in sizes)
        recorder.recount(join, tensor)
        recorder.guards.hints.known |= {
            size: real for size, real in zip(join.dims, tensor.shape) if is_data_dependent(size)
        }
        aliases.bind(tensor, join)
    return CallExit(signature, results, joins)


def _identity(value: Any) -> Any:
    """What identifies a value that is no tensor, in the same way in every recording."""
    if isinstance(value, tuple | SymbolicKey):
        return tuple(map(_identity, value)) if isinstance(value, tuple) else _identity(value.value)
    if is_symbolic(value) or isinstance(value, int | float | str | None | torch.dtype | np.number):
        return expression(value) if is_symbolic(value) or value == value else "nan"
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    return (
        getattr(value, "__qualname__", None)
        if callable(value) and not isinstance(value, torch.nn.Module)
        else type(value)
    )
