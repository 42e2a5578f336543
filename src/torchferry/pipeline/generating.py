"""The stages of `--generate`, in order.

    load -> watch the model's own `generate` -> build the encoder -> build the decoder -> side files -> publish

Each graph goes through `conversion.build` like any other. Its probes are few, because the main check comes after
them: the files generate from the same prompts as the model did, and must do the same at every step.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from torchferry.compat.scope import Compat
from torchferry.core import staging
from torchferry.core.diagnostics import Diagnostics, make_result
from torchferry.core.errors import ConversionError, UsageError
from torchferry.core.result import Result
from torchferry.core.staging import Transaction
from torchferry.generation import encoder_example, folder, own_generate, prompts, side_files, steps, token_rules, trials
from torchferry.generation.encoder_example import EncoderExample
from torchferry.generation.own_generate import OwnRun
from torchferry.generation.quantizing import DecoderSearch, EncoderSearch
from torchferry.generation.verification import GenerationCheck
from torchferry.options.groups import QuantizationOptions, Request
from torchferry.pipeline import conversion, step_sources
from torchferry.pipeline.ahead import Opened, captured
from torchferry.pipeline.context import ConversionContext
from torchferry.pipeline.model_source import model_scope
from torchferry.pipeline.publishing import BuiltFile
from torchferry.pipeline.source import GraphSource
from torchferry.quantize import calibration_files
from torchferry.sources.bound_model import BoundModel
from torchferry.sources.inputs.images import ImagePreprocessing
from torchferry.sources.models import loading
from torchferry.sources.wrappers import unwrapped

#: Padding that moves a logit by more than this share of the largest is no matter of rounding.
_PADDING_EFFECT = 1e-2
#: A warning about one of these mostly holds for dozens, and is given once.
_CACHE_OUTPUT = re.compile(rf"'{folder.PRESENT}\.[\w.]+'")

_Opening = contextlib.AbstractContextManager[GraphSource]


def convert(request: Request, diagnostics: Diagnostics, opened: Opened[FolderBuilder] | None) -> Result:
    """Builds the folder, and publishes all of it or nothing."""
    path = Path(request.output.path)
    with Transaction() as transaction:
        staged_folder = transaction.stage(path, is_folder=True)
        with opened or open_builder(request, diagnostics) as builder:
            built = builder.build(request, transaction, staged_folder)
        transaction.commit()
    return _result(path, built, diagnostics)


@contextlib.contextmanager
def open_builder(request: Request, diagnostics: Diagnostics) -> Iterator[FolderBuilder]:
    with model_scope(diagnostics) as compat:
        diagnostics.stage("Loading")
        with loading.open_model(request.model, compat) as loaded:
            yield FolderBuilder(request, loaded, compat)


class FolderBuilder:
    """Fills a transaction with the files for one model. Only `build` depends on the target."""

    def __init__(self, request: Request, loaded: loading.LoadedModel, compat: Compat) -> None:
        self._inputs = request.inputs
        self._accepts_limits = request.output.accept_limits
        self._compat = compat
        self._diagnostics = compat.diagnostics
        self._model = _generating_model(loaded.model)
        self._preprocessing = ImagePreprocessing.of(loaded.image, request.inputs.image)
        repo = side_files.repo_of(self._model, loaded.release)
        self._processors = side_files.load_processors(self._model, repo, self._diagnostics)
        #: One picture or sound, for an encoder that takes no text.
        self._signal = self._signal_example()
        self._maker = prompts.PromptMaker(self._model.config, self._signal.feed if self._signal else None)

        self._diagnostics.stage("Generating with the model")
        runs = [own_generate.run(self._model, prompt, compat) for prompt in self._maker.prompts(self._diagnostics)]
        self._settings = side_files.generation_settings(self._model)
        self._manifest = self._make_manifest(runs, self._settings)
        if _depends_on_padding(runs):
            problem = "In PyTorch itself, this model gives a padded row other logits than the same row alone."
            self._accept_limit(problem, "prompts without padding")
        self._check = GenerationCheck(self._model, compat, runs, self._settings, self._manifest.start)

        #: The encoder's output for its example, once the encoder has been opened.
        self._encoded: np.ndarray | None = None
        # The sources are not opened until they are entered.
        self._encoder: _Opening = self._open_encoder()
        self._decoder: _Opening = self._open_decoder(max_length=None)
        self._bounded_decoder: _Opening = self._open_decoder(self._manifest.max_length)

    def capture_ahead(self) -> None:
        if self._model.config.is_encoder_decoder:
            self._encoder = Opened(captured(self._encoder))
            if self._encoder.error is not None:
                return
        self._decoder = Opened(captured(self._decoder))
        if self._needs_bound(self._decoder.error):
            self._bounded_decoder = Opened(captured(self._bounded_decoder))

    def build(self, request: Request, transaction: Transaction, staged_folder: Path) -> list[BuiltFile]:
        """Returns the graphs' files, of which the decoder's is the last."""
        folder_trials = self._quantization_trials(request.quantization)

        def build_file(name: str, source: _Opening) -> BuiltFile:
            def open_source(_: Request, context: ConversionContext) -> _Opening:
                if folder_trials is not None:
                    search_type = EncoderSearch if name == folder.ENCODER_FILE else DecoderSearch
                    context.new_search = functools.partial(search_type, folder_trials, self._check)
                return source

            output = replace(request.output, path=Path(request.output.path, name))
            return conversion.build(replace(request, output=output), open_source, transaction, self._diagnostics)

        built = []
        if self._model.config.is_encoder_decoder:
            built.append(build_file(folder.ENCODER_FILE, self._encoder))
        built.append(self._build_decoder(build_file))
        _report(self._settings, self._manifest, self._diagnostics)
        with staging.writing(Path(request.output.path)):
            staged_folder.mkdir()
            side_files.write(staged_folder, self._model, self._processors)
            self._manifest.write(staged_folder)
        return built

    def _quantization_trials(self, options: QuantizationOptions) -> trials.Trials | None:
        if options.precision in (None, "fp32"):
            return None
        files = []
        if options.calibration is not None:
            files = calibration_files.choose(calibration_files.find(Path(options.calibration)), self._diagnostics)
        manifest = self._manifest
        start = self._check.runs[0].tokens[0][:1]
        if self._signal is None:
            positions = min(filter(None, [manifest.max_length, manifest.max_encoder_length]), default=None)
            decoder_start = start if self._model.config.is_encoder_decoder else None
            return trials.of_text(files, self._processors.tokenizer, self._maker, decoder_start, positions)
        if files:
            name = self._model.main_input_name
            signals = trials.read_signals(files, name, self._processors.extractor, self._preprocessing)
        else:
            signals = trials.shifted_copies(self._signal.feed)
            self._diagnostics.warn(
                f"The error of {options.precision} was measured on copies of the example alone. "
                "Give a folder of real sounds or pictures with --calibration."
            )
        return trials.of_signals(signals, start, manifest.max_length)

    def _signal_example(self) -> EncoderExample | None:
        given = self._inputs
        if self._model.config.is_encoder_decoder and self._model.main_input_name != "input_ids":
            return encoder_example.of_signal(self._model, given.inputs, self._processors.extractor, self._preprocessing)
        if given.inputs is not None or given.dynamic not in (None, "auto") or given.ranges:
            raise UsageError(
                "With --generate, a model of text takes any batch and length, and needs no example.",
                hint="Leave out --input, --dynamic and --range. They are for an encoder of pictures or sound.",
            )
        return None

    def _make_manifest(self, runs: Sequence[OwnRun], settings: dict[str, Any]) -> folder.Manifest:
        config = self._model.config
        manifest = folder.Manifest(has_tokenizer=self._processors.tokenizer is not None)
        manifest.max_length = self._length_with_one_cache(runs) or prompts.max_length(config)
        if config.is_encoder_decoder:
            manifest.encoder_input = self._model.main_input_name
            manifest.max_encoder_length = prompts.max_encoder_length(config)
            manifest.start = own_generate.start_of(runs[0], settings)
        return manifest

    def _length_with_one_cache(self, runs: Sequence[OwnRun]) -> int | None:
        """Some models change their positions' encoding at some length, and their `generate` then starts anew."""
        length = min((own.cache_dropped_after for own in runs if own.cache_dropped_after), default=None)
        if length is None:
            return None
        problem = f"Past {length} tokens, the model's own `generate` drops its cache, and computes all of it again."
        self._accept_limit(problem, f"texts of up to {length} tokens")
        return length

    def _accept_limit(self, problem: str, valid_for: str) -> None:
        if not self._accepts_limits:
            raise ConversionError(problem, hint=f"For files that are right for {valid_for} only, pass --accept-limits.")
        self._diagnostics.warn(f"{problem} Use the files only for {valid_for}, as `run` does.")

    def _build_decoder(self, build_file: Callable[[str, _Opening], BuiltFile]) -> BuiltFile:
        try:
            return build_file(self._manifest.decoder_file, self._decoder)
        except ConversionError as refusal:
            if not self._needs_bound(refusal):
                raise
        return build_file(self._manifest.decoder_file, self._bounded_decoder)

    def _needs_bound(self, error: Exception | None) -> bool:
        """A model may do something else past its last position, such as grow its table of them.

        A cache that long is too large to trace. The file is then valid up to that position only.
        """
        return isinstance(error, ConversionError) and bool(error.blamed_axes) and self._manifest.max_length is not None

    @contextlib.contextmanager
    def _open_encoder(self) -> Iterator[GraphSource]:
        example = self._signal or encoder_example.of_text(self._maker)
        dynamic: Any = example.dynamic
        if self._signal and self._inputs.dynamic:
            dynamic = self._inputs.dynamic
        step = steps.EncoderStep(self._model)
        options = step.input_options(example.feed, dynamic, self._inputs.ranges)
        with contextlib.closing(BoundModel(step, options, self._compat)) as bound:
            bound.image = self._preprocessing.settings()
            self._encoded = bound.expected["last_hidden_state"]
            yield step_sources.EncoderSource(bound, self._check, self._accepts_limits)

    @contextlib.contextmanager
    def _open_decoder(self, max_length: int | None) -> Iterator[GraphSource]:
        convention = self._check.runs[0].convention
        assert convention is not None
        if self._encoded is None:
            step = steps.DecoderOnlyStep(self._model, convention, max_length)
            with contextlib.closing(BoundModel(step, step.input_options(self._maker), self._compat)) as bound:
                step_sources.add_far_positions(bound, self._manifest.max_length)
                yield step_sources.DecoderOnlySource(bound, self._check, self._accepts_limits)
            return
        merged = steps.MergedDecoderStep(self._model, convention, max_length)
        options = merged.input_options(self._maker, self._encoded, has_mask=self._signal is None)
        with contextlib.closing(BoundModel(merged, options, self._compat)) as bound:
            yield step_sources.MergedDecoderSource(bound, self._check, self._accepts_limits)


def _generating_model(module: Any) -> Any:
    model = unwrapped(module)
    if hasattr(model, "can_generate") and model.can_generate():
        return model
    raise UsageError(
        f"--generate is for a model of transformers that has `generate`, which {type(model).__name__} has not.",
        hint="""If it was saved without its head, name the class: --arg "architectures=['...ForCausalLM']".""",
    )


def _report(settings: dict[str, Any], manifest: folder.Manifest, diagnostics: Diagnostics) -> None:
    """Tells the user where the model, or its own `generate`, does what they might not expect."""
    if manifest.max_length is not None:
        diagnostics.note(f"The decoder is for texts of up to {manifest.max_length} tokens.")
    unsupported = token_rules.unsupported_in(settings)
    if unsupported:
        diagnostics.warn(f"`run` ignores these generation settings, and so did verification: {', '.join(unsupported)}.")


def _depends_on_padding(runs: Sequence[OwnRun]) -> bool:
    """Compares a padded row with the same row alone, both in PyTorch."""
    if "input_ids" not in runs[0].prompt.inputs:
        return False
    padded = runs[0].logits[0][prompts.UNPADDED_ROW]
    alone = runs[1].logits[0][0]
    is_finite = np.isfinite(alone)
    return bool(np.abs(padded[is_finite] - alone[is_finite]).max() > _PADDING_EFFECT * np.abs(alone[is_finite]).max())


def _result(path: Path, built: Sequence[BuiltFile], diagnostics: Diagnostics) -> Result:
    """One result for the folder. Its inputs and outputs are the decoder's, and so is a quantized latency."""
    interface = replace(
        built[-1].interface,
        verified=all(file.interface.verified for file in built),
        valid_for=[limit for file in built for limit in file.interface.valid_for],
    )
    for encoder in built[:-1]:
        if interface.precision and encoder.interface.precision:
            interface.precision["size"] += encoder.interface.precision["size"]
            interface.precision["float_size"] += encoder.interface.precision["float_size"]
        inputs = [f"{port['name']} [{', '.join(map(str, port['shape']))}]" for port in encoder.interface.inputs]
        diagnostics.note(f"Those inputs are the decoder's. The encoder takes {' and '.join(inputs)}.")
    warnings = (_CACHE_OUTPUT.sub("the cache", warning) for warning in diagnostics.warnings)
    diagnostics.warnings = list(dict.fromkeys(warnings))
    result = make_result(diagnostics, interface, [str(path)], [check for file in built for check in file.checks])
    result.guards = [guard for file in built for guard in file.guards]
    return result
