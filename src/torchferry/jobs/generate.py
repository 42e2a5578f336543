"""The job of `torchferry run DIR`: generates text with a folder that `--generate` wrote, greedily and with no torch."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchferry.core.arrays import Feed
from torchferry.core.errors import UsageError
from torchferry.core.job_results import Generated
from torchferry.generation import decoding, folder, processors, token_rules
from torchferry.generation.token_rules import TokenRules
from torchferry.jobs.load import FileSession
from torchferry.options.groups import Request
from torchferry.sources.inputs import audio

#: Where neither the user nor the generation config says how many tokens to generate. It is about a page.
_DEFAULT_NEW_TOKENS = 256
#: The suffixes of the inputs that are taken as they are, in place of a sound.
_ARRAY_SUFFIXES = (".npy", ".npz")


@dataclass
class PromptOptions:
    """What the user asks a folder to generate from, and how much."""

    text: str | None = None
    #: Whether the text is a user's message, to go into the tokenizer's chat template.
    is_chat: bool = False
    max_new_tokens: int | None = None


def run(path: Path, request: Request, prompt: PromptOptions, show: Callable[[str], None]) -> Generated:
    """`show` gets each piece of the text as soon as it is known."""
    manifest = folder.Manifest.read(path)
    given = _check_options(path, manifest, request, prompt)
    generator = _Generator(path, manifest, prompt.max_new_tokens, show)
    provider = request.target.provider
    if manifest.encoder_input is None:
        tokens = generator.tokenize(prompt, manifest.max_length)
        with contextlib.closing(FileSession(path / manifest.decoder_file, provider, huge_pages=True)) as decoder:
            generator.generate(decoder, tokens)
        return generator.outcome

    inputs = generator.encoder_inputs(prompt, given)
    with (
        contextlib.closing(FileSession(path / folder.ENCODER_FILE, provider, request.inputs.image)) as encoder,
        contextlib.closing(FileSession(path / manifest.decoder_file, provider, huge_pages=True)) as decoder,
    ):
        for piece in inputs:
            generator.encode_and_generate(encoder, decoder, encoder.prepare((), piece).feed)
    return generator.outcome


def _check_options(path: Path, manifest: folder.Manifest, request: Request, prompt: PromptOptions) -> Any:
    """Returns the one `--input`, or None for a model of text."""
    if not manifest.has_tokenizer:
        hint = "Put the tokenizer's files beside the model's, and convert it again."
        raise UsageError(f"{path} has no tokenizer, since its model had none.", hint=hint)
    if prompt.max_new_tokens is not None and prompt.max_new_tokens < 1:
        raise UsageError(f"--max-new-tokens is at least 1, not {prompt.max_new_tokens}.")
    inputs = request.inputs.inputs
    values = [] if inputs is None else [*inputs.args, *inputs.kwargs.values()]
    if manifest.encoder_input in (None, "input_ids"):
        if values or prompt.text is None:
            raise UsageError(f"{path} generates from text.", hint="Give it --prompt TEXT, and no --input.")
        return None
    if len(values) != 1 or prompt.text is not None or prompt.is_chat:
        kind = "picture" if manifest.encoder_input == "pixel_values" else "WAV file"
        raise UsageError(f"{path} generates from one {kind}.", hint="Give it --input FILE, and no --prompt or --chat.")
    return values[0]


class _Generator:
    """Generates for one command, and collects its outcome."""

    def __init__(
        self, path: Path, manifest: folder.Manifest, max_new_tokens: int | None, show: Callable[[str], None]
    ) -> None:
        self._path = path
        self._manifest = manifest
        self._max_new_tokens = max_new_tokens
        self._show = show
        self._settings = folder.read_json(path / folder.GENERATION_CONFIG_FILE)
        token_rules.check_settings(self._settings, path / folder.GENERATION_CONFIG_FILE)
        self._tokenizer = processors.load_tokenizer(path)
        self.outcome = Generated(notes=_notes_on(self._settings))
        #: The steps after the first of each text, which take one token each, and their time.
        self._steps = 0
        self._step_seconds = 0.0

    def tokenize(self, prompt: PromptOptions, max_length: int | None) -> list[int]:
        tokenizer = self._tokenizer
        if prompt.is_chat:
            if not tokenizer.chat_template:
                raise UsageError(f"The tokenizer in {self._path} has no chat template.", hint="Leave out --chat.")
            messages = [{"role": "user", "content": prompt.text}]
            text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            tokens = tokenizer.encode(text, add_special_tokens=False)
        else:
            if tokenizer.chat_template:
                self.outcome.notes.append("The prompt was taken as plain text. --chat puts it into the chat template.")
            tokens = tokenizer.encode(prompt.text)
        if not tokens:
            if self._settings.get("bos_token_id") is None:
                raise UsageError("The prompt is empty, and the model has no token to begin a text with.")
            tokens = [self._settings["bos_token_id"]]
        if max_length is not None and len(tokens) > max_length:
            raise UsageError(f"The prompt has {len(tokens)} tokens, and the model takes at most {max_length}.")
        return list(tokens)

    def encoder_inputs(self, prompt: PromptOptions, given: Any) -> list[dict[str, Any]]:
        """Returns one set of inputs, or several for a sound that is longer than the encoder takes."""
        name = str(self._manifest.encoder_input)
        if given is None:
            tokens = np.array([self.tokenize(prompt, self._manifest.max_encoder_length)], np.int64)
            return [{"input_ids": tokens, "attention_mask": np.ones_like(tokens)}]
        if name == "pixel_values" or not isinstance(given, Path) or given.suffix.lower() in _ARRAY_SUFFIXES:
            return [{name: given}]

        extractor = processors.load_feature_extractor(self._path)
        rate = extractor.sampling_rate
        sound = audio.read_wav(given, rate)
        # An extractor with a fixed length would silently cut the rest off.
        length = getattr(extractor, "n_samples", len(sound))
        pieces = [sound[start : start + length] for start in range(0, len(sound), length)]
        if len(pieces) > 1:
            self.outcome.notes.append(f"The sound was cut every {length / rate:g} s, which may split a word.")
        return [{name: extractor(piece, sampling_rate=rate, return_tensors="np")[name]} for piece in pieces]

    def encode_and_generate(self, encoder: FileSession, decoder: FileSession, inputs: Feed) -> None:
        if any(len(array) != 1 for array in inputs.values()):
            raise UsageError("`run` generates one text at a time, so the input must be a batch of one.")
        start = time.perf_counter()
        encoded = decoding.from_encoder(inputs, encoder.runner.run(inputs))
        self.outcome.seconds += time.perf_counter() - start
        encoder_tokens = inputs["input_ids"][0].tolist() if "input_ids" in inputs else []
        self.generate(decoder, self._manifest.start[0][:1], encoded, encoder_tokens)

    def generate(
        self, decoder: FileSession, prompt: list[int], encoded: Feed | None = None, encoder_tokens: Sequence[int] = ()
    ) -> None:
        start = self._manifest.start
        prompt_length = max(len(prompt), len(start))
        rules = TokenRules(self._settings, prompt_length, self._token_budget(prompt_length), start, encoder_tokens)
        stream = processors.TextStream(self._tokenizer, prompt)
        tokens = []
        times = [time.perf_counter()]
        for token in decoding.greedy(
            decoding.Decoding(decoder.runner, decoder.interface.inputs, encoded), prompt, rules
        ):
            times.append(time.perf_counter())
            tokens.append(token)
            self._show(stream.add(token))
        self._show(stream.finish())

        self.outcome.text += stream.text
        self.outcome.tokens += tokens[prompt_length - len(prompt) :]
        self._add_times(times)
        if tokens[-1] not in rules.end_tokens:
            is_full = prompt_length + rules.max_new_tokens >= (self._manifest.max_length or np.inf)
            reason = "the model takes no more" if is_full else "--max-new-tokens allows more"
            self.outcome.notes.append(f"The text was cut after {rules.max_new_tokens} tokens: {reason}.")

    def _token_budget(self, prompt_length: int) -> int:
        """The last token is not fed to the model, so there is always room for one."""
        budget = self._max_new_tokens or self._settings.get("max_new_tokens")
        if budget is None and (self._settings.get("max_length") or 0) > prompt_length:
            budget = self._settings["max_length"] - prompt_length
        budget = budget or _DEFAULT_NEW_TOKENS
        if self._manifest.max_length is None:
            return budget
        return min(budget, max(self._manifest.max_length - prompt_length, 1))

    def _add_times(self, times: Sequence[float]) -> None:
        """`times` are the start, and the moment of each token."""
        self.outcome.seconds += times[-1] - times[0]
        self._steps += len(times) - 2
        self._step_seconds += times[-1] - times[1]
        if self._steps:
            self.outcome.tokens_per_second = self._steps / self._step_seconds
        else:
            self.outcome.tokens_per_second = len(self.outcome.tokens) / self.outcome.seconds


def _notes_on(settings: dict[str, Any]) -> list[str]:
    notes = []
    if settings.get("do_sample") or (settings.get("num_beams") or 1) > 1:
        notes.append("The text is greedy, though the generation config asks for sampling or beams.")
    unsupported = token_rules.unsupported_in(settings)
    if unsupported:
        notes.append(f"These generation settings were ignored: {', '.join(unsupported)}.")
    return notes
