"""The job of `torchferry inspect`."""

from __future__ import annotations

import collections
import json
import mmap
import struct
from pathlib import Path

from google.protobuf.message import DecodeError

from torchferry.core.errors import UsageError
from torchferry.core.interface import read_interface
from torchferry.core.job_results import Contents
from torchferry.core.staging import size_of
from torchferry.runtimes import opening
from torchferry.targets.caffe2 import reader as caffe2
from torchferry.targets.listing import Listing
from torchferry.targets.onnx import reader as onnx
from torchferry.targets.tensorflow import reader as tensorflow
from torchferry.targets.tflite import reader as tflite


def _mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _listing(target: str, views: list[memoryview], with_shapes: bool) -> Listing:
    if target == "onnx":
        return onnx.read(views[0], with_shapes)
    if target == "caffe2":
        return caffe2.read(*views)
    return {"tf": tensorflow.read_saved, "tf-frozen": tensorflow.read_frozen, "tflite": tflite.read}[target](views[0])


def read(path: Path, with_nodes: bool) -> Contents:
    target, parts = opening.target_of(path), opening.parts_of(path)
    try:
        listing = _listing(target, list(map(_mapped, parts)), with_nodes)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror or error}.") from error
    except (ValueError, LookupError, TypeError, RecursionError, DecodeError, struct.error) as error:
        raise UsageError(f"{path} is no model that we can read, or it is truncated.") from error
    interface = read_interface(listing.inputs, listing.outputs, listing.metadata, path)
    size = size_of(parts[0].parent) if target == "tf" else sum(map(size_of, parts)) + listing.bytes_beside
    operators = dict(collections.Counter(node["op_type"] for node in listing.nodes).most_common())
    contents = Contents(
        str(path), target, size, interface.inputs, interface.outputs, listing.parameters, listing.opset, operators
    )
    contents.metadata, contents.nodes = json.loads(listing.metadata or "null"), listing.nodes if with_nodes else []
    return contents
