"""Counts how many random programs of views, writes, size arithmetic and branches convert to a file that is right.

    python benchmarks/random_programs.py --count 8000 --jobs 2
    python benchmarks/random_programs.py --first 8000 --count 1500 --opset 11
    python benchmarks/random_programs.py --first 9500 --count 500 --to tflite

tests/programs.py writes a program for each seed, and judges its file against PyTorch. Exits with 1 if any is wrong or
crashes. Refusals are only counted, because any range of seeds may be asked for.
"""

import argparse
import functools
import sys
from pathlib import Path

import sweeps
import torch
from sweeps import Outcome, Verdict

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import processes
import programs


def judge(seed: str, folder: Path, to: str, opset: int | None) -> Outcome:
    try:
        text = programs.outcome(int(seed), folder, to, opset)
    except AssertionError as error:
        return Outcome(Verdict.WRONG, str(error))
    if text == "right":
        return Outcome(Verdict.RIGHT)
    return Outcome(Verdict.REFUSED, text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--to", choices=["onnx", "tflite"], default="onnx")
    parser.add_argument("--opset", type=int)
    sweeps.add_run_options(parser)
    options = parser.parse_args()
    seeds = [str(seed) for seed in range(options.first, options.first + options.count)]
    torch.set_num_threads(1)
    judge_for_target = functools.partial(judge, to=options.to, opset=options.opset)
    with processes.fork_servers():  # Importing the runtime anew for each program would take a third of the time.
        processes.fork_workers()
        verdicts = set(sweeps.measure("random programs", seeds, judge_for_target, options).values())
    return 1 if verdicts & {Verdict.WRONG, Verdict.CRASHED} else 0


if __name__ == "__main__":
    sys.exit(main())
