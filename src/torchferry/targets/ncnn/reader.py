"""Lists the contents of a `.param` file, without ncnn. The worker imports this too.

After the magic number and the counts of layers and blobs, each line is a layer: its type and name, how many blobs it
reads and writes, their names, and its parameters by number.

    Convolution conv1 1 1 x conv1_out 0=64 1=3 6=1728
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import NamedTuple

from torchferry.core.interface import Port
from torchferry.core.job_results import Node
from torchferry.targets.listing import Listing, named
from torchferry.targets.ncnn import model_files
from torchferry.targets.ncnn.layer_types import AXIS_NAMES, CONVOLUTIONS, PARAMETERS, SHAPE_HINTS

#: An array's key is this minus the number of its parameter.
ARRAY_KEY_BASE = -23300
#: The gates of each recurrent layer, and its rows of biases.
_RECURRENT_ROWS = {"RNN": (1, 1), "GRU": (3, 4), "LSTM": (4, 4)}
_BIDIRECTIONAL = 2


class Layer(NamedTuple):
    """One line of a `.param` file."""

    type: str
    name: str
    inputs: list[str]
    outputs: list[str]
    #: The text of each parameter, by its key.
    parameters: dict[int, str]

    def number(self, name: str, default: int = 0) -> int:
        return int(self.parameters.get(PARAMETERS[self.type][name], default))


def read_layers(path: Path) -> list[Layer]:
    """Raises ValueError for a damaged file."""
    magic, counts, *lines = [line.split() for line in path.read_text("utf-8").splitlines() if line.strip()]
    layer_count = int(counts[0])
    if magic != [model_files.MAGIC] or len(lines) < layer_count:
        raise ValueError("The file is not in ncnn's text format, or is truncated.")
    return [_parse_layer(*words) for words in lines[:layer_count]]


def _parse_layer(layer_type: str, name: str, input_count: str, output_count: str, *words: str) -> Layer:
    first_output = int(input_count)
    first_parameter = first_output + int(output_count)
    pairs = [word.partition("=") for word in words[first_parameter:]]
    parameters = {int(key): value for key, _, value in pairs}
    return Layer(layer_type, name, list(words[:first_output]), list(words[first_output:first_parameter]), parameters)


def read(path: Path) -> Listing:
    """The outputs of a file from another tool are the blobs that no layer reads."""
    layers = read_layers(path)
    known = {port["name"]: port for layer in layers for port in _hinted_ports(layer)}
    read_blobs = {name for layer in layers for name in layer.inputs}
    nodes = [
        Node(
            name=layer.name,
            op_type=layer.type,
            inputs=named(layer.inputs, known),
            outputs=named(layer.outputs, known),
            where=None,
        )
        for layer in layers
        if layer.type != "Input"
    ]
    return Listing(
        inputs=named(name for layer in layers if layer.type == "Input" for name in layer.outputs),
        outputs=named(name for layer in layers for name in layer.outputs if name not in read_blobs),
        nodes=nodes,
        parameters=sum(map(_weight_count, layers)),
        metadata=model_files.read_metadata(path),
    )


def _hinted_ports(layer: Layer) -> list[Port]:
    """A hint for one blob is its rank, and then w, h and c. Newer files have d before c."""
    hints = layer.parameters.get(ARRAY_KEY_BASE - SHAPE_HINTS)
    if hints is None:
        return []
    _, *numbers = map(int, hints.split(","))
    step = len(numbers) // max(len(layer.outputs), 1)
    ports = []
    for index, name in enumerate(layer.outputs):
        rank, *sizes = numbers[index * step : (index + 1) * step]
        size_of = dict(zip(reversed(AXIS_NAMES[len(sizes)]), sizes))
        ports.append(Port(name=name, shape=[size_of[axis] for axis in AXIS_NAMES.get(rank, "")], dtype="float32"))
    return ports


def _weight_count(layer: Layer) -> int:
    """Counts the weights of the layers that we write."""
    if layer.type in CONVOLUTIONS:
        return layer.number("weight_data_size") + layer.number("bias_term") * layer.number("num_output")
    match layer.type:
        case "MemoryData":
            return math.prod(layer.number(axis) or 1 for axis in "cdhw")
        case "Gemm":
            return layer.number("n") * (layer.number("k") * layer.number("constant_b") + layer.number("constant_c"))
        case "Embed":
            return layer.number("weight_data_size")
        case "LayerNorm":
            return 2 * layer.number("affine_size") * layer.number("affine", 1)
        case "RMSNorm":
            return layer.number("affine_size") * layer.number("affine", 1)
        case "GroupNorm":
            return 2 * layer.number("channels")
        case "BatchNorm":
            return 4 * layer.number("channels")
        case "PReLU":
            return layer.number("num_slope")
        case "RNN" | "GRU" | "LSTM":
            gates, bias_rows = _RECURRENT_ROWS[layer.type]
            size = layer.number("num_output")
            directions = 2 if layer.number("direction") == _BIDIRECTIONAL else 1
            return layer.number("weight_data_size") + directions * size * (gates * size + bias_rows)
    return 0
