"""Loss functions, which a model may return as scores.

torch_lib writes cross entropy as ONNX's SoftmaxCrossEntropyLoss, which knows no label smoothing and fails on no rows.
"""

from __future__ import annotations

import torch
from torch import Tensor

from torchferry.capture.ops.registry import decomposition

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
