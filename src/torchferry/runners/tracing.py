"""Every tensor in a run of a file."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from torchferry.core.evidence import Step
from torchferry.graph import files
from torchferry.graph.origins import source_line
from torchferry.runners import opening
from torchferry.runners.runner import Runner


def steps(path: Path, runner: Runner, feed: Mapping[str, np.ndarray]) -> list[Step]:
    """Only of ONNX is it known which step comes from which."""
    if opening.target_of(path) != "onnx":
        return [Step(array, name) for name, array in runner.trace(path, feed).items()]
    model = files.read(path)
    outputs = set(model.graph.outputs)
    values = [value for node in model.graph for value in node.outputs if value.name]
    for value in values:
        value.shape = None  # a stale one would be an error in an output
    model.graph.outputs.extend(value for value in values if value not in outputs)
    with tempfile.TemporaryDirectory() as folder:
        ir.external_data.load_to_model(model)
        ir.save(model, tapped := Path(folder, "tapped.onnx"), external_data="weights")
        arrays = runner.trace(tapped, feed)
    places = {value: index for index, value in enumerate(value for value in values if value.name in arrays)}
    found = []
    for value in places:
        node = value.producer()
        assert node is not None
        parents = [places[x] for x in node.inputs if x in places]
        is_output = [str(value.name)] * (value in outputs)
        found.append(
            Step(
                arrays[str(value.name)],
                node.name or str(value.name),
                node.op_type,
                source_line(node),
                parents,
                is_output,
            )
        )
    return found
