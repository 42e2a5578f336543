"""Measures the latency of our opset 11 files against our opset 18 files, in ONNX Runtime on one thread.

    python benchmarks/opset_latency.py [MODEL...]

The two files of a model are timed in alternating rounds, and the ratio is that of their medians. Exits with 1 if the
geometric mean of the ratios is above 1.15.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import cases
from judging import open_session

import torchferry

OLD_OPSET = 11
NEW_OPSET = 18
WARM_UP_ROUNDS = 2
HIGHEST_MEAN_RATIO = 1.15


def latency_ratio(case: cases.Case, folder: Path, rounds: int) -> float:
    sessions = {}
    for opset in (OLD_OPSET, NEW_OPSET):
        path = folder / f"opset{opset}.onnx"
        torchferry.convert(case.model, case.example, path, opset=opset, dynamic=case.dynamic)
        sessions[opset] = open_session(path)

    feed = {name: tensor.numpy() for name, tensor in case.example.items()}
    timings: dict[int, list[float]] = {opset: [] for opset in sessions}
    for _ in range(WARM_UP_ROUNDS + rounds):
        for opset, session in sessions.items():
            start = time.perf_counter()
            session.run(None, feed)
            timings[opset].append(time.perf_counter() - start)
    medians = {opset: statistics.median(times[WARM_UP_ROUNDS:]) for opset, times in timings.items()}
    return medians[OLD_OPSET] / medians[NEW_OPSET]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=cases.ZOO)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    ratios = []
    for name in options.names:
        try:
            with tempfile.TemporaryDirectory() as folder:
                ratio = latency_ratio(cases.load(name), Path(folder), options.rounds)
        except torchferry.ConversionError as error:
            print(f"{name:45} refused: {error.message[:100]}", flush=True)
            continue
        print(f"{name:45} {ratio:.2f}", flush=True)
        ratios.append(ratio)
    mean = statistics.geometric_mean(ratios)
    print(f"geometric mean over {len(ratios)} models: {mean:.3f}; the highest: {max(ratios):.2f}")
    return 1 if mean > HIGHEST_MEAN_RATIO else 0


if __name__ == "__main__":
    sys.exit(main())
