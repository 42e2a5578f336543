"""Times `torchferry batch` against a shell loop over `convert`, for twelve zoo models and three targets, on two cores.

    python benchmarks/batch.py
    python benchmarks/batch.py --models 2 --to onnx tflite

Both sides start from the same checkpoints, and run as a user's commands would, with no limit on threads. Half of the
loop runs before the batch and half after it, so that a drift in the machine's speed falls on both sides alike. The
batch is then run again, with nothing changed. The exit status is 1 if a conversion fails, or a time misses its bound.
"""

import argparse
import filecmp
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cases
import torch

from torchferry.targets import registry

#: Every second of the zoo's image models. Those are the ones that a MODEL string builds with no download.
MODELS = [name for name in cases.ZOO if not name.startswith("text:")][::2][:12]
CORES = 2
#: The batch's share of the loop's time, and the second run's share of the first's.
MOST_OF_LOOP = 0.5
MOST_OF_FIRST_RUN = 0.05


def timed(folder: Path, *words: str) -> tuple[float, dict]:
    """Runs a command, and returns its seconds and its JSON."""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    start = time.perf_counter()
    command = [sys.executable, "-m", "torchferry", *words, "--json"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return time.perf_counter() - start, json.loads(done.stdout)


def prepare(folder: Path, models: list[str], targets: list[str]) -> list[list[str]]:
    """Writes the checkpoints and the jobs file. Returns the loop's commands, each with its output last."""
    tables = []
    commands = []
    for model in models:
        case = cases.load(model)
        name = model.partition(":")[2]
        torch.save(case.model.state_dict(), folder / f"{name}.pth")
        [example] = case.example.values()
        shape = "x".join(map(str, [1, *example.shape[1:]]))
        keys = {"model": model, "weights": f"{name}.pth", "inputs": shape, "to": targets}
        keys["output"] = f"batch/{{to}}/{name}{{suffix}}"
        tables.append("[[job]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
        for target in targets:
            output = f"loop/{target}/{name}{registry.by_name(target).suffix}"
            commands.append(["convert", model, "--weights", f"{name}.pth", "--input", shape, "-o", output])
    (folder / "jobs.toml").write_text("\n".join(tables), encoding="utf-8")
    return commands


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=int, default=len(MODELS), help="take only the first few")
    parser.add_argument("--to", nargs="+", default=["onnx", "tflite", "openvino"], help="targets that have a suffix")
    options = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        commands = prepare(folder, MODELS[: options.models], options.to)
        half = len(commands) // 2
        loop = [timed(folder, *words) for words in commands[:half]]
        first_seconds, first = timed(folder, "batch", "jobs.toml", "--workers", str(CORES))
        second_seconds, second = timed(folder, "batch", "jobs.toml", "--workers", str(CORES))
        loop += [timed(folder, *words) for words in commands[half:]]

        failures = [result["error"]["message"] for _, result in loop if "error" in result]
        for report, status in ((first, "converted"), (second, "unchanged")):
            failures += [f"{job['output']}: {job['status']}" for job in report["jobs"] if job["status"] != status]
        files = [file for _, result in loop for file in result["files"]]
        relative = [Path(file).relative_to("loop") for file in files]
        equal, _, _ = filecmp.cmpfiles(folder / "loop", folder / "batch", relative, shallow=False)

    loop_seconds = sum(seconds for seconds, _ in loop)
    of_loop = first_seconds / loop_seconds
    of_first_run = second_seconds / first_seconds
    print(f"{len(commands)} conversions. Of their {len(files)} files, {len(equal)} have the same bytes on both sides.")
    print(f"the loop         {loop_seconds:7.1f} s")
    print(f"the batch        {first_seconds:7.1f} s   {of_loop:.2f} of the loop (at most {MOST_OF_LOOP})")
    print(
        f"the batch again  {second_seconds:7.1f} s   {of_first_run:.1%} of the first (at most {MOST_OF_FIRST_RUN:.0%})"
    )
    for failure in failures:
        print(f"FAILED: {failure}")
    return 1 if failures or of_loop > MOST_OF_LOOP or of_first_run > MOST_OF_FIRST_RUN else 0


if __name__ == "__main__":
    sys.exit(main())
