"""The peak memory of converting a model of 3 GB, over all its processes, as a multiple of the weights."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

WIDTH, LAYERS = 4096, 45
PROGRAM = f"""
import sys, torch, torchferry
from torch import nn
layers = [nn.Sequential(nn.Linear({WIDTH}, {WIDTH}), nn.LayerNorm({WIDTH}), nn.GELU()) for _ in range({LAYERS})]
dynamic = {{"input": {{0: "batch", 1: "length"}}}}
result = torchferry.convert(nn.Sequential(*layers), torch.randn(2, 8, {WIDTH}), sys.argv[1], dynamic=dynamic)
assert result.verified and len(result.files) == 2
"""


def main():
    with tempfile.TemporaryDirectory() as folder:
        process, peak = psutil.Popen([sys.executable, "-c", PROGRAM, Path(folder, "large.onnx")]), 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
            time.sleep(0.01)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, "the conversion")
    weights = 4 * WIDTH * WIDTH * LAYERS
    print(f"peak memory: {peak / 1e9:.1f} GB, or {(peak - 1e9) / weights:.2f} times the weights and 1 GB")


if __name__ == "__main__":
    main()
