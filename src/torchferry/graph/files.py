"""Reads ONNX files, and describes their inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError

from torchferry.core.contract import Port
from torchferry.core.errors import UsageError
from torchferry.graph.builder import shape_of


def read(path: Path) -> ir.Model:
    """Weights in a file of their own are not read until they are used."""
    try:
        model = ir.load(path, format="protobuf")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (DecodeError, ir.serde.SerdeError) as error:
        raise UsageError(f"{path} is not an ONNX file, or it is truncated.") from error
    if not model.graph.outputs or not model.opset_imports:
        raise UsageError(f"{path} is not an ONNX file, or it is truncated: it holds no graph with outputs.")
    return model


def inputs(model: ir.Model) -> list[Port]:
    """What must be fed. Old files list their weights as inputs too."""
    return _ports(value for value in model.graph.inputs if not value.is_initializer())


def outputs(model: ir.Model) -> list[Port]:
    return _ports(model.graph.outputs)


def _ports(values: Iterable[ir.Value]) -> list[Port]:
    return [
        Port(name=value.name or "", shape=list(shape_of(value) or []), dtype=str(value.dtype and value.dtype.numpy()))
        for value in values
    ]
