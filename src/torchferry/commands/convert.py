"""`torchferry convert`."""

from typing import Annotated

from typer import Option

from torchferry.commands import options as o
from torchferry.commands import running
from torchferry.core.result import Journal, Result


def convert(
    model: o.Model,
    output: o.Output,
    inputs: o.Inputs = None,
    dynamic: o.Dynamic = None,
    ranges: o.Ranges = None,
    samples: o.Samples = None,
    args: o.Args = None,
    weights: o.Weights = None,
    weights_key: o.WeightsKey = None,
    load_with: o.LoadWith = None,
    trust_pickle: o.TrustPickle = False,
    paths: o.Paths = None,
    to: o.To = None,
    opset: o.Opset = None,
    input_names: o.InputNames = None,
    output_names: o.OutputNames = None,
    plugins: o.Plugins = None,
    keep_ops: o.KeepOps = None,
    accept_limits: o.AcceptLimits = False,
    keep_unverified: o.KeepUnverified = False,
    wanted: o.For = None,
    channels_last: o.ChannelsLast = False,
    reference: Annotated[
        str | None, Option(metavar="MODEL", help="For an ONNX file: verify against this, not the original.")
    ] = None,
    dcn_mask: Annotated[
        str | None, Option(metavar="logits|probabilities", help="What a DCNv2 node's mask holds.")
    ] = None,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Convert a model, and write the file once it has been shown to match."""

    def job(journal: Journal) -> Result:
        from torchferry.api import routing
        from torchferry.pipeline import Order
        from torchferry.targets import choosing

        backend = choosing.choose(output, to, opset, wanted, channels_last)
        example = o.example(inputs, dynamic, ranges, samples, input_names, output_names)
        source = o.source(model, args, weights, weights_key, load_with, trust_pickle, paths, plugins)
        order = Order(output, backend, accept_limits, keep_unverified)
        return routing.convert(source, example, order, journal, keep_ops or [], reference, dcn_mask)

    running.run(job, as_json, debug)
