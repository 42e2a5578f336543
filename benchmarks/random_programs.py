"""Counts how many random programs of views, writes, size arithmetic and branches convert to a file that is right.

    python benchmarks/random_programs.py --count 2000 --jobs 2

tests/programs.py writes a program for each seed, and judges its file against PyTorch. Exits with 1 if any is wrong or
crashes. Refusals are only counted, because any range of seeds may be asked for.
"""

import argparse
import sys
from pathlib import Path

import sweeps
from sweeps import Outcome, Verdict

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import programs


def judge(seed: str, folder: Path) -> Outcome:
    try:
        text = programs.outcome(int(seed), folder)
    except AssertionError as error:
        return Outcome(Verdict.WRONG, str(error))
    if text == "right":
        return Outcome(Verdict.RIGHT)
    return Outcome(Verdict.REFUSED, text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    sweeps.add_run_options(parser)
    options = parser.parse_args()
    seeds = [str(seed) for seed in range(options.first, options.first + options.count)]
    verdicts = set(sweeps.measure("random programs", seeds, judge, options).values())
    return 1 if verdicts & {Verdict.WRONG, Verdict.CRASHED} else 0


if __name__ == "__main__":
    sys.exit(main())
