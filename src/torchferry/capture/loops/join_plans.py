"""What `joined_iterations` needs to know about a loop: which places to join, and how a list's new items are packed.

Unlike the plan of a Loop, a `JoinPlan` serves every time that the model reaches the loop. So a model with 24 layers of
experts learns it once, in the first layer.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchferry.capture.loops.lists import NUMBER_DTYPES, LoopList, PackedItems, as_tensor, sizes_along
from torchferry.capture.loops.plans import LoopPlans, Replan, ragged_axis_in
from torchferry.capture.loops.reachable_state import ReachableState, leads_through_code
from torchferry.capture.symbolic import python_data
from torchferry.capture.tracer.aliasing import AliasTracker
from torchferry.capture.tracer.dispatch_mode import Recorder
from torchferry.capture.tracer.view_tree import TensorState
from torchferry.shapes.expr import Sym, is_data_dependent
from torchferry.sources.access_paths import AccessPath, Global


class ListLayout(NamedTuple):
    """The type of the items that the iterations append to a list."""

    dtype: torch.dtype
    #: The sizes of an item. The first that depends on data is None, as the items may differ there.
    item_dims: tuple[Sym, ...]
    holds_numbers: bool

    @classmethod
    def of(cls, aliases: AliasTracker, item: Any) -> ListLayout:
        if not isinstance(item, Tensor):
            return cls(NUMBER_DTYPES[item.__class__], (), holds_numbers=True)
        dims = list(aliases.dims(item))
        for axis, size in enumerate(dims):
            if is_data_dependent(size):
                dims[axis] = None
                break
        return cls(item.dtype, tuple(dims), holds_numbers=False)

    @property
    def ragged_axis(self) -> int | None:
        return ragged_axis_in(self.item_dims)

    def pack(self, recorder: Recorder, items: list[Any]) -> list[Tensor]:
        """Any number of items as one tensor. If they are ragged, their sizes follow as a second."""
        axis = self.ragged_axis
        shape = [0 if size is None else recorder.symbolic_number(size) for size in self.item_dims]
        if axis is None and items:
            return [torch.stack([as_tensor(item) for item in items])]
        if axis is None:
            return [torch.zeros([0, *shape], dtype=self.dtype)]
        sizes = sizes_along(items, axis)
        return [torch.cat(items or [torch.zeros(shape, dtype=self.dtype)], axis), sizes]

    def varying_axes(self) -> list[set[int]]:
        """For each tensor that `pack` returns, the axes on which the paths differ."""
        if self.ragged_axis is None:
            return [{0}]
        return [{self.ragged_axis}, {0}]

    def unpack(self, tensors: Iterator[Tensor], real_items: list[Any]) -> PackedItems:
        """The inverse of `pack`, which takes its tensors from an iterator."""
        tensor = next(tensors)
        if self.ragged_axis is None:
            return PackedItems(tensor, None, tensor.shape[0], real_items, self.holds_numbers)
        sizes = next(tensors)
        return PackedItems(tensor, self.ragged_axis, sizes.shape[0], real_items, self.holds_numbers, sizes)


class JoinPlan:
    """The places that the iterations of one loop change. `LoopPlans` owns it. `add_*` say whether it has grown."""

    def __init__(self, owner: LoopPlans) -> None:
        self.owner = owner
        #: The variables that outlive an iteration.
        self.live_out: set[str] = set()
        #: The tensors and numbers that are assigned, each with the axes on which its size changes.
        self.variables: dict[AccessPath, set[int]] = {}
        #: The plain numbers that are assigned, each with the value that the first path through an iteration left.
        self.counters: dict[AccessPath, dict[int, Sym]] = {}
        #: The tensors that are written to in place, in order.
        self.mutated: dict[AccessPath, None] = {}
        #: The lists that are appended to, by their path and the module. The first layout also serves under None.
        self._layouts: dict[tuple[AccessPath, str | None], ListLayout] = {}

    def add_variable(self, path: AccessPath, varying_axes: set[int]) -> bool:
        if path in self.variables and varying_axes <= self.variables[path]:
            return False
        self.variables[path] = self.variables.get(path, set()) | varying_axes
        return True

    def add_counter(self, path: AccessPath) -> bool:
        if path in self.counters:
            return False
        self.counters[path] = {}
        return True

    def add_list(self, path: AccessPath, module: str, layout: ListLayout) -> bool:
        """A module keeps the first layout that it shows."""
        earlier = self.layout_of(path, module)
        self._layouts.setdefault((path, None), layout)
        self._layouts.setdefault((path, module), layout)
        return self.layout_of(path, module) != earlier

    def layout_of(self, path: AccessPath, module: str) -> ListLayout | None:
        return self._layouts.get((path, module), self._layouts.get((path, None)))


class LocalState(ReachableState):
    """What a function's variables lead to, short of the modules.

    A walk of the whole model in each iteration would take time quadratic in the experts. The model's own snapshot
    tells quickly what has changed there.
    """

    def _is_open(self, kind: type) -> bool:
        return not issubclass(kind, torch.nn.Module) and super()._is_open(kind)

    def _add_code(self) -> None:
        """The model's snapshot has the globals too."""

    def _collect(self) -> None:
        super()._collect()
        self.list_objects = {path: self.get(path) for path in self.lists}
        #: What can change in place with no operator seen. Reading the items of a lazy list adds a guard only once.
        self.hidden_state = {path: state for path, state in self.fingerprints.items() if state is not None}
        for path, leaf in self.leaves.items():
            if isinstance(leaf, python_data.LazyList):
                self.hidden_state[path] = leaf.is_lazy

    def can_replace_list(self, path: AccessPath) -> bool:
        items = self.get(path)
        if isinstance(items, LoopList):
            return items.is_lazy
        return self.can_put(path) and not isinstance(path[0], Global) and not leads_through_code(path)


class SharedMemory:
    """The tensors that one joined variable has held. On a path that skips the iterations between them, they are one.

    The joins are copies. So if one of these is written to and another is then read, the graph might miss the write.
    The model is then traced without any joined loop.
    """

    def __init__(self, aliases: AliasTracker, plan: JoinPlan) -> None:
        self._aliases = aliases
        self._plan = plan
        self._roots: set[TensorState] = set()
        self._stale: set[TensorState] = set()

    def add(self, tensor: Tensor) -> None:
        root = self._aliases.state_of(tensor).root
        if root not in self._roots:
            self._roots.add(root)
            self._aliases.watch(root, self)

    def note_write(self, state: TensorState) -> None:
        self._stale |= self._roots - {state.root}

    def affects_read_of(self, state: TensorState) -> bool:
        if state.root in self._stale:
            self._plan.owner.stop_joining()
            raise Replan
        return False
