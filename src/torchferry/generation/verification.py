"""Decodes with the files alone, and compares each step with what the model's own `generate` did.

The file builds up its own cache from nothing, so an error in one step reaches all later ones. Two things must hold:

- The logits of every step are within the tolerance. As for any file, that is measured on the model's own rounding.
- Greedy decoding chooses the model's token. Where the best two are within the tolerance of each other, either is
  right, and decoding goes on with the model's.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry.compat.scope import Compat
from torchferry.core.arrays import Feed
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import MismatchError
from torchferry.core.evidence import Check
from torchferry.generation import decoding, folder, own_generate
from torchferry.generation.own_generate import OwnRun
from torchferry.generation.token_rules import TokenRules
from torchferry.options.inputs import InputOptions
from torchferry.runtimes.runner import RuntimeFailure
from torchferry.sources.bound_model import BoundModel
from torchferry.verification.model_reference import ModelReference
from torchferry.verification.tolerance import LOOSE, ROUNDING_FACTOR, Tolerance, Verdict, distance
from torchferry.verification.verifier import Verifier


class _OtherToken(NamedTuple):
    """A place where greedy decoding with the file does not choose the model's token."""

    position: int
    chosen: int
    expected: int
    #: By how much the chosen one is better, in the file's scores.
    margin: float


@dataclass
class GenerationCheck:
    """Verifies the files of one folder, each while its runtime has it open. The encoder comes first."""

    model: Any
    compat: Compat
    runs: Sequence[OwnRun]
    #: The generation config and the start of the text, as the folder holds them.
    settings: Mapping[str, Any]
    start: Sequence[Sequence[int]]
    #: For each run, what the encoder's file hands to the decoder.
    _encoded: list[Feed] = field(default_factory=list)

    def encode(self, verifier: Verifier) -> None:
        self._encoded = []
        for own in self.runs:
            inputs = {
                port["name"]: own.prompt.inputs[port["name"]].astype(port["dtype"])
                for port in verifier.interface.inputs
            }
            with _failures_as_mismatches(own):
                self._encoded.append(decoding.from_encoder(inputs, verifier.runner.run(inputs)))

    def decode(self, verifier: Verifier) -> None:
        """Adds a check to the verifier's for each prompt. Raises MismatchError at the first that fails."""
        for own, encoded in itertools.zip_longest(self.runs, self._encoded):
            with _failures_as_mismatches(own):
                logits, other_tokens = self._follow(
                    own, decoding.Decoding(verifier.runner, verifier.interface.inputs, encoded)
                )
            verdict = self._judge(own, logits)
            rows, length = own.tokens[0].shape
            sizes = {folder.BATCH: rows, folder.TOTAL_LENGTH: length + len(own.tokens) - 1}
            label = f"generating from {own.prompt.label}"
            verifier.checks.append(
                Check(probe=label, sizes=sizes, output="logits", error=verdict.error, limit=verdict.tolerance)
            )
            if not verdict.passed:
                step, row = divmod(verdict.index[0], rows)
                raise MismatchError(
                    f"The file does not match the model's own `generate` on {own.prompt.label}: at step {step + 1}, "
                    f"in row {row + 1}, the logit of token {verdict.index[1]} is {verdict.got:.6g}, and not "
                    f"{verdict.expected:.6g}. Its tolerance is {verdict.tolerance:.3g}."
                )
            verifier.largest_error = verifier.largest_error.combined(verdict.largest)
            _report_weakness(verdict, verifier.diagnostics)
            _require_ties(own, other_tokens, verdict, verifier.diagnostics)

    def _follow(self, own: OwnRun, file: decoding.Decoding) -> tuple[np.ndarray, list[_OtherToken]]:
        """Gives the file the model's tokens. Returns its logits for the model's steps, and where it would differ."""
        text = np.concatenate(own.tokens, axis=1)
        prompt_length = own.tokens[0].shape[1]
        mask = np.ones_like(text)
        if not self.start:
            mask[:, :prompt_length] = own.prompt.inputs["attention_mask"]
        start = self.start if own.prompt.decoder_tokens is None else ()
        paddings = (mask == 0).sum(axis=1)
        rules = [self._rules(own, row, prompt_length - padding, start) for row, padding in enumerate(paddings)]

        all_logits = []
        other_tokens = []
        seen = 0
        # With a `start`, the file has to find all but the first token of the prompt too.
        for length in range(1 if start else prompt_length, text.shape[1] + 1):
            logits = file.step(text[:, seen:length], mask[:, seen:length])
            seen = length
            if length >= prompt_length:
                all_logits.append(logits)
            if length == text.shape[1]:
                break
            for row, padding in enumerate(paddings):
                scores = rules[row].scores(logits[row], text[row, padding:length].tolist())
                chosen = int(scores.argmax())
                expected = int(text[row, length])
                if chosen != expected:
                    other_tokens.append(_OtherToken(length, chosen, expected, scores[chosen] - scores[expected]))
        return np.concatenate(all_logits), other_tokens

    def _rules(self, own: OwnRun, row: int, prompt_length: int, start: Sequence[Sequence[int]]) -> TokenRules:
        inputs = own.prompt.inputs
        encoder_tokens = inputs["input_ids"][row].tolist() if "input_ids" in inputs else []
        settings = {**self.settings, **own_generate.SETTINGS}
        return TokenRules(settings, prompt_length, settings["max_new_tokens"], start, encoder_tokens)

    def _judge(self, own: OwnRun, logits: np.ndarray) -> Verdict:
        """Measures the model's rounding only for as long as the logits would fail otherwise."""
        expected = np.concatenate(own.logits).astype(logits.dtype)
        tolerance = Tolerance()
        verdict = tolerance.judge(logits, expected, [], [])
        if verdict.passed:
            return verdict
        variants = []
        with contextlib.closing(self._variants(own, expected)) as more_variants:
            for variant in more_variants:
                variants.append(variant)
                verdict = tolerance.judge(logits, expected, variants, [])
                if verdict.passed:
                    break
        return verdict

    def _variants(self, own: OwnRun, expected: np.ndarray) -> Generator[np.ndarray, None, None]:
        """Yields the model's logits as other roundings would leave them.

        They come from single calls on the whole text, which are much quicker than `generate`. Such a call may compute
        something else, so what counts is how far a perturbation moves it, and not how far it is from `generate`.
        """
        whole_text = _WholeText(self.model, own)
        with contextlib.closing(BoundModel(whole_text, InputOptions((whole_text.example(),)), self.compat)) as bound:
            [plain] = bound.expected.values()
            if (
                distance(plain, expected).max()
                <= LOOSE / ROUNDING_FACTOR * np.abs(expected[np.isfinite(expected)]).max()
            ):
                yield plain
            for outputs in ModelReference(bound).ulp_perturbed(bound.example):
                [perturbed] = outputs.values()
                yield expected + np.nan_to_num(perturbed - plain)


class _WholeText(torch.nn.Module):
    """Computes the logits of all the steps of a run in one call, with no cache."""

    def __init__(self, model: Any, own: OwnRun) -> None:
        super().__init__()
        self.model = model
        self._own = own

    def example(self) -> dict[str, torch.Tensor]:
        own = self._own
        assert own.convention is not None
        text = np.concatenate(own.tokens, axis=1)
        if own.convention.encoder_output_type is not None:
            arrays = own.prompt.inputs | {"decoder_input_ids": text}
        else:
            mask = np.pad(own.prompt.inputs["attention_mask"], [(0, 0), (0, len(own.tokens) - 1)], constant_values=1)
            arrays = {"input_ids": text, "attention_mask": mask}
            if own.convention.takes_positions:
                arrays["position_ids"] = decoding.positions(mask)
        return {name: own_generate.as_input(array, self.model) for name, array in arrays.items()}

    def forward(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        logits = self.model(**inputs, use_cache=False, return_dict=True).logits
        return logits[:, -len(self._own.tokens) :].transpose(0, 1).flatten(0, 1)


@contextlib.contextmanager
def _failures_as_mismatches(own: OwnRun) -> Iterator[None]:
    try:
        yield
    except RuntimeFailure as failure:
        message = f"The file fails on {own.prompt.label}, where the model generates. {failure.message}"
        raise MismatchError(message) from failure


def _report_weakness(verdict: Verdict, diagnostics: Diagnostics) -> None:
    if verdict.loose:
        diagnostics.warn(
            f"The model's own rounding in 'logits' is large, so its tolerance is above {LOOSE:g} of its scale."
        )
    if verdict.excused:
        diagnostics.warn(
            "Some of 'logits' differs where the model's scores tie, or lie on a threshold, within the tolerance."
        )


def _require_ties(own: OwnRun, other_tokens: Sequence[_OtherToken], verdict: Verdict, diagnostics: Diagnostics) -> None:
    """Two logits that are each off by the largest error can change places if they are within twice that."""
    for other in other_tokens:
        if not other.margin <= 2 * max(verdict.largest.absolute, verdict.tolerance):
            raise MismatchError(
                f"On {own.prompt.label}, the model's own `generate` puts token {other.expected} at position "
                f"{other.position}, where the file's logits and the generation config choose {other.chosen}.",
                hint="Its `generate` may have rules of its own. To get the files anyway, pass --keep-unverified.",
            )
        diagnostics.note("Where the model's two best tokens tie within the tolerance, the file may choose the other.")
