"""What the tracer and the verifier both need to know of torch's quantization: which operators round, and which fail."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from torchferry.compat import torch_private

#: These choose a scale from the range of their first argument.
_DYNAMIC = {"quantize_per_tensor_dynamic", "quantized_lstm", "quantized_gru"}
#: These are given a scale, and return a quantized tensor.
_STATIC = {"quantize_per_tensor", "quantize_per_channel"}


def is_dynamic(name: str) -> bool:
    return name in _DYNAMIC or (name.startswith("quantized::") and name.endswith("_dynamic"))


def gives_levels(name: str) -> bool:
    """Whether the operator returns the rounded numbers in a plain integer tensor."""
    return name.startswith("quantized_decomposed::quantize_") or name == "torchao::quantize_affine"


def is_fake(name: str) -> bool:
    """Whether the operator returns the rounded numbers as floats."""
    return "fake_quant" in name or name == "_fused_moving_avg_obs_fq_helper"


def rounds(name: str) -> bool:
    """`_int_mm` counts too, as the code in front of it has rounded its operand."""
    return name in _STATIC or name == "_int_mm" or is_dynamic(name) or gives_levels(name) or is_fake(name)


def check_resize(name: str, x: Tensor) -> None:
    """Raises for the resizing of a quantized image of one pixel, whose channels PyTorch mixes up."""
    if "upsample" in name and x.dim() > 2 and x.shape[1] > 1 and x.shape[2:].numel() == 1:
        raise RuntimeError("PyTorch mixes up the channels when it resizes one quantized pixel. Dequantize it first.")


class RejectDegenerateSizes(torch_private.DispatchMode):
    """Raises at the sizes for which a quantized kernel gives nonsense, so that those count as the model's limits.

    A float convolution or pool rejects an image that is smaller than its window. A quantized one may give no pixels.
    """

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if not args or not isinstance(args[0], Tensor) or not args[0].is_quantized:
            return result
        name = torch_private.name_of(operator)
        check_resize(name, args[0])
        if ("conv" in name or "pool" in name) and args[0].numel() and not result.numel():
            raise RuntimeError(f"The input of {name} is smaller than its window.")
        return result
