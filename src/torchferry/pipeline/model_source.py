"""A PyTorch model as the source of a graph, or as the reference for an existing file."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from torchferry.capture import model_capture
from torchferry.capture.trace_session import TraceOptions
from torchferry.compat.scope import Compat
from torchferry.core.arrays import Feed
from torchferry.core.collector import fewer_collections
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, UsageError
from torchferry.core.interface import Interface, permute_ports
from torchferry.core.patching import LOCK
from torchferry.discovery import opening
from torchferry.options import scoping
from torchferry.options.groups import Request
from torchferry.options.inputs import InputOptions
from torchferry.options.model import ModelOptions
from torchferry.options.parsers import AUTO
from torchferry.pipeline.context import ConversionContext
from torchferry.pipeline.source import Attempt, GraphSource
from torchferry.quantize import stated_error
from torchferry.sources import binding, call_form, dtypes, mapped_weights
from torchferry.sources.bound_model import BoundModel
from torchferry.sources.inputs import images
from torchferry.sources.inputs.images import ImagePreprocessing
from torchferry.sources.inputs.preprocessors import Preprocessors
from torchferry.sources.models import functions, loading, text_encoders
from torchferry.sources.models.hub_hugging_face import Repo
from torchferry.sources.snapshot import private_randomness
from torchferry.sources.wrappers import unwrapped
from torchferry.state.lifting import Lifter
from torchferry.verification import auto_axes, model_state, port_matching, synthetic_inputs
from torchferry.verification.captured_graph import Baseline, CapturedGraph
from torchferry.verification.model_reference import ModelReference, rejections_as_refusals

#: What the sides of an image are padded to a multiple of, in turn, until the model takes it.
_PADDING_MULTIPLES = (1, 2, 4, 8, 16, 32, 64)
_PADDING_NOTE = "The image was padded"


class ModelSource(GraphSource):
    """Gets its graph by tracing the model."""

    def __init__(self, bound_model: BoundModel, accept_limits: bool) -> None:
        self._call_form = call_form.of(bound_model)
        auto_axes.choose(bound_model)
        self._lifter = Lifter(bound_model) if bound_model.is_stateful else None
        if self._lifter is None:
            model_state.check_for_state(bound_model)
        self.traced_axes = bound_model.axes
        self._bound_model = bound_model
        self._accept_limits = accept_limits

    def capture(self, attempt: Attempt) -> CapturedGraph:
        options = TraceOptions(attempt.exporting, attempt.size_one_axes)
        graph = self._capture(options)
        if self._lifter is None:
            model_state.warn_of_state(self._bound_model)
        graph.image = self._bound_model.image
        graph.labels = self._bound_model.labels
        graph.preprocessors = self._bound_model.preprocessors
        if self._call_form is not None:
            self._call_form.changed_arguments = list(self._bound_model.changed_arguments)
            if self._lifter is not None:
                self._call_form.add_state(self._bound_model, self._lifter.paths, self._lifter.carried)
            graph.call = self._call_form.to_json()
        return graph

    def _capture(self, options: TraceOptions) -> CapturedGraph:
        """Captures again for as long as an axis that `--dynamic auto` chose is in the way, and can be fixed."""
        while True:
            try:
                if self._lifter is not None:
                    return self._lifter.capture(options, self._accept_limits)
                return model_capture.capture(self._bound_model, options, self._accept_limits)
            except ConversionError as refusal:
                if not auto_axes.fix_blamed_axis(self._bound_model, refusal):
                    raise
                self.traced_axes = self._bound_model.axes


def open_model_source(request: Request, context: ConversionContext) -> contextlib.AbstractContextManager[GraphSource]:
    return open_for_any_target(request, context.diagnostics)


@contextlib.contextmanager
def open_for_any_target(request: Request, diagnostics: Diagnostics) -> Iterator[GraphSource]:
    """This must know nothing of the target, as one opened model may serve several (see `ahead.py`)."""
    with (
        model_scope(diagnostics, request.output.keep_ops) as compat,
        open_bound_model(request.model, request.inputs, compat) as bound_model,
    ):
        yield ModelSource(bound_model, request.output.accept_limits)


@contextlib.contextmanager
def open_model_baseline(
    interface: Interface, model: ModelOptions, inputs: InputOptions, diagnostics: Diagnostics
) -> Iterator[Baseline]:
    """Opens a PyTorch model as the reference for a file with this interface. The file says which axes are dynamic."""
    ports = permute_ports(interface.own_inputs, interface.to_model)
    made_up = functools.partial(synthetic_inputs.candidate_feeds, ports, interface.valid_for, inputs, {})
    # The samples are checked against the dynamic axes, so they are added once those are known.
    without_samples = replace(inputs, samples=None)
    port_names = [port["name"] for port in (*interface.inputs, *interface.outputs)]
    with (
        _suggesting_method(interface, model),
        model_scope(diagnostics) as compat,
        open_bound_model(model, without_samples, compat, made_up, interface.image, port_names) as bound_model,
    ):
        input_names = port_matching.match_ports(ports, list(bound_model.example), "input")
        output_names = port_matching.match_ports(interface.own_outputs, bound_model.output_names, "output")
        if interface.precision:
            call = call_form.of(bound_model)
            stated_error.check_weights(interface.call, call.to_json() if call else None, diagnostics)
        auto_axes.choose(bound_model)
        bound_model.axes = port_matching.declared_axes(ports, input_names, bound_model.example, bound_model.axes)
        bound_model.add_samples(inputs.samples)
        if interface.state:
            yield _baseline_with_state(interface, bound_model)
            return
        model_state.check_for_state(bound_model)
        plan = model_capture.plan_probes(bound_model)
        model_state.warn_of_state(bound_model)
        plan.add_stored_limits(interface.valid_for)
        yield Baseline(
            plan,
            ModelReference(bound_model),
            aliases=input_names | output_names,
            preprocessors=bound_model.preprocessors,
        )


@contextlib.contextmanager
def _suggesting_method(interface: Interface, model: ModelOptions) -> Iterator[None]:
    """The file of a method cannot be expected to match `forward`."""
    try:
        yield
    except ConversionError as error:
        method = (interface.call or {}).get("method", "forward")
        if method != "forward" and not model.method_names and isinstance(model.model, str):
            error.hint = f"The file was made from the method '{method}'. Name that with --method."
        raise


def _baseline_with_state(interface: Interface, bound_model: BoundModel) -> Baseline:
    """Finds the model's state as a conversion does, so that it has the same parts as the file's."""
    step = Lifter(bound_model).capture(TraceOptions(exporting=False), accept_limits=True)
    assert step.reference is not None
    input_names = port_matching.match_ports(interface.inputs, list(step.reference.example), "input")
    output_names = port_matching.match_ports(interface.outputs, list(step.reference.expected), "output")
    step.plan.add_stored_limits(interface.valid_for)
    aliases = input_names | output_names
    return Baseline(step.plan, step.reference, aliases=aliases, state=step.state, sequences=step.sequences)


@contextlib.contextmanager
def model_scope(diagnostics: Diagnostics, keep_ops: Sequence[str] = ()) -> Iterator[Compat]:
    """The block in which the user's code runs: alone in the process, and with our repairs for old code.

    The model runs dozens of times on inputs that the user never gave, so its warnings would only be noise.
    """
    with (
        rejections_as_refusals(),
        LOCK,
        fewer_collections(),
        private_randomness(),
        warnings.catch_warnings(action="ignore"),
        Compat(diagnostics, keep_ops).active() as compat,
    ):
        yield compat


@contextlib.contextmanager
def open_bound_model(
    model: ModelOptions,
    inputs: InputOptions,
    compat: Compat,
    made_up: Callable[[], Iterable[Feed]] | None = None,
    stored_image: Mapping[str, Any] | None = None,
    stored_names: Collection[str] | None = None,
) -> Iterator[BoundModel]:
    """Loads a model, and binds it to its example.

    The example is the user's, else the model's own, else the first of `made_up()` that the model accepts. With no
    `made_up`, one is inferred.
    `stored_image` is the image settings from a file's metadata, which go before the model's own.
    `stored_names` are those of that file's inputs and outputs.
    """
    compat.diagnostics.stage("Loading")
    for name in model.method_names:
        inputs = scoping.without_prefix(name, inputs)
    load = functools.partial(loading.open_model, extra_ports=_extra_ports(inputs, stored_names))
    with (
        opening.open_model(model, inputs.inputs, compat, load) as loaded,
        bind_loaded_model(loaded, model, inputs, compat, made_up, stored_image) as bound_model,
    ):
        yield bound_model


@contextlib.contextmanager
def bind_loaded_model(
    loaded: loading.LoadedModel,
    model: ModelOptions,
    inputs: InputOptions,
    compat: Compat,
    made_up: Callable[[], Iterable[Feed]] | None = None,
    stored_image: Mapping[str, Any] | None = None,
    scope: str = "",
) -> Iterator[BoundModel]:
    """The second half of `open_bound_model`, for a job that binds several methods of one model.

    `scope` is what the user writes before the name of one of this method's inputs.
    """
    preprocessing = ImagePreprocessing.of(stored_image or loaded.image, inputs.image)
    example = loaded.example if inputs.inputs is None else inputs.inputs
    if example is None and made_up is None and loaded.factory_error is None:  # A factory is not run on guesses.
        example = opening.inferred_example(unwrapped(loaded.model), inputs, compat, scope)

    def examples() -> Iterable[Any]:
        if example is None and made_up is not None:
            return (binding.inputs_from_feed(unwrapped(loaded.model), feed) for feed in made_up())
        return _with_images_read(example, preprocessing, compat.diagnostics)

    with mapped_weights.copied_to_memory(loaded.model):
        with functions.both_readings(loaded.factory_error, loaded.model, example):
            bound_model = _bind_loaded(loaded, examples, inputs, compat, model.dtype_name)
        bound_model.image = preprocessing.settings()
        bound_model.labels = loaded.labels
        if isinstance(loaded.release, Repo):
            bound_model.preprocessors = Preprocessors(loaded.release.name, loaded.release.auto_arguments())
        bound_model.aligned_arguments = loaded.aligned_arguments
        with contextlib.closing(bound_model):
            yield bound_model


def _extra_ports(inputs: InputOptions, stored_names: Collection[str] | None) -> Collection[str]:
    """A text encoder gets them with `--dynamic auto`. An existing file shows which it has, unless they were renamed."""
    is_renamed = bool(inputs.input_names or inputs.output_names)
    is_auto = isinstance(inputs.dynamic, str) and inputs.dynamic == AUTO
    if is_auto and (stored_names is None or is_renamed):
        return text_encoders.EXTRA_PORTS
    return stored_names or ()


def _bind_loaded(
    loaded: loading.LoadedModel,
    examples: Callable[[], Iterable[Any]],
    inputs: InputOptions,
    compat: Compat,
    dtype: str | None,
) -> BoundModel:
    """A model that was stored in half precision, and takes no example as it is, is tried in float32 as well."""
    if dtype is not None or not loaded.is_stored_in_half or dtypes.has_half_inputs(next(iter(examples()), None)):
        return _bind_first_accepted(loaded.model, examples(), inputs, compat, dtype)
    with contextlib.suppress(UsageError):
        return _bind_first_accepted(loaded.model, examples(), inputs, compat, None)
    dtypes.cast_model(loaded.model, "float32")
    bound_model = _bind_first_accepted(loaded.model, examples(), inputs, compat, None)
    compat.diagnostics.repair(
        "The model was stored in half precision, and rejects the example so. It was cast to float32, which keeps "
        "every weight's value. --dtype float16 casts the example instead."
    )
    return bound_model


def _bind_first_accepted(
    model: Any, examples: Iterable[Any], inputs: InputOptions, compat: Compat, dtype: str | None
) -> BoundModel:
    errors = []
    for example in examples:
        try:
            return BoundModel(model, replace(inputs, inputs=example), compat, dtype)
        except UsageError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    raise binding.no_example_error(unwrapped(model))


def _with_images_read(example: Any, preprocessing: ImagePreprocessing, diagnostics: Diagnostics) -> Iterator[Any]:
    """Yields the example with its images as they are, and then padded further for a model that rejects their size."""
    multiples = [preprocessing.pad_to] if preprocessing.pad_to > 1 else _PADDING_MULTIPLES
    tried: list[list[tuple[int, ...]]] = []
    for multiple in multiples:
        arrays, shapes = _read_padded(example, preprocessing, multiple)
        if shapes in tried:
            continue
        diagnostics.notes[:] = [note for note in diagnostics.notes if not note.startswith(_PADDING_NOTE)]
        if tried:
            diagnostics.note(f"{_PADDING_NOTE} to a multiple of {multiple}, as the model rejects its own size.")
        tried.append(shapes)
        yield arrays


def _read_padded(example: Any, preprocessing: ImagePreprocessing, multiple: int) -> tuple[Any, list[tuple[int, ...]]]:
    """Returns the example with its files read, and the shape of each image in it."""
    shapes = []

    def read_image(_: Any, path: Path) -> np.ndarray:
        array = preprocessing.read(path)
        padded_sides = [side + -side % multiple for side in preprocessing.sides(array)]
        array = preprocessing.padded(array, *padded_sides)
        shapes.append(array.shape)
        return array

    return images.read_files(example, read_image), shapes
