"""The stages of a conversion, in order, and what is tried again when a file does not match.

    open the source -> capture -> optimize -> tune -> lower -> write -> verify -> quantize -> publish

An imported graph that fails in any way once it has been optimized is tried again as it was.

Building is apart from publishing: `build` only fills a transaction. A job with several files builds each of them
into one transaction, and then publishes them all.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import MismatchError, RejectedByConsumer
from torchferry.core.evidence import Check
from torchferry.core.result import Result
from torchferry.core.staging import Transaction
from torchferry.graph import spilling
from torchferry.options.groups import Request
from torchferry.pipeline import imported, stages
from torchferry.pipeline.context import ConversionContext, open_context
from torchferry.pipeline.publishing import BuiltFile, publish
from torchferry.pipeline.source import Attempt, GraphSource, SourceOpener
from torchferry.runtimes.runner import RuntimeFailure
from torchferry.verification.captured_graph import CapturedGraph

#: A runtime's approximation of an activation is off by less than this.
_APPROXIMATION_ERROR = 1e-5
_UNTUNED = "The graph that was tuned for ONNX Runtime failed, so the file has the model's own layers."


def convert(request: Request, open_source: SourceOpener, diagnostics: Diagnostics) -> Result:
    """Builds one file, and publishes it."""
    with Transaction() as transaction:
        built = build(request, open_source, transaction, diagnostics)
        [result] = publish(transaction, [built])
    return result


def build(request: Request, open_source: SourceOpener, transaction: Transaction, diagnostics: Diagnostics) -> BuiltFile:
    """Leaves a verified file in the transaction. The source is a model, an ONNX file or a script."""
    with (
        open_context(request, transaction, diagnostics) as context,
        open_source(request, context) as source,
        # Not in the staged file's own folder, all of which is published. On NFS, a file without a name shows there.
        spilling.scratch_in(context.staged_path.parent.parent),
    ):
        attempts = [Attempt()]
        first_failure = None
        while attempts:
            graph = None
            try:
                attempt = attempts.pop(0)
                graph = source.capture(attempt)
                if attempt.repair:
                    graph.diagnostics.repair(attempt.repair)
                return _build_graph(graph, attempt, context)
            except MismatchError as error:
                context.backend.locate(error)
                if first_failure is None:
                    first_failure = stages.Failure.of(error, graph, context)
                    attempts += _retries(source, error, first_failure.evidence.checks)
                    if graph is not None and graph.is_tuned:
                        attempts.append(Attempt(f"{_UNTUNED} {error.message}", allows_tuning=False))
        assert first_failure is not None
        return stages.refuse_or_keep_unverified(first_failure, context)


def _build_graph(graph: CapturedGraph, attempt: Attempt, context: ConversionContext) -> BuiltFile:
    graph.diagnostics.stage = context.diagnostics.stage
    if imported.is_to_be_optimized(graph, context):
        try:
            optimized = imported.optimized_copy(graph, context)
            built = _build_file(optimized, attempt, context)
            imported.note_node_counts(optimized, context)
            return built
        except Exception as error:  # Files from other tools are odd in any number of ways, which a pass may trip over.
            imported.report_failure(graph, error)
    stages.optimize(graph, context, attempt.exact_outputs)
    return _build_file(graph, attempt, context)


def _build_file(graph: CapturedGraph, attempt: Attempt, context: ConversionContext) -> BuiltFile:
    stages.tune(graph, context, attempt.allows_tuning)
    stages.lower(graph, context)
    verifier = stages.write_and_verify(graph, context)
    if context.quantization is None:
        interface = stages.write_final_file(graph, verifier, context)
    else:
        interface = stages.quantize(graph, verifier, context)
    context.backend.confirm(context.staged_path, graph, interface, verifier)
    return stages.finish(graph, verifier, interface, context)


def _retries(source: GraphSource, error: MismatchError, checks: Sequence[Check]) -> Iterator[Attempt]:
    """The further attempts after a first mismatch, in order."""
    if source.traced_axes is not None and not isinstance(error, RejectedByConsumer):
        if checks and checks[-1]["limit"] < checks[-1]["error"] < _APPROXIMATION_ERROR:
            repair = "The runtime's activations were too coarse for an output, so those that lead to one are exact."
            yield Attempt(repair, exact_outputs=True)
        # Libraries take other paths when they are told that they are being exported, and those may compute otherwise.
        retraced = "The first attempt failed, so the model was traced again, without being told of the export"
        yield Attempt(f"{retraced}. {error.message}", exporting=False)
        # Whether a view shares memory can depend on a size being 1, and no guard shows that.
        example = source.traced_axes.example
        axes = tuple(
            axis for axis, size in (error.sizes or {}).items() if (size == 1) != (example.get(axis, size) == 1)
        )
        if axes:
            repair = f"{retraced}, and with {' and '.join(axes)} of size 1 as a case of its own. {error.message}"
            yield Attempt(repair, exporting=False, size_one_axes=axes)
    if source.edits_may_change_values and not isinstance(error.__cause__, RuntimeFailure):
        # An edit may be meant to change the values. The file is then written with a warning, and is not verified.
        yield Attempt(accepted_mismatch=error)
