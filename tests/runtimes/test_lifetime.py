"""A worker lives as long as its runner, and no longer than the process that owns that."""

import contextlib
import select
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from helpers import write
from processes import start_python

from torchferry.runtimes.runner import Runner
from torchferry.runtimes.runtime import Runtime, worker_command

#: It is busy before it serves, as a worker is while it imports its runtime.
BUSY_WORKER = """
import ctypes, sys
from pathlib import Path
from torchferry.runtimes import serving

replies = serving.claim_reply_pipe()
Path(sys.argv[3]).touch()
ctypes.PyDLL(None).sleep(60)  # which holds the GIL
"""

PARENT = """
import sys, time
from pathlib import Path
from torchferry.runtimes.runner import Runner
from torchferry.runtimes.runtime import Runtime, worker_command

runner = Runner(Runtime("It", worker_command(Path("worker.py"), "busy")))
while not Path("busy").exists():
    time.sleep(0.01)
print(runner.pid, flush=True)
time.sleep(60)
"""

IDLE_WORKER = """
from torchferry.runtimes import serving

serving.serve(serving.claim_reply_pipe(), lambda path: (None, {"is_open": True}))
"""


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can end a worker that holds the GIL")
def test_a_busy_worker_ends_at_once_when_its_parent_is_killed(tmp_path):
    write(tmp_path, {"worker.py": BUSY_WORKER})
    with start_python("-c", PARENT, cwd=tmp_path, server="onnx", stdout=subprocess.PIPE) as parent:
        try:
            assert select.select([parent.stdout], [], [], 30)[0]
            worker = psutil.Process(int(parent.stdout.readline()))
        finally:
            parent.kill()
    deadline = time.monotonic() + 5
    while not has_ended(worker):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_worker_outlives_the_thread_that_made_its_runner(tmp_path):
    write(tmp_path, {"worker.py": IDLE_WORKER})

    def start():
        runner = Runner(Runtime("It", worker_command(tmp_path / "worker.py")))
        runner.open(tmp_path)
        return runner

    with ThreadPoolExecutor(1) as pool:
        runner = pool.submit(start).result()
    with runner:
        time.sleep(0.1)  # a thread is joined a moment before the kernel sees it end
        assert runner.open(tmp_path) == {"is_open": True}
