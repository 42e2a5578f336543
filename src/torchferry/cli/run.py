"""`torchferry run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from torchferry.cli import execution
from torchferry.cli.parameters import Debug, File, Json, read_request
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.job_results import Runs

_OUTPUT_HELP = "A .npz, a .npy or an image; for a folder of inputs, a folder."
_FORMAT_HELP = "The kind of the files in that folder.  [default: png for images, else npz]"


def run(
    file: File,
    output: Annotated[Path | None, Option("--output", "-o", metavar="OUT", help=_OUTPUT_HELP)] = None,
    name: Annotated[str | None, Option("--output-name", metavar="NAME", help="The one output to save.")] = None,
    suffix: Annotated[str | None, Option("--format", metavar="png|npz|...", help=_FORMAT_HELP)] = None,
    as_json: Json = False,
    debug: Debug = False,
    **flags: Any,
) -> None:
    """Run a file of any target on images or arrays. An --input may also be a folder of them."""

    def job(diagnostics: Diagnostics) -> Runs:
        from torchferry.jobs.run import SaveOptions, run

        return run(file, read_request(flags), SaveOptions(output, name, suffix), diagnostics)

    execution.run(job, as_json, debug)
