"""Measures the seconds that a model with 400 MB of weights takes to become a SavedModel.

    python benchmarks/saved_model_time.py

The time includes starting TensorFlow and verifying. It is given in all, and for each kind of request to TensorFlow.
"""

import argparse
import collections
import os
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

import torchferry
from torchferry.runtimes.runner import Runner

WIDTH = 2048
LAYERS = 24


def main(layers: int = LAYERS) -> None:
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()) for _ in range(layers)]
    model = nn.Sequential(*blocks).eval()
    seconds = collections.defaultdict(float)
    request = Runner._request

    def timed_request(runner: Runner, header: dict[str, Any], *args: Any) -> Any:
        start = time.perf_counter()
        reply = request(runner, header, *args)
        seconds[next(iter(header), "run")] += time.perf_counter() - start
        return reply

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Runner, "_request", timed_request):
        before = os.times()
        dynamic = {"input": {0: "batch"}}
        result = torchferry.convert(model, torch.randn(2, WIDTH), Path(folder, "model"), to="tf", dynamic=dynamic)
        after = os.times()
    assert result.verified
    on_cpu = sum(after[:4]) - sum(before[:4])
    parts = ", ".join(f"{kind} {value:.1f} s" for kind, value in seconds.items())
    megabytes = 4 * WIDTH * WIDTH * layers / 1e6
    print(f"SavedModel of {megabytes:.0f} MB: {after.elapsed - before.elapsed:.1f} s ({parts}), {on_cpu:.1f} s of CPU")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=LAYERS, help="of 17 MB each")
    main(parser.parse_args().layers)
