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

_DEFAULT_MAX_ERRORS = {"fp16": 0.01, "int8": 0.1, "int8-dynamic": 0.1, "int4": 0.25}
_WITHOUT_CALIBRATION = ("int8-dynamic", "int4")


class QuantizingBackend(Protocol):
    def quantization(self, precision: str) -> Quantization: ...

    def weight_quantization(self, precision: str) -> WeightQuantization: ...


@dataclass
class QuantizationSettings:
    #: The value of `--precision`.
    kind: str
    max_error: float
    #: What `--calibration` holds.
    files: list[Path]
    quantization: Quantization | WeightQuantization


def quantization_settings(
    options: QuantizationOptions, backend: QuantizingBackend, is_generating: bool = False
) -> QuantizationSettings | None:
    """Returns None for a float32 file."""
    if options.precision is None or options.precision == "fp32":
        if options.max_error is not None or options.calibration is not None:
            raise UsageError("--max-error and --calibration go with --precision fp16, int8, int8-dynamic or int4.")
        return None
    quantization: Quantization | WeightQuantization
    # A decoder's cache keeps growing, so calibration could not bound its values. There, fp16 is for the weights only.
    if options.precision in _WITHOUT_CALIBRATION or is_generating:
        quantization = backend.weight_quantization(options.precision)
    else:
        quantization = backend.quantization(options.precision)
    files = []
    if options.calibration is not None:
        files = calibration_files.find(Path(options.calibration))
    max_error = options.max_error or _DEFAULT_MAX_ERRORS[options.precision]
    return QuantizationSettings(options.precision, max_error, files, quantization)
