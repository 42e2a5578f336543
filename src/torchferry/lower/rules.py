"""Re-exports the rule tables and the builder, which are defined in `registry.py` and `builder.py`."""

from onnx_ir import DataType as T

from torchferry.lower.builder import LoweringBuilder, NoEquivalent
from torchferry.lower.registry import DECOMPOSITIONS, LOWERINGS

__all__ = ["DECOMPOSITIONS", "LOWERINGS", "LoweringBuilder", "NoEquivalent", "T"]
