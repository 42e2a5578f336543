"""What the fp16 quantizers of ONNX and TFLite share."""

from __future__ import annotations

import numpy as np

from torchferry.graph.builder import Value, constant

LARGEST_FP16 = float(np.finfo(np.float16).max)


def as_fp16(weight: Value) -> Value:
    """Returns a float16 copy of a constant."""
    assert weight.const_value is not None
    copy = constant(weight.const_value.numpy().astype(np.float16))
    if weight.name:
        copy.name = f"{weight.name}_fp16"
    return copy
