"""`torchferry record`."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Argument

from torchferry.cli import execution
from torchferry.cli.parameters import Debug, Json, read_request
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.result import Result

EXAMPLES = """torchferry record -o model.onnx -- detect.py --weights w.pth
"""


def record(
    script: Annotated[list[str], Argument(metavar="-- SCRIPT.py [ARGS]", help="What you would give to python.")],
    as_json: Json = False,
    debug: Debug = False,
    **flags: Any,
) -> None:
    """Run your own inference or export script, and convert the model that it calls."""

    def job(diagnostics: Diagnostics) -> Result:
        from torchferry.jobs.record import run

        return run(script, read_request(flags), diagnostics)

    execution.run_with_report(job, flags["report"], as_json, debug)
