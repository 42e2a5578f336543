"""`--report`: writes the page on a job, however that ends."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torchferry.core import origin, staging
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, UsageError, describe_exception
from torchferry.core.result import Result
from torchferry.options.declaration import FilePath

#: The keywords whose values are containers of plain literals.
_LITERAL_KEYWORDS = ("dynamic", "ranges", "image", "input_names", "output_names", "keep_outputs", "variables", "method")


def with_report(
    job: Callable[[], Result],
    diagnostics: Diagnostics,
    path: FilePath | None,
    command: str,
    compares_layers: bool = True,
) -> Result:
    """Runs the job, and writes a report if there is a path. `command` is shown there as the way to repeat the job."""
    if path is None:
        return job()
    check_report_name(path)
    from torchferry.report import page

    diagnostics.evidence.is_wanted = compares_layers
    outcome: Result | ConversionError
    with staging.staged_file(Path(path)) as staged_path:
        try:
            outcome = job()
        except ConversionError as error:
            outcome = error
        html = page.render(outcome, diagnostics, command)
        with staging.writing(Path(path)):
            staged_path.write_text(html, encoding="utf-8", errors="backslashreplace")
    if isinstance(outcome, ConversionError):
        raise outcome
    return outcome


def check_report_name(path: FilePath) -> None:
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"A report is a web page, so its name must end in .html, unlike {path}.")


def as_conversion_error(error: Exception) -> ConversionError:
    """Any other exception is a fault of ours, or of the installation."""
    if isinstance(error, ConversionError):
        return error
    cause = describe_exception(error)
    if isinstance(error, ImportError):
        return ConversionError(f"A package is missing or broken. {cause}", hint="Run `torchferry doctor`.")
    hint = "Please report this, with the output of --debug."
    return ConversionError(f"torchferry itself failed. {cause}", origin.of_exception(error), hint)


def describe_call(function: str, keywords: Mapping[str, Any]) -> str:
    """Writes a Python call as source. A value that no literal can say, such as a tensor, is shown as its keyword."""
    arguments = []
    for keyword, value in keywords.items():
        if value is None or value is False:
            continue
        if isinstance(value, Path) and keyword != "inputs":  # Among the inputs, only a Path is read as a file.
            value = str(value)
        if isinstance(value, str | int | float | Path) or keyword in _LITERAL_KEYWORDS:
            arguments.append(f"{keyword}={value!r}")
        else:
            arguments.append(f"{keyword}={keyword}")
    return f"torchferry.{function}({', '.join(arguments)})"
