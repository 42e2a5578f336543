"""Matches the inputs and outputs of a file with a model's, when another exporter may have written the file."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from torchferry.core.arrays import Feed
from torchferry.core.errors import MismatchError
from torchferry.core.interface import Port, describe_shape
from torchferry.shapes.axes import Axes, contradicts_port, is_fixed_size


def match_ports(ports: Sequence[Port], names: Sequence[str], kind: str) -> dict[str, str]:
    """Maps the name of each port to one of the model's `names`: equal names first, and the rest by position.

    `kind` is "input" or "output".
    """
    file_names = [port["name"] for port in ports]
    by_name = {name: name for name in file_names if name in names}
    left_in_file = [name for name in file_names if name not in by_name]
    left_in_model = [name for name in names if name not in by_name]

    # A file may lack inputs, as exporters drop unused ones. If one was baked in instead, a probe will show that.
    has_too_many = len(left_in_file) > len(left_in_model)
    lacks_outputs = kind == "output" and len(left_in_file) < len(left_in_model)
    if has_too_many or lacks_outputs:
        raise MismatchError(
            f"The file has {len(ports)} {kind}s ({', '.join(file_names)}), "
            f"and the model {len(names)} ({', '.join(names)})."
        )
    return by_name | dict(zip(left_in_file, left_in_model))


def declared_axes(ports: Sequence[Port], paired: dict[str, str], example: Feed, given: Axes) -> Axes:
    """Returns the axes that the user gave, together with those that the file declares as dynamic.

    `paired` is the result of `match_ports` for these input ports. The result uses the model's names for the inputs.
    """
    axes = Axes({name: dict(labels) for name, labels in given.labels.items()}, ranges=given.ranges)
    first_sizes = dict(given.example)
    for port in ports:
        name = paired[port["name"]]
        array = example[name]
        _check_example_fits(port, name, array)
        for index, declared in enumerate(port["shape"]):
            if is_fixed_size(declared):
                continue
            # The file's name for the axis is used, unless an axis of another size already has that name.
            size = array.shape[index]
            label = f"{name}_axis_{index}"
            if isinstance(declared, str) and first_sizes.setdefault(declared, size) == size:
                label = declared
            axes.labels.setdefault(name, {}).setdefault(index, label)

    dropped = [name for name in example if name not in paired.values() and name not in axes.labels]
    for name in dropped:
        _label_dropped_input(name, axes, example)
    axes.example = axes.sizes(example)
    return axes


def _check_example_fits(port: Port, name: str, array: np.ndarray) -> None:
    if contradicts_port(port, array.shape) or port["dtype"] != array.dtype.name:
        raise MismatchError(
            f"The file takes '{port['name']}' as {describe_shape(port['shape'])} {port['dtype']}, but the example's "
            f"'{name}' is {describe_shape(array.shape)} {array.dtype}."
        )


def _label_dropped_input(name: str, axes: Axes, example: Feed) -> None:
    """Labels the axes of an input that the file lacks, since for the model it must still fit the others.

    Each of its axes follows the first dynamic axis of another input that has the same index and the same size.
    """
    shape = example[name].shape
    for other, labels in list(axes.labels.items()):
        matching = {
            index: label
            for index, label in labels.items()
            if index < len(shape) and shape[index] == example[other].shape[index]
        }
        axes.labels[name] = matching | axes.labels.get(name, {})
