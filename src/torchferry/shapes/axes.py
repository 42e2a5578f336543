"""The input contract: the named dynamic axes of a file's inputs, and the limits on their sizes.

A dynamic axis has a name, such as "batch". Axes of the same name always have the same size, in whichever input they
are. A `Limit` is a condition on those sizes, such as "height is a multiple of 32", which a file stores as `valid_for`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchferry.core.errors import UsageError, suggest
from torchferry.core.interface import Limit, Port, Sizes
from torchferry.shapes import expr

#: Runtimes index an axis with 32 bits. A range that ends here has no upper end of its own.
LARGEST_SIZE = 2**31 - 1


@dataclass
class Axes:
    """The dynamic axes of a model's or a file's inputs. The reference that a file is verified against owns one."""

    #: For each input, the name of each dynamic axis by its index: `{"image": {0: "batch", 2: "height"}}`.
    labels: dict[str, dict[int, str]] = field(default_factory=dict)
    #: The size of each axis in the example.
    example: Sizes = field(default_factory=dict)
    #: The lowest and the highest size, both inclusive, of the axes for which the user gave a range.
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)

    def bounds(self, name: str) -> tuple[int, float]:
        """Returns the range of an axis. By default it starts at 1, or at 0 if it is empty in the example."""
        default = (min(1, self.example[name]), math.inf)
        return self.ranges.get(name, default)

    def symbol(self, name: str) -> expr.Expr:
        """Returns the expression for the size of an axis."""
        return expr.axis(name, *self.bounds(name))

    def shape(self, name: str, example: Sequence[int], sizes: Mapping[str, Any]) -> list[Any]:
        """Returns the shape of the input `name` when the axes have these sizes, given its shape in the example."""
        labels = self.labels.get(name, {})
        return [sizes[labels[index]] if index in labels else size for index, size in enumerate(example)]

    def sizes(self, inputs: Mapping[str, Any]) -> Sizes:
        """Reads the size of each axis from these arrays or tensors."""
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
        """Checks the ranges that the user gave, and stores them."""
        for label, bounds in (ranges or {}).items():
            self.ranges[label] = _checked_range(label, bounds, self.example)

    def without(self, fixed: Iterable[str]) -> Axes:
        """Returns a copy in which these axes are static."""
        static = set(fixed)
        labels = {}
        for name, input_labels in self.labels.items():
            labels[name] = {index: label for index, label in input_labels.items() if label not in static}
        example = {label: size for label, size in self.example.items() if label not in static}
        ranges = {label: bounds for label, bounds in self.ranges.items() if label not in static}
        return Axes(labels, example, ranges)


def _checked_range(label: str, bounds: object, example: Mapping[str, int]) -> tuple[int, int]:
    if label not in example:
        raise UsageError(f"`ranges` names '{label}', which is not a dynamic axis.", hint=suggest(str(label), example))
    match bounds:
        case [int(lowest), int(highest)] if 0 <= lowest <= highest:
            if not lowest <= example[label] <= highest:
                raise UsageError(f"The example has {label}={example[label]}, outside its range {lowest} to {highest}.")
            return lowest, highest
    raise UsageError(f"The range of '{label}' must be two sizes, the lower first, not {bounds!r}.")


def range_limits(axes: Axes) -> list[Limit]:
    """Returns the user's ranges as limits."""
    return [_range_limit(name, low, high) for name, (low, high) in axes.ranges.items()]


def _range_limit(name: str, low: int, high: int) -> Limit:
    if high == LARGEST_SIZE:
        return Limit(text=f"{name} is at least {low}", condition=["le", low, name])
    return Limit(text=f"{name} is between {low} and {high}", condition=["and", ["le", low, name], ["le", name, high]])


def substitute_axis(limits: Sequence[Limit], old: str, new: int | str | None) -> list[Limit]:
    """Returns the limits that remain once the axis `old` is renamed to `new`, or fixed at that size.

    A limit that no longer depends on any axis is dropped if it holds, and raises UsageError if it does not.
    """
    remaining = []
    for limit in limits:
        condition = _substitute(limit["condition"], old, new)
        try:
            holds = expr.evaluate_json(condition, {})
        except KeyError:  # it still depends on an axis
            text = re.sub(rf"\b{re.escape(old)}\b", lambda _: str(new), limit["text"])
            remaining.append(Limit(text=text, condition=condition))
            continue
        if not holds:
            raise UsageError(f"The file is valid only where {limit['text']}, so that axis cannot be {new}.")
    return remaining


def _substitute(condition: Any, old: str, new: int | str | None) -> Any:
    """Replaces an axis in a condition that has the form of `expr.to_json`."""
    if isinstance(condition, list):
        operands = [_substitute(operand, old, new) for operand in condition[1:]]
        return [condition[0], *operands]
    return new if condition == old else condition


def is_fixed_size(size: object) -> bool:
    """Whether an entry in a port's shape is a static size. A dynamic axis is a name, None or a negative number."""
    return isinstance(size, int) and size >= 0


def contradicts_port(port: Port, shape: Sequence[int]) -> bool:
    """Whether an array of this shape contradicts the shape that a port declares."""
    declared = port["shape"]
    if not declared:  # it may be a scalar, but its rank may also be unknown
        return False
    if len(declared) != len(shape):
        return True
    return any(is_fixed_size(size) and size != actual for size, actual in zip(declared, shape))


def broken_limit(limits: Iterable[Limit], sizes: Mapping[str, int]) -> Limit | None:
    """Returns the first limit that these sizes break. A limit on an axis that is not in `sizes` is skipped."""
    for limit in limits:
        try:
            if not expr.evaluate_json(limit["condition"], sizes):
                return limit
        except KeyError:
            continue
        except (ValueError, TypeError, IndexError, ArithmeticError) as error:
            message = f"The file's metadata is damaged: {limit['condition']!r:.80} is not a condition."
            raise UsageError(message) from error
    return None
