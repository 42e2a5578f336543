"""Symbolic shape inference: the sizes of each operator's result, and the shape constraints that it needs.

ONNX's own inference can pass a named size through, but cannot compute with it. The model, however, reads sizes and
branches on them, so each has to be an expression in the sizes of the inputs. For a Conv with a 3-wide kernel, stride 2
and no padding, on `x` of shape [n, c, w] and a weight of shape [8, 4, 3], the rule gives:

    sizes         [n, 8, (w - 3) // 2 + 1]
    constraints   c == 4, and at least one window fits

A rule has its operator's signature, after `require`, which reports a constraint. The sizes that it returns are right
for every input that meets those constraints. Where it cannot tell one size, it gives None for it, which becomes an
unbacked size. Where it cannot tell at all, it returns None, and the builder asks ONNX's inference.

`registry.py` has the table of rules. Each other file fills it for one family of operators.
"""

from torchferry.capture.ir.shape_inference import layers, movement, reductions  # noqa: F401
from torchferry.capture.ir.shape_inference.registry import RULES

__all__ = ["RULES"]
