"""An existing file as the reference for what is made from it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchferry.core.contract import Axes, Limit, Port, broken_limit, describe_shape
from torchferry.core.errors import UsageError, suggest
from torchferry.core.reference import Feed, Outputs, Rejected
from torchferry.core.request import Arguments, Example
from torchferry.runners.runner import Runner, RuntimeFailure
from torchferry.verification import values

_GUESSES = (32, 64, 224, 256, 416, 512, 640, 16, 8, 3, 1)  # for dynamic axes, where the user gives no example


class FileReference:
    def __init__(
        self,
        runner: Runner,
        write: Callable[[Callable[[np.ndarray], np.ndarray] | None], Path],
        ports: Sequence[Port],
        limits: Sequence[Limit],
        given: Example,
        batch: tuple[int, list[str]] | None,
        known_sizes: Mapping[str, int],
    ) -> None:
        """`write` gives the file, with its weights changed if asked. Raises RuntimeFailure if it does not load.

        With `batch`, the file takes only that many rows of those inputs, and is run on each such part in turn.
        """
        self._runner, self._write, self._batch = runner, write, batch
        self._path, self._random = write(None), np.random.default_rng(5)
        self.witnessed: list[tuple[Feed, Outputs]] = []
        #: Why it last rejected an input.
        self.complaint = ""
        runner.open(self._path)
        for feed in (
            [_feed(ports, given.inputs)]
            if given.inputs is not None
            else _guesses(ports, limits, given, known_sizes, self._random)
        ):
            with contextlib.suppress(Rejected):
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
            raise Rejected(failure.message) from failure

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

    def nudged(self, feed: Feed) -> Iterator[Outputs]:
        def nudge(array: np.ndarray) -> np.ndarray:
            return values.nudged(array, self._random)

        def runs(count: int) -> Iterator[Outputs]:
            for _ in range(count):
                with contextlib.suppress(Rejected):
                    yield self.run({name: nudge(array) for name, array in feed.items()})

        yield from runs(4 * any(array.dtype.kind == "f" for array in feed.values()))
        for _ in range(4):
            self._runner.open(self._write(nudge))
            outputs = list(runs(1))
            self._runner.open(self._path)
            yield from outputs

    def trials(self) -> Iterator[tuple[Feed, Outputs, float]]:
        """Inputs with their outputs, and the share of the scale that a difference needs to be more than rounding."""
        huge = {name: array * 100 if array.dtype.kind == "f" else array for name, array in self.example.items()}
        for feed, slack in [*((feed, 1e-4) for feed in (self.example, *self.samples)), (huge, 1e-2)]:
            with contextlib.suppress(Rejected):
                yield feed, self.run(feed), slack

    def takes_another(self, label: str, size: int) -> bool:
        for other in (2 * size, size + 32, size + 1, size // 2):
            with contextlib.suppress(Rejected):
                self.run(
                    next(
                        values.resized(
                            self.example, self.axes, self.axes.example | {label: max(other, 1)}, self._random
                        )
                    )
                )
                return True
        return False

    def tied(self, feed: Feed) -> Iterator[Outputs]:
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
        if shape and (
            len(shape) != len(real) or any(isinstance(n, int) and n >= 0 and n != m for n, m in zip(shape, real))
        ):
            raise UsageError(f"The input '{port['name']}' must be {describe_shape(shape)}, not {describe_shape(real)}.")
    return {port["name"]: feed[port["name"]].astype(port["dtype"]) for port in ports}


def _labels(port: Port) -> dict[int, str]:
    """Axes without a name are taken to go together."""
    open_axes = [(index, size) for index, size in enumerate(port["shape"]) if not isinstance(size, int) or size < 0]
    return {index: size if isinstance(size, str) and size != "?" else f"axis_{index}" for index, size in open_axes}


def _guesses(
    ports: Sequence[Port],
    limits: Sequence[Limit],
    given: Example,
    known: Mapping[str, int],
    random: np.random.Generator,
) -> Iterator[Feed]:
    leading = {
        label for port in ports for index, label in _labels(port).items() if index == 0 and len(port["shape"]) > 1
    }
    labels = {label for port in ports for label in _labels(port).values()}
    for size, batch in itertools.product(_GUESSES if labels - leading else _GUESSES[:1], (2, 1) if leading else (1,)):
        sizes = {label: batch if label in leading else size for label in labels} | dict(known)
        sizes |= {
            label: min(max(sizes[label], low), high)
            for label, (low, high) in (given.ranges or {}).items()
            if label in sizes
        }
        if not broken_limit(limits, sizes):
            shapes = [
                [sizes[_labels(port)[i]] if i in _labels(port) else n for i, n in enumerate(port["shape"])]
                for port in ports
            ]
            yield {port["name"]: _made_up(shape, port["dtype"], random) for port, shape in zip(ports, shapes)}


def _made_up(shape: list[Any], dtype: str, random: np.random.Generator) -> np.ndarray:
    if dtype.startswith("float") or dtype == "uint8":
        return np.asarray(random.uniform(0, 256, shape) if dtype == "uint8" else random.uniform(-0.5, 1, shape)).astype(
            dtype
        )
    return np.ones(shape, dtype)


def _axes(ports: Sequence[Port], example: Feed, given: Example) -> Axes:
    axes, seen = Axes(), dict[str, int]()
    for port in ports:
        for index, label in _labels(port).items():
            size = example[port["name"]].shape[index]
            label = label if seen.setdefault(label, size) == size else f"{port['name']}_axis_{index}"
            axes.labels.setdefault(port["name"], {})[index] = label
    axes.example = axes.sizes({name: array.shape for name, array in example.items()})
    axes.restrict(given.ranges)
    return axes
