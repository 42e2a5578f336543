"""The latency of our opset 11 files against our opset 18 files, in ONNX Runtime on one thread.

Both files of a model are timed in alternating rounds, and the ratio is that of their medians. Exits with 1 if the
geometric mean is above 1.15.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import cases

import torchferry

OPSETS = (11, 18)


def ratio(case: cases.Case, folder: Path, rounds: int) -> float:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    paths = [
        torchferry.convert(case.model, case.samples[0], folder / f"{n}.onnx", opset=n, dynamic=case.dynamic).files[0]
        for n in OPSETS
    ]
    timings = {onnxruntime.InferenceSession(path, options): [] for path in paths}
    feed = {name: tensor.numpy() for name, tensor in case.samples[0].items()}
    for _ in range(2 + rounds):
        for session, seconds in timings.items():
            start = time.perf_counter()
            session.run(None, feed)
            seconds.append(time.perf_counter() - start)
    old, new = (statistics.median(seconds[2:]) for seconds in timings.values())
    return old / new


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=cases.ZOO)
    parser.add_argument("--rounds", type=int, default=15)
    options, ratios = parser.parse_args(), []
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            try:
                ratios.append(ratio(cases.load(name), Path(folder), options.rounds))
                print(f"{name:45} {ratios[-1]:.2f}", flush=True)
            except torchferry.ConversionError as error:
                print(f"{name:45} refused: {error.message[:100]}", flush=True)
    mean = statistics.geometric_mean(ratios)
    print(f"geometric mean over {len(ratios)} models: {mean:.3f}; the highest: {max(ratios):.2f}")
    sys.exit(mean > 1.15)


if __name__ == "__main__":
    main()
