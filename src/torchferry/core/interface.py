"""What a file takes and gives, and how that is stored in it. `doctor` needs this to import with no NumPy."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

from torchferry.core.errors import UsageError, describe_exception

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


class QuantizationError(TypedDict):
    """For a file in fp16 or int8: how far it is from the float one, and how far it was allowed to be."""

    kind: str
    error: float
    max_error: float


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
    #: How an image becomes an input, and the names of a classifier's classes.
    image: Mapping[str, Any] = field(default_factory=dict)
    labels: Sequence[str] = ()
    #: The sizes of the dynamic axes at conversion.
    example: Sizes = field(default_factory=dict)
    ranges: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    #: Why running it here proves less than it seems to.
    caveat: str | None = None
    precision: QuantizationError | None = None

    @property
    def to_file(self) -> Sequence[int]:
        """The order that takes four axes from the model's layout to the file's."""
        return TO_NHWC if self.channels_last else range(4)

    @property
    def to_model(self) -> Sequence[int]:
        return TO_NCHW if self.channels_last else range(4)


def permute_ports(ports: Sequence[Port], order: Sequence[int]) -> list[Port]:
    """Those of four axes with their axes in this order."""
    return [
        port | {"shape": [port["shape"][axis] for axis in order]} if len(port["shape"]) == 4 else port for port in ports
    ]


def describe_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def describe_shape(shape: Iterable[object]) -> str:
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"


def write_metadata(interface: Interface, with_ports: bool = False) -> str:
    """ONNX names the axes of its ports itself, and keeps them in order. Other formats do not."""
    stored = {"version": METADATA_VERSION, "valid_for": interface.valid_for, "verified": interface.verified}
    ports = {"inputs": interface.inputs, "outputs": interface.outputs, "channels_last": interface.channels_last}
    hints = {name: value for name, value in (("image", interface.image), ("labels", interface.labels)) if value}
    narrowed = {"precision": interface.precision} if interface.precision else {}
    return json.dumps(stored | hints | narrowed | (ports if with_ports else {}))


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
        hints = dict(stored.get("image", {})), list(map(str, stored.get("labels", ())))
        last, narrow = bool(stored.get("channels_last")), stored.get("precision")
        facts = (
            QuantizationError(kind=narrow["kind"], error=narrow["error"], max_error=narrow["max_error"])
            if narrow
            else None
        )
        return Interface(next(ends), next(ends), limits, stored.get("verified"), last, *hints, precision=facts)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"The torchferry metadata in {file} is damaged: {describe_exception(error)}") from error
