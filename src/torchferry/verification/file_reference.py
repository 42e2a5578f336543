"""An existing ONNX file as the reference for a file that is converted or edited from it. This needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchferry.core.arrays import Feed, Outputs
from torchferry.core.errors import InputRejected, ResourcesExhausted, UsageError, suggest
from torchferry.core.evidence import Activation
from torchferry.core.interface import Limit, Port, describe_shape
from torchferry.options.inputs import Arguments, InputOptions
from torchferry.runtimes import tracing
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.shapes.axes import Axes, contradicts_port
from torchferry.verification import probe_values
from torchferry.verification.followed_run import FollowedRun
from torchferry.verification.synthetic_inputs import candidate_feeds, dynamic_axis_names

#: There are this many runs with ULP-perturbed inputs, and then as many with perturbed weights too.
_PERTURBED_RUNS = 4
#: The share of an output's scale up to which a difference may be rounding, for ordinary inputs and for huge ones.
_ORDINARY_TOLERANCE = 1e-4
_HUGE_INPUT_TOLERANCE = 1e-2
#: ONNX Runtime reports a failed allocation as an ordinary error, with one of these in its message.
_ALLOCATION_FAILURES = ("Failed to allocate memory", "bad_alloc", "bad allocation")


class FileReference:
    """A `Reference` that runs the original file. It uses a runner that its caller owns and closes."""

    def __init__(
        self,
        runner: Runner,
        write: Callable[[Callable[[np.ndarray], np.ndarray] | None], Path],
        ports: Sequence[Port],
        limits: Sequence[Limit],
        given: InputOptions,
        batch: tuple[int, list[str]] | None,
        known_sizes: Mapping[str, int],
    ) -> None:
        """Opens the file and runs the example. Raises RuntimeFailure if the file does not load.

        Args:
            runner: The runtime for the original file.
            write: Returns the path of the file. Given a function, it writes a copy with that applied to each weight.
            ports: The inputs of the file.
            limits: The sizes for which the file says that it is valid.
            given: The user's example, samples and ranges. Without an example, one is made up.
            batch: For a file with a fixed batch size: that size, and the inputs that have it. Other batches are
                then run in chunks of that size.
            known_sizes: The sizes that some axes must have in a made-up example.
        """
        self._runner = runner
        self._write = write
        self._batch = batch
        self._path = write(None)
        self._random = np.random.default_rng(5)
        self.observed_calls: list[tuple[Feed, Outputs]] = []
        #: The runtime's message for the last input that the file rejected.
        self.last_rejection = ""

        runner.open(self._path)
        if given.inputs is not None:
            self.example, self.expected = self._first_accepted([_to_feed(ports, given.inputs)], "the example")
        else:
            feeds = candidate_feeds(ports, limits, given, known_sizes)
            self.example, self.expected = self._first_accepted(feeds, "every input that we made up")
        self.axes = _dynamic_axes(ports, self.example, given)
        self.samples = [_to_feed(ports, sample) for sample in given.samples or []]

    def run(self, feed: Feed) -> Outputs:
        try:
            if self._batch is not None:
                return self._run_in_chunks(feed, *self._batch)
            return self._runner.run(feed)
        except RuntimeFailure as failure:
            self.last_rejection = failure.message
            if not self._runner.is_alive:  # it timed out, or was killed, perhaps for its memory
                self._runner.open(self._path)
                raise ResourcesExhausted(failure.message) from failure
            if any(text in failure.message for text in _ALLOCATION_FAILURES):
                raise ResourcesExhausted(failure.message) from failure
            raise InputRejected(failure.message) from failure

    def ulp_perturbed(self, feed: Feed) -> Iterator[Outputs]:
        """Perturbs the inputs first, and then the weights too, which takes a new file for each run."""
        if probe_values.has_floats(feed):
            for _ in range(_PERTURBED_RUNS):
                outputs = self._try_run(probe_values.ulp_perturbed_feed(feed, self._random))
                if outputs is not None:
                    yield outputs

        for _ in range(_PERTURBED_RUNS):
            perturbed_file = self._write(lambda weight: probe_values.ulp_perturbed(weight, self._random))
            self._runner.open(perturbed_file)
            outputs = self._try_run(probe_values.ulp_perturbed_feed(feed, self._random))
            self._runner.open(self._path)  # before the yield, as the caller may stop there
            if outputs is not None:
                yield outputs

    @property
    def is_quantized(self) -> bool:
        """A file's roundings cannot be moved, so it is held to the tolerances of floats."""
        return False

    def with_quantization_noise(self, feed: Feed) -> Iterator[Outputs]:
        return iter(())

    def following(self, feed: Feed, file_tensors: Iterable[np.ndarray]) -> FollowedRun:
        return FollowedRun(feed | self.run(feed), saw_all=False, first_unfollowed=None)

    def with_rounding_noise(self, feed: Feed) -> Iterator[Outputs]:
        """No noise can be put inside a file. So its inputs get it, by a ULP of the example's scale, even where zero."""
        for _ in range(_PERTURBED_RUNS):
            outputs = self._try_run({name: self._with_noise(name, array) for name, array in feed.items()})
            if outputs is not None:
                yield outputs

    def _with_noise(self, name: str, array: np.ndarray) -> np.ndarray:
        example = self.example[name]
        if not probe_values.is_continuous(example):
            return array
        ulp = np.finfo(array.dtype).eps * np.abs(example[np.isfinite(example)]).max(initial=0)
        return np.asarray(array + ulp * self._random.integers(-1, 2, array.shape), array.dtype)

    def with_ties_broken(self, feed: Feed) -> Iterator[Outputs]:
        """Yields nothing, since ONNX specifies how ties are broken."""
        return iter(())

    def activations(self, feed: Feed) -> list[Activation]:
        return tracing.activations(self._path, self._runner, feed)

    def runs_to_compare_edits(self) -> Iterator[tuple[Feed, Outputs, float]]:
        """Yields runs that show whether an edit changes the outputs: the example, the samples, and huge values.

        Each is an input, its outputs, and the share of their scale up to which a difference may be rounding.
        """
        huge = {name: array * 100 if array.dtype.kind == "f" else array for name, array in self.example.items()}
        runs = [(feed, _ORDINARY_TOLERANCE) for feed in (self.example, *self.samples)]
        runs.append((huge, _HUGE_INPUT_TOLERANCE))
        for feed, tolerance in runs:
            outputs = self._try_run(feed)
            if outputs is not None:
                yield feed, outputs, tolerance

    def accepts_other_size(self, label: str, size: int) -> bool:
        """Whether the file runs with the axis `label` at any of a few sizes around `size`."""
        for other_size in (2 * size, size + 32, size + 1, size // 2):
            sizes = self.axes.example | {label: max(other_size, 1)}
            feed = next(probe_values.resized(self.example, self.axes, sizes, self._random))
            if self._try_run(feed) is not None:
                return True
        return False

    def _try_run(self, feed: Feed) -> Outputs | None:
        try:
            return self.run(feed)
        except InputRejected:
            return None

    def _first_accepted(self, feeds: Iterable[Feed], description: str) -> tuple[Feed, Outputs]:
        for feed in feeds:
            outputs = self._try_run(feed)
            if outputs is not None:
                return feed, outputs
        raise UsageError(
            f"The original file rejects {description}. {self.last_rejection}",
            hint="Give inputs that it takes, with --input.",
        )

    def _run_in_chunks(self, feed: Feed, chunk_size: int, batched_inputs: list[str]) -> Outputs:
        """Runs a batch of any size. The last chunk is padded with rows from the start, whose results are dropped."""
        batch_size = len(feed[batched_inputs[0]])
        results = []
        for start in range(0, batch_size, chunk_size):
            rows = np.arange(start, start + chunk_size)
            chunk = {name: np.take(feed[name], rows, axis=0, mode="wrap") for name in batched_inputs}
            results.append(self._runner.run(feed | chunk))

        outputs = {}
        for name, first in results[0].items():
            if first.ndim == 0:
                outputs[name] = first
                continue
            length = batch_size * len(first) // chunk_size  # an output may have several rows for each input row
            outputs[name] = np.concatenate([result[name] for result in results])[:length]
        return outputs


def _to_feed(ports: Sequence[Port], inputs: Any) -> Feed:
    """Checks the user's inputs against the file's ports, and returns them as arrays of the file's dtypes."""
    names = [port["name"] for port in ports]
    named = _by_name(inputs, names)
    for name in named:
        if name not in names:
            raise UsageError(f"The file has no input '{name}'.", hint=suggest(name, names))
    for name in names:
        if name not in named:
            raise UsageError(f"The file needs the input '{name}' too.")

    arrays = {name: _to_array(named[name]) for name in names}
    for port in ports:
        shape = arrays[port["name"]].shape
        if contradicts_port(port, shape):
            declared = describe_shape(port["shape"])
            raise UsageError(f"The input '{port['name']}' must be {declared}, not {describe_shape(shape)}.")
    return {port["name"]: arrays[port["name"]].astype(port["dtype"]) for port in ports}


def _by_name(inputs: Any, names: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(inputs, Arguments):
        return dict(zip(names, inputs.args)) | inputs.kwargs
    if isinstance(inputs, Mapping):
        return inputs
    if isinstance(inputs, tuple | list):
        return dict(zip(names, inputs))
    return dict(zip(names, [inputs]))


def _to_array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # a torch tensor, recognized without importing torch
        value = value.detach()
    return np.asarray(value)


def _dynamic_axes(ports: Sequence[Port], example: Feed, given: InputOptions) -> Axes:
    """Returns the axes that the file declares as dynamic, with the user's ranges."""
    axes = Axes()
    first_sizes: dict[str, int] = {}
    for port in ports:
        name = port["name"]
        for index, label in dynamic_axis_names(port).items():
            size = example[name].shape[index]
            if first_sizes.setdefault(label, size) != size:  # the example shows that it is another axis
                label = f"{name}_axis_{index}"
            axes.labels.setdefault(name, {})[index] = label
    axes.example = axes.sizes(example)
    axes.restrict(given.ranges)
    return axes
