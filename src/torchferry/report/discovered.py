"""Words for what was found about a bare checkpoint: the model, and where each of its arguments came from."""

from __future__ import annotations

from torchferry.core.result import Discovered, DiscoveredArgument

_HEADINGS = {
    "user": "given",
    "weights": "shown by the weights",
    "checkpoint": "read from the checkpoint",
    "repo": "read from the repo",
    "default": "only a default",
    "guess": "only a guess",
}


def describe_discovered(discovered: Discovered | None) -> dict[str, list[str]]:
    """The lines of a summary, by their title."""
    if discovered is None:
        return {}
    groups: dict[str, list[str]] = {}
    for source in _HEADINGS:
        for argument in discovered["arguments"]:
            if argument["source"] == source:
                groups.setdefault(_heading(argument), []).append(f"{argument['name']}={argument['value']}")
    lines = [f"{heading}: {', '.join(arguments)}" for heading, arguments in groups.items()]
    if discovered["model"]:
        lines.insert(0, discovered["model"])
    if discovered["inputs"]:
        lines.append(f"by trial runs: {' '.join(f'--input {spec}' for spec in discovered['inputs'])}")
    return {"discovered": lines}


def _heading(argument: DiscoveredArgument) -> str:
    heading = _HEADINGS[argument["source"]]
    if argument["source"] == "repo" and argument["where"]:
        return f"{heading}, {argument['where'].partition(':')[0]}"
    return heading
