"""`convert` and `verify`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torchferry.api import reporting, routing, verifying
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.request import FilePath, InputOptions, ModelOptions
from torchferry.core.result import Result
from torchferry.delivery.order import Order
from torchferry.quantize.settings import QuantizationSettings
from torchferry.targets import choosing


def convert(
    model: Any,
    inputs: Any,
    path: FilePath,
    to: str | None = None,
    opset: int | None = None,
    dynamic: Mapping[str, Any] | None = None,
    ranges: Mapping[str, tuple[int, int]] | None = None,
    samples: Sequence[Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    *,
    args: Mapping[str, Any] | None = None,
    weights: FilePath | None = None,
    weights_key: str | None = None,
    load_with: str | None = None,
    trust_pickle: bool = False,
    paths: Sequence[FilePath] = (),
    plugins: Sequence[FilePath] = (),
    keep_ops: Sequence[str] = (),
    accept_limits: bool = False,
    keep_unverified: bool = False,
    reference: Any = None,
    dcn_mask: str | None = None,
    for_: str | None = None,
    channels_last: bool = False,
    device: str | None = None,
    provider: str | None = None,
    pre: Any = None,
    post: Any = None,
    image: Mapping[str, Any] | None = None,
    save_cases: FilePath | None = None,
    report: FilePath | None = None,
    precision: str | None = None,
    max_error: float | None = None,
    calibration: FilePath | None = None,
) -> Result:
    """Writes the model to `path`, once the file has been run and shown to match it.

    `model` is a module, a MODEL string, or the path of an ONNX file.
    `inputs` is a tensor or array, a tuple (positional), a dict (by name), or
    None where the model brings its own. `dynamic` names the axes that may vary, as in `{"x": {0: "batch"}}`, and
    `ranges` bounds them. The keyword-only options are those of the command line.

    Raises ConversionError, and leaves `path` as it was, if no such file can be made.
    """
    call, diagnostics = _spelled("convert", locals()), Diagnostics()

    def job() -> Result:
        backend = choosing.choose(Path(path), to, opset, for_, channels_last, device, provider)
        narrower = QuantizationSettings.of(precision, max_error, calibration, backend)
        order = Order(Path(path), backend, accept_limits, keep_unverified, _path(save_cases), narrower)
        source = ModelOptions(model, args, weights, weights_key, load_with, trust_pickle, paths, plugins, pre, post)
        example = InputOptions(inputs, dynamic, ranges, samples, input_names, output_names, image)
        return routing.convert(source, example, order, diagnostics, keep_ops, reference, dcn_mask)

    return reporting.reported(job, diagnostics, report, call)


def verify(
    path: FilePath | None = None,
    model: Any = None,
    inputs: Any = None,
    *,
    dynamic: Mapping[str, Any] | None = None,
    ranges: Mapping[str, tuple[int, int]] | None = None,
    samples: Sequence[Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    args: Mapping[str, Any] | None = None,
    weights: FilePath | None = None,
    weights_key: str | None = None,
    load_with: str | None = None,
    trust_pickle: bool = False,
    paths: Sequence[FilePath] = (),
    plugins: Sequence[FilePath] = (),
    channels_last: bool = False,
    provider: str | None = None,
    pre: Any = None,
    post: Any = None,
    image: Mapping[str, Any] | None = None,
    save_cases: FilePath | None = None,
    cases: FilePath | None = None,
    outputs: FilePath | None = None,
    report: FilePath | None = None,
) -> Result:
    """Compares a file from any tool with its model. The probes vary every axis that the file declares dynamic.

    With `cases` in place of the model, it repeats saved probes; on the arrays in `outputs`, if there is no file.
    Raises ConversionError if they do not match.
    """
    call, diagnostics = _spelled("verify", locals()), Diagnostics()
    source = ModelOptions(model, args, weights, weights_key, load_with, trust_pickle, paths, plugins, pre, post)
    example = InputOptions(inputs, dynamic, ranges, samples, input_names, output_names, image)
    choices = verifying.Choices(provider, channels_last, _path(save_cases), _path(cases), _path(outputs))
    return reporting.reported(
        lambda: verifying.verify(_path(path), source, example, choices, diagnostics), diagnostics, report, call
    )


def _path(path: FilePath | None) -> Path | None:
    return None if path is None else Path(path)


def _spelled(function: str, arguments: Mapping[str, Any]) -> str:
    """The call, for a report. What no literal can say is left as the name of its parameter."""

    def literal(name: str, value: Any) -> str:
        value = str(value) if isinstance(value, Path) and name != "inputs" else value
        is_plain = (
            isinstance(value, str | int | Path) or name in ("dynamic", "ranges", "image") or name.endswith("names")
        )
        return repr(value) if is_plain else name

    given = {name: value for name, value in arguments.items() if not any(value is each for each in (None, False, ()))}
    return f"torchferry.{function}({', '.join(f'{name}={literal(name, value)}' for name, value in given.items())})"
