"""Our TFLite files against those of onnx2tf and litert-torch: time to convert, and latency in LiteRT on one thread.

Each peer is named by the Python that has it. A conversion is one process, timed from start to end. All three begin
with the same PyTorch model, which for onnx2tf means the stock exporter first. We and onnx2tf are also timed from that
exporter's file. Only our times include verification.

All files take NHWC, and their CPU time is taken in shuffled rounds. Ours is timed twice, which shows the noise.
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
    f"torchvision:{name}"
    for name in ("resnet18", "mobilenet_v3_small", "efficientnet_b0", "squeezenet1_1", "convnext_tiny")
]
GOAL = 1.03

_LOAD = "import torch; model, x = torch.load('model.pt', weights_only=False)\n"
PROGRAMS = {
    "torchferry": _LOAD + "import torchferry; torchferry.convert(model, x, 'torchferry.tflite', channels_last=True)",
    "export": _LOAD + "torch.onnx.export(model, (x,), 'model.onnx', external_data=False)",
    "onnx2tf": "import onnx2tf, shutil; onnx2tf.convert('model.onnx', output_folder_path='out', non_verbose=True)\n"
    + "shutil.copy('out/model_float32.tflite', 'onnx2tf.tflite')",
    "from_onnx": "import torchferry; torchferry.convert('model.onnx', None, 'from_onnx.tflite', channels_last=True)",
    "litert_torch": _LOAD
    + "import litert_torch; model = litert_torch.to_channel_last_io(model, args=[0]).eval()\n"
    + "litert_torch.convert(model, (x.permute(0, 2, 3, 1).contiguous(),)).export('litert_torch.tflite')",
}


def convert(python: str, tool: str, folder: Path) -> float:
    start = time.perf_counter()
    done = subprocess.run([python, "-c", PROGRAMS[tool]], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{tool} fails: {done.stderr[-1000:]}")
    return time.perf_counter() - start


def latencies(paths: dict[str, Path], x: np.ndarray, expected: np.ndarray, rounds: int) -> dict[str, float]:
    """In milliseconds, of the files that give PyTorch's values."""
    interpreters = {}
    for name, path in paths.items():
        interpreter = Interpreter(str(path), num_threads=1)
        interpreter.allocate_tensors()
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
        interpreter.invoke()
        got = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
        if np.allclose(got, expected, rtol=0, atol=1e-3 * max(1, np.abs(expected).max())):
            interpreters[name] = interpreter
        else:
            print(f"  {name} gives other values")
    timings = {name: [] for name in interpreters}
    for turn in range(rounds):
        for name, interpreter in random.Random(turn).sample(list(interpreters.items()), len(interpreters)):
            interpreter.invoke()  # brings its weights back into the cache
            start = time.thread_time()
            interpreter.invoke()
            timings[name].append(1000 * (time.thread_time() - start))
    return {name: statistics.median(each) for name, each in timings.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=MODELS)
    parser.add_argument("--onnx2tf", metavar="PYTHON", required=True)
    parser.add_argument("--litert-torch", metavar="PYTHON", required=True)
    parser.add_argument("--rounds", type=int, default=100)
    options, failed = parser.parse_args(), False
    pythons = {"onnx2tf": options.onnx2tf, "litert_torch": options.litert_torch}
    for name in options.names:
        case = cases.load(name)
        (x,) = case.samples[-1].values()
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            torch.save((case.model, x), Path(folder, "model.pt"))
            took = {tool: convert(pythons.get(tool, sys.executable), tool, Path(folder)) for tool in PROGRAMS}
            paths = {tool: Path(folder, f"{tool}.tflite") for tool in PROGRAMS if tool != "export"}
            paths["again"] = paths["torchferry"]
            times = latencies(paths, x.permute(0, 2, 3, 1).contiguous().numpy(), case.model(x).numpy(), options.rounds)
        ratio = times["torchferry"] / min(times[tool] for tool in pythons if tool in times)
        peers = took["export"] + took["onnx2tf"], took["litert_torch"]
        print(f"{name}: latency {ratio:.3f} of the better peer's")
        print("  ms:", ", ".join(f"{tool} {each:.2f}" for tool, each in times.items()))
        print(f"  s from PyTorch: ours {took['torchferry']:.1f}, onnx2tf {peers[0]:.1f}, litert_torch {peers[1]:.1f}")
        print(f"  s from ONNX: ours {took['from_onnx']:.1f}, onnx2tf {took['onnx2tf']:.1f}", flush=True)
        failed |= ratio > GOAL or took["torchferry"] > min(peers)
    sys.exit(failed)


if __name__ == "__main__":
    main()
