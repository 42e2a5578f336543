"""The quantization options, checked against the target and completed with their defaults."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torchferry.core.errors import UsageError
from torchferry.options.groups import QuantizationOptions
from torchferry.quantize import calibration_files
from torchferry.quantize.quantizer import Quantization
from torchferry.quantize.weights import WeightQuantization

#: Trained text encoders come to about 0.15 with integer arithmetic throughout, as do the int8 files that hubs offer.
_DEFAULT_MAX_ERRORS = {"fp16": 0.01, "int8": 0.1, "int8-dynamic": 0.2, "int4": 0.25}
#: For logits, 0.1 costs about 1% in perplexity, and 0.25 about 6%.
_DEFAULTS_FOR_GENERATING = _DEFAULT_MAX_ERRORS | {"int8-dynamic": 0.1}
_WITHOUT_CALIBRATION = ("int8-dynamic", "int4")


class QuantizingBackend(Protocol):
    """What this package needs of a target's `Backend`, which it may not import."""

    def quantization(self, precision: str) -> Quantization: ...

    def weight_quantization(self, precision: str) -> WeightQuantization: ...


@dataclass
class QuantizationSettings:
    """What one conversion is to quantize to. Its `ConversionContext` owns it."""

    #: The value of `--precision`.
    kind: str
    max_error: float
    #: What `--calibration` holds.
    files: list[Path]
    quantization: Quantization | WeightQuantization

    @property
    def is_of_weights(self) -> bool:
        """Whether the tensors between the layers stay in float32, so that nothing is calibrated."""
        return isinstance(self.quantization, WeightQuantization)


def quantization_settings(
    options: QuantizationOptions, backend: QuantizingBackend, is_generating: bool = False
) -> QuantizationSettings | None:
    """Returns None for a float32 file."""
    if options.precision is None or options.precision == "fp32":
        if options.max_error is not None or options.calibration is not None:
            raise UsageError("--max-error and --calibration go with --precision fp16, int8, int8-dynamic or int4.")
        return None
    quantization = _quantization(options.precision, backend, is_generating)
    files = []
    if options.calibration is not None:
        files = calibration_files.find(Path(options.calibration))
    defaults = _DEFAULTS_FOR_GENERATING if is_generating else _DEFAULT_MAX_ERRORS
    max_error = options.max_error or defaults[options.precision]
    return QuantizationSettings(options.precision, max_error, files, quantization)


def _quantization(precision: str, backend: QuantizingBackend, is_generating: bool) -> Quantization | WeightQuantization:
    """No calibration bounds the values of a text that keeps growing. So a generator's fp16 is for the weights only."""
    if is_generating and precision == "int8":
        raise UsageError(
            "--precision int8 does not go with --generate, as no calibration bounds the values of a growing text.",
            hint="Use int8-dynamic, which finds their range at each step, or int4.",
        )
    if is_generating or precision in _WITHOUT_CALIBRATION:
        return backend.weight_quantization(precision)
    return backend.quantization(precision)
