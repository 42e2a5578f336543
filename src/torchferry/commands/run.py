"""`torchferry run`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from torchferry.commands import options as o
from torchferry.commands import running
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.job_results import Runs
from torchferry.core.request import Arguments


def run(
    file: o.File,
    images: o.Images,
    inputs: Annotated[
        o.Texts,
        Option("--input", metavar="NAME=SPEC", help="An image, a .npy, a folder of them, a shape or a literal."),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="OUT", help="A .npz, a .npy, an image, or a folder for a folder.")
    ] = None,
    name: Annotated[str | None, Option("--output-name", metavar="NAME", help="The one output to save.")] = None,
    suffix: Annotated[
        str | None, Option("--format", metavar="png|npz|...", help="For a folder.  [default: png for images, else npz]")
    ] = None,
    provider: o.Provider = None,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Run a file of any target on images or arrays."""

    def job(diagnostics: Diagnostics) -> Runs:
        from torchferry.api import inference, loading
        from torchferry.options import parsers

        def track(files: Sequence[Path]) -> Iterator[Path]:
            for done, each in enumerate(files):
                diagnostics.stage("Running", done, len(files))
                yield each

        given = Arguments(*parsers.inputs(inputs or []))
        with loading.load(file, provider=provider, image=images.settings()) as loaded:
            return inference.run(loaded, given, inference.Saving(output, name, suffix), track)

    running.run(job, as_json, debug)
