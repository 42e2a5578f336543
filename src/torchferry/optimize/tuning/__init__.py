"""Rewrites a graph into the standard operators that ONNX Runtime's kernels for the CPU run fastest.

Unlike the passes one folder up, these may add nodes, and other runtimes have other tastes. So only a float32 file that
is plain ONNX or `--for onnxruntime` gets all of them. Each is exact in real arithmetic, at every size. They rely on
what capture knows: two sizes with one name are equal.

There is one pass in each file. `tune_convolutions` and `prepare` come first, a backend may then fuse what it can, and
`tune` comes last.
"""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes import common

from torchferry.graph import editing
from torchferry.optimize.patterns import nodes_of
from torchferry.optimize.tuning.batched_products import keep_heads_apart
from torchferry.optimize.tuning.broadcasts import broadcast_late
from torchferry.optimize.tuning.channel_shuffles import remove_channel_shuffles
from torchferry.optimize.tuning.concatenations import avoid_concatenations
from torchferry.optimize.tuning.cubic_resizes import separate_cubic_resizes
from torchferry.optimize.tuning.denormals import flush_denormal_weights
from torchferry.optimize.tuning.global_pooling import pool_means
from torchferry.optimize.tuning.hidden_rows import zero_hidden_rows_by_product
from torchferry.optimize.tuning.long_axes import reduce_along_fast_axes
from torchferry.optimize.tuning.matrices import compute_on_matrices
from torchferry.optimize.tuning.packed_projections import unpack_projections
from torchferry.optimize.tuning.pointwise_layers import make_layers_pointwise
from torchferry.optimize.tuning.reversed_axes import reverse_axes_in_steps
from torchferry.optimize.tuning.rotations import rotate_pairs_by_product
from torchferry.optimize.tuning.same_padding import fuse_same_padding
from torchferry.optimize.tuning.shared_heads import broadcast_shared_heads
from torchferry.optimize.tuning.token_convolutions import convolve_around_convolutions
from torchferry.optimize.tuning.token_layouts import add_residuals_to_kernels, transpose_as_images
from torchferry.optimize.tuning.upsampling import convolve_before_upsampling
from torchferry.optimize.tuning.windows import gather_windows

#: A graph from a file gets these too. They need no more than the clean-up knows of sizes, and they save nodes.
_FOR_ANY_CONVOLUTIONS = [fuse_same_padding, make_layers_pointwise, remove_channel_shuffles, convolve_before_upsampling]
#: These need the example's sizes, or the names of sizes that only a captured graph keeps in its file.
_FOR_CAPTURED_CONVOLUTIONS = [avoid_concatenations, pool_means]
#: These leave every layer with weights as it is, so a file whose weights alone are quantized gets them too.
ATTENTION_PASSES = [
    broadcast_late,
    keep_heads_apart,
    rotate_pairs_by_product,
    broadcast_shared_heads,
    zero_hidden_rows_by_product,
]
PASSES = [
    *ATTENTION_PASSES,
    flush_denormal_weights,
    reduce_along_fast_axes,
    add_residuals_to_kernels,
    transpose_as_images,
    convolve_around_convolutions,
    gather_windows,
    reverse_axes_in_steps,
    separate_cubic_resizes,
]


def tune_convolutions(model: ir.Model, imported: bool) -> None:
    if not nodes_of(model, "Conv", "MaxPool"):
        return
    for apply in _FOR_ANY_CONVOLUTIONS:
        apply(model)
    if not imported:
        for apply in _FOR_CAPTURED_CONVOLUTIONS:
            apply(model)
    editing.clean_up(model)


def prepare(model: ir.Model) -> None:
    """Gives queries, keys and values a projection each, which is what a fused attention takes."""
    unpack_projections(model)


def tune_attention(model: ir.Model) -> None:
    for apply in ATTENTION_PASSES:
        apply(model)


def tune(model: ir.Model) -> None:
    for apply in PASSES:
        apply(model)
    # A reader that is itself unused would make a matrix get its old shape back.
    common.RemoveUnusedNodesPass()(model)
    compute_on_matrices(model)
