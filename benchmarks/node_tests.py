"""Lowers ONNX's own operator tests to old opsets and other targets, and holds each result to its test.

The legaliser is measured alone, with no verification behind it to turn a wrong file into a refusal.
"""

import argparse
import collections
import itertools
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

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError
from torchferry.graph import files
from torchferry.options.groups import TargetOptions
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.targets import registry
from torchferry.targets.backend import Backend
from torchferry.targets.selection import choose_backend

GOALS = {"opset:13": 0.95, "opset:11": 0.90, "opset:9": 0.75, "tf": 0.85}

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
        results = runner.run(self.feed)
        return all(
            got.shape == want.shape and got.dtype == want.dtype and _close(got, want)
            for got, want in zip((results[port.name] for port in self.model.graph.output), self.expected, strict=True)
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


def verdict(case: Case, backend: Backend, folder: Path, runner: Runner) -> tuple[str, str]:
    """Right, refused, or WRONG. A file that is invalid or does not run counts as wrong."""
    onnx.save(case.model, folder / "case.onnx")
    model = files.normalize(files.read(folder / "case.onnx"))
    try:
        backend.lower(model, True, Diagnostics())
        path = folder / f"lowered_{type(backend).__name__}"
        backend.write(model, path, files.interface(model, path), runner)
    except ConversionError as error:
        return "WRONG" if isinstance(error, RuntimeFailure) else "refused", error.message
    try:
        backend.check(path, model)
        return ("right", "") if case.passes(path, runner) else ("WRONG", "other values")
    except ConversionError as error:
        return "WRONG", error.message


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--for", dest="targets", action="append", help="as for convert; by default opsets 13, 11 and 9")
    parser.add_argument("--count", type=int, help="only so many, drawn with a fixed seed")
    parser.add_argument("--verbose", action="store_true", help="list the refused cases too")
    options = parser.parse_args()
    failed = False
    with tempfile.TemporaryDirectory() as name, Runner(registry.ONNX.runtime()) as reference:
        drawn = list(itertools.islice(cases(Path(name), reference, 0 if options.count else None), options.count))
        for target in options.targets or list(GOALS)[:3]:
            backend, count = choose_backend(TargetOptions(for_=target)), collections.Counter()
            with Runner(backend.runtime) as runner:
                for case in drawn:
                    word, reason = verdict(case, backend, Path(name), runner)
                    count[word] += 1
                    if word == "WRONG" or (word == "refused" and options.verbose):
                        print(word, target, case.name, reason[:300], flush=True)
            share = count["right"] / count.total()
            rest = f"{count['refused']} refused, {count['WRONG']} wrong"
            print(f"{target}: {count['right']} of {count.total()} right ({share:.1%}), {rest}")
            failed |= count["WRONG"] > 0 or share < GOALS.get(target, 0)
    sys.exit(failed)


if __name__ == "__main__":
    main()
