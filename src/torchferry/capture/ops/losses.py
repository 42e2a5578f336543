"""Loss functions, which a model may return as scores.

torch_lib writes cross entropy as ONNX's SoftmaxCrossEntropyLoss, which knows no label smoothing and fails on no rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchferry.capture.ops.registry import decomposition
from torchferry.capture.ops.repeating import repeat

# The values of a loss's `reduction` argument in aten. Zero means none.
_LOSS_MEAN = 1
_LOSS_SUM = 2


def _reduce_loss(losses: Tensor, reduction: int) -> Tensor:
    if reduction == _LOSS_MEAN:
        return losses.mean()
    if reduction == _LOSS_SUM:
        return losses.sum()
    return losses


@decomposition("mse_loss")
def mse_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _reduce_loss(torch.square(x - target), reduction)


@decomposition("l1_loss")
def l1_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _reduce_loss(torch.abs(x - target), reduction)


@decomposition("cross_entropy_loss", checked=True)
def cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int, label_smoothing: float
) -> Tensor:
    """Label smoothing mixes the loss with that of a uniform target."""
    class_axis = min(1, x.dim() - 1)
    log_probabilities = x.log_softmax(class_axis)
    if weight is None:
        weight = x.new_ones(x.shape[class_axis])
    class_losses = -log_probabilities * weight.view(-1, *[1] * (x.dim() - 2))

    if target.is_floating_point():
        losses = (class_losses * target).sum(class_axis)
        is_counted = torch.ones_like(losses, dtype=torch.bool)
        total_weight = is_counted.sum()
    else:
        is_counted = target != ignore_index
        classes = torch.where(is_counted, target, 0).long()
        losses = class_losses.gather(class_axis, classes.unsqueeze(class_axis)).squeeze(class_axis)
        total_weight = (weight.index_select(0, classes.flatten()) * is_counted.flatten()).sum()
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing * class_losses.mean(class_axis)
    losses = torch.where(is_counted, losses, 0)

    if reduction == _LOSS_MEAN:
        return losses.sum() / total_weight
    return _reduce_loss(losses, reduction)


@decomposition("ctc_loss", checked=True)
def ctc_loss(
    log_probabilities: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Tensor:
    """Connectionist temporal classification, with which speech and text recognizers score a transcript."""
    is_batched = log_probabilities.dim() == 3
    if not is_batched:
        log_probabilities = log_probabilities[:, None]
    frame_counts = torch.as_tensor(input_lengths, device=targets.device).reshape(-1, 1).long()
    label_counts = torch.as_tensor(target_lengths, device=targets.device).reshape(-1, 1).long()

    labels = _padded_labels(targets.long(), label_counts, blank)
    losses = -_ctc_log_likelihood(log_probabilities, labels, frame_counts, label_counts, blank)
    if zero_infinity:
        losses = torch.where(losses == math.inf, 0, losses)
    if reduction == _LOSS_MEAN:
        losses = losses / label_counts[:, 0].clamp(min=1)
    if not is_batched:
        losses = losses[0]
    return _reduce_loss(losses, reduction)


def _padded_labels(targets: Tensor, counts: Tensor, blank: int) -> Tensor:
    """Returns one row of labels for each sequence, filled up with blanks. 1-D `targets` hold the rows end to end."""
    positions = torch.arange(targets.shape[-1], device=targets.device)
    is_label = positions < counts
    if targets.dim() == 1:
        starts = counts.cumsum(0) - counts
        targets = targets[torch.where(is_label, starts + positions, 0)]
    return torch.where(is_label, targets, blank)


def _ctc_log_likelihood(
    log_probabilities: Tensor, labels: Tensor, frame_counts: Tensor, label_counts: Tensor, blank: int
) -> Tensor:
    """Sums the probability of every alignment of the frames with the labels, by the forward algorithm.

    The states are the labels with blanks around them: "aab" becomes `_ a _ a _ b _`. `alpha[s]` is the log probability
    of being in state s after the frames so far. At each frame a path stays, moves on by one, or skips a blank between
    two different labels. It must end in the last label or in the blank after it.
    """
    states = torch.stack([torch.full_like(labels, blank), labels], 2).flatten(1)
    states = pad(states, (0, 1), value=blank)
    may_skip = states != pad(states, (2, 0), value=blank)[:, :-2]
    positions = torch.arange(states.shape[1], device=states.device).expand_as(states)

    def read_frame(frame: Tensor, alpha: Tensor) -> list[Tensor]:
        shifted = pad(alpha, (2, 0), value=-math.inf)
        skipping = torch.where(may_skip, shifted[:, :-2], -math.inf)
        arriving = _log_sum_exp(torch.stack([alpha, shifted[:, 1:-1], skipping], 2))
        emission = log_probabilities.index_select(0, frame)[0].gather(1, states)
        return [torch.where(frame < frame_counts, arriving + emission, alpha)]

    start = torch.where(positions == 0, 0, -math.inf).to(log_probabilities.dtype)
    [alpha] = repeat(log_probabilities.shape[0], read_frame, start)
    is_final = (positions == 2 * label_counts) | (positions == 2 * label_counts - 1)
    return _log_sum_exp(torch.where(is_final, alpha, -math.inf))


def _log_sum_exp(x: Tensor) -> Tensor:
    """Reduces the last axis. It gives -inf, and never NaN, where every term is -inf."""
    peak = x.amax(-1)
    peak = torch.where(peak == -math.inf, 0, peak)
    return (x - peak[..., None]).exp().sum(-1).log() + peak
