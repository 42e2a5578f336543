"""Names the axes that `--dynamic auto` has found. A name is only a label, and changes nothing that a file computes.

    image [*, 3, *, *]    batch, height, width
    ids   [*, *]          batch, length
    nodes [*, 16]         nodes_axis_0, beside edges [2, *], which has no such axis

A second axis of the same kind takes the name of its input too, as in `target_length`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchferry.core.errors import ConversionError, InputRejected
from torchferry.sources.bound_model import BoundModel

_IMAGE_CHANNELS = (1, 3, 4)


class InputAxis(NamedTuple):
    """One axis of one input."""

    input: str
    index: int  # type: ignore[assignment]  # It hides the method of tuples.

    @property
    def default_label(self) -> str:
        return f"{self.input}_axis_{self.index}"


def labels(bound_model: BoundModel, groups: Sequence[Sequence[InputAxis]]) -> dict[str, dict[int, str]]:
    """Returns a value for the option `dynamic`, in which the axes of each group share a name."""
    example = bound_model.example
    dynamic_axes = {axis for group in groups for axis in group}
    batch = _batch(bound_model, groups)
    dynamic: dict[str, dict[int, str]] = {}
    taken = set()
    for group in groups:
        # The input with most axes says most: an image, rather than its mask.
        leader = max(group, key=lambda axis: example[axis.input].ndim)
        varying = [axis.index for axis in dynamic_axes if axis.input == leader.input and axis not in batch]
        has_batch = any(axis.input == leader.input for axis in batch)
        role = _role(leader.index, example[leader.input].shape, sorted(varying), has_batch)
        if group is batch:
            role = "batch"
        candidates = [role, f"{leader.input}_{role}"] if role else []
        label = next((name for name in candidates if name not in taken), leader.default_label)
        taken.add(label)
        for axis in group:
            dynamic.setdefault(axis.input, {})[axis.index] = label
    return dynamic


def _role(index: int, shape: Sequence[int], varying: Sequence[int], has_batch: bool) -> str | None:
    """Says what an axis is, if that is plain. `varying` lists the dynamic axes of its input, except the batch."""
    rank = len(shape)
    last = rank - 1
    if rank == 4 and varying == [1, 2] and shape[last] in _IMAGE_CHANNELS:
        return {1: "height", 2: "width"}[index]
    is_one_image = rank == 3 and not has_batch and shape[0] in _IMAGE_CHANNELS
    if varying[-2:] == [last - 1, last] and (rank > 3 or is_one_image):
        roles = {last - 1: "height", last: "width"}
        if rank == 4:
            roles[1] = "channels"
        return roles.get(index)
    if len(varying) > 1:
        return None
    if rank == 4 and index == last:
        return "width"
    return "length" if index > 0 or rank != 2 else None


def _batch(bound_model: BoundModel, groups: Sequence[Sequence[InputAxis]]) -> Sequence[InputAxis]:
    """Returns the group that is the batch, or no axes. It comes first in an input, or second in a time-major one."""
    example = bound_model.example
    with_several_axes = {axis.input for group in groups for axis in group if example[axis.input].ndim > 1}

    def is_candidate(group: Sequence[InputAxis], index: int) -> bool:
        ranks = [example[axis.input].ndim for axis in group if axis.index == index]
        is_everywhere = with_several_axes <= {axis.input for axis in group}
        return any(rank > 2 or (rank == 2 and is_everywhere) for rank in ranks)

    first = next((group for group in groups if is_candidate(group, 0)), ())
    for second in groups:
        may_be_time_major = second is not first and all(example[axis.input].ndim <= 3 for axis in second)
        if not first or not may_be_time_major or not is_candidate(second, 1):
            continue
        if not _has_independent_rows(bound_model, first) and _has_independent_rows(bound_model, second):
            return second
    return first


def _has_independent_rows(bound_model: BoundModel, group: Sequence[InputAxis]) -> bool:
    """Whether the first output ends with the example's own result, when other rows are put before the example's."""
    feed = dict(bound_model.example)
    for name, index in group:
        other_rows = -feed[name] if feed[name].dtype.kind == "f" else np.flip(feed[name])
        feed[name] = np.concatenate([other_rows, feed[name]], index)
    try:
        outputs = bound_model.run(feed)
    except (InputRejected, ConversionError):
        return False
    for name, expected in list(bound_model.expected.items())[:1]:
        output = outputs[name]
        if output.ndim == expected.ndim and output.size > expected.size > 0:
            tail = output[tuple(slice(-size, None) for size in expected.shape)]
            return tail.shape == expected.shape and np.allclose(tail, expected, rtol=1e-3, atol=1e-5)
    return False
