"""Converting ResNet-18 with dynamic axes, verification included, against `torch.onnx.export` alone.

Each timing is the first conversion in a process of its own, as a user meets it. Exits with 1 if we are slower.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONVERTERS = ("torchferry", "torch.onnx.export")


def once(converter: str) -> float:
    import torch
    import torchvision

    model, example = torchvision.models.resnet18().eval(), torch.randn(2, 3, 224, 224)
    axes = {0: "batch", 2: "height", 3: "width"}
    with tempfile.TemporaryDirectory() as folder:
        path, start = Path(folder, "model.onnx"), time.perf_counter()
        if converter == "torchferry":
            import torchferry

            assert torchferry.convert(model, example, path, dynamic={"x": axes}).verified
        else:
            torch.onnx.export(model, (example,), path, dynamic_shapes={"x": axes}, opset_version=18, verbose=False)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--once", choices=CONVERTERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.once:
        print(once(options.once))
        return
    seconds: dict[str, list[float]] = {converter: [] for converter in CONVERTERS}
    for _ in range(options.rounds):
        for converter, timings in seconds.items():
            done = subprocess.run(
                [sys.executable, __file__, "--once", converter], capture_output=True, text=True, check=True
            )
            timings.append(float(done.stdout.split()[-1]))
    for converter, timings in seconds.items():
        print(
            f"{converter:18} median {statistics.median(timings):.2f} s, from {min(timings):.2f} to {max(timings):.2f}"
        )
    ours, theirs = map(statistics.median, seconds.values())
    print(f"ratio {ours / theirs:.2f}")
    sys.exit(ours > theirs)


if __name__ == "__main__":
    main()
