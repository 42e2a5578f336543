"""ONNX Runtime: how its worker is started, and how the tensors inside a graph are seen."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from torchferry.core.errors import UsageError
from torchferry.core.evidence import Activation
from torchferry.runtimes.runtime import Runtime, worker_command
from torchferry.targets.onnx.providers import NO_TELEMETRY, Provider, find_provider

_WORKER = Path(__file__).with_name("worker.py")


@contextlib.contextmanager
def _with_tensors_as_outputs(path: Path, only_levels: bool = False) -> Iterator[Path]:
    import onnx_ir as ir

    from torchferry.graph import files

    model = files.read(path)
    for node in model.graph:
        for value in node.outputs:
            is_levels = node.op_type == "QuantizeLinear" or value.dtype in (ir.DataType.INT8, ir.DataType.UINT8)
            if only_levels and not is_levels:
                continue
            if value.name and not value.is_graph_output():
                value.shape = None  # A stale shape is ignored inside a graph, but is an error in an output.
                model.graph.outputs.append(value)
    with tempfile.TemporaryDirectory() as folder:
        instrumented = Path(folder, "instrumented.onnx")
        ir.external_data.load_to_model(model)
        ir.save(model, instrumented, external_data="weights")
        yield instrumented


def _describe_activations(path: Path, arrays: Mapping[str, np.ndarray]) -> list[Activation]:
    """An ONNX graph tells each tensor's node, its source line, and which tensors it was computed from."""
    from torchferry.graph import files
    from torchferry.graph.origins import source_line

    activations: list[Activation] = []
    index_of: dict[object, int] = {}
    for node in files.read(path).graph:
        for value in node.outputs:
            if value.name is None or value.name not in arrays:
                continue
            activation = Activation(
                array=arrays[value.name],
                name=node.name or value.name,
                operation=node.op_type,
                where=source_line(node),
                parents=[index_of[operand] for operand in node.inputs if operand in index_of],
            )
            if value.is_graph_output():
                activation.outputs.append(value.name)
            index_of[value] = len(activations)
            activations.append(activation)
    return activations


ONNX_RUNTIME = Runtime(
    name="ONNX Runtime",
    command=worker_command(_WORKER),
    environment=NO_TELEMETRY,
    instrumented=_with_tensors_as_outputs,
    instrumented_for_levels=functools.partial(_with_tensors_as_outputs, only_levels=True),
    describe_activations=_describe_activations,
)


def onnx_runtime(provider_name: str | None = None) -> Runtime:
    """Returns ONNX Runtime on a provider, which by default is the CPU."""
    provider = find_provider(provider_name or "cpu")
    if provider.name == "cpu":
        return ONNX_RUNTIME
    return dataclasses.replace(
        ONNX_RUNTIME,
        name=f"ONNX Runtime ({provider.name})",
        command=worker_command(_WORKER, provider.runtime_name),
        require=functools.partial(_require_provider, provider),
    )


def _require_provider(provider: Provider) -> None:
    """Asked for a provider that it lacks, ONNX Runtime would only warn, and run on the CPU."""
    program = "import onnxruntime; print(*onnxruntime.get_available_providers())"
    command = [sys.executable, "-P", "-c", program]
    available = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **NO_TELEMETRY}).stdout
    if provider.runtime_name in available.split():
        return
    hint = "It is only in builds of ONNX Runtime for its platform."
    if provider.package:
        package = provider.package
        hint = f"The package {package} brings it: pip uninstall onnxruntime, then pip install {package}"
    raise UsageError(f"This ONNX Runtime has no provider '{provider.name}'.", hint=hint)
