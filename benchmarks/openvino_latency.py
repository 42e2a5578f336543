"""Measures the latency of our OpenVINO files against those of `openvino.convert_model`, in float32 on one thread.

    python benchmarks/openvino_latency.py [MODEL...]

Both start from the same PyTorch model, with a batch of one and fixed sizes. The files take turns in shuffled rounds,
and the ratio is the median over the rounds. The peer's file is loaded twice, which shows the noise. Exits with 1 if the
geometric mean of the ratios is above 1.0 by more than that noise.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import cases
import numpy as np

import torchferry
from torchferry.targets.openvino.library import openvino

MODELS = [
    "torchvision:resnet18",
    "torchvision:mobilenet_v3_small",
    "torchvision:efficientnet_b0",
    "torchvision:squeezenet1_1",
    "torchvision:convnext_tiny",
]
SETTINGS = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
WARM_UP_ROUNDS = 3


def latency_ratios(case: cases.Case, folder: Path, rounds: int) -> tuple[float, float]:
    """Returns our time over the peer's, and that of the peer's second copy over its first."""
    [example] = case.example.values()
    x = example[:1]
    torchferry.convert(case.model, x, folder / "ours.xml")
    peer = openvino.convert_model(case.model, example_input=x, input=list(x.shape))
    openvino.save_model(peer, folder / "peer.xml", compress_to_fp16=False)

    core = openvino.Core()
    paths = {"ours": folder / "ours.xml", "peer": folder / "peer.xml", "peer again": folder / "peer.xml"}
    requests = {name: core.compile_model(path, "CPU", SETTINGS).create_infer_request() for name, path in paths.items()}
    times: dict[str, list[float]] = {name: [] for name in requests}
    shuffler = random.Random(0)
    for _ in range(WARM_UP_ROUNDS + rounds):
        for name in shuffler.sample(list(requests), len(requests)):
            start = time.process_time()
            requests[name].infer([x.numpy()], share_inputs=True)
            times[name].append(time.process_time() - start)

    def against_peer(name: str) -> float:
        return float(np.median(np.divide(times[name], times["peer"])[WARM_UP_ROUNDS:]))

    return against_peer("ours"), against_peer("peer again")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=MODELS)
    parser.add_argument("--rounds", type=int, default=100)
    options = parser.parse_args()
    ratios = []
    noises = []
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            ratio, self_ratio = latency_ratios(cases.load(name), Path(folder), options.rounds)
        print(f"{name:35} {ratio:.3f}    the peer against itself: {self_ratio:.3f}", flush=True)
        ratios.append(ratio)
        noises.append(abs(self_ratio - 1))
    mean = statistics.geometric_mean(ratios)
    noise = statistics.mean(noises)
    print(f"geometric mean over {len(ratios)} models: {mean:.3f}, with a noise of {noise:.3f}")
    return 1 if mean > 1 + noise else 0


if __name__ == "__main__":
    sys.exit(main())
