"""The `torchferry` command."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Annotated

import typer

from torchferry.cli import (
    batch,
    bench,
    check,
    convert,
    doctor,
    edit,
    execution,
    inspect,
    record,
    replay,
    run,
    verify,
    view,
)
from torchferry.cli.help import SectionedCommand
from torchferry.cli.parameters import with_declared_options
from torchferry.core import termination
from torchferry.core.errors import UsageError
from torchferry.report.wording import describe_version


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        print(describe_version())
        raise typer.Exit


_Version = Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")]


def _global_options(version: _Version = False) -> None:
    """Declares the options that come before a command's name."""


def _summary(command: Callable[..., None]) -> str:
    """Returns the first sentence of a command's help. Left to itself, Typer cuts that off at the end of the line."""
    first_line = (command.__doc__ or "").partition("\n")[0]
    return first_line.partition(". ")[0].removesuffix(".") + "."


def make_app() -> typer.Typer:
    app = typer.Typer(
        help="Convert a PyTorch model as its author wrote it, and get a file that was run and shown to match.",
        callback=_global_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for module in (convert, record, batch, replay, verify, run, inspect, check, view, edit, bench, doctor):
        name = module.__name__.rpartition(".")[2]
        command = getattr(module, name)
        examples = getattr(module, "EXAMPLES", None)
        register = app.command(cls=SectionedCommand, short_help=_summary(command), epilog=examples)
        register(with_declared_options(command))
    return app


@termination.unwinding_on_sigterm()
def main() -> None:
    app = make_app()
    if "--json" not in execution.own_arguments():
        app()  # It exits by itself.
    try:
        sys.exit(app(standalone_mode=False))
    except typer.TyperException as error:
        # With --json, a wrong flag is an object on stdout, like any other error.
        sys.exit(execution.show_failure(UsageError(error.format_message()), sys.stdout, sys.stderr, as_json=True))
