"""The input contract: a file's tensors, their named axes, and the sizes for which it is valid."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

from torchferry.core import expr
from torchferry.core.errors import UsageError, describe, suggest

METADATA_KEY = "torchferry"
METADATA_VERSION = 1

Sizes = dict[str, int]
TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


class Port(TypedDict):
    """An input or output. A string in `shape` names a dynamic axis; None is one without a name."""

    name: str
    shape: list[int | str | None]
    dtype: str


class Limit(TypedDict):
    """One condition on the axes. `condition` is an expression in the form of `expr.to_json`."""

    text: str
    condition: Any
    where: NotRequired[str]


@dataclass
class Interface:
    """A file of any target, as a program that runs it sees it."""

    inputs: list[Port]
    outputs: list[Port]
    valid_for: list[Limit] = field(default_factory=list)
    #: None for a file from another tool.
    verified: bool | None = None
    #: Whether its tensors of four axes are NHWC, where the model's are NCHW.
    channels_last: bool = False
    #: The sizes of the dynamic axes at conversion.
    example: Sizes = field(default_factory=dict)


def permuted(ports: Sequence[Port], order: Sequence[int]) -> list[Port]:
    """Those of four axes with their axes in this order."""
    return [
        port | {"shape": [port["shape"][axis] for axis in order]} if len(port["shape"]) == 4 else port for port in ports
    ]


@dataclass
class Axes:
    """Which axes of which inputs are dynamic, their sizes in the example, and the user's bounds."""

    labels: dict[str, dict[int, str]] = field(default_factory=dict)
    example: Sizes = field(default_factory=dict)
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)

    def bounds(self, name: str) -> tuple[int, float]:
        return self.ranges.get(name, (min(1, self.example[name]), math.inf))

    def symbol(self, name: str) -> expr.Expr:
        return expr.axis(name, *self.bounds(name))

    def shape(self, name: str, example: Sequence[int], sizes: Mapping[str, Any]) -> list[Any]:
        """The shape of an input when the axes have these sizes."""
        labels = self.labels.get(name, {})
        return [sizes[labels[index]] if index in labels else size for index, size in enumerate(example)]

    def sizes(self, shapes: Mapping[str, Sequence[int]]) -> Sizes:
        """The size of each axis in inputs of these shapes."""
        sizes: Sizes = {}
        for name, labels in self.labels.items():
            for index, label in labels.items():
                size = int(shapes[name][index])
                if sizes.setdefault(label, size) != size:
                    raise UsageError(
                        f"Axes named '{label}' must have one size, but axis {index} of '{name}' has {size} "
                        f"and an earlier one has {sizes[label]}.",
                        hint="Give axes that may differ different names.",
                    )
        return sizes

    def restrict(self, ranges: Mapping[str, tuple[int, int]] | None) -> None:
        for label, bounds in (ranges or {}).items():
            self.ranges[label] = _range(label, bounds, self.example)

    def without(self, fixed: Iterable[str]) -> Axes:
        gone = set(fixed)
        return Axes(
            {
                name: {i: label for i, label in labels.items() if label not in gone}
                for name, labels in self.labels.items()
            },
            {label: size for label, size in self.example.items() if label not in gone},
            {label: bounds for label, bounds in self.ranges.items() if label not in gone},
        )


def _range(label: str, bounds: Any, example: Mapping[str, int]) -> tuple[int, int]:
    if label not in example:
        raise UsageError(f"`ranges` names '{label}', which is no dynamic axis.", hint=suggest(str(label), example))
    match bounds:
        case [int(lowest), int(highest)] if 0 <= lowest <= highest:
            if not lowest <= example[label] <= highest:
                raise UsageError(f"The example has {label}={example[label]}, outside its range {lowest} to {highest}.")
            return lowest, highest
    raise UsageError(f"The range of '{label}' must be two sizes, the lower first, not {bounds!r}.")


def range_limits(axes: Axes) -> list[Limit]:
    return [
        Limit(text=f"{name} is between {low} and {high}", condition=["and", ["le", low, name], ["le", name, high]])
        for name, (low, high) in axes.ranges.items()
    ]


def with_axis(limits: Sequence[Limit], old: str, new: int | str | None) -> list[Limit]:
    """The limits once an axis has another name, or a fixed size."""

    def changed(part: Any) -> Any:
        return [part[0], *map(changed, part[1:])] if isinstance(part, list) else new if part == old else part

    result = []
    for limit in limits:
        condition = changed(limit["condition"])
        try:
            if not expr.evaluate_json(condition, {}):
                raise UsageError(f"The file is valid only where {limit['text']}, so that axis cannot be {new}.")
        except KeyError:
            result.append(
                Limit(text=re.sub(rf"\b{re.escape(old)}\b", lambda _: str(new), limit["text"]), condition=condition)
            )
    return result


def describe_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def describe_shape(shape: Iterable[object]) -> str:
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"


def broken_limit(limits: Iterable[Limit], sizes: Mapping[str, int]) -> Limit | None:
    """The first limit that these sizes break. One on an axis that is not among them says nothing."""
    for limit in limits:
        try:
            if not expr.evaluate_json(limit["condition"], sizes):
                return limit
        except KeyError:
            continue
    return None


def write_metadata(interface: Interface, with_ports: bool = False) -> str:
    """ONNX names the axes of its ports itself, and keeps them in order. Other formats do not."""
    stored = {"version": METADATA_VERSION, "valid_for": interface.valid_for, "verified": interface.verified}
    ports = {"inputs": interface.inputs, "outputs": interface.outputs, "channels_last": interface.channels_last}
    return json.dumps(stored | (ports if with_ports else {}))


def read_interface(inputs: list[Port], outputs: list[Port], metadata: str | None, file: object) -> Interface:
    """From the ports that a file declares, and what we stored in it. A file from another tool has no limits."""
    if metadata is None:
        return Interface(inputs, outputs)
    try:
        stored = json.loads(metadata)
        if stored["version"] > METADATA_VERSION:
            raise UsageError(
                f"{file} holds torchferry metadata of version {stored['version']}; this release reads "
                f"up to version {METADATA_VERSION}.",
                hint="Upgrade torchferry.",
            )
        ends = (
            [Port(name=port["name"], shape=list(port["shape"]), dtype=port["dtype"]) for port in stored.get(end, own)]
            for end, own in (("inputs", inputs), ("outputs", outputs))
        )
        limits = [Limit(text=limit["text"], condition=limit["condition"]) for limit in stored["valid_for"]]
        return Interface(next(ends), next(ends), limits, stored.get("verified"), bool(stored.get("channels_last")))
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"The torchferry metadata in {file} is damaged: {describe(error)}") from error
