"""Passes that make the canonical graph smaller without changing what it computes."""

import onnx_ir as ir

from torchferry.optimize.batch_norm import fold_batch_norm

PASSES = [fold_batch_norm]


def optimize(model: ir.Model) -> None:
    for apply in PASSES:
        apply(model)
