"""The `torchferry` command. Nothing here imports torch; each command does that when it runs."""

from __future__ import annotations

import sys

import typer

from torchferry.commands import bench, check, convert, doctor, edit, inspect, record, run, running, verify, view
from torchferry.commands.groups import grouped
from torchferry.core.errors import UsageError

app = typer.Typer(
    help="Convert a PyTorch model as its author wrote it, and get a file that was run and shown to match.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (
    convert.convert,
    record.record,
    verify.verify,
    run.run,
    inspect.inspect,
    check.check,
    view.view,
    edit.edit,
    bench.bench,
    doctor.doctor,
):
    app.command()(grouped(_command))


def main() -> None:
    own = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
    if "--json" not in own:
        app()
    try:
        sys.exit(app(standalone_mode=False))
    except typer.TyperException as error:  # with --json, a wrong option is an object on stdout like any other error
        sys.exit(running.fail(UsageError(error.format_message()), sys.stdout, sys.stderr, as_json=True))
