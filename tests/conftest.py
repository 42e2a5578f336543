"""Settings and fixtures for the whole suite."""

import contextlib
import os
import signal

# The libraries read these when they are imported. Tests run side by side, so each gets one thread.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# transformers 4 would import TensorFlow wherever that is installed.
os.environ.setdefault("USE_TF", "0")

import processes
import pytest
import torch
from hypothesis import settings

from torchferry.quantize import cost

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=200, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # A script's background job starts with Ctrl-C ignored. The commands that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    session = contextlib.ExitStack()
    config.add_cleanup(session.close)
    session.enter_context(processes.fork_servers())
    processes.fork_workers()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def latencies(monkeypatch):
    """No test depends on a real timing. A quantized file takes half of the time, unless a test changes this dict."""
    seconds = {"float": 0.002, "quantized": 0.001}

    def latency(runner, path, feed):
        runner.open(path)
        return seconds["float" if path.parent.name == "float" else "quantized"]

    monkeypatch.setattr(cost, "latency", latency)
    return seconds


@pytest.fixture
def real_workers(monkeypatch):
    """Nothing is forked in this test: workers and commands start as they do for a user."""
    monkeypatch.delenv(processes.SERVERS_VARIABLE, raising=False)
