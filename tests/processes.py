"""Starts the tests' Python processes by forking, so that torch and each runtime are imported once in a test session.

A command imports torch, and a conversion starts a worker that imports its runtime. Those imports would take most of
the suite's time. So `conftest.py` starts one `fork_server.py` for torch and one for each runtime, and these are forked:

- `helpers.command(...)`, `start_python` and `run_python`;
- the workers that a `Runner` starts, in the tests' own process and in a forked command.

A forked process has its own arguments, folder, environment, streams and exit status. It differs from a fresh one in
two ways: the packages are already imported, and it is not a child of its caller. A test that is about either asks for
`fresh=True` or for the `real_workers` fixture. A process is also fresh when the test has changed a `PYTHON*` variable,
which only a starting interpreter reads, and on systems other than Linux, where these packages do not survive a fork.
"""

import contextlib
import importlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import types
from pathlib import Path

from torchferry.runtimes import runner
from torchferry.targets import registry

#: Names the folder of the servers' sockets. Without it, nothing is forked.
SERVERS_VARIABLE = "TORCHFERRY_TEST_SERVERS"

_TESTS = Path(__file__).parent
#: What the server for each target's worker imports. Caffe2 has a Python of its own, so its workers are always fresh.
_WORKER_PRELOADS = {
    "onnx": "import onnxruntime",
    "tf": "import tensorflow",
    "tflite": "import ai_edge_litert.interpreter, ai_edge_litert.schema_py_generated",
}
_TORCH_PRELOAD = f"""
import sys
sys.path.append({str(_TESTS)!r})
import processes
sys.path.pop()
processes.preload_torchferry()
"""


def _python_variables(environment):
    return {name: value for name, value in environment.items() if name.startswith("PYTHON")}


_SERVERS_PYTHON_VARIABLES = _python_variables(os.environ)


@contextlib.contextmanager
def fork_servers():
    """Runs the servers for the block. The processes of pytest-xdist inherit the variable, and so share them."""
    if sys.platform != "linux" or SERVERS_VARIABLE in os.environ:
        yield
        return
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:
        servers.enter_context(_start_server(Path(folder, "torch"), _TORCH_PRELOAD, {}))
        for target, preload in _WORKER_PRELOADS.items():
            variables = registry.by_name(target).runtime().environment
            servers.enter_context(_start_server(Path(folder, target), preload, variables))
        os.environ[SERVERS_VARIABLE] = folder
        servers.callback(os.environ.pop, SERVERS_VARIABLE)
        yield


def _start_server(address, preload, variables):
    """The server ends when its stdin is closed, which leaving the returned `Popen` does."""
    with socket.socket(socket.AF_UNIX) as listener, address.with_suffix(".log").open("wb") as log:
        listener.bind(str(address))
        listener.listen()
        return subprocess.Popen(
            [sys.executable, "-P", _TESTS / "fork_server.py", str(listener.fileno()), preload],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env={**os.environ, **variables},
            pass_fds=[listener.fileno()],
        )


def preload_torchferry():
    """Runs in the torch server, and imports what converting a model would."""
    import numpy as np
    import torch

    for module in ("cli.main", "jobs.convert", "pipeline.model_source"):
        importlib.import_module(f"torchferry.{module}")
    # Each fresh process starts from a seed of its own.
    os.register_at_fork(after_in_child=np.random.seed)
    os.register_at_fork(after_in_child=torch.default_generator.seed)
    fork_workers()


def fork_workers():
    """Makes every `Runner` of this process fork its worker, where a server has that worker's runtime."""
    servers = {tuple(registry.by_name(target).runtime().command): target for target in _WORKER_PRELOADS}

    def start_worker(command, *, env, **streams):
        server = servers.get(tuple(command))
        if server and _can_fork(env):
            return ForkedProcess(server, command[1:], env=env, **streams)
        return subprocess.Popen(command, env=env, **streams)

    runner.subprocess = types.SimpleNamespace(**vars(subprocess) | {"Popen": start_worker})


def _can_fork(environment):
    return SERVERS_VARIABLE in os.environ and _python_variables(environment) == _SERVERS_PYTHON_VARIABLES


def environment_with_real_workers():
    """For a forked program whose workers must be its own children, started as they are for a user."""
    return {name: value for name, value in os.environ.items() if name != SERVERS_VARIABLE}


def start_python(*arguments, server="torch", fresh=False, env=None, **options):
    """Starts `python -m MODULE ...` or `python -c CODE ...`. The options are `cwd` and the streams, as for `Popen`."""
    arguments = [str(argument) for argument in arguments]
    environment = os.environ if env is None else env
    if fresh or not _can_fork(environment):
        return subprocess.Popen([sys.executable, "-P", *arguments], env=environment, **options)
    return ForkedProcess(server, arguments, env=environment, **options)


def run_python(*arguments, **options):
    """Runs `start_python` to its end, and returns a `CompletedProcess` with the output as text."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        with start_python(*arguments, stdout=stdout, stderr=stderr, **options) as process:
            status = process.wait()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, status, stdout.read(), stderr.read())


class ForkedProcess:
    """A child of a fork server, with the part of `Popen`'s interface that `Runner` and the tests use."""

    def __init__(self, server, arguments, *, env, cwd=None, stdin=None, stdout=None, stderr=None):
        self.args = list(arguments)
        self.returncode = None
        self._waiting = threading.Lock()
        address = Path(os.environ[SERVERS_VARIABLE], server)
        request = {"arguments": self.args, "cwd": os.path.abspath(cwd or "."), "environment": dict(env)}

        with contextlib.ExitStack() as childs_ends:
            self.stdin, childs_stdin = _connect_stream(stdin, 0, childs_ends)
            self.stdout, childs_stdout = _connect_stream(stdout, 1, childs_ends)
            self.stderr, childs_stderr = _connect_stream(stderr, 2, childs_ends)
            try:
                self.pid = self._request(address, request, [childs_stdin, childs_stdout, childs_stderr])
            except (OSError, ValueError) as error:
                log = address.with_suffix(".log").read_text(errors="replace")
                raise RuntimeError(f"The fork server for {server} has failed:\n{log}") from error

    def _request(self, address, request, descriptors):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(address))
            socket.send_fds(connection, [b"\0"], descriptors)
            connection.sendall(json.dumps(request).encode() + b"\n")
            # It has no buffer, so that `select` sees every line that has not been read.
            self._replies = connection.makefile("rb", buffering=0)
        return int(self._replies.readline())

    def wait(self, timeout=None):
        with self._waiting:
            if self.returncode is None:
                ready, _, _ = select.select([self._replies], [], [], timeout)
                if not ready:
                    raise subprocess.TimeoutExpired(self.args, timeout)
                with self._replies:
                    self.returncode = int(self._replies.readline())
        return self.returncode

    def poll(self):
        # As with `Popen`, a process counts as running while another thread waits for it.
        if not self._waiting.locked():
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.wait(0)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pipe in (self.stdin, self.stdout, self.stderr):
            if pipe is not None:
                pipe.close()
        self.wait()


def _connect_stream(stream, number, childs_ends):
    """Returns our end of the child's stream `number`, if it is a pipe, and the descriptor that the child gets."""
    if stream is None:
        return None, number
    if stream != subprocess.PIPE:
        return None, stream.fileno()
    read_end, write_end = os.pipe()
    if number == 0:
        childs_ends.callback(os.close, read_end)
        return os.fdopen(write_end, "wb"), read_end
    childs_ends.callback(os.close, write_end)
    return os.fdopen(read_end, "rb"), write_end
