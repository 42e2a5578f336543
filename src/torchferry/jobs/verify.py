"""The job of `torchferry verify`. Against saved cases, it imports no torch."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torchferry.core import arrays
from torchferry.core.arrays import Feed, Outputs
from torchferry.core.diagnostics import Diagnostics, make_result
from torchferry.core.errors import MismatchError, UsageError
from torchferry.core.interface import TO_NCHW, TO_NHWC, Interface, Port
from torchferry.core.result import Result
from torchferry.core.staging import Transaction
from torchferry.jobs.reporting import describe_call, with_report
from torchferry.options.groups import FilePath, Request, TargetOptions
from torchferry.options.signatures import takes_options_of
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.targets import registry
from torchferry.verification import cases, port_matching
from torchferry.verification.diagnosis import verify_and_diagnose
from torchferry.verification.verifier import Verifier, permute_4d


@takes_options_of("verify")
def verify(path: FilePath | None = None, model: Any = None, inputs: Any = None, **options: Any) -> Result:
    """Compares a file from any tool with its model. The probes vary every axis that the file declares dynamic.

    With `cases` in place of the model, it repeats saved probes; on the arrays in `outputs`, if there is no file.
    Raises ConversionError if they do not match.
    """
    keywords = {"model": model, "inputs": inputs, **options}
    diagnostics = Diagnostics()

    def job() -> Result:
        return run(None if path is None else Path(path), Request.from_keywords(**keywords), diagnostics)

    call = describe_call("verify", {"path": path, **keywords})
    return with_report(job, diagnostics, options.get("report"), call)


def run(path: Path | None, request: Request, diagnostics: Diagnostics) -> Result:
    """Verifies in whichever of the three forms the request has."""
    saved = request.saved_cases
    has_model = request.model.model is not None
    if path is not None and has_model and saved.cases is None and saved.outputs is None:
        return _against_model(path, request, diagnostics)
    if saved.cases is not None and not has_model and request.output.save_cases is None:
        if path is not None and saved.outputs is None:
            with _opened(path, request.target) as (interface, runner):
                return _of_file(cases.SavedCases(Path(saved.cases)), path, interface, runner, diagnostics)
        if path is None and saved.outputs is not None:
            return _of_outputs(cases.SavedCases(Path(saved.cases)), Path(saved.outputs), diagnostics)
    raise UsageError("verify takes FILE MODEL, or FILE --cases DIR, or --cases DIR --outputs GOT.")


@contextlib.contextmanager
def _opened(path: Path, options: TargetOptions) -> Iterator[tuple[Interface, Runner]]:
    """Starts the file's runtime, and reads its interface."""
    with Runner(registry.runtime_of(path, options.provider)) as runner:
        interface = registry.of_file(path).describe(path, runner)
        interface.verified = True  # A result is made of it only once the file has passed.
        interface.channels_last = interface.channels_last or options.channels_last
        yield interface, runner


def _against_model(path: Path, request: Request, diagnostics: Diagnostics) -> Result:
    cases_folder = request.output.save_cases
    with Transaction() as transaction, _opened(path, request.target) as (interface, runner):
        staged_cases = None if cases_folder is None else transaction.stage(Path(cases_folder), is_folder=True)
        # This imports torch, while the runtime starts.
        from torchferry.pipeline.model_source import open_model_baseline

        with open_model_baseline(interface, request.model, request.inputs, diagnostics) as baseline:
            diagnostics.stage("Verifying")
            verifier = Verifier(baseline, interface, runner, keeps_all_results=cases_folder is not None)
            verify_and_diagnose(verifier, path, diagnostics.evidence)
            interface.valid_for = baseline.plan.limits
            if cases_folder is not None and staged_cases is not None:
                cases.save(verifier, staged_cases, Path(cases_folder), diagnostics)
        transaction.commit()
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
    evidence.largest_error = saved.largest_error
    return make_result(diagnostics, interface, [str(path)], evidence.checks)
