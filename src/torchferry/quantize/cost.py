"""Compares a quantized file with its float file in size and latency, and says when it is no quicker."""

from __future__ import annotations

from pathlib import Path

from torchferry.core import staging
from torchferry.core.arrays import Feed
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.interface import QuantizationError
from torchferry.runtimes.runner import Runner

#: The two files take turns, so that a busy spell of the machine hits both. Each counts with its quickest round.
_TURNS = 2
_ROUNDS_PER_TURN = 3
_SECONDS_PER_ROUND = 0.04
#: A smaller gain than this is within the noise of so brief a timing.
_QUICKER_RATIO = 0.95


def with_costs(
    precision: QuantizationError, float_path: Path, path: Path, runner: Runner, feed: Feed
) -> QuantizationError:
    """Each file has a folder to itself. The quantized one is left open."""
    float_times = []
    times = []
    for _ in range(_TURNS):
        float_times.append(latency(runner, float_path, feed))
        times.append(latency(runner, path, feed))
    return precision | {
        "size": staging.size_of(path.parent),
        "float_size": staging.size_of(float_path.parent),
        "latency": min(times),
        "float_latency": min(float_times),
    }


def latency(runner: Runner, path: Path, feed: Feed) -> float:
    """Opens the file, and returns the seconds of one run."""
    runner.open(path)
    return min(runner.time(feed, _SECONDS_PER_ROUND) for _ in range(_ROUNDS_PER_TURN))


def describe(precision: QuantizationError) -> str:
    size = precision["size"] / precision["float_size"]
    time = precision["latency"] / precision["float_latency"]
    return f"Against the float file, it has {size:.2f} of the size and takes {time:.2f} of the time here."


def warn_unless_quicker(precision: QuantizationError, diagnostics: Diagnostics) -> None:
    ratio = precision["latency"] / precision["float_latency"]
    if ratio > _QUICKER_RATIO:
        diagnostics.warn(
            f"The {precision['kind']} file is no quicker than the float file on this machine: it takes {ratio:.2f} of "
            "the time on the example. Time both with `torchferry bench` where they are to run."
        )
