"""The folder that `--generate` writes. Its names are those that optimum and transformers.js read.

config.json, generation_config.json, tokenizer.json, ...
onnx/model.onnx                                                for a decoder-only model
onnx/encoder_model.onnx, onnx/decoder_model_merged.onnx        for an encoder-decoder
torchferry.json                                                what `run` needs to know besides
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchferry.core.errors import UsageError, describe_exception

DECODER_ONLY_FILE = "onnx/model.onnx"
ENCODER_FILE = "onnx/encoder_model.onnx"
MERGED_DECODER_FILE = "onnx/decoder_model_merged.onnx"
CONFIG_FILE = "config.json"
GENERATION_CONFIG_FILE = "generation_config.json"
MANIFEST_FILE = "torchferry.json"
MANIFEST_VERSION = 1

#: The cache's inputs and outputs start with these, as in `past_key_values.0.key` and `present.0.key`.
PAST = "past_key_values"
PRESENT = "present"
#: This is in the names of cross-attention's keys and values, as in `present.0.encoder.key`.
CROSS_ATTENTION = ".encoder."

# The dynamic axes. transformers.js sizes an empty cache by the name of the first.
BATCH = "batch_size"
LENGTH = "sequence_length"
PAST_LENGTH = "past_sequence_length"
TOTAL_LENGTH = "total_sequence_length"
ENCODER_LENGTH = "encoder_sequence_length"
PAST_ENCODER_LENGTH = "past_encoder_sequence_length"


def present_name(past_name: str) -> str:
    """Returns the output that is this input of the next step."""
    return past_name.replace(PAST, PRESENT, 1)


@dataclass
class Manifest:
    """What the conversion learned from the model, and the standard files do not say."""

    #: The main input of the encoder, such as `input_features`. None for a decoder-only model.
    encoder_input: str | None = None
    #: For each of the first positions of an encoder-decoder's text, the tokens that it may hold. Most have one.
    #: Among several the model chooses, as a multilingual one does with its language.
    start: list[list[int]] = field(default_factory=list)
    #: The most tokens that the decoder is made for, and the encoder. None where the model names no limit.
    max_length: int | None = None
    max_encoder_length: int | None = None
    has_tokenizer: bool = False

    @property
    def decoder_file(self) -> str:
        return DECODER_ONLY_FILE if self.encoder_input is None else MERGED_DECODER_FILE

    def write(self, folder: Path) -> None:
        stored = {"version": MANIFEST_VERSION, **dataclasses.asdict(self)}
        (folder / MANIFEST_FILE).write_text(json.dumps(stored), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        path = folder / MANIFEST_FILE
        if not is_generation_folder(folder):
            hint = "Write one with: torchferry convert hf:REPO --generate -o DIR"
            raise UsageError(f"{folder} is not a folder that generates text: it has no {MANIFEST_FILE}.", hint=hint)
        stored = read_json(path)
        try:
            version = stored.pop("version")
            if version > MANIFEST_VERSION:
                message = f"{path} is of version {version}; this release reads up to version {MANIFEST_VERSION}."
                raise UsageError(message, hint="Upgrade torchferry.")
            manifest = cls(**stored)
            manifest._check()
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{path} is damaged: {describe_exception(error)}") from error
        return manifest

    def _check(self) -> None:
        if not all(self.start) or bool(self.start) != (self.encoder_input is not None):
            raise ValueError("`start` must list tokens for an encoder-decoder, and for no other model.")
        numbers = [self.max_length or 0, self.max_encoder_length or 0, *itertools.chain(*self.start)]
        if not all(isinstance(number, int) and number >= 0 for number in numbers):
            raise ValueError("Its lengths and tokens must be whole numbers.")


def is_generation_folder(path: Path) -> bool:
    return os.path.isfile(path / MANIFEST_FILE)


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that holds one JSON object."""
    try:
        return dict(json.loads(path.read_bytes()))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is damaged: {describe_exception(error)}") from error
