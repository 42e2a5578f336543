"""The whole of capture: from a model to its canonical graph, and what that is valid for."""

from __future__ import annotations

import numpy as np

from torchferry.capture import draws, refusals, stock
from torchferry.capture.assembly import assemble
from torchferry.capture.exploring import Explorer
from torchferry.capture.likeness import Region
from torchferry.capture.merging import Merger
from torchferry.capture.recording import Manner
from torchferry.capture.tape import INT64
from torchferry.capture.terms import CARRIED, DRAW, Node, Term, ordered, resolved
from torchferry.capture.trail import Choice
from torchferry.capture.ways import Census
from torchferry.core import algebra as sym
from torchferry.core import limits
from torchferry.core.errors import ConversionError, MissingOperatorError, shorten
from torchferry.core.expr import Expr
from torchferry.core.result import Journal
from torchferry.sources.subject import Subject
from torchferry.verification.candidate import Candidate
from torchferry.verification.model_reference import ModelReference
from torchferry.verification.probes import ProbePlan


def capture(subject: Subject, manner: Manner, accept_limits: bool) -> Candidate:
    subject.journal.stage("Recording")
    axes, journal = subject.axes, Journal()
    while True:
        explorer = Explorer(subject, axes, manner, accept_limits)
        try:
            census = explorer.explore()
        except MissingOperatorError as error:
            return _last_resort(subject, explorer, error)
        except refusals.Drawn:
            if subject.replay or not draws.are_free(subject.run, subject.example):
                raise
            subject.replay = draws.Replay
            subject.expected = subject.run(subject.example)
            continue
        domain = explorer.domain
        valid = np.any([census.covered, *(gap.mask for gap in census.gaps)], 0)
        stuck = [name for name in domain.names if len(np.unique(domain.column(name)[valid])) == 1]
        if not stuck:
            return _merged(subject, explorer, census, journal)
        for name in stuck:
            journal.warn(f"The model takes {name}={axes.example[name]} only, so that axis is fixed.")
        axes = axes.without(stuck)


def study(subject: Subject) -> ProbePlan:
    """What can be learnt about valid inputs and guards, for verifying a file that we did not record."""
    subject.journal.stage("Recording")
    explorer = Explorer(subject, subject.axes, Manner(exporting=False), accept_limits=False)
    try:
        explorer.explore()
    except ConversionError:  # the probes then find by trial what the recordings could not tell
        return _plan(explorer, Census(explorer.root, explorer.domain) if explorer.recordings else None)
    if any(
        choice.subject.opaque
        for each in explorer.recordings
        for choice in each.root.flat()
        if isinstance(choice, Choice)
    ):
        explorer.reach()
    return _plan(explorer, Census(explorer.root, explorer.domain))


def _plan(explorer: Explorer, census: Census | None) -> ProbePlan:
    conditions = (census.conditions() if census else {}) | dict.fromkeys(explorer.accepted)
    return ProbePlan(explorer.domain, limits.summarise(explorer.domain, conditions), explorer.probes)


def _last_resort(subject: Subject, explorer: Explorer, error: MissingOperatorError) -> Candidate:
    """The stock exporter bakes guards in silently, so it is tried only for a model that has none."""
    census = None if explorer.root.end is None else Census(explorer.root, explorer.domain)
    if (
        census is None
        or census.gaps
        or explorer.recordings
        or (model := stock.export(subject, explorer.domain.axes)) is None
    ):
        raise error
    journal = Journal()
    journal.repair(f"Used torch.onnx.export for the whole model. {error.message}")
    return Candidate(_plan(explorer, census), ModelReference(subject), journal, model=model, imported=True)


def _merged(subject: Subject, explorer: Explorer, census: Census, journal: Journal) -> Candidate:
    merger = Merger(explorer.studio.tape, census)
    outputs = merger.outputs()
    if any(fork.choice.subject.opaque for fork in merger.kept):
        explorer.reach()
    for node in ordered(outputs):
        if node.op == CARRIED and node.origin:
            journal.repair(f"The loop at {node.origin.place} became a Loop.")
    for fork in merger.kept:
        place = fork.choice.origin.place if fork.choice.origin else "the start"
        journal.repair(f"The branch at {place} became an If.")
        if not all(way.reached for way in fork.ways.values()):
            journal.warn(f"No probe reached one side of the branch at {place}. Give a sample that does, to verify it.")
    for where in filter(None, census.closed_on_data):
        journal.warn(f"The model rejects some values at {where.place}. The file does not check for them.")
    for error in explorer.accepted.values():
        journal.warn(f"Accepted a limit, outside which the file fails: {error.where}")
    if explorer.accepted:
        outputs = [_checked(explorer, output, sym.all_of(*explorer.accepted)) for output in outputs]
    valid = Region(explorer.domain, census.covered)
    inputs, named = explorer.studio.inputs, dict(zip(subject.output_names, outputs))
    captured = Candidate(
        _plan(explorer, census), ModelReference(subject), journal, model=assemble(inputs, named, valid)
    )
    if noisy := dict.fromkeys(node.origin.place for node in ordered(outputs) if node.op == DRAW and node.origin):
        journal.warn(
            f"The model draws random numbers in eval mode, at {shorten(list(noisy))}. The file draws its own. It was "
            "verified with the same draws on both sides."
        )
        captured.twin, captured.twin_is_whole = assemble(inputs, named, valid, replayed=True), True
    kept = explorer.recordings[0].kept
    subject.compat.kernels.check_kept([call.name for call in kept])
    if kept:
        if any([call.joins for call in other.kept] != [call.joins for call in kept] for other in explorer.recordings):
            hint = "Fix the axes on which the model branches, or give an equivalent with --plugin instead."
            raise ConversionError(
                f"{kept[0].name} is kept, but it is reached on more than one way through the model.", hint=hint
            )
        for call in kept:
            journal.repair(f"Kept {call.name} as a custom node.")
            named |= call.arguments
            for join, fed in zip(call.joins, call.inputs):
                join.target = fed
        journal.warn(
            "No runtime here has the custom nodes, so only the rest was checked, with PyTorch's results in their place."
        )
        captured.reference, captured.plan.crossings = ModelReference(subject, kept=True), []
        captured.twin = assemble([*inputs, *(fed for call in kept for fed in call.inputs)], named, valid, True)
        captured.twin_is_whole = False
    return captured


def _checked(explorer: Explorer, output: Term, condition: Expr) -> Term:
    """The same values, behind a Gather that is out of bounds where the condition does not hold."""
    op, output = explorer.studio.tape, resolved(output)
    trap = Node("Gather", (op.literal([[0]]), op.literal(sym.where(condition, 0, 1), INT64)))
    [zero] = op.special(("limit", condition), trap, [(INT64, [1])])
    shape = op.Add(op.special(("shape", output), Node("Shape", (output,)), [(INT64, [output.rank])])[0], zero)
    return op.special(
        ("checked", output), Node("Reshape", (output, shape), {"allowzero": 1}), [(output.dtype, output.dims)]
    )[0]
