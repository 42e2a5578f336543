"""The stages between capture and publishing. `conversion.py` puts them in order.

Some files cannot be verified as they are, and a *stand-in* is verified in their place:

- A graph with custom nodes or random operators has a stand-in graph (`CapturedGraph.stand_in`).
- A backend whose files cannot run here, as for CUDA nets, has a stand-in backend (`Backend.stand_in`).

The real file is then written over the stand-in, after verification.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from torchferry import optimize as optimizer
from torchferry.core import arrays, staging, state_file
from torchferry.core.errors import ConversionError, MismatchError
from torchferry.core.evidence import Evidence
from torchferry.core.interface import SAME_ORDER, TO_NHWC, Interface, permute_ports
from torchferry.graph import editing, files, spilling
from torchferry.graph.builder import EXAMPLE_SIZES
from torchferry.lower.target import EngineTarget
from torchferry.optimize import tuning
from torchferry.optimize.patterns import nodes_of
from torchferry.pipeline.context import ConversionContext
from torchferry.pipeline.publishing import BuiltFile
from torchferry.quantize.search import PrecisionSearch
from torchferry.quantize.weight_search import WeightSearch
from torchferry.targets.backend import Backend
from torchferry.verification import cases
from torchferry.verification.captured_graph import CapturedGraph
from torchferry.verification.diagnosis import verify_and_diagnose
from torchferry.verification.sequence_verifier import verifier_for
from torchferry.verification.verifier import Verifier, permute_4d

_HALF_HINT = (
    "The model computes in float16, which a runtime rounds otherwise than PyTorch. Try --dtype float32, or if the "
    "model's own code casts to float16, the argument that turns that off."
)


def optimize(graph: CapturedGraph, context: ConversionContext, exact_outputs: bool) -> None:
    """Fuses and folds nodes. A graph from a file has a stage of its own for that, in `imported.py`."""
    if graph.imported:
        return
    context.diagnostics.working_on(lambda: f"Optimizing {graph.model.graph.num_nodes():,} nodes")
    feeds = [] if graph.reference is None else [graph.reference.example, *graph.reference.samples]
    is_for_engine = isinstance(context.backend.lowering_target, EngineTarget)
    for model in _models(graph):
        if context.output.optimize:
            optimizer.fuse(model)
        optimizer.make_exact(model, feeds, is_for_engine, graph.diagnostics, exact_outputs)


def tune(graph: CapturedGraph, context: ConversionContext, is_allowed: bool) -> None:
    """Rewrites a captured graph into what its runtime computes fastest. Quantizers get the layers as they are."""
    if graph.imported:
        return
    backend = context.backend
    settings = context.quantization
    keeps_activations = settings is None or settings.is_of_weights
    is_wanted = is_allowed and keeps_activations and context.output.optimize and backend.is_for_onnxruntime_cpu
    for model in _models(graph):
        if not is_wanted or nodes_of(model, "DequantizeLinear"):
            backend.fuse(model, is_tuned=False)
            continue
        untuned_nodes = list(model.graph.all_nodes())
        model.graph.meta[EXAMPLE_SIZES] = graph.plan.domain.axes.example
        if settings is None:
            tuning.tune_convolutions(model, imported=False)
        tuning.prepare(model)
        backend.fuse(model, is_tuned=True)
        if settings is None:
            tuning.tune(model)
            backend.tune(model)
        else:
            tuning.tune_attention(model)
        editing.clean_up(model)
        graph.is_tuned |= list(model.graph.all_nodes()) != untuned_nodes


def lower(graph: CapturedGraph, context: ConversionContext) -> None:
    """Rewrites the graph in the operators that the target has."""
    if context.backend.lowering_target is None:
        return
    context.diagnostics.stage("Lowering")
    for model in _models(graph):
        old_names = _port_names(model)
        context.backend.lower(model, graph.imported, graph.diagnostics)
        graph.plan.add_stored_limits(context.backend.size_limits(model))
        # A backend may rename inputs and outputs, and the reference still has their old names.
        for old_name, new_name in zip(old_names, _port_names(model)):
            graph.aliases[new_name] = graph.aliases.get(old_name, old_name)


def write_and_verify(graph: CapturedGraph, context: ConversionContext) -> Verifier | None:
    """Writes the file or its stand-in, and compares it with the reference. Returns None if there is no reference."""
    backend = context.backend.stand_in or context.backend
    model = graph.stand_in or graph.model
    keeps_results = context.staged_cases is not None or context.quantization is not None or backend.replays_probes
    while True:
        limits = list(graph.plan.limits)
        interface = _write(model, backend, graph, context, verified=True)
        backend.check(context.staged_path, model)
        if graph.reference is None:
            return None
        context.diagnostics.stage("Verifying")
        verifier = verifier_for(graph, interface, context.runner, keeps_all_results=keeps_results)
        try:
            with context.runner.mapping_weights(files.is_large_float_model(model)):
                verify_and_diagnose(verifier, context.staged_path, context.diagnostics.evidence)
        except MismatchError as error:
            repair = None if error.output is None else backend.trade_speed_for_precision(model)
            if repair is None:
                raise
            graph.diagnostics.repair(repair)
            continue
        # A probe may have added to `valid_for`. The file stores that, and it is the final bytes that must pass.
        if graph.plan.limits == limits:
            break
    if graph.further_check is not None:
        graph.further_check(verifier)
        context.diagnostics.evidence.largest_error = verifier.largest_error
    return verifier


def write_final_file(graph: CapturedGraph, verifier: Verifier | None, context: ConversionContext) -> Interface:
    """Writes the file once more, unless the one that was verified is itself the one to publish."""
    if verifier is not None and not _has_stand_in(graph, context):
        return verifier.interface
    if verifier is None or not graph.stand_in_is_complete or context.backend.stand_in is not None:
        return _write(graph.model, context.backend, graph, context, verified=False)
    # The stand-in differed only in where its random numbers came from, so the real file need only run.
    interface = _write(graph.model, context.backend, graph, context, verified=True)
    verifier.check_runs_on_example(context.staged_path)
    return interface


def quantize(graph: CapturedGraph, verifier: Verifier | None, context: ConversionContext) -> Interface:
    """Replaces the verified float file by a quantized one."""
    assert context.quantization is not None
    if verifier is None or _has_stand_in(graph, context):
        raise ConversionError("Only a file that is itself verified in float32 can be quantized.")
    default_search = WeightSearch if context.quantization.is_of_weights else PrecisionSearch
    new_search = context.new_search or default_search
    # The search drops each trial's weights, which on disk would pile up.
    with staging.writing(context.path), spilling.scratch_in(None):
        search = new_search(context.quantization, graph.model, context.staged_path, verifier)
        search.makes_real_cases = context.staged_cases is not None
        interface = search.run(context.diagnostics)
    if context.output.save_cases is not None and context.staged_cases is not None:
        folder = Path(context.output.save_cases)
        if search.cases:
            cases.save_quantized(search.cases, interface, context.staged_cases, folder, context.diagnostics)
        else:
            context.diagnostics.warn("No cases were saved, as quantization changes an output's shape in each.")
    return interface


def finish(
    graph: CapturedGraph, verifier: Verifier | None, interface: Interface, context: ConversionContext
) -> BuiltFile:
    """Stages the side files, and collects what the user is told about the file."""
    diagnostics = context.diagnostics
    if context.output.save_cases is not None and context.staged_cases is not None and context.quantization is None:
        if verifier is None or graph.stand_in is not None:
            diagnostics.warn("No cases were saved, as the file itself was not held against its model.")
        else:
            cases.save(verifier, context.staged_cases, Path(context.output.save_cases), diagnostics)
    diagnostics.merge(graph.diagnostics)
    for note in context.backend.advice(context.path, interface):
        diagnostics.note(note)
    if not context.backend.can_fail and any(guard["outcome"] == "checked" for guard in graph.guards):
        diagnostics.warn(
            f"{context.backend.lowering_target} cannot fail at run time. Keep the inputs within `valid_for`."
        )
    checks = [] if verifier is None else verifier.checks
    side_files = _stage_first_state(graph, interface, context)
    return BuiltFile(context.path, interface, checks, graph.guards, diagnostics, side_files)


def _stage_first_state(graph: CapturedGraph, interface: Interface, context: ConversionContext) -> list[Path]:
    """Writes `OUT.state.npz` with the file's names and layout, if the graph carries state. Returns its destination."""
    if graph.state is None:
        return []
    first_state = {}
    for pair, in_file in zip(graph.state.pairs, interface.state, strict=True):
        first_state[in_file["input"]] = permute_4d(graph.state.first[pair["input"]], interface.to_file)
    destination = state_file.path_for(context.path)
    with staging.writing(destination):
        arrays.write(context.transaction.stage(destination), first_state, compressed=True)
    return [destination]


@dataclass
class Failure:
    """An attempt that did not match. If all of them fail, the first is the one that is reported."""

    error: MismatchError
    #: None if capture itself failed.
    graph: CapturedGraph | None
    evidence: Evidence

    @classmethod
    def of(cls, error: MismatchError, graph: CapturedGraph | None, context: ConversionContext) -> Failure:
        """Copies the evidence, which later attempts write over."""
        return cls(error, graph, copy.copy(context.diagnostics.evidence))


def refuse_or_keep_unverified(failure: Failure, context: ConversionContext) -> BuiltFile:
    """Raises the mismatch, unless the user asked for the file regardless."""
    context.diagnostics.evidence = failure.evidence
    graph = failure.graph
    if graph is None:
        raise failure.error
    if context.output.keep_unverified:
        graph.diagnostics.warn(f"NOT VERIFIED. {failure.error.message}")
        return finish(graph, None, write_final_file(graph, None, context), context)
    context.diagnostics.merge(graph.diagnostics)
    is_edit = context.backend.lowering_target is None  # `edit` has no --keep-unverified.
    if not is_edit and not failure.error.hint:
        failure.error.hint = "Nothing was written. To look into the file, pass --keep-unverified."
        if failure.error.output is not None and _computes_in_half(graph.model):
            failure.error.hint = f"{_HALF_HINT} {failure.error.hint}"
    raise failure.error


def _computes_in_half(model: ir.Model) -> bool:
    return any(value.dtype == ir.DataType.FLOAT16 for node in model.graph.all_nodes() for value in node.outputs)


def _models(graph: CapturedGraph) -> list[ir.Model]:
    if graph.stand_in is None:
        return [graph.model]
    return [graph.model, graph.stand_in]


def _has_stand_in(graph: CapturedGraph, context: ConversionContext) -> bool:
    return graph.stand_in is not None or context.backend.stand_in is not None


def _port_names(model: ir.Model) -> list[str]:
    return [str(port.name) for port in (*model.graph.inputs, *model.graph.outputs)]


def _write(
    model: ir.Model, backend: Backend, graph: CapturedGraph, context: ConversionContext, verified: bool
) -> Interface:
    """Writes `model` to the staged path, with the metadata of `graph`."""
    channels_last = context.backend.channels_last
    layout = TO_NHWC if channels_last else SAME_ORDER
    axes = graph.plan.domain.axes
    interface = Interface(
        inputs=permute_ports(files.inputs(model), layout),
        outputs=permute_ports(files.outputs(model), layout),
        valid_for=graph.plan.limits,
        verified=verified,
        channels_last=channels_last,
        image=graph.image,
        labels=graph.labels,
        call=graph.call,
        precision=graph.precision,
        example=axes.example,
        ranges=axes.ranges,
        caveat=context.backend.caveat,
        state=[] if graph.state is None else graph.state.pairs_in_file(graph.aliases),
        written_for=context.backend.written_for,
    )
    context.diagnostics.working_on(lambda: f"Writing {model.graph.num_nodes():,} nodes")
    with staging.writing(context.path):
        backend.write(model, context.staged_path, interface, context.runner)
    return interface
