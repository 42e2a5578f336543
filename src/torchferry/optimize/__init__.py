"""Passes that make the canonical graph smaller without changing what it computes."""

import onnx_ir as ir

from torchferry.graph import editing
from torchferry.optimize.affine import fold_affine
from torchferry.optimize.norms import fuse_rms_norms
from torchferry.optimize.splits import merge_slices

PASSES = [fold_affine, fuse_rms_norms, merge_slices, editing.clean_up]


def optimize(model: ir.Model) -> None:
    for apply in PASSES:
        apply(model)
