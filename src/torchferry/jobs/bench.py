"""The job of `torchferry bench`: times files, and perhaps their PyTorch model, on the same input.

A machine's speed drifts with its load and temperature. So all contenders are loaded at once, and timed in many short
rounds, in another order each round. Drift then hits them alike, and their ratio is steadier than any one time.
"""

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

from torchferry.core import state_file
from torchferry.core.arrays import Feed
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.core.interface import Port
from torchferry.core.job_results import Timing, Timings
from torchferry.generation import decoding, folder, step_timing
from torchferry.jobs.load import FileSession
from torchferry.options.groups import Request
from torchferry.options.inputs import Arguments, InputOptions
from torchferry.quantize import stateful_runs
from torchferry.runtimes import serving
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.runtimes.runtime import Runtime
from torchferry.targets import registry
from torchferry.verification import synthetic_inputs
from torchferry.verification.verifier import permute_4d

#: The time that each contender has in a round.
_SECONDS_PER_ROUND = 0.05
_WARM_UP_ROUNDS = 2
#: The quartiles of fewer rounds would say nothing.
_MIN_ROUNDS = 3
#: The number of operator types that are listed for each contender.
_COSTLIEST_OPERATORS = 5


@dataclass
class _Contender:
    """A file or a model that is being timed, with its measurements so far."""

    name: str
    runtime: str
    #: Runs it for that many seconds, and returns the median time of a run.
    measure_time: Callable[[float], float]
    #: Returns the time that it spends in each type of operator.
    measure_operators: Callable[[], Mapping[str, float]]
    #: The worker that runs it. PyTorch runs in our own process, whose memory says little.
    process: psutil.Process | None = None
    times: list[float] = field(default_factory=list)
    peak_memory: int = 0


def run(paths: Sequence[Path], request: Request, threads: int, rounds: int, diagnostics: Diagnostics) -> Timings:
    """The first file decides the input, and the others' times are given as ratios to its time."""
    _require_at_least("--threads", threads, 1)
    _require_at_least("--rounds", rounds, _MIN_ROUNDS)
    provider = request.target.provider
    diagnostics.stage("Loading")
    if any(map(folder.is_generation_folder, paths)):
        return _time_folders(paths, request, threads, rounds, diagnostics)
    feed = _shared_feed(paths[0], request.inputs.inputs, provider)

    with contextlib.ExitStack() as stack:
        contenders = [stack.enter_context(_open_file(path, feed, threads, provider)) for path in paths]
        if request.model.model:
            contenders.append(stack.enter_context(_open_model(request, feed, threads, diagnostics)))
        _measure(contenders, rounds, diagnostics)
        baseline = statistics.median(contenders[0].times)
        timings = [_timing(contender, baseline) for contender in contenders]
    ports = [Port(name=name, shape=list(array.shape), dtype=array.dtype.name) for name, array in feed.items()]
    return Timings(timings, ports, threads)


def _time_folders(
    paths: Sequence[Path], request: Request, threads: int, rounds: int, diagnostics: Diagnostics
) -> Timings:
    """Times the step for one token, in folders that `--generate` wrote."""
    if request.model.model or request.inputs.inputs:
        raise UsageError("A folder that generates text is timed on tokens of ours, with no --model and no --input.")
    with contextlib.ExitStack() as stack:
        contenders = [stack.enter_context(_open_folder(path, threads, request.target.provider)) for path in paths]
        _measure(contenders, rounds, diagnostics)
        baseline = statistics.median(contenders[0].times)
        timings = [_timing(contender, baseline) for contender in contenders]
    for timing in timings:
        timing["tokens_per_second"] = 1 / timing["median"]
    return Timings(timings, [Port(name="input_ids", shape=[1, step_timing.PROMPT_LENGTH], dtype="int64")], threads)


def _require_at_least(flag: str, value: int, least: int) -> None:
    if value < least:
        raise UsageError(f"{flag} is at least {least}, not {value}.")


# The input


def _shared_feed(path: Path, inputs: Arguments | None, provider: str | None) -> Feed:
    """Returns the user's input for the first file, or else one that is made up. It is in PyTorch's layout."""
    with contextlib.closing(FileSession(path, _provider_for(path, provider))) as session:
        feed = _made_up_feed(session, path) if inputs is None else session.prepare(inputs.args, inputs.kwargs).feed
        names = [port["name"] for port in session.interface.own_inputs]
        return {name: permute_4d(feed[name], session.interface.to_model) for name in names}


def _made_up_feed(session: FileSession, path: Path) -> Feed:
    interface = session.interface
    for feed in synthetic_inputs.candidate_feeds(interface.own_inputs, interface.valid_for, InputOptions(), {}):
        with contextlib.suppress(RuntimeFailure, UsageError):
            session.run((), feed)
            return feed
    hint = "Give one, such as --input x=1x3x224x224."
    raise UsageError(f"{path} takes none of the inputs that we made up.", hint=hint)


# The contenders


def _provider_for(path: Path, provider: str | None) -> str | None:
    """Files of several targets are timed together, and the provider is only for those that take one."""
    if "provider" in registry.of_file(path).options:
        return provider
    return None


def _with_threads(runtime: Runtime, threads: int) -> Runtime:
    """Sets the variables by which each runtime's worker chooses its number of threads."""
    environment = {
        **runtime.environment,
        "TORCHFERRY_THREADS": str(threads),
        "TF_NUM_INTRAOP_THREADS": str(threads),
        "OMP_NUM_THREADS": str(threads),
        "TF_NUM_INTEROP_THREADS": "1",
    }
    return replace(runtime, environment=environment)


@contextlib.contextmanager
def _open_file(path: Path, feed: Feed, threads: int, provider: str | None) -> Iterator[_Contender]:
    """The file gets the shared inputs by name if it has the same names, and else in order."""
    runtime = registry.runtime_of(path, _provider_for(path, provider))
    with Runner(_with_threads(runtime, threads)) as runner:
        interface = registry.of_file(path).open(path, runner)
        names = [port["name"] for port in interface.own_inputs]
        if len(names) != len(feed):
            raise UsageError(f"{path} takes {len(names)} inputs, and the first file {len(feed)}.")
        if feed.keys() != set(names):
            feed = dict(zip(names, feed.values()))
        file_feed = {name: permute_4d(feed[name], interface.to_file) for name in names}
        if interface.state:  # It is timed on a second call, as most calls are like that.
            file_feed |= state_file.read(path, interface)
            second_call = file_feed | interface.next_state(runner.run(file_feed))
            if stateful_runs.fits(interface, second_call):
                file_feed = second_call
        yield _Contender(
            name=str(path),
            runtime=runner.name,
            measure_time=functools.partial(runner.time, file_feed),
            measure_operators=functools.partial(runner.operator_times, path, file_feed),
            process=psutil.Process(runner.pid),
        )


@contextlib.contextmanager
def _open_folder(path: Path, threads: int, provider: str | None) -> Iterator[_Contender]:
    """An encoder runs once, and is not timed."""
    manifest = folder.Manifest.read(path)
    encoded = {}
    if manifest.encoder_input is not None:
        with contextlib.closing(FileSession(path / folder.ENCODER_FILE, provider)) as encoder:
            inputs = step_timing.encoder_inputs(encoder.interface.inputs)
            encoded = decoding.from_encoder(inputs, encoder.runner.run(inputs))
    file = path / manifest.decoder_file
    with Runner(_with_threads(registry.runtime_of(file, provider), threads)) as runner:
        ports = registry.of_file(file).open(file, runner).inputs
        yield _Contender(
            name=str(path),
            runtime=runner.name,
            measure_time=lambda _: step_timing.median_step(decoding.Decoding(runner, ports, encoded)),
            measure_operators=functools.partial(runner.operator_times, file, step_timing.later_step(ports, encoded)),
            process=psutil.Process(runner.pid),
        )


@contextlib.contextmanager
def _open_model(request: Request, feed: Feed, threads: int, diagnostics: Diagnostics) -> Iterator[_Contender]:
    # Timing files alone needs no torch.
    import torch

    from torchferry.pipeline import model_source

    inputs = InputOptions(variables=request.inputs.variables)
    with (
        model_source.model_scope(diagnostics) as compat,
        model_source.open_bound_model(request.model, inputs, compat, lambda: [feed]) as bound_model,
        bound_model.isolated_run(),
    ):
        tensors = bound_model.tensors(bound_model.example)

        def measure_operators() -> dict[str, float]:
            with torch.autograd.profiler.profile() as profile:
                bound_model.invoke(tensors)
            return {event.key: event.self_cpu_time_total for event in profile.key_averages()}

        torch.set_num_threads(threads)
        yield _Contender(
            name=str(request.model.model),
            runtime="PyTorch",
            measure_time=functools.partial(serving.median_time, bound_model.invoke, tensors),
            measure_operators=measure_operators,
        )


# Measuring


def _measure(contenders: Sequence[_Contender], rounds: int, diagnostics: Diagnostics) -> None:
    """Fills in each contender's times and peak memory."""
    for round_number in range(_WARM_UP_ROUNDS + rounds):
        is_warm_up = round_number < _WARM_UP_ROUNDS
        if is_warm_up:
            diagnostics.stage("Warming up")
        else:
            diagnostics.stage("Timing", round_number - _WARM_UP_ROUNDS, rounds)
        for index in np.random.default_rng(round_number).permutation(len(contenders)):
            contender = contenders[index]
            seconds = contender.measure_time(_SECONDS_PER_ROUND)
            if not is_warm_up:
                contender.times.append(seconds)
            if contender.process is not None:
                contender.peak_memory = max(contender.peak_memory, _resident_memory(contender.process))


def _resident_memory(process: psutil.Process) -> int:
    """Counts the children too, since on Windows a virtual environment's Python is only a launcher."""
    family = [process, *process.children(recursive=True)]
    return sum(member.memory_info().rss for member in family)


def _timing(contender: _Contender, baseline: float) -> Timing:
    lower_quartile, median, upper_quartile = statistics.quantiles(contender.times)
    costs = collections.Counter(contender.measure_operators())
    costliest = costs.most_common(_COSTLIEST_OPERATORS)
    return Timing(
        name=contender.name,
        runtime=contender.runtime,
        median=median,
        spread=(upper_quartile - lower_quartile) / median,
        ratio=median / baseline,
        peak_memory=contender.peak_memory or None,
        operators={op_type: cost / costs.total() for op_type, cost in costliest if cost},
    )
