"""Joins the paths through each iteration of an unrolled loop, so that n iterations with a branch make n Ifs.

A mixture of experts cannot be a Loop, as each iteration calls another module:

    for index, expert in enumerate(self.experts):
        rows = torch.where(chosen == index)[0]
        if len(rows) == 0:
            continue
        out[rows] += expert(x[rows])

With 64 experts, that is 2**64 paths. So each iteration gets a call frame, and ends as a module call does (see
`tracer.join_points`): what it may have changed is replaced by placeholders, the *joins*, which all its paths share.
Here the one join is the content of `out`, which is later resolved to `If(len(rows) == 0, out, the updated out)`.

The path that skips an expert changes nothing, so it cannot tell what to join. The loop's `JoinPlan` does. A trace that
sees an iteration change something else widens the plan, and tracing starts again.

This module keeps this true: two paths through an iteration share their joins only if the rest of the program can see no
other difference. Any other change is part of the iteration's signature, so those paths stay apart.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.ir.values import JOIN, Node, ValueType
from torchferry.capture.loops import bounded_indices
from torchferry.capture.loops.changes import is_carryable
from torchferry.capture.loops.iterables import IndexedSequence
from torchferry.capture.loops.join_plans import JoinPlan, ListLayout, LocalState, SharedMemory
from torchferry.capture.loops.lists import LoopList, PackedItems, as_tensor
from torchferry.capture.loops.loop_driver import Iterations, LoopDriver
from torchferry.capture.loops.plans import Replan
from torchferry.capture.loops.reachable_state import is_within
from torchferry.capture.refusals import shared_list
from torchferry.capture.symbolic.guards import CallExit, CallFrame
from torchferry.capture.symbolic.sym_node import expression, numpy_type
from torchferry.capture.tracer.descriptions import Describer
from torchferry.capture.tracer.dispatch_mode import Recorder
from torchferry.capture.tracer.view_tree import TensorState
from torchferry.shapes.expr import is_data_dependent
from torchferry.sources.access_paths import ABSENT, AccessPath, as_source


class JoiningDriver(LoopDriver):
    """The driver of a loop that has a `JoinPlan`. A loop that can be a Loop, and has to be, is still captured."""

    def _sequence_to_capture(self, iterable: Any) -> IndexedSequence | None:
        assert self.recorder is not None
        self._candidates = bounded_indices.candidates(self.recorder, iterable)
        if self._candidates is not None:
            return None
        return super()._sequence_to_capture(iterable)

    def _run_unrolled(self, iterable: Any) -> Iterations:
        assert self.recorder is not None
        guards = self.recorder.guards
        plan = self.plans.joined[self.site]
        plan.live_out |= self.site.live_out
        temporaries = self.site.assigned - plan.live_out
        self.plans.deleted_temporaries |= dict.fromkeys(temporaries, plan)
        candidates: Iterable[Iterable[Any]] | None = self._candidates
        if candidates is None:
            candidates = ([item] for item in iterable)

        shared_memory: dict[AccessPath, SharedMemory] = {}
        self._request({}, temporaries)
        for candidate in candidates:
            frame = guards.enter(guards.frames[-1].module)
            frame.joined_iteration = frame.history
            iteration = _Iteration(self.recorder, plan, frame, self._local_state(temporaries), shared_memory)
            try:
                for item in candidate:
                    yield from self._iterate([item])
                assignments = iteration.join(self._local_state(temporaries)) if frame.has_guards else {}
            finally:
                guards.leave(frame)
            # If the body did not run, the function has not yet carried out the previous request.
            self._request(self.to_assign | assignments, temporaries)

    def _local_state(self, temporaries: frozenset[str]) -> LocalState:
        assert self.recorder is not None
        variables = {name: value for name, value in self._variables().items() if name not in temporaries}
        return LocalState(variables, self.frame, self.recorder.aliases.snapshot)


class _Iteration:
    """One iteration, from the state `before` it. The driver makes one for each, and calls `join` if it had a guard."""

    def __init__(
        self,
        recorder: Recorder,
        plan: JoinPlan,
        frame: CallFrame,
        before: LocalState,
        shared_memory: dict[AccessPath, SharedMemory],
    ) -> None:
        self.recorder = recorder
        self.aliases = recorder.aliases
        self.plan = plan
        self.frame = frame
        self.before = before
        self.shared_memory = shared_memory
        #: Identifies the iteration across traces. The frame's own history moves on with each guard.
        self.identity = frame.history
        self.start_time = next(self.aliases.clock)
        self.earlier_writes = len(self.aliases.written_roots)
        with recorder.untraced():
            self.entry_states = self._tensor_states()

    def join(self, after: LocalState) -> dict[str, Any]:
        """Puts joins into the state `after` the iteration. Returns what the function has to assign to its variables."""
        self.after = after
        with self.recorder.untraced():
            self._holders = collections.Counter(self._root_of(leaf) for leaf in after.leaves.values())
            self._appended = self._appended_items()
            self._widen_plan()
            variables = [path for path in self.plan.variables if self._can_join_variable(path)]
            roots = self._planned_roots()
            layouts = {path: self._fitting_layout(path) for path in self._appended}
            lists = {path: layout for path, layout in layouts.items() if layout is not None}
            others = self._describe_other_changes([*variables, *lists], roots)

        tensors = [as_tensor(after.leaves[path]) for path in variables]
        tensors += [root.tensor for root in roots]
        varying_axes = [self.plan.variables[path] for path in variables] + [set() for _ in roots]
        for path, layout in lists.items():
            tensors += layout.pack(self.recorder, self._appended[path])
            varying_axes += layout.varying_axes()
        with self.recorder.untraced():
            copies = iter(self._joined_copies(tensors, varying_axes, (*variables, *lists, others)))
            joined_variables = {path: next(copies) for path in variables}
            for root in roots:
                self.aliases.write(root.tensor, self.aliases.value_of(next(copies)))

        assignments: dict[str, Any] = {}
        for path, copy in joined_variables.items():
            assignments |= self._put_variable(path, copy)
        for path, layout in lists.items():
            assignments |= self._put_list(path, layout.unpack(copies, self._appended[path]))
        return assignments

    # What the iteration changed.

    def _root_of(self, leaf: Any) -> TensorState | None:
        if not isinstance(leaf, Tensor):
            return None
        return self.aliases.state_of(leaf).root

    def _tensor_states(self) -> list[TensorState]:
        """An older tensor gets another state if its shape is changed in place."""
        return [self.aliases.state_of(leaf) for leaf in self.before.leaves.values() if isinstance(leaf, Tensor)]

    def _changed_paths(self) -> list[AccessPath]:
        before = self.before.leaves
        after = self.after.leaves
        return [path for path in before | after if before.get(path, ABSENT) is not after.get(path, ABSENT)]

    def _written_roots(self) -> list[TensorState]:
        """The tensors from before the iteration that it wrote to."""
        roots = dict.fromkeys(self.aliases.written_roots[self.earlier_writes :])
        return [root for root in roots if root.created_at < self.start_time]

    def _appended_items(self) -> dict[AccessPath, list[Any]]:
        """For each list that has at most grown, and is still the same object, the new items."""
        appended = {}
        for path, old in self.before.lists.items():
            new = self.after.lists.get(path)
            if new is None or len(new) < len(old) or self.before.list_objects[path] is not self.after.get(path):
                continue
            if all(old_item is new_item for old_item, new_item in zip(old, new)):
                appended[path] = new[len(old) :]
        return appended

    def _is_new_and_unshared(self, tensor: Tensor) -> bool:
        """A join has memory of its own, so it would hide that the tensor is an alias of another."""
        root = self.aliases.state_of(tensor).root
        return root.created_at > self.start_time and self._holders[root] <= 1

    def _describe_other_changes(self, joined: list[AccessPath], roots: list[TensorState]) -> Hashable:
        """Describes each change that no join stands for."""
        aliases = self.aliases
        describer = Describer(lambda tensor: aliases.read(aliases.state_of(tensor)), self.frame.history)
        changed = [path for path in self._changed_paths() if not is_within(path, joined)]
        leaves = [(path, describer.describe(self.after.leaves[path])) for path in changed if path in self.after.leaves]
        writes = [aliases.read(root) for root in self._written_roots() if root not in roots]
        # The items of a plain list are leaves, but those of a `LoopList` are not.
        loop_lists = [path for path, items in self.before.list_objects.items() if isinstance(items, LoopList)]
        are_lists_alike = all(path in joined or self._appended.get(path) == [] for path in loop_lists)
        are_objects_alike = self.before.hidden_state == self.after.hidden_state
        is_described = are_lists_alike and are_objects_alike and self.entry_states == self._tensor_states()
        path_taken = None if is_described else self.frame.history
        assignments = describer.describe(aliases.change_watcher.changes())
        return tuple(changed), tuple(leaves), tuple(writes), assignments, path_taken

    # The plan.

    def _widen_plan(self) -> None:
        """Adds to the plan what the iteration changed and joins can stand for. Raises `Replan` if that is anything."""
        widened = [self._plan_variable(path) for path in self._changed_paths()]
        widened += [self._plan_write(root) for root in self._written_roots()]
        widened += [self._plan_list(path, items) for path, items in self._appended.items() if items]
        widened += [self._plan_counter(path) for path in self.plan.counters]
        if any(widened):
            raise Replan

    def _plan_variable(self, path: AccessPath) -> bool:
        if not self._can_join_variable(path):
            return False
        old = self.before.leaves[path]
        new = self.after.leaves[path]
        axes = set()
        if isinstance(new, Tensor):
            sizes = zip(self.aliases.dims(old), self.aliases.dims(new))
            axes = {axis for axis, (old_size, new_size) in enumerate(sizes) if old_size != new_size}
        elif not is_data_dependent(expression(new)):
            return self.plan.add_counter(path)
        return self.plan.add_variable(path, axes)

    def _plan_counter(self, path: AccessPath) -> bool:
        """A plain number is joined only once two paths disagree on it, since it may index a list of modules."""
        if not self._can_join_variable(path) or isinstance(self.after.leaves[path], Tensor):
            return False
        number = expression(self.after.leaves[path])
        first_seen = self.plan.counters[path].setdefault(self.identity, number)
        return first_seen != number and self.plan.add_variable(path, set())

    def _plan_write(self, root: TensorState) -> bool:
        paths = [path for path, leaf in self.before.leaves.items() if self._root_of(leaf) is root]
        if not paths or not self.plan.mutated.keys().isdisjoint(paths):
            return False
        self.plan.mutated[paths[0]] = None
        return True

    def _plan_list(self, path: AccessPath, items: list[Any]) -> bool:
        if not self.after.can_replace_list(path) or not is_carryable(items[0]):
            return False
        return self.plan.add_list(path, self.frame.module, ListLayout.of(self.aliases, items[0]))

    def _can_join_variable(self, path: AccessPath) -> bool:
        old = self.before.leaves.get(path)
        new = self.after.leaves.get(path)
        if not is_carryable(old) or not is_carryable(new):
            return False
        if not self.after.can_put(path) or isinstance(old, Tensor) != isinstance(new, Tensor):
            return False
        if not isinstance(new, Tensor):
            return _is_wide(old) and _is_wide(new)
        assert isinstance(old, Tensor)
        if (old.dtype, old.dim()) != (new.dtype, new.dim()):
            return False
        return new is old or self._is_new_and_unshared(new)

    def _planned_roots(self) -> list[Any]:
        roots = dict.fromkeys(self._root_of(self.before.leaves.get(path)) for path in self.plan.mutated)
        return [root for root in roots if root is not None and is_carryable(root.tensor)]

    def _fitting_layout(self, path: AccessPath) -> ListLayout | None:
        """How the list's new items are packed, or None if the list is not to be joined."""
        layout = self.plan.layout_of(path, self.frame.module)
        if layout is None:
            return None
        for item in self._appended[path]:
            if not is_carryable(item) or ListLayout.of(self.aliases, item) != layout:
                return None
            if isinstance(item, Tensor) and not self._is_new_and_unshared(item):
                return None
        return layout

    # The joins.

    def _joined_copies(self, tensors: list[Tensor], varying_axes: list[set[int]], changes: Hashable) -> list[Tensor]:
        """Ends the iteration's frame, and returns copies of the tensors that are bound to its joins."""
        results = [self.aliases.value_of(tensor) for tensor in tensors]
        types: list[ValueType] = []
        for result, axes in zip(results, varying_axes):
            types.append((result.dtype, tuple(None if axis in axes else size for axis, size in enumerate(result.dims))))
        signature = (changes, *types)
        joins = self.recorder.builder.intern_node((JOIN, self.identity, signature), Node(JOIN), types)
        self.frame.call_exit = CallExit(signature, results, joins)

        copies = [tensor.clone() for tensor in tensors]
        for copy, join, axes in zip(copies, joins, varying_axes):
            self.recorder.translator.apply_forced_sizes(join, copy)
            for axis in axes:
                self.recorder.guards.hints.known[join.dims[axis]] = copy.shape[axis]
            self.aliases.bind(copy, join)
        return copies

    def _put_variable(self, path: AccessPath, copy: Tensor) -> dict[str, Any]:
        old = self.before.leaves[path]
        if not isinstance(old, Tensor):
            return self.after.put(path, copy.item())
        with self.recorder.untraced():
            shared = self.shared_memory.setdefault(path, SharedMemory(self.aliases, self.plan))
            shared.add(old)
            shared.add(copy)
        return self.after.put(path, copy)

    def _put_list(self, path: AccessPath, packed: PackedItems) -> dict[str, Any]:
        segments = [*self.before.lists[path], packed]
        original = self.after.get(path)
        if isinstance(original, LoopList):
            original.segments = segments
            return {}
        # Whoever else holds the plain list will not see it grow. If an output depends on it, the conversion must fail.
        with self.recorder.untraced():
            error = shared_list(as_source(path), self.recorder.guards.current_origin())
            original[len(segments) - 1 :] = [self.recorder.refused(torch.zeros(()), (), error)]
        return self.after.put(path, LoopList(segments))


def _is_wide(number: Any) -> bool:
    """A joined number is one of Python's, which does not round or wrap around as a narrow NumPy scalar does."""
    dtype = numpy_type(number)
    return dtype is None or dtype.name in ("int64", "float64")
