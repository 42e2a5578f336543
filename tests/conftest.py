"""Settings and fixtures for the whole suite."""

import contextlib
import os

# The libraries read these when they are imported. Tests run side by side, so each gets one thread.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import processes
import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=200, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    session = contextlib.ExitStack()
    config.add_cleanup(session.close)
    session.enter_context(processes.fork_servers())
    processes.fork_workers()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def real_workers(monkeypatch):
    """Nothing is forked in this test: workers and commands start as they do for a user."""
    monkeypatch.delenv(processes.SERVERS_VARIABLE, raising=False)
