"""The inputs on which the weights of a quantized folder are chosen, and its error is measured.

A weight's error depends on what the model is fed, and random tokens are unlike any text. So the prompts are runs of
tokens from the user's `--calibration` text, or else from the passage below. An encoder of sound or pictures gets the
files of the `--calibration` folder, or else copies of its example.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from torchferry.core.arrays import Feed
from torchferry.core.errors import UsageError, describe_exception
from torchferry.generation.prompts import PromptMaker
from torchferry.quantize.calibration_files import SOUND_SUFFIXES
from torchferry.quantize.sequence_inputs import read_sound
from torchferry.sources.inputs import feeding
from torchferry.sources.inputs.images import ImagePreprocessing

_PROMPT_LENGTH = 16
#: How many times the decoder is run for each prompt.
_STEPS = 12
#: The rows of each batch of prompts. A step costs about the same for several rows as for one.
_BATCH_SIZES = (8, 8, 4, 4, 4, 4, 4, 4)
#: So many of the batches choose the weights. The others are held out.
SELECTION_BATCHES = 2
#: An encoder of sound or pictures is slow, so a batch is one of those, and has a longer text instead.
_STEPS_FOR_SIGNALS = 32

_PASSAGE = """\
The ferry left the harbour at seven, and by noon the coast had disappeared behind a bank of fog. Most passengers \
stayed below, where a man was selling coffee and yesterday's newspapers. "How long until we get there?" a girl asked \
her father. He told her that it depended on the wind. In 1987 the city council voted to replace the old bridge, but \
the work did not begin for another twelve years, and cost three times as much as was planned. To make the soup, chop \
two onions, fry them in butter until they are soft, and add a litre of stock. Water boils at a lower temperature in \
the mountains, because the pressure of the air falls with height. Cells get their energy by breaking down sugar, and \
plants make that sugar from light. The company said on Tuesday that its sales had risen by 4 percent, although profits \
were lower than analysts had expected. If the file does not exist, the function returns an empty list and writes a \
message to the log. You can change this setting at any time from the menu. I tried to call you last night, but nobody \
answered, so I am writing instead. The home team scored twice in the second half and won the match. The court found \
that the tenant had not been given proper notice, and ordered the owner to pay her costs. Her second novel tells the \
story of two brothers who return to the village where they were born. Doctors advise patients to rest, to drink plenty \
of water, and to come back if the fever lasts for more than three days. What is the best way to learn a language? Some \
people study grammar, while others simply move abroad and start talking. A prime number can be divided only by one and \
by itself. The museum is closed on Mondays, and tickets for children are free."""


@dataclass
class Trials:
    """What the searches of one folder run on. The encoder's search fills in what the decoder's reads."""

    #: The model's inputs, which for an encoder-decoder are its encoder's.
    batches: list[Feed]
    #: For an encoder-decoder: one row of the tokens with which its decoder starts.
    start: np.ndarray | None
    steps: int
    #: For each batch, what the float encoder and the quantized one hand to the decoder.
    encoded: list[Feed] = field(default_factory=list)
    encoded_quantized: list[Feed] = field(default_factory=list)

    def prompts(self, batch: int) -> np.ndarray:
        """Returns the tokens of the decoder's first step."""
        inputs = self.batches[batch]
        if self.start is None:
            return inputs["input_ids"]
        rows = len(next(iter(inputs.values())))
        return np.tile(self.start, (rows, 1))


def of_text(
    files: Sequence[Path], tokenizer: Any, maker: PromptMaker, start: np.ndarray | None, positions: int | None
) -> Trials:
    """`positions` is the most that the model has. Without a tokenizer, the tokens are random."""
    positions = positions or _PROMPT_LENGTH + _STEPS
    length = min(_PROMPT_LENGTH, max(positions // 2, 1))
    if tokenizer is not None:
        words = _words_in(files) if files else _PASSAGE.split()
        tokens = _token_runs(words, tokenizer, length)
    elif not files:
        tokens = maker.tokens(sum(_BATCH_SIZES), length)
    else:
        raise UsageError("The model has no tokenizer to read a text with.", hint="Leave out --calibration.")
    batches = np.split(tokens, np.cumsum(_BATCH_SIZES)[:-1])
    feeds = [{"input_ids": batch, "attention_mask": np.ones_like(batch)} for batch in batches]
    return Trials(feeds, start, steps=max(min(_STEPS, positions - length), 1))


def _words_in(files: Sequence[Path]) -> list[str]:
    words = []
    for path in files:
        try:
            words += path.read_text(encoding="utf-8-sig").split()
        except (OSError, UnicodeError) as error:
            hint = "For a model of text with --generate, --calibration is a text file in UTF-8."
            raise UsageError(f"Cannot read {path}. {describe_exception(error)}", hint=hint) from error
    if len(words) < sum(_BATCH_SIZES):
        raise UsageError(f"--calibration has {len(words)} words. It needs {sum(_BATCH_SIZES)}, or better a page.")
    return words


def _token_runs(words: list[str], tokenizer: Any, length: int) -> np.ndarray:
    """Returns prompts that start at even distances through the text, shuffled, each with its special tokens."""
    starts = np.linspace(0, len(words), sum(_BATCH_SIZES), endpoint=False, dtype=int)
    rows = []
    for start in np.random.default_rng(0).permutation(starts):
        # A word is at least one token. At its end, the text starts over.
        run = " ".join(words[index % len(words)] for index in range(start, start + length))
        rows.append(tokenizer.encode(run, truncation=True, max_length=length))
    shortest = min(map(len, rows))
    return np.array([row[:shortest] for row in rows], np.int64)


def of_signals(signals: Sequence[Feed], start: np.ndarray, positions: int | None) -> Trials:
    steps = _STEPS_FOR_SIGNALS
    if positions is not None:
        steps = max(min(steps, positions - start.shape[1]), 1)
    return Trials(list(signals), start, steps)


def shifted_copies(example: Feed) -> list[Feed]:
    """Stands in for real sounds or pictures: the example, rolled along its last axis by various amounts."""
    [(name, array)] = example.items()
    count = len(_BATCH_SIZES)
    return [{name: np.roll(array[:1], index * array.shape[-1] // count, axis=-1)} for index in range(count)]


def read_signals(files: Sequence[Path], name: str, extractor: Any, preprocessing: ImagePreprocessing) -> list[Feed]:
    """Returns a feed for the encoder's input `name` from each of the first files, made as `run` makes it."""
    if name == "pixel_values":
        arrays = [preprocessing.read(path) for path in _with_suffix(files, feeding.image_suffixes(), "picture")]
    elif extractor is None:
        raise UsageError("The model has no feature extractor to read sounds with.", hint="Leave out --calibration.")
    else:
        rate = extractor.sampling_rate
        sounds = [read_sound(path, rate) for path in _with_suffix(files, SOUND_SUFFIXES, "WAV file")]
        arrays = [extractor(sound, sampling_rate=rate, return_tensors="np")[name] for sound in sounds]
    return [{name: np.asarray(array)} for array in arrays]


def _with_suffix(files: Sequence[Path], suffixes: Collection[str], kind: str) -> list[Path]:
    found = [file for file in files if file.suffix.lower() in suffixes]
    if not found:
        raise UsageError(f"--calibration holds no {kind}, which is what this model reads.")
    return found[: len(_BATCH_SIZES)]
