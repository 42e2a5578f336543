"""Quantizes the files of a folder, and measures their error as they decode.

The float decoder first continues some prompts, by drawing each token from its own distribution. Each quantized decoder
then reads those texts one token at a time, on a cache that it builds itself. The error is that of its logits at those
steps, as `quantize/token_error.py` defines it.

An encoder comes first, and may use half of the tolerance on its own output. Each quantized decoder is then fed by the
quantized encoder, and compared with the two float files. So the decoder's error is that of the whole folder.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from torchferry.core.arrays import Feed
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.interface import Interface, QuantizationError
from torchferry.generation import decoding
from torchferry.generation.trials import SELECTION_BATCHES, Trials
from torchferry.quantize import cost
from torchferry.quantize.calibration import CalibrationData
from torchferry.quantize.search import _TestSet
from torchferry.quantize.settings import QuantizationSettings
from torchferry.quantize.token_error import token_error
from torchferry.quantize.weight_search import WeightSearch
from torchferry.verification.verifier import Verifier

_ENCODER_SHARE = 0.5
#: The keys of a feed that stands for a whole decoding: the prompts with their continuations, and the logits that those
#: were drawn from. Its other keys are the inputs that come from the encoder.
_TEXT = "text"
_FLOAT_LOGITS = "float_logits"


class _FolderSearch(WeightSearch):
    _ranking_inputs = 1
    #: Names what is compared, in messages.
    _measured: str

    def __init__(
        self, trials: Trials, settings: QuantizationSettings, model: ir.Model, path: Path, verifier: Verifier
    ) -> None:
        super().__init__(settings, model, path, verifier)
        self._trials = trials

    def _split(self, feeds: Sequence[Feed]) -> CalibrationData:
        return CalibrationData(self._probes[:1], list(feeds[:SELECTION_BATCHES]), list(feeds[SELECTION_BATCHES:]))

    def _probes_with_values_of(self, values: Feed) -> dict[str, _TestSet]:
        return {}

    def _note_outcome(
        self, precision: QuantizationError, unused_count: int, data: CalibrationData, diagnostics: Diagnostics
    ) -> None:
        inputs = "inputs that did not choose the weights"
        if not unused_count:
            inputs = "the inputs that chose the weights"
            diagnostics.warn(f"No input was left over to measure {self._measured} on, so that error may be larger.")
        diagnostics.note(
            f"{precision['kind']}: the error of {self._measured} is {precision['error']:.3g} of a permitted "
            f"{precision['max_error']:g}, on {inputs}. {cost.describe(precision)}"
        )
        cost.warn_unless_quicker(precision, diagnostics)

    def _compare_on_probes(self, probes: _TestSet, sized_probes: dict[str, _TestSet], diagnostics: Diagnostics) -> None:
        """The probes hold random tokens and random caches, on which the error means nothing. They only have to run."""
        for feed in probes.feeds:
            self._runner.run(feed)


class EncoderSearch(_FolderSearch):
    _measured = "the encoder's output"

    def run(self, diagnostics: Diagnostics) -> Interface:
        self._settings = replace(self._settings, max_error=_ENCODER_SHARE * self._settings.max_error)
        interface = super().run(diagnostics)
        self._trials.encoded_quantized = self._encode()
        return interface

    def _gather(self, diagnostics: Diagnostics) -> CalibrationData:
        self._trials.encoded = self._encode()
        return self._split(self._feeds())

    def _feeds(self) -> list[Feed]:
        dtypes = {port["name"]: port["dtype"] for port in self._verifier.interface.inputs}
        return [{name: batch[name].astype(dtype) for name, dtype in dtypes.items()} for batch in self._trials.batches]

    def _encode(self) -> list[Feed]:
        return [decoding.from_encoder(feed, self._runner.run(feed)) for feed in self._feeds()]


class DecoderSearch(_FolderSearch):
    _measured = "the decoded logits"

    def _gather(self, diagnostics: Diagnostics) -> CalibrationData:
        trials = self._trials
        random = np.random.default_rng(0)
        feeds = []
        for index, batch in enumerate(trials.batches):
            diagnostics.stage("Writing texts to measure on", index, len(trials.batches))
            if trials.start is None:
                text, logits = self._continued(batch["input_ids"], {}, random)
                feeds.append({_TEXT: text, _FLOAT_LOGITS: logits})
            else:
                encoded = trials.encoded[index]
                prompts = np.tile(trials.start, (len(encoded["encoder_hidden_states"]), 1))
                text, logits = self._continued(prompts, encoded, random)
                feeds.append({_TEXT: text, _FLOAT_LOGITS: logits} | trials.encoded_quantized[index])
        return self._split(feeds)

    def _continued(self, text: np.ndarray, encoded: Feed, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Returns the prompts with the tokens that the float file draws, and its logits at each step."""
        file = decoding.Decoding(self._runner, self._verifier.interface.inputs, encoded)
        logits = [file.step(text)]
        for _ in range(self._trials.steps - 1):
            # The largest logit after adding Gumbel noise is a draw from their softmax.
            tokens = (logits[-1] + random.gumbel(size=logits[-1].shape)).argmax(axis=1, keepdims=True)
            text = np.concatenate([text, tokens], axis=1)
            logits.append(file.step(tokens))
        return text, np.stack(logits)

    def _test_set(self, feeds: list[Feed]) -> _TestSet:
        if all(_TEXT in feed for feed in feeds):
            return _TestSet(feeds, [{"logits": feed[_FLOAT_LOGITS]} for feed in feeds])
        return super()._test_set(feeds)

    def _error_on(self, test_set: _TestSet) -> float:
        got = [self._decoded(feed) for feed in test_set.feeds]
        return token_error(got, [outputs["logits"] for outputs in test_set.expected])

    def _decoded(self, feed: Feed) -> np.ndarray:
        """Returns the open file's logits at each step of a text."""
        text = feed[_TEXT]
        encoded = {name: array for name, array in feed.items() if name not in (_TEXT, _FLOAT_LOGITS)}
        file = decoding.Decoding(self._runner, self._verifier.interface.inputs, encoded)
        prompt_length = text.shape[1] - self._trials.steps + 1
        pieces = np.split(text, range(prompt_length, text.shape[1]), axis=1)
        return np.stack([file.step(np.ascontiguousarray(tokens)) for tokens in pieces])
