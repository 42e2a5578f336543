"""Counts how many of 32 architectures from torchvision, timm and transformers convert to a file that is right.

    python benchmarks/zoo.py --jobs 2
    python benchmarks/zoo.py --opset 9 torchvision:resnet18 text:bert
    python benchmarks/zoo.py --to tflite --static
    python benchmarks/zoo.py --with torch

Each model is converted from one example, with dynamic axes, and judged on other values and sizes. `cases.py` builds the
models, `judging.py` says what is right, and `sweeps.py` says when the exit status is 1.
"""

import argparse
import sys
from pathlib import Path

import cases
import judging
import sweeps
import torch


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    sweeps.add_options(parser)
    judging.add_options(parser)
    parser.add_argument("--static", action="store_true", help="fix every axis, and judge on other values only")
    options = parser.parse_args()
    conversion = judging.Conversion.from_options(options)
    torch.set_num_threads(1)  # `--jobs` shares out the cores.

    def judge(name: str, folder: Path) -> sweeps.Outcome:
        case = cases.load(name)
        if options.static:
            case = case.with_fixed_axes()
        return judging.judge(case, conversion, folder)

    sweep = "zoo_static" if options.static else "zoo"
    names = sweeps.select(cases.ZOO, options, is_usable=lambda name: True)
    passed = sweeps.run(f"{sweep}, {conversion.target}", names, judge, conversion.known_failures(sweep), options)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
