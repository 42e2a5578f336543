"""Passes on the canonical graph: some make it smaller, and some make it exact at the edges of its operators' domains.

A runtime's kernel may differ from PyTorch's far from the usual values, as on a NaN or a flat frame. An exact form
costs nodes and time, so each of those passes writes it only where the graph shows that the edge matters.

- Smaller: `affine.py`, `input_scales.py`, `norms.py` and `splits.py`.
- Quicker in ONNX Runtime on a CPU: `same_padding.py`, `pointwise_layers.py`, `channel_shuffles.py`,
  `concatenations.py`, `resizes.py`, `global_pooling.py` and `gates.py`. They share `convolutions.py` and
  `size_expressions.py`.
- For transformers: `linear_affine.py` and `selections.py`, and `tuning/` for ONNX Runtime on a CPU.
- Exact: `non_finite.py`, `saturation.py`, `signed_zeros.py`, `far_samples.py`, `flat_frames.py` and
  `quantized_weights.py`.
- For a graph from a file: `imported.py`, which also runs `cleanup/` and `written_out.py`.
- `patterns.py` and `dataflow.py` tell the passes what a value is computed from.
"""

from collections.abc import Sequence

import onnx_ir as ir

from torchferry.core.arrays import Feed
from torchferry.core.diagnostics import Diagnostics
from torchferry.graph import editing
from torchferry.optimize import non_finite
from torchferry.optimize.affine import fold_affine, fold_qat_batch_norms
from torchferry.optimize.channel_shuffles import remove_channel_shuffles
from torchferry.optimize.concatenations import avoid_concatenations
from torchferry.optimize.far_samples import bound_grids
from torchferry.optimize.flat_frames import steady_means
from torchferry.optimize.gates import gate_weights
from torchferry.optimize.global_pooling import pool_means
from torchferry.optimize.input_scales import fold_input_scales
from torchferry.optimize.linear_affine import fold_linear_affine
from torchferry.optimize.norms import fuse_rms_norms
from torchferry.optimize.patterns import nodes_of
from torchferry.optimize.pointwise_layers import make_layers_pointwise
from torchferry.optimize.quantized_weights import make_weights_unsigned
from torchferry.optimize.resizes import convolve_before_upsampling
from torchferry.optimize.same_padding import fuse_same_padding
from torchferry.optimize.saturation import make_tails_exact
from torchferry.optimize.selections import select_rows_early
from torchferry.optimize.signed_zeros import keep_signed_zeros
from torchferry.optimize.splits import merge_slices

#: They run on imported graphs too, where any dynamic axis may be empty, and sizes have names but no formulas.
FUSIONS = [
    fold_affine,
    fold_qat_batch_norms,
    fold_input_scales,
    fold_linear_affine,
    fuse_rms_norms,
    select_rows_early,
    merge_slices,
]
#: Only for captured graphs, whose reference is PyTorch.
EXACT_EDGES = [keep_signed_zeros, bound_grids, steady_means, make_weights_unsigned]
#: These suit ONNX Runtime's float32 kernels on a CPU. Other runtimes and int8 have their own ways with these patterns.
CONVOLUTION_TUNING = [
    fuse_same_padding,
    make_layers_pointwise,
    remove_channel_shuffles,
    avoid_concatenations,
    convolve_before_upsampling,
    pool_means,
    gate_weights,
]


def fuse(model: ir.Model) -> None:
    for apply in FUSIONS:
        apply(model)


def make_exact(
    model: ir.Model, feeds: Sequence[Feed], is_for_engine: bool, diagnostics: Diagnostics, exact_outputs: bool
) -> None:
    """`feeds` are the example and the samples. `is_for_engine` says that the file is not for an ONNX runtime.

    `exact_outputs` asks for exact forms of the activations whose results are outputs.
    """
    non_finite.carry_non_finite(model, feeds, is_for_engine, diagnostics)
    make_tails_exact(model, is_for_engine, exact_outputs)
    for apply in EXACT_EDGES:
        apply(model)
    editing.clean_up(model)


def tune_convolutions(model: ir.Model) -> None:
    """For an optimized graph that will run in float32, in ONNX Runtime on a CPU."""
    if not nodes_of(model, "Conv", "MaxPool") or nodes_of(model, "DequantizeLinear"):
        return
    for apply in CONVOLUTION_TUNING:
        apply(model)
    editing.clean_up(model)
