"""The entry points of capture: from a model to its canonical graph, and the plan by which that graph is verified.

`capture` explores the paths through the model, merges their traces, and writes the result as ONNX. `plan_probes` only
explores, for a file that was written elsewhere.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torchferry.capture import fallback, refusals
from torchferry.capture.ir.builder import INT64, GraphBuilder
from torchferry.capture.ir.values import CARRIED, RANDOM, Node, Value, resolved, topological_order
from torchferry.capture.ops import random_ops
from torchferry.capture.paths import proofs
from torchferry.capture.paths.coverage import Coverage
from torchferry.capture.paths.explorer import Explorer
from torchferry.capture.paths.merge import Merger
from torchferry.capture.paths.path_tree import Branch
from torchferry.capture.paths.region import Region
from torchferry.capture.to_onnx import to_onnx
from torchferry.capture.trace import Trace
from torchferry.capture.trace_session import TraceOptions
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, MissingOperatorError, list_briefly
from torchferry.core.interface import Limit
from torchferry.shapes import algebra as sym
from torchferry.shapes import expr, valid_for
from torchferry.shapes.expr import Expr
from torchferry.sources.bound_model import BoundModel
from torchferry.verification.captured_graph import CapturedGraph
from torchferry.verification.model_reference import ModelReference
from torchferry.verification.probes import ProbePlan


def capture(bound_model: BoundModel, trace_options: TraceOptions, accept_limits: bool) -> CapturedGraph:
    """Captures the model as one graph for all its valid inputs, or raises a `ConversionError` that says why not.

    The exploration starts over if the model turns out to need replayed noise, or to accept only one size on an axis.
    With `accept_limits`, sizes whose path cannot be explored make the graph fail at run time, and cause no refusal.
    """
    bound_model.diagnostics.stage("Capturing")
    axes = bound_model.axes
    diagnostics = Diagnostics()
    while True:
        explorer = Explorer(bound_model, axes, trace_options, accept_limits)
        try:
            coverage = explorer.explore()
        except MissingOperatorError as error:
            return _capture_with_fallback(explorer, error)
        except refusals.UnreplayedRandomness:
            if bound_model.replay_noise:
                raise
            bound_model.replay_noise = random_ops.Replay
            bound_model.expected = bound_model.run(bound_model.example)
            continue
        fixed_axes = _axes_with_one_valid_size(coverage)
        if not fixed_axes:
            return _build_graph(explorer, coverage, diagnostics)
        for name in fixed_axes:
            subject = "The file" if explorer.accepted_limits else "The model"
            diagnostics.warn(f"{subject} takes {name}={axes.example[name]} only, so that axis is fixed.")
        axes = axes.without(fixed_axes)


def plan_probes(bound_model: BoundModel) -> ProbePlan:
    """Finds the model's valid sizes and inputs for each side of its branches, to verify a file made elsewhere."""
    bound_model.diagnostics.stage("Capturing")
    explorer = Explorer(bound_model, bound_model.axes, TraceOptions(exporting=False), accept_limits=False)
    try:
        explorer.explore()
    except ConversionError as error:  # the probes then find by trial what the traces could not tell
        bound_model.diagnostics.warn(
            "Not all of the model's guards could be seen, so the probes may miss a branch that the file lacks. "
            + " ".join(filter(None, [error.message, error.where]))
        )
        return _probe_plan(explorer, explorer.coverage() if explorer.traces else None)
    if any(guard.expression.data_dependent for trace in explorer.traces for guard in trace.guards()):
        explorer.probe_data_branches()
    return _probe_plan(explorer, explorer.coverage())


def _axes_with_one_valid_size(coverage: Coverage) -> list[str]:
    domain = coverage.domain
    valid = coverage.possibly_valid()
    fixed = []
    for name in domain.names:
        has_example_size = sym.eq(domain.axes.symbol(name), domain.axes.example[name])
        if domain.values(has_example_size)[valid].all() and domain.solver.proves(
            has_example_size, coverage.covered_facts
        ):
            fixed.append(name)
    return fixed


def _probe_plan(explorer: Explorer, coverage: Coverage | None) -> ProbePlan:
    conditions = coverage.conditions() if coverage else {}
    conditions |= dict.fromkeys(explorer.accepted_limits)
    limits = valid_for.summarize(explorer.domain, conditions)
    for condition, branch in explorer.run_time_checks.items():
        # The summary leaves out a condition that no point of the domain breaks.
        if explorer.domain.values(condition).all():
            limit = Limit(text=expr.to_text(condition), condition=expr.to_json(condition))
            if branch is not None and branch.guard.origin is not None:
                limit["where"] = branch.guard.origin.place
            limits.append(limit)
    variables = explorer.bound_model.variables
    # Sizes that the model rejects with the example's value of a variable may be valid with another.
    return ProbePlan(explorer.domain, limits, explorer.probes, keeps_learned_limits=not variables, variables=variables)


def _capture_with_fallback(explorer: Explorer, error: MissingOperatorError) -> CapturedGraph:
    """Tries `torch.onnx.export` after our tracer met an operator without a translation, or else raises `error`.

    That exporter silently bakes in the outcomes of guards. So it is tried only if the error came from the first trace,
    and that trace shows the model to have no other path.
    """
    bound_model = explorer.bound_model
    if explorer.root.end is None or explorer.traces:
        raise error
    coverage = explorer.coverage()
    attempt = proofs.attempt_proofs(coverage, coverage.obligations)
    if coverage.unexplored or attempt.counterexamples or attempt.undecided:
        raise error
    model = fallback.export(bound_model, explorer.domain.axes)
    if model is None:
        raise error
    diagnostics = Diagnostics()
    diagnostics.repair(f"Used torch.onnx.export for the whole model. {error.message}")
    plan = _probe_plan(explorer, coverage)
    guards = proofs.guard_outcomes(coverage, checked=[], merged=[])
    return CapturedGraph(plan, ModelReference(bound_model), diagnostics, model=model, imported=True, guards=guards)


def _build_graph(explorer: Explorer, coverage: Coverage, diagnostics: Diagnostics) -> CapturedGraph:
    """Merges the traces of a finished exploration, and writes them as ONNX."""
    bound_model = explorer.bound_model
    session = explorer.session
    bound_model.diagnostics.working_on(lambda: "Capturing: merging the traces into one graph")
    merger = Merger(session.builder, coverage, session.trace_options.keeps_first_branch_whole)
    outputs = merger.merge()
    if explorer.run_time_checks:
        _report_run_time_checks(explorer, diagnostics)
        passes_checks = sym.all_of(*explorer.run_time_checks)
        outputs = [_fail_unless(session.builder, passes_checks, output) for output in outputs]

    guards = proofs.guard_outcomes(coverage, explorer.run_time_checks.values(), explorer.dropped_guards)
    valid = coverage.region()
    named_outputs = dict(zip(bound_model.output_names, outputs))
    captured = CapturedGraph(
        _probe_plan(explorer, coverage),
        ModelReference(bound_model),
        diagnostics,
        model=to_onnx(session.inputs, named_outputs, valid),
        guards=guards,
    )
    _add_stand_in_for_noise(captured, session.inputs, named_outputs, valid)
    _add_stand_in_for_custom_nodes(captured, explorer, named_outputs, valid)

    # This adds points to the domain, so it comes after all that reads the coverage's masks.
    if any(branch.guard.expression.data_dependent for branch in merger.kept_branches):
        explorer.probe_data_branches()
    _report_control_flow(outputs, merger.kept_branches, coverage, bound_model.is_stateful, diagnostics)
    return captured


def _report_run_time_checks(explorer: Explorer, diagnostics: Diagnostics) -> None:
    for condition, branch in explorer.run_time_checks.items():
        if condition in explorer.accepted_limits:
            diagnostics.warn(
                f"Accepted a limit, outside which the file fails: {explorer.accepted_limits[condition].where}"
            )
            continue
        place = "in the model"
        if branch is not None and branch.guard.origin is not None:
            place = f"at {branch.guard.origin.place}"
        diagnostics.warn(
            f"A guard {place} could not be proved, and no size was found that breaks it. "
            f"The file tests it, and fails unless `{condition}`."
        )


def _report_control_flow(
    outputs: Sequence[Value],
    branches: Sequence[Branch],
    coverage: Coverage,
    is_stateful: bool,
    diagnostics: Diagnostics,
) -> None:
    """Tells the user of each Loop and If, and of what the file or its verification leaves unchecked."""
    for node in topological_order(outputs):
        if node.op == CARRIED and node.origin:
            diagnostics.repair(f"The loop at {node.origin.place} became a Loop.")
    for branch in branches:
        # A bool variable is decided before `forward` starts, and a scripted module runs no line of Python.
        place = f"at {branch.guard.origin.place}" if branch.guard.origin else "on a bool variable or in TorchScript"
        if branch.guard.origin is None and not branch.guard.expression.data_dependent and is_stateful:
            place = "on the form of the state"
        diagnostics.repair(f"The branch {place} became an If.")
        if not all(side.reached_by_real_input for side in branch.sides.values()):
            diagnostics.warn(f"No probe reached one side of the branch {place}. Give a sample that does, to verify it.")
    for where in coverage.data_rejections:
        if where is not None:
            diagnostics.warn(f"The model rejects some values at {where.place}. The file does not check for them.")


def _fail_unless(op: GraphBuilder, condition: Expr, output: Value) -> Value:
    """The same output, but the graph fails at run time where the condition does not hold.

    ONNX has no assertion. So a Gather reads a zero, with an index that is out of bounds unless the condition holds, and
    the output is reshaped to its own shape plus that zero.
    """
    output = resolved(output)
    zeros = op.literal([[0]])
    index = op.literal(sym.where(condition, 0, 1), INT64)
    # These nodes are interned as they are, because the builder would fold them away.
    [zero] = op.intern_node(("limit", condition), Node("Gather", (zeros, index)), [(INT64, [1])])
    [shape] = op.intern_node(("shape", output), Node("Shape", (output,)), [(INT64, [output.rank])])
    reshape = Node("Reshape", (output, op.Add(shape, zero)), {"allowzero": 1})
    [checked] = op.intern_node(("checked", output), reshape, [(output.dtype, output.dims)])
    return checked


def _add_stand_in_for_noise(
    captured: CapturedGraph, inputs: Sequence[Value], outputs: Mapping[str, Value], valid: Region
) -> None:
    """If the graph has random ops, adds a stand-in graph for verification that reads the same noise as the model."""
    places = [node.origin.place for node in topological_order(outputs.values()) if node.op == RANDOM and node.origin]
    if not places:
        return
    distinct_places = list(dict.fromkeys(places))
    captured.diagnostics.warn(
        f"The model draws random numbers in eval mode, at {list_briefly(distinct_places)}. The file draws its own. "
        "It was verified with the same draws on both sides."
    )
    captured.stand_in = to_onnx(inputs, outputs, valid, replay_noise=True)
    captured.stand_in_is_complete = True


def _add_stand_in_for_custom_nodes(
    captured: CapturedGraph, explorer: Explorer, outputs: Mapping[str, Value], valid: Region
) -> None:
    """If the graph has custom nodes, which no runtime here can run, adds a stand-in graph for verification.

    The arguments of the custom nodes are extra outputs of that graph, and their results are extra inputs. This points
    the joins of the kept calls at those inputs, so the real graph must have been written before.
    """
    bound_model = explorer.bound_model
    calls = explorer.traces[0].kept_calls
    bound_model.compat.kernels.check_kept([call.name for call in calls])
    if not calls:
        return
    _check_same_kept_calls(explorer.traces)
    stand_in_inputs = list(explorer.session.inputs)
    stand_in_outputs = dict(outputs)
    for call in calls:
        captured.diagnostics.repair(f"Kept {call.name} as a custom node.")
        stand_in_inputs += call.stand_in_inputs
        stand_in_outputs |= call.arguments
        for join, extra_input in zip(call.joins, call.stand_in_inputs):
            join.target = extra_input
    captured.diagnostics.warn(
        "No runtime here has the custom nodes, so only the rest was checked, with PyTorch's results in their place."
    )
    captured.reference = ModelReference(bound_model, kept=True)
    captured.plan.guard_probes = []
    captured.stand_in = to_onnx(stand_in_inputs, stand_in_outputs, valid, replay_noise=True)
    captured.stand_in_is_complete = False


def _check_same_kept_calls(traces: Sequence[Trace]) -> None:
    """One stand-in graph serves all paths, so every trace must call the custom nodes on the same values."""
    calls = traces[0].kept_calls
    joins = [call.joins for call in calls]
    for trace in traces:
        if [call.joins for call in trace.kept_calls] != joins:
            message = f"{calls[0].name} is kept, but it is reached on more than one path through the model."
            hint = "Fix the axes on which the model branches, or give an equivalent with --plugin instead."
            raise ConversionError(message, hint=hint)
