"""Runs a job for a command: keeps other code's output off the screen, shows the outcome, and sets the exit status."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TypeVar

import typer
from rich.console import Console

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, MismatchError, MissingArgumentsError, UsageError
from torchferry.core.job_results import Batch, Diagnosis, Generated, Replay, Review, Runs
from torchferry.core.result import Result, Results
from torchferry.jobs.reporting import as_conversion_error, with_report
from torchferry.report import data, terminal

T = TypeVar("T")

#: The exit status for a refusal, a mismatch, or a problem that `check` or `doctor` found.
_REFUSED = 1
#: The exit status for a wrong call or an unreadable input.
_USAGE = 2


def run(job: Callable[[Diagnostics], object], as_json: bool, debug: bool) -> None:
    with _own_streams(debug) as (out, err):
        diagnostics = Diagnostics()
        shown_errors = errors_shown(debug, as_json, out, err, diagnostics)
        with shown_errors, terminal.progress(terminal.console(err)) as show_stage:
            diagnostics.stage = show_stage
            outcome = job(diagnostics)
        if as_json:
            print(data.result_json(outcome), file=out)
        elif isinstance(outcome, Results):
            terminal.show_results(outcome, diagnostics.evidence, terminal.console(out))
        elif isinstance(outcome, Result):
            terminal.show_result(outcome, diagnostics.evidence.largest_error, terminal.console(out))
        else:
            terminal.show(outcome, terminal.console(out))
        raise typer.Exit(_exit_status(outcome))


def run_with_progress(
    job: Callable[[T], object],
    progress: Callable[[Console], contextlib.AbstractContextManager[T]],
    as_json: bool,
    debug: bool,
) -> None:
    """As `run`, for a job that has its own way to show progress."""
    with _own_streams(debug) as (out, err):
        with errors_shown(debug, as_json, out, err), progress(terminal.console(err)) as shown:
            outcome = job(shown)
        if as_json:
            print(data.result_json(outcome), file=out)
        else:
            terminal.show(outcome, terminal.console(out))
        raise typer.Exit(_exit_status(outcome))


def run_streaming(job: Callable[[Callable[[str], None]], Generated], as_json: bool, debug: bool) -> None:
    """As `run`, for a job that shows its text as it comes. Only that text goes to stdout, so that it can be piped."""
    with _own_streams(debug) as (out, err):

        def show(piece: str) -> None:
            if not as_json:
                print(piece, end="", file=out, flush=True)

        with errors_shown(debug, as_json, out, err):
            outcome = job(show)
        print(data.result_json(outcome) if as_json else "", file=out, flush=True)
        if not as_json:
            terminal.show(outcome, terminal.console(err))


def run_with_report(job: Callable[[Diagnostics], Result], report: Path | None, as_json: bool, debug: bool) -> None:
    """As `run`, for a command that takes `--report`."""

    def reported_job(diagnostics: Diagnostics) -> Result:
        command = shlex.join(["torchferry", *sys.argv[1:]])
        return with_report(lambda: job(diagnostics), diagnostics, report, command)

    run(reported_job, as_json, debug)


def run_script(job: Callable[[Diagnostics], Replay], as_json: bool, debug: bool) -> None:
    """As `run`, for a job whose script is to be heard. With `--json`, what that prints goes to stderr."""
    with contextlib.ExitStack() as stack:
        out: IO[str] = sys.stdout
        if as_json:
            out = stack.enter_context(_redirected(sys.stdout, sys.stderr))
        with errors_shown(debug, as_json, out):
            outcome = job(Diagnostics())
        if as_json:
            print(data.result_json(outcome), file=out)
        else:
            terminal.show(outcome, terminal.console(out))
        if outcome.error is not None:
            terminal.show_error(terminal.console(sys.stderr), ConversionError(**outcome.error))
            raise typer.Exit(_REFUSED)


def own_arguments() -> list[str]:
    """Returns the words of the command line that are ours. Those after `--` are the recorded script's."""
    words = sys.argv[1:]
    if "--" in words:
        return words[: words.index("--")]
    return words


def _exit_status(outcome: object) -> int:
    if isinstance(outcome, Runs) and any(run["error"] for run in outcome.runs):
        return _USAGE
    if isinstance(outcome, Review) and (outcome.problems or outcome.findings):
        return _REFUSED
    if isinstance(outcome, Diagnosis) and outcome.problems:
        return _REFUSED
    if isinstance(outcome, Batch) and any(job["status"] == "failed" for job in outcome.jobs):
        return _REFUSED
    return 0


@contextlib.contextmanager
def errors_shown(
    debug: bool,
    as_json: bool = False,
    out: IO[str] | None = None,
    err: IO[str] | None = None,
    diagnostics: Diagnostics | None = None,
) -> Iterator[None]:
    """Turns any exception into a message and an exit status. With `debug`, it goes on as a traceback."""
    try:
        yield
    except Exception as error:
        if debug:
            raise
        err = err or sys.stderr
        status = show_failure(as_conversion_error(error), out or sys.stdout, err, as_json)
        if diagnostics is not None and isinstance(error, MismatchError):
            # They say which arguments and weights the model had, and a wrong one of those is a common cause.
            terminal.show_notes(terminal.console(err), diagnostics.notes)
        raise typer.Exit(status) from None


def show_failure(error: ConversionError, out: IO[str], err: IO[str], as_json: bool) -> int:
    """Prints an error, and returns its exit status."""
    if isinstance(error, MissingArgumentsError) and error.flags:
        error.hint = f"Complete this command:\n  {_command_with(error.flags)}"
    if as_json:
        print(data.error_json(error), file=out)
    terminal.show_error(terminal.console(err), error)
    return _USAGE if isinstance(error, UsageError) else _REFUSED


def _command_with(flags: list[str]) -> str:
    """Returns the user's command, with more flags of ours in it."""
    own = own_arguments()
    scripts = sys.argv[1 + len(own) :]
    return shlex.join(["torchferry", *own, *flags, *scripts])


@contextlib.contextmanager
def _own_streams(debug: bool) -> Iterator[tuple[IO[str], IO[str]]]:
    """Yields the real stdout and stderr. What other code writes is dropped, or with `debug` sent to stderr."""
    with contextlib.ExitStack() as stack:
        sink: IO = sys.stderr
        if not debug:
            sink = stack.enter_context(tempfile.TemporaryFile())
        out = stack.enter_context(_redirected(sys.stdout, sink))
        err = stack.enter_context(_redirected(sys.stderr, sink))
        yield out, err


@contextlib.contextmanager
def _redirected(stream: IO[str], sink: IO) -> Iterator[IO[str]]:
    """Points a stream's file descriptor at the sink, which also catches what C writes. Yields the real stream."""
    stream.flush()
    encoding = getattr(stream, "encoding", None)
    with open(os.dup(stream.fileno()), "w", encoding=encoding, errors="backslashreplace") as real:
        os.dup2(sink.fileno(), stream.fileno())
        try:
            yield real
        finally:
            stream.flush()
            os.dup2(real.fileno(), stream.fileno())
