"""Whatever happens to a worker, its caller gets a `RuntimeFailure` that says so."""

import sys

import pytest

from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.runtimes.runtime import Runtime
from torchferry.targets import registry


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
