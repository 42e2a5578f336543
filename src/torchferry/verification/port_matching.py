"""Which of a file's tensors is which of the model's: by name, else by position."""

from __future__ import annotations

from collections.abc import Sequence

from torchferry.core.arrays import Feed
from torchferry.core.errors import MismatchError
from torchferry.core.interface import Port, describe_shape
from torchferry.shapes.axes import Axes, contradicts_port


def match_ports(ports: Sequence[Port], names: Sequence[str], kind: str) -> dict[str, str]:
    """The model's name for each of the file's."""
    paired = {port["name"]: port["name"] for port in ports if port["name"] in names}
    unclaimed = [name for name in names if name not in paired]
    unnamed = [port["name"] for port in ports if port["name"] not in paired]
    # Exporters drop inputs that go unused. If one was baked in instead, changing it will show that.
    if len(unnamed) > len(unclaimed) or (kind == "output" and len(unnamed) != len(unclaimed)):
        listed = ", ".join(port["name"] for port in ports)
        raise MismatchError(
            f"The file has {len(ports)} {kind}s ({listed}), and the model {len(names)} ({', '.join(names)})."
        )
    return paired | dict(zip(unnamed, unclaimed))


def declared_axes(ports: Sequence[Port], paired: dict[str, str], example: Feed, given: Axes) -> Axes:
    """The axes that the user names, and those that the file says are dynamic."""
    axes = Axes({name: dict(labels) for name, labels in given.labels.items()}, ranges=given.ranges)
    known = dict(given.example)
    for port in ports:
        name, shape = paired[port["name"]], port["shape"]
        tensor = example[name]
        if contradicts_port(port, tensor.shape) or port["dtype"] != tensor.dtype.name:
            raise MismatchError(
                f"The file takes '{port['name']}' as {describe_shape(shape)} {port['dtype']}, but the example's "
                f"'{name}' is {describe_shape(tensor.shape)} {tensor.dtype}."
            )
        for index, size in enumerate(shape):
            if not isinstance(size, int) or size < 0:
                is_usable = isinstance(size, str) and known.setdefault(size, tensor.shape[index]) == tensor.shape[index]
                axes.labels.setdefault(name, {}).setdefault(index, str(size) if is_usable else f"{name}_axis_{index}")
    # An input that the file lacks must still fit the others, so an axis of the same size there follows theirs.
    for name in example.keys() - paired.values() - axes.labels.keys():
        own = example[name].shape
        for other, labels in list(axes.labels.items()):
            alike = {i: label for i, label in labels.items() if own[i : i + 1] == example[other].shape[i : i + 1]}
            axes.labels[name] = alike | axes.labels.get(name, {})
    axes.example = axes.sizes(example)
    return axes
