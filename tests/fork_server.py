"""A Python process that imports a slow package once, and then forks a child for each program that it is asked to run.

Importing torch or TensorFlow takes seconds, and a fork takes milliseconds. `processes.py` starts these servers and is
their only client. Usage: `python -P fork_server.py SOCKET_DESCRIPTOR PRELOAD_CODE`.

One connection runs one program:

    client -> server    one byte that carries the descriptors for stdin, stdout and stderr
    client -> server    a line of JSON: {"arguments": ["-m", "torchferry", "--help"], "cwd": ..., "environment": ...}
    server -> client    a line with the child's process id
    server -> client    a line with its exit status, once it has ended

This file imports only the standard library, so a child sees no package but those that the preload code imports.
"""

import atexit
import contextlib
import gc
import json
import os
import runpy
import select
import socket
import sys


def main():
    listener = socket.socket(fileno=int(sys.argv[1]))
    preload_code = sys.argv[2]

    # A server that no test uses never pays for its imports.
    wait_for_client(listener)
    # Exit handlers run in reverse order, so this one is the last.
    quick_exit = QuickExit()
    atexit.register(quick_exit)
    exec(preload_code, {})
    # A collection in a child would touch, and so copy, every page of the preloaded objects.
    gc.freeze()

    connection = fork_for_each_client(listener)
    request = fork_and_report(connection)
    quick_exit.status = run_program(request["arguments"])


class QuickExit:
    """An exit handler that spares a child the teardown of the preloaded modules, which takes longer than most programs.

    It has no status after an uncaught exception. The interpreter then exits as it always does.
    """

    status = None

    def __call__(self):
        if self.status is not None:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(self.status)


def wait_for_client(listener):
    """Returns when a client connects. Exits when stdin closes, which means that pytest has ended."""
    ready, _, _ = select.select([listener, sys.stdin], [], [])
    if sys.stdin in ready:
        reap_children()
        os._exit(0)


def reap_children():
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG) != (0, 0):
            pass


def fork_for_each_client(listener):
    """The server's loop. It returns only in a forked process, with the connection that this process is to serve."""
    while True:
        wait_for_client(listener)
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            return connection
        connection.close()
        reap_children()


def fork_and_report(connection):
    """Forks again, as only a parent learns an exit status. The child returns the request; the parent reports on it."""
    _, descriptors, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile("rb") as lines:
        request = json.loads(lines.readline())

    pid = os.fork()
    if pid == 0:
        connection.close()
        adopt_streams(descriptors)
        os.chdir(request["cwd"])
        os.environ.clear()
        os.environ.update(request["environment"])
        return request

    try:
        # The client must see the end of a pipe as soon as the child has gone.
        for descriptor in descriptors:
            os.close(descriptor)
        connection.sendall(b"%d\n" % pid)
        _, status = os.waitpid(pid, 0)
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(status))
    finally:
        os._exit(0)


def adopt_streams(descriptors):
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    # The old objects remember what kind of file the server's own streams were.
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)


def run_program(arguments):
    """Does what `python -m MODULE ...` or `python -c CODE ...` does, and returns the exit status."""
    flag, program, *words = arguments
    sys.argv = [flag, *words]
    try:
        if flag == "-m":
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            exec(program, {"__name__": "__main__"})
    except SystemExit as request:
        if not isinstance(request.code, int | None):
            raise
        return request.code or 0
    return 0


if __name__ == "__main__":
    main()
