"""Lists the contents of an IR file from its XML, without OpenVINO and without the weights.

The XML has `<layer>`s with numbered `<port>`s, and `<edge>`s from an output port to an input port. Inputs, outputs and
weights are layers too, of the types Parameter, Result and Const. An If or a Loop holds further `<layers>`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from torchferry.core.interface import METADATA_KEY, Port
from torchferry.core.job_results import Node
from torchferry.targets.listing import Listing

#: The entry of a layer's `rt_info` that holds its line of the model's source.
SOURCE_KEY = "source_line"

#: The types whose names do not follow the pattern of `FP32`, `I64` and `U8`.
_DTYPES = {"BOOL": "bool", "BF16": "bfloat16"}
_DTYPE_PREFIXES = {"FP": "float", "I": "int", "U": "uint"}


def read(path: Path) -> Listing:
    try:
        net = ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise ValueError("it is no XML") from error
    if net.tag != "net" or net.find("layers") is None:
        raise ValueError("it holds no layers")
    layers = list(_layers(net))
    inner_layers = [layer for body in net.iterfind("layers//layers/..") for layer in _layers(body)]
    nodes = layers + inner_layers
    weights = [node["outputs"][0] for node in nodes if node["op_type"] == "Const"]
    metadata = net.find(f"rt_info//*[@name='{METADATA_KEY}']")
    if metadata is None:
        metadata = net.find(f"rt_info/{METADATA_KEY}")
    return Listing(
        inputs=[node["outputs"][0] for node in layers if node["op_type"] == "Parameter"],
        outputs=[node["inputs"][0] for node in layers if node["op_type"] == "Result"],
        nodes=[node for node in nodes if node["op_type"] not in ("Parameter", "Result", "Const")],
        parameters=sum(math.prod(int(size or 0) for size in weight["shape"]) for weight in weights),
        metadata=None if metadata is None else metadata.get("value"),
        bytes_beside=path.with_suffix(".bin").stat().st_size if weights else 0,
    )


def _layers(graph: Element) -> Iterator[Node]:
    """Yields the layers of the net or of one body."""
    layers = graph.findall("layers/layer")
    tensors = {}
    for layer in layers:
        for port in layer.iterfind("output/port"):
            tensors[layer.get("id"), port.get("id")] = _describe_tensor(port, layer)
    feeding = {}
    for edge in graph.iterfind("edges/edge"):
        feeding[edge.get("to-layer"), edge.get("to-port")] = tensors[edge.get("from-layer"), edge.get("from-port")]
    for layer in layers:
        source = layer.find(f"rt_info/*[@name='{SOURCE_KEY}']")
        yield Node(
            name=layer.get("name", ""),
            op_type=layer.get("type", ""),
            inputs=[feeding[layer.get("id"), port.get("id")] for port in layer.iterfind("input/port")],
            outputs=[tensors[layer.get("id"), port.get("id")] for port in layer.iterfind("output/port")],
            where=None if source is None else source.get("value"),
        )


def _describe_tensor(port: Element, layer: Element) -> Port:
    """A tensor's names are separated by commas, and a comma within one has a backslash."""
    names = [name.replace("\\,", ",") for name in re.split(r"(?<!\\),", port.get("names", "")) if name]
    sizes = [dim.text or "" for dim in port.iterfind("dim")]
    return Port(
        name=min(names, default=layer.get("name", "")),
        shape=[int(size) if size.isdigit() else None for size in sizes],
        dtype=_dtype(port.get("precision", "")),
    )


def _dtype(precision: str) -> str:
    match = re.fullmatch(r"(FP|I|U)(\d+)", precision)
    if match is None:
        return _DTYPES.get(precision, precision.lower())
    return _DTYPE_PREFIXES[match[1]] + match[2]
