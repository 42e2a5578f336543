"""Writes a graph of ncnn's layers as a `.param` and a `.bin`. `reader.py` shows a line of the first.

In that graph, a node's constant inputs are its weights, in the order in which the layer loads them, and its other
inputs are blobs. Its attributes are the parameters, under the names in `layer_types.py`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx_ir as ir

from torchferry.graph import operators
from torchferry.targets.ncnn import model_files
from torchferry.targets.ncnn.layer_types import AXIS_NAMES, FLAGGED_WEIGHTS, PARAMETERS, SHAPE_HINTS
from torchferry.targets.ncnn.network import blobs_of, weights_of
from torchferry.targets.ncnn.reader import ARRAY_KEY_BASE

_FLAGS = {np.dtype(np.float32): 0, np.dtype(np.float16): 0x01306B47}
#: Each flag has this many bytes, and each weight is padded to a multiple of it.
_WORD = 4


def write(graph: ir.Graph, path: Path, metadata: str) -> None:
    lines = [_line("Input", f"input:{x.name}", [], [x], _input_sizes(x)) for x in graph.inputs]
    for node in graph:
        lines.append(_line(node.op_type, node.name, blobs_of(node), node.outputs, operators.attribute_values(node)))
    blob_count = len(graph.inputs) + sum(len(node.outputs) for node in graph)
    header = [model_files.MAGIC, f"{len(lines)} {blob_count}"]
    path.write_bytes("".join(f"{line}\n" for line in header + lines).encode())

    with model_files.weights_file(path).open("wb") as file:
        for node in graph:
            for index, weight in enumerate(weights_of(node)):
                _write_weight(file, weight, has_flag=index < FLAGGED_WEIGHTS.get(node.op_type, 0))
        file.write(model_files.metadata_trailer(metadata))


def _write_weight(file: IO[bytes], weight: np.ndarray, has_flag: bool) -> None:
    if has_flag:
        file.write(_FLAGS[weight.dtype].to_bytes(_WORD, "little"))
    file.write(np.ascontiguousarray(weight, weight.dtype.newbyteorder("<")).data)
    file.write(bytes(-weight.nbytes % _WORD))


def _line(
    layer_type: str,
    name: str | None,
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    parameters: dict[str, Any],
) -> str:
    by_number = {PARAMETERS[layer_type][key]: value for key, value in parameters.items()}
    hints = _shape_hints(outputs)
    if hints:
        by_number[SHAPE_HINTS] = hints
    words = [f"{layer_type:<24}", f"{name:<32}", len(inputs), len(outputs), *(x.name for x in (*inputs, *outputs))]
    words += [_parameter(number, value) for number, value in sorted(by_number.items())]
    return " ".join(map(str, words))


def _fixed_sizes(blob: ir.Value) -> dict[str, int] | None:
    """Returns the size of each axis by its name, or None if one of them is dynamic."""
    if blob.shape is None or not blob.shape.is_static():
        return None
    return dict(zip(AXIS_NAMES[len(blob.shape)], blob.shape.numpy()))


def _input_sizes(blob: ir.Value) -> dict[str, int]:
    return _fixed_sizes(blob) or {}


def _shape_hints(blobs: Sequence[ir.Value]) -> list[int]:
    """With these, a convolution prepares the Winograd tiles that suit its size. Without, it must guess."""
    hints = []
    for blob in blobs:
        sizes = _fixed_sizes(blob)
        if sizes is None:
            return []
        hints += [len(sizes), *(sizes.get(axis, 1) for axis in "whdc")]
    return hints


def _parameter(number: int, value: Any) -> str:
    if isinstance(value, str):
        return f'{number}="{value}"'
    if isinstance(value, list):
        return f"{ARRAY_KEY_BASE - number}={','.join(map(_number, [len(value), *value]))}"
    return f"{number}={_number(value)}"


def _number(value: float) -> str:
    """ncnn tells a float from an integer by its spelling, and reads 15 characters. Nine digits give every float32."""
    if isinstance(value, int):
        return str(value)
    assert math.isfinite(value), "ncnn cannot parse it, so the rules make such a number a MemoryData."
    return f"{value:.8e}"
