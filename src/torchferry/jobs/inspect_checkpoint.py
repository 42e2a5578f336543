"""`inspect` for a PyTorch checkpoint: its entries and their layers, found without running any of its code."""

from __future__ import annotations

import collections
from pathlib import Path

import torch

from torchferry.core.errors import UsageError
from torchferry.core.job_results import CheckpointContents, CheckpointEntry, Layer
from torchferry.discovery import saved_weights
from torchferry.discovery.settings import Document
from torchferry.sources.models import pickles
from torchferry.sources.models.checkpoints import Entry


def run(path: Path) -> CheckpointContents:
    pickles.check_file(path)
    if pickles.is_torchscript(path):
        raise UsageError(f"{path} is a TorchScript program, not a checkpoint.", hint="Convert it, and inspect that.")
    content, refused = pickles.load(path, trust=False)
    settings = Document()
    settings.add((), saved_weights.stored_settings(content), "checkpoint", path.name)
    return CheckpointContents(
        file=str(path),
        size=path.stat().st_size,
        entries=[_describe(entry) for entry in saved_weights.model_entries(content)],
        settings={".".join(names): values[0].text for names, values in settings.fields.items()},
        code=list(dict.fromkeys(refused)),
    )


def _describe(entry: Entry) -> CheckpointEntry:
    tensors = {key: value for key, value in entry.items.items() if torch.is_tensor(value)}
    prefix = saved_weights.common_prefix(list(tensors))
    dtypes = {key: str(tensor.dtype).removeprefix("torch.") for key, tensor in tensors.items()}
    layers: dict[tuple[str, ...], Layer] = {}
    for key, tensor in tensors.items():
        names = tuple(key.removeprefix(prefix).split("."))
        for end in range(1, len(names) + 1):
            empty = Layer(name=".".join(names[:end]), parameters=0, shape=None, dtype=None)
            layers.setdefault(names[:end], empty)["parameters"] += tensor.numel()
        layers[names].update({"shape": list(tensor.shape), "dtype": dtypes[key]})

    # A module's keys need not be next to each other in the file.
    position = {names: index for index, names in enumerate(layers)}
    in_order = sorted(layers, key=lambda names: [position[names[: end + 1]] for end in range(len(names))])
    return CheckpointEntry(
        name=entry.name or ".",
        prefix=prefix,
        parameters=sum(tensor.numel() for tensor in tensors.values()),
        dtypes=dict(collections.Counter(dtypes.values()).most_common()),
        layers=[layers[names] for names in in_order],
    )
