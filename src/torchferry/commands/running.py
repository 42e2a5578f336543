"""Runs a job for a command: keeps other code's output off the screen, and turns the outcome into an exit status."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import IO

import typer

from torchferry.core import origin
from torchferry.core.errors import ConversionError, UsageError, describe
from torchferry.core.result import Journal, Result, Review
from torchferry.report import data, terminal


def run(job: Callable[[Journal], Result | Review], as_json: bool, debug: bool) -> None:
    with _own_streams(debug) as (out, err):
        try:
            with terminal.progress(terminal.console(err)) as stage:
                result = job(Journal(stage))
        except Exception as error:
            if debug:
                raise
            known = error if isinstance(error, ConversionError) else _unexpected(error)
            raise typer.Exit(fail(known, out, err, as_json)) from None
        if as_json:
            print(data.of_result(result), file=out)
        elif isinstance(result, Review):
            terminal.show_review(terminal.console(out), result)
        else:
            terminal.show_result(terminal.console(out), result)
        if isinstance(result, Review) and (result.problems or result.findings):
            raise typer.Exit(1)


def fail(error: ConversionError, out: IO[str], err: IO[str], as_json: bool) -> int:
    if as_json:
        print(data.of_error(error), file=out)
    terminal.show_error(terminal.console(err), error)
    return 2 if isinstance(error, UsageError) else 1


def _unexpected(error: Exception) -> ConversionError:
    return ConversionError(
        f"torchferry itself failed. {describe(error)}",
        origin.raising(error),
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
