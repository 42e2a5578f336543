"""LiteRT, the runtime of TFLite files."""

from __future__ import annotations

import functools
from pathlib import Path

from torchferry.core.packages import require_package
from torchferry.runtimes.runtime import Runtime, worker_command

LITERT = Runtime(
    name="LiteRT",
    command=worker_command(Path(__file__).with_name("worker.py")),
    require=functools.partial(require_package, "ai_edge_litert", "ai-edge-litert", extra="tensorflow"),
)
