"""`torchferry record`."""

import enum
from typing import Annotated

import typer

from torchferry.commands import options as o
from torchferry.commands import running
from torchferry.core.result import Journal, Result


class NormStats(enum.StrEnum):
    running = "running"
    input = "input"


def record(
    script: Annotated[list[str], typer.Argument(metavar="-- SCRIPT.py [ARGS]", help="What you would give to python.")],
    output: o.Output,
    module: Annotated[
        str | None, typer.Option(metavar="NAME", help="The class or the path of the module to convert.")
    ] = None,
    norm_stats: Annotated[
        NormStats | None, typer.Option(help="For a script in train mode: which statistics normalise.")
    ] = None,
    calls: Annotated[
        int, typer.Option(min=1, metavar="N", help="Stop the script after this many calls of its model.")
    ] = 8,
    inputs: o.Inputs = None,
    dynamic: o.Dynamic = None,
    ranges: o.Ranges = None,
    samples: o.Samples = None,
    weights: o.Weights = None,
    weights_key: o.WeightsKey = None,
    load_with: o.LoadWith = None,
    trust_pickle: o.TrustPickle = False,
    paths: o.Paths = None,
    to: o.To = None,
    opset: o.Opset = None,
    wanted: o.For = None,
    channels_last: o.ChannelsLast = False,
    input_names: o.InputNames = None,
    output_names: o.OutputNames = None,
    plugins: o.Plugins = None,
    keep_ops: o.KeepOps = None,
    accept_limits: o.AcceptLimits = False,
    keep_unverified: o.KeepUnverified = False,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Run your own inference or export script, and convert the model that it calls."""

    def job(journal: Journal) -> Result:
        from torchferry.api import recorded
        from torchferry.pipeline import Order
        from torchferry.sources.scripts import Script
        from torchferry.targets import choosing, onnx

        backend = choosing.choose(output, to, opset, wanted, channels_last)
        takes_opset = isinstance(backend, onnx.Onnx) and opset is None and wanted is None
        return recorded.record(
            Script.parse(script),
            recorded.Choices(module, norm_stats, calls, takes_opset),
            o.source(None, None, weights, weights_key, load_with, trust_pickle, paths, plugins),
            o.example(inputs, dynamic, ranges, samples, input_names, output_names),
            Order(output, backend, accept_limits, keep_unverified),
            journal,
            keep_ops or [],
        )

    running.run(job, as_json, debug)
