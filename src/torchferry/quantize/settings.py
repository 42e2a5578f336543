"""What the user asks of a narrower file."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from torchferry.core.errors import UsageError
from torchferry.core.request import FilePath
from torchferry.lower import EngineTarget
from torchferry.sources.inputs import feeding
from torchferry.targets.backend import Backend

_MAX_ERRORS = {"fp16": 0.01, "int8": 0.1}


@dataclass
class QuantizationSettings:
    kind: str
    max_error: float
    #: Those of the calibration folder.
    files: list[Path]

    @classmethod
    def of(
        cls, kind: str | None, max_error: float | None, folder: FilePath | None, backend: Backend
    ) -> QuantizationSettings | None:
        if kind in (None, "fp32"):
            if max_error is not None or folder is not None:
                raise UsageError("--max-error and --calibration go with --precision fp16 or int8.")
            return None
        if kind not in _MAX_ERRORS:
            raise UsageError(f"--precision is fp32, fp16 or int8, not '{kind}'.")
        target = backend.target
        if backend.suffix is None or target is None or (backend.suffix == ".onnx" and isinstance(target, EngineTarget)):
            raise UsageError(f"--precision is for ONNX and TFLite, and the target is {target}.")
        if kind == "int8" and backend.suffix == ".onnx" and target.opset < 13:
            raise UsageError("int8 needs opset 13 or higher, which has a scale for each channel.")
        if max_error is not None and not 0 < max_error < float("inf"):
            raise UsageError(f"--max-error must be a number above 0, not {max_error}.")
        files = [] if folder is None else feeding.files_in(Path(folder), (".npy", ".npz"))
        return cls(kind, max_error or _MAX_ERRORS[kind], files)
