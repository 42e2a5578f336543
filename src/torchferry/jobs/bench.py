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

from torchferry.core.arrays import Feed
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.core.interface import Port
from torchferry.core.job_results import Timing, Timings
from torchferry.jobs.load import Loaded
from torchferry.options.groups import Arguments, InputOptions, ModelOptions, Request
from torchferry.runtimes import serving
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.targets import registry
from torchferry.verification import synthetic_inputs
from torchferry.verification.verifier import permute_4d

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


def run(paths: Sequence[Path], request: Request, threads: int, rounds: int, diagnostics: Diagnostics) -> Timings:
    source = request.model if request.model.model else None
    inputs, provider = request.inputs.inputs, request.target.provider
    for option, value, least in ("--threads", threads, 1), ("--rounds", rounds, 3):
        if value < least:
            raise UsageError(f"{option} is at least {least}, not {value}.")
    diagnostics.stage("Loading")
    feed = _feed(paths[0], inputs, _provider_for(paths[0], provider))
    with contextlib.ExitStack() as stack:
        entrants = [stack.enter_context(_file(path, feed, threads, provider)) for path in paths]
        entrants += [stack.enter_context(_model(source, feed, threads, diagnostics))] if source else []
        for done in range(-2, rounds):  # the first two warm up
            diagnostics.stage(*(("Timing", done, rounds) if done >= 0 else ("Warming up",)))
            for index in np.random.default_rng(done + 2).permutation(len(entrants)):
                entrant = entrants[index]
                entrant.times += [entrant.time(_TURN)][: done >= 0]
                entrant.memory = max(entrant.memory, _memory(entrant.process) if entrant.process else 0)
        timings = [_timing(entrant, statistics.median(entrants[0].times)) for entrant in entrants]
    ports = [Port(name=name, shape=list(array.shape), dtype=array.dtype.name) for name, array in feed.items()]
    return Timings(timings, ports, threads)


def _provider_for(path: Path, provider: str | None) -> str | None:
    """Files of several targets are timed together, and the provider is for those that take one."""
    return provider if "provider" in registry.of_file(path).options else None


def _memory(process: psutil.Process) -> int:
    """On Windows, a virtual environment's Python is a launcher with a child."""
    return sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))


def _feed(path: Path, inputs: Arguments | None, provider: str | None) -> Feed:
    """For the first file, in PyTorch's layout."""
    with Loaded(path, provider) as loaded:
        order = loaded._interface.to_model
        if inputs is not None:
            return {
                name: permute_4d(array, order) for name, array in loaded._feeds(inputs.args, inputs.kwargs)[0].items()
            }
        for feed in synthetic_inputs.candidate_feeds(loaded.inputs, loaded.valid_for, InputOptions(), {}):
            with contextlib.suppress(RuntimeFailure):
                loaded(**feed)
                return {name: permute_4d(array, order) for name, array in feed.items()}
    raise UsageError(
        f"{path} takes none of the inputs that we made up.", hint="Give one, such as --input x=1x3x224x224."
    )


@contextlib.contextmanager
def _file(path: Path, feed: Feed, threads: int, provider: str | None) -> Iterator[_Entrant]:
    runtime = registry.runtime_of(path, _provider_for(path, provider))
    limits = dict.fromkeys(["TORCHFERRY_THREADS", "TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS"], str(threads))
    with Runner(
        replace(runtime, environment={**runtime.environment, **limits, "TF_NUM_INTEROP_THREADS": "1"})
    ) as runner:
        interface = registry.of_file(path).open(path, runner)
        names, order = [port["name"] for port in interface.inputs], interface.to_file
        if len(names) != len(feed):
            raise UsageError(f"{path} takes {len(names)} inputs, and the first file {len(feed)}.")
        arrays = [feed[name] for name in names] if feed.keys() == set(names) else feed.values()
        own = {name: permute_4d(array, order) for name, array in zip(names, arrays)}
        time, costs = functools.partial(runner.time, own), functools.partial(runner.costs, path, own)
        yield _Entrant(str(path), runner.name, time, costs, psutil.Process(runner.pid))


@contextlib.contextmanager
def _model(source: ModelOptions, feed: Feed, threads: int, diagnostics: Diagnostics) -> Iterator[_Entrant]:
    import torch

    from torchferry.pipeline import model_source

    with (
        model_source.model_scope(diagnostics) as compat,
        model_source.open_bound_model(source, InputOptions(), compat, [feed]) as bound_model,
        bound_model.isolated_run(),
    ):
        tensors = bound_model.tensors(bound_model.example)

        def costs() -> dict[str, float]:
            with torch.autograd.profiler.profile() as profile:
                bound_model.invoke(tensors)
            return {each.key: each.self_cpu_time_total for each in profile.key_averages()}

        torch.set_num_threads(threads)
        yield _Entrant(
            str(source.model), "PyTorch", functools.partial(serving.median_time, bound_model.invoke, tensors), costs
        )


def _timing(entrant: _Entrant, first: float) -> Timing:
    (low, median, high), costs = statistics.quantiles(entrant.times), collections.Counter(entrant.costs())
    return Timing(
        name=entrant.name, runtime=entrant.runtime, median=median, spread=(high - low) / median, ratio=median / first,
        peak_memory=entrant.memory or None,
        operators={name: cost / costs.total() for name, cost in costs.most_common(_COSTLIEST) if cost},
    )  # fmt: skip
