"""Probes on disk, so that a file or another engine can be judged where there is no torch and no model."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from torchferry.core import arrays, staging
from torchferry.core.arrays import Feed, Outputs
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import MismatchError, UsageError, describe_exception
from torchferry.core.evidence import Check, LargestError
from torchferry.core.interface import Interface, describe_shape, read_interface, write_metadata
from torchferry.verification.tolerance import Tolerance, Verdict, distance
from torchferry.verification.verifier import Verifier

VERSION = 1
_INDEX = "cases.json"
_VARIANTS = 4  # of the model's other roundings: enough to include float64


def save(verifier: Verifier, staged_folder: Path, folder: Path, diagnostics: Diagnostics) -> None:
    """Writes the verifier's probes to `staged_folder`, which the caller's transaction publishes as `folder`."""
    with staging.writing(folder):
        _save(verifier, staged_folder)
    diagnostics.note(f"Saved {len(verifier.probe_results)} cases in {folder}.")


def _save(verifier: Verifier, stage: Path) -> None:
    """Under the file's names and in its layout. Another engine rounds otherwise, so the limits are measured in full."""
    stage.mkdir()
    listed = []
    for number, trial in enumerate(verifier.probe_results):
        feed, expected = trial.probe.feed, trial.probe.feed | trial.probe.expected
        variants = [
            *itertools.islice(verifier.reference.ulp_perturbed(feed), _VARIANTS),
            *verifier.reference.with_ties_broken(feed),
            *trial.perturbed_runs,
        ]
        parts: dict[str, Outputs] = {
            "inputs": verifier.file_feed(trial.probe),
            "expected": {},
            "limits": {},
            "ties": {},
        }
        for theirs, ours in verifier.outputs.items():
            limit, others = Tolerance().tolerances_and_jumps(expected[ours], [(feed | each)[ours] for each in variants])
            limit = np.maximum(
                limit, np.minimum(distance(trial.got[ours], expected[ours]), trial.worst_tolerances[ours])
            )
            parts["expected"][theirs], parts["limits"][theirs] = map(verifier.to_file_layout, (expected[ours], limit))
            if others := others + [trial.got[ours]] * (ours in trial.excused):
                parts["ties"][theirs] = np.stack([verifier.to_file_layout(each) for each in others])
        for part, named in parts.items():
            if named or part != "ties":
                arrays.write(stage / f"{number:02}_{part}.npz", named, compressed=part != "inputs")
        listed.append(
            {"name": f"{number:02}", "probe": trial.probe.label, "sizes": trial.sizes, "ties": bool(parts["ties"])}
        )
    index = {
        "version": VERSION,
        "file": json.loads(write_metadata(verifier.interface, with_ports=True)),
        "cases": listed,
    }
    (stage / _INDEX).write_text(json.dumps(index, indent=1), encoding="utf-8")


class SavedCases:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        #: Over the cases that `judge` has gone through.
        self.largest_error = LargestError()
        try:
            index = json.loads((folder / _INDEX).read_bytes())
            if index["version"] > VERSION:
                message = f"{folder} holds cases of version {index['version']}; this release reads up to {VERSION}."
                raise UsageError(message, hint="Upgrade torchferry.")
            self.interface: Interface = read_interface([], [], json.dumps(index["file"]), folder / _INDEX)
            self._cases = [(Path(c["name"]).name, str(c["probe"]), dict(c["sizes"]), c["ties"]) for c in index["cases"]]
        except (OSError, ValueError, KeyError, TypeError) as error:
            hint = "Cases are written by --save-cases."
            raise UsageError(f"Cannot read {folder / _INDEX}. {describe_exception(error)}", hint=hint) from error
        if not self._cases:
            raise UsageError(f"{folder / _INDEX} lists no case.")

    def judge(self, run: Callable[[str, Feed], Outputs]) -> Iterator[tuple[Check, Outputs, Outputs]]:
        """Gives each check with what was expected and got, and raises after a bad one. `run` gets a name and inputs."""
        for name, probe, sizes, has_ties in self._cases:
            inputs, expected, limits = (self._read(name, part) for part in ("inputs", "expected", "limits"))
            got, ties, verdicts = run(name, inputs), self._read(name, "ties") if has_ties else {}, {}
            for output, truth in expected.items():
                if got[output].shape != truth.shape:
                    shapes = f"{describe_shape(got[output].shape)}, not {describe_shape(truth.shape)}"
                    raise MismatchError(f"On case {name} ({probe}), '{output}' has the shape {shapes}.")
                error = np.min([distance(got[output], each) for each in (truth, *ties.get(output, ()))], 0)
                verdicts[output] = Verdict.of(got[output], truth, error, limits[output])
            for verdict in verdicts.values():
                self.largest_error = self.largest_error.combined(verdict.largest)
            output, worst = max(verdicts.items(), key=lambda item: item[1].share_of_tolerance)
            yield (
                Check(probe=probe, sizes=sizes, output=output, error=worst.error, limit=worst.tolerance),
                expected,
                got,
            )
            if not worst.passed:
                raise MismatchError(f"On case {name} ({probe}), '{output}' {worst}")

    def _read(self, name: str, part: str) -> Outputs:
        found = arrays.read(self.folder / f"{name}_{part}.npz")
        ports = {"inputs": self.interface.inputs, "ties": []}.get(part, self.interface.outputs)
        if missing := [port["name"] for port in ports if port["name"] not in found]:
            raise UsageError(f"{self.folder / name}_{part}.npz lacks '{missing[0]}'.")
        return found
