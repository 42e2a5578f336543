"""Quantizes the files of a folder, and measures their error as they decode.

The float model first continues some prompts, by drawing each token from its own distribution. Each quantized file then
reads those texts one token at a time, with a cache that is built up from nothing. The error is that of the logits at
those steps, as `quantize/token_error.py` defines it.

An encoder is quantized before the decoder has a file. How far its own output is off says little about the logits, so
the model's decoder in PyTorch reads that output, and the encoder may use a share of the tolerance there. Each quantized
decoder is then fed by the quantized encoder, and compared with the two float files. So the decoder's error is that of
the whole folder.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from torchferry.core.arrays import Feed
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.core.interface import Interface, QuantizationError, describe_shape
from torchferry.generation import decoding, own_generate
from torchferry.generation.trials import SELECTION_BATCHES, Trials
from torchferry.generation.verification import GenerationCheck
from torchferry.quantize import cost
from torchferry.quantize.calibration import CalibrationData
from torchferry.quantize.search import ReferenceSet
from torchferry.quantize.settings import QuantizationSettings
from torchferry.quantize.token_error import token_error
from torchferry.quantize.weight_search import WeightSearch
from torchferry.runtimes.runner import RuntimeFailure, RuntimeTimeout
from torchferry.verification.verifier import Verifier

#: Errors add up in their squares, so even this share leaves half of the tolerance to the decoder.
_ENCODER_SHARE = 0.85

#: Appends tokens to each row of a batch, and returns the logits after its last.
_Step = Callable[[np.ndarray], np.ndarray]


class _DecodingSearch(WeightSearch, abc.ABC):
    """A search in which each feed stands for a whole decoding.

    A feed holds the number of its `batch` among the trials, its `text`, and the float `logits` it was drawn from.
    """

    _ranking_inputs = 1
    #: Names what is quantized, in messages.
    _subject: str

    def __init__(
        self,
        trials: Trials,
        check: GenerationCheck,
        settings: QuantizationSettings,
        model: ir.Model,
        path: Path,
        verifier: Verifier,
    ) -> None:
        super().__init__(settings, model, path, verifier)
        self._trials = trials
        self._check = check

    @abc.abstractmethod
    def _decoding(self, batch: int, is_float: bool) -> contextlib.AbstractContextManager[_Step]:
        """Starts to decode one batch with the file that is open."""

    def _gather(self, diagnostics: Diagnostics) -> CalibrationData:
        random = np.random.default_rng(0)
        feeds = []
        for batch in range(len(self._trials.batches)):
            diagnostics.stage("Writing texts to measure on", batch, len(self._trials.batches))
            feeds.append(self._drawn(batch, random))
        return CalibrationData(self._probes[:1], feeds[:SELECTION_BATCHES], feeds[SELECTION_BATCHES:])

    def _drawn(self, batch: int, random: np.random.Generator) -> Feed:
        text = self._trials.prompts(batch)
        with self._decoding(batch, is_float=True) as step:
            logits = [step(text)]
            for _ in range(self._trials.steps - 1):
                # The largest logit after adding Gumbel noise is a draw from their softmax.
                tokens = (logits[-1] + random.gumbel(size=logits[-1].shape)).argmax(axis=1, keepdims=True)
                text = np.concatenate([text, tokens], axis=1)
                logits.append(step(tokens))
        return {"batch": np.array(batch), "text": text, "logits": np.stack(logits)}

    def _test_set(self, feeds: list[Feed]) -> ReferenceSet:
        """The feeds hold their own float logits."""
        return ReferenceSet(feeds, expected=[])

    def _error_with(self, chosen: Collection[str], test_sets: Sequence[ReferenceSet]) -> float:
        """Takes the mean over all the sets, and not the worst of them.

        On a rare text, any rounding tips a model's attention. In a small set, that one would keep most weights float.
        """
        pooled = self._test_set([feed for test_set in test_sets for feed in test_set.feeds])
        return super()._error_with(chosen, [pooled])

    def _error_on(self, test_set: ReferenceSet) -> float:
        got = [self._decoded(feed) for feed in test_set.feeds]
        return token_error(got, [feed["logits"] for feed in test_set.feeds])

    def _decoded(self, feed: Feed) -> np.ndarray:
        """Returns the logits at each step of a text."""
        text = feed["text"]
        prompt_length = text.shape[1] - self._trials.steps + 1
        pieces = np.split(text, range(prompt_length, text.shape[1]), axis=1)
        with self._decoding(int(feed["batch"]), is_float=False) as step:
            return np.stack([step(np.ascontiguousarray(tokens)) for tokens in pieces])

    def _probes_with_values_of(self, values: Feed) -> dict[str, ReferenceSet]:
        return {}

    def _compare_on_probes(
        self, probes: ReferenceSet, sized_probes: dict[str, ReferenceSet], diagnostics: Diagnostics
    ) -> None:
        """The probes hold random tokens and random caches, on which this error means nothing. They only have to run."""
        for feed in probes.feeds:
            self._runner.run(feed)

    def _note_outcome(
        self, precision: QuantizationError, unused_count: int, data: CalibrationData, diagnostics: Diagnostics
    ) -> None:
        texts = "texts that did not choose the weights"
        if not unused_count:
            texts = "the texts that chose the weights"
            diagnostics.warn(f"No text was left over to measure {self._subject} on, so the error may be larger.")
        diagnostics.note(
            f"With {self._subject} in {precision['kind']}, the error of the logits is {precision['error']:.3g} of a "
            f"permitted {precision['max_error']:g}, decoding {texts}. {cost.describe(precision)}"
        )


class EncoderSearch(_DecodingSearch):
    """Quantizes an encoder, which the model's decoder in PyTorch judges. It leaves its outputs in the trials."""

    _subject = "the encoder"
    #: The decoder has more weights and runs more often, so it gains more from the tolerance.
    _share_of_tolerance = 0.6

    def run(self, diagnostics: Diagnostics) -> Interface:
        batches = range(len(self._trials.batches))
        self._runner.open(self._path)
        self._trials.encoded = [self._encoded_in_float(batch) for batch in batches]
        self._settings = replace(self._settings, max_error=_ENCODER_SHARE * self._settings.max_error)
        interface = super().run(diagnostics)
        self._trials.encoded_quantized = [self._encoded(batch) for batch in batches]
        return interface

    def _encoded_in_float(self, batch: int) -> Feed:
        """The float file is verified, so a failure is the fault of the input, such as a picture of another size."""
        try:
            return self._encoded(batch)
        except RuntimeTimeout:
            raise
        except RuntimeFailure as failure:
            port = self._verifier.interface.inputs[0]
            given = self._trials.batches[batch][port["name"]]
            hint = None
            if port["name"] == "pixel_values":
                hint = "Say how a picture is sized, with --resize, --crop or --letterbox."
            raise UsageError(
                f"The float encoder rejects an input for calibration of the shape {describe_shape(given.shape)}. "
                f"Its '{port['name']}' is {describe_shape(port['shape'])}. {failure.message}",
                hint=hint,
            ) from failure

    def _encoded(self, batch: int) -> Feed:
        arrays = self._trials.batches[batch]
        feed = {port["name"]: arrays[port["name"]].astype(port["dtype"]) for port in self._verifier.interface.inputs}
        return decoding.from_encoder(feed, self._runner.run(feed))

    @contextlib.contextmanager
    def _decoding(self, batch: int, is_float: bool) -> Iterator[_Step]:
        """No row is padded, so the model needs no mask."""
        model = self._check.model
        convention = self._check.runs[0].convention
        assert convention is not None and convention.encoder_output_type is not None
        encoded = self._trials.encoded[batch] if is_float else self._encoded(batch)
        states = own_generate.as_input(encoded["encoder_hidden_states"], model)
        arguments = {"encoder_outputs": convention.encoder_output_type(last_hidden_state=states), "use_cache": True}

        def step(tokens: np.ndarray) -> np.ndarray:
            outputs = model(decoder_input_ids=own_generate.as_input(tokens, model), return_dict=True, **arguments)
            arguments[convention.cache_keyword] = outputs[convention.cache_keyword]
            return outputs.logits[:, -1].float().numpy(force=True)

        with own_generate.evaluating(model), self._check.compat.running():
            yield step


class DecoderSearch(_DecodingSearch):
    """Quantizes a decoder. After an encoder's search, it reads the outputs of the quantized encoder."""

    _subject = "the decoder"

    @contextlib.contextmanager
    def _decoding(self, batch: int, is_float: bool) -> Iterator[_Step]:
        if not self._trials.encoded:  # a model without an encoder
            encoded = None
        elif is_float:
            encoded = self._trials.encoded[batch]
        else:
            encoded = self._trials.encoded_quantized[batch]
        yield decoding.Decoding(self._runner, self._verifier.interface.inputs, encoded).step

    def _note_outcome(
        self, precision: QuantizationError, unused_count: int, data: CalibrationData, diagnostics: Diagnostics
    ) -> None:
        super()._note_outcome(precision, unused_count, data, diagnostics)
        cost.warn_unless_quicker(precision, diagnostics)
