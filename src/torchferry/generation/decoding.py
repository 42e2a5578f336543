"""Feeds a decoder's file one step after another. `run`, `bench` and verification all decode through this.

    decoding = Decoding(runner, interface.inputs)
    logits = decoding.step(prompt)            # [batch, length] -> [batch, vocabulary]
    logits = decoding.step(next_tokens)       # [batch, 1]

The cache grows with every token, so it stays in the runtime's process, and only tokens and logits cross the pipe.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from torchferry.core.arrays import Feed
from torchferry.core.interface import Port
from torchferry.generation import folder
from torchferry.generation.token_rules import TokenRules
from torchferry.runtimes.runner import Runner


class Decoding:
    """One batch of sequences that is being generated. It needs the runner, with the decoder open, to itself."""

    def __init__(self, runner: Runner, ports: Sequence[Port], encoded: Feed | None = None) -> None:
        """`encoded` is what `from_encoder` returns."""
        self._runner = runner
        self._ports = {port["name"]: port for port in ports}
        self._encoded = encoded or {}
        self._cache_names = [name for name in self._ports if name.startswith(folder.PAST)]
        #: Which of the tokens so far are no padding. None before the first step.
        self._mask: np.ndarray | None = None

    def step(self, tokens: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        """Appends tokens to each row, and returns the logits after its last. `mask` is 0 for padding on the left."""
        is_first = self._mask is None
        if mask is None:
            mask = np.ones_like(tokens)
        self._mask = mask if self._mask is None else np.concatenate([self._mask, mask], axis=1)
        feed = {
            "input_ids": tokens,
            "attention_mask": self._mask,
            "position_ids": positions(self._mask)[:, -tokens.shape[1] :],
            "use_cache_branch": np.array([not is_first]),
        }
        if is_first:
            feed |= self._encoded
            feed |= {name: self._empty_cache(name, len(tokens)) for name in self._cache_names}
        feed = {name: array for name, array in feed.items() if name in self._ports}
        outputs = self._runner.run_and_carry(feed, self._carried(is_first))
        return outputs["logits"][:, -1]

    def _empty_cache(self, name: str, rows: int) -> np.ndarray:
        port = self._ports[name]
        sizes = [size if isinstance(size, int) else 0 for size in port["shape"][1:]]
        return np.zeros([rows, *sizes], port["dtype"])

    def _carried(self, is_first: bool) -> dict[str, str]:
        """Cross-attention's keys and values come from the first step, and are then only read."""
        names = [name for name in self._cache_names if is_first or folder.CROSS_ATTENTION not in name]
        return {folder.present_name(name): name for name in names}


def positions(mask: np.ndarray) -> np.ndarray:
    """Counts each row's tokens from its first that is no padding."""
    return np.maximum(mask.cumsum(axis=1) - 1, 0)


def from_encoder(inputs: Feed, outputs: Feed) -> Feed:
    """Returns the decoder's inputs that come from a run of the encoder."""
    encoded = {"encoder_hidden_states": outputs["last_hidden_state"]}
    if "attention_mask" in inputs:
        encoded["encoder_attention_mask"] = inputs["attention_mask"]
    return encoded


def greedy(decoding: Decoding, prompt: Sequence[int], rules: TokenRules) -> Iterator[int]:
    """Yields the best next token of one sequence again and again, until the rules end it."""
    tokens = list(prompt)
    unseen = list(prompt)
    while not rules.is_finished(tokens):
        logits = decoding.step(np.array([unseen], np.int64))
        token = int(rules.scores(logits[0], tokens).argmax())
        tokens.append(token)
        unseen = [token]
        yield token
