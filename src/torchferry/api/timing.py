"""The job of `torchferry bench`."""

from __future__ import annotations

import collections
import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import psutil

from torchferry.api.loading import Loaded
from torchferry.core.errors import UsageError
from torchferry.core.interface import Port
from torchferry.core.outcomes import Timing, Timings
from torchferry.core.reference import Feed
from torchferry.core.request import Arguments, Example, Source
from torchferry.core.result import Journal
from torchferry.runners import opening, serving
from torchferry.runners.runner import Runner, RuntimeFailure
from torchferry.verification import guessing
from torchferry.verification.verifier import laid

_TURN = 0.05  # seconds that each has in a round
_COSTLIEST = 5


@dataclass
class _Entrant:
    name: str
    runtime: str
    time: Callable[[float], float]
    costs: Callable[[], Mapping[str, float]]
    process: psutil.Process | None = None
    times: list[float] = field(default_factory=list)
    memory: int = 0


def bench(
    paths: Sequence[Path], source: Source | None, inputs: Arguments | None, threads: int, rounds: int,
    provider: str | None, journal: Journal,
) -> Timings:  # fmt: skip
    for option, value, least in ("--threads", threads, 1), ("--rounds", rounds, 3):
        if value < least:
            raise UsageError(f"{option} is at least {least}, not {value}.")
    journal.stage("Loading")
    feed = _feed(paths[0], inputs, provider if opening.target_of(paths[0]) == "onnx" else None)
    with contextlib.ExitStack() as stack:
        entrants = [stack.enter_context(_file(path, feed, threads, provider)) for path in paths]
        entrants += [stack.enter_context(_model(source, feed, threads, journal))] if source else []
        for done in range(-2, rounds):  # the first two warm up
            journal.stage(*(("Timing", done, rounds) if done >= 0 else ("Warming up",)))
            for index in np.random.default_rng(done + 2).permutation(len(entrants)):
                entrant = entrants[index]
                entrant.times += [entrant.time(_TURN)][: done >= 0]
                entrant.memory = max(entrant.memory, _memory(entrant.process) if entrant.process else 0)
        timings = [_timing(entrant, statistics.median(entrants[0].times)) for entrant in entrants]
    ports = [Port(name=name, shape=list(array.shape), dtype=array.dtype.name) for name, array in feed.items()]
    return Timings(timings, ports, threads)


def _memory(process: psutil.Process) -> int:
    """On Windows, a virtual environment's Python is a launcher with a child."""
    return sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))


def _feed(path: Path, inputs: Arguments | None, provider: str | None) -> Feed:
    """For the first file, in PyTorch's layout."""
    with Loaded(path, provider) as loaded:
        order = loaded._interface.to_model
        if inputs is not None:
            return {name: laid(array, order) for name, array in loaded._feeds(inputs.args, inputs.kwargs)[0].items()}
        for feed in guessing.guesses(loaded.inputs, loaded.valid_for, Example(), {}):
            with contextlib.suppress(RuntimeFailure):
                loaded(**feed)
                return {name: laid(array, order) for name, array in feed.items()}
    raise UsageError(
        f"{path} takes none of the inputs that we made up.", hint="Give one, such as --input x=1x3x224x224."
    )


@contextlib.contextmanager
def _file(path: Path, feed: Feed, threads: int, provider: str | None) -> Iterator[_Entrant]:
    runtime = opening.runtime_of(path, provider if opening.target_of(path) == "onnx" else None)
    limits = dict.fromkeys(["TORCHFERRY_THREADS", "TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS"], str(threads))
    with Runner(
        replace(runtime, environment={**runtime.environment, **limits, "TF_NUM_INTEROP_THREADS": "1"})
    ) as runner:
        interface = opening.describe(path, runner)
        runner.open(path)
        names, order = [port["name"] for port in interface.inputs], interface.to_file
        if len(names) != len(feed):
            raise UsageError(f"{path} takes {len(names)} inputs, and the first file {len(feed)}.")
        arrays = [feed[name] for name in names] if feed.keys() == set(names) else feed.values()
        own = {name: laid(array, order) for name, array in zip(names, arrays)}
        time, costs = functools.partial(runner.time, own), functools.partial(runner.costs, path, own)
        yield _Entrant(str(path), runner.name, time, costs, psutil.Process(runner.pid))


@contextlib.contextmanager
def _model(source: Source, feed: Feed, threads: int, journal: Journal) -> Iterator[_Entrant]:
    import torch

    from torchferry.api import model_jobs

    with (
        model_jobs.scope(journal) as compat,
        model_jobs.subject_of(source, Example(), compat, [feed]) as subject,
        subject.fresh(),
    ):
        tensors = subject.tensors(subject.example)

        def costs() -> dict[str, float]:
            with torch.autograd.profiler.profile() as profile:
                subject.invoke(tensors)
            return {each.key: each.self_cpu_time_total for each in profile.key_averages()}

        torch.set_num_threads(threads)
        yield _Entrant(
            str(source.model), "PyTorch", functools.partial(serving.median_time, subject.invoke, tensors), costs
        )


def _timing(entrant: _Entrant, first: float) -> Timing:
    (low, median, high), costs = statistics.quantiles(entrant.times), collections.Counter(entrant.costs())
    return Timing(
        name=entrant.name, runtime=entrant.runtime, median=median, spread=(high - low) / median, ratio=median / first,
        peak_memory=entrant.memory or None,
        operators={name: cost / costs.total() for name, cost in costs.most_common(_COSTLIEST) if cost},
    )  # fmt: skip
