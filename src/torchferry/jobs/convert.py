"""`convert`: from a PyTorch model or an ONNX file to a verified file."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.core.result import Result
from torchferry.graph import files
from torchferry.jobs.reporting import describe_call, with_report
from torchferry.options.declaration import FilePath
from torchferry.options.groups import Request
from torchferry.options.signatures import takes_options_of
from torchferry.pipeline import conversion
from torchferry.pipeline.ahead import Opened, captured
from torchferry.pipeline.file_source import open_file_source


@takes_options_of("convert")
def convert(
    model: Any,
    inputs: Any,
    path: FilePath,
    to: str | None = None,
    opset: int | None = None,
    dynamic: Mapping[str, Any] | str | None = None,
    ranges: Mapping[str, tuple[int, int]] | None = None,
    samples: Sequence[Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    **options: Any,
) -> Result:
    """Writes the model to `path`, once the file has been run and shown to match it.

    `model` is a module, a method, a function of tensors, a MODEL string, or the path of an ONNX file.
    `inputs` is a tensor or array, a tuple (positional), a dict (by name), or None where the model brings its own.
    `dynamic` names the axes that may vary, as in `{"x": {0: "batch"}}`, or is "auto" for all that can. `ranges` bounds
    them. The keyword-only options are those of the command line.

    Raises ConversionError, and leaves `path` as it was, if no such file can be made.
    """
    keywords = {
        "model": model,
        "inputs": inputs,
        "path": path,
        "to": to,
        "opset": opset,
        "dynamic": dynamic,
        "ranges": ranges,
        "samples": samples,
        "input_names": input_names,
        "output_names": output_names,
        **options,
    }
    diagnostics = Diagnostics()

    def job() -> Result:
        return run(Request.from_keywords(**keywords), diagnostics)

    return with_report(job, diagnostics, options.get("report"), describe_call("convert", keywords))


def run(request: Request, diagnostics: Diagnostics, opened: Opened[Any] | None = None) -> Result:
    """`opened` is what `capture_ahead` gave for a request that differs from this one only in its target."""
    if request.output.generate:
        from torchferry.jobs.convert_generator import convert_generator

        return convert_generator(request, diagnostics, opened)
    if files.is_onnx(request.model.model):
        return conversion.convert(request, open_file_source, diagnostics)
    if request.onnx_source.reference is not None or request.onnx_source.dcn_mask is not None:
        raise UsageError("--reference and --dcn-mask are for converting an existing ONNX file.")
    if len(request.model.method_names) > 1:
        from torchferry.jobs import convert_methods

        return convert_methods.run(request, diagnostics, opened)
    if opened is not None:
        return conversion.convert(request, lambda *_: opened, diagnostics)
    # This imports torch, which converting a file does not need.
    from torchferry.pipeline.model_source import open_model_source

    return conversion.convert(request, open_model_source, diagnostics)


def capture_ahead(request: Request, diagnostics: Diagnostics) -> Opened[Any] | None:
    """Does the part of `run` that is the same for every target. An ONNX file is not captured, so it has none."""
    if files.is_onnx(request.model.model):
        return None
    return Opened(_open_and_capture(request, diagnostics))


@contextlib.contextmanager
def _open_and_capture(request: Request, diagnostics: Diagnostics) -> Iterator[Any]:
    if request.output.generate:
        from torchferry.pipeline.generating import open_builder

        with open_builder(request, diagnostics) as builder:
            builder.capture_ahead()
            yield builder
    elif len(request.model.method_names) > 1:
        from torchferry.jobs.convert_methods import open_methods

        with open_methods(request, diagnostics) as methods:
            methods.capture_ahead()
            yield methods
    else:
        from torchferry.pipeline.model_source import open_for_any_target

        with captured(open_for_any_target(request, diagnostics)) as source:
            yield source
