"""The stage that optimizes an imported graph, and what the user is told of it.

It works on a copy, since any file is better than none: `conversion.py` goes on with the graph as it was if the copy
fails in any later stage.
"""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, describe_exception
from torchferry.graph import editing, operators
from torchferry.lower import OpsetTarget, canonical
from torchferry.optimize.cleanup import simplify
from torchferry.optimize.cleanup.declared_sizes import declared_sizes_hidden
from torchferry.optimize.imported import optimize_imported
from torchferry.pipeline.context import ConversionContext
from torchferry.targets import registry
from torchferry.verification.captured_graph import CapturedGraph


def is_to_be_optimized(graph: CapturedGraph, context: ConversionContext) -> bool:
    """An edit changes only what the user asked for. And a graph is rewritten only where the result can be verified."""
    if not graph.imported or not context.output.optimize or context.backend.lowering_target is None:
        return False
    if graph.reference is None:
        graph.diagnostics.note("The graph was not optimized, as the result could not be verified.")
    return graph.reference is not None


def optimized_copy(graph: CapturedGraph, context: ConversionContext) -> CapturedGraph:
    """The copy shares its weights with the graph."""
    target = context.backend.lowering_target
    assert target is not None
    context.diagnostics.stage("Optimizing")
    model = graph.model.clone()
    optimize_model(model, target, context.is_to_be_tuned)
    # Quantization needs each weight as one constant, even where folding it makes the float file larger.
    if context.quantization is None:
        for node in filter(operators.is_canonical, model.graph.all_nodes()):
            node.meta[operators.IS_OPTIMIZED] = True

    diagnostics = Diagnostics(stage=graph.diagnostics.stage)
    diagnostics.merge(graph.diagnostics)
    return dataclasses.replace(graph, model=model, diagnostics=diagnostics, aliases=dict(graph.aliases))


def optimize_model(model: ir.Model, target: OpsetTarget, is_to_be_tuned: bool = False) -> None:
    """Leaves the model in canonical form, ready to be lowered to the target."""
    with declared_sizes_hidden(model):
        canonical.make_canonical(model, target)
        if canonical.awaits_ranks(model):
            simplify(model)
            canonical.make_canonical(model, target)
        optimize_imported(model, is_to_be_tuned)


def note_node_counts(optimized: CapturedGraph, context: ConversionContext) -> None:
    """A float ONNX file is counted as it was written. Quantizing adds nodes, and other formats have their own."""
    if optimized.nodes_in_file is None:
        return
    after = f"the lowered graph {editing.count_nodes(optimized.model.graph):,}"
    if context.backend.suffix == registry.ONNX.suffix and context.quantization is None:
        listing = registry.ONNX.read_listing(context.staged_path, with_shapes=False)
        after = f"the new file {len(listing.nodes):,}"
    if context.quantization is not None:
        after += ", before it was quantized"
    context.diagnostics.note(f"Optimized the graph. The original has {optimized.nodes_in_file:,} nodes, and {after}.")


def report_failure(graph: CapturedGraph, error: Exception) -> None:
    """It is shown only if the graph as it was then succeeds."""
    cause = error.message if isinstance(error, ConversionError) else describe_exception(error)
    graph.diagnostics.repair(f"The optimized graph failed, so the file was converted without optimizing. {cause}")
