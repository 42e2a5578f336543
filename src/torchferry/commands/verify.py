"""`torchferry verify`."""

from torchferry.commands import options as o
from torchferry.commands import running
from torchferry.core.result import Journal, Result


def verify(
    file: o.File,
    model: o.Model,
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
    input_names: o.InputNames = None,
    output_names: o.OutputNames = None,
    plugins: o.Plugins = None,
    channels_last: o.ChannelsLast = False,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Compare a converted file with its PyTorch model."""

    def job(journal: Journal) -> Result:
        example = o.example(inputs, dynamic, ranges, samples, input_names, output_names)
        source = o.source(model, args, weights, weights_key, load_with, trust_pickle, paths, plugins)
        from torchferry.api import jobs

        return jobs.verify(file, source, example, journal, channels_last)

    running.run(job, as_json, debug)
