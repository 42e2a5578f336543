"""The clean-up that other tools' files need: constants, duplicates, no-ops, size arithmetic and chains of views.

Each rewrite here gives the same bits as before, wherever ONNX defines the graph's result, empty tensors included. Only
a folded constant may round otherwise than in a runtime. A rewrite rests on nothing that a file declares, but for the
ranks and fixed sizes of the inputs, which runtimes enforce.

Read `sweep.py` first, which drives the rewriting. Then:

- `symbolic_shapes.py` finds a formula for each size, with `size_symbols.py`, `shape_rules.py` and `size_contents.py`.
- `rewriter.py` has the `op` with which a rule writes nodes, and the decorator that registers one.
- `constants.py` folds constants, and `size_vectors.py` computes shapes in few nodes.
- `no_ops.py`, `views.py` and `movement.py` hold the rules.
- `declared_sizes.py` hides what the file declares from all passes, and restores its ports afterwards.

onnx_ir's own pass for common subexpressions merges custom nodes and Bernoulli draws, and onnxscript's rules go by
declared shapes and the names of axes. That is why neither is used.
"""

from torchferry.optimize.cleanup import movement, no_ops, views  # noqa: F401  Importing them registers their rules.
from torchferry.optimize.cleanup.sweep import simplify

__all__ = ["simplify"]
