"""Finds all of a model's state, and captures the step that carries it.

No number of calls shows all the state, as the 1000th may be the first to keep something. But a counter that has been
lifted is an input, so both sides of `if self.calls == 1000:` are traced, and the trace shows what that call writes.
So this is repeated until nothing changes:

1. Watch the lifted places in plain runs, and choose a layout for them.
2. Capture the step. If some path leaves a state that the layout cannot hold, widen the layout and capture again.
3. If some path keeps state in another place, lift that too, and start again.

Invariant: in the end, every path from every state of the layout leads to a state of the layout, and all else that a
path writes is a cache or is never read. As a last check the model runs on by itself, and must give the step's outputs.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Mapping
from dataclasses import replace

from torchferry.capture import model_capture
from torchferry.capture.trace_session import TraceOptions
from torchferry.core.arrays import Feed
from torchferry.core.errors import ConversionError, InputRejected, list_briefly
from torchferry.core.interface import Limit
from torchferry.shapes import expr
from torchferry.shapes.axes import Axes, range_limits
from torchferry.sources import access_paths
from torchferry.sources.access_paths import AccessPath
from torchferry.sources.bound_model import BoundModel
from torchferry.sources.snapshot import Place
from torchferry.state import arguments, sequences
from torchferry.state.arguments import ModelWithState
from torchferry.state.forms import Remedies
from torchferry.state.growing_lists import NeedsSingleItems
from torchferry.state.layout import Layout
from torchferry.state.observations import MAX_FORMS, Observations, TooManyForms
from torchferry.state.places import StatePlaces
from torchferry.state.search import UnliftedState
from torchferry.state.step_model import LayoutOutgrown, StepModel
from torchferry.verification import model_state
from torchferry.verification.call_sequences import CallSequence, CarriedState
from torchferry.verification.captured_graph import CapturedGraph
from torchferry.verification.tolerance import differing_outputs

#: Each round lifts at least one more place. A model that needs more makes new places as it runs.
_MAX_ROUNDS = 16
#: Each widening adds a form, or drops claims about the sizes.
_MAX_WIDENINGS = 100
#: A list that a counter empties, as on every tenth call, has no longest form, since each form is traced with any value
#: of the counter. So a list that plain runs shorten, and that capture lengthens more often than this, is packed.
_MAX_GROWTHS = 1


class Lifter:
    """Lifts the state of one model. What it has found is kept from one attempt at capture to the next."""

    def __init__(self, bound_model: BoundModel) -> None:
        self._bound_model = bound_model
        self._found: list[Place] = []
        #: The parameters whose arguments are state.
        self.carried = arguments.carried_arguments(bound_model, bound_model.changed_arguments)
        #: Where the state of the latest graph is kept.
        self.paths: list[AccessPath] = []
        self._remedies = Remedies()
        self._refusal_before_pinning: ConversionError | None = None

    def capture(self, options: TraceOptions, accept_limits: bool) -> CapturedGraph:
        for _ in range(_MAX_ROUNDS):
            self._bound_model.diagnostics.stage("Finding the state")
            model = ModelWithState(self._bound_model, self.carried)
            places = StatePlaces(model.snapshot, [*model.argument_places, *self._found], self._remedies)
            observations = self._first_observations(model, places)
            try:
                graph = self._capture_unless_more_is_found(model, places, observations, options, accept_limits)
            except TooManyForms as overflow:
                if not self._pack(observations.growing_lists(sequences.after_mixed_sizes(model, places))):
                    raise self._refusal_of_forms(overflow, places) from None
                continue
            except NeedsSingleItems:
                if not accept_limits:
                    raise
                self._remedies.packed = dict.fromkeys(self._remedies.packed)
                continue
            if graph is not None:
                return graph
        names = list_briefly(f"`{access_paths.as_source(place.path)}`" for place in reversed(self._found))
        raise ConversionError(f"The model keeps state in ever new places, such as {names}.")

    def _capture_unless_more_is_found(
        self,
        model: ModelWithState,
        places: StatePlaces,
        observations: Observations,
        options: TraceOptions,
        accept_limits: bool,
    ) -> CapturedGraph | None:
        shortened = sequences.rehearse(model, places, observations) if places.places else set()
        growths: collections.Counter[AccessPath] = collections.Counter()
        for widenings in range(_MAX_WIDENINGS):
            try:
                step = StepModel(model, places, observations.layout(model.device))
                if not widenings and self._lift_more(step):
                    return None
                return self._capture_step(step, options, accept_limits)
            except LayoutOutgrown as outgrown:
                longer = observations.lists_outgrown_by(outgrown.observation)
                observations.add(outgrown.observation)
            if longer and not growths:
                sequences.rehearse_while_growing(model, places, observations)
            growths.update(longer)
            endless = [path for path in shortened if growths[path] > _MAX_GROWTHS]
            if endless:
                lists = observations.growing_lists(sequences.after_mixed_sizes(model, places))
                if self._pack({path: lists[path] for path in endless}):
                    return None
        raise ConversionError(f"The model's state still takes new shapes after {_MAX_WIDENINGS} attempts.")

    def _first_observations(self, model: ModelWithState, places: StatePlaces) -> Observations:
        first = places.read()
        given = model.carried_names
        names = {slot: given[id(leaf)] for slot, leaf in first.leaves.items() if id(leaf) in given}
        names = {slot: name for name, slot in {name: slot for slot, name in names.items()}.items()}  # each name once
        labels = {slot: self._bound_model.axes.labels.get(name, {}) for slot, name in names.items()}
        return Observations(first, names, labels, taken=[*model.example, *model.output_names, *model.axes.example])

    def _capture_step(self, step: StepModel, options: TraceOptions, accept_limits: bool) -> CapturedGraph | None:
        """Returns None if it has found a reason to start again."""
        planner = sequences.Planner(step)
        if step.pairs:
            options = replace(options, real_inputs=planner.real_inputs)
        try:
            graph = model_capture.capture(step, options, accept_limits)
        except LayoutOutgrown:
            raise
        except ConversionError as refusal:
            if self._lift_more(step) or self._pin_blamed_counters(step, refusal):
                return None
            if refusal.blamed_axes and set(refusal.blamed_axes).isdisjoint(step.own.axes.example):
                refusal.hint = "That is a size of the model's state. Compute this step on the whole tensor."
            raise
        if self._lift_more(step, captured_with=options):
            return None
        self._bound_model.traced_calls += step.traced_calls  # They also show state that other methods may read.
        _refuse_written_aliases(step)
        for sequence in planner.sequences:
            _compare_with_model(step, sequence)

        graph.state = CarriedState(step.pairs, step.first_state)
        graph.sequences = planner.sequences if step.pairs else []
        graph.plan.limits = [limit for limit in graph.plan.limits if not _holds_in_every_state(limit, step.layout)]
        self.paths = [place.path for place in step.places.places]
        self._report(step, graph)
        return graph

    def _lift_more(self, step: StepModel, captured_with: TraceOptions | None = None) -> bool:
        """Returns whether there was more to lift."""
        found = UnliftedState(step).find(captured_with)
        changed = [*self.carried, *(name for name in step.changed_arguments if name not in step.first_state)]
        carried = self.carried
        if set(changed) != set(carried):
            carried = arguments.carried_arguments(self._bound_model, changed)
        has_more = bool(found) or carried != self.carried
        self._found += found
        self.carried = carried
        return has_more

    def _pin_blamed_counters(self, step: StepModel, refusal: ConversionError) -> bool:
        """An index into a list has to be a plain number. That is possible if it only goes round a few values."""
        blamed = [each for each in step.layout.tensors if each.input in refusal.blamed_variables]
        slots = [slot for each in blamed for slot in (each.slot, *each.equal_slots) if slot is not None]
        if not slots:
            return False
        names = list_briefly(f"`{slot}`" for slot in slots)
        refusal.hint = f"That depends on {names}, which a file carries as an input. Compute this step with tensors."
        self._refusal_before_pinning = self._refusal_before_pinning or refusal
        paths = {slot.path for slot in slots if slot.kind is int} - self._remedies.pinned
        self._remedies.pinned |= paths
        return bool(paths)

    def _pack(self, lists: Mapping[AccessPath, int | None]) -> bool:
        """Returns whether any of the lists was not packed yet."""
        if lists.keys() <= self._remedies.packed.keys():
            return False
        self._remedies.packed |= lists
        return True

    def _refusal_of_forms(self, overflow: TooManyForms, places: StatePlaces) -> ConversionError:
        if self._refusal_before_pinning is not None:
            return self._refusal_before_pinning
        paths = [places.places[index].path for index in overflow.changing_places()]
        return ConversionError(
            f"The state in {list_briefly(f'`{access_paths.as_source(path)}`' for path in paths)} takes more than "
            f"{MAX_FORMS} forms, each of which would be a branch in the file. Each set of keys, each combination of "
            "flags, and each length of a list of anything but tensors or numbers is a form.",
            hint="Keep those values in tensors, which may grow by torch.cat.",
        )

    def _report(self, step: StepModel, graph: CapturedGraph) -> None:
        diagnostics = graph.diagnostics
        names = dict.fromkeys(f"`{access_paths.as_source(place.path)}`" for place in step.places.places)
        if step.pairs:
            diagnostics.note(f"The file carries the state in {list_briefly(names)}.")
        else:
            diagnostics.note("The model keeps no state that a later call reads, so the file carries none.")
        for path in self._remedies.packed:
            diagnostics.note(
                f"The list `{access_paths.as_source(path)}` is carried as one tensor, so the file fails on an item "
                "whose shape does not fit the others."
            )
        uncarried = [name for name in step.changed_arguments if name not in (*step.first_state, *self.carried)]
        remedy = "That counts as scratch space, and not as state. Return the new value if the caller needs it."
        model_state.warn_of_changed_arguments(uncarried, remedy, diagnostics)
        for sequence in graph.sequences:
            script_calls = [call for call in sequence if call.label.endswith("of the script")]
            for call, (_, outputs) in zip(script_calls, step.own.observed_calls):
                if differing_outputs(call.continuing_outputs, outputs):
                    diagnostics.warn(
                        f"From {call.label} on, the script got other outputs than these calls give by themselves. It "
                        "changes the state between calls, as by a reset. A program has to do the same with the file."
                    )
                    break


def _holds_in_every_state(limit: Limit, layout: Layout) -> bool:
    """Such a limit only restates the layout, and tells a user nothing."""
    if limit in range_limits(Axes(ranges=layout.ranges)):
        return True
    try:
        return all(expr.evaluate_json(limit["condition"], layout.sizes_set_by(facts)) for facts in layout.forms)
    except KeyError:  # it is about another axis
        return False


def _refuse_written_aliases(step: StepModel) -> None:
    """A write to one of two tensors that share memory changes both. A file carries each on its own."""
    for each in step.layout.tensors:
        if each.slot in step.aliased_slots and each.input in step.changed_arguments:
            raise ConversionError(
                f"One call leaves `{each.slot}` sharing its memory with another tensor, and a later one writes to it "
                "in place. A file would carry the two apart.",
                hint="Keep a clone() there.",
            )


def _compare_with_model(step: StepModel, sequence: CallSequence) -> None:
    """Lets the model run on by itself, as the user's does. Stores its outputs, and refuses if the step's differ."""
    model = step.own
    model.replay_noise = step.replay_noise
    with contextlib.suppress(InputRejected), model.isolated_run():
        for call in sequence:
            if call.jump:
                _set_counters(step, call.jump)
            call.continuing_outputs = model.evaluate(call.feed)

    state = step.first_state
    for call in sequence:
        outputs = step.run(call.feed | state | call.jump)
        state = step.next_state(outputs)
        if not call.continuing_outputs or differing_outputs(call.continuing_outputs, outputs):
            raise ConversionError(
                f"On {call.label}, the model gives other outputs by itself than from the state that was found, so "
                "no file can be shown to match it.",
                hint="It may keep state in compiled code or in a file, or in tensors that share their memory.",
            )


def _set_counters(step: StepModel, jump: Feed) -> None:
    state = step.places.read()
    for each in step.layout.tensors:
        if each.input in jump and each.slot in state.leaves:
            leaf = state.leaves[each.slot]
            value = jump[each.input].item()
            state.leaves[each.slot] = value if each.slot.is_number else leaf.new_full(leaf.shape, value)
            state.leaves.update(dict.fromkeys(each.equal_slots, value))
    step.places.write(state)
