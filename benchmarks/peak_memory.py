"""Measures the peak memory of converting a large model, over all its processes, as a multiple of the weights.

    python benchmarks/peak_memory.py                            # a model of 3 GB, from Python
    python benchmarks/peak_memory.py --layers 15 python norms llama checkpoint mapped onnx

The conversion runs in a child process, whose resident memory is polled together with that of its own children. That
includes the pages of mapped files, which the system can take back at any time. The second figure leaves those out.

    python       Linear layers, converted from Python. With up to 30 layers, the weights are inside the ONNX file.
    norms        the same with a batch norm after each layer, which is folded into new weights
    llama        a Llama with layers of the same size, whose projections the passes merge into new weights
    checkpoint   the first model, from the command line with --weights
    mapped       the first model from Python, with weights that are mapped from a file, as transformers leaves them
    onnx         the first model's ONNX file, converted again
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

WIDTH = 4096
LAYERS = 45
#: An allowance for what does not grow with the model: Python, torch and the runtime.
BASELINE_BYTES = 1e9
POLL_SECONDS = 0.01

SOURCE = """
import torch, torchferry
from torch import nn

def layers():
    layers = [nn.Sequential(nn.Linear({width}, {width}), nn.LayerNorm({width}), nn.GELU()) for _ in range({layers})]
    return nn.Sequential(*layers)

def convert(model, path):
    dynamic = {{"input": {{0: "batch", 1: "length"}}}}
    result = torchferry.convert(model, torch.randn(2, 8, {width}), path, dynamic=dynamic)
    assert result.verified and len(result.files) == {files}

def convert_norms():
    layers = [nn.Sequential(nn.Linear({width}, {width}), nn.BatchNorm1d({width}), nn.GELU()) for _ in range({layers})]
    assert torchferry.convert(nn.Sequential(*layers).eval(), torch.randn(16, {width}), "out.onnx").verified

def convert_llama():
    import transformers
    sizes = dict(hidden_size={width} // 4, intermediate_size={width}, num_attention_heads=16, vocab_size=256)
    model = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers={layers}, use_cache=False, **sizes))
    example = {{"input_ids": torch.randint(256, (1, 8))}}
    assert torchferry.convert(model.eval(), example, "out.onnx", dynamic={{"input_ids": {{1: "length"}}}}).verified

def mapped():
    with torch.device("meta"):
        model = layers()
    model.load_state_dict(torch.load("weights.pt", mmap=True), assign=True)
    return model
"""


class Case(NamedTuple):
    """The arguments of Python for the conversion, and the code that makes the file which that needs."""

    arguments: list[str]
    needs: tuple[str, str] | None = None


def _code(statement: str) -> list[str]:
    return ["-c", f"from large import *; {statement}"]


CHECKPOINT = ("weights.pt", "torch.save(layers().state_dict(), 'weights.pt')")
ONNX_FILE = ("large.onnx", "convert(layers(), 'large.onnx')")
COMMAND = ["-m", "torchferry", "convert", "-o", "out.onnx", "--input", f"input=2x8x{WIDTH}"]
CASES = {
    "python": Case(_code(ONNX_FILE[1])),
    "norms": Case(_code("convert_norms()")),
    "llama": Case(_code("convert_llama()")),
    "checkpoint": Case([*COMMAND, "large.py:layers", "--weights", "weights.pt"], CHECKPOINT),
    "mapped": Case(_code("convert(mapped(), 'out.onnx')"), CHECKPOINT),
    "onnx": Case([*COMMAND, "large.onnx"], ONNX_FILE),
}


class Peak(NamedTuple):
    resident: int
    #: Without the pages of files. Only Linux tells those apart.
    private: int


def wait_and_measure(process: psutil.Popen) -> Peak:
    """Waits for the process to end, and returns the most bytes that it and its descendants held at once."""
    peak = Peak(0, 0)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):  # A process may end while it is measured.
            family = [member.memory_info() for member in (process, *process.children(recursive=True))]
            resident = sum(member.rss for member in family)
            from_files = sum(getattr(member, "shared", 0) for member in family)
            peak = Peak(max(peak.resident, resident), max(peak.private, resident - from_files))
        time.sleep(POLL_SECONDS)
    return peak


def measure(case: Case, folder: Path) -> Peak:
    if case.needs is not None and not (folder / case.needs[0]).exists():
        subprocess.run([sys.executable, *_code(case.needs[1])], cwd=folder, check=True)
    process = psutil.Popen([sys.executable, *case.arguments], cwd=folder, stdout=subprocess.DEVNULL)
    peak = wait_and_measure(process)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, "the conversion")
    return peak


def main(names: Sequence[str] = ("python",), layers: int = LAYERS) -> None:
    weight_bytes = 4 * WIDTH * WIDTH * layers
    with tempfile.TemporaryDirectory() as folder:
        source = SOURCE.format(width=WIDTH, layers=layers, files=2 if layers > 30 else 1)
        Path(folder, "large.py").write_text(source)
        for name in names:
            peak = measure(CASES[name], Path(folder))
            resident, private = [(each - BASELINE_BYTES) / weight_bytes for each in peak]
            print(
                f"peak memory, {name}: {peak.resident / 1e9:.2f} GB, or {resident:.2f} times the weights and 1 GB "
                f"({private:.2f} without the pages of files)",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["python"], help=", ".join(CASES))
    parser.add_argument("--layers", type=int, default=LAYERS, help="of 67 MB each")
    options = parser.parse_args()
    main(options.names, options.layers)
