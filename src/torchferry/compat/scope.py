"""Puts all the repairs for old code in force, for the duration of one job."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from torchferry.compat import devices, sparse_checks, torch_private
from torchferry.compat.higher_order import HigherOrderFunctions
from torchferry.compat.imports import ImportRepairs, ModulePatch
from torchferry.compat.kernels import Kernels
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError
from torchferry.core.patching import LOCK


class Compat:
    """The repairs of one job, which creates it and hands it to whatever runs the user's code.

    It is used so:

        with Compat(diagnostics).active() as compat:
            with compat.loading():
                model = build_model()
            with compat.running():
                model(x)
    """

    def __init__(self, diagnostics: Diagnostics, keep_ops: Sequence[str] = ()) -> None:
        self.diagnostics = diagnostics
        self.kernels = Kernels(diagnostics, keep_ops)
        self.higher_order = HigherOrderFunctions()
        self._imports = ImportRepairs(diagnostics, self.kernels)
        #: Whether runs of the model need their devices redirected, as loading always has.
        self._redirect_runs = False

    @contextlib.contextmanager
    def active(self) -> Iterator[Compat]:
        """Wraps the whole job. An error that leaves it gains a hint about the imports that may have caused it."""
        with LOCK, self.kernels.active(), self._imports.active(), devices.without_gpu(self.diagnostics):
            try:
                yield self
            except ConversionError as error:
                hints = [error.hint] if error.hint else []
                hints += self._imports.likely_causes(error)
                error.hint = " ".join(hints) or None
                raise

    def when_loaded(self, module: str, patch: ModulePatch) -> None:
        """Applies `patch` to the module once it is imported, or at once if it is. It lasts until the job ends."""
        self._imports.pending_patches[module] = patch
        self._imports.patch_loaded_modules()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Wraps the importing and building of a model."""
        with devices.redirected(self.diagnostics):
            yield
        self.kernels.install()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Wraps one run of the model, which is then in full precision and in plain, uncompiled Python."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(devices.full_precision())
            stack.enter_context(sparse_checks.indices_checked())
            stack.enter_context(self.higher_order.active())
            if self._redirect_runs:
                stack.enter_context(devices.redirected(self.diagnostics))
            if torch_private.is_dynamo_imported():
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    def repair_after(self, error: BaseException) -> bool:
        """Turns on a repair for the error of a run, if there is one. Returns whether the run is worth repeating.

        A run's devices are redirected only on demand, as any function mode turns torch's fast paths off.
        """
        if self._redirect_runs or not devices.is_about_gpu(error):
            return False
        self._redirect_runs = True
        return True
