"""The model that is being converted, bound to its example input. Every later stage calls the model through it.

A model takes and returns nested Python values, and may change itself as it runs. A `BoundModel` makes it look like
the file that it will become: a function without state, from named NumPy arrays to named NumPy arrays.

    bound = BoundModel(model, InputOptions(inputs=(image, 0.1)), compat)
    bound.example             # {"x": array}; the 0.1 is a constant
    bound.run({"x": other})   # {"output": array}
"""

from __future__ import annotations

import contextlib
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry.compat.quantized_operators import RejectDegenerateSizes
from torchferry.compat.scope import Compat
from torchferry.core import origin
from torchferry.core.arrays import Feed, Outputs
from torchferry.core.errors import (
    ConversionError,
    InputRejected,
    ResourcesExhausted,
    UsageError,
    describe_exception,
)
from torchferry.options.inputs import InputOptions
from torchferry.options.parsers import AUTO
from torchferry.shapes.axes import Axes
from torchferry.sources import binding, dtypes, outputs, pytree, variables
from torchferry.sources.call_log import CallLog
from torchferry.sources.file_tensors import check_inputs, describe_array, to_numpy
from torchferry.sources.gradient_use import GradientUse
from torchferry.sources.inputs.preprocessors import Preprocessors
from torchferry.sources.sample_feeds import read_sample
from torchferry.sources.snapshot import Place, Snapshot
from torchferry.sources.wrappers import unwrapped

#: On the CPU, torch reports a failed allocation as a plain `RuntimeError`, with one of these in its message.
_ALLOCATION_FAILURES = ("DefaultCPUAllocator", "std::bad_alloc", "Cannot allocate memory", "out of memory")


class TracedCall(NamedTuple):
    """What one trace wrote to the model."""

    feed: Feed
    #: Whether it was forced down a path that a plain run on `feed` does not take.
    was_forced: bool
    writes: dict[str, Place]
    #: The names of those places whose new contents depend on the values in the inputs.
    holding_input_values: set[str]


class BoundModel:
    """A model with its example, the names of its inputs and outputs, and its dynamic axes. The job owns it.

    Every run starts from one snapshot, in eval mode, and the snapshot is restored afterwards. The constructor runs the
    model on the example, and raises a `UsageError` if the model rejects it.
    """

    def __init__(self, model: torch.nn.Module, given: InputOptions, compat: Compat, dtype: str | None = None) -> None:
        """`dtype` is the type that the model was cast to, if it was. Its floating-point inputs follow it."""
        self.model = unwrapped(model)
        self.compat = compat
        self.diagnostics = compat.diagnostics
        self.given = given
        self._dtype = dtype
        #: Whether the file is to carry the model's state. Otherwise it stands for the first call.
        self.is_stateful = given.stateful

        #: The example as arguments of `forward`. Every run uses these, with other tensors in them.
        self.call = variables.bind(self.model, given.inputs, given.variables)
        #: Whether the axes are ours to choose. Until `set_axes`, all are dynamic, so that any sample fits.
        self.has_auto_axes = isinstance(given.dynamic, str) and given.dynamic == AUTO
        tensors = self._bind_inputs()
        self.axes = self._first_axes(tensors)

        #: Further inputs from the user, on which the file is verified.
        self.samples: list[Feed] = []
        #: Inputs on which the user's script ran the model, with the outputs that it got.
        self.observed_calls: list[tuple[Feed, Outputs]] = []

        self._state_as_given = Snapshot(self.model, self.call.values)
        #: The state from which each run starts.
        self.snapshot = self._state_as_given
        #: Whether any run so far has changed the model's state.
        self.mutates_state = False
        #: Whether any trace so far has rounded an activation to a quantization scale.
        self.is_quantized = False
        self.traced_calls: list[TracedCall] = []
        #: The names of the inputs, and of the other parts of the arguments, that some run has changed in place.
        self.changed_arguments: dict[str, None] = {}
        #: Makes the context in which a plain run's random numbers are the same each time.
        self.replay_noise: Callable[[], Any] | None = None

        #: For the file's metadata: how an image is preprocessed, and the names of the classes.
        self.image: dict[str, Any] = {}
        self.labels: list[str] = []
        self.preprocessors = Preprocessors.of_modules(self.model.modules())
        #: Arguments whose axes `--dynamic auto` keeps together, where they have one size in the example.
        self.aligned_arguments: Sequence[str] = ()

        self.output_names: list[str] = []
        self.selection = outputs.OutputSelection([], [], is_chosen=False)
        #: The functions that the example goes through.
        self.call_log = CallLog()
        #: The model's outputs for the example.
        self.expected = self._first_run()
        self._narrow_variables()
        self.add_samples(given.samples)

    def _bind_inputs(self) -> dict[str, torch.Tensor]:
        """Makes the tensors in the call the file's inputs, and returns them by their names."""
        found = self.call.tensors()
        if not found:
            raise UsageError("The example holds no tensor, so a file would have no input.")
        #: Where each input is in the arguments.
        self.paths = [path for path, _ in found]
        names = binding.choose_names(pytree.unique_names(self.paths, "input"), self.given.input_names, "input")
        #: The inputs that the model gets as Python numbers.
        self.variables = [name for name, path in zip(names, self.paths) if path in self.call.variables]
        tensors = {name: self._cast(name, tensor) for name, (_, tensor) in zip(names, found)}
        _check_weights(self.model)
        check_inputs(tensors)
        self.gradient_use = GradientUse(dict(zip(names, self.call.arrays_as_given())))
        self._devices = [tensor.device for tensor in tensors.values()]
        #: The inputs and outputs that are bfloat16 for the model, and float32 for a file.
        self.bfloat16_names = {name for name, tensor in tensors.items() if tensor.dtype == torch.bfloat16}
        self.example: Feed = {name: to_numpy(tensor) for name, tensor in tensors.items()}
        return tensors

    def _first_axes(self, tensors: dict[str, torch.Tensor]) -> Axes:
        if self.has_auto_axes:
            every_axis = {name: list(range(tensor.dim())) for name, tensor in tensors.items()}
            axes = binding.bind_axes(tensors, self.paths, every_axis, None)
        else:
            axes = binding.bind_axes(tensors, self.paths, self.given.dynamic, self.given.ranges)
        if AUTO in axes.example:
            self.diagnostics.warn("An axis is named 'auto'. To have the axes found, pass just --dynamic auto.")
        return axes

    def _narrow_variables(self) -> None:
        paths = dict(zip(self.example, self.paths))
        types = {name: self.call.variables[paths[name]] for name in self.variables}
        self.example, self.expected = variables.narrow(types, self.example, self.expected, self.run, self.diagnostics)

    def set_axes(self, dynamic: Mapping[str, Any]) -> None:
        """Takes these dynamic axes in place of "auto". The user's ranges refer to their names."""
        tensors = dict(zip(self.example, self.tensors(self.example)))
        self.axes = binding.bind_axes(tensors, self.paths, dynamic, self.given.ranges)
        self.samples = [read_sample(self, number, feed) for number, feed in enumerate(self.samples, 1)]
        self.observed_calls = [(feed, outputs) for feed, outputs in self.observed_calls if self.accepts_feed(feed)]

    def add_samples(self, samples: Sequence[Any] | None) -> None:
        """Each sample has the form of the example, or is a dict of arrays by the file's input names."""
        if not isinstance(samples, list | tuple | None):
            raise UsageError("`samples` must be a list, of inputs in the form of the example.")
        self.samples += [read_sample(self, number, sample) for number, sample in enumerate(samples or [], 1)]

    def accepts_feed(self, feed: Feed) -> bool:
        """Whether a file with these axes and ranges can be fed these tensors."""
        try:
            read_sample(self, 0, feed)
        except UsageError:
            return False
        return True

    def run(self, feed: Feed) -> Outputs:
        """Runs the model from its snapshot. Raises `InputRejected` if the model's own code fails."""
        with self.isolated_run():
            return self.evaluate(feed)

    @contextlib.contextmanager
    def isolated_run(self) -> Iterator[None]:
        """Sets the model up for inference, and restores its snapshot after the block."""
        try:
            if self.snapshot.needs_eval():
                with contextlib.suppress(NotImplementedError):  # an exported program has one mode only
                    self.model.eval()
            with torch.no_grad(), self.compat.running(), self.gradient_use.watching():
                yield
        finally:
            self.mutates_state |= self.snapshot.restore()

    def evaluate(self, feed: Feed) -> Outputs:
        """The model's outputs on copies of the inputs. For use inside `isolated_run`."""
        randomness = self.replay_noise() if self.replay_noise else contextlib.nullcontext()
        strictness = RejectDegenerateSizes() if self.is_quantized else contextlib.nullcontext()
        with randomness, strictness:
            return self._as_outputs(self.invoke(self.tensors(feed)))

    def invoke(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Calls the model on these very tensors, and returns what is kept of its result. Needs `isolated_run`."""
        return self.selection.apply(self._call_model(tensors))

    def _call_model(self, tensors: Sequence[torch.Tensor]) -> Any:
        values = [tensor.item() if name in self.variables else tensor for name, tensor in zip(self.example, tensors)]
        arguments = self.call.with_tensors(values)
        by_name = dict(zip(self.call.values, (*arguments.args, *arguments.kwargs.values())))
        leaves_before = dict(pytree.leaves(by_name, pytree.attributes))
        try:
            with self.gradient_use.calling(dict(zip(self.example, tensors))):
                result = self.model(*arguments.args, **arguments.kwargs)
        except ConversionError:
            raise
        except (Exception, SystemExit) as error:
            if _is_exhaustion(error):
                raise ResourcesExhausted(describe_exception(error)) from error
            raise InputRejected(describe_exception(error)) from error
        self._note_changed_arguments(leaves_before, dict(pytree.leaves(by_name, pytree.attributes)))
        return result

    def _note_changed_arguments(self, before: dict[pytree.Path, Any], after: dict[pytree.Path, Any]) -> None:
        for path in before | after:
            if path not in before or path not in after or before[path] is not after[path]:
                self.changed_arguments[path[0]] = None

    def tensors(self, feed: Feed) -> list[torch.Tensor]:
        """A copy of each input, on the device that the example's was on, and in bfloat16 if that was."""
        tensors = []
        for (name, array), device in zip(feed.items(), self._devices):
            tensor = torch.tensor(array, device=device)
            if name in self.bfloat16_names and tensor.dtype == torch.float32:
                tensor = tensor.bfloat16()
            tensors.append(tensor)
        return tensors

    def warm_up(self) -> None:
        """Makes all later runs start from the state in which the example leaves the model, with its caches filled."""
        with self.isolated_run():
            self.evaluate(self.example)
            self.snapshot = self._new_snapshot()
        with self.isolated_run(), self.call_log.logging_calls(self.snapshot):
            self.evaluate(self.example)

    def close(self) -> None:
        """Leaves the model as the user had it, even after `warm_up`."""
        self._state_as_given.restore()

    def _new_snapshot(self) -> Snapshot:
        snapshot = Snapshot(self.model, self.call.values)
        for code, namespace in self.snapshot.included_code:
            snapshot.include(code, namespace)
        return snapshot

    def _keep_globals_if_needed(self, after_first_run: Snapshot) -> None:
        """A global may record what cannot be done twice, such as registering an operator. Then it stays set."""
        try:
            self.run(self.example)
        except InputRejected:
            after_first_run.restore()
            self.snapshot.accept_globals()
            self.snapshot.restore()

    def _first_run(self) -> Outputs:
        """Runs the example and names the outputs. If a repair can cure a failure, it tries again with that."""
        try:
            with self.isolated_run():
                with self.call_log.logging_calls(self.snapshot):
                    result = self._call_model(self.tensors(self.example))
                if self.gradient_use.follow_given_inputs():
                    self.mutates_state |= self.snapshot.restore()
                    return self._first_run()
                expected = self._as_outputs(self._choose_outputs(result))
                after_first_run = self._new_snapshot() if self.snapshot.has_changed_globals() else None
        except InputRejected as rejection:
            cause = rejection.__cause__ or rejection
            if self.compat.repair_after(cause):
                return self._first_run()
            if self.gradient_use.repair_after(cause):
                self.diagnostics.repair("The model takes a gradient, so it was run with autograd on.")
                return self._first_run()
            inputs = ", ".join(f"{name}: {describe_array(array)}" for name, array in self.example.items())
            hint = f"The example is {inputs}. Give one that the model accepts."
            if self._dtype is None and dtypes.has_half_weights(self.model):
                hint += " Its weights are in half precision; --dtype float32 casts them."
            raise UsageError(f"The model rejects the example. {rejection}", origin.of_exception(cause), hint) from cause
        if after_first_run is not None:
            self._keep_globals_if_needed(after_first_run)
        return expected

    def _choose_outputs(self, result: Any) -> Any:
        """Chooses and names the outputs in the example's result, and returns what is kept of that."""
        self.selection = outputs.select(result, self.given, list(self.example), self.diagnostics)
        self.output_names = self.selection.names
        kept = self.selection.apply(result)
        for name, (_, output) in zip(self.output_names, pytree.output_tensors(kept)):
            if output.dtype == torch.bfloat16:
                self.bfloat16_names.add(name)
            if output.is_quantized:
                self.diagnostics.note(f"'{name}' is a quantized tensor. The file gives the floats that it stands for.")
        if self.bfloat16_names:
            self.diagnostics.note("Runtimes take and return no bfloat16, so such inputs and outputs are float32.")
        return kept

    def _as_outputs(self, result: Any) -> Outputs:
        tensors = [output for _, output in pytree.output_tensors(result)]
        if len(tensors) != len(self.output_names):
            raise ConversionError(
                f"The model returns {len(self.output_names)} tensors for the example, and {len(tensors)} "
                "for another input.",
                hint="A file has a fixed number of outputs. Fix the axis on which that number depends, or choose the "
                "outputs with --keep-outputs.",
            )
        return {name: to_numpy(output) for name, output in zip(self.output_names, tensors)}

    def _cast(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """A variable keeps its precision, as a Python number does beside a model of any dtype."""
        return tensor if name in self.variables else dtypes.cast_input(tensor, self._dtype)

    def as_feed(self, arrays: Sequence[Any]) -> Feed:
        """Names the inputs of another call, and casts them as the example's were."""
        feed = {}
        for (name, example), array in zip(self.example.items(), arrays):
            if self._dtype is not None:
                array = self._cast(name, torch.as_tensor(array))
            feed[name] = to_numpy(array)
            if name in self.variables and np.can_cast(feed[name].dtype, example.dtype, "same_kind"):
                feed[name] = feed[name].astype(example.dtype)
        return feed


def _is_exhaustion(error: BaseException) -> bool:
    """Whether memory or stack ran out, even if the model then raised an error of its own in place of that one."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        if isinstance(link, MemoryError | RecursionError | torch.OutOfMemoryError):
            return True
        if isinstance(link, RuntimeError | OSError) and any(text in str(link) for text in _ALLOCATION_FAILURES):
            return True
        chain.append(link)
        link = link.__cause__ or link.__context__
    return False


def _check_weights(model: torch.nn.Module) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise UsageError(f"The model's '{name}' has no values yet.", hint="Load its weights, or run it once.")


def running_frames() -> Iterator[types.FrameType]:
    """Yields the frames of the model's own code in the call that is running, innermost first."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        # A subclass may run operators in an `invoke` of its own, outside that of BoundModel.
        if frame.f_code.co_name == "invoke" and origin.is_own_code(frame.f_code.co_filename):
            return
        if origin.is_user_code(frame.f_code.co_filename):
            yield frame
