"""Reads the opaque objects in which quantized modules keep their weights. Much of this is torch's private API.

Each function works with torch's modes off, so a tracer takes what it returns for constants.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchferry.compat.torch_private import no_dispatch_modes, no_function_modes

_CLASS_PREFIXES = ("__torch__.torch.classes.quantized.", "__torch__.torch.classes.rnn.")


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    with no_function_modes(), no_dispatch_modes():
        yield


def is_own_method(function: Any) -> bool:
    """Whether a TorchScript callable is a method of such an object. Those are C++, and have no graph."""
    return hasattr(function, "owner") and function.owner._type().qualified_name().startswith(_CLASS_PREFIXES)


@_untraced()
def unpack_linear(packed: Any) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias. The weight is quantized, or else a float32 tensor that was rounded to float16."""
    return torch.ops.quantized.linear_unpack(packed)


@_untraced()
def unpack_convolution(packed: Any, rank: int) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias of a layer with this many spatial axes."""
    kind = "conv_transpose" if packed.transpose() else "conv"
    return getattr(torch.ops.quantized, f"{kind}{rank}d_unpack")(packed)


@_untraced()
def unpack_cell(packed: Any) -> tuple[Any, Any, bool]:
    """For one direction of a recurrent layer: the packed input and hidden weights, and whether it uses 7 bits."""
    state = packed.__getstate__()
    _, _, _, flags, (input_weights, hidden_weights) = state[0] if len(state) == 2 else state
    return input_weights, hidden_weights, any(flags)


@_untraced()
def unpack_embedding(packed: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The levels of an 8-bit table, and a column each of its rows' scales and zero points."""
    table = torch.ops.quantized.embedding_bag_unpack(packed)
    return table.int_repr(), table.q_per_channel_scales()[:, None], table.q_per_channel_zero_points()[:, None]


@_untraced()
def embedding_table(packed: Any) -> Tensor:
    """The floats of a table of 4 or 8 bits. Each row is looked up, as unpacking does not round as the lookup does."""
    table = torch.ops.quantized.embedding_bag_unpack(packed)
    operators = torch.ops.quantized
    look_up = operators.embedding_byte if table.dtype == torch.quint8 else operators.embedding_4bit
    return look_up(packed, torch.arange(len(table)))


def with_levels(quantized: Tensor, levels: Tensor) -> Tensor:
    """A tensor with the scale and the zero point of another."""
    return torch._make_per_tensor_quantized_tensor(levels, quantized.q_scale(), quantized.q_zero_point())


def decomposed_quantization_function(name: str) -> Callable[..., Any]:
    """The Python function behind an operator of `quantized_decomposed`."""
    return getattr(importlib.import_module("torch.ao.quantization.fx._decomposed"), name)
