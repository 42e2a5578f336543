"""Measures how the time to convert grows with the number of layers. Ten times the layers should take ten times as long.

    python benchmarks/depth.py
    python benchmarks/depth.py --rounds 1 data

The models are a Llama, and two stacks in which every block has a branch of its own: on a size, or on the data. Each
round converts the shallow model and the deep one, and the figure is the ratio of the median times.
"""

import argparse
import gc
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import cases
import torch
from torch import nn

import torchferry

SHALLOW = 20
DEEP = 200
ROUNDS = 3
WIDTH = 16


class Block(nn.Module):
    """Takes one of two layers, by a test that no other block makes."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index
        self.first = nn.Linear(WIDTH, WIDTH)
        self.second = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.takes_first(x):
            return self.norm(x + self.first(x).relu())
        return self.norm(x + self.second(x).tanh())


class SizeBlock(Block):
    def takes_first(self, x: torch.Tensor) -> bool:
        return x.shape[1] > self.index + 4


class DataBlock(Block):
    def takes_first(self, x: torch.Tensor) -> torch.Tensor:
        return x[0, 0, self.index % WIDTH] > 0


def stack_of(block: type[Block], layers: int) -> cases.Case:
    model = nn.Sequential(*map(block, range(layers))).eval()
    return cases.Case(model, [{"input": torch.randn(2, 8, WIDTH)}], {"input": {0: "batch", 1: "length"}})


MODELS: dict[str, Callable[[int], cases.Case]] = {
    "llama": lambda layers: cases.text_case("llama", layers),
    "size": lambda layers: stack_of(SizeBlock, layers),
    "data": lambda layers: stack_of(DataBlock, layers),
}


def seconds_to_convert(name: str, layers: int) -> float:
    torch.manual_seed(0)
    case = MODELS[name](layers)
    with tempfile.TemporaryDirectory() as folder:
        gc.collect()
        start = time.perf_counter()
        result = torchferry.convert(case.model, case.example, Path(folder, "model.onnx"), dynamic=case.dynamic)
        seconds = time.perf_counter() - start
    assert result.verified
    return seconds


def main(names: Sequence[str] = tuple(MODELS), rounds: int = ROUNDS) -> None:
    for name in names:
        seconds_to_convert(name, 2)  # for the imports
        times = [(seconds_to_convert(name, SHALLOW), seconds_to_convert(name, DEEP)) for _ in range(rounds)]
        shallow, deep = map(statistics.median, zip(*times))
        print(f"{name}, {DEEP} layers against {SHALLOW}: {deep / shallow:.1f} ({deep:.1f} s and {shallow:.2f} s)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    options = parser.parse_args()
    main(options.names, options.rounds)
