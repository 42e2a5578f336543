"""The input contract: the named axes of a file's inputs, and the sizes for which it is valid."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchferry.core.errors import UsageError, suggest
from torchferry.core.interface import Limit, Port, Sizes
from torchferry.shapes import expr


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

    def sizes(self, inputs: Mapping[str, Any]) -> Sizes:
        """The size of each axis in these arrays or tensors."""
        sizes: Sizes = {}
        for name, labels in self.labels.items():
            for index, label in labels.items():
                size = int(inputs[name].shape[index])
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


def contradicts_port(port: Port, shape: Sequence[int]) -> bool:
    """Whether an array of this shape contradicts what a port declares. One of no axes may be one of unknown rank."""
    fixed = [(size, real) for size, real in zip(port["shape"], shape) if isinstance(size, int) and size >= 0]
    return bool(port["shape"]) and (len(port["shape"]) != len(shape) or any(size != real for size, real in fixed))


def broken_limit(limits: Iterable[Limit], sizes: Mapping[str, int]) -> Limit | None:
    """The first limit that these sizes break. One on an axis that is not among them says nothing."""
    for limit in limits:
        try:
            if not expr.evaluate_json(limit["condition"], sizes):
                return limit
        except KeyError:
            continue
        except (ValueError, TypeError, IndexError, ArithmeticError) as error:
            raise UsageError(f"The file's metadata is damaged: {limit['condition']!r:.80} is no condition.") from error
    return None
