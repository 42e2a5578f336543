"""Gets every intermediate tensor of a file, for finding the first wrong layer."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from torchferry.core.evidence import Activation
from torchferry.runtimes.runner import Runner


def activations(path: Path, runner: Runner, feed: Mapping[str, np.ndarray]) -> list[Activation]:
    """Runs the file once, and returns its activations in the order in which they are computed."""
    with runner.runtime.instrumented(path) as instrumented:
        arrays = runner.trace(instrumented, feed)
    return runner.runtime.describe_activations(path, arrays)
