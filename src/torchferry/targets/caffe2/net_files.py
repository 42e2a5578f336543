"""Where the two files of a Caffe2 model lie. Its worker reads this too, in Python 3.8."""

from __future__ import annotations

import re
from pathlib import Path

ON_CPU = "These nets are for CUDA. They were checked through their twin on the CPU, and have not run on a GPU."


def nets_of(path: Path) -> tuple[Path, Path]:
    """From either of them, or from the OUT that they were written for."""
    if path.is_file() and (found := list(re.finditer("init|predict", path.name))):
        start, end = path.name[: found[-1].start()], path.name[found[-1].end() :]
    else:
        start, end = re.sub(r"\.pb$", "", path.name) + "_", ".pb"
    return path.with_name(f"{start}init{end}"), path.with_name(f"{start}predict{end}")
