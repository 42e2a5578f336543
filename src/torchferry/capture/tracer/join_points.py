"""Joins the paths through a module call at its return, so that the number of paths does not multiply.

Suppose that a model calls ten blocks in a row, and each has a branch:

    def forward(self, x):
        if x.shape[-1] > 64:
            return self.large(x)
        return self.small(x)

If the caller went on with the value that this path computed, all later values would differ by path, and there would be
2**10 graphs to trace. So the caller gets a placeholder, a *join*, for each new tensor that the call returns. What
follows is then the same graph on both paths, and each join later becomes the result of one If.

That is sound only if the caller can see no other difference. The call's *signature* describes all that it can see: the
structure of the result, the dtypes and sizes of the joined tensors, every other returned object, the arguments,
assignments to the model's attributes, and in-place writes to older tensors.

This module keeps this true: two paths through a call share their joins exactly if they have the same signature. Where
signatures differ, the paths stay apart, and may join at the return of a call further out.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor

from torchferry.capture.ir.values import JOIN, Node, Value, unbacked_size
from torchferry.capture.symbolic.guards import CallExit, CallFrame, Guard
from torchferry.capture.tracer.aliasing import AliasTracker
from torchferry.capture.tracer.descriptions import Describer
from torchferry.capture.tracer.dispatch_mode import Recorder
from torchferry.capture.tracer.sparse_tensors import is_sparse
from torchferry.compat import autograd_private
from torchferry.shapes.expr import Sym, is_data_dependent
from torchferry.sources import pytree


class _Leaf(NamedTuple):
    """An object that the caller can see, and the keys that lead to it."""

    path: Any
    item: Any


class _JoinedAxis(NamedTuple):
    """One axis of one of the joined tensors."""

    position: int
    axis: int


def join_at_return(
    recorder: Recorder, frame: CallFrame, result: Any, arguments: Any, start: int, writes: int, constants: bool = False
) -> CallExit:
    """Binds the new tensors that a call returns to joins, and returns how the call ended.

    `frame` is the call's own, and must still be open. `start` is the tick of the alias tracker's clock at which the
    call began, and `writes` is the number of in-place writes before it. With `constants`, a floating-point tensor is
    joined even if this path makes it a constant.
    """
    if recorder.uses_autograd or autograd_private.is_inside_transform():
        return CallExit(frame.history)  # No other path has this signature. See `gradients.py`.
    aliases = recorder.aliases
    attribute_changes = aliases.change_watcher.changes()
    returned = _leaves(result)
    also_visible = _leaves([arguments, attribute_changes])

    joined = _joinable_tensors(aliases, returned, also_visible, start, constants)
    local_sizes = _local_sizes(aliases, frame, joined, also_visible)
    written_values = _values_written_to_older_tensors(aliases, start, writes)
    describer = _describer(recorder, frame, joined, local_sizes)
    positional, keywords = arguments
    descriptions = [describer.describe_argument(argument) for argument in [*positional, *keywords.values()]]
    signature = (describer.describe([result, attribute_changes]), *descriptions, *written_values)

    results = [aliases.value_of(tensor) for tensor in joined]
    caller = recorder.guards.frames[-2]
    key = (JOIN, caller.history, caller.call_count, signature)
    joins = recorder.builder.intern_node(key, Node(JOIN), [(value.dtype, value.dims) for value in results])
    _bind_to_joins(recorder, joined, joins, local_sizes)
    return CallExit(signature, results, joins)


def _leaves(tree: Any) -> list[_Leaf]:
    return [_Leaf(path, item) for path, item in pytree.leaves(tree, pytree.attributes)]


def _distinct_tensors(leaves: list[_Leaf]) -> list[Tensor]:
    by_identity = {id(leaf.item): leaf.item for leaf in leaves if isinstance(leaf.item, Tensor)}
    return list(by_identity.values())


def _joinable_tensors(
    aliases: AliasTracker, returned: list[_Leaf], also_visible: list[_Leaf], start: int, constants: bool
) -> list[Tensor]:
    """Returns the tensors of the result for which a placeholder loses nothing."""
    visible = _distinct_tensors([*returned, *also_visible])
    tensors_per_root = collections.Counter(aliases.state_of(tensor).root for tensor in visible)

    joinable = []
    for tensor in _distinct_tensors(returned):
        if tensor.is_complex():  # An If cannot return a complex value.
            continue
        # If the elements are known, the caller may use them as sizes.
        is_known = not aliases.depends_on_inputs(tensor) or aliases.read(aliases.state_of(tensor)).content is not None
        if is_known and not (constants and tensor.is_floating_point()):
            continue
        if is_sparse(tensor):  # Nor a sparse one.
            continue
        if tensor.is_quantized:  # Its scale may differ from path to path, and later operators take that over.
            continue
        state = aliases.state_of(tensor)
        # A join has memory of its own, so it would hide that the tensor is an alias of another.
        if state.root.created_at > start and tensors_per_root[state.root] == 1:
            joinable.append(tensor)
    return joinable


def _local_sizes(
    aliases: AliasTracker, frame: CallFrame, joined: list[Tensor], also_visible: list[_Leaf]
) -> dict[Sym, _JoinedAxis]:
    """Finds the sizes that the data decided inside the call, each with the first joined axis that has it.

    A detector may return k boxes on one path, and an empty tensor on the other. Both sizes are described by where
    they occur, so the paths still join, with one new unbacked size. That applies only after a data-dependent guard.
    """
    outer_sizes = {size for tensor in _distinct_tensors(also_visible) for size in aliases.dims(tensor)}
    if not any(isinstance(step, Guard) and step.expression.data_dependent for step in frame.all_steps()):
        return {}
    local_sizes: dict[Sym, _JoinedAxis] = {}
    for position, tensor in enumerate(joined):
        for axis, size in enumerate(aliases.dims(tensor)):
            if size not in outer_sizes and (size == 0 or is_data_dependent(size)):
                local_sizes.setdefault(size, _JoinedAxis(position, axis))
    return local_sizes


def _values_written_to_older_tensors(aliases: AliasTracker, start: int, writes: int) -> list[Value]:
    """Returns what the tensors from before the call that it wrote to hold, without duplicates."""
    roots = dict.fromkeys(aliases.written_roots[writes:])
    values = [aliases.read(root) for root in roots if root.created_at < start]
    return list(dict.fromkeys(values))


def _describer(
    recorder: Recorder, frame: CallFrame, joined: list[Tensor], local_sizes: dict[Sym, _JoinedAxis]
) -> Describer:
    """A joined tensor is described by its place among the joins and by its type, and any other by its value."""
    aliases = recorder.aliases
    positions = {id(tensor): position for position, tensor in enumerate(joined)}

    def describe_tensor(tensor: Tensor) -> Hashable:
        if is_sparse(tensor):
            return recorder.sparse.describe(tensor)
        if id(tensor) not in positions:
            return aliases.read(aliases.state_of(tensor))
        dims = tuple(local_sizes.get(size, size) for size in aliases.dims(tensor))
        return positions[id(tensor)], tensor.dtype, dims

    return Describer(describe_tensor, frame.history)


def _bind_to_joins(
    recorder: Recorder, joined: list[Tensor], joins: list[Value], local_sizes: dict[Sym, _JoinedAxis]
) -> None:
    """Binds each tensor to its join, in which each local size becomes an unbacked size of the joins."""
    for tensor, join in zip(joined, joins):
        dims = list(join.dims)
        for axis, size in enumerate(recorder.aliases.dims(tensor)):
            if size in local_sizes:
                first = local_sizes[size]
                dims[axis] = unbacked_size(joins[first.position], first.axis)
        join.dims = tuple(dims)

        recorder.translator.apply_forced_sizes(join, tensor)
        for size, real_size in zip(join.dims, tensor.shape):
            if is_data_dependent(size):
                recorder.guards.hints.known[size] = real_size
        recorder.aliases.bind(tensor, join)
