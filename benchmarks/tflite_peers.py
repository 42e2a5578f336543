"""Measures our TFLite files against those of onnx2tf and litert-torch: time to convert, and latency in LiteRT.

    python benchmarks/tflite_peers.py --onnx2tf PYTHON --litert-torch PYTHON [MODEL...]

Each peer is named by the Python that has it. A conversion is one process, timed from start to end. All three begin
with the same PyTorch model, which for onnx2tf means `torch.onnx.export` first. We and onnx2tf are also timed from that
exporter's file. Only our times include verification.

All files take NHWC, and their CPU time on one thread is taken in shuffled rounds. Ours is timed twice, which shows the
noise. Exits with 1 if a peer converts a model faster, or if our latency is over 1.03 of the better peer's.
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cases
import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter

MODELS = [
    "torchvision:resnet18",
    "torchvision:mobilenet_v3_small",
    "torchvision:efficientnet_b0",
    "torchvision:squeezenet1_1",
    "torchvision:convnext_tiny",
]
HIGHEST_LATENCY_RATIO = 1.03

#: They run in this order, in one folder. `export` writes model.onnx, and each of the others TOOL.tflite.
PROGRAMS = {
    "torchferry": """
import torch, torchferry
model, x = torch.load("model.pt", weights_only=False)
torchferry.convert(model, x, "torchferry.tflite", channels_last=True)
""",
    "export": """
import torch
model, x = torch.load("model.pt", weights_only=False)
torch.onnx.export(model, (x,), "model.onnx", external_data=False)
""",
    "onnx2tf": """
import onnx2tf, shutil
onnx2tf.convert("model.onnx", output_folder_path="out", non_verbose=True)
shutil.copy("out/model_float32.tflite", "onnx2tf.tflite")
""",
    "from_onnx": """
import torchferry
torchferry.convert("model.onnx", None, "from_onnx.tflite", channels_last=True)
""",
    "litert_torch": """
import torch, litert_torch
model, x = torch.load("model.pt", weights_only=False)
model = litert_torch.to_channel_last_io(model, args=[0]).eval()
litert_torch.convert(model, (x.permute(0, 2, 3, 1).contiguous(),)).export("litert_torch.tflite")
""",
}


def time_conversion(python: str, tool: str, folder: Path) -> float:
    start = time.perf_counter()
    process = subprocess.run([python, "-c", PROGRAMS[tool]], cwd=folder, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{tool} fails: {process.stderr[-1000:]}")
    return time.perf_counter() - start


def open_matching_files(paths: dict[str, Path], image: np.ndarray, expected: np.ndarray) -> dict[str, Interpreter]:
    """Returns an interpreter, with the image as its input, for each file that gives PyTorch's values."""
    interpreters = {}
    for tool, path in paths.items():
        interpreter = Interpreter(str(path), num_threads=1)
        interpreter.allocate_tensors()
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], image)
        interpreter.invoke()
        output = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
        if np.allclose(output, expected, rtol=0, atol=1e-3 * max(1, np.abs(expected).max())):
            interpreters[tool] = interpreter
        else:
            print(f"  {tool} gives other values")
    return interpreters


def median_milliseconds(interpreters: dict[str, Interpreter], rounds: int) -> dict[str, float]:
    timings: dict[str, list[float]] = {tool: [] for tool in interpreters}
    for seed in range(rounds):
        for tool in random.Random(seed).sample(list(interpreters), len(interpreters)):
            interpreters[tool].invoke()  # This brings its weights back into the cache.
            start = time.thread_time()
            interpreters[tool].invoke()
            timings[tool].append(1000 * (time.thread_time() - start))
    return {tool: statistics.median(times) for tool, times in timings.items()}


@torch.no_grad()
def measure_model(name: str, peer_pythons: dict[str, str], rounds: int) -> bool:
    """Prints the figures, and returns whether ours are good enough."""
    case = cases.load(name)
    [batch] = case.example.values()
    image = batch[:1].clone()
    with tempfile.TemporaryDirectory() as folder:
        torch.save((case.model, image), Path(folder, "model.pt"))
        seconds = {
            tool: time_conversion(peer_pythons.get(tool, sys.executable), tool, Path(folder)) for tool in PROGRAMS
        }
        paths = {tool: Path(folder, f"{tool}.tflite") for tool in PROGRAMS if tool != "export"}
        paths["again"] = paths["torchferry"]
        channels_last = image.permute(0, 2, 3, 1).contiguous().numpy()
        interpreters = open_matching_files(paths, channels_last, case.model(image).numpy())
        latencies = median_milliseconds(interpreters, rounds)

    best_peer_latency = min(latencies[tool] for tool in peer_pythons if tool in latencies)
    ratio = latencies["torchferry"] / best_peer_latency
    ours = seconds["torchferry"]
    onnx2tf = seconds["export"] + seconds["onnx2tf"]
    litert_torch = seconds["litert_torch"]
    print(f"{name}: latency {ratio:.3f} of the better peer's")
    print("  ms:", ", ".join(f"{tool} {latency:.2f}" for tool, latency in latencies.items()))
    print(f"  s from PyTorch: ours {ours:.1f}, onnx2tf {onnx2tf:.1f}, litert_torch {litert_torch:.1f}")
    print(f"  s from ONNX: ours {seconds['from_onnx']:.1f}, onnx2tf {seconds['onnx2tf']:.1f}", flush=True)
    return ratio <= HIGHEST_LATENCY_RATIO and ours <= min(onnx2tf, litert_torch)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=MODELS)
    parser.add_argument("--onnx2tf", metavar="PYTHON", required=True)
    parser.add_argument("--litert-torch", metavar="PYTHON", required=True)
    parser.add_argument("--rounds", type=int, default=100)
    options = parser.parse_args()
    peer_pythons = {"onnx2tf": options.onnx2tf, "litert_torch": options.litert_torch}
    passed = [measure_model(name, peer_pythons, options.rounds) for name in options.names]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
