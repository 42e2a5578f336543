"""A batch on somebody else's cluster: a real `dask scheduler` on localhost, with two `dask worker`s."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

import batches
import psutil
import pytest
from batches import onnx_job, pids_of, wait_until
from helpers import write
from processes import start_python

from torchferry.core.errors import UsageError

distributed = pytest.importorskip("distributed")
pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="It sends signals."),
    pytest.mark.xdist_group("scheduler"),
]

ON_LOCALHOST = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The scheduler's address, and the workers' processes."""
    folder = tmp_path_factory.mktemp("cluster")
    with contextlib.ExitStack() as stack:

        def start(*words):
            command = [sys.executable, "-m", "dask", *words, *ON_LOCALHOST, "--scheduler-file", "scheduler.json"]
            process = stack.enter_context(subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL))
            stack.callback(process.kill)
            return psutil.Process(process.pid)

        start("scheduler", "--port", "0")
        workers = [start("worker", "--nthreads", "1", "--no-nanny", "--local-directory", ".") for _ in range(2)]
        with distributed.Client(scheduler_file=folder / "scheduler.json", set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
            address = client.scheduler.address
        yield address, workers


@contextlib.contextmanager
def running_batch(folder, address):
    words = ["-m", "torchferry", "batch", folder / "jobs.toml", "--scheduler", address, "--json"]
    with (folder / "stderr").open("w") as log, start_python(*words, stdout=subprocess.PIPE, stderr=log) as batch:
        try:
            yield batch
        finally:
            batch.kill()


def worker_of(pid, workers):
    """The worker under which a process runs, and all that this worker has started."""
    [worker] = set(psutil.Process(pid).parents()) & set(workers)
    return worker, worker.children(recursive=True)


def test_ctrl_c_stops_the_jobs_and_leaves_the_cluster_running(cluster, tmp_path):
    address, workers = cluster
    write(tmp_path, {"jobs.toml": onnx_job(tmp_path, "slow", "time.sleep(600)")})
    with running_batch(tmp_path, address) as batch:
        [pid] = wait_until(lambda: pids_of(tmp_path, "slow"))
        worker, started = worker_of(pid, workers)
        batch.send_signal(signal.SIGINT)
        assert batch.wait(60) != 0
    assert not batches.staging_folders(tmp_path)
    wait_until(lambda: not any(map(batches.is_running, started)), seconds=10)
    with distributed.Client(address, set_as_default=False) as client:
        assert worker.pid in client.run(os.getpid).values()


def test_a_killed_workers_jobs_go_on_elsewhere_and_each_output_is_written_once(cluster, tmp_path):
    address, workers = cluster
    hang = "time.sleep(600 * (turn == 2))"
    tables = [
        onnx_job(tmp_path, "slow", hang, 'opset = [11, 12, 13]\noutput = "out/{opset}.onnx"'),
        onnx_job(tmp_path, "crash", "ctypes.string_at(0)"),
        onnx_job(tmp_path, "plain"),
    ]
    write(tmp_path, {"jobs.toml": "".join(tables)})
    with running_batch(tmp_path, address) as batch:
        pid = wait_until(lambda: pids_of(tmp_path, "slow")[1:])[0]
        worker, orphans = worker_of(pid, workers)
        first = (tmp_path / "out/11.onnx").stat()
        worker.kill()
        report = json.load(batch.stdout)
        assert batch.wait() == 1

    assert [job["status"] for job in report["jobs"]] == ["converted"] * 3 + ["failed", "converted"]
    assert "SIGSEGV" in report["jobs"][3]["error"]["message"]
    assert sorted(os.listdir(tmp_path / "out")) == ["11.onnx", "12.onnx", "13.onnx", "plain.onnx"]
    for path in (tmp_path / "out").iterdir():
        batches.assert_whole(path)
    # Only the target that was running has been started twice.
    assert [len(pids_of(tmp_path, name)) for name in ("slow", "plain")] == [4, 1]
    assert (tmp_path / "out/11.onnx").stat().st_ctime_ns == first.st_ctime_ns
    assert not any(map(batches.is_running, orphans))
    assert not batches.staging_folders(tmp_path)


def test_a_scheduler_that_does_not_answer_is_named(monkeypatch):
    from torchferry.jobs.batch import cluster

    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(UsageError, match=f"Cannot reach a Dask scheduler at {address}"):
            cluster.run([], None, address, print)
