"""Sends a conversion to the job for its kind of model, so that one of a file imports no torch."""

from __future__ import annotations

from collections.abc import Sequence

from torchferry.api import file_jobs
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.core.request import InputOptions, ModelOptions
from torchferry.core.result import Result
from torchferry.delivery.order import Order
from torchferry.graph import files


def convert(
    source: ModelOptions,
    example: InputOptions,
    order: Order,
    diagnostics: Diagnostics,
    keep_ops: Sequence[str],
    reference: object,
    dcn_mask: str | None,
) -> Result:
    if files.is_onnx(source.model):
        return file_jobs.convert(source, example, order, diagnostics, reference, dcn_mask)
    if reference is not None or dcn_mask is not None:
        raise UsageError("--reference and --dcn-mask are for converting an existing ONNX file.")
    from torchferry.api import model_jobs

    return model_jobs.convert(source, example, order, diagnostics, keep_ops)
