"""Holds a quantized file to the error that it states. `verify` does that in place of the tolerances of float32.

A file's `error` was measured on real inputs, but most probes are made up, and the error on those can be quite another.
So the file also states its median and its worst error on the probes of its conversion. Say it states

    error 0.04, max_error 0.1, median_probe_error 0.07, worst_probe_error 0.2

New inputs may have twice the error that was measured, and in any case `max_error`. So:

- the real inputs together may have 0.1,
- the median of the made-up ones may be 0.14, which finds a fault in the weights,
- and each made-up one may have 0.4, which finds a fault at one size or on one branch.

Weights that differ a little hide within such errors. They are told apart by the checksum in the file's metadata.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchferry.core.arrays import Feed, Outputs
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import MismatchError
from torchferry.core.evidence import Check
from torchferry.core.interface import QuantizationError, describe_shape
from torchferry.quantize.error import quantization_error, warn_of_unmeasured_outputs
from torchferry.verification.cases import Case

#: New inputs may have this multiple of an error that was measured.
_MARGIN = 2
#: An output of fewer elements has no deviation to speak of, so its error is taken over all probes together.
_FEWEST_ELEMENTS = 32
#: A limit above this lets much damage pass.
_WEAK_LIMIT = 0.5
#: A `max_error` above the weak limit only said to quantize every layer. This takes its place.
_USUAL_MAX_ERROR = 0.1
#: An error of this multiple of what was measured gets a warning, even within its limit.
_SUSPICIOUS_MULTIPLE = 5
#: An older file states no errors on probes. On noise, a trained ResNet-18 has about these multiples of its `max_error`.
_ASSUMED_MEDIAN = 1.5
_ASSUMED_WORST = 2.5
#: A file that gives the mean of the right outputs, whatever its input, has this error.
_USELESS_ERROR = 1.0
_REAL_INPUTS_HINT = "Its error is stated for inputs like those of its calibration. Give such with --input and --sample."


class _WorstOutput(NamedTuple):
    """The output with the largest error in one case. The error comes first, so that `max` compares by it."""

    error: float
    name: str


class _Limits(NamedTuple):
    """The most error for the real inputs together, for the median of the made-up ones, and for any single one."""

    real: float
    median: float
    single: float

    @classmethod
    def of(cls, precision: QuantizationError) -> _Limits:
        permitted = precision["max_error"]
        if permitted > _WEAK_LIMIT:
            permitted = _USUAL_MAX_ERROR
        real = max(permitted, _MARGIN * precision["error"])
        median = max(real, _MARGIN * precision.get("median_probe_error", _ASSUMED_MEDIAN * permitted))
        single = max(_MARGIN * real, _MARGIN * precision.get("worst_probe_error", _ASSUMED_WORST * permitted))
        return cls(real, median, single)


def with_inputs_renamed(precision: QuantizationError, names: Mapping[str, str]) -> QuantizationError:
    """`names` has the new name of each of the file's inputs. Another tool may have renamed one that has a range."""
    ranges = {names[name]: bounds for name, bounds in precision.get("ranges", {}).items() if name in names}
    return precision | {"ranges": ranges}


def within_ranges(feed: Feed, precision: QuantizationError) -> Feed:
    """Clips made-up inputs to the values that calibration saw. Beyond those, the file states no error."""
    clipped = dict(feed)
    for name, (low, high) in precision.get("ranges", {}).items():
        if name in feed:
            clipped[name] = np.asarray(np.clip(feed[name], low, high), feed[name].dtype)
    return clipped


def inputs_beyond_ranges(feed: Feed, precision: QuantizationError) -> list[str]:
    """Returns the inputs that clipping would change by more than a step of int8, on average."""
    clipped = within_ranges(feed, precision)
    names = []
    for name, (low, high) in precision.get("ranges", {}).items():
        if name not in feed or not feed[name].size:
            continue
        if np.sqrt(np.mean((feed[name] - clipped[name]) ** 2)) > (high - low) / 255:
            names.append(name)
    return names


def probe_errors(cases: Sequence[Case], got: Sequence[Outputs]) -> list[float]:
    """Returns the errors of the made-up cases, as `judge` measures them."""
    worst = _worst_outputs(cases, got)
    return [each.error for case, each in zip(cases, worst) if not case.is_real]


def judge(
    cases: Sequence[Case], got: Sequence[Outputs], precision: QuantizationError, diagnostics: Diagnostics
) -> None:
    """Adds a check for each case to the evidence. Raises MismatchError if the outputs are beyond the stated error."""
    for case, outputs in zip(cases, got, strict=True):
        _check_shapes(case, outputs)
    limits = _Limits.of(precision)
    worst = _worst_outputs(cases, got)
    real = [each for case, each in zip(cases, worst) if case.is_real]
    made_up = [each for case, each in zip(cases, worst) if not case.is_real]
    checks = [
        Check(probe=case.label, sizes=case.sizes, output=each.name, error=each.error, limit=limits.single)
        for case, each in zip(cases, worst)
    ]
    diagnostics.evidence.checks += checks

    findings = []
    if real:
        error = math.sqrt(statistics.fmean(each.error**2 for each in real))
        findings.append(_held(precision, f"the real inputs ({len(real)})", max(real).name, error, limits.real))
    if made_up:
        limit = limits.median
        if not real:
            limit = min(limit, _USELESS_ERROR)
        error = statistics.median_low(each.error for each in made_up)
        inputs = f"the median of the made-up inputs ({len(made_up)})"
        findings.append(_held(precision, inputs, max(made_up).name, error, limit))
    check = max(checks, key=lambda check: check["error"])
    findings.append(_held(precision, f"the worst, {check['probe']}", check["output"], check["error"], check["limit"]))

    diagnostics.note(
        f"The outputs are held to the stated error of {precision['kind']}, and not to the tolerances of float32: "
        f"{precision['error']:.3g} of a permitted {precision['max_error']:.3g}. A smaller fault would go unnoticed."
    )
    diagnostics.note(f"The error here is {'; '.join(findings)}.")
    warn_of_unmeasured_outputs([case.expected for case in cases], diagnostics)
    typical = statistics.median_low(each.error for each in worst)
    measured = max(precision["error"], precision.get("median_probe_error", 0))
    if typical > _SUSPICIOUS_MULTIPLE * measured > 0:
        diagnostics.warn(
            f"The error is permitted, but at {typical:.3g} it is far above the {measured:.3g} that was measured when "
            "the file was made. These inputs are unlike those, or the file has a small fault."
        )
    proves_little = "The stated error is so large that a match proves little."
    if real and limits.real > _WEAK_LIMIT:
        diagnostics.warn(proves_little)
    elif not real and limits.median > _WEAK_LIMIT:
        diagnostics.warn(f"{proves_little} {_REAL_INPUTS_HINT}")
    elif limits.single > _USELESS_ERROR:
        diagnostics.warn(
            f"The file states so large an error on its worst probe that each may have {limits.single:.3g}. "
            "A fault at one size or on one branch would go unnoticed."
        )


def check_weights(call: Mapping[str, Any] | None, other: Mapping[str, Any] | None, diagnostics: Diagnostics) -> None:
    """Raises MismatchError if two calls, as a file's metadata holds them, are of one model with different weights."""
    checksums = (call or {}).get("fingerprint")
    others = (other or {}).get("fingerprint")
    if isinstance(checksums, dict) and isinstance(others, dict):
        if checksums.get("weights") == others.get("weights"):
            diagnostics.note("The checksum of the weights is that of the model which the file was made from.")
            return
        if checksums.get("layers") == others.get("layers"):
            raise MismatchError(
                "The file was made from other weights: their checksum is not the model's.",
                hint="Load the weights that the file was made from, or convert these again.",
            )
    diagnostics.warn("No checksum ties the file to these weights, so it may be of others that differ only a little.")


def _held(precision: QuantizationError, inputs: str, output: str, error: float, limit: float) -> str:
    """Returns the words for an error that is within its limit, and raises for another."""
    if error <= limit:
        return f"{error:.3g} of {limit:.3g} on {inputs}"
    mismatch = MismatchError(
        f"The file does not match the model within its stated error of {precision['kind']}. "
        f"On {inputs}, '{output}' has the error {error:.3g}, and may have {limit:.3g}.",
        hint=f"The file is wrong, or of another model, or the inputs are untypical. {_REAL_INPUTS_HINT}",
    )
    mismatch.output = output
    raise mismatch


def _check_shapes(case: Case, got: Outputs) -> None:
    for name, expected in case.expected.items():
        if got[name].shape != expected.shape:
            shapes = f"{describe_shape(got[name].shape)}, not {describe_shape(expected.shape)}"
            raise MismatchError(f"On {case.label}, '{name}' has the shape {shapes}.")


def _worst_outputs(cases: Sequence[Case], got: Sequence[Outputs]) -> list[_WorstOutput]:
    errors = {name: _errors_of(name, cases, got) for name in cases[0].expected}
    return [max(_WorstOutput(errors[name][index], name) for name in errors) for index in range(len(cases))]


def _errors_of(name: str, cases: Sequence[Case], got: Sequence[Outputs]) -> list[float]:
    """Returns the error of one output in each case."""

    def error_on(indices: list[int]) -> float:
        expected = [{name: cases[index].expected[name]} for index in indices]
        return quantization_error([got[index] for index in indices], expected)

    errors = [error_on([index]) for index in range(len(cases))]
    for is_real in (False, True):
        small = [
            index
            for index, case in enumerate(cases)
            if case.is_real == is_real and case.expected[name].size < _FEWEST_ELEMENTS and math.isfinite(errors[index])
        ]
        together = error_on(small) if small else 0.0
        for index in small:
            errors[index] = together
    return errors
