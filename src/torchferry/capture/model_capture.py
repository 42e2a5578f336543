"""The whole of capture: from a model to its canonical graph, and what that is valid for."""

from __future__ import annotations

import numpy as np

from torchferry.capture import fallback, refusals
from torchferry.capture.ir.builder import INT64
from torchferry.capture.ir.values import CARRIED, RANDOM, Node, Value, resolved, topological_order
from torchferry.capture.ops import random_ops
from torchferry.capture.paths.equivalence import Region
from torchferry.capture.paths.explorer import Explorer
from torchferry.capture.paths.merge import Merger
from torchferry.capture.paths.path_tree import Coverage
from torchferry.capture.symbolic.guards import Guard
from torchferry.capture.to_onnx import to_onnx
from torchferry.capture.trace_session import TraceOptions
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, MissingOperatorError, list_briefly
from torchferry.shapes import algebra as sym
from torchferry.shapes import valid_for
from torchferry.shapes.expr import Expr
from torchferry.sources.bound_model import BoundModel
from torchferry.verification.captured_graph import CapturedGraph
from torchferry.verification.model_reference import ModelReference
from torchferry.verification.probes import ProbePlan


def capture(bound_model: BoundModel, trace_options: TraceOptions, accept_limits: bool) -> CapturedGraph:
    bound_model.diagnostics.stage("Recording")
    axes, diagnostics = bound_model.axes, Diagnostics()
    while True:
        explorer = Explorer(bound_model, axes, trace_options, accept_limits)
        try:
            coverage = explorer.explore()
        except MissingOperatorError as error:
            return _last_resort(bound_model, explorer, error)
        except refusals.UnreplayedRandomness:
            if bound_model.replay or not random_ops.follows_global_seed(bound_model.run, bound_model.example):
                raise
            bound_model.replay = random_ops.Replay
            bound_model.expected = bound_model.run(bound_model.example)
            continue
        domain = explorer.domain
        valid = np.any([coverage.covered, *(gap.mask for gap in coverage.gaps)], 0)
        stuck = [name for name in domain.names if len(np.unique(domain.column(name)[valid])) == 1]
        if not stuck:
            return _merged(bound_model, explorer, coverage, diagnostics)
        for name in stuck:
            diagnostics.warn(f"The model takes {name}={axes.example[name]} only, so that axis is fixed.")
        axes = axes.without(stuck)


def plan_probes(bound_model: BoundModel) -> ProbePlan:
    """What can be learnt about valid inputs and guards, for verifying a file that we did not record."""
    bound_model.diagnostics.stage("Recording")
    explorer = Explorer(bound_model, bound_model.axes, TraceOptions(exporting=False), accept_limits=False)
    try:
        explorer.explore()
    except ConversionError:  # the probes then find by trial what the recordings could not tell
        return _plan(explorer, Coverage(explorer.root, explorer.domain) if explorer.traces else None)
    if any(
        choice.expression.data_dependent
        for each in explorer.traces
        for choice in each.root.flat()
        if isinstance(choice, Guard)
    ):
        explorer.reach()
    return _plan(explorer, Coverage(explorer.root, explorer.domain))


def _plan(explorer: Explorer, coverage: Coverage | None) -> ProbePlan:
    conditions = (coverage.conditions() if coverage else {}) | dict.fromkeys(explorer.accepted)
    return ProbePlan(explorer.domain, valid_for.summarise(explorer.domain, conditions), explorer.probes)


def _last_resort(bound_model: BoundModel, explorer: Explorer, error: MissingOperatorError) -> CapturedGraph:
    """The stock exporter bakes guards in silently, so it is tried only for a model that has none."""
    coverage = None if explorer.root.end is None else Coverage(explorer.root, explorer.domain)
    if (
        coverage is None
        or coverage.gaps
        or explorer.traces
        or (model := fallback.export(bound_model, explorer.domain.axes)) is None
    ):
        raise error
    diagnostics = Diagnostics()
    diagnostics.repair(f"Used torch.onnx.export for the whole model. {error.message}")
    return CapturedGraph(
        _plan(explorer, coverage), ModelReference(bound_model), diagnostics, model=model, imported=True
    )


def _merged(bound_model: BoundModel, explorer: Explorer, coverage: Coverage, diagnostics: Diagnostics) -> CapturedGraph:
    merger = Merger(explorer.session.builder, coverage)
    outputs = merger.outputs()
    if any(fork.choice.expression.data_dependent for fork in merger.kept):
        explorer.reach()
    for node in topological_order(outputs):
        if node.op == CARRIED and node.origin:
            diagnostics.repair(f"The loop at {node.origin.place} became a Loop.")
    for fork in merger.kept:
        place = fork.choice.origin.place if fork.choice.origin else "the start"
        diagnostics.repair(f"The branch at {place} became an If.")
        if not all(way.reached for way in fork.ways.values()):
            diagnostics.warn(
                f"No probe reached one side of the branch at {place}. Give a sample that does, to verify it."
            )
    for where in filter(None, coverage.closed_on_data):
        diagnostics.warn(f"The model rejects some values at {where.place}. The file does not check for them.")
    for error in explorer.accepted.values():
        diagnostics.warn(f"Accepted a limit, outside which the file fails: {error.where}")
    if explorer.accepted:
        outputs = [_checked(explorer, output, sym.all_of(*explorer.accepted)) for output in outputs]
    valid = Region(explorer.domain, coverage.covered)
    inputs, named = explorer.session.inputs, dict(zip(bound_model.output_names, outputs))
    captured = CapturedGraph(
        _plan(explorer, coverage), ModelReference(bound_model), diagnostics, model=to_onnx(inputs, named, valid)
    )
    if noisy := dict.fromkeys(
        node.origin.place for node in topological_order(outputs) if node.op == RANDOM and node.origin
    ):
        diagnostics.warn(
            f"The model draws random numbers in eval mode, at {list_briefly(list(noisy))}. The file draws its "
            f"own. It was "
            "verified with the same draws on both sides."
        )
        captured.stand_in, captured.stand_in_is_complete = to_onnx(inputs, named, valid, replayed=True), True
    kept = explorer.traces[0].kept
    bound_model.compat.kernels.check_kept([call.name for call in kept])
    if kept:
        if any([call.joins for call in other.kept] != [call.joins for call in kept] for other in explorer.traces):
            hint = "Fix the axes on which the model branches, or give an equivalent with --plugin instead."
            raise ConversionError(
                f"{kept[0].name} is kept, but it is reached on more than one way through the model.", hint=hint
            )
        for call in kept:
            diagnostics.repair(f"Kept {call.name} as a custom node.")
            named |= call.arguments
            for join, fed in zip(call.joins, call.inputs):
                join.target = fed
        diagnostics.warn(
            "No runtime here has the custom nodes, so only the rest was checked, with PyTorch's results in their place."
        )
        captured.reference, captured.plan.guard_probes = ModelReference(bound_model, kept=True), []
        captured.stand_in = to_onnx([*inputs, *(fed for call in kept for fed in call.inputs)], named, valid, True)
        captured.stand_in_is_complete = False
    return captured


def _checked(explorer: Explorer, output: Value, condition: Expr) -> Value:
    """The same values, behind a Gather that is out of bounds where the condition does not hold."""
    op, output = explorer.session.builder, resolved(output)
    trap = Node("Gather", (op.literal([[0]]), op.literal(sym.where(condition, 0, 1), INT64)))
    [zero] = op.intern_node(("limit", condition), trap, [(INT64, [1])])
    shape = op.Add(op.intern_node(("shape", output), Node("Shape", (output,)), [(INT64, [output.rank])])[0], zero)
    return op.intern_node(
        ("checked", output), Node("Reshape", (output, shape), {"allowzero": 1}), [(output.dtype, output.dims)]
    )[0]
