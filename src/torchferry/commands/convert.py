"""`torchferry convert`."""

from typing import Annotated

from typer import Option

from torchferry.commands import options as o
from torchferry.commands import running
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.result import Result


def convert(
    model: o.Model,
    writing: o.Writing,
    given: o.Given,
    building: o.Building,
    images: o.Images,
    reference: Annotated[
        str | None, Option(metavar="MODEL", help="For an ONNX file: verify against this, not the original.")
    ] = None,
    dcn_mask: Annotated[
        str | None, Option(metavar="logits|probabilities", help="What a DCNv2 node's mask holds.")
    ] = None,
    report: o.Report = None,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Convert a model, and write the file once it has been shown to match."""

    def job(diagnostics: Diagnostics) -> Result:
        from torchferry.api import routing

        order, example = writing.order(), given.example(images)
        return routing.convert(
            building.source(model), example, order, diagnostics, writing.keep_ops or [], reference, dcn_mask
        )

    running.run(running.reported(job, report), as_json, debug)
