"""What the user asks of a narrower file, and the inputs that it is calibrated and judged on."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from torchferry.core.errors import UsageError
from torchferry.core.reference import Feed
from torchferry.core.request import FilePath
from torchferry.lower import Engine
from torchferry.sources import feeding, images
from torchferry.targets.backend import Backend
from torchferry.verification.probes import Probe
from torchferry.verification.verifier import Verifier

_MAX_ERRORS = {"fp16": 0.01, "int8": 0.1}


@dataclass
class Precision:
    kind: str
    max_error: float
    folder: Path | None

    @classmethod
    def of(
        cls, kind: str | None, max_error: float | None, folder: FilePath | None, backend: Backend
    ) -> Precision | None:
        if kind in (None, "fp32"):
            if max_error is not None or folder is not None:
                raise UsageError("--max-error and --calibration go with --precision fp16 or int8.")
            return None
        if kind not in _MAX_ERRORS:
            raise UsageError(f"--precision is fp32, fp16 or int8, not '{kind}'.")
        target = backend.target
        if backend.suffix is None or target is None or (backend.suffix == ".onnx" and isinstance(target, Engine)):
            raise UsageError(f"--precision is for ONNX and TFLite, and the target is {target}.")
        if kind == "int8" and backend.suffix == ".onnx" and target.opset < 13:
            raise UsageError("int8 needs opset 13 or higher, which has a scale for each channel.")
        if max_error is not None and not 0 < max_error < float("inf"):
            raise UsageError(f"--max-error must be a number above 0, not {max_error}.")
        if folder is not None:
            feeding.files_in(Path(folder))
        return cls(kind, max_error or _MAX_ERRORS[kind], None if folder is None else Path(folder))

    def inputs(self, verifier: Verifier) -> tuple[list[Feed], list[Feed]]:
        """For calibration, and for judging: every third of the real ones. Without real ones, fp16 takes the probes."""
        example, *others = (trial.probe for trial in verifier.trials)
        real = [verifier.as_fed(probe) for probe in others if probe.is_given]
        real += self._from_folder(verifier, example) if self.folder else []
        if real:
            real = [*real, verifier.as_fed(example)] if len(real) < 2 else real
            return [feed for index, feed in enumerate(real) if index % 3], real[::3]
        if self.kind == "int8":
            hint = "Give a folder of images with --calibration DIR, or .npz files with --sample. A few dozen will do."
            raise UsageError(
                "int8 needs real inputs beside the example, to calibrate on and to be judged on.", hint=hint
            )
        return [verifier.as_fed(example)], [verifier.as_fed(probe) for probe in others or [example]]

    def _from_folder(self, verifier: Verifier, example: Probe) -> list[Feed]:
        """Each file goes to the input that has the most axes. The others keep the example's values."""
        assert self.folder is not None
        interface, fed = verifier.interface, verifier.as_fed(example)
        port = max(interface.inputs, key=lambda each: len(each["shape"]))
        layout = {"layout": "nhwc"} if interface.channels_last else None
        preparation = images.Preparation.of(interface.image, layout).for_port(port)

        def read(_: object, path: Path) -> object:
            return feeding.image(path, preparation, port, interface.valid_for)[0]

        arrays = images.read_files(dict(enumerate(feeding.files_in(self.folder))), read).values()
        return [fed | {port["name"]: feeding.array(port, array, {})} for array in arrays]
