"""Asks the TensorRT that is installed to parse a file, to build an engine from it, and on a GPU to run that.

How far that gets is one of three levels, and the user is always told which:

1. The nodes fit the table, but there is no TensorRT to ask.
2. An engine was built, and not run.
3. The engine was run, and gave the model's outputs.

A file that TensorRT rejects is refused, at the line of the node. If its message names none, the graph is cut ever
shorter, until the first node is found with which no engine is built.
"""

from __future__ import annotations

import bisect
import importlib.util
import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.core.arrays import Feed
from torchferry.core.interface import Interface
from torchferry.graph import editing, files
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.runtimes.runtime import Runtime, worker_command
from torchferry.targets.onnx import backend as onnx_backend
from torchferry.targets.tensorrt.profile import Profile
from torchferry.targets.tensorrt.supported_ops import RTX

_WORKER = Path(__file__).with_name("worker.py")
_INSTALL_RTX = "pip install tensorrt-rtx-cu12"
#: TensorRT times its kernels during a build, which for a large model takes far longer than any load.
_PATIENCE = 3600.0
#: An input that holds a shape has no more elements than a tensor has axes, twice over for pads.
_LONGEST_SHAPE_INPUT = 16
#: The builder only warns if the graph cannot run at one end of the profile.
_INCONSISTENT_PROFILE = "not self-consistent"


class Rejection(RuntimeFailure):
    """TensorRT's parser or builder does not take the file."""

    #: The node that it is about, in the file as it is read again.
    node: ir.Node | None = None


@dataclass
class Build:
    """What came of asking TensorRT, short of a rejection."""

    #: The name and version of what built the engine, or None if nothing did.
    builder: str | None = None
    #: The GPU on which the engine is loaded, or else a sentence on why it is not.
    device: str | None = None
    why_not_run: str = ""
    #: The inputs that hold shapes. The engine takes only the example's values for them.
    shape_inputs: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def _module(version: str) -> str:
    return "tensorrt_rtx" if version == RTX else "tensorrt"


def is_installed(version: str) -> bool:
    return importlib.util.find_spec(_module(version)) is not None


def without_tensorrt(version: str) -> Build:
    """Files for TensorRT itself are mostly written for another machine, so only a missing TensorRT-RTX is news."""
    if version != RTX:
        return Build()
    return Build(warnings=[f"TensorRT-RTX is not installed, so it has not seen the file. Install it: {_INSTALL_RTX}"])


def new_runner(version: str, interface: Interface, example: Feed) -> Runner:
    """Starts a worker that builds engines with the profile of this interface."""
    values = {}
    for name, array in example.items():
        if array.dtype.kind == "i" and array.size <= _LONGEST_SHAPE_INPUT:
            values[name] = np.ravel(array).tolist()
    settings = {
        "module": _module(version),
        "release": [] if version == RTX else [int(part) for part in version.split(".")[:2]],
        "shapes": Profile.of(interface).shapes(),
        "values": values,
        "outputs": {port["name"]: port["dtype"] for port in interface.outputs},
        "precision": interface.precision and interface.precision["kind"],
    }
    name = "TensorRT-RTX" if version == RTX else "TensorRT"
    return Runner(Runtime(name, worker_command(_WORKER, json.dumps(settings))), _PATIENCE)


def build(path: Path, runner: Runner, profile: Profile) -> Build:
    """Raises Rejection if TensorRT does not take the file, and RuntimeFailure if it crashes or hangs."""
    if not profile.is_complete:
        return Build(warnings=["No engine was built, as the sizes of the dynamic axes are not known. Give --input."])
    facts = runner.open(path)
    if "unavailable" in facts:
        return Build(warnings=[f"No engine was built, as {facts['unavailable'].rstrip('.')}."])
    if "rejection" in facts:
        rejection = Rejection(f"{facts['name']} {facts['rejection']}")
        rejection.node = _rejected_node(files.read(path), facts, runner)
        raise rejection

    built = Build(facts["name"], facts.get("device"), facts.get("not_run", ""), facts["shape_inputs"])
    if facts.get("is_fault"):
        built.warnings.append(f"There is a GPU, but the engine could not be run on it. {built.why_not_run}")
    for warning in facts["warnings"]:
        if _INCONSISTENT_PROFILE in warning:
            built.warnings.append(f"The engine may fail at an end of its profile, {profile}. {warning}")
    if built.shape_inputs:
        names = " and ".join(built.shape_inputs)
        built.warnings.append(f"Shapes depend on the values of {names}, and the engine was built for the example's.")
    return built


def _rejected_node(model: ir.Model, facts: dict[str, Any], runner: Runner) -> ir.Node | None:
    """Old parsers give a node's index in place of its name, and -1 for none."""
    named = facts["node"]
    if isinstance(named, int) and 0 <= named < len(model.graph):
        return model.graph[named]
    matches = [node for node in model.graph.all_nodes() if named and node.name == named]
    if len(matches) == 1:
        return matches[0]
    try:
        return _first_rejected_node(model, runner)
    except RuntimeFailure:  # The rejection stands without its place.
        return None


def _first_rejected_node(model: ir.Model, runner: Runner) -> ir.Node | None:
    """Bisects the main graph. Returns None if every part of it is built."""
    files.infer_shapes(model)
    with tempfile.TemporaryDirectory() as folder:

        def is_rejected(last: int) -> bool:
            path = Path(folder, f"up_to_{last}.onnx")
            onnx_backend.write(_up_to(model, last), path)
            facts = runner.open(path)
            path.unlink()
            return "rejection" in facts

        index = bisect.bisect_left(range(len(model.graph)), True, key=is_rejected)
    return model.graph[index] if index < len(model.graph) else None


def _up_to(model: ir.Model, last: int) -> ir.Model:
    """Returns the first nodes of the model. What none of them reads is an output, so none is optimized away."""
    cut = model.clone()
    nodes = list(cut.graph)[: last + 1]
    read = {x for node in nodes for x in node.inputs}
    cut.graph.outputs.clear()
    cut.graph.outputs.extend(y for node in nodes for y in node.outputs if y.name and y not in read)
    editing.clean_up(cut)
    return cut
