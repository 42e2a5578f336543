"""Tracks which graph value each tensor holds, through views and in-place writes.

Graph values are immutable, but tensors share memory and are written to. So the tracer functionalizes the run as it
goes. Tensors that share memory form a tree, whose *root* owns the memory and whose edges are views:

    y = x * 2       # y is a root. It holds Mul(x, 2).
    row = y[0]      # row is a view of y. It holds Gather(y, 0).
    col = y[:, 1]   # col is another view of y.
    row += 1        # row holds Add(row, 1), and y holds a value with that row replaced.
    return col      # col is out of date, so it is taken again from the new value of y.

A write goes up the tree at once, and gives the root a new value and a new version. Other views catch up when they are
next read.

The tracker keeps these things true:

- `value_of(tensor)` computes what the real tensor contains at that moment.
- A constant, such as a weight, has no value. Its real contents are read at each use, so a write that keeps it
  constant needs no node.
- A tensor is kept alive for as long as it is tracked, so no other tensor can take over its identity.
"""

from __future__ import annotations

import collections
import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import torch

from torchferry.capture import refusals
from torchferry.capture.ir.builder import GraphBuilder, Untranslatable
from torchferry.capture.ir.dtypes import DTYPES
from torchferry.capture.ir.values import Dims, Value
from torchferry.capture.ops.quantization import quantized_constant
from torchferry.capture.tracer import external_memory
from torchferry.capture.tracer.copied_views import CopiedViews
from torchferry.capture.tracer.view_tree import MayAlias, TensorState, View, identity_view, view_across_overlaps
from torchferry.compat import autograd_private, torch_private
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr
from torchferry.sources.change_watcher import ChangeWatcher

#: A sweep lets later results reuse memory, which is quicker than getting new pages. But it visits every tracked tensor,
#: so it waits for this many bytes of new results, and for so many more for each of those tensors.
_BYTES_BETWEEN_SWEEPS = 2**25
_BYTES_PER_VISIT = 2**14

#: A version that no root ever has, for a view whose value has yet to be computed.
_OUT_OF_DATE = -1


class AliasTracker:
    """Maps the real tensors of one trace to graph values. The trace session makes a new one for each trace.

    The watcher's snapshot holds copies of the weights, and `names` gives their names by tensor identity. `guard` adds
    the guards that decide a `MayAlias`. The methods call torch, so they must run where the tracer's modes are off.
    """

    def __init__(
        self, builder: GraphBuilder, watcher: ChangeWatcher, names: dict[int, str], guard: Callable[[MayAlias], None]
    ) -> None:
        self.builder = builder
        self.change_watcher = watcher
        self.snapshot = watcher.snapshot
        #: Ticks for each new tensor. A caller takes a tick of its own to tell later which tensors are newer.
        self.clock = itertools.count(1)
        #: The root of each write so far, in order.
        self.written_roots: list[TensorState] = []
        self.copied_views = CopiedViews()
        self._weight_names = names
        self._guard = guard
        self._states: dict[int, TensorState] = {}
        self._roots_by_storage: dict[int | None, TensorState] = {}
        self._may_aliases_by_root: dict[TensorState, list[MayAlias]] = collections.defaultdict(list)
        self._bytes_since_sweep = 0

    def state_of(self, tensor: torch.Tensor) -> TensorState:
        """Returns the tensor's state. One not seen before is a constant, unless it shares a traced one's memory."""
        tensor = autograd_private.innermost(tensor)
        key = torch_private.tensor_identity(tensor)
        if key not in self._states:
            view = self._find_untraced_view(tensor)
            version = 0 if view is None else _OUT_OF_DATE
            self._states[key] = TensorState(tensor, created_at=0, view=view, version=version)
        return self._states[key]

    def depends_on_inputs(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor holds a graph value, and so is not a constant."""
        state = self.state_of(tensor)
        return state.value is not None or state.root.value is not None

    def value_of(self, tensor: torch.Tensor) -> Value:
        """Returns the value that the model reads from the tensor, and adds the guards that this read needs."""
        self.copied_views.check_read(tensor)
        state = self.state_of(tensor)
        for may_alias in self._may_aliases_by_root.get(state.root, ()):
            if may_alias.affects_read_of(state):
                self._guard_on(may_alias)
        return self.read(state)

    def read(self, state: TensorState) -> Value:
        """Returns the current value, without a guard. A view that is out of date is first taken again."""
        if state.view is not None:
            root = state.root
            is_constant = state.value is None and root.value is None
            if state.version != root.version and not is_constant:
                state.value = state.view.read(self.read(state.view.parent))
                state.version = root.version
        if state.value is not None:
            return state.value
        assert state.tensor is not None
        return self.constant(state.tensor)

    def dims(self, tensor: torch.Tensor) -> Dims:
        """Returns the tensor's sizes as expressions. Unlike `value_of(tensor).dims`, it does not copy a constant."""
        state = self.state_of(tensor)
        if state.value is not None:
            return state.value.dims
        if state.root.value is not None:
            return self.read(state).dims
        return tuple(autograd_private.innermost(tensor).shape)

    def constant(self, tensor: torch.Tensor) -> Value:
        """Returns the tensor's present contents as a constant. An unchanged weight shares the snapshot's memory."""
        if tensor.is_quantized:
            return quantized_constant(self.builder, tensor)
        if tensor.dtype not in DTYPES:
            raise Untranslatable(f"a tensor of {tensor.dtype}")
        name = self._weight_names.get(torch_private.tensor_identity(tensor))
        saved = self.snapshot.copy_if_unchanged(tensor)
        if saved is None:
            return self.builder.constant(_to_numpy(tensor), name, is_immutable=False)
        raw_bytes = saved.as_bytes()
        if raw_bytes is None:
            return self.builder.constant(_to_numpy(saved.tensor), name)
        array = raw_bytes.view(DTYPES[tensor.dtype].numpy()).reshape(tensor.shape)
        return self.builder.constant(array, name)

    def bind(self, tensor: torch.Tensor, value: Value | None, view: View | None = None) -> None:
        """Starts tracking a new tensor, which holds the given value, or is a constant if that is None."""
        state = TensorState(tensor, next(self.clock), value, view, first_value=value)
        self._states[torch_private.tensor_identity(tensor)] = state
        if view is not None:
            state.version = state.root.version
        elif tensor.layout == torch.strided:
            self._roots_by_storage[torch_private.storage_identity(tensor)] = state
            self._bytes_since_sweep += tensor.nbytes

    def rebind(self, tensor: torch.Tensor, source: torch.Tensor) -> None:
        """Makes the tensor an alias of `source`. Call it before the real tensor takes on that memory and shape."""
        # Views of the old memory keep the old state as their parent, so that state needs a tensor of its own.
        self.state_of(tensor).tensor = tensor.detach()
        parent = self.state_of(source)
        value = self.read(parent) if self.depends_on_inputs(source) else None
        self.bind(tensor, value, identity_view(parent, is_reshape=True))

    def write(self, tensor: torch.Tensor, value: Value | None) -> None:
        """Notes that the tensor was overwritten with a value. None is for a write that keeps it a constant."""
        target = self.state_of(tensor)
        root = target.root
        if value is not None and root.value is None and external_memory.is_read_later_as_array(tensor, self.snapshot):
            raise refusals.written_array(self.builder.origin())
        root.value = None if value is None else self._root_value_after_write(target, value)
        root.version += 1
        target.value = value
        target.version = root.version

        self._roots_by_storage[torch_private.storage_identity(tensor)] = root
        self.written_roots.append(root)
        self.copied_views.note_write(tensor, self.builder.origin)
        for may_alias in self._may_aliases_by_root.get(root, ()):
            may_alias.note_write(target)

    def _root_value_after_write(self, state: TensorState, value: Value) -> Value:
        """Carries a write up through each view, from the tensor that was written to its root."""
        while state.view is not None:
            view = view_across_overlaps(state)
            old_parent = self.read(view.parent)
            write = view.write or functools.partial(self._scatter, view)
            value = write(old_parent, value)
            if value.dims != old_parent.dims:
                value = self.builder.with_dims(value, old_parent.dims)
            state = view.parent
        return value

    def _scatter(self, view: View, old_parent: Value, new_view: Value) -> Value:
        """Writes through any view. Taking the view of the parent's flat indices tells where each element goes."""
        op = self.builder
        flat_indices = op.reshape(op.arange(sym.product(old_parent.dims)), old_parent.dims)
        targets = view.read(flat_indices)
        flat = op.ScatterElements(op.reshape(old_parent, [-1]), op.reshape(targets, [-1]), op.reshape(new_view, [-1]))
        return op.reshape(flat, old_parent.dims)

    def may_have_gaps(self, tensor: torch.Tensor) -> bool:
        """Whether the sizes decide if a tensor is contiguous. A contiguous root is taken to stay so."""
        lineage = self.state_of(tensor).lineage()
        is_strided_view = any(state.view is not None and not state.view.is_reshape for state in lineage)
        if not is_strided_view and tensor.is_contiguous():
            return False
        return any(isinstance(size, Expr) for state in lineage if state.value is not None for size in state.value.dims)

    def guard_on_sharing(self, tensor: torch.Tensor) -> None:
        """Adds the guards that decide which tensors share this one's memory."""
        for may_alias in self._may_aliases_by_root.get(self.state_of(tensor).root, ()):
            self._guard_on(may_alias)

    def _guard_on(self, may_alias: Any) -> None:
        """The source's strides depend on whether it came from an earlier view or copy, so those are decided first."""
        if not isinstance(may_alias, MayAlias):
            return  # no guard on sizes decides for a watcher
        lineage = may_alias.source.lineage()
        for earlier in self._may_aliases_by_root[may_alias.source.root]:
            if isinstance(earlier, MayAlias) and earlier.result in lineage:
                self._guard_on(earlier)
        self._guard(may_alias)

    def note_may_alias(
        self, source: torch.Tensor, result: torch.Tensor, memory_format: torch.memory_format | None
    ) -> None:
        """Notes that the sizes decide whether `result` is a view of `source` or a copy."""
        may_alias = MayAlias(self.state_of(source), self.state_of(result), memory_format)
        for root in {may_alias.source.root, may_alias.result.root}:
            self._may_aliases_by_root[root].append(may_alias)

    def watch(self, root: TensorState, watcher: Any) -> None:
        """Reports each read and write of the memory to an object that acts as a `MayAlias` does."""
        root.value = self.read(root)  # the reads of a constant would not be seen
        self._may_aliases_by_root[root].append(watcher)

    def sweep(self) -> None:
        """Releases the intermediate tensors that only the tracker still refers to, once enough have piled up."""
        if self._bytes_since_sweep < _BYTES_BETWEEN_SWEEPS + _BYTES_PER_VISIT * len(self._states):
            return
        self._bytes_since_sweep = 0
        # The newest go first, since a view holds on to the tensor that it was taken of.
        roots_in_use: set[TensorState] = set()
        for key, state in reversed(list(self._states.items())):
            if state.value is None or state.tensor is None or state in roots_in_use:
                continue
            # Two references are expected: the state's, and the argument of getrefcount. A variable would add one.
            if sys.getrefcount(state.tensor) > 2 or torch_private.is_held_by_torch(state.tensor):
                roots_in_use.add(state.root)  # the result of `detach` does not hold on to it, but needs its strides
                continue
            if state.view is None:
                self._roots_by_storage.pop(torch_private.storage_identity(state.tensor), None)
            if state.root in self._may_aliases_by_root and state.tensor.layout == torch.strided:
                state.released_layout = torch.empty_strided(state.tensor.shape, state.tensor.stride(), device="meta")
            state.tensor = None
            del self._states[key]

    def close(self) -> None:
        """Releases the real tensors of a finished trace. The tracker is in reference cycles, so it may live on."""
        for state in self._states.values():
            state.tensor = None

    def _find_untraced_view(self, tensor: torch.Tensor) -> View | None:
        """Handles a tensor that no traced operator made, but that shares the memory of one that depends on the inputs.

        If it is the same view as a tensor that is tracked, it is an alias of that one. Otherwise reading it is refused.
        """
        root = self._roots_by_storage.get(torch_private.storage_identity(tensor))
        if root is None:
            return self._find_external_view(tensor)
        if root.value is None or root.tensor is None:
            return None
        if not torch_private.shares_memory(root.tensor, tensor):
            return None
        for state in reversed(list(self._states.values())):
            if state.root is not root or state.tensor is None:
                continue
            if state.tensor.dtype == tensor.dtype and state.tensor.is_set_to(tensor):
                return identity_view(state)
        return View(root, _refuse_untraced_view, None)

    def _find_external_view(self, tensor: torch.Tensor) -> View | None:
        """The same for a tensor with a storage of its own, as NumPy and DLPack give. The other may be a constant."""
        if torch_private.tensor_identity(tensor) in self._weight_names or not external_memory.is_external(tensor):
            return None
        root = None
        for state in reversed(list(self._states.values())):
            if state.tensor is not None and external_memory.overlap(state.tensor, tensor):
                if external_memory.are_same_view(state.tensor, tensor):
                    return identity_view(state)
                root = state.root
        return None if root is None else View(root, _refuse_untraced_view, None)


def _refuse_untraced_view(_: Value) -> Value:
    raise Untranslatable("a view that was made outside the trace")


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    dense = tensor.detach().cpu().to_dense()
    if dense.dtype == torch.bfloat16:  # NumPy has no such type of its own, so torch will not convert it.
        return dense.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return dense.numpy(force=True)
