"""Writes ONNX that has only what TensorRT's parser supports, and has TensorRT try it where that is installed.

The file is always verified in ONNX Runtime, and its nodes are checked against the table. `engine.py` does the rest.
"""

from __future__ import annotations

import dataclasses
import shlex
from pathlib import Path

import numpy as np
import onnx_ir as ir

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import MismatchError, RejectedByConsumer, UsageError
from torchferry.core.interface import Interface
from torchferry.graph import editing
from torchferry.graph.origins import source_line
from torchferry.lower import EngineTarget, legality, scaled_sizes
from torchferry.lower.builder import NoEquivalent
from torchferry.lower.legaliser import no_equivalent_error
from torchferry.optimize.patterns import nodes_of
from torchferry.quantize.error import quantization_error
from torchferry.quantize.quantizer import Quantization
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.runtimes.runtime import Runtime
from torchferry.targets.onnx.backend import OnnxBackend
from torchferry.targets.tensorrt import branches, engine, loops, narrow_integers, nested_branches, supported_ops
from torchferry.targets.tensorrt.profile import Profile
from torchferry.targets.tensorrt.quantizers import SymmetricInt8
from torchferry.targets.tensorrt.size_formulas import SizeFormulas
from torchferry.verification.captured_graph import CapturedGraph
from torchferry.verification.probes import Probe
from torchferry.verification.verifier import Verifier


class TensorRtBackend(OnnxBackend):
    """The backend of `--for tensorrt:VERSION`."""

    lowering_target: EngineTarget
    can_fail = False
    weight_writer = None

    def __init__(self, version: str, runtime: Runtime) -> None:
        self._version = version
        self._release = supported_ops.target_for_version(version)
        super().__init__(narrow_integers.allowed_in(self._release), runtime)
        self.replays_probes = engine.is_installed(version)
        #: What TensorRT has made of the file, for the user. It is None until an engine has been built.
        self._outcome: str | None = None

    def lower(self, model: ir.Model, imported: bool, diagnostics: Diagnostics) -> None:
        """Checks every node again at the end, as the rules for old opsets write nodes without asking the target."""
        release = self._release
        if not imported:
            scaled_sizes.compute_in_integers(model)
            loops.absorb_first_tests(model)
        branches.compare_sides(model)
        super().lower(model, imported, diagnostics)

        self._repair_control_flow(model)
        narrow_integers.widen(model, release)
        editing.clean_up(model)

        for node in model.graph.all_nodes():
            why = legality.why_illegal(node, release.opset, release)
            if why:
                raise no_equivalent_error(node, release, why)

    def _repair_control_flow(self, model: ir.Model) -> None:
        target = self.lowering_target
        formulas = SizeFormulas(model.graph)
        if nested_branches.NESTED in target.restrictions:
            nested_branches.unnest(model, formulas, target)
        for node in nodes_of(model, "If", "Loop"):
            try:
                if node.op_type == "Loop":
                    loops.rewrite(node, target)
                else:
                    branches.repair(node, formulas, target)
            except NoEquivalent as reason:
                raise no_equivalent_error(node, target, str(reason)) from None
        editing.clean_up(model)

    def quantization(self, precision: str) -> Quantization:
        if precision == "fp16":
            return super().quantization(precision)
        if precision != "int8":
            raise UsageError(f"For TensorRT, --precision takes fp16 or int8, and not {precision}.")
        if self._major_release == 7:
            raise UsageError("int8 needs TensorRT 8.0 or newer, which has layers for QDQ nodes.")
        return dataclasses.replace(super().quantization(precision), quantizer=SymmetricInt8)

    def confirm(self, path: Path, graph: CapturedGraph, interface: Interface, verifier: Verifier | None) -> None:
        if not engine.is_installed(self._version):
            _warn_of(engine.without_tensorrt(self._version), graph.diagnostics)
            return
        graph.diagnostics.stage("Building an engine")
        profile = Profile.of(interface)
        example = {} if verifier is None else verifier.file_feed(verifier.all_results[0].probe)
        with engine.new_runner(self._version, interface, example) as runner:
            try:
                built = engine.build(path, runner, profile)
            except RuntimeFailure as failure:
                raise _refusal(failure) from failure
            _warn_of(built, graph.diagnostics)
            if built.builder is None:
                return
            outcome = f"{built.builder} parsed it and built an engine"
            if profile.ports:
                outcome += f" for {profile}"
            if built.device is None:
                self._outcome = f"{outcome}, which was not run. {built.why_not_run}"
            elif verifier is None or graph.stand_in is not None:
                self._outcome = f"{outcome}, which was not run. There are no outputs to compare it with."
            else:
                graph.diagnostics.stage("Running the engine")
                probes = _probes_within(profile, built, verifier)
                result = _run_engine(path, graph, interface, verifier, probes, runner)
                self._outcome = f"{outcome}, which was run on {built.device}. {result}"

    def advice(self, path: Path, interface: Interface) -> list[str]:
        profile = Profile.of(interface)
        program = "tensorrt_rtx" if self._major_release is None else "trtexec"
        command = [program, f"--onnx={path}", f"--saveEngine={path.with_suffix('.engine')}"]
        command += self._type_flags(interface) + profile.flags()
        outcome = self._outcome or f"Its nodes fit the table of {self._release}, but no engine was built."
        notes = [f"{outcome} To build one: {shlex.join(command)}"]
        if profile.fixed:
            notes.append(f"That profile keeps {' and '.join(profile.fixed)} at the example's size; --range widens it.")
        return notes

    @property
    def _major_release(self) -> int | None:
        """None for TensorRT-RTX."""
        return None if self._version == supported_ops.RTX else int(self._version.partition(".")[0])

    def _type_flags(self, interface: Interface) -> list[str]:
        """From release 11 on, as in TensorRT-RTX, an engine always has the types of the file."""
        major = self._major_release
        flags = ["--explicitBatch"] if major == 7 else []
        if interface.precision and major == 10:
            flags.append("--stronglyTyped")
        elif interface.precision and major is not None and major < 10:
            flags.append(f"--{interface.precision['kind']}")
        return flags


def _warn_of(built: engine.Build, diagnostics: Diagnostics) -> None:
    for warning in built.warnings:
        diagnostics.warn(warning)


def _refusal(failure: RuntimeFailure) -> MismatchError:
    error = RejectedByConsumer(failure.message)
    if isinstance(failure, engine.Rejection) and failure.node is not None:
        node = failure.node
        error.where = f"{source_line(node) or ''} ({node.op_type} '{node.name}')".strip()
        error.hint = (
            "Nothing was written. Leave out the outputs that need this line with --keep-outputs, or pass "
            "--keep-unverified and cut the graph before this node (torchferry edit --cut-outputs)."
        )
    return error


def _probes_within(profile: Profile, built: engine.Build, verifier: Verifier) -> list[Probe]:
    """Returns the probes that the file has passed, and that the engine was built for. The first is the example."""
    example = verifier.file_feed(verifier.all_results[0].probe)
    probes = []
    for result in verifier.all_results:
        feed = verifier.file_feed(result.probe)
        if profile.holds(result.sizes) and all(np.array_equal(feed[x], example[x]) for x in built.shape_inputs):
            probes.append(result.probe)
    return probes


def _run_engine(
    path: Path, graph: CapturedGraph, interface: Interface, verifier: Verifier, probes: list[Probe], runner: Runner
) -> str:
    """Returns a sentence on how the engine did. Raises MismatchError if it is wrong."""
    if not interface.precision:
        try:
            Verifier(graph, interface, runner).check_probes(path, probes, is_open=True)
        except MismatchError as error:
            error.message = f"The file is right in ONNX Runtime, but not as an engine. {error.message}"
            raise
        return f"It matches the model on {len(probes)} probes."

    # The error that the user is told of was measured in ONNX Runtime, so the engine must agree with that.
    feeds = [verifier.file_feed(probe) for probe in probes if probe.is_typical]
    verifier.runner.open(path)
    expected = [verifier.runner.run(feed) for feed in feeds]
    try:
        difference = quantization_error([runner.run(feed) for feed in feeds], expected)
    except RuntimeFailure as failure:
        raise MismatchError(f"The engine fails where the file runs. {failure.message}") from failure
    permitted = interface.precision["max_error"]
    sentence = f"It differs from ONNX Runtime by {difference:.3g} of a permitted {permitted:g}, on {len(feeds)} probes."
    if not difference <= permitted:
        raise MismatchError(f"The engine is wrong. {sentence}", hint="Nothing was written. Leave out --precision.")
    return sentence
