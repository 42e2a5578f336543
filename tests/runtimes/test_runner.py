import sys

import pytest

from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.runtimes.runtime import Runtime
from torchferry.targets import registry


def test_a_crash_is_a_message(tmp_path):
    worker = [sys.executable, "-c", "import os, sys; print('out of luck', file=sys.stderr, flush=True); os.abort()"]
    with Runner(Runtime("It", worker)) as runner, pytest.raises(RuntimeFailure, match=r"crashed.*out of luck"):
        runner.open(tmp_path / "model.onnx")


def test_a_hang_is_a_message(tmp_path):
    worker = [sys.executable, "-c", "import time; time.sleep(600)"]
    with Runner(Runtime("It", worker), patience=0.5) as runner, pytest.raises(RuntimeFailure, match="no answer"):
        runner.open(tmp_path / "model.onnx")


def test_the_runtimes_own_error_is_passed_on(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"no model")
    with Runner(registry.ONNX.runtime()) as runner, pytest.raises(RuntimeFailure, match="INVALID_PROTOBUF"):
        runner.open(tmp_path / "model.onnx")
