"""The inputs on which the model's own `generate` and the files are compared.

There is a padded batch of several lengths, and its second row alone. Then, for each length at which the config says
that attention changes, such as a sliding window, there is a prompt from which generation crosses that length.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchferry.core.arrays import Feed
from torchferry.core.diagnostics import Diagnostics

#: How many times the decoder is run for each prompt.
STEPS = 6
#: The rows of the batch. The first is past the small windows, and the last is the shortest that there is.
_LENGTHS = (17, 6, 1)
#: The row that is also run alone.
UNPADDED_ROW = 1
#: The keys of a config that hold a length at which attention changes. A key that matches wrongly costs only a run.
_WINDOW_KEY = re.compile("window$|window_size|chunk_size|max_distance|original_max_position")
#: Attention is quadratic, so a longer prompt than this would take minutes, and gigabytes for its logits.
_LONGEST_WINDOW = 8192
#: The keys under which configs give the most positions of a decoder, the most specific first.
_MAX_LENGTH_KEYS = ("max_target_positions", "max_decoder_position_embeddings", "max_position_embeddings", "max_seq_len")
#: Tokenizers keep their first few ids for padding and the like, and their last ones for pictures and sound.
_FIRST_ORDINARY_TOKEN = 4


@dataclass
class Prompt:
    """The arguments of one call of `generate`."""

    #: Describes it in messages.
    label: str
    #: The inputs of the model, which for an encoder-decoder are those of its encoder.
    inputs: Feed
    #: For an encoder-decoder: the text to go on from. With None, the model chooses how to start.
    decoder_tokens: np.ndarray | None = None


class PromptMaker:
    """Makes the prompts for one model, from a fixed seed."""

    def __init__(self, config: Any, encoder_example: Feed | None) -> None:
        """`encoder_example` is one picture or sound, for an encoder that takes no text."""
        self._config = config.get_text_config(decoder=True)
        self._is_encoder_decoder = config.is_encoder_decoder
        self._encoder_example = encoder_example
        self._max_length = max_length(config)
        self._max_encoder_length = max_encoder_length(config)
        self._vocabulary_size = self._config.vocab_size
        if self._is_encoder_decoder and encoder_example is None:
            encoder_config = getattr(config, "encoder", config)
            self._vocabulary_size = min(self._vocabulary_size, encoder_config.vocab_size)
        self._random = np.random.default_rng(5)

    def prompts(self, diagnostics: Diagnostics) -> Iterator[Prompt]:
        if self._encoder_example is None:
            yield from self._texts()
        else:
            yield from self._signals(self._encoder_example)
        for window in self._windows():
            if window <= _LONGEST_WINDOW:
                yield self._across(window)
            else:
                diagnostics.warn(f"The model has a window of {window} tokens. That is too long to verify past it.")

    def tokens(self, rows: int, length: int) -> np.ndarray:
        """Returns random tokens from the first half of the vocabulary."""
        highest = max(self._vocabulary_size // 2, 1)
        lowest = min(_FIRST_ORDINARY_TOKEN, highest // 2)
        return self._random.integers(lowest, highest, (rows, length), np.int64, endpoint=True)

    def _texts(self) -> Iterator[Prompt]:
        """A decoder's rows are padded on the left, and an encoder's on the right."""
        longest = max(_LENGTHS)
        if self._max_length is not None:
            longest = max(min(longest, self._max_length - STEPS - 1), 1)
        lengths = np.minimum(_LENGTHS, longest)
        mask = np.arange(longest) < lengths[:, None]
        if not self._is_encoder_decoder:
            mask = mask[:, ::-1]
        padding = getattr(self._config, "pad_token_id", None) or 0
        tokens = np.where(mask, self.tokens(*mask.shape), min(max(padding, 0), self._vocabulary_size - 1))
        label = f"prompts of {', '.join(map(str, lengths))} tokens"
        yield Prompt(label, {"input_ids": tokens, "attention_mask": mask.astype(np.int64)})
        row = tokens[UNPADDED_ROW, mask[UNPADDED_ROW]]
        yield Prompt(f"a prompt of {len(row)} tokens", _unpadded(row[None]))

    def _signals(self, example: Feed) -> Iterator[Prompt]:
        [(name, array)] = example.items()
        yield Prompt("the example, and the same reversed", {name: np.concatenate([array[:1], np.flip(array[:1])])})

    def _windows(self) -> list[int]:
        """Returns those that the ordinary prompts do not pass, and that a sequence can."""
        windows = set()
        for key, value in self._config.to_dict().items():
            if _WINDOW_KEY.search(key) and isinstance(value, int) and value >= STEPS // 2 + 1:
                windows.add(value)
        if self._max_length is None:
            return sorted(windows)
        return sorted(window for window in windows if window + STEPS <= self._max_length)

    def _across(self, window: int) -> Prompt:
        label = f"a prompt that grows past {window} tokens"
        tokens = self.tokens(1, window - STEPS // 2)
        if not self._is_encoder_decoder:
            return Prompt(label, _unpadded(tokens))
        encoder_length = min(window + STEPS, self._max_encoder_length or window + STEPS)
        return Prompt(label, self._encoder_example or _unpadded(self.tokens(1, encoder_length)), tokens)


def max_length(config: Any) -> int | None:
    """Returns the most positions that a config gives its decoder."""
    decoder = config.get_text_config(decoder=True)
    return _first_number(decoder, *_MAX_LENGTH_KEYS)


def max_encoder_length(config: Any) -> int | None:
    if not config.is_encoder_decoder:
        return None
    encoder = getattr(config, "encoder", config)
    return _first_number(encoder, "max_encoder_position_embeddings", "max_position_embeddings")


def _first_number(config: Any, *keys: str) -> int | None:
    values = (getattr(config, key, None) for key in keys)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def _unpadded(tokens: np.ndarray) -> Feed:
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
