"""Every tensor in a run of a file."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from torchferry.core.evidence import Activation
from torchferry.graph import files
from torchferry.graph.origins import source_line
from torchferry.runtimes import opening
from torchferry.runtimes.runner import Runner


@contextlib.contextmanager
def tapped(path: Path) -> Iterator[Path]:
    """The file to trace. For ONNX, that is one in which every tensor is an output."""
    if opening.target_of(path) != "onnx":
        yield path
        return
    model = files.read(path)
    values = [value for node in model.graph for value in node.outputs if value.name and not value.is_graph_output()]
    for value in values:
        value.shape = None  # a stale one would be an error in an output
    model.graph.outputs.extend(values)
    with tempfile.TemporaryDirectory() as folder:
        ir.external_data.load_to_model(model)
        ir.save(model, file := Path(folder, "tapped.onnx"), external_data="weights")
        yield file


def activations(path: Path, runner: Runner, feed: Mapping[str, np.ndarray]) -> list[Activation]:
    """Only of ONNX is it known which step comes from which."""
    with tapped(path) as file:
        arrays = runner.trace(file, feed)
    if file == path:
        return [Activation(array, name) for name, array in arrays.items()]
    graph = files.read(path).graph
    outputs, values = set(graph.outputs), [value for node in graph for value in node.outputs]
    places = {value: index for index, value in enumerate(value for value in values if value.name in arrays)}
    found = []
    for value in places:
        node = value.producer()
        assert node is not None
        parents = [places[x] for x in node.inputs if x in places]
        is_output = [str(value.name)] * (value in outputs)
        found.append(
            Activation(
                arrays[str(value.name)],
                node.name or str(value.name),
                node.op_type,
                source_line(node),
                parents,
                is_output,
            )
        )
    return found
