"""The tree of the tensors that share one memory. `aliasing.py` explains it, and keeps it up to date."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from torchferry.capture.ir.values import Value
from torchferry.capture.tracer.operator_call import OperatorCall

#: The views in which one element of the parent can occur several times.
_OVERLAPPING_VIEWS = {"expand", "broadcast_to", "broadcast_tensors", "unfold", "as_strided"}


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
    #: Whether it has the parent's shape and strides.
    is_identity: bool = False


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
    #: The value that it was made with, which decided its strides. Later writes do not change those.
    first_value: Value | None = None
    #: A meta tensor with the sizes and strides of a released one, if a `MayAlias` may still have to be decided by them.
    released_layout: torch.Tensor | None = None

    @property
    def real_layout(self) -> torch.Tensor | None:
        """A tensor from which to read the sizes and strides that this one has in the trace."""
        return self.released_layout if self.tensor is None else self.tensor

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
    shows only if one side is written to and the other is then read, so only then does it become a guard.
    """

    source: TensorState
    result: TensorState
    #: The layout that `contiguous` was asked for. None for a reshape.
    memory_format: torch.memory_format | None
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


def view_across_overlaps(state: TensorState) -> View:
    """Returns the tensor's view, or if it lies within a view that repeats elements, one view for all those steps.

    After `y.expand(2, n)[0].zero_()`, writing the expanded tensor back whole would let its second row undo the write.
    """
    views = [ancestor.view for ancestor in state.lineage() if ancestor.view is not None]
    overlapping = [index for index, view in enumerate(views) if view.call and view.call.name in _OVERLAPPING_VIEWS]
    if not overlapping:
        return views[0]
    steps = views[: overlapping[-1] + 1]

    def read(value: Value) -> Value:
        for step in reversed(steps):
            value = step.read(value)
        return value

    return View(steps[-1].parent, read, None)


def identity_view(parent: TensorState, is_reshape: bool = False) -> View:
    return View(parent, read=lambda value: value, write=lambda old, new: new, is_reshape=is_reshape, is_identity=True)
