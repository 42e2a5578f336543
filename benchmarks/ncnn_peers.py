"""Times our ncnn files against those of pnnx, ncnn's own converter, on torchvision models.

    pip install --no-deps pnnx
    python benchmarks/ncnn_peers.py [MODEL...]

Both files have float32 weights, and run in turns on one thread with ncnn's default kernels. The ratio is the median
over the rounds of our time divided by pnnx's. The exit status is 1 if a ratio, rounded to two places, is above 1.
"""

import argparse
import importlib.util
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import ncnn
import numpy as np
import torch
import torchvision

import torchferry

MODELS = ["resnet18", "resnet50", "mobilenet_v3_small", "efficientnet_b0", "convnext_tiny"]
SHAPE = (1, 3, 224, 224)


def with_pnnx(model, x, folder):
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated, and is what pnnx reads.
        torch.jit.trace(model, x).save(folder / "peer.pt")
    program = Path(importlib.util.find_spec("pnnx").origin).with_name("pnnx")
    shape = ",".join(map(str, SHAPE))
    subprocess.run([program, "peer.pt", f"inputshape=[{shape}]", "fp16=0"], cwd=folder, check=True, capture_output=True)
    return folder / "peer.ncnn.param"


def load(path):
    """Returns a function from one image to the output."""
    net = ncnn.Net()
    net.opt.num_threads = 1
    net.opt.use_vulkan_compute = False
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.opt.use_bf16_storage = False
    if net.load_param(str(path)) or net.load_model(str(path.with_suffix(".bin"))):
        sys.exit(f"ncnn cannot load {path.name}")

    def run(image):
        with net.create_extractor() as extractor:
            extractor.input(net.input_names()[0], ncnn.Mat(image).clone())
            return np.array(extractor.extract(net.output_names()[0])[1])

    return run


def seconds(run, image):
    start = time.perf_counter()
    run(image)
    return time.perf_counter() - start


def compare(name, rounds):
    """Prints a row of the table, and returns the ratio."""
    torch.manual_seed(0)
    model = torchvision.models.get_model(name, weights=None).eval()
    x = torch.randn(SHAPE)
    with torch.no_grad():
        expected = model(x)[0].numpy()
    with tempfile.TemporaryDirectory() as folder:
        torchferry.convert(model, x, Path(folder, "ours.param"))
        runs = {"ours": load(Path(folder, "ours.param")), "pnnx": load(with_pnnx(model, x, Path(folder)))}
    image = x[0].numpy()
    for run in runs.values():
        np.testing.assert_allclose(run(image), expected, atol=1e-3 * np.abs(expected).max())

    times = {side: [] for side in runs}
    for index in range(rounds):
        for side in sorted(runs, reverse=index % 2 == 1):
            times[side].append(seconds(runs[side], image))
    ratio = statistics.median(ours / theirs for ours, theirs in zip(times["ours"], times["pnnx"]))
    milliseconds = [f"{1000 * statistics.median(each):.1f}" for each in times.values()]
    print(f"| {name} | {' | '.join(milliseconds)} | {ratio:.3f} |", flush=True)
    return ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--rounds", type=int, default=100)
    options = parser.parse_args()
    print("| model | ours, ms | pnnx, ms | ratio |\n|---|---|---|---|")
    ratios = [compare(name, options.rounds) for name in options.models]
    sys.exit(round(max(ratios), 2) > 1)


if __name__ == "__main__":
    main()
