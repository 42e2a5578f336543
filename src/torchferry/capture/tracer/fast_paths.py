"""Makes torch's transformer modules take, under the tracer, the fast paths that they take for users.

In `eval()` under `no_grad`, MultiheadAttention and TransformerEncoderLayer each run as one fused operator, and
TransformerEncoder drops the padding by way of nested tensors. These paths do not compute what the Python ones do:

    a padded position of the encoder's result     is zero, if every sequence has its padding at the end
    a float mask of a layer                       hides a key wherever it is not zero, and is not added
    a row that a mask hides entirely              is NaN
    `is_causal`, GELU's `approximate`, a subclass's own `_sa_block`       are ignored

The modules leave their fast paths when they notice a tracer or an export. Here they notice neither, so torch's own
conditions choose the path. The fused operators have rules in `ops/layers.py`. Nested tensors cannot be traced, so the
encoder's use of them is written with masks, in a form that is right for every mask, whatever the example's was.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from torchferry.compat import torch_private
from torchferry.core.patching import patched


class _WouldNest(Exception):
    """The encoder has found that it can use nested tensors, provided that the padding is at the end."""


@contextlib.contextmanager
def taken() -> Iterator[None]:
    """Lets the modules take their fast paths inside the block."""
    encoder_forward = _with_masks_for_nesting(_unaware_of_tracer(nn.TransformerEncoder.forward))
    with (
        _patched_in_thread(nn.TransformerEncoder, "forward", encoder_forward),
        _patched_in_thread(
            nn.TransformerEncoderLayer, "forward", _unaware_of_tracer(nn.TransformerEncoderLayer.forward)
        ),
        _patched_in_thread(nn.MultiheadAttention, "forward", _unaware_of_tracer(nn.MultiheadAttention.forward)),
    ):
        yield


def _patched_in_thread(
    owner: Any, name: str, replacement: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Replaces a function for the calls of this thread. Other threads may be running models of their own."""
    original = getattr(owner, name)
    thread = threading.get_ident()

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        function = replacement if threading.get_ident() == thread else original
        return function(*args, **kwargs)

    return patched(owner, name, call)


def _unaware_of_tracer(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the tests for a tracer or an export, while `forward` runs, the answers that they give in eager mode."""
    has_torch_function = torch.overrides.has_torch_function

    def has_own_torch_function(tensors: Any) -> bool:
        with torch_private.no_function_modes():
            return has_torch_function(tensors)

    def unaware_forward(*args: Any, **kwargs: Any) -> Any:
        with (
            _patched_in_thread(torch.overrides, "has_torch_function", has_own_torch_function),
            _patched_in_thread(torch.compiler, "is_compiling", lambda: False),
            _patched_in_thread(torch.compiler, "is_exporting", lambda: False),
        ):
            return forward(*args, **kwargs)

    return unaware_forward


def _with_masks_for_nesting(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Runs the encoder's own `forward`, unless that gets as far as making a nested tensor."""

    def stop(*_args: Any, **_kwargs: Any) -> NoReturn:
        raise _WouldNest

    def encoder_forward(
        encoder: nn.TransformerEncoder,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        with (
            contextlib.suppress(_WouldNest),
            _patched_in_thread(torch, torch_private.IS_LEFT_ALIGNED, lambda *_: True),
            _patched_in_thread(torch, torch_private.NESTED_TENSOR_FROM_MASK, stop),
        ):
            return forward(encoder, src, mask, src_key_padding_mask, is_causal)
        assert src_key_padding_mask is not None
        return _encode_without_padding(encoder, src, src_key_padding_mask)

    return encoder_forward


def _encode_without_padding(encoder: nn.TransformerEncoder, x: Tensor, padding: Tensor) -> Tensor:
    """Computes what the encoder does with nested tensors, or without them if it would find a gap in a sequence.

    A nested tensor keeps as many leading positions of each sequence as the mask leaves visible. It never reads the
    others, so they are zeroed before the layers too, lest a NaN in them spread.
    """
    is_padding = padding.bool()
    lengths = is_padding.logical_not().sum(1, keepdim=True)
    is_dropped = torch.arange(x.shape[1], device=x.device) >= lengths
    if getattr(encoder, "mask_check", True):
        is_dropped = is_dropped & (is_dropped == is_padding).all()
    else:
        padding = is_dropped
    if padding.is_floating_point():
        padding = padding.masked_fill(is_dropped, -torch.inf)

    x = x.masked_fill(is_dropped[:, :, None], 0)
    for layer in encoder.layers:
        x = layer(x, src_mask=None, is_causal=False, src_key_padding_mask=padding)
    x = x.masked_fill(is_dropped[:, :, None], 0)
    return x if encoder.norm is None else encoder.norm(x)
