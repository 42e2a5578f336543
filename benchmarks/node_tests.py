"""Counts how many of ONNX's own operator tests are lowered correctly to old opsets and to other targets.

    python benchmarks/node_tests.py --jobs 2
    python benchmarks/node_tests.py --for tf --sample 400
    python benchmarks/node_tests.py --for opset:9 test_hardswish

The cases are the tests that have plain tensors, are valid as opset 18, and pass as such in ONNX Runtime. Each lowered
file is run, and held to the outputs that its test expects. Lowering is measured alone, with no verification behind it
to turn a wrong file into a refusal. `sweeps.py` says when the exit status is 1.
"""

import argparse
import functools
import sys
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import sweeps
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase
from sweeps import Outcome, Verdict

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError
from torchferry.graph import files
from torchferry.options.groups import TargetOptions
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.targets import registry
from torchferry.targets.selection import choose_backend

DEFAULT_TARGETS = ["opset:13", "opset:11", "opset:9"]

#: The opset that lowering starts from, and the IR version that goes with it.
SOURCE_OPSET = 18
SOURCE_IR_VERSION = 8

#: Operator inputs that the tests feed at run time. Here they become constants, as they are in real models.
CONSTANT_INPUTS = {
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
    "ratio",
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
}


@dataclass
class NodeCase:
    """One of ONNX's tests, as a model of `SOURCE_OPSET`."""

    model: onnx.ModelProto
    feed: dict[str, np.ndarray]
    expected: list[np.ndarray]

    def passes(self, path: Path, runner: Runner) -> bool:
        """Whether the file gives the expected outputs."""
        runner.open(path)
        results = runner.run(self.feed)
        outputs = [results[port.name] for port in self.model.graph.output]
        return all(_matches(got, wanted) for got, wanted in zip(outputs, self.expected, strict=True))


def _matches(got: np.ndarray, wanted: np.ndarray) -> bool:
    if got.shape != wanted.shape or got.dtype != wanted.dtype:
        return False
    if wanted.dtype.kind != "f":
        return np.array_equal(got, wanted)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
    # ONNX's own test runner allows a relative error of 1e-3.
    return np.allclose(got, wanted, rtol=1e-3, atol=1e-5 * scale, equal_nan=True)


def select_cases(options: argparse.Namespace) -> dict[str, NodeCase]:
    with warnings.catch_warnings(action="ignore"):
        tests = {test.name: test for test in collect_testcases(None)}
    with tempfile.TemporaryDirectory() as folder, Runner(registry.ONNX.runtime()) as runner:

        @functools.cache
        def case_named(name: str) -> NodeCase | None:
            return _build_case(tests[name], Path(folder), runner)

        names = sweeps.select(tests, options, is_usable=lambda name: case_named(name) is not None)
        return {name: case_named(name) for name in names}


def _build_case(test: TestCase, folder: Path, runner: Runner) -> NodeCase | None:
    """Returns None for a test that is not a case."""
    inputs, outputs = test.data_sets[0]
    if not all(_is_plain_tensor(value) for value in (*inputs, *outputs)):
        return None
    if [entry.domain for entry in test.model.opset_import] != [""]:
        return None

    model = onnx.ModelProto()
    model.CopyFrom(test.model)
    model.opset_import[0].version = SOURCE_OPSET
    model.ir_version = SOURCE_IR_VERSION
    feed = {port.name: np.asarray(value) for port, value in zip(model.graph.input, inputs)}
    case = NodeCase(model, feed, [np.asarray(value) for value in outputs])
    path = folder / "source.onnx"
    try:
        onnx.checker.check_model(model, full_check=True)
        _make_inputs_constant(case)
        onnx.save(model, path)
        return case if case.passes(path, runner) else None
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RuntimeFailure):
        return None


def _is_plain_tensor(value: object) -> bool:
    """Whether it holds booleans or real numbers, of a dtype that NumPy itself has."""
    return isinstance(value, np.ndarray | np.generic) and value.dtype.isbuiltin == 1 and value.dtype.kind in "biuf"


def _make_inputs_constant(case: NodeCase) -> None:
    graph = case.model.graph
    ports = {port.name: port for port in graph.input}
    for node in graph.node:
        parameters = onnx.defs.get_schema(node.op_type, SOURCE_OPSET).inputs
        for name, parameter in zip(node.input, parameters):
            if parameter.name.lower() in CONSTANT_INPUTS and name in case.feed:
                graph.initializer.append(onnx.numpy_helper.from_array(case.feed.pop(name), name))
                graph.input.remove(ports[name])


@functools.cache
def _runner_for(target: str) -> Runner:
    """Each worker starts a target's runtime once. The sweep ends both together."""
    return Runner(choose_backend(TargetOptions(for_=target)).runtime)


def judge(cases: Mapping[str, NodeCase], target: str, name: str, folder: Path) -> Outcome:
    case = cases[name]
    backend = choose_backend(TargetOptions(for_=target))
    runner = _runner_for(target)
    source = folder / "source.onnx"
    lowered = folder / "lowered"
    onnx.save(case.model, source)
    model = files.normalize(files.read(source))
    try:
        backend.lower(model, imported=True, diagnostics=Diagnostics())
        backend.write(model, lowered, files.interface(model, lowered), runner)
    except RuntimeFailure as failure:  # Some runtimes write their own files, and this one rejects the lowered graph.
        return Outcome(Verdict.WRONG, failure.message)
    except ConversionError as error:
        return Outcome(Verdict.REFUSED, error.message)
    try:
        backend.check(lowered, model)
        if case.passes(lowered, runner):
            return Outcome(Verdict.RIGHT)
    except ConversionError as error:
        return Outcome(Verdict.WRONG, error.message)
    return Outcome(Verdict.WRONG, "The outputs are not those that the test expects.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    sweeps.add_options(parser)
    parser.add_argument("--for", dest="targets", action="append", help="as for convert; by default opsets 13, 11 and 9")
    options = parser.parse_args()
    cases = select_cases(options)
    status = 0
    for target in options.targets or DEFAULT_TARGETS:
        known = sweeps.known_failures("node_tests", target)
        if not sweeps.run(
            f"node_tests, {target}", list(cases), functools.partial(judge, cases, target), known, options
        ):
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
