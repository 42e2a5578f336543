"""The quantization options, checked against the target and completed with their defaults."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torchferry.core.errors import UsageError
from torchferry.options.groups import QuantizationOptions
from torchferry.quantize.quantizer import Quantization
from torchferry.sources.inputs import feeding

_DEFAULT_MAX_ERRORS = {"fp16": 0.01, "int8": 0.1}


@dataclass
class QuantizationSettings:
    #: `fp16` or `int8`.
    kind: str
    max_error: float
    #: The files in the calibration folder.
    files: list[Path]
    quantization: Quantization


def quantization_settings(
    options: QuantizationOptions, quantization_for: Callable[[str], Quantization]
) -> QuantizationSettings | None:
    """Returns None for a float32 file. `quantization_for` is the backend's `quantization`."""
    if options.precision is None or options.precision == "fp32":
        if options.max_error is not None or options.calibration is not None:
            raise UsageError("--max-error and --calibration go with --precision fp16 or int8.")
        return None
    quantization = quantization_for(options.precision)
    files = []
    if options.calibration is not None:
        files = feeding.files_in(Path(options.calibration), (".npy", ".npz"))
    max_error = options.max_error or _DEFAULT_MAX_ERRORS[options.precision]
    return QuantizationSettings(options.precision, max_error, files, quantization)
