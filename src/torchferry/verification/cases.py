"""Saves probes to a folder, so that a file or another engine can be verified where there is no torch and no model.

    cases.json         the version, the file's interface, and the list of cases
    00_inputs.npz      the inputs of the first probe
    00_expected.npz    the reference's outputs
    00_limits.npz      the tolerance of each element of those
    00_ties.npz        other outputs that are as right, stacked on a new first axis; only if there are any

All arrays have the file's names and layout. An element passes if it is within its tolerance of the expected value,
or of one of the ties. The verifier measures tolerances only as far as its own file needs them. Another engine rounds
otherwise, and by then the reference is gone. So the tolerances are measured anew before they are saved. An edge
of which anything was skipped says nothing about another engine either, and is not saved.

The cases of a quantized file have no tolerances, as they are judged by the error that the file states.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchferry.core import arrays, staging
from torchferry.core.arrays import Feed, Outputs
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import MismatchError, UsageError, describe_exception
from torchferry.core.evidence import Check, LargestError
from torchferry.core.interface import Interface, Port, Sizes, describe_shape, read_interface, write_metadata
from torchferry.verification.tolerance import Tolerance, Verdict, distance, quantization_tolerance
from torchferry.verification.verifier import ProbeResult, Verifier

#: The newest version of the folder's format. Only the cases of a quantized file need it.
VERSION = 2
_FLOAT_VERSION = 1
_INDEX = "cases.json"
#: The number of the reference's perturbed runs for each case. It is enough to include the run in float64.
_PERTURBED_RUNS = 4
#: The first release did not store where a case's values come from, so there that is read from the label.
_REAL_LABEL = re.compile(r"sample \d+|call \d+ of the script")
_ORDINARY_LABEL = re.compile(r"the example|other values of .*|the other side of .*|\S+=\d+(, \S+=\d+)*")


@dataclass
class Case:
    """An input with the right outputs, and without tolerances. The arrays have the file's names and layout."""

    label: str
    sizes: Sizes
    #: Whether it is the user's data, and was not made up from the example.
    is_real: bool
    feed: Feed
    expected: Outputs


@dataclass
class _Expectations:
    """What the outputs of one case are judged by. Each dict has the file's names."""

    expected: Outputs = field(default_factory=dict)
    tolerances: Outputs = field(default_factory=dict)
    #: Only for the outputs that have any.
    ties: Outputs = field(default_factory=dict)


def save(verifier: Verifier, staged_folder: Path, folder: Path, diagnostics: Diagnostics) -> None:
    """Writes the verifier's probes to `staged_folder`, which the caller's transaction publishes as `folder`."""
    with staging.writing(folder):
        staged_folder.mkdir()
        entries = []
        results = [result for result in verifier.all_results if not (result.probe.is_edge and result.skipped)]
        for number, result in enumerate(results):
            entries.append(_save_case(verifier, result, staged_folder, f"{number:02}"))
        _write_index(_FLOAT_VERSION, verifier.interface, entries, staged_folder)
    diagnostics.note(f"Saved {len(results)} cases in {folder}.")


def save_quantized(
    cases: Sequence[Case], interface: Interface, staged_folder: Path, folder: Path, diagnostics: Diagnostics
) -> None:
    """As `save`, for a file whose `interface` states an error."""
    with staging.writing(folder):
        staged_folder.mkdir()
        entries = []
        for number, case in enumerate(cases):
            name = f"{number:02}"
            arrays.write(staged_folder / f"{name}_inputs.npz", case.feed)
            arrays.write(staged_folder / f"{name}_expected.npz", case.expected, compressed=True)
            entries.append(_Entry(name, case.label, case.sizes, has_ties=False, is_real=case.is_real, is_edge=False))
        _write_index(VERSION, interface, entries, staged_folder)
    diagnostics.note(f"Saved {len(cases)} cases in {folder}.")


def holds_cases(folder: Path) -> bool:
    return (folder / _INDEX).is_file()


def _write_index(version: int, interface: Interface, entries: Sequence[_Entry], folder: Path) -> None:
    metadata = json.loads(write_metadata(interface, with_ports=True))
    index = {"version": version, "file": metadata, "cases": [entry.to_json() for entry in entries]}
    (folder / _INDEX).write_text(json.dumps(index, indent=1), encoding="utf-8")


def _save_case(verifier: Verifier, result: ProbeResult, folder: Path, name: str) -> _Entry:
    """Writes the arrays of one case, and returns its entry in the index."""
    expectations = _measure_expectations(verifier, result)
    arrays.write(folder / f"{name}_inputs.npz", verifier.file_feed(result.probe))
    arrays.write(folder / f"{name}_expected.npz", expectations.expected, compressed=True)
    arrays.write(folder / f"{name}_limits.npz", expectations.tolerances, compressed=True)
    if expectations.ties:
        arrays.write(folder / f"{name}_ties.npz", expectations.ties, compressed=True)
    probe = result.probe
    return _Entry(name, probe.label, result.sizes, bool(expectations.ties), probe.is_given, probe.is_edge)


def _measure_expectations(verifier: Verifier, result: ProbeResult) -> _Expectations:
    feed = result.probe.feed
    variants = [
        *itertools.islice(verifier.reference.ulp_perturbed(feed), _PERTURBED_RUNS),
        *verifier.reference.with_ties_broken(feed),
        *result.perturbed_runs,
    ]
    if result.probe.is_edge:
        variants += verifier.reference.with_rounding_noise(feed)
    # An input may be an output too, so the outputs are looked up among both.
    tensors = feed | result.probe.expected
    variants = [feed | outputs for outputs in variants]

    noisy_runs = [feed | outputs for outputs in verifier.reference.with_quantization_noise(feed)]

    expectations = _Expectations()
    for file_name, name in verifier.outputs.items():
        expected = tensors[name]
        got = result.got[name]
        tolerance, ties = Tolerance().tolerances_and_jumps(expected, [variant[name] for variant in variants])
        if noisy_runs and expected.dtype.kind == "f":
            steps = quantization_tolerance(expected, [outputs[name] for outputs in noisy_runs])
            tolerance = np.where(steps > 0, steps, tolerance)
        # The file that was just verified must pass its own cases, so whatever it was allowed is allowed here too.
        accepted_error = np.minimum(distance(got, expected), result.worst_tolerances[name])
        tolerance = np.maximum(tolerance, accepted_error)
        if name in result.excused:
            ties = [*ties, got]

        expectations.expected[file_name] = verifier.to_file_layout(expected)
        expectations.tolerances[file_name] = verifier.to_file_layout(tolerance)
        if ties:
            expectations.ties[file_name] = np.stack([verifier.to_file_layout(tie) for tie in ties])
    return expectations


@dataclass
class _Entry:
    """An entry of the index."""

    #: The start of its files' names.
    name: str
    probe: str
    sizes: Sizes
    has_ties: bool
    is_real: bool
    is_edge: bool

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> _Entry:
        name = Path(entry["name"]).name  # an index must not lead out of its folder
        probe = str(entry["probe"])
        is_real = entry.get("real", bool(_REAL_LABEL.fullmatch(probe)))
        is_edge = entry.get("edge", not (is_real or _ORDINARY_LABEL.fullmatch(probe)))
        return cls(name, probe, dict(entry["sizes"]), entry["ties"], is_real, is_edge)

    def to_json(self) -> dict[str, Any]:
        kind = {"ties": self.has_ties, "real": self.is_real, "edge": self.is_edge}
        return {"name": self.name, "probe": self.probe, "sizes": self.sizes} | kind

    def __str__(self) -> str:
        return f"case {self.name} ({self.probe})"


class CaseResult(NamedTuple):
    """One judged case. The outputs have the names and the layout of the saved cases."""

    check: Check
    expected: Outputs
    got: Outputs


class SavedCases:
    """A folder of cases, opened by `verify --cases`. The arrays are read one case at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        #: Over the cases that `judge` has gone through.
        self.largest_error = LargestError()
        index_path = folder / _INDEX
        try:
            index = json.loads(index_path.read_bytes())
            if index["version"] > VERSION:
                message = f"{folder} holds cases of version {index['version']}; this release reads up to {VERSION}."
                raise UsageError(message, hint="Upgrade torchferry.")
            #: That of the file for which the cases were saved.
            self.interface: Interface = read_interface([], [], json.dumps(index["file"]), index_path)
            #: The error by which the cases are judged, if they have no tolerances.
            self.precision = self.interface.precision if index["version"] > _FLOAT_VERSION else None
            self._cases = [_Entry.from_json(entry) for entry in index["cases"]]
        except (OSError, ValueError, KeyError, TypeError) as error:
            hint = "Cases are written by --save-cases."
            raise UsageError(f"Cannot read {index_path}. {describe_exception(error)}", hint=hint) from error
        if not self._cases:
            raise UsageError(f"{index_path} lists no case.")

    def ordinary_cases(self) -> Iterator[tuple[str, Case]]:
        """Yields the cases that are not at an edge, each with the start of its files' names."""
        for entry in self._cases:
            if not entry.is_edge:
                feed = self._read(entry, "inputs", self.interface.inputs)
                expected = self._read(entry, "expected", self.interface.outputs)
                yield entry.name, Case(entry.probe, entry.sizes, entry.is_real, feed, expected)

    def judge(self, run: Callable[[str, Feed], Outputs]) -> Iterator[CaseResult]:
        """Yields the result of each case. `run` gets the name and the inputs of a case, and returns its outputs.

        A case with wrong values is yielded too, so that a report can show it. MismatchError is raised after that.
        """
        for case in self._cases:
            inputs = self._read(case, "inputs", self.interface.inputs)
            expected = self._read(case, "expected", self.interface.outputs)
            tolerances = self._read(case, "limits", self.interface.outputs)
            got = run(case.name, inputs)
            ties = self._read(case, "ties", required=[]) if case.has_ties else {}

            verdicts = _judge_outputs(case, got, _Expectations(expected, tolerances, ties))
            for verdict in verdicts.values():
                self.largest_error = self.largest_error.combined(verdict.largest)
            worst_output = max(verdicts, key=lambda name: verdicts[name].share_of_tolerance)
            worst = verdicts[worst_output]
            check = Check(
                probe=case.probe, sizes=case.sizes, output=worst_output, error=worst.error, limit=worst.tolerance
            )
            yield CaseResult(check, expected, got)
            if not worst.passed:
                raise MismatchError(f"On {case}, '{worst_output}' {worst}")

    def _read(self, case: _Entry, part: str, required: list[Port]) -> Outputs:
        path = self.folder / f"{case.name}_{part}.npz"
        stored = arrays.read(path)
        for port in required:
            if port["name"] not in stored:
                raise UsageError(f"{path} lacks '{port['name']}'.")
        return stored


def _judge_outputs(case: _Entry, got: Outputs, expectations: _Expectations) -> dict[str, Verdict]:
    """Judges each element by its distance to the nearest right value. Raises MismatchError for a wrong shape."""
    verdicts = {}
    for name, expected in expectations.expected.items():
        array = got[name]
        if array.shape != expected.shape:
            raise MismatchError(
                f"On {case}, '{name}' has the shape {describe_shape(array.shape)}, "
                f"not {describe_shape(expected.shape)}."
            )
        right_values = [expected, *expectations.ties.get(name, ())]
        error = np.min([distance(array, right) for right in right_values], axis=0)
        verdicts[name] = Verdict.of(array, expected, error, expectations.tolerances[name])
    return verdicts
