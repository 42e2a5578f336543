"""The child process that holds ONNX Runtime. It ends when its input does, even in the middle of a run."""

from __future__ import annotations

import os
import queue
import sys
import threading
from typing import Any

from torchferry.runners import wire


def _listen(requests: queue.SimpleQueue[wire.Message]) -> None:
    while (message := wire.receive(sys.stdin.buffer)) is not None:
        requests.put(message)
    os._exit(0)


def _open(path: str) -> Any:
    import onnxruntime

    # Optimisation stays at its default level, as that is how users will run the file.
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the runtime prints must stay out of the replies
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime  # noqa: F401  Loaded now, while the parent is still recording.

    requests: queue.SimpleQueue[wire.Message] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    session = None
    while True:
        header, feeds = requests.get()
        try:
            if "open" in header:
                session = None  # frees the previous file's weights first
                session, results = _open(header["open"]), {}
            else:
                assert session is not None
                results = dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds)))
            wire.send(replies, {}, results)
        except Exception as error:  # the runtime's exceptions share no base class
            wire.send(replies, {"error": str(error)})


if __name__ == "__main__":
    main()
