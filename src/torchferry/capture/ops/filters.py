"""Recursive filters, in which each sample of the output depends on those before it."""

from __future__ import annotations

import torch
from torch import Tensor

from torchferry.capture.ops.registry import decomposition
from torchferry.compat import higher_order_private


@decomposition("torchaudio::_lfilter_core_loop")
def lfilter_core_loop(signal: Tensor, coefficients: Tensor, padded_output: Tensor) -> None:
    """The feedback of `lfilter`: `y[t] = signal[t] - a[1] * y[t - 1] - ... - a[n] * y[t - n]`.

    `signal` is [batch, channels, samples], and `coefficients` is [channels, n + 1], from `a[n]` down to `a[0]`. The
    operator writes `y` into `padded_output`, after the n samples that come before the first. The loop carries only the
    latest n samples, as carrying the whole output would copy it for every sample.
    """
    order = coefficients.shape[1] - 1
    # The kernel's window includes the place that it is about to write, which `lfilter` has filled with zeros.
    drive = signal - padded_output[:, :, order:] * coefficients[:, order:]
    feedback = coefficients[:, :order]

    def step(latest: Tensor, sample: Tensor) -> tuple[Tensor, Tensor]:
        output = sample - (latest * feedback).sum(2)
        return torch.cat([latest, output[:, :, None]], 2)[:, :, 1:], output

    scan = higher_order_private.higher_order_function("scan")
    _, output = scan(step, padded_output[:, :, :order].clone(), drive.movedim(2, 0))
    padded_output[:, :, order:] = output.movedim(0, 2)
