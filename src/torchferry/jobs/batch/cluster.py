"""Runs assignments as tasks of dask.distributed, on a cluster of our own or on the user's.

A task does no work in its worker. It starts a supervisor (`supervisor.py`), and passes on its news. So no model can
take a worker down, and the local cluster needs no processes of its own: it is one worker in ours, with a thread for
each model that is converted at once. Dask runs the tasks of a lost worker again elsewhere.
"""

from __future__ import annotations

import contextlib
import json
import logging
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import IO, Any

import distributed
import psutil
from dask.system import CPU_COUNT
from distributed.comm import get_address_host_port

from torchferry.core.errors import ConversionError, UsageError, describe_exception
from torchferry.jobs.batch.job import Assignment

#: The memory that one model is allowed for, in choosing how many to convert at once.
_BYTES_PER_WORKER = 2 * 2**30
_CONNECT_SECONDS = 10
#: How often a task asks whether it is still wanted.
_POLL_SECONDS = 0.1

#: Gets the assignment, and the three parts of a piece of news as `supervisor.py` prints them. There are two more
#: kinds, with no job: `waiting` while there is no worker, and `lost`, with the error, for a task that has failed.
Listener = Callable[[Assignment, str, int | None, Any], None]


def run(assignments: Sequence[Assignment], workers: int | None, scheduler: str | None, listener: Listener) -> None:
    """Returns once every task has ended. The listener is called in this thread, and may get an outcome twice."""
    if scheduler is not None:
        with _connected(scheduler) as client:
            _run_tasks(client, assignments, workers or len(assignments), listener)
        return
    if workers is None:
        workers = max(min(CPU_COUNT, psutil.virtual_memory().total // _BYTES_PER_WORKER), 1)
    workers = min(workers, sum(len(assignment.jobs) for assignment in assignments))
    # With fewer models than workers, a model's targets are built side by side.
    targets_at_once = max(workers // len(assignments), 1)
    threads = max(CPU_COUNT // workers, 1)
    assignments = [replace(each, targets_at_once=targets_at_once, threads=threads) for each in assignments]
    with _local_cluster(workers) as client:
        _run_tasks(client, assignments, workers, listener)


@contextlib.contextmanager
def _local_cluster(workers: int) -> Iterator[distributed.Client]:
    """By default, Dask would open its dashboard's port on every interface."""
    with (
        tempfile.TemporaryDirectory(prefix="torchferry-dask-") as folder,
        distributed.LocalCluster(
            n_workers=1,
            threads_per_worker=workers,
            processes=False,
            protocol="tcp://",
            host="127.0.0.1",
            scheduler_port=0,
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,
            local_directory=folder,
            silence_logs=logging.CRITICAL,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def _connected(address: str) -> distributed.Client:
    """Closing this client leaves the scheduler and its workers running."""
    try:
        get_address_host_port(address)  # A client would take long to give up on a malformed one.
        return distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        message = f"Cannot reach a Dask scheduler at {address}. {describe_exception(error)}"
        raise UsageError(message, hint="An address looks like tcp://host:8786.") from error


def _run_tasks(client: distributed.Client, assignments: Sequence[Assignment], most: int, listener: Listener) -> None:
    """Keeps at most `most` tasks submitted."""
    topic = f"torchferry-{assignments[0].run}"
    # Dask's threads fill this with news, and with the futures that have ended.
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    client.subscribe_topic(topic, lambda event: inbox.put(event[1]))
    if not client.nthreads():
        listener(assignments[0], "waiting", None, None)
    waiting = list(enumerate(assignments))
    running: dict[distributed.Future, Assignment] = {}
    try:
        while waiting or running:
            if waiting and len(running) < most:
                number, assignment = waiting.pop(0)
                future = client.submit(supervise, pickle.dumps(assignment), topic, number, key=f"{topic}-{number}")
                running[future] = assignment
                future.add_done_callback(inbox.put)
                continue
            item = inbox.get()
            if isinstance(item, distributed.Future):
                _collect(item, running.pop(item), listener)
            else:
                number, line = item
                listener(assignments[number], *json.loads(line))
    finally:
        if running and client.status == "running":
            client.cancel(list(running))


def _collect(future: distributed.Future, assignment: Assignment, listener: Listener) -> None:
    """News may be late or lost, so a task returns its outcomes too."""
    try:
        lines = future.result()
    except distributed.KilledWorker:
        error = ConversionError("Every worker that was given this job was lost.")
    except CancelledError:
        error = ConversionError("The scheduler has cancelled this job, or is gone.")
    except Exception as cause:
        hint = "The scheduler and the workers need the same torchferry, and must see the same files."
        error = ConversionError(f"The worker could not run this job. {describe_exception(cause)}", hint=hint)
    else:
        for line in lines:
            listener(assignment, *json.loads(line))
        return
    listener(assignment, "lost", None, error)


def supervise(assignment: bytes, topic: str, number: int) -> list[str]:
    """The task, which runs in a worker. Returns the supervisor's lines that hold outcomes."""
    worker = distributed.get_worker()
    key = worker.get_current_task()

    def is_wanted() -> bool:
        """Dask cannot interrupt a task. It only marks one that was cancelled, or whose client has gone."""
        task = worker.state.tasks.get(key)
        is_closing = worker.status.name in ("closing", "closed")
        return task is not None and task.state != "cancelled" and not is_closing

    outcomes: list[str] = []

    def pass_on(lines: IO[bytes]) -> None:
        for line in map(bytes.decode, lines):
            worker.log_event(topic, (number, line))
            if line.startswith('["outcome"'):
                outcomes.append(line)

    command = [sys.executable, "-P", "-m", "torchferry.jobs.batch.supervisor"]
    with tempfile.TemporaryFile() as log:
        # In a session of its own, it is spared a signal to the worker's group, and can clean up after that.
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, start_new_session=True
        ) as process:
            assert process.stdin is not None
            process.stdin.write(assignment)
            process.stdin.flush()
            reader = threading.Thread(target=pass_on, args=(process.stdout,), daemon=True)
            reader.start()
            while reader.is_alive():
                reader.join(_POLL_SECONDS)
                if not is_wanted():
                    process.stdin.close()
            was_abandoned = process.stdin.closed
        if was_abandoned:
            raise distributed.Reschedule
        if process.returncode != 0:
            log.seek(0)
            last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise ChildProcessError(f"Its supervisor ended with status {process.returncode}. {last_line}")
    return outcomes
