"""Passes on the canonical graph: some make it smaller, and some make it exact at the edges of its operators' domains.

A runtime's kernel may differ from PyTorch's far from the usual values, as on a NaN or a flat frame. An exact form
costs nodes and time, so each of those passes writes it only where the graph shows that the edge matters.

- Smaller: `affine.py`, `input_scales.py`, `norms.py` and `splits.py`.
- For transformers: `linear_affine.py` and `selections.py`.
- Quicker in ONNX Runtime on a CPU: `tuning/`.
- Exact: `non_finite.py`, `saturation.py`, `signed_zeros.py`, `far_samples.py`, `flat_frames.py` and
  `quantized_weights.py`.
- For a graph from a file: `imported.py`, which also runs `cleanup/` and `written_out.py`.
- `patterns.py`, `convolutions.py` and `dataflow.py` tell the passes what a value is computed from.
"""

from collections.abc import Sequence

import onnx_ir as ir

from torchferry.core.arrays import Feed
from torchferry.core.diagnostics import Diagnostics
from torchferry.graph import editing
from torchferry.optimize import non_finite
from torchferry.optimize.affine import fold_affine, fold_qat_batch_norms
from torchferry.optimize.far_samples import bound_grids
from torchferry.optimize.flat_frames import steady_means
from torchferry.optimize.input_scales import fold_input_scales
from torchferry.optimize.linear_affine import fold_linear_affine
from torchferry.optimize.norms import fuse_rms_norms
from torchferry.optimize.quantized_weights import make_weights_unsigned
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
