"""Lowering: rewrites a graph until its target, an ONNX opset or an inference engine, accepts every node.

Read `legaliser.py` first, which drives the rewriting. Then:

- `target.py` describes what a target accepts, and `restrictions.py` lists limitations that several engines share.
- `registry.py` has the decorators that register a rule, and `builder.py` the `op` with which a rule writes nodes.
- `upgrades.py` and `custom_nodes.py` bring the nodes of an existing file to the canonical form that rules expect.
  `canonical.py` does that to a whole graph, for the optimizer.
- `float32_fallback.py`, `rank_reduction.py`, `scan.py` and `loops.py` are extra steps for engines.
- `empty_tensors.py` keeps a selection of no rows from the kernels that cannot take one.
- `scaled_sizes.py` rounds sizes without float64, and `non_finite.py` warns where infinities and NaNs go wrong.
- `legality.py` reports what a target cannot take, for `torchferry check`.

Every other file holds the rules for one family of operators.
"""

from torchferry.lower import (  # noqa: F401  Importing them registers their rules.
    arithmetic,
    attention,
    convolution,
    custom_nodes,
    determinant,
    einsum,
    elementary,
    indexing,
    layers,
    movement,
    padding,
    pooling,
    recurrent,
    reductions,
    resize,
    sampling,
    shape_ops,
    signals,
    slicing,
    unique,
    upgrades,
)
from torchferry.lower.legaliser import legalise
from torchferry.lower.target import EngineTarget, OpsetTarget

__all__ = ["EngineTarget", "OpsetTarget", "legalise"]
