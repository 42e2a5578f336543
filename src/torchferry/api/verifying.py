"""The job of `torchferry verify`. Against saved cases, it imports no torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torchferry.core import arrays
from torchferry.core.arrays import Feed, Outputs
from torchferry.core.diagnostics import Diagnostics, make_result
from torchferry.core.errors import MismatchError, UsageError
from torchferry.core.interface import TO_NCHW, TO_NHWC, Interface, Port
from torchferry.core.request import InputOptions, ModelOptions
from torchferry.core.result import Result
from torchferry.runtimes import opening
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.verification import cases, port_matching
from torchferry.verification.diagnosis import verify_and_diagnose
from torchferry.verification.verifier import Verifier, permute_4d


@dataclass
class Choices:
    provider: str | None = None
    channels_last: bool = False
    save_cases: Path | None = None
    cases: Path | None = None
    outputs: Path | None = None


def verify(
    path: Path | None, source: ModelOptions, example: InputOptions, choices: Choices, diagnostics: Diagnostics
) -> Result:
    given = [each is not None for each in (path, source.model, choices.cases, choices.outputs)]
    if given == [False, False, True, True] and choices.cases and choices.outputs and not choices.save_cases:
        return _of_outputs(cases.SavedCases(choices.cases), choices.outputs, diagnostics)
    if path is None or given[1] == given[2] or given[3] or (choices.cases and choices.save_cases):
        raise UsageError("verify takes FILE MODEL, or FILE --cases DIR, or --cases DIR --outputs GOT.")
    with (
        cases.keeping(choices.save_cases, diagnostics) as keep,
        Runner(opening.runtime_of(path, choices.provider)) as runner,
    ):
        interface = opening.describe(path, runner)
        interface = dataclasses.replace(
            interface, verified=True, channels_last=interface.channels_last or choices.channels_last
        )
        if choices.cases:
            return _of_file(cases.SavedCases(choices.cases), path, interface, runner, diagnostics)
        from torchferry.api import model_jobs

        with model_jobs.held_against(interface, source, example, diagnostics) as baseline:
            diagnostics.stage("Verifying")
            verifier = Verifier(baseline, interface, runner, keeps_trials=choices.save_cases is not None)
            verify_and_diagnose(verifier, path, diagnostics.evidence)
            interface.valid_for = baseline.plan.limits
            keep(verifier)
            diagnostics.merge(baseline.diagnostics)
            return make_result(diagnostics, interface, [str(path)], verifier.checks)


def _of_file(
    saved: cases.SavedCases, path: Path, interface: Interface, runner: Runner, diagnostics: Diagnostics
) -> Result:
    inputs = port_matching.match_ports(interface.inputs, [port["name"] for port in saved.interface.inputs], "input")
    outputs = port_matching.match_ports(interface.outputs, [port["name"] for port in saved.interface.outputs], "output")
    there, back = {(True, False): (TO_NHWC, TO_NCHW), (False, True): (TO_NCHW, TO_NHWC)}.get(
        (interface.channels_last, saved.interface.channels_last), ((0, 1, 2, 3), (0, 1, 2, 3))
    )

    def run(name: str, feed: Feed) -> Outputs:
        try:
            results = runner.run({theirs: permute_4d(feed[ours], there) for theirs, ours in inputs.items()})
        except RuntimeFailure as failure:
            raise MismatchError(f"The file fails on case {name}. {failure.message}") from failure
        return {ours: permute_4d(results[theirs], back) for theirs, ours in outputs.items()}

    runner.open(path)
    diagnostics.notes += runner.notes
    diagnostics.evidence.runtime = runner.name
    return _judged(saved, run, interface, path, diagnostics)


def _of_outputs(saved: cases.SavedCases, folder: Path, diagnostics: Diagnostics) -> Result:
    def read(name: str, _: Feed) -> Outputs:
        hint = f"Run the engine on {name}_inputs.npz, and save its outputs there under their names."
        got = arrays.read(folder / f"{name}_outputs.npz", hint)
        if odd := [key for key, array in got.items() if array.dtype.kind not in "biuf"]:
            raise UsageError(f"In {folder / name}_outputs.npz, '{odd[0]}' does not hold numbers.")
        ports = [Port(name=key, shape=[], dtype="") for key in got]
        names = port_matching.match_ports(ports, [port["name"] for port in saved.interface.outputs], "output")
        return {ours: got[theirs] for theirs, ours in names.items()}

    return _judged(saved, read, dataclasses.replace(saved.interface, verified=True), folder, diagnostics)


def _judged(
    saved: cases.SavedCases,
    run: Callable[[str, Feed], Outputs],
    interface: Interface,
    path: Path,
    diagnostics: Diagnostics,
) -> Result:
    diagnostics.stage("Verifying")
    evidence, back = diagnostics.evidence, TO_NCHW if saved.interface.channels_last else (0, 1, 2, 3)
    evidence.interface = interface
    for check, expected, got in saved.judge(run):
        evidence.checks.append(check)
        if evidence.probe is None or check["error"] > check["limit"]:
            evidence.probe = check["probe"]
            evidence.outputs = {
                name: (permute_4d(array, back), permute_4d(got[name], back)) for name, array in expected.items()
            }
    return make_result(diagnostics, interface, [str(path)], evidence.checks)
