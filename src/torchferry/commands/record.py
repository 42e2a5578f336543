"""`torchferry record`."""

import enum
from typing import Annotated

import typer

from torchferry.commands import options as o
from torchferry.commands import running
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.result import Result


class NormStats(enum.StrEnum):
    running = "running"
    input = "input"


def record(
    script: Annotated[list[str], typer.Argument(metavar="-- SCRIPT.py [ARGS]", help="What you would give to python.")],
    writing: o.Writing,
    given: o.Given,
    loading: o.Loading,
    module: Annotated[
        str | None, typer.Option(metavar="NAME", help="The class or the path of the module to convert.")
    ] = None,
    norm_stats: Annotated[
        NormStats | None, typer.Option(help="For a script in train mode: which statistics normalise.")
    ] = None,
    calls: Annotated[
        int, typer.Option(min=1, metavar="N", help="Stop the script after this many calls of its model.")
    ] = 8,
    report: o.Report = None,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Run your own inference or export script, and convert the model that it calls."""

    def job(diagnostics: Diagnostics) -> Result:
        from torchferry.api import recorded
        from torchferry.sources.script.execution import Script
        from torchferry.targets.onnx import backend as onnx_backend

        order = writing.order()
        takes_opset = isinstance(order.backend, onnx_backend.Onnx) and writing.opset is None and writing.wanted is None
        choices, keep_ops = recorded.Choices(module, norm_stats, calls, takes_opset), writing.keep_ops or []
        return recorded.record(
            Script.parse(script), choices, loading.source(None), given.example(), order, diagnostics, keep_ops
        )

    running.run(running.reported(job, report), as_json, debug)
