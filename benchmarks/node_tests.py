"""Lowers ONNX's own operator tests to old opsets, and runs each result against the test's expected outputs.

The legaliser is measured alone, with no verification behind it to turn a wrong file into a refusal.
"""

import argparse
import collections
import random
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from torchferry.core.errors import ConversionError
from torchferry.graph import files
from torchferry.lower import Target, legalise
from torchferry.runners.runner import Runner, RuntimeFailure
from torchferry.targets import onnx as target

GOALS = {13: 0.95, 11: 0.90, 9: 0.75}

#: Axes, sizes and scales are given as constants, as they are in real models.
SETTINGS = {
    "axes",
    "axis",
    "block_shape",
    "depth",
    "dft_length",
    "ends",
    "frame_length",
    "frame_step",
    "image_shape",
    "k",
    "pads",
    "repeats",
    "roi",
    "scales",
    "shape",
    "size",
    "sizes",
    "split",
    "starts",
    "steps",
    "training_mode",
    "ratio",
}


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    feed: dict[str, np.ndarray]
    expected: list[np.ndarray]

    def passes(self, path: Path, runner: Runner) -> bool:
        runner.open(path)
        return all(
            got.shape == want.shape and got.dtype == want.dtype and _close(got, want)
            for got, want in zip(runner.run(self.feed).values(), self.expected, strict=True)
        )


def _close(got: np.ndarray, want: np.ndarray) -> bool:
    if want.dtype.kind != "f":
        return np.array_equal(got, want)
    return np.allclose(
        got, want, rtol=1e-3, atol=1e-5 * max(1, np.abs(want[np.isfinite(want)]).max(initial=0)), equal_nan=True
    )


def cases(folder: Path, runner: Runner, seed: int | None = None) -> Iterator[Case]:
    """Those with plain tensors that are valid as opset 18 and pass there."""
    with warnings.catch_warnings(action="ignore"):
        tests = list(load_model_tests(kind="node"))
    if seed is not None:
        random.Random(seed).shuffle(tests)
    for test in tests:
        inputs, outputs = test.data_sets[0]
        if not all(
            isinstance(each, np.ndarray | np.generic) and each.dtype.isbuiltin == 1 and each.dtype.kind in "biuf"
            for each in (*inputs, *outputs)
        ):
            continue
        model = onnx.ModelProto.FromString(test.model.SerializeToString())
        case = Case(
            test.name,
            model,
            {port.name: np.asarray(x) for port, x in zip(model.graph.input, inputs)},
            list(map(np.asarray, outputs)),
        )
        if [entry.domain for entry in model.opset_import] != [""]:
            continue
        model.opset_import[0].version, model.ir_version = 18, 8
        try:
            onnx.checker.check_model(model, full_check=True)
            _fix_settings(case)
            onnx.save(model, folder / "case.onnx")
            if case.passes(folder / "case.onnx", runner):
                yield case
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RuntimeFailure):
            continue


def _fix_settings(case: Case) -> None:
    graph = case.model.graph
    for node in graph.node:
        for name, formal in zip(node.input, onnx.defs.get_schema(node.op_type, 18).inputs):
            if formal.name.lower() in SETTINGS and name in case.feed:
                graph.initializer.append(onnx.numpy_helper.from_array(case.feed.pop(name), name))
                graph.input.remove(next(port for port in graph.input if port.name == name))


def verdict(case: Case, opset: int, folder: Path, runner: Runner) -> tuple[str, str]:
    """Right, refused, or WRONG. A file that is invalid or does not run counts as wrong."""
    onnx.save(case.model, folder / "case.onnx")
    model = files.prepared(files.read(folder / "case.onnx"))
    try:
        legalise(model, Target(opset), imported=True)
    except ConversionError as error:
        return "refused", error.message
    target.write(model, folder / "lowered.onnx")
    try:
        target.check(folder / "lowered.onnx")
        return ("right", "") if case.passes(folder / "lowered.onnx", runner) else ("WRONG", "other values")
    except ConversionError as error:
        return "WRONG", error.message


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--opset", type=int, action="append", help="by default 13, 11 and 9")
    parser.add_argument("--verbose", action="store_true", help="list the refused cases too")
    options = parser.parse_args()
    counts = {opset: collections.Counter() for opset in options.opset or GOALS}
    with tempfile.TemporaryDirectory() as name, Runner() as runner:
        for case in cases(Path(name), runner):
            for opset, count in counts.items():
                word, reason = verdict(case, opset, Path(name), runner)
                count[word] += 1
                if word == "WRONG" or (word == "refused" and options.verbose):
                    print(word, opset, case.name, reason[:300], flush=True)
    for opset, count in counts.items():
        print(
            f"opset {opset}: {count['right']} of {count.total()} right "
            f"({count['right'] / count.total():.1%}), {count['refused']} refused, {count['WRONG']} wrong"
        )
    sys.exit(
        any(count["WRONG"] or count["right"] < GOALS.get(opset, 0) * count.total() for opset, count in counts.items())
    )


if __name__ == "__main__":
    main()
