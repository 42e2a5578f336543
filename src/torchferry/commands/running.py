"""Runs a job for a command: keeps other code's output off the screen, and turns the outcome into an exit status."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import typer

from torchferry.api import reporting
from torchferry.core import origin
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, UsageError, describe_exception
from torchferry.core.job_results import Runs
from torchferry.core.result import Result
from torchferry.report import data, terminal


def run(job: Callable[[Diagnostics], Any], as_json: bool, debug: bool) -> None:
    with _own_streams(debug) as (out, err):
        with errors_shown(debug, as_json, out, err), terminal.progress(terminal.console(err)) as stage:
            outcome = job(Diagnostics(stage))
        if as_json:
            print(data.of_result(outcome), file=out)
        else:
            terminal.show(outcome, terminal.console(out))
        if status := _status(outcome):
            raise typer.Exit(status)


def _status(outcome: Any) -> int:
    if isinstance(outcome, Runs):
        return 2 * any(each["error"] for each in outcome.runs)
    return int(bool(getattr(outcome, "problems", None) or getattr(outcome, "findings", None)))


def reported(job: Callable[[Diagnostics], Result], report: Path | None) -> Callable[[Diagnostics], Result]:
    command = shlex.join(["torchferry", *sys.argv[1:]])
    return lambda diagnostics: reporting.reported(lambda: job(diagnostics), diagnostics, report, command)


@contextlib.contextmanager
def errors_shown(
    debug: bool, as_json: bool = False, out: IO[str] | None = None, err: IO[str] | None = None
) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if debug:
            raise
        known = error if isinstance(error, ConversionError) else _unexpected(error)
        raise typer.Exit(fail(known, out or sys.stdout, err or sys.stderr, as_json)) from None


def fail(error: ConversionError, out: IO[str], err: IO[str], as_json: bool) -> int:
    if as_json:
        print(data.of_error(error), file=out)
    terminal.show_error(terminal.console(err), error)
    return 2 if isinstance(error, UsageError) else 1


def _unexpected(error: Exception) -> ConversionError:
    if isinstance(error, ImportError):
        return ConversionError(
            f"A package is missing or broken. {describe_exception(error)}", hint="Run `torchferry doctor`."
        )
    return ConversionError(
        f"torchferry itself failed. {describe_exception(error)}",
        origin.of_exception(error),
        "Please report this, with the output of --debug.",
    )


@contextlib.contextmanager
def _own_streams(debug: bool) -> Iterator[tuple[IO[str], IO[str]]]:
    """Gives us the real streams. What other code writes, even from C, is dropped, or with `debug` sent to stderr."""
    with contextlib.ExitStack() as stack:
        sink = sys.stderr if debug else stack.enter_context(tempfile.TemporaryFile())
        ours = []
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            ours.append(
                stack.enter_context(
                    open(os.dup(stream.fileno()), "w", encoding=stream.encoding, errors="backslashreplace")
                )
            )
            stack.callback(os.dup2, ours[-1].fileno(), stream.fileno())
            stack.callback(stream.flush)
            os.dup2(sink.fileno(), stream.fileno())
        yield ours[0], ours[1]
