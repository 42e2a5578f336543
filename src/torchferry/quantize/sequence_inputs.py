"""Turns texts and sounds into a file's inputs, through the model's own tokenizer or feature extractor.

Each becomes a batch of one, and is cut or padded to a length that the file takes.
"""

from __future__ import annotations

import collections
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchferry.core.arrays import Feed
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError, describe_exception, list_briefly
from torchferry.core.interface import Interface, Port, describe_shape
from torchferry.shapes.axes import broken_limit
from torchferry.sources.inputs import audio
from torchferry.sources.inputs.preprocessors import Preprocessors

#: Calibration holds every tensor of a run in memory, and attention's grow with the square of the length.
_MOST_TOKENS = 512
_MOST_SECONDS = 30
#: An input with more channels than this holds features, and no samples.
_MOST_CHANNELS = 2
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl")
_ARRAYS_HINT = "Or give a folder of .npz files, each with the inputs of one call by name."


def read_lines(path: Path, diagnostics: Diagnostics) -> dict[str, str]:
    """Returns the texts in a file, each under the words for its place. Blank lines are left out."""
    try:
        stored = path.read_bytes()
        text = stored.decode(json.detect_encoding(stored))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from error
    except UnicodeError as error:
        hint = "--calibration takes a folder, or one text a line in a file that is saved as UTF-8."
        raise UsageError(f"{path} is not text in UTF-8. {describe_exception(error)}", hint=hint) from error
    if path.suffix.lower() in _TABLE_SUFFIXES:
        diagnostics.warn(f"Each whole line of {path} was taken as a text, with any header, quotes and other fields.")
    lines = enumerate(re.split(r"\r\n|\r|\n", text), 1)
    texts = {f"line {number} of {path}": line.strip() for number, line in lines if line.strip()}
    if not texts:
        raise UsageError(f"{path} holds no text.")
    return texts


def read_sound(path: Path, rate: int) -> np.ndarray:
    """Returns the samples of a WAV file, or of the start of a long one."""
    return audio.read_wav(path, rate)[: _MOST_SECONDS * rate]


class TextEncoder:
    """Gives the inputs of one text, by the file's names."""

    def __init__(self, preprocessors: Preprocessors, interface: Interface) -> None:
        self._tokenizer = preprocessors.tokenizer()
        if self._tokenizer is None:
            raise UsageError(
                "--calibration is text, and this model has no tokenizer that can be found.",
                hint=f"Name it as hf:REPO or hf:FOLDER, or save the tokenizer beside an ONNX file. {_ARRAYS_HINT}",
            )
        self._interface = interface
        self._ports = _ports_by_parameter(interface, "input_ids", dtype_kind="i")

    def encode(self, text: str) -> Feed:
        tokenizer = self._tokenizer
        most = min(tokenizer.model_max_length, _MOST_TOKENS)
        count = len(tokenizer(text, truncation=True, max_length=most)["input_ids"])
        length = _length_to_use(self._ports["input_ids"], -1, count, self._interface)
        can_pad = tokenizer.pad_token is not None and "attention_mask" in self._ports
        encoded = tokenizer(
            text,
            truncation=True,
            max_length=length,
            padding="max_length" if can_pad else False,
            return_attention_mask=True,
            return_token_type_ids=True,
        )
        rows = {**encoded, "position_ids": range(length)}
        feed = {}
        for parameter, port in self._ports.items():
            if parameter in rows:
                row = np.resize(np.array(rows[parameter], port["dtype"]), length)  # repeats what could not be padded
                feed[port["name"]] = row if len(port["shape"]) == 1 else row[None]
        return feed


class SoundEncoder:
    """Gives the inputs of one WAV file, by the file's names. With no feature extractor, those are its samples."""

    def __init__(
        self, preprocessors: Preprocessors, interface: Interface, paths: Sequence[Path], diagnostics: Diagnostics
    ) -> None:
        self._interface = interface
        self._extractor = preprocessors.feature_extractor()
        if hasattr(self._extractor, "sampling_rate"):
            self._rate = self._extractor.sampling_rate
            return
        self._extractor = None
        rates = collections.Counter(map(audio.rate_of, paths))
        [(self._rate, _)] = rates.most_common(1)
        tell = diagnostics.warn if len(rates) > 1 else diagnostics.note
        tell(
            f"The model has no feature extractor, so it got the samples of the WAV files, from -1 to 1, at {self._rate}"
            f" a second, which is the rate of {rates[self._rate]} of the {len(paths)}. It must be the model's rate too."
        )

    def encode(self, path: Path) -> Feed:
        sound = read_sound(path, self._rate)
        if self._extractor is None:
            return self._as_samples(sound)
        try:
            features = self._extractor(sound, sampling_rate=self._rate, return_tensors="np", return_attention_mask=True)
        except (ValueError, TypeError, RuntimeError) as error:
            raise UsageError(f"The feature extractor rejects {path}. {describe_exception(error)}") from error
        ports = _ports_by_parameter(self._interface, self._extractor.model_input_names[0], dtype_kind="f")
        return {
            port["name"]: self._fitted(port, np.asarray(features[parameter], port["dtype"]))
            for parameter, port in ports.items()
            if parameter in features
        }

    def _as_samples(self, sound: np.ndarray) -> Feed:
        for port in self._interface.own_inputs:
            axis = _axis_of_samples(port)
            if axis is None:
                continue
            # Each channel gets the same samples. The batch is filled later.
            shape = [size if isinstance(size, int) else 1 for size in port["shape"]]
            shape[0] = 1
            shape[axis] = len(sound)
            samples = np.expand_dims(sound, tuple(index for index in range(len(shape)) if index != axis))
            return {port["name"]: _with_length(np.broadcast_to(samples, shape), port, axis, self._interface)}
        shapes = list_briefly(describe_shape(port["shape"]) for port in self._interface.own_inputs)
        raise UsageError(
            f"--calibration holds sounds, but the model has no feature extractor, and no input for samples: {shapes}.",
            hint=f"Make the features in the file, with --pre. {_ARRAYS_HINT}",
        )

    def _fitted(self, port: Port, array: np.ndarray) -> np.ndarray:
        """Extractors differ in which axis is time, so each but the batch is fitted."""
        if array.ndim == len(port["shape"]):
            for axis in range(1, array.ndim):
                array = _with_length(array, port, axis, self._interface)
        return array


def _axis_of_samples(port: Port) -> int | None:
    """Returns the axis of time, if the port is like `samples`, `batch x samples` or `batch x channels x samples`."""
    shape = port["shape"]
    if np.dtype(port["dtype"]).kind != "f" or not 1 <= len(shape) <= 3:
        return None
    axes = range(1, len(shape)) or range(1)
    long_axes = [axis for axis in axes if shape[axis] not in range(_MOST_CHANNELS + 1)]
    if len(long_axes) != 1:
        return None
    return long_axes[0]


def _ports_by_parameter(interface: Interface, main: str, dtype_kind: str) -> dict[str, Port]:
    """Returns the file's inputs under the names of the model's parameters, which `--input-names` does not change.

    `main` is among the keys. A file whose only input of that kind has another name gets it there.
    """
    ports = interface.own_inputs
    by_parameter = {port["name"]: port for port in ports}
    call: Mapping[str, Any] = interface.call or {}
    if main not in by_parameter and len(call.get("inputs", ())) == len(ports):
        by_parameter = {path.rpartition(".")[2]: port for path, port in zip(call["inputs"], ports)}
    if main in by_parameter:
        return by_parameter
    candidates = [port for port in ports if np.dtype(port["dtype"]).kind == dtype_kind and port["shape"]]
    if len(candidates) != 1:
        raise UsageError(
            f"The model's preprocessor makes '{main}', and none of the inputs has that name: "
            f"{list_briefly(port['name'] for port in ports)}.",
            hint=f"Give them the preprocessor's names, with --input-names. {_ARRAYS_HINT}",
        )
    return {main: candidates[0]}


def _with_length(array: np.ndarray, port: Port, axis: int, interface: Interface) -> np.ndarray:
    """Cuts an axis, or pads it with zeros, to a length that the file takes."""
    length = _length_to_use(port, axis, array.shape[axis], interface)
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, max(length - array.shape[axis], 0))
    return np.pad(array, widths).take(np.arange(length), axis)


def _length_to_use(port: Port, axis: int, length: int, interface: Interface) -> int:
    """Returns the fixed size of an axis. For a dynamic one: the longest valid size up to `length`, or else the next."""
    declared = port["shape"][axis]
    if isinstance(declared, int):
        return declared
    if declared is None:
        return length
    in_example = interface.example.get(declared, length)
    for size in itertools.chain(range(length, 0, -1), range(length + 1, in_example)):
        if broken_limit(interface.valid_for, {declared: size}) is None:
            return size
    return in_example
