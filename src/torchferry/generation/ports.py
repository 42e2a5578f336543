"""Gives a captured step the inputs that optimum and transformers.js feed. `steps.py` says why it lacks them.

captured:  attention_mask = Concat(past_mask, new_mask) is an output     here:  attention_mask is an input
captured:  If(past_sequence_length > 0, later step, first step)          here:  If(use_cache_branch, ...)
"""

from __future__ import annotations

import onnx_ir as ir

from torchferry.core.errors import ConversionError
from torchferry.generation import folder
from torchferry.graph import editing
from torchferry.graph.builder import Builder

_LAST_INDEX = 2**63 - 1


def take_whole_mask(model: ir.Model) -> None:
    """Replaces the two halves of a decoder-only model's mask by one input."""
    graph = model.graph
    inputs = {value.name: value for value in graph.inputs}
    joined = _remove_output(graph, "attention_mask")
    mask = ir.val("attention_mask", ir.DataType.INT64, ir.Shape([folder.BATCH, folder.TOTAL_LENGTH]))
    graph.inputs.insert(1, mask)
    joined.replace_all_uses_with(mask)

    # Simplification may have made some node read one half.
    op = Builder(graph[0])
    boundary = op.Neg(op.Shape(inputs["input_ids"], start=1, end=2))
    halves = {"past_mask": op.Slice(mask, [0], boundary, [1]), "new_mask": op.Slice(mask, boundary, [_LAST_INDEX], [1])}
    for name, half in halves.items():
        inputs[name].replace_all_uses_with(half)
        graph.inputs.remove(inputs[name])
    for output in graph.outputs[1:]:
        _name_axis(output, 2, folder.TOTAL_LENGTH)
    editing.clean_up(model)


def take_cache_switch(model: ir.Model) -> None:
    """Makes an input choose between a merged decoder's first step and its later ones."""
    graph = model.graph
    _remove_output(graph, "use_cache_branch")
    branch = graph.outputs[0].producer()
    if branch is not None and branch.op_type == "Reshape":  # This is how a graph tests a guard at run time.
        branch = branch.predecessors()[0]
    if branch is None or branch.op_type != "If":
        raise ConversionError("The decoder's first step and its later ones could not be made the sides of one If.")
    switch = ir.val("use_cache_branch", ir.DataType.BOOL, ir.Shape([1]))
    graph.inputs.append(switch)
    # The `then` side is the example's, which has a past.
    branch.replace_input_with(0, Builder(branch).Squeeze(switch, [0]))

    # Cross-attention's cache is empty as it goes into the first step, and as it comes out of a later one.
    for value in graph.inputs:
        if folder.CROSS_ATTENTION in str(value.name):
            _name_axis(value, 2, folder.PAST_ENCODER_LENGTH)
    for output in graph.outputs[1:]:
        _name_axis(output, 2, None if folder.CROSS_ATTENTION in str(output.name) else folder.TOTAL_LENGTH)
    editing.clean_up(model)


def _remove_output(graph: ir.Graph, name: str) -> ir.Value:
    """The value loses its name, so that an input can take that."""
    [output] = [value for value in graph.outputs if value.name == name]
    graph.outputs.remove(output)
    output.name = f"computed_{name}"
    return output


def _name_axis(value: ir.Value, axis: int, name: str | None) -> None:
    assert value.shape is not None
    shape = value.shape.copy()
    shape[axis] = name
    value.shape = shape
