"""The registry's entry for `--for opencv`."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING

from torchferry.core.packages import require_package
from torchferry.runtimes.runtime import Runtime, worker_command
from torchferry.targets.target import OnnxProfile, Package

if TYPE_CHECKING:
    import onnx_ir as ir

    from torchferry.core.job_results import Review
    from torchferry.targets.backend import Backend


class OpenCvProfile(OnnxProfile):
    """`--for opencv`: an ONNX file that is verified in OpenCV's `dnn`."""

    name = "opencv"
    package = Package("opencv-python-headless", "cv2")

    def backend(self, argument: str, runtime: Runtime) -> Backend:
        from torchferry.targets.opencv.backend import OpenCvBackend

        return OpenCvBackend(runtime)

    def review(self, argument: str, model: ir.Model, review: Review) -> None:
        from torchferry.targets.opencv.review import review_model

        review_model(model, review)

    def own_runtime(self) -> Runtime:
        from torchferry.targets.onnx.runtime import ONNX_RUNTIME

        # The tensors inside a file are seen in the same way as in ONNX Runtime.
        return dataclasses.replace(
            ONNX_RUNTIME,
            name="OpenCV",
            command=worker_command(Path(__file__).with_name("worker.py")),
            require=functools.partial(require_package, "cv2", "opencv-python-headless", extra="opencv"),
        )
