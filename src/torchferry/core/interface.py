"""What a file takes and gives, and the metadata in which that is stored with it.

The metadata is JSON, under the key `torchferry`. docs/verification.md describes its fields.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

from torchferry.core.errors import UsageError, describe_exception

METADATA_KEY = "torchferry"
METADATA_VERSION = 1

#: A size for each dynamic axis, by its name.
Sizes = dict[str, int]

# Permutations of four axes.
TO_NHWC = (0, 2, 3, 1)
TO_NCHW = (0, 3, 1, 2)
SAME_ORDER = (0, 1, 2, 3)


class Port(TypedDict):
    """An input or output. A string in `shape` names a dynamic axis, and None is a dynamic axis without a name."""

    name: str
    shape: list[int | str | None]
    dtype: str


class Limit(TypedDict):
    """One condition on the dynamic axes in `valid_for`. `condition` is an expression in the form of `expr.to_json`."""

    text: str
    condition: Any
    where: NotRequired[str]


class GuardOutcome(TypedDict):
    """A test that the model makes on sizes or values, and how the file accounts for it.

    `outcome` is `proved`, `merged`, `limit` or `checked`. docs/verification.md says what each means.
    """

    where: str | None
    condition: str
    outcome: str


class QuantizationError(TypedDict):
    """For a quantized file: how far it is from the float file, and how far it was allowed to be."""

    kind: str
    error: float
    max_error: float
    #: The error on the made-up inputs of its conversion. Older files lack these two.
    median_probe_error: NotRequired[float]
    worst_probe_error: NotRequired[float]
    #: For int8: the least and the greatest value of each float input in calibration.
    ranges: NotRequired[dict[str, list[float]]]
    #: Its bytes and the seconds of one run, and those of the float file. They are reported, and never stored.
    size: NotRequired[int]
    float_size: NotRequired[int]
    latency: NotRequired[float]
    float_latency: NotRequired[float]


class StatePair(TypedDict):
    """An input that holds state, and the output that the next call gets there."""

    input: str
    output: str


@dataclass
class Interface:
    """A file of any target, as a program that runs it sees it."""

    inputs: list[Port]
    outputs: list[Port]
    valid_for: list[Limit] = field(default_factory=list)
    #: None for a file from another tool.
    verified: bool | None = None
    #: Whether the file's tensors of four axes are NHWC, where the model's are NCHW.
    channels_last: bool = False
    #: The settings by which an image becomes an input.
    image: Mapping[str, Any] = field(default_factory=dict)
    #: The names of a classifier's classes.
    labels: Sequence[str] = ()
    #: The sizes of the dynamic axes in the example, and the user's ranges for them. These two are not stored.
    example: Sizes = field(default_factory=dict)
    ranges: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    #: Why running the file here proves less than it seems to.
    caveat: str | None = None
    precision: QuantizationError | None = None
    #: Which call of which model the file stands for. `sources/call_form.py` writes and reads it.
    call: Mapping[str, Any] | None = None
    #: The inputs and outputs that carry state from one call to the next. They come after the model's own.
    state: list[StatePair] = field(default_factory=list)
    #: For ONNX that was verified elsewhere than in ONNX Runtime: the name that `--for` gave.
    written_for: str | None = None

    @property
    def own_inputs(self) -> list[Port]:
        """The inputs that are no state."""
        return [port for port in self.inputs if all(port["name"] != pair["input"] for pair in self.state)]

    @property
    def own_outputs(self) -> list[Port]:
        return [port for port in self.outputs if all(port["name"] != pair["output"] for pair in self.state)]

    def next_state(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        """Picks from a call's outputs the state that the next call is fed, by input name."""
        return {pair["input"]: outputs[pair["output"]] for pair in self.state}

    @property
    def to_file(self) -> Sequence[int]:
        """The permutation that takes four axes from the model's layout to the file's."""
        return TO_NHWC if self.channels_last else SAME_ORDER

    @property
    def to_model(self) -> Sequence[int]:
        """The permutation that takes four axes from the file's layout to the model's."""
        return TO_NCHW if self.channels_last else SAME_ORDER


def permute_ports(ports: Sequence[Port], order: Sequence[int]) -> list[Port]:
    """Permutes the shapes of the ports that have four axes."""
    permuted = []
    for port in ports:
        if len(port["shape"]) == 4:
            port = port | {"shape": [port["shape"][axis] for axis in order]}
        permuted.append(port)
    return permuted


def describe_sizes(sizes: Mapping[str, int]) -> str:
    """As in `batch=2, height=32`."""
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def describe_shape(shape: Iterable[object]) -> str:
    """As in `1x3x?x(width // 2)`."""
    return "x".join(map(_describe_size, shape)) or "scalar"


def _describe_size(size: object) -> str:
    if size is None:
        return "?"
    text = str(size)
    if " " in text:
        return f"({text})"
    return text


def write_metadata(interface: Interface, with_ports: bool = False) -> str:
    """Returns the JSON to store in a file.

    ONNX itself names the axes of its ports and keeps the ports in order. Other formats do not, and need `with_ports`.
    """
    stored: dict[str, Any] = {
        "version": METADATA_VERSION,
        "valid_for": interface.valid_for,
        "verified": interface.verified,
    }
    if interface.image:
        stored["image"] = interface.image
    if interface.labels:
        stored["labels"] = interface.labels
    if interface.precision:
        stored["precision"] = _stated_precision(interface.precision)
    if interface.written_for:
        stored["for"] = interface.written_for
    if interface.call:
        stored["call"] = interface.call
    if interface.state:
        stored["state"] = interface.state
    if with_ports:
        stored["inputs"] = interface.inputs
        stored["outputs"] = interface.outputs
        stored["channels_last"] = interface.channels_last
    return json.dumps(stored)


def read_interface(inputs: list[Port], outputs: list[Port], metadata: str | None, file: object) -> Interface:
    """Combines the ports that a file declares with its metadata. A file from another tool has none of ours."""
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
        return Interface(
            inputs=_read_ports(stored.get("inputs", inputs)),
            outputs=_read_ports(stored.get("outputs", outputs)),
            valid_for=[Limit(text=limit["text"], condition=limit["condition"]) for limit in stored["valid_for"]],
            verified=stored.get("verified"),
            channels_last=bool(stored.get("channels_last")),
            image=dict(stored.get("image", {})),
            labels=[str(label) for label in stored.get("labels", ())],
            precision=_stated_precision(stored.get("precision")),
            call=stored.get("call"),
            state=[StatePair(input=str(pair["input"]), output=str(pair["output"])) for pair in stored.get("state", ())],
        )
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"The torchferry metadata in {file} is damaged: {describe_exception(error)}") from error


def _read_ports(stored: Iterable[Any]) -> list[Port]:
    return [Port(name=port["name"], shape=list(port["shape"]), dtype=port["dtype"]) for port in stored]


def _stated_precision(stored: Any) -> QuantizationError | None:
    """Returns the fields that a file stores."""
    if not stored:
        return None
    stated = QuantizationError(
        kind=str(stored["kind"]), error=float(stored["error"]), max_error=float(stored["max_error"])
    )
    if "median_probe_error" in stored:
        stated["median_probe_error"] = float(stored["median_probe_error"])
        stated["worst_probe_error"] = float(stored["worst_probe_error"])
    if "ranges" in stored:
        stated["ranges"] = {name: [float(low), float(high)] for name, (low, high) in dict(stored["ranges"]).items()}
    return stated
