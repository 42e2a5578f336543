"""Finds where the values of a file first part from those of its reference.

A file fuses some steps, so a step with no counterpart is no fault: any later step that is right clears all that it
came from. The first step that nothing clears is where the fault begins.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from torchferry.core.arrays import Outputs
from torchferry.core.evidence import Activation, Divergence, LayerComparison
from torchferry.verification.tolerance import RELATIVE, ROUNDINGS

_GROWTH = 10  # times the error of a step's inputs; rounding grows slower than that, and a fault jumps
_UNRELATED = 0.05  # of the scale; no rounding is that large
_CANDIDATES = 4  # of those with the likest statistics, beside those that the name points to
_SAME_STEP = 0.5  # of the scale; below it, a tensor is taken to be a wrong step's counterpart


def _numbers(array: np.ndarray) -> np.ndarray:
    return np.nan_to_num(array.astype(np.float32, copy=False), nan=-1e18, posinf=1e18, neginf=-1e18).clip(-1e18, 1e18)


def _statistics(array: np.ndarray) -> np.ndarray:
    """They are the same in every layout."""
    x = _numbers(array)
    return np.array([x.mean(), np.abs(x).mean(), x.max(), x.min()], np.float64)


def _layouts(got: np.ndarray, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    yield got.reshape(shape)
    got, wanted = got.squeeze(), tuple(size for size in shape if size != 1)
    if sorted(got.shape) == sorted(wanted) and got.ndim <= 6:
        orders = itertools.islice(itertools.permutations(range(got.ndim)), 1, None)
        fitting = (order for order in orders if tuple(got.shape[axis] for axis in order) == wanted)
        yield from (got.transpose(order).reshape(shape) for order in itertools.islice(fitting, 12))


def _error(got: np.ndarray, expected: np.ndarray) -> float:
    """The largest, as a share of the scale. A mask's huge fillers would hide all else, so they set no scale."""
    truth = _numbers(expected)
    scale, best = max(np.abs(truth[np.abs(truth) < 1e9]).max(initial=0), 1e-30), np.inf
    for laid in _layouts(_numbers(got), expected.shape):
        if (best := min(best, float(np.abs(laid - truth).max() / scale))) < RELATIVE:
            break
    return best


class _Tensors:
    """The file's, by their number of elements."""

    def __init__(self, steps: Sequence[Activation]) -> None:
        self._sized = collections.defaultdict(list)
        for step in filter(lambda step: step.array.size, steps):
            self._sized[step.array.size].append((step, _statistics(step.array)))

    def counterpart(self, step: Activation) -> tuple[float, Activation | None, bool]:
        """The likest tensor with its error, and whether its name says that it is from the same module."""
        own = _statistics(step.array)
        ranked = [
            each for each, _ in sorted(self._sized[step.array.size], key=lambda pair: np.abs(pair[1] - own).sum())
        ]
        named = [each for each in ranked if step.name and _is_from(each.name, step.name)][:_CANDIDATES]
        found = [(_error(each.array, step.array), each) for each in (*named, *ranked[:_CANDIDATES])]
        error, best = min(found, key=lambda pair: pair[0], default=(np.inf, None))
        if named and error > _UNRELATED:
            error, best = min(found[: len(named)], key=lambda pair: pair[0])
        return error, best, any(best is each for each in named)


def _is_from(node: str, module: str) -> bool:
    """We write a.b/Conv, and the old stock exporter /a/b/Conv or /a/a.b/Conv."""
    return node == module or f"/{module}/" in f"/{node}" or f"/{module.replace('.', '/')}/" in node


def _ancestry(steps: Sequence[Activation], ends: set[int]) -> set[int]:
    found = set(ends)
    for index in reversed(range(len(steps))):
        found.update(steps[index].parents if index in found else ())
    return found


def compare(
    steps: Sequence[Activation],
    nudged: Sequence[Activation],
    theirs: Sequence[Activation],
    got: Outputs,
    output: str | None,
) -> tuple[list[LayerComparison], Divergence | None]:
    """`ulp_perturbed` is the same run with other last bits. There is no parting where the error grows as
    rounding does."""
    ends = {index for index, step in enumerate(steps) if step.outputs and (output is None or output in step.outputs)}
    relevant = sorted(index for index in _ancestry(steps, ends) if steps[index].array.size)
    tensors, inherited, layers, likely = _Tensors(theirs), [0.0] * len(steps), {}, set()
    for index in relevant:
        step = steps[index]
        error, best, is_named = tensors.counterpart(step)
        for name in step.outputs:  # another tensor of the file may be right where its output is not
            error = max(
                error, _error(got[name], step.array) if name in got and got[name].shape == step.array.shape else 0
            )
        before = max((inherited[parent] for parent in step.parents), default=0.0)
        is_comparable = len(nudged) == len(steps) and nudged[index].array.shape == step.array.shape
        noise = _error(nudged[index].array, step.array) if is_comparable else 0.0
        is_right = error <= min(max(RELATIVE, ROUNDINGS * noise, _GROWTH * before), _UNRELATED)
        inherited[index] = error if is_right else before
        if best is not None:
            layers[index] = LayerComparison(step.name, step.operation, best.name, error, is_right)
            likely |= {index} if is_named or error < _SAME_STEP or step.outputs else set()
    # A constant step, such as a mask, is right whatever came before it.
    right = {index for index, layer in layers.items() if layer.is_right}
    cleared = right | _ancestry(steps, {index for index in right if np.ptp(_numbers(steps[index].array)) > 0})
    shown = [layer for index, layer in layers.items() if index in right or (index in likely and index not in cleared)]
    suspects = [index for index in relevant if index not in cleared]
    if not suspects or ends <= cleared:
        return shown, None
    first = suspects[0]
    last = next((i for i in suspects if i in likely and first in _ancestry(steps[: i + 1], {i})), first)
    between = [i for i in suspects if first <= i <= last and first in _ancestry(steps[: i + 1], {i})]
    seen = layers.get(last) if last in likely else None
    return shown, Divergence(
        modules=list(dict.fromkeys(steps[index].name for index in between)),
        where=steps[first].where,
        node=seen.node if seen else None,
        error_before=inherited[first],
        error_after=seen.error if seen else None,
    )


def describe(parting: Divergence | None, layers: Sequence[LayerComparison]) -> str:
    if parting is None:
        errors = [layer.error for layer in layers if layer.is_right]
        if len(errors) < 2:
            return ""
        return (
            f"No layer is at fault: the error grows slowly, as rounding does, from {errors[0]:.1g} to "
            f"{max(errors):.1g} of the scale over {len(errors)} steps."
        )
    first, *others = (f"'{name}'" if name else "the model's own forward" for name in parting["modules"])
    place = first + (f", which the file computes in one with {others[-1]}" if others else "")
    if parting["error_after"] is None:
        return f"The values first part in {place}: the file has no tensor like its result."
    return (
        f"The values first part in {place}, at the node '{parting['node']}': the error is "
        f"{parting['error_before']:.1g} of the scale before it, and {parting['error_after']:.1g} after it."
    )
