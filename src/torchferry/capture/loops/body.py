"""Traces one iteration of a loop on placeholders, and builds the Loop node from it.

The model keeps its state in variables, attributes and lists, whereas a Loop takes a flat sequence of tensors. This
module converts between the two. The flat state is, in this order:

1. each loop-carried variable, with a Python number as a 0-d tensor;
2. each tensor that the iterations write to in place;
3. for each list that is carried, its items so far as one tensor, and then their number or, if ragged, sizes.

Scan outputs follow the state, as in ONNX. For this loop, the state is `[h, steps, buffer]` and the scan output is `h`:

    for t in range(n):
        h = cell(x[t], h)
        steps += 1
        buffer[t] = h
        outputs.append(h)

The state is replaced twice: by placeholders before the traced iteration, and by the Loop's results after the last
iteration. Each replacement has the real value of what it replaces, so the model computes what it would in a plain run.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture import refusals
from torchferry.capture.ir.builder import BOOL, INT64
from torchferry.capture.ir.dtypes import DTYPES
from torchferry.capture.ir.values import JOIN, Node, Value, ValueType, declared_dims
from torchferry.capture.loops.changes import TracedChanges, UntracedChanges, is_carryable
from torchferry.capture.loops.lists import (
    LoopList,
    PackedItems,
    as_block,
    as_tensor,
    real_items_of,
    segments_of,
    sizes_along,
    widened_type,
)
from torchferry.capture.loops.plans import AppendedList, CannotCaptureLoop, CarriedVariable, LoopPlan, LoopSite, Replan
from torchferry.capture.loops.reachable_state import ReachableState, is_within, leads_through_code
from torchferry.capture.symbolic.guards import CallExit
from torchferry.capture.symbolic.sym_node import expression
from torchferry.capture.tracer.dispatch_mode import Recorder
from torchferry.compat import autograd_private
from torchferry.sources.access_paths import AccessPath, as_source

#: Values that the loop's function has to assign to its own variables, by name.
Assignments = dict[str, Any]
#: The items that were appended to each list.
AppendedItems = dict[AccessPath, list[Any]]

#: The signature of an iteration's `CallExit`. It is the same on every path, so all paths join at the end of the body.
_END_OF_ITERATION = "iteration"


class LoopBody:
    """Builds the Loop for one run of a loop.

    The `LoopDriver` owns it, and calls `traced_iteration`, `end_iteration`, `restore_plain_lists` and `finish`, in that
    order. `entry` is the state after the peeled iterations. `trip_count` is None if the items have no end.
    """

    def __init__(
        self, recorder: Recorder, site: LoopSite, plan: LoopPlan, entry: ReachableState, trip_count: Any
    ) -> None:
        self.recorder = recorder
        self.site = site
        self.plan = plan
        self.entry = entry
        self.trip_count = trip_count
        self._carry_live_out_variables()
        self._require_no_variable_aliases_mutated()
        self._original_lists = {path: entry.get(path) for path in plan.lists}
        #: What each list held on entry. Only what the loop appends goes through the Loop.
        self._prefixes = {path: segments_of(items) for path, items in self._original_lists.items()}
        self._carried_lists = {path: planned for path, planned in plan.lists.items() if planned.is_carried}
        self._scan_lists = [path for path in plan.lists if path not in self._carried_lists]
        self._mutated_roots = self._find_mutated_roots()
        #: The packed items of each list, as they were last put into the model's state.
        self._packed: dict[AccessPath, PackedItems] = {}

    def _carry_live_out_variables(self) -> None:
        """Plans to carry each tensor and number that a live-out variable leads to, whether or not it changes."""
        plan = self.plan
        for path, leaf in self.entry.leaves.items():
            if path[0] not in plan.live_out or not is_carryable(leaf) or leads_through_code(path):
                continue
            if not is_within(path, [*plan.lists, *plan.mutated]):
                plan.variables.setdefault(path, CarriedVariable())

    def _require_no_variable_aliases_mutated(self) -> None:
        """Peels an iteration if a loop-carried variable starts as an alias of a tensor that is written to."""
        plan = self.plan
        roots = {}
        with self.recorder.untraced():
            for path in (*plan.variables, *plan.mutated):
                value = self.entry.get(path)
                if isinstance(value, Tensor):
                    roots[path] = self.recorder.aliases.state_of(value).root
        for path in plan.variables:
            if path in roots and any(roots[path] is roots[mutated] for mutated in plan.mutated):
                raise plan.peel_another(
                    f"`{as_source(path)}` shares its memory with a tensor that the iterations write to"
                )

    def _find_mutated_roots(self) -> list[Tensor]:
        """The tensors that own the memory which is written to. They are carried whole, so that all views follow."""
        with self.recorder.untraced():
            roots = [self.recorder.aliases.state_of(self.entry.get(path)).root.tensor for path in self.plan.mutated]
        if any(root is None for root in roots):
            raise CannotCaptureLoop("it writes to a view of a tensor that is gone")
        return roots

    @contextlib.contextmanager
    def traced_iteration(self) -> Iterator[tuple[Any, Assignments]]:
        """Puts placeholders into the model's state, and gives the symbolic index of the iteration.

        The block runs in a call frame of its own, so a branch inside it becomes an If inside the body.
        """
        guards = self.recorder.guards
        aliases = self.recorder.aliases
        nothing_appended: AppendedItems = {path: [] for path in self._carried_lists}
        state = self._flatten(self.entry, nothing_appended, earlier={})
        self._earlier_passes = self.recorder.accumulating_passes
        self._require_no_gradient(state)
        with self.recorder.untraced():
            self._initial_values = [aliases.value_of(tensor) for tensor in state]
            key = (self.site, guards.frames[-1].history, guards.frames[-1].call_count, *self._initial_values)
            self._body_inputs = self.recorder.builder.loop_body_inputs(key, self._state_types())
            self._start_time = next(aliases.clock)
        index, *placeholders = self._bound_copies([torch.tensor(0), *state], self._body_inputs)
        self._frame = guards.enter(guards.frames[-1].module, self._body_inputs[0])
        try:
            assignments = self._unflatten(self.entry, placeholders, appended={})
            self._earlier_writes = len(aliases.written_roots)
            self._before_iteration = ReachableState(self.entry.variables, self.entry.frame, aliases.snapshot)
            yield index.item(), assignments
        finally:
            guards.leave(self._frame)

    def end_iteration(self, after: ReachableState, continues: bool | Tensor) -> None:
        """Checks the traced iteration against the plan, and takes the outputs of the body from the state `after` it."""
        aliases = self.recorder.aliases
        changes = TracedChanges(self.plan, self._before_iteration, after, aliases, self._start_time)
        with self.recorder.untraced():
            changes.check(aliases.written_roots[self._earlier_writes :], self._mutated_roots)
        self._after_iteration = after
        self._appended = {path: changes.appended(path) for path in self.plan.lists}
        state = self._flatten(after, self._appended, earlier=self._packed)
        scan_items = [as_tensor(self._appended[path][0]) for path in self._scan_lists]
        condition = as_tensor(continues)
        self._require_no_gradient([*state, *scan_items])
        with self.recorder.untraced():
            outputs = [aliases.value_of(tensor) for tensor in [condition, *state, *scan_items]]
        if self._frame.has_guards:
            self._body_outputs = self._join_placeholders(outputs)
            self._frame.call_exit = CallExit(_END_OF_ITERATION, outputs, self._body_outputs)
        else:
            self._body_outputs = outputs
            self._frame.call_exit = CallExit(_END_OF_ITERATION)

    def _require_no_gradient(self, tensors: Sequence[Tensor]) -> None:
        """A Loop has no backward pass, so a gradient has to begin and end within one iteration."""
        if autograd_private.is_inside_transform():
            raise CannotCaptureLoop("it runs inside a transform of torch.func")
        if self.recorder.uses_autograd and any(tensor.requires_grad for tensor in tensors):
            raise CannotCaptureLoop("a gradient can flow from one iteration to the next, or out of the loop")
        if self.recorder.accumulating_passes != self._earlier_passes:
            raise CannotCaptureLoop("its iterations add to `.grad`")

    def restore_plain_lists(self, after: ReachableState) -> Assignments:
        """Replaces each `LoopList` by a plain list of its real items, for the untraced iterations."""
        assignments: Assignments = {}
        for path, prefix in self._prefixes.items():
            segments = self.plan.lists[path].joined(prefix, self._appended[path])
            assignments |= after.put(path, real_items_of(segments))
        return assignments

    def repeat_scan_items(self, state: ReachableState, count: int) -> None:
        """Stands in for `count` untraced iterations, by giving each scan output the length that it would have."""
        for path in self._scan_lists:
            items = state.get(path)
            items[:] = self.plan.lists[path].joined(items, self._appended[path] * count)

    def finish(self, final: ReachableState, iterations: int) -> Assignments:
        """Builds the Loop, and puts its results into the `final` state. `iterations` includes the traced one."""
        appended = {
            path: self.plan.lists[path].added(final.get(path), len(real_items_of(prefix)))
            for path, prefix in self._prefixes.items()
        }
        with self.recorder.paused():
            UntracedChanges(self.plan, self._after_iteration, final).check(appended, iterations)
            real_results = self._flatten(final, appended, earlier={})
            for path in self._scan_lists:
                real_results.append(torch.stack([as_tensor(item) for item in appended[path]]))
        values = self._build_loop()
        with self.recorder.untraced():
            real_results = [tensor.clone() for tensor in real_results]
            for value, tensor in zip(values, real_results):
                self.recorder.translator.apply_forced_sizes(value, tensor)
        results = self._bound_copies(real_results, values)
        assignments = self._unflatten(final, results, appended)
        self._poison_original_lists()
        return assignments

    def _build_loop(self) -> list[Value]:
        op = self.recorder.builder
        trip_count = expression(self.trip_count)
        scan_length = None if self.site.can_exit_early else trip_count
        with self.recorder.untraced():
            max_trip_count = None if trip_count is None else op.literal(trip_count, INT64)
            return op.loop(max_trip_count, self._body_inputs, self._initial_values, self._body_outputs, scan_length)

    def _poison_original_lists(self) -> None:
        """Appends a refused value to each list that a `LoopList` replaced.

        Whoever else holds such a list has not seen it grow. If an output depends on it, the conversion has to fail.
        """
        for path, original in self._original_lists.items():
            with self.recorder.untraced():
                error = refusals.shared_list(as_source(path), self.recorder.guards.current_origin())
                original.append(self.recorder.refused(torch.zeros(()), (), error))

    def _state_types(self) -> list[ValueType]:
        """The types of the flat state inside the body, with None for each size that changes between iterations."""
        varying_axes = [variable.varying_axes for variable in self.plan.variables.values()]
        varying_axes += [set() for _ in self._mutated_roots]
        for planned in self._carried_lists.values():
            varying_axes.append({planned.ragged_axis or 0})
            varying_axes.append(set() if planned.ragged_axis is None else {0})  # their number, or their sizes
        types: list[ValueType] = []
        for value, axes in zip(self._initial_values, varying_axes):
            dims = tuple(None if axis in axes else size for axis, size in enumerate(value.dims))
            types.append((value.dtype, dims))
        return types

    def _join_placeholders(self, outputs: Sequence[Value]) -> list[Value]:
        """Placeholders for the outputs of a body that has branches. Merging the paths later resolves them."""
        index, *state = self._body_inputs
        scan_items = outputs[1 + len(state) :]
        types: list[ValueType] = [(BOOL, ())]
        types += [(value.dtype, declared_dims(value)) for value in state]
        types += [(value.dtype, value.dims) for value in scan_items]
        return self.recorder.builder.intern_node((JOIN, index, *types), Node(JOIN), types)

    def _bound_copies(self, tensors: Sequence[Tensor], values: Sequence[Value]) -> list[Tensor]:
        """Copies of the real tensors, which the tracer takes to be the given graph values."""
        with self.recorder.untraced():
            copies = [tensor.clone() for tensor in tensors]
            for copy, value in zip(copies, values):
                assert DTYPES[copy.dtype] == value.dtype
                for size, real_size, declared in zip(value.dims, copy.shape, declared_dims(value)):
                    if declared is None:
                        self.recorder.guards.hints.known[size] = real_size
                self.recorder.aliases.bind(copy, value)
        return copies

    def _flatten(
        self, state: ReachableState, appended: AppendedItems, earlier: dict[AccessPath, PackedItems]
    ) -> list[Tensor]:
        """The flat state. A carried list is its `earlier` items, if it has any, followed by the `appended` ones."""
        tensors = []
        for path, variable in self.plan.variables.items():
            value = state.get(path)
            if not isinstance(value, Tensor):
                variable.number_type = widened_type(variable.number_type, value)
            tensors.append(as_tensor(value, variable.number_type))
        tensors += self._mutated_roots
        for path, planned in self._carried_lists.items():
            tensors += self._flatten_list(planned, earlier.get(path), appended[path])
        return tensors

    def _flatten_list(self, planned: AppendedList, earlier: PackedItems | None, items: list[Any]) -> list[Tensor]:
        """The two entries that a carried list has in the flat state: its items as one tensor, and their number.

        For ragged items the second is the vector of their sizes.
        """
        count = LoopList(items).length()
        if planned.ragged_axis is None:
            items = [as_block(item) for item in items]
        if earlier is None:
            earlier_tensor = self._empty_list_tensor(planned)
            earlier_length = 0
        else:
            earlier_tensor = earlier.tensor
            earlier_length = earlier.length
        tensor = torch.cat([earlier_tensor, *items], planned.ragged_axis or 0)
        if planned.ragged_axis is None:
            return [tensor, as_tensor(earlier_length + count)]
        sizes = sizes_along(items, planned.ragged_axis)
        if earlier is not None and earlier.sizes is not None:
            sizes = torch.cat([earlier.sizes, sizes])
        return [tensor, sizes]

    def _empty_list_tensor(self, planned: AppendedList) -> Tensor:
        sizes = [0 if size is None else self.recorder.symbolic_number(size) for size in planned.item_dims]
        if planned.ragged_axis is None:
            sizes.insert(0, 0)
        return torch.zeros(sizes, dtype=planned.dtype)

    def _unflatten(self, state: ReachableState, tensors: Sequence[Tensor], appended: AppendedItems) -> Assignments:
        """Puts a flat state where the model's code finds it. This is the inverse of `_flatten`.

        After the loop, `tensors` ends with the scan outputs, and `appended` has the real items of every list. Before
        the traced iteration there are neither.
        """
        aliases = self.recorder.aliases
        remaining = iter(tensors)
        assignments: Assignments = {}
        for path in self.plan.variables:
            tensor = next(remaining)
            is_tensor = isinstance(state.get(path), Tensor)
            assignments |= state.put(path, tensor if is_tensor else tensor.item())
        for root in self._mutated_roots:
            with self.recorder.untraced():
                aliases.write(root, aliases.value_of(next(remaining)))
        return assignments | self._unflatten_lists(state, remaining, appended)

    def _unflatten_lists(
        self, state: ReachableState, remaining: Iterator[Tensor], appended: AppendedItems
    ) -> Assignments:
        self._packed = {}
        for path, planned in self._carried_lists.items():
            tensor = next(remaining)
            sizes = next(remaining)
            real_items = appended.get(path, [])
            if planned.ragged_axis is None:
                self._packed[path] = PackedItems(tensor, None, tensor.shape[0], real_items, planned.holds_numbers)
            else:
                self._packed[path] = PackedItems(tensor, planned.ragged_axis, sizes.shape[0], real_items, False, sizes)
        assignments: Assignments = {}
        for path, planned in self.plan.lists.items():
            if path not in self._carried_lists:
                tensor = next(remaining, torch.zeros(0))  # inside the body, a scan output has no value
                real_items = appended.get(path, [])
                self._packed[path] = PackedItems(tensor, None, tensor.shape[0], real_items, planned.holds_numbers)
            packed = self._packed[path].reversed() if planned.grows_at_front else self._packed[path]
            loop_list = LoopList(planned.joined(self._prefixes[path], [packed]))
            is_inside_body = not appended
            if is_inside_body and not planned.is_carried:
                loop_list.on_read = functools.partial(_replan_as_carried, planned)
            assignments |= state.put(path, loop_list)
        return assignments


def _replan_as_carried(planned: AppendedList) -> None:
    """A body cannot read a scan output, so a list that it reads has to be carried."""
    planned.is_carried = True
    raise Replan
