"""Lists the contents of an IR file from its XML, without OpenVINO and without the weights.

The XML has `<layer>`s with numbered `<port>`s, and `<edge>`s from an output port to an input port. Inputs, outputs and
weights are layers too, of the types Parameter, Result and Const. An If or a Loop holds further `<layers>`.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from torchferry.core.interface import METADATA_KEY, Port
from torchferry.core.job_results import Node
from torchferry.targets.listing import Listing

#: The entry of the net's `rt_info` that holds, as JSON, the line of the model's source for the name of each layer.
SOURCE_KEY = "torchferry_source_lines"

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
    source_lines = dict(json.loads(_rt_info(net, SOURCE_KEY) or "{}"))
    for node in nodes:
        node["where"] = source_lines.get(node["name"])
    return Listing(
        inputs=[node["outputs"][0] for node in layers if node["op_type"] == "Parameter"],
        outputs=[node["inputs"][0] for node in layers if node["op_type"] == "Result"],
        nodes=[node for node in nodes if node["op_type"] not in ("Parameter", "Result", "Const")],
        parameters=sum(math.prod(int(size or 0) for size in weight["shape"]) for weight in weights),
        metadata=_rt_info(net, METADATA_KEY),
        bytes_beside=path.with_suffix(".bin").stat().st_size if weights else 0,
    )


def _rt_info(net: Element, key: str) -> str | None:
    """Depending on the release, the key is the tag of an entry or its name."""
    for entry in net.iterfind("rt_info/*"):
        if key in (entry.tag, entry.get("name")):
            return entry.get("value")
    return None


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
        yield Node(
            name=layer.get("name", ""),
            op_type=layer.get("type", ""),
            inputs=[feeding[layer.get("id"), port.get("id")] for port in layer.iterfind("input/port")],
            outputs=[tensors[layer.get("id"), port.get("id")] for port in layer.iterfind("output/port")],
            where=None,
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
