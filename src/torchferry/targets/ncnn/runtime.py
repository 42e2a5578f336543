"""ncnn's Python package, which runs its files."""

from __future__ import annotations

import functools
from pathlib import Path

from torchferry.core.packages import require_package
from torchferry.runtimes.runtime import Runtime, worker_command

NCNN = Runtime(
    name="ncnn",
    command=worker_command(Path(__file__).with_name("worker.py")),
    require=functools.partial(require_package, "ncnn", "ncnn", extra="ncnn"),
)
