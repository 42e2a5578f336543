"""The child process that runs a graph in ONNX's reference evaluator. `runtimes/serving.py` calls its commands."""

from __future__ import annotations

from collections.abc import Callable

from torchferry.runtimes import serving

_REPLIES = serving.claim_reply_pipe()

import numpy as np  # noqa: E402
import onnx  # noqa: E402
from onnx.reference import ReferenceEvaluator  # noqa: E402

Arrays = dict[str, np.ndarray]


def _open(path: str) -> tuple[Callable[[Arrays], Arrays], dict[str, str]]:
    evaluator = ReferenceEvaluator(onnx.load(path))

    def run(feed: Arrays) -> Arrays:
        return dict(zip(evaluator.output_names, map(np.asarray, evaluator.run(None, feed))))

    return run, {}


serving.serve(_REPLIES, _open)
