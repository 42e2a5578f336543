"""Whatever happens to a worker, its caller gets a `RuntimeFailure` that says so."""

import sys

import numpy as np
import onnx
import pytest

from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.runtimes.runtime import Runtime
from torchferry.targets import registry
from torchferry.targets.onnx.runtime import ONNX_RUNTIME


def runtime_that_runs(program):
    return Runtime("It", [sys.executable, "-c", program])


def test_a_crash_is_reported_with_the_workers_last_line(tmp_path):
    runtime = runtime_that_runs("import os, sys; print('out of luck', file=sys.stderr, flush=True); os.abort()")
    with Runner(runtime) as runner, pytest.raises(RuntimeFailure, match=r"crashed.*out of luck"):
        runner.open(tmp_path / "model.onnx")


def test_a_hang_is_reported(tmp_path):
    runtime = runtime_that_runs("import time; time.sleep(600)")
    with Runner(runtime, patience=0.5) as runner, pytest.raises(RuntimeFailure, match="no answer"):
        runner.open(tmp_path / "model.onnx")


def test_the_runtimes_own_error_is_passed_on(tmp_path, real_workers):
    (tmp_path / "model.onnx").write_bytes(b"no model")
    with Runner(registry.ONNX.runtime()) as runner, pytest.raises(RuntimeFailure, match="INVALID_PROTOBUF"):
        runner.open(tmp_path / "model.onnx")


@pytest.mark.parametrize("worker_carries", [True, False])
def test_outputs_are_carried_to_the_next_run_by_the_worker_or_else_by_the_runner(tmp_path, worker_carries):
    text = """<ir_version: 8, opset_import: ["" : 18]>
        add (float[1] x, float[1] total) => (float[1] y, float[1] new) { new = Add(x, total)  y = Neg(new) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    with Runner(ONNX_RUNTIME) as runner:
        runner.open(tmp_path / "m.onnx")
        if not worker_carries:
            runner._held = {}
        runner.run_and_carry({"x": np.float32([2]), "total": np.float32([1])}, {"new": "total"})
        assert runner.run_and_carry({}, {"new": "total"}) == {"y": np.float32([-5])}
