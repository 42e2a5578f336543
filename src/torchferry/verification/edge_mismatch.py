"""Decides whether a mismatch at an edge, which ill-conditioning does not explain, is a refusal or a warning.

It is a refusal, with two exceptions:

- The model computes a NaN on the way, which it does not for the example. What `argmax`, a comparison or a cast then
  makes of it differs among PyTorch's own kernels, so the model has no one answer.
- The values are far from the example's, and the graph is not shown to be wrong there (see `specification`). Then the
  runtime approximates an operator, and the file is right for every input that is like the example.

Each exception gives a warning that names the operator and the values.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from torchferry.core.arrays import Feed, Outputs
from torchferry.core.errors import ConversionError, InputRejected
from torchferry.core.evidence import Activation
from torchferry.runtimes import tracing
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.verification import divergence
from torchferry.verification.comparison import Comparison
from torchferry.verification.probes import Probe
from torchferry.verification.reference import Reference


def warning_for_nan(reference: Reference, probe: Probe, problem: str) -> str | None:
    """Returns the warning, if the reference computes a NaN on this probe and none on the example."""
    with contextlib.suppress(InputRejected, ConversionError):
        first = _first_with_nan(reference.activations(probe.feed))
        if first is not None and _first_with_nan(reference.activations(reference.example)) is None:
            return f"On {probe.label}, the model computes NaN in {_name(first)}, and the file then differs: {problem}"
    return None


def warning_for_runtime(
    comparison: Comparison, by_specification: Callable[[], Outputs], runtime: str, label: str
) -> str | None:
    """Returns the start of the warning for a far edge, or None if the graph itself is wrong there."""
    try:
        outputs = by_specification()
    except RuntimeFailure:
        return f"On {label}, the file does not match the model, and we could not tell whether {runtime} is the cause"
    if not comparison.accepts(outputs):
        return None
    return f"On {label}, {runtime} does not match the model, although the graph is right there"


def describe_operator(
    reference: Reference, probe: Probe, runner: Runner, path: Path, file_feed: Feed, got: Outputs, output: str
) -> str:
    """Returns a sentence on the first operator whose result differs and the values that it gets, or an empty one."""
    try:
        activations = reference.activations(probe.feed)
        in_file = tracing.activations(path, runner, file_feed)
    except (InputRejected, ConversionError):
        return ""
    suspect = divergence.first_suspect(activations, in_file, got, output)
    if suspect is None:
        return ""
    if not suspect.parents:
        return f"It begins in {_name(suspect)}, on inputs {_span(list(probe.feed.values()))}."
    # An error in a very small value shows only in the next operator, which magnifies it.
    source = activations[suspect.parents[0]]
    text = f"It begins in {_name(suspect)}, on values {_span([source.array])} that {source.operation} gives"
    operands = [activations[index].array for index in source.parents] or list(probe.feed.values())
    return f"{text} for values {_span(operands)}."


def _first_with_nan(activations: Sequence[Activation]) -> Activation | None:
    return next((each for each in activations if each.array.dtype.kind == "f" and np.isnan(each.array).any()), None)


def _name(activation: Activation) -> str:
    operation = activation.operation or activation.name
    return f"{operation} ({' '.join(activation.where.split())})" if activation.where else operation


def _span(arrays: Sequence[np.ndarray]) -> str:
    values = np.concatenate([array.ravel().astype(np.float64) for array in arrays])
    return f"from {values.min(initial=np.inf):.3g} to {values.max(initial=-np.inf):.3g}"
