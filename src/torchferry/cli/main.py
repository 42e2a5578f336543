"""The `torchferry` command."""

from __future__ import annotations

import sys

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


def make_app() -> typer.Typer:
    app = typer.Typer(
        help="Convert a PyTorch model as its author wrote it, and get a file that was run and shown to match.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for module in (convert, record, batch, replay, verify, run, inspect, check, view, edit, bench, doctor):
        name = module.__name__.rpartition(".")[2]
        register = app.command(cls=SectionedCommand, epilog=getattr(module, "EXAMPLES", None))
        register(with_declared_options(getattr(module, name)))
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
