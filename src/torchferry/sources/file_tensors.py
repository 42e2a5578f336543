"""Which tensors a file can take and return, and the arrays that stand for them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from torchferry.core.errors import ConversionError, UsageError
from torchferry.core.interface import describe_shape
from torchferry.core.resource_limits import ELEMENTS


def check_inputs(example: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in example.items():
        if tensor.numel() > ELEMENTS:
            raise UsageError(f"The input '{name}' has more than {ELEMENTS:,} elements.", hint="Give a smaller example.")
        if tensor.layout != torch.strided or tensor.is_complex() or tensor.is_quantized:
            raise ConversionError(
                f"The input '{name}' is {_describe_tensor_type(tensor)}, which a runtime cannot be fed.",
                hint="Give its parts as dense, real inputs, and build it from them with --pre FILE.py:fn.",
            )


def describe_array(array: np.ndarray) -> str:
    return f"{describe_shape(array.shape)} {array.dtype}"


def _describe_tensor_type(tensor: torch.Tensor) -> str:
    return f"a {tensor.layout} tensor of {str(tensor.dtype).removeprefix('torch.')}"


def to_numpy(value: torch.Tensor | np.ndarray) -> np.ndarray:
    """A contiguous NumPy copy. NumPy has no bfloat16, so that becomes float32."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if value.layout != torch.strided:
        raise ConversionError(
            f"An output is {_describe_tensor_type(value)}, which a runtime cannot return.",
            hint="Turn it into dense tensors with --post FILE.py:fn, as by `.to_dense()`.",
        )
    if value.is_quantized:
        value = value.dequantize()
    if value.dtype == torch.bfloat16:
        value = value.float()
    return np.array(value.numpy(force=True), order="C")
