"""`torchferry doctor`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from torchferry.commands import options as o
from torchferry.commands import running
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.core.job_results import Diagnosis
from torchferry.doctor import diagnosis, installing


def doctor(
    file: Annotated[
        Path | None, Argument(metavar="FILE", help="An ONNX file that the runtime must be able to read.")
    ] = None,
    install: Annotated[
        str | None, Option(metavar="caffe2", help="Build the environment of that runtime first.")
    ] = None,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Show what is installed, what works here, and how to mend the rest."""

    def job(diagnostics: Diagnostics) -> Diagnosis:
        if install not in (None, "caffe2"):
            raise UsageError(
                f"--install takes caffe2, not '{install}'.", hint="`doctor` gives the command for the rest."
            )
        if install:
            installing.install_caffe2(diagnostics)
        return diagnosis.diagnose(file, diagnostics)

    running.run(job, as_json, debug)
