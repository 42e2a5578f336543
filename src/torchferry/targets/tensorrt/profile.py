"""The optimization profile: the smallest, the usual and the largest shapes for which an engine is built."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from torchferry.core.interface import Interface, Port, Sizes
from torchferry.shapes.axes import LARGEST_SIZE, broken_limit
from torchferry.verification.synthetic_inputs import dynamic_axis_names


@dataclass
class Profile:
    """The sizes of the dynamic axes for one file. The engine that we build and the command that we print share it."""

    #: The inputs that have a dynamic axis.
    ports: list[Port]
    smallest: Sizes
    usual: Sizes
    largest: Sizes
    #: The axes that keep the example's size, as the user gave them no range with an upper end.
    fixed: list[str]

    @classmethod
    def of(cls, interface: Interface) -> Self:
        """It has the example's sizes, widened by the user's ranges as far as the file is valid."""
        return cls(
            ports=[port for port in interface.inputs if dynamic_axis_names(port)],
            smallest=_extreme_sizes(interface, largest=False),
            usual=interface.example,
            largest=_extreme_sizes(interface, largest=True),
            fixed=[name for name in interface.example if name not in _closed_ranges(interface)],
        )

    @property
    def is_complete(self) -> bool:
        """Without an example, as for a file that ONNX Runtime cannot run, there are no sizes."""
        return all(name in self.usual for port in self.ports for name in dynamic_axis_names(port).values())

    def shapes(self) -> dict[str, list[list[object]]]:
        """Returns the three shapes of each dynamic input. An axis without a size keeps its name."""
        ends = (self.smallest, self.usual, self.largest)
        return {port["name"]: [_shape_at(port, sizes) for sizes in ends] for port in self.ports}

    def flags(self) -> list[str]:
        """As in `--minShapes=image:1x3x224x224`. A name that has a colon of its own needs quotes."""
        if not self.ports:
            return []
        flags = []
        for index, end in enumerate(("min", "opt", "max")):
            arguments = []
            for name, shapes in self.shapes().items():
                quoted = f"'{name}'" if ":" in name else name
                arguments.append(f"{quoted}:{'x'.join(map(str, shapes[index]))}")
            flags.append(f"--{end}Shapes={','.join(arguments)}")
        return flags

    def holds(self, sizes: Mapping[str, int]) -> bool:
        return all(self.smallest[name] <= size <= self.largest[name] for name, size in sizes.items())

    def __str__(self) -> str:
        """As in `batch=1:8, height=224`."""
        parts = []
        for name in self.usual:
            ends = dict.fromkeys([self.smallest[name], self.largest[name]])
            parts.append(f"{name}={':'.join(map(str, ends))}")
        return ", ".join(parts)


def _shape_at(port: Port, sizes: Sizes) -> list[object]:
    shape: list[object] = list(port["shape"])
    for axis, name in dynamic_axis_names(port).items():
        shape[axis] = sizes.get(name, name)
    return shape


def _closed_ranges(interface: Interface) -> dict[str, tuple[int, int]]:
    """Returns the ranges that have an upper end. An engine reserves memory for its profile's largest shapes."""
    return {name: (low, high) for name, (low, high) in interface.ranges.items() if high != LARGEST_SIZE}


def _extreme_sizes(interface: Interface, largest: bool) -> Sizes:
    """Returns the sizes nearest to one end of the user's ranges for which the file is valid.

    Each axis in turn walks from the end of its range towards the example's size, which is valid.
    """
    sizes = dict(interface.example)
    for name, (low, high) in _closed_ranges(interface).items():
        candidates = range(high, sizes[name], -1) if largest else range(low, sizes[name])
        for size in candidates:
            if not broken_limit(interface.valid_for, sizes | {name: size}):
                sizes[name] = size
                break
    return sizes
