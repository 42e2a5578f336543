"""Optimizes a graph from an existing file, once `lower/canonical.py` has upgraded its nodes.

The original file is the reference, so only the passes that make a graph smaller apply. Those were written for captured
graphs, and this module gives them what they count on:

- Shapes that hold at every size. The clean-up infers them all anew, whatever the file declared
  (`cleanup/declared_sizes.py`).
- Operators that are what their names say. Other domains have a Conv, a Gelu and an Attention of their own.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import onnx_ir as ir

from torchferry import optimize
from torchferry.graph import editing, operators
from torchferry.optimize import tuning, written_out
from torchferry.optimize.cleanup import simplify
from torchferry.optimize.tuning.long_axes import reduce_along_fast_axes

#: They run before the other fusions, which look for these operators.
_WRITTEN_OUT = [written_out.fuse_layer_norms, written_out.fuse_gelus, written_out.fuse_gemms]
#: After one of these, a difference in the last bit can become a whole level.
_ROUNDING_TO_LEVELS = ("QuantizeLinear", "DynamicQuantizeLinear")


def optimize_imported(model: ir.Model, is_to_be_tuned: bool) -> None:
    """A graph that quantizes its activations gets only the clean-up, since the fusions round otherwise."""
    simplify(model)
    if any(node.op_type in _ROUNDING_TO_LEVELS for node in model.graph.all_nodes()):
        return
    with _foreign_nodes_hidden(model):
        for apply in _WRITTEN_OUT:
            apply(model)
        editing.clean_up(model)
        optimize.fuse(model)
        if is_to_be_tuned:
            tuning.tune_convolutions(model, imported=True)
            # Most of the tuning for transformers adds nodes. This keeps attention across channels from slowing down.
            reduce_along_fast_axes(model)
    simplify(model)


@contextlib.contextmanager
def _foreign_nodes_hidden(model: ir.Model) -> Iterator[None]:
    """Inside the block, a node that is not canonical has a type that no pass looks for."""
    op_types = {node: node.op_type for node in model.graph.all_nodes() if not operators.is_canonical(node)}
    for node, op_type in op_types.items():
        node.op_type = f"foreign::{op_type}"
    yield
    for node, op_type in op_types.items():
        node.op_type = op_type
