"""The main loop of every worker. Workers of old runtimes import this, so keep it valid Python 3.8.

A worker calls `claim_reply_pipe`, imports its runtime, and calls `serve`. It then answers each request of its `Runner`:

    header of the request    its arrays    the reply
    {"open": path}                         what the runtime knows of the file, which later requests run
    {}                       inputs        the outputs
    {"carry": names}         inputs        the outputs that are not carried; see `Runner.run_and_carry`
    {"time": seconds}        inputs        {"median": the seconds of one run}
    {"trace": path}          inputs        every tensor of a run of that file
    {"costs": path}          inputs        the time of each type of operator, or {} if the runtime cannot tell
    {"write": arguments}                   {}

If "open" comes with "mapped": true, a worker may leave the weights on disk.
A worker that takes "carry" says so with "carries" in its reply to "open".
A request that raises gets the reply {"error": message}.

A worker does not outlive its parent, even one that was killed. It ends when its input does, which a thread watches
for. A runtime can keep that thread from running for a long time, so on Linux the kernel is asked to kill it too.
"""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import signal
import statistics
import sys
import threading
import time
from typing import IO, Any, Callable, Iterable, Mapping  # noqa: UP035

from torchferry.runtimes import protocol
from torchferry.runtimes.protocol import Arrays, Message

#: The number of threads that a runtime is to use. `bench` sets it. With 0, the runtime chooses for itself.
THREADS = int(os.environ.get("TORCHFERRY_THREADS", "0"))

#: The option of Linux's `prctl` that names the signal which a process gets when its parent ends.
_PR_SET_PDEATHSIG = 1


def describe_port(name: str, shape: Iterable[Any] | None, dtype: str) -> dict[str, Any]:
    """Describes an input or output as a `Port`. Runtimes mark a dynamic axis with None or a negative size."""
    sizes = [None if size is None or size < 0 else int(size) for size in shape or ()]
    return {"name": name, "shape": sizes, "dtype": dtype}


def median_time(run: Callable[[Any], Any], feeds: Any, seconds: float) -> float:
    """Repeats `run(feeds)` until the runs add up to `seconds`, and returns the median of their times."""
    times: list[float] = []
    while sum(times) < seconds:
        start = time.perf_counter()
        run(feeds)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def run_carrying(
    run: Callable[[Arrays], Arrays], held: Arrays, feeds: Mapping[str, Any], carried: Mapping[str, str]
) -> Arrays:
    """Runs on the `held` inputs, updated with `feeds`. Moves the `carried` outputs there, and returns the others."""
    held.update(feeds)
    outputs = run(held)
    for output_name, input_name in carried.items():
        held[input_name] = outputs.pop(output_name)
    return outputs


def claim_reply_pipe() -> IO[bytes]:
    """Returns the pipe for replies, which is the original stdout, and sends all further printing to stderr.

    Call it before the runtime is imported, as whatever that prints must stay out of the replies. From here on, the
    worker ends with its parent, also during that import.
    """
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    if sys.platform == "linux":
        ask_to_die_with_parent()
    # On Windows, loading a library can wait for a read of stdin that is under way.
    if sys.platform != "win32":
        _requests()
    return pipe


def ask_to_die_with_parent() -> None:
    """Only Linux can do this."""
    with contextlib.suppress(ImportError):  # Python can be built without ctypes
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


@functools.lru_cache(maxsize=None)  # noqa: UP033  `functools.cache` needs Python 3.9.
def _requests() -> queue.SimpleQueue[Message]:
    """Returns the queue of requests. The first call starts the thread that fills it."""
    requests: queue.SimpleQueue[Message] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    return requests


def serve(pipe: IO[bytes], open_file: Callable[[str], Any], **commands: Callable[..., Any]) -> None:
    """Answers requests until the process ends.

    `open_file` takes a path. It returns a function from inputs to outputs, and what the runtime knows of the file.
    `commands` are those of `trace`, `costs`, `write`, `ask` and `open_mapped` that the runtime has.
    """
    session = _Session(open_file, commands)
    while True:
        request = _requests().get()
        try:
            protocol.send(pipe, *session.answer(request))
        except Exception as error:  # the runtimes' exceptions share no base class
            protocol.send(pipe, {"error": str(error) or type(error).__name__})


def _listen(requests: queue.SimpleQueue[Message]) -> None:
    """Reads requests on a thread of its own, so that it sees the end of the input while the runtime is busy."""
    # Python aborts at exit if a thread is reading `sys.stdin`, and that would hide why a runtime failed to import.
    pipe = os.fdopen(os.dup(0), "rb")
    while True:
        request = protocol.receive(pipe)
        if request is None:
            os._exit(0)
        requests.put(request)


class _Session:
    """The state of a worker, which is the one file that it has open."""

    def __init__(self, open_file: Callable[[str], Any], commands: Mapping[str, Callable[..., Any]]) -> None:
        self._open_file = open_file
        self._commands = commands
        #: Runs the open file.
        self._run: Any = None
        #: The inputs of the latest run that carried, and what it carried to the next.
        self._held: Arrays = {}

    def answer(self, request: Message) -> Message:
        header, feeds = request
        if "open" in header:
            self._run = None  # frees the previous file's weights first
            self._held = {}
            open_file = self._open_file
            if header.get("mapped"):
                open_file = self._commands.get("open_mapped", open_file)
            self._run, facts = open_file(header["open"])
            return Message({**facts, "carries": True}, {})
        if "trace" in header:
            return Message({}, self._commands["trace"](header["trace"], feeds))
        if "time" in header:
            return Message({"median": median_time(self._run, feeds, header["time"])}, {})
        if "costs" in header:
            if "costs" not in self._commands:
                return Message({}, {})
            return Message(self._commands["costs"](header["costs"], feeds), {})
        if "ask" in header:
            return Message(self._commands["ask"](**header["ask"]), {})
        if "write" in header:
            self._commands["write"](**header["write"])
            return Message({}, {})
        if "carry" in header:
            return Message({}, run_carrying(self._run, self._held, feeds, header["carry"]))
        return Message({}, self._run(feeds))
