"""Measures a language model's folder against that of optimum-onnx: time to convert, size, and tokens per second.

    python benchmarks/against_optimum.py --optimum PYTHON [MODEL]

optimum-onnx needs an older transformers, so it is named by the Python that has it. This makes one that shares the
torch and the ONNX Runtime of `.venv`:

    .venv/bin/python -m venv ENV
    .venv/bin/python -c "import site; print(*site.getsitepackages())" > $(echo ENV/lib/*/site-packages)/shared.pth
    ENV/bin/pip install optimum-onnx accelerate

A conversion is one process, timed from start to end. Each side includes its own check of the file. Decoding is greedy,
for one sequence, and is timed from the first new token to the last, in two ways:

- Each tool's own loop on its own folder: `torchferry run`, and `ORTModelForCausalLM.generate`.
- One bare loop on both files, which take their steps in turn. That leaves out what the tools add to a step.

Exits with 1 if we take over half the time to convert, if our own loop is not 1.1 times as fast, or if the texts differ.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import huggingface_hub
import numpy as np
import onnxruntime

HIGHEST_TIME_RATIO = 0.5
LOWEST_SPEED_RATIO = 1.1
OURS = "torchferry"
THEIRS = "optimum"
PROMPT = (
    "The ferry left the harbor at six in the morning, with forty passengers and a cargo of apples on board. "
    "Halfway across the strait, the captain noticed that"
)

#: Generates once for each line that it reads, and answers with a line like that of `torchferry run --json`.
OPTIMUM_PROGRAM = """
import json, sys, time
import onnxruntime, torch, transformers
from optimum.onnxruntime import ORTModelForCausalLM

folder, prompt, count, threads = sys.argv[1:]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(threads)
torch.set_num_threads(1)  # Its threads would only compete with ONNX Runtime's.
model = ORTModelForCausalLM.from_pretrained(folder, session_options=options)
inputs = transformers.AutoTokenizer.from_pretrained(folder)(prompt, return_tensors="pt")

class Clock(list):
    def put(self, tokens):
        self.append(time.perf_counter())

    def end(self):
        del self[0]  # the prompt

for _ in sys.stdin:
    clock = Clock()
    [text] = model.generate(**inputs, max_new_tokens=int(count), do_sample=False, streamer=clock).tolist()
    speed = (len(clock) - 1) / (clock[-1] - clock[0])
    print(json.dumps({"prompt": text[: -len(clock)], "tokens": text[-len(clock) :], "tokens_per_second": speed}))
    sys.stdout.flush()
"""


def output_of(*command: object) -> str:
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"This fails: {command}\n{process.stderr[-1000:]}")
    return process.stdout


def time_conversions(source: str, folders: dict[str, Path], options: argparse.Namespace) -> dict[str, list[float]]:
    commands = {
        OURS: [
            sys.executable,
            "-m",
            "torchferry",
            "convert",
            f"hf:{source}",
            "--generate",
            "--for",
            "onnxruntime",
            "-o",
        ],
        THEIRS: [
            *(options.optimum, "-m", "optimum.commands.optimum_cli", "export", "onnx"),
            *("--model", source, "--task", "text-generation-with-past"),
        ],
    }
    seconds: dict[str, list[float]] = {tool: [] for tool in commands}
    for _ in range(options.rounds):
        for tool, command in commands.items():
            shutil.rmtree(folders[tool], ignore_errors=True)
            start = time.perf_counter()
            output_of(*command, folders[tool])
            seconds[tool].append(time.perf_counter() - start)
    return seconds


def run_own_loops(folders: dict[str, Path], options: argparse.Namespace) -> dict[str, list[dict]]:
    os.environ["TORCHFERRY_THREADS"] = str(options.threads)
    prompt = " ".join([PROMPT] * options.repeats)
    count = str(options.tokens)
    ours = [sys.executable, "-m", "torchferry", "run", folders[OURS], "--prompt", prompt, "--max-new-tokens", count]
    theirs = [options.optimum, "-c", OPTIMUM_PROGRAM, str(folders[THEIRS]), prompt, count, str(options.threads)]
    runs: dict[str, list[dict]] = {OURS: [], THEIRS: []}
    with subprocess.Popen(theirs, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as optimum:
        for _ in range(options.rounds):
            print(file=optimum.stdin, flush=True)
            runs[THEIRS].append(json.loads(optimum.stdout.readline() or sys.exit("optimum fails to generate.")))
            runs[OURS].append(json.loads(output_of(*ours, "--json")))
    return runs


def step_times(file: Path, prompt: list[int], threads: int) -> Iterator[float]:
    """Decodes greedily, and yields the seconds of each step. The first reads the prompt."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # The other file runs in between.
    session = onnxruntime.InferenceSession(file, options)
    shapes = {port.name: port.shape for port in session.get_inputs()}
    cache_names = [name for name in shapes if name.startswith("past_key_values")]
    cache = [np.zeros((1, shapes[name][1], 0, shapes[name][3]), np.float32) for name in cache_names]
    output_names = ["logits", *(name.replace("past_key_values", "present") for name in cache_names)]
    unseen = prompt
    length = len(prompt)
    while True:
        feed = dict(zip(cache_names, cache))
        feed["input_ids"] = np.array([unseen])
        feed["attention_mask"] = np.ones((1, length), np.int64)
        feed["position_ids"] = np.arange(length - len(unseen), length)[None]
        start = time.perf_counter()
        logits, *cache = session.run(output_names, {name: feed[name] for name in shapes})
        yield time.perf_counter() - start
        unseen = [logits[0, -1].argmax()]
        length += 1


def run_bare_loop(files: dict[str, Path], prompt: list[int], options: argparse.Namespace) -> dict[str, list[float]]:
    loops = [step_times(file, prompt, options.threads) for file in files.values()]
    _, *steps = [[next(loop) for loop in loops] for _ in range(options.tokens)]
    return {tool: [1 / statistics.mean(times)] for tool, times in zip(files, zip(*steps))}


def report(title: str, figures: dict[str, list[float]]) -> float:
    """Prints the medians, and returns ours over theirs."""
    ours = statistics.median(figures[OURS])
    theirs = statistics.median(figures[THEIRS])
    print(f"{title:32}{ours:12.1f}{theirs:12.1f}{ours / theirs:8.2f}", flush=True)
    return ours / theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2", help="a repo or a folder; a decoder alone")
    parser.add_argument("--optimum", required=True, metavar="PYTHON")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=256, help="how many to generate; the default is that of `run`")
    parser.add_argument("--repeats", type=int, default=1, help="of the prompt, which has about 33 tokens")
    parser.add_argument("--threads", type=int, default=1, help="of ONNX Runtime as it decodes, on both sides")
    options = parser.parse_args()
    source = options.model
    if not os.path.isdir(source):
        source = huggingface_hub.snapshot_download(source, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    # The older transformers would import TensorFlow, which optimum does not need.
    os.environ["USE_TF"] = "0"

    print(f"{options.model:32}{OURS:>12}{THEIRS:>12}{'ratio':>8}")
    with tempfile.TemporaryDirectory() as scratch:
        folders = {tool: Path(scratch, tool) for tool in (OURS, THEIRS)}
        time_ratio = report("seconds to convert", time_conversions(source, folders, options))
        files = {tool: next(folder.rglob("model.onnx")) for tool, folder in folders.items()}
        sizes = {
            tool: [each.stat().st_size for each in file.parent.glob("model.onnx*")] for tool, file in files.items()
        }
        report("megabytes", {tool: [sum(each) / 1e6] for tool, each in sizes.items()})
        runs = run_own_loops(folders, options)
        speeds = {tool: [run["tokens_per_second"] for run in each] for tool, each in runs.items()}
        speed_ratio = report("tokens per second, own loop", speeds)
        report("tokens per second, bare loop", run_bare_loop(files, runs[THEIRS][0]["prompt"], options))
    is_same_text = runs[OURS][0]["tokens"] == runs[THEIRS][0]["tokens"]
    print(f"{len(runs[OURS][0]['tokens'])} tokens, which {'are the same' if is_same_text else 'DIFFER'}")
    sys.exit(time_ratio > HIGHEST_TIME_RATIO or speed_ratio < LOWEST_SPEED_RATIO or not is_same_text)


if __name__ == "__main__":
    main()
