"""Runs a quantized model with its roundings one step off, to learn the tolerance that follows from its own scales.

A value that lies almost halfway between two levels may go up in PyTorch and down in a runtime, and both are right.
That is a whole quantization step, far above any float tolerance, and later layers pass it on. No formula says how far
it moves an output, so that is measured: in each run here, a few of the roundings go to a neighbouring level.

Only what depends on the inputs is moved, as the file holds the very levels of the weights. An output that no rounding
leads to does not move, and so keeps the tolerance of a float model.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from torchferry.compat import packed_weights, quantized_operators, torch_private, wrapper_tensors

#: The share of the roundings that move. A runtime moves far fewer, mostly because it rounds a layer's bias.
_USUAL_SHARE = 1 / 32
#: The share after an operator such as an average, whose results often lie exactly halfway, and in a tiny tensor.
LARGEST_SHARE = 1 / 4
#: Operators whose results seldom do.
_PRODUCTS = ("conv", "linear", "matmul")
#: Operators that only select among the levels that they are given.
_SELECTING = ("max", "min", "clamp", "hardtanh", "threshold", "nearest", "pad", "index", "clone", "copy", "shuffle")
#: PyTorch's dynamic quantization spreads the range of a tensor over this many steps, or twice as many.
_DYNAMIC_STEPS = 127
_RECURRENT = ("quantized_", "quantized::quantized_")


class RoundingMode(torch_private.DispatchMode):
    """Lets a subclass change what depends on the inputs. Those must be made inside the mode, with `torch.tensor`."""

    def __init__(self) -> None:
        super().__init__()
        #: The memory of the tensors that depend on the inputs.
        self._activations: weakref.WeakSet[Any] = weakref.WeakSet()

    def changed_operand(self, name: str, args: Any) -> Tensor:
        """Returns the first argument that the operator is to get."""
        return args[0]

    def changed_result(self, name: str, args: Any, result: Any) -> Any:
        """Returns what the model is to get. It is called only for a result with memory of its own."""
        return result

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = [x for x in torch_private.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if any(map(wrapper_tensors.is_wrapper, operands)):
            return NotImplemented  # The wrapper's class then computes it, under this mode.
        name = torch_private.name_of(operator)
        is_activation = name == "lift_fresh" or any(map(self._is_activation, operands))
        if args and self._is_activation(args[0]):
            args = (self.changed_operand(name, args), *args[1:])
        result = operator(*args, **(kwargs or {}))
        if not is_activation:
            return result
        is_alias = _has_memory(result) and any(
            torch_private.shares_memory(result, x) for x in operands if _has_memory(x)
        )
        if not is_alias:
            result = self.changed_result(name, args, result)
        for x in torch_private.tree_leaves(result):
            if _has_memory(x):
                self._activations.add(x.untyped_storage())
        return result

    def _is_activation(self, x: Any) -> bool:
        return _has_memory(x) and x.untyped_storage() in self._activations


class QuantizationNoise(RoundingMode):
    """The dispatch mode of one run with moved roundings."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def changed_operand(self, name: str, args: Any) -> Tensor:
        """Moves the first argument of an operator that rounds it, just enough to change the level of a few elements."""
        x = args[0]
        if name == "_int_mm":
            return self._moved_levels(x, _share_for(x))
        if quantized_operators.is_fake(name) or name.rpartition(":")[2] == "quantize_per_tensor":
            step = given_scale(name, args)
        elif quantized_operators.is_dynamic(name) and x.numel() and not _has_float16_weights(name, args):
            step = (x.max().clamp(min=0) - x.min().clamp(max=0)) / _DYNAMIC_STEPS
            if name.startswith(_RECURRENT):  # The hidden state is rounded too, even where the input is zero.
                step = step.clamp(min=1 / _DYNAMIC_STEPS)
        else:
            return x
        # A move of up to d steps either way changes a level with the probability d / 2.
        reach = 2 * _share_for(x) * step
        return x + ((2 * self._uniform(x) - 1) * reach).to(x.dtype)

    def changed_result(self, name: str, args: Any, result: Any) -> Any:
        if not isinstance(result, Tensor):
            return result
        if name.endswith("quantize_per_tensor"):  # Its operand has been moved.
            return result
        if quantized_operators.gives_levels(name) and not result.is_floating_point():
            return self._moved_levels(result, _share_for(result))
        if not result.is_quantized or result.qscheme() != torch.per_tensor_affine:
            return result
        if name in ("relu", "quantized::relu6") or any(part in name.replace("softmax", "") for part in _SELECTING):
            return result
        share = _share_for(result) if any(part in name for part in _PRODUCTS) else LARGEST_SHARE
        return packed_weights.with_levels(result, self._moved_levels(result.int_repr(), share))

    def _moved_levels(self, levels: Tensor, share: float) -> Tensor:
        """A level at either end of the range stays, as most of those were clamped, like the zeros after a ReLU."""
        bounds = torch.iinfo(levels.dtype)
        draws = self._uniform(levels)
        is_inner = (levels > bounds.min) & (levels < bounds.max)
        goes_up = (is_inner & (draws < share / 2)).to(levels.dtype)
        goes_down = (is_inner & (draws > 1 - share / 2)).to(levels.dtype)
        return levels + goes_up - goes_down

    def _uniform(self, like: Tensor) -> Tensor:
        return torch.rand(like.shape, generator=self._generator).to(like.device)


def _share_for(x: Tensor) -> float:
    """A small tensor gets a larger share, so that most runs move one of its elements."""
    return min(max(_USUAL_SHARE, 1 / max(x.numel(), 1)), LARGEST_SHARE)


def _has_memory(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested


def _has_float16_weights(name: str, args: Any) -> bool:
    """Whether a recurrent layer or cell has them, and so rounds no activation."""
    packed = next((x for x in torch_private.tree_leaves(args) if isinstance(x, torch.ScriptObject)), None)
    if name in ("quantized_lstm", "quantized_gru"):
        packed, _, _ = packed_weights.unpack_cell(packed)
    elif not name.endswith("_cell_dynamic"):
        return False
    return not packed_weights.unpack_linear(packed)[0].is_quantized


def given_scale(name: str, args: Any) -> Any:
    """The scale that an operator is given, shaped to broadcast with its input."""
    if name == "_fused_moving_avg_obs_fq_helper":
        is_rounding = args[2]
        scale = args[5] * is_rounding
        axis = args[10]
    else:
        scale = args[1]
        axis = args[3]
    if not isinstance(scale, Tensor) or scale.numel() == 1:
        return float(scale)
    rank = args[0].dim()
    return scale.view([-1 if other == axis % rank else 1 for other in range(rank)])
