"""fp16, for ONNX and for TFLite."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchferry.graph.builder import Value, constant

LARGEST_FP16 = float(np.finfo(np.float16).max)


def as_fp16(x: Any) -> Value:
    half = constant(x.const_value.numpy().astype(np.float16))
    half.name = x.name and f"{x.name}_fp16"
    return half
