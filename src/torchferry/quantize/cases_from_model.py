"""Makes the cases on which `verify` compares a quantized file with its model. `stated_error.py` judges them.

They are the probes of a float file, less those at the edges: no error is stated for zeros, or for 100 times the values.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torchferry.core.errors import InputRejected
from torchferry.core.interface import QuantizationError
from torchferry.quantize import stated_error
from torchferry.verification.captured_graph import Baseline
from torchferry.verification.cases import Case
from torchferry.verification.prober import Prober
from torchferry.verification.probes import Probe
from torchferry.verification.verifier import Verifier


def cases_for(baseline: Baseline, verifier: Verifier) -> list[Case]:
    """The verifier has run nothing. It only gives the arrays the file's names and layout."""
    stated = verifier.interface.precision
    assert stated is not None
    precision = stated_error.with_inputs_renamed(stated, verifier.inputs)
    for name in stated_error.inputs_beyond_ranges(verifier.reference.example, precision):
        low, high = precision["ranges"][name]
        verifier.diagnostics.warn(
            f"The example's '{name}' goes beyond the values that the file was calibrated on, from {low:.3g} to "
            f"{high:.3g}. The file clips such values, and was verified only within that range."
        )

    probes = _calls_in_a_row(baseline) if baseline.sequences else _ordinary_probes(verifier)
    cases = []
    for probe in probes:
        clipped = probe if probe.is_given else _clipped(probe, precision, verifier)
        tensors = clipped.tensors()
        expected = {file_name: verifier.to_file_layout(tensors[name]) for file_name, name in verifier.outputs.items()}
        sizes = verifier.plan.domain.axes.sizes(probe.feed)
        cases.append(Case(probe.label, sizes, probe.is_given, verifier.file_feed(clipped), expected))
    return cases


def _ordinary_probes(verifier: Verifier) -> Iterator[Probe]:
    prober = Prober(verifier.reference, verifier.plan, verifier.diagnostics, may_select=False)
    yield from (probe for probe in prober if not probe.is_edge)
    verifier.weak_evidence.warn_of_unverified_sizes(prober)


def _calls_in_a_row(baseline: Baseline) -> Iterator[Probe]:
    """Each call gets the model's state, so its next state is judged like any output."""
    reference = baseline.reference
    assert reference is not None
    assert baseline.state is not None
    yield Probe("the example", reference.example, reference.expected)
    yield from baseline.plan.guard_probes
    for sequence in baseline.sequences:
        state = baseline.state.first
        for call in sequence:
            feed = call.feed | state | call.jump
            expected = reference.run(feed)
            state = {pair["input"]: expected[pair["output"]] for pair in baseline.state.pairs}
            if not call.is_far:
                yield Probe(call.label, feed, expected, is_given=call.is_given)


def _clipped(probe: Probe, precision: QuantizationError, verifier: Verifier) -> Probe:
    """Returns the probe within the calibrated ranges, or as it is if the model rejects that."""
    feed = stated_error.within_ranges(probe.feed, precision)
    if any((feed[name] != array).any() for name, array in probe.feed.items()):
        with contextlib.suppress(InputRejected):
            return Probe(probe.label, feed, verifier.reference.run(feed))
    return probe
