"""Computes a graph as ONNX specifies it, to tell a fault of the graph from an approximation of its runtime.

ONNX Runtime's Sigmoid has no relative precision far below zero, and a graph that clamps at the wrong value is wrong
there too. Both show as the same mismatch. ONNX's reference evaluator is plain NumPy, with no approximations, so it
agrees with the model in the first case only. It is slow, and so runs only after a mismatch, and with a time limit.
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import onnx_ir as ir

from torchferry.core.arrays import Feed, Outputs
from torchferry.runtimes.runner import Runner
from torchferry.runtimes.runtime import Runtime, worker_command

_EVALUATOR = Runtime("ONNX's reference evaluator", worker_command(Path(__file__).with_name("specification_worker.py")))
#: Some of its operators, such as pooling, loop over the elements in Python, and would take hours in a large model.
_PATIENCE_SECONDS = 20.0


def evaluate(graph: ir.Model | Path, feed: Feed) -> Outputs:
    """Runs a graph or an ONNX file. Raises RuntimeFailure if the evaluator cannot, or takes too long."""
    with Runner(_EVALUATOR, _PATIENCE_SECONDS) as runner, tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.onnx")
        if isinstance(graph, Path):
            path = graph
        else:
            ir.save(graph, path, external_data="weights")
        runner.open(path)
        return runner.run(feed)
