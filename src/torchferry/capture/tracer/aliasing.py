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
import enum
import functools
import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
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
from torchferry.capture.tracer.operator_call import OperatorCall
from torchferry.compat import autograd_private, torch_private
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym
from torchferry.sources.snapshot import Snapshot

#: A sweep visits every tracked tensor, so it waits until this many bytes of new results have piled up.
_BYTES_BETWEEN_SWEEPS = 2**29

#: A version that no root ever has, for a view whose value has yet to be computed.
_OUT_OF_DATE = -1


@dataclass(eq=False)
class View:
    """How a tensor is derived from its parent, whose memory it shares."""

    parent: TensorState
    #: Computes the view's value from the parent's.
    read: Callable[[Value], Value]
    #: Computes the parent's value after a write, from its old value and the view's new one. If this is None, a
    #: general scatter is used.
    write: Callable[[Value, Value], Value] | None
    #: Whether the view has all of the parent's elements, in the same order.
    is_reshape: bool = False
    #: The call that takes the view, with a placeholder for the parent. Its strides follow from that.
    call: OperatorCall | None = None


@dataclass(eq=False)
class TensorState:
    """What the `AliasTracker` knows about one tensor."""

    #: None once a sweep has released the tensor. The state lives on as the parent of its views.
    tensor: torch.Tensor | None
    #: The tick of `AliasTracker.clock` at which the tensor was made, or 0 if the trace did not see it being made.
    created_at: int
    #: None for a constant. A view's value may be out of date, so use `AliasTracker.read`.
    value: Value | None = None
    #: None for a root.
    view: View | None = None
    #: For a root, the number of writes to its memory. For a view, the root's version at which `value` was computed.
    version: int = 0

    @property
    def root(self) -> TensorState:
        """The state of the tensor that owns the memory."""
        state = self
        while state.view is not None:
            state = state.view.parent
        return state

    def lineage(self) -> list[TensorState]:
        """Returns this state, its parent, and so on up to the root."""
        if self.view is None:
            return [self]
        return [self, *self.view.parent.lineage()]


class _Side(enum.Enum):
    """One of the two groups of tensors that a `MayAlias` relates."""

    SOURCE = enum.auto()
    RESULT = enum.auto()


@dataclass(eq=False)
class MayAlias:
    """Two tensors that share memory at some sizes and not at others.

    For example, `y = x.t().contiguous()` is a copy in general, but it is a view of `x` if a size is 1. The difference
    shows only if one side is written to and the other is then read, so only then do the `tests` become guards.
    """

    source: TensorState
    result: TensorState
    #: The conditions on sizes that decide between a view and a copy.
    tests: list[Sym]
    written_sides: set[_Side] = field(default_factory=set)

    def note_write(self, state: TensorState) -> None:
        self.written_sides.add(self._side_of(state) or _Side.SOURCE)

    def affects_read_of(self, state: TensorState) -> bool:
        """Whether a side other than this tensor's has been written to."""
        return bool(self.written_sides - {self._side_of(state)})

    def _side_of(self, state: TensorState) -> _Side | None:
        if self.result in state.lineage():
            return _Side.RESULT
        if state.root is self.source.root:
            return _Side.SOURCE
        return None


class AliasTracker:
    """Maps the real tensors of one trace to graph values. The trace session makes a new one for each trace.

    `snapshot` holds copies of the model's weights, and `names` gives their names by tensor identity. `guard` adds a
    guard on a condition. The methods call torch, so they must run where the tracer's modes are off.
    """

    def __init__(
        self, builder: GraphBuilder, snapshot: Snapshot, names: dict[int, str], guard: Callable[[Sym], object]
    ) -> None:
        self.builder = builder
        self.snapshot = snapshot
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
                for test in may_alias.tests:
                    self._guard(test)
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
        state = TensorState(tensor, next(self.clock), value, view)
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
            view = state.view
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

    def contiguity_tests(self, tensor: torch.Tensor) -> list[Sym]:
        """Returns the tests that decide whether a view is contiguous: which sizes are 1, and which slices are whole.

        The list is empty for a root, and for a view that only reshapes one. Data-dependent tests are left out.
        """
        lineage = self.state_of(tensor).lineage()
        strided_views = [state for state in lineage if state.view is not None and not state.view.is_reshape]
        if not strided_views:
            return []

        tests = [sym.eq(size, 1) for size in self.dims(tensor)]
        for state in strided_views:
            assert state.view is not None
            view_dims = self.read(state).dims
            parent_dims = self.read(state.view.parent).dims
            if len(view_dims) == len(parent_dims):
                tests += [sym.eq(size, whole) for size, whole in zip(view_dims, parent_dims) if size not in parent_dims]
            tests += [sym.eq(size, 1) for size in parent_dims if size not in view_dims]
        return [test for test in dict.fromkeys(tests) if isinstance(test, Expr) and not test.data_dependent]

    def guard_on_sharing(self, tensor: torch.Tensor) -> None:
        """Adds the guards that decide which tensors share this one's memory."""
        for may_alias in self._may_aliases_by_root.get(self.state_of(tensor).root, ()):
            for test in may_alias.tests:
                self._guard(test)

    def note_may_alias(self, source: torch.Tensor, result: torch.Tensor, tests: list[Sym]) -> None:
        """Notes that the tests decide whether `result` is a view of `source` or a copy."""
        may_alias = MayAlias(self.state_of(source), self.state_of(result), tests)
        for root in {may_alias.source.root, may_alias.result.root}:
            self._may_aliases_by_root[root].append(may_alias)

    def watch(self, root: TensorState, watcher: Any) -> None:
        """Reports each read and write of the memory to an object that acts as a `MayAlias` does."""
        root.value = self.read(root)  # the reads of a constant would not be seen
        self._may_aliases_by_root[root].append(watcher)

    def sweep(self) -> None:
        """Releases the intermediate tensors that only the tracker still refers to, once enough have piled up."""
        if self._bytes_since_sweep < _BYTES_BETWEEN_SWEEPS:
            return
        self._bytes_since_sweep = 0
        # The newest go first, since a view holds on to the tensor that it was taken of.
        for key, state in reversed(list(self._states.items())):
            if state.value is None or state.tensor is None:
                continue
            # Two references are expected: the state's, and the argument of getrefcount. A variable would add one.
            if sys.getrefcount(state.tensor) > 2 or torch_private.is_held_by_torch(state.tensor):
                continue
            if state.view is None:
                self._roots_by_storage.pop(torch_private.storage_identity(state.tensor), None)
            state.tensor = None
            del self._states[key]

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


def identity_view(parent: TensorState, is_reshape: bool = False) -> View:
    return View(parent, read=lambda value: value, write=lambda old, new: new, is_reshape=is_reshape)


def _refuse_untraced_view(_: Value) -> Value:
    raise Untranslatable("a view that was made outside the trace")


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    dense = tensor.detach().cpu().to_dense()
    if dense.dtype == torch.bfloat16:  # NumPy has no such type of its own, so torch will not convert it.
        return dense.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return dense.numpy(force=True)
