"""Words for what `inspect` finds in a checkpoint. A run of like layers is shown once, as `0 to 11, each`."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence

from torchferry.core.errors import list_briefly
from torchferry.core.interface import describe_shape
from torchferry.core.job_results import CheckpointContents, Layer

#: A checkpoint may hold a whole config, or a log. `--json` has all of it.
_MAX_SETTINGS = 40
_MAX_VALUE_LENGTH = 60


def describe_checkpoint(contents: CheckpointContents) -> Iterator[dict[str, list[str]]]:
    """Yields the lines of each entry by their title, and then those about the file."""
    for entry in contents.entries:
        children = collections.defaultdict(list)
        for layer in entry["layers"]:
            parent, dot, _ = layer["name"].rpartition(".")
            children[parent + dot].append(layer)
        yield {
            "entry": ["the top level" if entry["name"] == "." else entry["name"]],
            "prefix": [entry["prefix"] or "none"],
            "parameters": [f"{entry['parameters']:,}"],
            "tensors": [", ".join(f"{count} {dtype}" for dtype, count in entry["dtypes"].items())],
            "layers": _tree("", children),
        }
    settings = [f"{name}={text[:_MAX_VALUE_LENGTH]}" for name, text in contents.settings.items()]
    sections = {}
    if not contents.entries:
        sections["entries"] = ["none with named tensors"]
    if settings:
        sections["settings"] = [list_briefly(settings, _MAX_SETTINGS)]
    if contents.code:
        sections["not run"] = [list_briefly(contents.code)]
    if sections:
        yield sections


def _tree(start: str, children: Mapping[str, Sequence[Layer]]) -> list[str]:
    """The lines for the layers whose names have this start, which is empty or ends in a dot."""
    tensors = []
    modules = []
    for layer in children.get(start, []):
        name = layer["name"].removeprefix(start)
        if layer["shape"] is not None:
            tensors.append(f"{name} {describe_shape(layer['shape'])}")
        if f"{layer['name']}." in children:
            modules.append((name, layer["parameters"], _tree(f"{layer['name']}.", children)))

    lines = [", ".join(tensors)] if tensors else []
    for (parameters, inner), run in itertools.groupby(modules, key=lambda module: module[1:]):
        names = [name for name, _, _ in run]
        title = ", ".join(names)
        if len(names) > 2 and names == [
            str(int(names[0]) + step) for step in range(len(names)) if names[0].isdecimal()
        ]:
            title = f"{names[0]} to {names[-1]}"
        if len(names) > 1:
            title += ", each"
        if len(inner) == 1:
            lines.append(f"{title}: {inner[0]}")
        else:
            lines += [f"{title} ({parameters:,})", *(f"  {line}" for line in inner)]
    return lines
