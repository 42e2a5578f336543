"""The job of `torchferry verify`, which has three forms:

    verify FILE MODEL                     runs both on probes
    verify FILE --cases DIR               runs the file on saved cases
    verify --cases DIR --outputs GOT      judges what another engine made of saved cases

Only the first imports torch. A quantized file is held to its stated error, by `quantize/stated_error.py`.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torchferry.core import arrays, state_file
from torchferry.core.arrays import Feed, Outputs
from torchferry.core.diagnostics import Diagnostics, make_result
from torchferry.core.errors import MismatchError, UsageError
from torchferry.core.interface import SAME_ORDER, Interface, Port, QuantizationError
from torchferry.core.result import Result
from torchferry.core.staging import Transaction
from torchferry.jobs.reporting import describe_call, with_report
from torchferry.options.declaration import FilePath
from torchferry.options.groups import Request, TargetOptions
from torchferry.options.signatures import takes_options_of
from torchferry.quantize import cases_from_model, stated_error
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.targets import registry
from torchferry.verification import cases, port_matching
from torchferry.verification.captured_graph import Baseline
from torchferry.verification.diagnosis import verify_and_diagnose
from torchferry.verification.sequence_verifier import verifier_for
from torchferry.verification.tolerance import differing_outputs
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
        file = None if path is None else Path(path)
        return run(file, Request.from_keywords(**keywords), diagnostics)

    call = describe_call("verify", {"path": path, **keywords})
    return with_report(job, diagnostics, options.get("report"), call)


def run(path: Path | None, request: Request, diagnostics: Diagnostics) -> Result:
    """Verifies in whichever of the three forms the request has."""
    cases_folder = request.saved_cases.cases
    outputs_folder = request.saved_cases.outputs
    has_model = request.model.model is not None
    if path is not None and has_model and cases_folder is None and outputs_folder is None:
        return _file_against_model(path, request, diagnostics)
    if cases_folder is not None and not has_model and request.output.save_cases is None:
        if path is not None and outputs_folder is None:
            return _file_against_cases(path, Path(cases_folder), request.target, diagnostics)
        if path is None and outputs_folder is not None:
            return _outputs_against_cases(Path(outputs_folder), Path(cases_folder), diagnostics)
    raise UsageError("verify takes FILE MODEL, or FILE --cases DIR, or --cases DIR --outputs GOT.")


@contextlib.contextmanager
def _start_runtime(path: Path, options: TargetOptions) -> Iterator[tuple[Interface, Runner]]:
    """Starts the file's runtime, and reads the file's interface. The file need not be loaded by that."""
    with Runner(registry.runtime_of(path, options.provider)) as runner:
        interface = registry.of_file(path).describe(path, runner)
        interface.verified = True  # A result is made of it only once the file has passed.
        interface.channels_last = interface.channels_last or options.channels_last
        yield interface, runner


def _file_against_model(path: Path, request: Request, diagnostics: Diagnostics) -> Result:
    cases_folder = request.output.save_cases
    with Transaction() as transaction, _start_runtime(path, request.target) as (interface, runner):
        staged_cases = None
        if cases_folder is not None:
            staged_cases = transaction.stage(Path(cases_folder), is_folder=True)
        # This imports torch, while the runtime starts.
        from torchferry.pipeline.model_source import open_model_baseline

        with open_model_baseline(interface, request.model, request.inputs, diagnostics) as baseline:
            diagnostics.stage("Verifying")
            _check_first_state(path, interface, baseline)
            verifier = verifier_for(baseline, interface, runner, keeps_all_results=cases_folder is not None)
            quantized_cases = None
            if interface.precision:
                quantized_cases = _verify_quantized(path, baseline, verifier, diagnostics)
            else:
                verify_and_diagnose(verifier, path, diagnostics.evidence)
            interface.valid_for = baseline.plan.limits
            if cases_folder is not None and staged_cases is not None:
                if quantized_cases is None:
                    cases.save(verifier, staged_cases, Path(cases_folder), diagnostics)
                else:
                    cases.save_quantized(quantized_cases, interface, staged_cases, Path(cases_folder), diagnostics)
        transaction.commit()
    diagnostics.merge(baseline.diagnostics)
    return make_result(diagnostics, interface, [str(path)], diagnostics.evidence.checks)


def _verify_quantized(path: Path, baseline: Baseline, verifier: Verifier, diagnostics: Diagnostics) -> list[cases.Case]:
    """Returns the cases that the file has passed."""
    runner = verifier.runner
    interface = verifier.interface
    assert interface.precision is not None
    diagnostics.evidence.interface = interface
    diagnostics.evidence.runtime = runner.name
    try:
        runner.open(path)
    except RuntimeFailure as failure:
        raise MismatchError(f"The file does not load. {failure.message}") from failure
    diagnostics.notes += runner.notes

    made = cases_from_model.cases_for(baseline, verifier)
    got = [_run_case(runner, case.label, case.feed) for case in made]
    for name, expected in made[0].expected.items():
        if got[0][name].dtype != expected.dtype:
            raise MismatchError(f"The file gives '{name}' as {got[0][name].dtype}, and the model as {expected.dtype}.")
    _show_outputs(made[0].label, made[0].expected, got[0], interface, diagnostics)
    stated_error.judge(made, got, interface.precision, diagnostics)
    return made


def _run_case(runner: Runner, label: str, feed: Feed) -> Outputs:
    try:
        return runner.run(feed)
    except RuntimeFailure as failure:
        raise MismatchError(f"The file fails on {label}. {failure.message}") from failure


def _show_outputs(label: str, expected: Outputs, got: Outputs, layout: Interface, diagnostics: Diagnostics) -> None:
    """Keeps the outputs of one case for a report."""
    order = layout.to_model
    diagnostics.evidence.probe = label
    diagnostics.evidence.outputs = {
        name: (permute_4d(expected[name], order), permute_4d(got[name], order)) for name in expected
    }


def _check_first_state(path: Path, interface: Interface, baseline: Baseline) -> None:
    if baseline.state is None:
        return
    stored = state_file.read(path, interface)
    first_state = {baseline.aliases[name]: permute_4d(array, interface.to_model) for name, array in stored.items()}
    differing = differing_outputs(first_state, baseline.state.first)
    if differing:
        raise MismatchError(f"In {state_file.path_for(path)}, '{differing[0]}' is not what the model starts with.")


def _file_against_cases(path: Path, cases_folder: Path, options: TargetOptions, diagnostics: Diagnostics) -> Result:
    """The cases may have been saved for another file, with other names and another layout."""
    with _start_runtime(path, options) as (interface, runner):
        saved = cases.SavedCases(cases_folder)
        # These map the file's names to the saved ones.
        inputs = port_matching.match_ports(interface.inputs, _names(saved.interface.inputs), "input")
        outputs = port_matching.match_ports(interface.outputs, _names(saved.interface.outputs), "output")
        to_file = _layout_change(saved.interface, interface)
        to_saved = _layout_change(interface, saved.interface)

        def run_file(case_name: str, feed: Feed) -> Outputs:
            file_feed = {file_name: permute_4d(feed[name], to_file) for file_name, name in inputs.items()}
            results = _run_case(runner, f"case {case_name}", file_feed)
            return {name: permute_4d(results[file_name], to_saved) for file_name, name in outputs.items()}

        runner.open(path)
        diagnostics.notes += runner.notes
        diagnostics.evidence.runtime = runner.name
        if interface.precision or saved.precision:
            stated_error.check_weights(interface.call, saved.interface.call, diagnostics)
        if interface.precision and not saved.precision:
            precision = stated_error.with_inputs_renamed(interface.precision, inputs)
            _judge_by_stated_error(saved, run_file, precision, interface, diagnostics)
            return make_result(diagnostics, interface, [str(path)], diagnostics.evidence.checks)
        return _judge_cases(saved, run_file, interface, path, diagnostics)


def _outputs_against_cases(outputs_folder: Path, cases_folder: Path, diagnostics: Diagnostics) -> Result:
    saved = cases.SavedCases(cases_folder)

    def read_outputs(case_name: str, _: Feed) -> Outputs:
        path = outputs_folder / f"{case_name}_outputs.npz"
        hint = f"Run the engine on {case_name}_inputs.npz, and save its outputs there under their names."
        got = arrays.read(path, hint)
        for name, array in got.items():
            if array.dtype.kind not in "biuf":
                raise UsageError(f"In {path}, '{name}' does not hold numbers.")
        ports = [Port(name=name, shape=[], dtype="") for name in got]
        saved_names = port_matching.match_ports(ports, _names(saved.interface.outputs), "output")
        return {saved_name: got[name] for name, saved_name in saved_names.items()}

    interface = dataclasses.replace(saved.interface, verified=True)
    return _judge_cases(saved, read_outputs, interface, outputs_folder, diagnostics)


def _judge_cases(
    saved: cases.SavedCases,
    get_outputs: Callable[[str, Feed], Outputs],
    interface: Interface,
    path: Path,
    diagnostics: Diagnostics,
) -> Result:
    """Judges every case, and keeps the evidence for a report. Raises MismatchError at the first that fails."""
    evidence = diagnostics.evidence
    if saved.precision:
        _judge_by_stated_error(saved, get_outputs, saved.precision, interface, diagnostics)
        return make_result(diagnostics, interface, [str(path)], evidence.checks)
    diagnostics.stage("Verifying")
    evidence.interface = interface
    for check, expected, got in saved.judge(get_outputs):
        evidence.checks.append(check)
        # A report shows the outputs of the case that failed, or else those of the first.
        if evidence.probe is None or check["error"] > check["limit"]:
            _show_outputs(check["probe"], expected, got, saved.interface, diagnostics)
    evidence.largest_error = saved.largest_error
    return make_result(diagnostics, interface, [str(path)], evidence.checks)


def _judge_by_stated_error(
    saved: cases.SavedCases,
    get_outputs: Callable[[str, Feed], Outputs],
    precision: QuantizationError,
    interface: Interface,
    diagnostics: Diagnostics,
) -> None:
    """The ranges in `precision` have the names of the saved inputs. A float file's cases may go beyond them."""
    diagnostics.stage("Verifying")
    diagnostics.evidence.interface = interface
    judged = []
    got = []
    for name, case in saved.ordinary_cases():
        if saved.precision or case.is_real or not stated_error.inputs_beyond_ranges(case.feed, precision):
            judged.append(case)
            got.append(get_outputs(name, case.feed))
        else:
            diagnostics.warn("The made-up cases that go beyond the values of the file's calibration were left out.")
    if not judged:
        raise UsageError(
            f"No case in {saved.folder} is within the values that the file was calibrated on.",
            hint="Save cases for this file, with: torchferry verify FILE MODEL --save-cases DIR",
        )
    _show_outputs(judged[0].label, judged[0].expected, got[0], saved.interface, diagnostics)
    stated_error.judge(judged, got, precision, diagnostics)


def _names(ports: Sequence[Port]) -> list[str]:
    return [port["name"] for port in ports]


def _layout_change(source: Interface, destination: Interface) -> Sequence[int]:
    """Returns the permutation that takes four axes from one file's layout to another's."""
    if source.channels_last == destination.channels_last:
        return SAME_ORDER
    if destination.channels_last:
        return destination.to_file
    return source.to_model
