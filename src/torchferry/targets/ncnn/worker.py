"""The child process that runs files in ncnn. `runtimes/serving.py` calls its commands.

A file describes one element of the batch. Axis 0 of every array here is the batch, and the file runs once for each.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torchferry.runtimes import serving
from torchferry.targets.ncnn import model_files, reader

_REPLIES = serving.claim_reply_pipe()

import ncnn  # noqa: E402
import numpy as np  # noqa: E402

Arrays = dict[str, np.ndarray]

#: The most axes that a blob has.
_MAX_RANK = 4


def _load(path: Path) -> ncnn.Net:
    """The net computes in float32, which ncnn does not by default on a processor that has float16."""
    weights = model_files.weights_file(path)
    if not weights.is_file():
        raise ValueError(f"{path.name} lacks its weights file, {weights.name}.")
    net = ncnn.Net()
    net.opt.use_vulkan_compute = False
    net.opt.use_fp16_packed = False
    net.opt.use_fp16_storage = False
    net.opt.use_fp16_arithmetic = False
    net.opt.use_bf16_storage = False
    if serving.THREADS:
        net.opt.num_threads = serving.THREADS
    if net.load_param(str(path)):
        raise ValueError(f"{path.name} is damaged, or has a layer that is not built in.")
    if net.load_model(str(weights)):
        raise ValueError(f"{weights.name} is truncated, or belongs to another model.")
    return net


def _as_blob_type(name: str, array: np.ndarray) -> np.ndarray:
    """A blob holds float32, or int32 for integers and bools."""
    if not array.size or not 0 < array.ndim <= _MAX_RANK + 1:
        raise ValueError(f"'{name}' must have a batch axis and at most {_MAX_RANK} others, none of them empty.")
    if array.dtype.kind == "f":
        return array.astype(np.float32, copy=False)
    narrow = array.astype(np.int32)
    if (narrow != array).any():
        raise ValueError(f"'{name}' has values that do not fit into int32.")
    return narrow


def _run_element(net: ncnn.Net, element: Arrays, names: Sequence[str], keeps_blobs: bool) -> list[np.ndarray]:
    with net.create_extractor() as extractor:
        extractor.set_light_mode(not keeps_blobs)
        for name, array in element.items():
            extractor.input(name, ncnn.Mat(array).clone())  # A Mat only borrows the array, and layers work in place.
        results = []
        for name in names:
            status, blob = extractor.extract(name)
            if status or blob.empty():
                raise RuntimeError(f"It cannot compute '{name}'.")
            results.append(np.array(blob))
        return results


def _run_batch(net: ncnn.Net, feed: Arrays, names: Sequence[str], keeps_blobs: bool = False) -> Arrays:
    """Returns the blobs with these names, each stacked over the batch."""
    feed = {name: _as_blob_type(name, array) for name, array in feed.items()}
    batch_sizes = {len(array) for array in feed.values()} or {1}
    if len(batch_sizes) > 1:
        raise ValueError("Axis 0 of every input is the batch, and must have one size.")
    rows = []
    for index in range(batch_sizes.pop()):
        element = {name: np.ascontiguousarray(array[index]) for name, array in feed.items()}
        rows.append(_run_element(net, element, names, keeps_blobs))
    return {name: np.stack(column) for name, column in zip(names, zip(*rows))}


def _as_port(array: np.ndarray, port: dict[str, Any]) -> np.ndarray:
    """Gives an output its declared type and rank. A blob has an axis even where an element is a single number."""
    if len(port["shape"]) == 1:
        array = array[:, 0]
    return array.astype(port["dtype"], copy=False)


def _open(path: str) -> tuple[Callable[[Arrays], Arrays], dict[str, Any]]:
    """Returns a function that runs the file, and facts about it. Only our metadata has shapes and types."""
    net = _load(Path(path))
    metadata = model_files.read_metadata(Path(path))
    inputs = [serving.describe_port(name, None, "float32") for name in net.input_names()]
    outputs = [serving.describe_port(name, None, "float32") for name in net.output_names()]
    if metadata is not None:
        outputs = json.loads(metadata)["outputs"]

    def run(feed: Arrays) -> Arrays:
        blobs = _run_batch(net, feed, [port["name"] for port in outputs])
        return {port["name"]: _as_port(blobs[port["name"]], port) for port in outputs}

    return run, {"inputs": inputs, "outputs": outputs, "metadata": metadata}


def _activations(path: str, feed: Arrays) -> Arrays:
    """Returns the result of every layer that computes one."""
    layers = [layer for layer in reader.read_layers(Path(path)) if layer.type not in ("Input", "Split", "MemoryData")]
    names = [name for layer in layers for name in layer.outputs]
    return _run_batch(_load(Path(path)), feed, names, keeps_blobs=True)


serving.serve(_REPLIES, _open, trace=_activations)
