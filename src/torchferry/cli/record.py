"""`torchferry record`."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Argument

from torchferry.cli import execution
from torchferry.cli.parameters import Debug, Json, read_request
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.result import Result

EXAMPLES = """torchferry record -o model.onnx -- detect.py --weights w.pth
torchferry record --all -o files -- segment.py photo.jpg
"""


def record(
    script: Annotated[list[str], Argument(metavar="-- SCRIPT.py [ARGS]", help="What you would give to python.")],
    as_json: Json = False,
    debug: Debug = False,
    **flags: Any,
) -> None:
    """Run your own inference or export script, and convert the model that it calls."""

    def job(diagnostics: Diagnostics) -> Result:
        from torchferry.jobs import record, record_all

        request = read_request(flags)
        if request.script.all_models or request.model.method_names:
            return record_all.run(script, request, diagnostics)
        return record.run(script, request, diagnostics)

    execution.run_with_report(job, flags["report"], as_json, debug)
