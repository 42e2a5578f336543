"""An existing file as the reference for what is made from it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchferry.core.arrays import Feed, Outputs
from torchferry.core.errors import InputRejected, UsageError, suggest
from torchferry.core.evidence import Activation
from torchferry.core.interface import Limit, Port, describe_shape
from torchferry.core.request import Arguments, InputOptions
from torchferry.runtimes import tracing
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.shapes.axes import Axes, contradicts_port
from torchferry.verification import probe_values
from torchferry.verification.synthetic_inputs import candidate_feeds, labels_of


class FileReference:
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
        """`write` gives the file, with its weights changed if asked. Raises RuntimeFailure if it does not load.

        With `batch`, the file takes only that many rows of those inputs, and is run on each such part in turn.
        """
        self._runner, self._write, self._batch = runner, write, batch
        self._path, self._random = write(None), np.random.default_rng(5)
        self.observed_calls: list[tuple[Feed, Outputs]] = []
        #: Why it last rejected an input.
        self.complaint = ""
        runner.open(self._path)
        for feed in (
            [_feed(ports, given.inputs)]
            if given.inputs is not None
            else candidate_feeds(ports, limits, given, known_sizes)
        ):
            with contextlib.suppress(InputRejected):
                self.example, self.expected = feed, self.run(feed)
                break
        else:
            whose = "the example" if given.inputs is not None else "every input that we made up"
            raise UsageError(
                f"The original file rejects {whose}. {self.complaint}", hint="Give inputs that it takes, with --input."
            )
        self.axes = _axes(ports, self.example, given)
        self.samples = [_feed(ports, sample) for sample in given.samples or []]

    def run(self, feed: Feed) -> Outputs:
        try:
            return self._in_parts(feed, *self._batch) if self._batch else self._runner.run(feed)
        except RuntimeFailure as failure:
            self.complaint = failure.message
            if not self._runner.is_alive:
                self._runner.open(self._path)
            raise InputRejected(failure.message) from failure

    def _in_parts(self, feed: Feed, rows: int, names: list[str]) -> Outputs:
        count = len(feed[names[0]])
        parts = [
            self._runner.run(
                feed | {name: np.take(feed[name], np.arange(start, start + rows), 0, mode="wrap") for name in names}
            )
            for start in range(0, count, rows)
        ]
        return {
            name: np.concatenate([part[name] for part in parts])[: count * len(first) // rows] if first.ndim else first
            for name, first in parts[0].items()
        }

    def ulp_perturbed(self, feed: Feed) -> Iterator[Outputs]:
        def nudge(array: np.ndarray) -> np.ndarray:
            return probe_values.ulp_perturbed(array, self._random)

        def runs(count: int) -> Iterator[Outputs]:
            for _ in range(count):
                with contextlib.suppress(InputRejected):
                    yield self.run({name: nudge(array) for name, array in feed.items()})

        yield from runs(4 * any(array.dtype.kind == "f" for array in feed.values()))
        for _ in range(4):
            self._runner.open(self._write(nudge))
            outputs = list(runs(1))
            self._runner.open(self._path)
            yield from outputs

    def activations(self, feed: Feed) -> list[Activation]:
        return tracing.activations(self._path, self._runner, feed)

    def trials(self) -> Iterator[tuple[Feed, Outputs, float]]:
        """Inputs with their outputs, and the share of the scale that a difference needs to be more than rounding."""
        huge = {name: array * 100 if array.dtype.kind == "f" else array for name, array in self.example.items()}
        for feed, slack in [*((feed, 1e-4) for feed in (self.example, *self.samples)), (huge, 1e-2)]:
            with contextlib.suppress(InputRejected):
                yield feed, self.run(feed), slack

    def takes_another(self, label: str, size: int) -> bool:
        for other in (2 * size, size + 32, size + 1, size // 2):
            with contextlib.suppress(InputRejected):
                self.run(
                    next(
                        probe_values.resized(
                            self.example, self.axes, self.axes.example | {label: max(other, 1)}, self._random
                        )
                    )
                )
                return True
        return False

    def with_ties_broken(self, feed: Feed) -> Iterator[Outputs]:
        """ONNX says how ties are broken."""
        return iter(())


def _feed(ports: Sequence[Port], inputs: Any) -> Feed:
    names = [port["name"] for port in ports]
    if isinstance(inputs, Arguments):
        inputs = dict(zip(names, inputs.args)) | inputs.kwargs
    elif not isinstance(inputs, Mapping):
        inputs = dict(zip(names, inputs if isinstance(inputs, tuple | list) else [inputs]))
    if unknown := [name for name in inputs if name not in names]:
        raise UsageError(f"The file has no input '{unknown[0]}'.", hint=suggest(unknown[0], names))
    if missing := [name for name in names if name not in inputs]:
        raise UsageError(f"The file needs the input '{missing[0]}' too.")
    feed = {
        name: np.asarray(inputs[name].detach() if hasattr(inputs[name], "detach") else inputs[name]) for name in names
    }
    for port in ports:
        shape, real = port["shape"], feed[port["name"]].shape
        if contradicts_port(port, real):
            raise UsageError(f"The input '{port['name']}' must be {describe_shape(shape)}, not {describe_shape(real)}.")
    return {port["name"]: feed[port["name"]].astype(port["dtype"]) for port in ports}


def _axes(ports: Sequence[Port], example: Feed, given: InputOptions) -> Axes:
    axes, seen = Axes(), dict[str, int]()
    for port in ports:
        for index, label in labels_of(port).items():
            size = example[port["name"]].shape[index]
            label = label if seen.setdefault(label, size) == size else f"{port['name']}_axis_{index}"
            axes.labels.setdefault(port["name"], {})[index] = label
    axes.example = axes.sizes(example)
    axes.restrict(given.ranges)
    return axes
