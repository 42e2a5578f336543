"""What a generation config allows as the next token, as transformers' `generate` applies it without sampling.

Greedy decoding is not quite `argmax(logits)`. A model's config may ban some tokens, force others, or hold back the end
of the text. With `{"no_repeat_ngram_size": 2}`, after the tokens `5 7 5`, the token 7 is banned.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchferry.core.errors import UsageError

#: The settings that change which token is best, and that we do not apply, each with the value that turns it off.
UNSUPPORTED_SETTINGS: dict[str, Any] = {
    "guidance_scale": 1,
    "sequence_bias": None,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
    "stop_strings": None,
    "return_timestamps": False,
}

#: The settings that we apply and that hold whole numbers, alone or in lists.
_WHOLE_NUMBER_SETTINGS = [
    "bad_words_ids",
    "begin_suppress_tokens",
    "encoder_no_repeat_ngram_size",
    "eos_token_id",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "max_length",
    "max_new_tokens",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "suppress_tokens",
]


def check_settings(settings: Mapping[str, Any], file: Path) -> None:
    """Raises UsageError for a number that an edit of the file has turned into something else."""
    for name in _WHOLE_NUMBER_SETTINGS:
        if not _holds_whole_numbers(settings.get(name)):
            raise UsageError(f"In {file}, `{name}` takes whole numbers, and not {settings[name]!r}.")
    penalty = settings.get("repetition_penalty")
    if not isinstance(penalty, int | float | None):
        raise UsageError(f"In {file}, `repetition_penalty` takes a number, and not {penalty!r}.")


def _holds_whole_numbers(value: Any) -> bool:
    if isinstance(value, list):
        return all(_holds_whole_numbers(item) for item in value)
    return isinstance(value, int | None)


def unsupported_in(settings: Mapping[str, Any]) -> list[str]:
    """Returns those of `UNSUPPORTED_SETTINGS` that are turned on."""
    return [name for name, off in UNSUPPORTED_SETTINGS.items() if settings.get(name) not in (None, off)]


@dataclass
class TokenRules:
    """The rules for one sequence. Its `tokens` are always all of it so far, with the prompt and without padding."""

    #: The contents of `generation_config.json`.
    settings: Mapping[str, Any]
    #: How many tokens come before the first new one.
    prompt_length: int
    max_new_tokens: int
    #: `Manifest.start`, if the prompt is to be made from that.
    start: Sequence[Sequence[int]] = ()
    #: The encoder's text, if it has one.
    encoder_tokens: Sequence[int] = ()

    def is_finished(self, tokens: Sequence[int]) -> bool:
        new_count = len(tokens) - self.prompt_length
        has_ended = new_count > 0 and tokens[-1] in self.end_tokens
        return has_ended or new_count >= self.max_new_tokens

    @property
    def end_tokens(self) -> list[int]:
        return self._tokens("eos_token_id")

    def scores(self, logits: np.ndarray, tokens: Sequence[int]) -> np.ndarray:
        """Returns the logits of the next token after the rules. A token that is ruled out has minus infinity."""
        scores = logits.astype(np.float32)
        if len(tokens) < len(self.start):
            return np.where(_among(scores, self.start[len(tokens)]), scores, -np.inf)

        penalty = self.settings.get("repetition_penalty") or 1
        if penalty != 1:
            seen = np.unique(tokens)
            scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        _ban(scores, self._banned(tokens))
        forced = self._forced(tokens)
        if forced:
            scores = np.where(_among(scores, forced), 0, -np.inf)
        _ban(scores, self._tokens("suppress_tokens"))
        if len(tokens) == self._first_free_position():
            _ban(scores, self._tokens("begin_suppress_tokens"))
        return scores

    def _banned(self, tokens: Sequence[int]) -> list[int]:
        phrases = _ngrams(tokens, self.settings.get("no_repeat_ngram_size"))
        phrases += _ngrams(self.encoder_tokens, self.settings.get("encoder_no_repeat_ngram_size"))
        endings = [[token] for token in self.end_tokens]
        phrases += [phrase for phrase in self.settings.get("bad_words_ids") or () if phrase not in endings]
        banned = [phrase[-1] for phrase in phrases if _ends_with(tokens, phrase[:-1])]
        if len(tokens) < self._min_length():
            banned += self.end_tokens
        return banned

    def _min_length(self) -> int:
        if self.settings.get("min_new_tokens") is not None:
            return int(self.prompt_length + self.settings["min_new_tokens"])
        return self.settings.get("min_length") or 0

    def _forced(self, tokens: Sequence[int]) -> list[int]:
        is_last = len(tokens) == self.prompt_length + self.max_new_tokens - 1
        if is_last and self._tokens("forced_eos_token_id"):
            return self._tokens("forced_eos_token_id")
        if len(tokens) == 1:
            return self._tokens("forced_bos_token_id")
        return []

    def _first_free_position(self) -> int:
        if self.prompt_length == 1 and self._tokens("forced_bos_token_id"):
            return 2
        return self.prompt_length

    def _tokens(self, name: str) -> list[int]:
        """Reads a setting that holds a token, a list of them, or none."""
        value = self.settings.get(name)
        if isinstance(value, int):
            return [value]
        return list(value or ())


def _among(scores: np.ndarray, tokens: Sequence[int]) -> np.ndarray:
    """Says for each score whether it is that of one of these tokens."""
    return np.isin(np.arange(len(scores)), tokens)


def _ban(scores: np.ndarray, tokens: Sequence[int]) -> None:
    """A config may name tokens that the model does not have."""
    scores[[token for token in tokens if 0 <= token < len(scores)]] = -np.inf


def _ngrams(tokens: Sequence[int], size: int | None) -> list[list[int]]:
    if not size:
        return []
    return [list(tokens[start : start + size]) for start in range(len(tokens) - size + 1)]


def _ends_with(tokens: Sequence[int], ending: list[int]) -> bool:
    return not ending or list(tokens[-len(ending) :]) == ending
