"""The layers that sentence-transformers puts after a transformer, to make one embedding of all its tokens.

They are written here, and not imported, so that converting such a model needs only transformers. Their parameters have
the names that the library saves them under.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

#: What the library divides by, for a text that has no token.
_SMALLEST_COUNT = 1e-9


def _token_at(tokens: Tensor, positions: Tensor) -> Tensor:
    return tokens.gather(1, positions[:, :, None].expand(-1, 1, tokens.shape[2]))[:, 0]


def _first_position(mask: Tensor) -> Tensor:
    """Where each text starts, as [batch, 1]. It is not 0 if the padding is on the left."""
    return mask.argmax(1)


def _weighted_mean(tokens: Tensor, weights: Tensor) -> Tensor:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=_SMALLEST_COUNT)


def _first_token(tokens: Tensor, mask: Tensor) -> Tensor:
    return _token_at(tokens, _first_position(mask))


def _last_token(tokens: Tensor, mask: Tensor) -> Tensor:
    last_position = mask.shape[1] - 1 - _first_position(mask.flip(1))
    return _token_at(tokens * mask, last_position)


def _maximum(tokens: Tensor, mask: Tensor) -> Tensor:
    return tokens.masked_fill(mask == 0, -torch.inf).amax(1)


def _sum_over_root_of_length(tokens: Tensor, mask: Tensor) -> Tensor:
    return (tokens * mask).sum(1) / mask.sum(1).clamp(min=_SMALLEST_COUNT).sqrt()


def _mean_weighted_by_position(tokens: Tensor, mask: Tensor) -> Tensor:
    """A text's first token has the weight 1, its second 2, and so on."""
    positions = torch.arange(mask.shape[1], device=mask.device) - _first_position(mask)
    return _weighted_mean(tokens, mask * (positions[:, :, None] + 1))


#: By the library's names. Each takes tokens of [batch, length, width], and a float mask of [batch, length, 1].
POOLING_MODES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": _first_token,
    "max": _maximum,
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": _sum_over_root_of_length,
    "weightedmean": _mean_weighted_by_position,
    "lasttoken": _last_token,
}


class Dense(torch.nn.Module):
    """A linear layer and an activation, with or without a residual connection around them."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool, activation: torch.nn.Module, has_residual: bool
    ) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(in_features, out_features, bias)
        self.activation_function = activation
        self.residual: torch.nn.Module | None = None
        if has_residual and in_features == out_features:
            self.residual = torch.nn.Identity()
        elif has_residual:
            self.residual = torch.nn.Linear(in_features, out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.activation_function(self.linear(x))
        if self.residual is not None:
            y = y + self.residual(x)
        return y


class Normalize(torch.nn.Module):
    """Scales each embedding to the length 1."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.nn.functional.normalize(x, dim=-1)


class SentenceHead(torch.nn.Module):
    """All that comes after the transformer: layers on each token, the pooling, and layers on the pooled embedding."""

    def __init__(
        self,
        token_layers: Sequence[torch.nn.Module],
        modes: Sequence[str],
        sentence_layers: Sequence[torch.nn.Module],
        kept_width: int | None,
    ) -> None:
        """The results of the `modes` are concatenated. `kept_width` cuts the final embedding short."""
        super().__init__()
        self.token_layers = torch.nn.Sequential(*token_layers)
        self.modes = tuple(modes)
        self.sentence_layers = torch.nn.Sequential(*sentence_layers)
        self.kept_width = kept_width

    def forward(self, tokens: Tensor, attention_mask: Tensor | None) -> Tensor:
        tokens = self.token_layers(tokens)
        if attention_mask is None:
            mask = torch.ones_like(tokens[:, :, :1])
        else:
            mask = attention_mask[:, :, None].to(tokens.dtype)
        pooled = torch.cat([POOLING_MODES[mode](tokens, mask) for mode in self.modes], dim=1)
        embedding: Tensor = self.sentence_layers(pooled)
        return embedding[:, : self.kept_width]
