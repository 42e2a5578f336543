"""Which term each tensor holds now, through views and in-place writes."""

from __future__ import annotations

import collections
import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import torch

from torchferry.capture.ir.builder import GraphBuilder, Untranslatable
from torchferry.capture.ir.dtypes import DTYPES
from torchferry.capture.ir.values import Dims, Value
from torchferry.compat import torch_private
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym
from torchferry.sources.snapshot import Snapshot

_SWEEP = 2**29  # bytes of new results after which those that nothing refers to are let go


@dataclass(eq=False)
class View:
    parent: TensorState
    #: The view's term from its parent's.
    read: Callable[[Value], Value]
    #: The parent's term after a write, from its old one and the view's new one. None leaves that to a scatter.
    write: Callable[[Value, Value], Value] | None
    #: Whether it is the same elements in the same order.
    is_reshape: bool = False


@dataclass(eq=False)
class TensorState:
    """One tensor. Without a term, it is a constant, and its real values are read whenever it is used."""

    tensor: torch.Tensor | None
    born: int
    term: Value | None = None
    view: View | None = None
    #: For a root, how often it was written to; for a view, its root's count when `value_of` was made.
    version: int = 0

    @property
    def root(self) -> TensorState:
        cell = self
        while cell.view is not None:
            cell = cell.view.parent
        return cell

    def lineage(self) -> list[TensorState]:
        return [self, *(self.view.parent.lineage() if self.view else [])]


@dataclass(eq=False)
class MayAlias:
    """`contiguous` and `reshape` copy a view at some sizes, and share its memory at others.

    That shows only if one side is written to and the other then read. The tests then become guards.
    """

    source: TensorState
    result: TensorState
    tests: list[Sym]
    written: set[bool] = field(default_factory=set)

    def side(self, cell: TensorState) -> bool | None:
        return True if self.result in cell.lineage() else False if cell.root is self.source.root else None


class AliasTracker:
    def __init__(
        self, builder: GraphBuilder, snapshot: Snapshot, names: dict[int, str], guard: Callable[[Sym], object]
    ) -> None:
        self.builder, self.snapshot, self.names, self._guard = builder, snapshot, names, guard
        self._doubts: dict[TensorState, list[MayAlias]] = collections.defaultdict(list)
        self.clock = itertools.count(1)
        #: The roots that were written to, in order.
        self.written: list[TensorState] = []
        self._cells: dict[int, TensorState] = {}
        self._owners: dict[int | None, TensorState] = {}
        self._fresh_bytes = 0

    def cell(self, tensor: torch.Tensor) -> TensorState:
        key = torch_private.tensor_identity(tensor)
        if key not in self._cells:
            self._cells[key] = TensorState(tensor, 0, view=self._unseen_view(tensor))
            self._cells[key].version = -1 if self._cells[key].view else 0
        return self._cells[key]

    def depends_on_inputs(self, tensor: torch.Tensor) -> bool:
        """Whether it depends on the inputs."""
        cell = self.cell(tensor)
        return cell.term is not None or cell.root.term is not None

    def value_of(self, tensor: torch.Tensor) -> Value:
        cell = self.cell(tensor)
        for doubt in self._doubts.get(cell.root, ()):
            if doubt.written - {doubt.side(cell)}:
                for test in doubt.tests:
                    self._guard(test)
        return self.read(cell)

    def depends_on_layout(self, tensor: torch.Tensor) -> list[Sym]:
        """Tests that decide whether a view is contiguous: which of its sizes are one, and which slices are whole."""
        steps = [cell for cell in self.cell(tensor).lineage() if cell.view and not cell.view.is_reshape]
        tests = [sym.eq(size, 1) for size in self.dims(tensor)] if steps else []
        for cell in steps:
            assert cell.view is not None
            own, whole = self.read(cell).dims, self.read(cell.view.parent).dims
            tests += [sym.eq(a, b) for a, b in zip(own, whole) if len(own) == len(whole) and a not in whole]
            tests += [sym.eq(size, 1) for size in whole if size not in own]
        return [test for test in dict.fromkeys(tests) if isinstance(test, Expr) and not test.data_dependent]

    def doubt(self, source: torch.Tensor, result: torch.Tensor, tests: list[Sym]) -> None:
        doubt = MayAlias(self.cell(source), self.cell(result), tests)
        for root in {doubt.source.root, doubt.result.root}:
            self._doubts[root].append(doubt)

    def dims(self, tensor: torch.Tensor) -> Dims:
        cell = self.cell(tensor)
        return (
            cell.term.dims if cell.term is not None else self.read(cell).dims if cell.root.term else tuple(tensor.shape)
        )

    def read(self, cell: TensorState) -> Value:
        if cell.view is not None and cell.version != cell.root.version and (cell.term or cell.root.term):
            cell.term, cell.version = cell.view.read(self.read(cell.view.parent)), cell.root.version
        if cell.term is not None:
            return cell.term
        assert cell.tensor is not None
        return self.constant(cell.tensor)

    def bind(self, tensor: torch.Tensor, term: Value | None, view: View | None = None) -> TensorState:
        """Notes a new tensor."""
        cell = self._cells[torch_private.tensor_identity(tensor)] = TensorState(tensor, next(self.clock), term, view)
        if view is not None:
            cell.version = cell.root.version
        elif tensor.layout == torch.strided:
            self._owners[torch_private.storage_identity(tensor)] = cell
            self._fresh_bytes += tensor.nbytes
        return cell

    def rebind(self, tensor: torch.Tensor, source: torch.Tensor) -> None:
        """For a tensor that is about to take on the memory and shape of another."""
        self.cell(tensor).tensor = tensor.detach()
        parent = self.cell(source)
        term = self.read(parent) if self.depends_on_inputs(source) else None
        self.bind(tensor, term, View(parent, lambda x: x, lambda _, new: new, is_reshape=True))

    def write(self, tensor: torch.Tensor, term: Value | None) -> None:
        """None is for a write that kept the tensor constant."""
        target = cell = self.cell(tensor)
        new = term
        while cell.view is not None and new is not None:
            old = self.read(cell.view.parent)
            new = cell.view.write(old, new) if cell.view.write else self._scatter(cell.view, old, new)
            new, cell = new if new.dims == old.dims else self.builder.with_dims(new, old.dims), cell.view.parent
        root = target.root
        root.term, root.version = new, root.version + 1
        target.term, target.version = term, root.version
        self._owners[torch_private.storage_identity(tensor)] = root
        self.written.append(root)
        for doubt in self._doubts.get(root, ()):
            doubt.written.add(bool(doubt.side(target)))

    def constant(self, tensor: torch.Tensor) -> Value:
        if tensor.dtype not in DTYPES:
            raise Untranslatable(f"a tensor of {tensor.dtype}")
        kept = self.snapshot.unchanged(tensor)
        if kept is not None and (raw := kept.as_bytes()) is not None:
            shared = raw.view(DTYPES[tensor.dtype].numpy()).reshape(tensor.shape)
            return self.builder.constant(shared, self.names.get(torch_private.tensor_identity(tensor)))
        source = (tensor if kept is None else kept.tensor).detach().cpu().to_dense()
        is_bfloat = source.dtype == torch.bfloat16
        array: np.ndarray = (
            source.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if is_bfloat else source.numpy(force=True)
        )
        return self.builder.constant(
            array, self.names.get(torch_private.tensor_identity(tensor)), lasting=kept is not None
        )

    def sweep(self) -> None:
        if self._fresh_bytes < _SWEEP:
            return
        self._fresh_bytes = 0
        for key, cell in reversed(list(self._cells.items())):
            # The two references are the cell's and the argument's.
            if (
                cell.term
                and cell.tensor is not None
                and sys.getrefcount(cell.tensor) <= 2
                and not torch_private.is_held_by_torch(cell.tensor)
            ):
                if cell.view is None:
                    self._owners.pop(torch_private.storage_identity(cell.tensor), None)
                cell.tensor = None
                del self._cells[key]

    def _scatter(self, view: View, old: Value, new: Value) -> Value:
        """Any view can be written to, by taking it of the parent's flat indices."""
        op = self.builder
        places = view.read(op.reshape(op.arange(sym.product(old.dims)), old.dims))
        flat = op.ScatterElements(op.reshape(old, [-1]), op.reshape(places, [-1]), op.reshape(new, [-1]))
        return op.reshape(flat, old.dims)

    def _unseen_view(self, tensor: torch.Tensor) -> View | None:
        """A tensor that no operator made may still share the memory of one that depends on the inputs."""
        owner = self._owners.get(torch_private.storage_identity(tensor))
        if (
            owner is None
            or owner.term is None
            or owner.tensor is None
            or not torch_private.shares_memory(owner.tensor, tensor)
        ):
            return None
        kin = [cell for cell in self._cells.values() if cell.root is owner and cell.tensor is not None]
        for cell in reversed(kin):
            if cell.tensor.dtype == tensor.dtype and cell.tensor.is_set_to(tensor):  # type: ignore[union-attr]
                return View(cell, lambda x: x, lambda _, new: new)

        def unknown(_: Value) -> Value:
            raise Untranslatable("a view that was made outside the recording")

        return View(owner, unknown, None)
