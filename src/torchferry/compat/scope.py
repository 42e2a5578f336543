"""All the repairs for old code, in force for the duration of one job."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch

from torchferry.compat import devices
from torchferry.compat.imports import Imports
from torchferry.compat.kernels import Kernels
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError
from torchferry.core.patching import LOCK, patched


class Compat:
    def __init__(self, diagnostics: Diagnostics, keep_ops: Sequence[str] = ()) -> None:
        self.diagnostics = diagnostics
        self.kernels = Kernels(diagnostics, keep_ops)
        self._imports = Imports(diagnostics, self.kernels)
        self._redirect_runs = False

    @contextlib.contextmanager
    def active(self) -> Iterator[Compat]:
        with LOCK, self.kernels.active(), self._imports.active(), devices.without_gpu(self.diagnostics):
            try:
                yield self
            except ConversionError as error:
                error.hint = " ".join(filter(None, [error.hint, *self._imports.suspicions(error)])) or None
                raise

    def when_loaded(self, module: str, patch: Callable[[ModuleType, contextlib.ExitStack], None]) -> None:
        """What `patch` enters on the stack lasts until the job ends."""
        self._imports.on_load[module] = patch
        self._imports.notice_loaded()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """For importing and building a model."""
        with devices.redirected(self.diagnostics):
            yield
        self.kernels.install()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """For one run of the model, in full precision and as plain Python."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(devices.full_precision())
            stack.enter_context(patched(torch, "cond", _plain_cond))
            if self._redirect_runs:
                stack.enter_context(devices.redirected(self.diagnostics))
            if "torch._dynamo" in sys.modules:  # otherwise nothing can have been compiled
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    def repair_after(self, error: BaseException) -> bool:
        """Whether a run that failed so is worth repeating.

        Devices are redirected only on demand, as any function mode turns torch's fast paths off.
        """
        if self._redirect_runs or not devices.is_about_gpu(error):
            return False
        self._redirect_runs = True
        return True


def _plain_cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Any = ()) -> Any:
    return true_fn(*operands) if pred else false_fn(*operands)
