"""Where the ways through a module call join again: at its return, if the caller can see no difference."""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from torchferry.capture import hooks
from torchferry.capture.recorder import Recorder
from torchferry.capture.scalars import expression, is_symbolic
from torchferry.capture.terms import JOIN, Node, size_of
from torchferry.capture.trail import Choice, Ending, Frame
from torchferry.core.expr import Sym, is_opaque
from torchferry.sources import trees


def ending(recorder: Recorder, frame: Frame, result: Any, arguments: Any, start: int, writes: int) -> Ending:
    """Gives the caller stand-ins for the new tensors that a call returns, whichever way it went inside.

    All else that the caller can see is the signature. Where that differs, the ways join further out.
    """
    memory = recorder.memory
    changes = memory.snapshot.changes()
    returned, beside = (list(trees.leaves(value, trees.attributes)) for value in (result, [arguments, changes]))
    tensors = {id(leaf): leaf for _, leaf in (*returned, *beside) if isinstance(leaf, torch.Tensor)}
    sharers = collections.Counter(memory.cell(tensor).root for tensor in tensors.values())
    joined = {
        id(leaf): leaf
        for _, leaf in returned
        if isinstance(leaf, torch.Tensor)
        and memory.is_live(leaf)
        and not leaf.is_complex()
        and memory.read(memory.cell(leaf)).content is None
        if (root := memory.cell(leaf).root).born > start and sharers[root] == 1
    }

    given = {size for _, x in beside if isinstance(x, torch.Tensor) for size in memory.dims(x)}
    is_on_data = any(isinstance(step, Choice) and step.subject.opaque for step in frame.flat())
    #: Each count that the data gave inside the call, with the first result and axis that has it.
    own: dict[Sym, tuple[int, int]] = {}
    for index, tensor in enumerate(joined.values() if is_on_data else ()):
        for axis, size in enumerate(memory.dims(tensor)):
            if size not in given and (size == 0 or is_opaque(size)):
                own.setdefault(size, (index, axis))

    def described(leaf: Any) -> Hashable:
        if id(leaf) in joined:
            return (
                list(joined).index(id(leaf)),
                leaf.dtype,
                tuple(own.get(size, size) for size in memory.dims(leaf)),
            )
        if isinstance(leaf, torch.Tensor):
            return (
                memory.read(memory.cell(leaf))
                if memory.is_live(leaf) or leaf.numel() < 2**16
                else (leaf.dtype, leaf.shape)
            )
        return _identity(leaf)

    written = {memory.read(cell): None for cell in memory.written[writes:] if cell.born < start and cell.term}
    signature = (*((_identity(path), described(leaf)) for path, leaf in (*returned, *beside)), *written)
    results = [memory.term(tensor) for tensor in joined.values()]
    caller = recorder.trail.frames[-2]
    joins = recorder.tape.special(
        (JOIN, caller.history, caller.calls, signature), Node(JOIN), [(x.dtype, x.dims) for x in results]
    )
    for tensor, join in zip(joined.values(), joins):
        sizes = zip(memory.dims(tensor), join.dims)
        join.dims = tuple(size_of(joins[own[old][0]], own[old][1]) if old in own else new for old, new in sizes)
        recorder.recount(join, tensor)
        recorder.trail.hints.known |= {size: real for size, real in zip(join.dims, tensor.shape) if is_opaque(size)}
        memory.bind(tensor, join)
    return Ending(signature, results, joins)


def _identity(value: Any) -> Any:
    """What identifies a value that is no tensor, in the same way in every recording."""
    if isinstance(value, tuple | hooks.Key):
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
