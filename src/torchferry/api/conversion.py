"""`convert` and `verify`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torchferry.api import routing
from torchferry.core.request import Example, FilePath, Source
from torchferry.core.result import Journal, Result
from torchferry.pipeline import Order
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
    channels_last: bool = False,
) -> Result:
    """Writes the model to `path`, once the file has been run and shown to match it.

    `model` is a module, a MODEL string, or the path of an ONNX file.
    `inputs` is a tensor or array, a tuple (positional), a dict (by name), or
    None where the model brings its own. `dynamic` names the axes that may vary, as in `{"x": {0: "batch"}}`, and
    `ranges` bounds them. The keyword-only options are those of the command line.

    Raises ConversionError, and leaves `path` as it was, if no such file can be made.
    """
    order = Order(
        Path(path), choosing.choose(Path(path), to, opset, None, channels_last), accept_limits, keep_unverified
    )
    source = Source(model, args, weights, weights_key, load_with, trust_pickle, paths, plugins)
    example = Example(inputs, dynamic, ranges, samples, input_names, output_names)
    return routing.convert(source, example, order, Journal(), keep_ops, reference, dcn_mask)


def verify(
    path: FilePath,
    model: Any,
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
) -> Result:
    """Compares a file from any tool with its model. The probes vary every axis that the file declares dynamic.

    Raises ConversionError if they do not match.
    """
    source = Source(model, args, weights, weights_key, load_with, trust_pickle, paths, plugins)
    example = Example(inputs, dynamic, ranges, samples, input_names, output_names)
    from torchferry.api import jobs

    return jobs.verify(Path(path), source, example, Journal(), channels_last)
