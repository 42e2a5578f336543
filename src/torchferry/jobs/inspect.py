"""`inspect`: what is in a file of any target, found without reading its weights."""

from __future__ import annotations

import collections
import json
import struct
from pathlib import Path

from google.protobuf.message import DecodeError

from torchferry.core.errors import UsageError
from torchferry.core.interface import read_interface
from torchferry.core.job_results import Contents
from torchferry.core.staging import head_of
from torchferry.targets import registry

#: What a reader raises when it follows the offsets and lengths of a damaged file.
_DAMAGED = (ValueError, LookupError, TypeError, RecursionError, DecodeError, struct.error)
_CHECKPOINT_SUFFIXES = (".pth", ".pt", ".ckpt", ".safetensors")
#: How `torch.save` starts a file: as a zip archive, or before torch 1.6 as a pickle of its magic number.
_CHECKPOINT_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")


def is_checkpoint(path: Path) -> bool:
    """People give a checkpoint any name, such as `model.pth.tar` or `g_02500000`."""
    if not path.is_file():
        return False
    return path.suffix.lower() in _CHECKPOINT_SUFFIXES or head_of(path, 4) in _CHECKPOINT_STARTS


def run(path: Path, with_nodes: bool) -> Contents:
    target = registry.of_file(path)
    try:
        listing = target.read_listing(path, with_shapes=with_nodes)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror or error}.") from error
    except _DAMAGED as error:
        raise UsageError(f"{path} is no model that we can read, or it is truncated.") from error
    interface = read_interface(listing.inputs, listing.outputs, listing.metadata, path)
    operators = collections.Counter(node["op_type"] for node in listing.nodes)
    return Contents(
        file=str(path),
        target=target.name,
        size=target.size(path) + listing.bytes_beside,
        inputs=interface.inputs,
        outputs=interface.outputs,
        parameters=listing.parameters,
        opset=listing.opset,
        operators=dict(operators.most_common()),
        metadata=json.loads(listing.metadata or "null"),
        nodes=listing.nodes if with_nodes else [],
    )
