"""The cases of a file that is being quantized. It states its error on them, and `--save-cases` saves them.

Their right outputs are those of the verified float file.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

import numpy as np

from torchferry.core.arrays import Feed
from torchferry.core.interface import QuantizationError
from torchferry.quantize import stated_error
from torchferry.quantize.error import quantization_error
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.verification.cases import Case
from torchferry.verification.verifier import Verifier, permute_4d

#: Enough for a steady mean, in a folder that stays small.
_MOST_HELD_OUT_CASES = 8


def from_probes(verifier: Verifier, precision: QuantizationError) -> list[Case]:
    """Returns a case for each probe that is not at an edge. The verifier's runner must have the float file open."""
    cases = []
    for result in verifier.all_results:
        probe = result.probe
        if probe.is_edge:
            continue
        feed = verifier.file_feed(probe)
        expected = {name: verifier.to_file_layout(result.got[own_name]) for name, own_name in verifier.outputs.items()}
        if "ranges" in precision and not probe.is_given:
            clipped = stated_error.within_ranges(feed, precision)
            try:
                expected = verifier.runner.run(clipped)
                feed = clipped
            except RuntimeFailure:  # A float may stand for a size or an index.
                if not verifier.runner.is_alive:
                    raise
        cases.append(Case(probe.label, result.sizes, probe.is_given, feed, expected))
    return cases


def from_real_inputs(verifier: Verifier, feeds: Sequence[Feed], known: Sequence[Case]) -> list[Case]:
    """Returns cases for some of the feeds that are not among the `known` cases, with the float file open."""
    cases = []
    for number, feed in enumerate(feeds[:_MOST_HELD_OUT_CASES], 1):
        if any(all(np.array_equal(array, case.feed[name]) for name, array in feed.items()) for case in known):
            continue
        order = verifier.interface.to_model
        sizes = verifier.plan.domain.axes.sizes({verifier.inputs[name]: permute_4d(feed[name], order) for name in feed})
        cases.append(Case(f"held-out input {number}", sizes, True, feed, verifier.runner.run(feed)))
    return cases


def measured(cases: list[Case], runner: Runner, precision: QuantizationError) -> tuple[list[Case], QuantizationError]:
    """Runs the open, quantized file. Returns the cases on which its error is finite, and the error that it states.

    The error is infinite where quantization changes a shape, as for a detection whose score is on the threshold.
    """
    kept = []
    got = []
    for case in cases:
        outputs = runner.run(case.feed)
        if math.isfinite(quantization_error([outputs], [case.expected])):
            kept.append(case)
            got.append(outputs)
    errors = stated_error.probe_errors(kept, got) if kept else []
    if not errors:
        return kept, precision
    return kept, precision | {"median_probe_error": statistics.median_low(errors), "worst_probe_error": max(errors)}
