"""Where the two files of a Caffe2 model lie. The worker imports this too, so it must stay valid Python 3.8."""

from __future__ import annotations

import re
from pathlib import Path

ON_CPU = "These nets are for CUDA. They were checked with the same operators on the CPU, and have not run on a GPU."


def nets_of(path: Path) -> tuple[Path, Path]:
    """Returns the init net and the predict net, from either of them or from the OUT that they were written for.

    `m`, `m.pb`, `m_init.pb` and `m_predict.pb` all give `m_init.pb` and `m_predict.pb`.
    """
    roles = list(re.finditer("init|predict", path.name))
    if path.is_file() and roles:
        prefix = path.name[: roles[-1].start()]
        suffix = path.name[roles[-1].end() :]
    else:
        prefix = re.sub(r"\.pb$", "", path.name) + "_"
        suffix = ".pb"
    return path.with_name(f"{prefix}init{suffix}"), path.with_name(f"{prefix}predict{suffix}")
