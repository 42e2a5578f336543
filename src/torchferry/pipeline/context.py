"""What all the stages that build one file share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.core.staging import Transaction
from torchferry.options.groups import OutputOptions, Request
from torchferry.quantize.search import PrecisionSearch
from torchferry.quantize.settings import QuantizationSettings, quantization_settings
from torchferry.runtimes.runner import Runner
from torchferry.targets.backend import Backend
from torchferry.targets.selection import choose_backend, misleading_name


@dataclass
class ConversionContext:
    """The options, paths, backend and runtime for one file. `open_context` makes it, and the stages share it."""

    output: OutputOptions
    #: Where the file is to be published.
    path: Path
    #: Where it is written and verified until then.
    staged_path: Path
    #: The same for `--save-cases`.
    staged_cases: Path | None
    backend: Backend
    quantization: QuantizationSettings | None
    #: The target's runtime.
    runner: Runner
    diagnostics: Diagnostics
    #: For side files that only a later stage knows of.
    transaction: Transaction
    #: Makes the search for the quantized file, where the source has inputs and a measure of its own for that.
    new_search: Callable[..., PrecisionSearch] | None = None

    @property
    def is_to_be_tuned(self) -> bool:
        """Whether the graph may be rewritten for ONNX Runtime's float32 kernels on a CPU."""
        return self.output.optimize and self.quantization is None and self.backend.is_for_onnxruntime_cpu


def check_target(request: Request, path: Path) -> tuple[Backend, QuantizationSettings | None]:
    """Raises UsageError for options that do not go with the target, or with each other."""
    output = request.output
    backend = choose_backend(request.target, path)
    quantization = quantization_settings(request.quantization, backend, output.generate)
    if quantization is not None and output.keep_unverified:
        raise UsageError("--keep-unverified is for float files, and not for --precision.")
    return backend, quantization


@contextlib.contextmanager
def open_context(request: Request, transaction: Transaction, diagnostics: Diagnostics) -> Iterator[ConversionContext]:
    """Checks the options before any work is done, and starts the runtime, which then loads during capture."""
    output = request.output
    path = Path(output.path)
    backend, quantization = check_target(request, path)
    warning = misleading_name(request.target, path, backend)
    if warning is not None:
        diagnostics.warn(warning)
    staged_path = transaction.stage(path, backend.is_folder)
    staged_cases = None
    if output.save_cases is not None:
        staged_cases = transaction.stage(Path(output.save_cases), is_folder=True)
    # The runtime is closed before publishing, as Windows renames no file that is open.
    with Runner(backend.runtime) as runner:
        yield ConversionContext(
            output, path, staged_path, staged_cases, backend, quantization, runner, diagnostics, transaction
        )
