"""Finds the state that no plain run gives away, by tracing a later call beside a first one.

    if self.last is not None and x.max() > 50:      # a first call never gets to the second test
        return self.last
    self.last = x

Every call on ordinary inputs gives the outputs of a first call here, and capture, which starts from the snapshot, sees
no branch. So `self.last` would pass for a result that is never read, and a flag in its place for a cache. But a place
may be left out of the file only if a call computes the same with what earlier calls have left there. Two traces show
that for all values of the inputs:

- at fixed sizes, where a cache's tensors are the same constants whether they are made or found;
- at dynamic sizes, with the caches emptied again, as a filled one holds the sizes of one call only.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from torchferry.capture.ir.values import CONSTANT, INPUT, Value, operands, subgraph_results, topological_order
from torchferry.capture.loops.plans import Replan
from torchferry.capture.trace import Trace
from torchferry.capture.trace_session import TraceOptions, TraceSession
from torchferry.core.arrays import Feed
from torchferry.core.errors import ConversionError
from torchferry.shapes.axes import Axes
from torchferry.shapes.expr import Expr
from torchferry.sources import pytree
from torchferry.sources.access_paths import ABSENT, Attribute, Global
from torchferry.sources.saved_state import SavedContainer, SavedFields, SavedOpaque, SavedTensor
from torchferry.sources.snapshot import Place
from torchferry.state.step_model import StepModel
from torchferry.verification import state_reads
from torchferry.verification.model_state import differ

#: Each of these attempts learns something about one of the model's loops.
_MOST_REPLANS = 16


class LaterCalls:
    """Examines the `places` that are about to be left out of a file. `feeds` has an input for each traced path.

    Those among the `suspects` are known to be no caches.
    """

    def __init__(
        self,
        step: StepModel,
        options: TraceOptions,
        feeds: Sequence[Feed],
        places: Mapping[str, Place],
        suspects: Collection[str],
    ) -> None:
        self._step = step
        self._options = replace(options, branch_on_size_one=())
        self._feeds = feeds
        self._places = places
        self._suspects = suspects

    def find_state(self) -> list[str]:
        """Returns the names of some of the places that are state, if any is."""
        for feed in self._feeds:
            causes = self._causes_of_difference(feed, [feed], Axes(), caches=())
            if causes:
                return causes
        if not self._step.axes.example and len(self._feeds) == 1:
            return []
        caches = self._caches()
        if len(caches) == len(self._places):
            return []
        for feed in self._feeds:
            earlier = [feed, *(other for other in self._feeds if other is not feed)]
            causes = self._remembered_sizes(feed, caches)
            causes = causes or self._causes_of_difference(feed, earlier, self._step.axes, caches)
            if causes:
                return causes
        return []

    def _causes_of_difference(
        self, feed: Feed, earlier: Sequence[Feed], axes: Axes, caches: Collection[str]
    ) -> list[str]:
        """Empty if a call after the `earlier` ones is like a first. If no one variable is to blame, then all are."""
        step = _StepAfterCalls(self._step, feed)
        session = TraceSession(step, axes, self._options)

        def computation_without(names: Collection[str]) -> list[Any] | None:
            step.earlier_calls = earlier
            step.rewound = [self._places[name] for name in names]
            return _trace_and_describe(session, feed)

        later_call = computation_without(caches)
        step.earlier_calls = ()
        first_call = _trace_and_describe(session, feed)
        if first_call is not None and later_call == first_call:
            return []
        by_variable = collections.defaultdict(list)
        for name, place in self._places.items():
            if name not in caches:
                by_variable[place.variable].append(name)
        for names in by_variable.values():
            if first_call is not None and computation_without([*caches, *names]) == first_call:
                return names
        return [name for name in self._places if name not in caches]

    def _remembered_sizes(self, feed: Feed, caches: Collection[str]) -> list[str]:
        """The other places from which a call reads a number, as in `self.longest = max(self.longest, n)`.

        A trace would stand for only one of the values that the sizes of earlier calls can leave there.
        """
        if not self._step.own.axes.example:
            return []
        with self._step.isolated_run():
            state_reads.call(self._step, feed)
            with_numbers = {
                name: place
                for name, place in self._places.items()
                if name not in caches and any(type(leaf) in (int, float) for leaf in self._leaves(name))
            }
        read = state_reads.read_places(self._step, feed, with_numbers)
        return [name for name in with_numbers if name in read]

    def _caches(self) -> set[str]:
        """The places that hold a cache's tensors or entries, and those without which a call cannot use them."""
        candidates = [name for name in self._places if name not in self._suspects]
        stores = {name for name in candidates if _is_entry_by_size(self._places[name])}
        for feed in self._feeds:
            with self._step.isolated_run():
                state_reads.call(self._step, feed)
                stores |= {name for name in candidates if self._tensors_in(name)}
        if not stores:
            return set()
        caches = set(stores)
        for feed in self._feeds:
            outputs, refilled = self._second_call(feed, stores, rewound=None)
            for name in set(candidates) - caches:
                other_outputs, also_refilled = self._second_call(feed, stores, rewound=name)
                if also_refilled != refilled or differ(other_outputs, outputs):
                    caches.add(name)
        return caches

    def _second_call(self, feed: Feed, stores: Collection[str], rewound: str | None) -> tuple[Any, set[str]]:
        """Returns its outputs, and the stores in which it puts new tensors. One place may be put back before it."""
        with self._step.isolated_run():
            rewind = rewinder(self._places[rewound]) if rewound else lambda: None
            state_reads.call(self._step, feed)
            rewind()
            before = {name: self._tensors_in(name) for name in stores}
            outputs = state_reads.call(self._step, feed)
            return outputs, {name for name in stores if self._tensors_in(name).keys() != before[name].keys()}

    def _tensors_in(self, name: str) -> dict[int, Any]:
        """The tensors and NumPy arrays, by their `id`."""
        return {id(leaf): leaf for leaf in self._leaves(name) if pytree.is_array(leaf)}

    def _leaves(self, name: str) -> Iterator[Any]:
        return self._step.snapshot.leaves_at(self._places[name])


class _StepAfterCalls(StepModel):
    """A step whose runs start after `earlier_calls`, with the `rewound` places as they were before those."""

    def __init__(self, step: StepModel, example: Feed) -> None:
        vars(self).update(vars(step))
        self.example = example
        self.traced_calls = []
        self.earlier_calls: Sequence[Feed] = ()
        self.rewound: Sequence[Place] = ()

    @contextlib.contextmanager
    def isolated_run(self) -> Iterator[None]:
        with super().isolated_run():
            rewinders = [rewinder(place) for place in self.rewound]
            for feed in self.earlier_calls:
                state_reads.call(self, feed)
            for rewind in rewinders:
                rewind()
            yield


def rewinder(place: Place) -> Callable[[], object]:
    """Returns a function that gives a place the contents that it has now."""
    if place.step is not ABSENT:
        return SavedFields(place.path, place.holder, [place.step].copy).restore
    if isinstance(place.holder, torch.Tensor):
        return SavedTensor(place.path, place.holder).restore
    if isinstance(place.holder, list | set | collections.deque):
        return SavedContainer(place.path, place.holder).restore
    return SavedOpaque(place.path, place.holder).restore


def _is_entry_by_size(place: Place) -> bool:
    """An entry under a fixed word is like an attribute, and not like `self.grids[h, w]`."""
    return place.step is not ABSENT and not isinstance(place.path[-1], Attribute | Global | str)


def _trace_and_describe(session: TraceSession, feed: Feed) -> list[Any] | None:
    """None if the call fails, or cannot be traced."""
    for _ in range(_MOST_REPLANS):
        try:
            trace = session.trace(feed, runs_untraced=True)
        except Replan:
            continue
        except ConversionError:
            return None
        return _describe(trace) if trace.error is None else None
    return None


def _describe(trace: Trace) -> list[Any]:
    """A list that is equal for two traces of one session if they test and compute the same.

    Their values need not be the same objects, as a join or a loop is also identified by what the model holds there.
    """
    resolve = trace.resolver()
    positions: dict[Any, int] = {}
    description: list[Any] = []

    def describe(part: Any) -> Any:
        if isinstance(part, Expr):
            return part.op, *map(describe, part.args)
        if isinstance(part, list | tuple):
            return tuple(map(describe, part))
        if not isinstance(part, Value):
            return repr(part)
        value = resolve(part)
        if value.node not in positions:
            add_nodes(value)
        return positions[value.node], value.node.outputs.index(value)

    def add_nodes(root: Value) -> None:
        for node in topological_order([root], resolve):
            if node in positions:
                continue
            positions[node] = len(positions)
            if node.op in (CONSTANT, INPUT):
                description.append(node)
                continue
            sources = describe([*operands(node), *subgraph_results(node)])
            description.append((node.op, sources, describe([*node.attrs.items()]), describe(node.outputs[0].as_list())))

    tests = [(describe(guard.expression), guard.value) for guard in trace.guards()]
    outputs = describe(trace.outputs)
    return [tests, outputs, description]
