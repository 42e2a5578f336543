"""The loop of every worker. It ends when its input does, even in the middle of a run. Keep it valid Python 3.8."""

from __future__ import annotations

import os
import queue
import statistics
import sys
import threading
import time
from typing import Any, Callable, Iterable  # noqa: UP035

from torchferry.runtimes import protocol

#: Set by `bench`. Without it, a runtime chooses for itself.
THREADS = int(os.environ.get("TORCHFERRY_THREADS", "0"))


def port(name: str, shape: Iterable[Any] | None, dtype: str) -> dict[str, Any]:
    return {
        "name": name,
        "shape": [None if size is None or size < 0 else int(size) for size in shape or ()],
        "dtype": dtype,
    }


def median_time(run: Callable[[Any], Any], feeds: Any, seconds: float) -> float:
    times: list[float] = []
    while sum(times) < seconds:
        start = time.perf_counter()
        run(feeds)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _listen(requests: queue.SimpleQueue[protocol.Message]) -> None:
    while (message := protocol.receive(sys.stdin.buffer)) is not None:
        requests.put(message)
    os._exit(0)


def replies() -> Any:
    """Call it before the runtime is imported: whatever that prints must stay out of the replies."""
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return pipe


def serve(pipe: Any, open_file: Callable[[str], Any], **commands: Callable[..., Any]) -> None:
    """`open_file` gives a function that runs a feed, and what it has to say of the file. A command may give arrays."""
    requests: queue.SimpleQueue[protocol.Message] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    run: Any = None
    while True:
        header, feeds = requests.get()
        try:
            facts, results = {}, {}
            if "open" in header:
                run = None  # frees the previous file's weights first
                run, facts = open_file(header["open"])
            elif "trace" in header:
                results = commands["trace"](header["trace"], feeds)
            elif "time" in header:
                facts = {"median": median_time(run, feeds, header["time"])}
            elif "costs" in header:
                facts = commands["costs"](header["costs"], feeds) if "costs" in commands else {}
            elif "write" in header:
                commands["write"](**header["write"])
            else:
                results = run(feeds)
            protocol.send(pipe, facts, results)
        except Exception as error:  # the runtimes' exceptions share no base class
            protocol.send(pipe, {"error": str(error) or type(error).__name__})
