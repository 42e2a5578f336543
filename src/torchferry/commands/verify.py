"""`torchferry verify`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from torchferry.commands import options as o
from torchferry.commands import running
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.result import Result


def verify(
    given: o.Given,
    building: o.Building,
    images: o.Images,
    file: Annotated[Path | None, Argument(metavar="FILE", help="A converted file, made by any tool.")] = None,
    model: Annotated[str | None, Argument(metavar="MODEL", help="Its model, as `convert` takes it.")] = None,
    cases: Annotated[Path | None, Option(metavar="DIR", help="Saved cases, in place of MODEL.")] = None,
    outputs: Annotated[
        Path | None, Option(metavar="GOT", help="What an engine made of them, in place of FILE.")
    ] = None,
    provider: o.Provider = None,
    channels_last: o.ChannelsLast = False,
    save_cases: o.SaveCases = None,
    report: o.Report = None,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Compare a converted file with its PyTorch model, or with saved cases."""

    def job(diagnostics: Diagnostics) -> Result:
        from torchferry.api import verifying

        choices = verifying.Choices(provider, channels_last, save_cases, cases, outputs)
        return verifying.verify(file, building.source(model), given.example(images), choices, diagnostics)

    running.run(running.reported(job, report), as_json, debug)
