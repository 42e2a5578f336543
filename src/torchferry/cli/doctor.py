"""`torchferry doctor`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from torchferry.cli import execution
from torchferry.cli.parameters import Debug, Json
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.job_results import Diagnosis

_FILE_HELP = "An ONNX file that the runtime must be able to read."
_INSTALL_HELP = "First build the environment of this target's runtime: caffe2 or web."


def doctor(
    file: Annotated[Path | None, Argument(metavar="FILE", help=_FILE_HELP)] = None,
    install: Annotated[str | None, Option(metavar="TARGET", help=_INSTALL_HELP)] = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Show what is installed, what works here, and how to mend the rest."""

    def job(diagnostics: Diagnostics) -> Diagnosis:
        from torchferry.jobs.doctor import diagnosis

        if install is not None:
            diagnosis.install(install, diagnostics)
        return diagnosis.diagnose(file, diagnostics)

    execution.run(job, as_json, debug)
