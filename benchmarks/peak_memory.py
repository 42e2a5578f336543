"""Measures the peak memory of converting a model of 3 GB, over all its processes, as a multiple of the weights.

    python benchmarks/peak_memory.py

The conversion runs in a child process, whose resident memory is polled together with that of its own children.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

WIDTH = 4096
LAYERS = 45
WEIGHT_BYTES = 4 * WIDTH * WIDTH * LAYERS
#: An allowance for what does not grow with the model: Python, torch and the runtime.
BASELINE_BYTES = 1e9
POLL_SECONDS = 0.01

PROGRAM = f"""
import sys, torch, torchferry
from torch import nn
layers = [nn.Sequential(nn.Linear({WIDTH}, {WIDTH}), nn.LayerNorm({WIDTH}), nn.GELU()) for _ in range({LAYERS})]
dynamic = {{"input": {{0: "batch", 1: "length"}}}}
result = torchferry.convert(nn.Sequential(*layers), torch.randn(2, 8, {WIDTH}), sys.argv[1], dynamic=dynamic)
assert result.verified and len(result.files) == 2
"""


def wait_and_measure(process: psutil.Popen) -> int:
    """Waits for the process to end, and returns the most bytes that it and its descendants held at once."""
    peak = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):  # A process may end while it is measured.
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(POLL_SECONDS)
    return peak


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        process = psutil.Popen([sys.executable, "-c", PROGRAM, Path(folder, "large.onnx")])
        peak = wait_and_measure(process)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, "the conversion")
    multiple = (peak - BASELINE_BYTES) / WEIGHT_BYTES
    print(f"peak memory: {peak / 1e9:.1f} GB, or {multiple:.2f} times the weights and 1 GB")


if __name__ == "__main__":
    main()
